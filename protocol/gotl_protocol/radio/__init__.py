"""The serial line to a radio, without I/O."""
