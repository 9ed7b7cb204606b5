"""What both daemons stand on: life cycle, settings, keys, files and systemd."""
