"""Experiments on real processes: the demos, the probe and the live benchmarks."""
