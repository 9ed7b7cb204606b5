"""The daemon beside the sensors."""
