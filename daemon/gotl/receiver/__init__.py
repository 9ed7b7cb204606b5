"""The daemon beside the controllers."""
