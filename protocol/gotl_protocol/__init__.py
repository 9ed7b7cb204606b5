"""The protocol core. It does no I/O and reads no clock: callers pass bytes and the time."""
