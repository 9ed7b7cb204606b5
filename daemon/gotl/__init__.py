"""Goal-oriented transport for control loops."""

import os

# Both are read once, at import of onnxruntime and numpy, so they are set before anything else.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
