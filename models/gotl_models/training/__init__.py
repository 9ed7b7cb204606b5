"""Turning traces into Q-networks."""
