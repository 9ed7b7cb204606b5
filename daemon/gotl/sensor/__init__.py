"""The daemon beside the sensors."""

from gotl.runtime.environment import prepare_environment

prepare_environment()  # whoever imports onnxruntime through this package gets it without telemetry
