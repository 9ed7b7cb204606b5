"""The radio model: its parameters, the shared channel, fitting to traces and emulation in real time."""
