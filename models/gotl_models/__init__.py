"""Traces, the radio model, the simulator, training, codebooks, benchmarks and demos."""

import gotl  # noqa: F401  (sets the environment that numpy and onnxruntime read at import)
