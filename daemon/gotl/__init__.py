"""Goal-oriented transport for control loops."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gotl.client import (
        AsyncReceiver,
        AsyncSensor,
        DaemonError,
        Event,
        Receipt,
        Receiver,
        Refused,
        Reply,
        Sample,
        Sensor,
    )
    from gotl.client.predictor import Predictor

__all__ = [
    "AsyncReceiver",
    "AsyncSensor",
    "DaemonError",
    "Event",
    "Predictor",
    "Receipt",
    "Receiver",
    "Refused",
    "Reply",
    "Sample",
    "Sensor",
]


def __getattr__(name: str) -> Any:
    """The client's names load on first use: the command line needs none, and few apps need numpy."""
    if name not in __all__:
        raise AttributeError(f"module 'gotl' has no attribute {name!r}")
    return getattr(import_module("gotl.client.predictor" if name == "Predictor" else "gotl.client"), name)
