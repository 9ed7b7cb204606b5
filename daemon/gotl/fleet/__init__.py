"""A daemon's side of the fleet: traces to a folder or a trainer, and models from the trainer."""
