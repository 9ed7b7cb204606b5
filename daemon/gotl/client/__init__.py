"""Clients of the app sockets, blocking and asyncio. `docs/reference/apps.md` has examples."""

from gotl.client.apps import AsyncReceiver, AsyncSensor, Receiver, Sensor
from gotl.client.messages import DaemonError, Event, Receipt, Refused, Reply, Sample

__all__ = [
    "AsyncReceiver",
    "AsyncSensor",
    "DaemonError",
    "Event",
    "Receipt",
    "Receiver",
    "Refused",
    "Reply",
    "Sample",
    "Sensor",
]
