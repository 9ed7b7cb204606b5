"""A model, with its state update and guard, as C for a microcontroller."""
