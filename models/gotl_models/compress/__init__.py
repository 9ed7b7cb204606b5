"""Smaller models without retraining, and the choice of a policy for a small device."""
