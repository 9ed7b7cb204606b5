"""What our libraries read as they start. Only our own programs set it, never a user's app."""

import os


def prepare_environment() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # the search reads every installed package
