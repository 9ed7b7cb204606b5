"""Benchmarks: gotl beside its rivals."""
