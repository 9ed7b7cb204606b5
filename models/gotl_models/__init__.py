"""Traces, the radio model, the simulator, training, codebooks, benchmarks and demos."""

from gotl.runtime.environment import prepare_environment

prepare_environment()
