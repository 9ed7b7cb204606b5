"""What both daemons are made of: their settings and their life cycle."""
