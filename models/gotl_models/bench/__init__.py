"""Simulated benchmarks: policies beside their rivals."""
