"""What onnxruntime and numpy read once, at their import. Only our own programs set it, never a user's app."""

import os


def prepare_environment() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
