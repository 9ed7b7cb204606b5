"""What passes between daemons and their trainer, and the rule by which a daemon judges a new model."""
