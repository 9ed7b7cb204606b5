"""What a client hands to its caller."""

from typing import Any, NamedTuple

from gotl_protocol.errors import GotlError

Loop = int | str


class DaemonError(GotlError, ConnectionError):
    """The daemon is not there, or has gone. The next call connects again."""


class Refused(GotlError, ValueError):
    """The daemon answered a line with an error. The connection is still good."""


class Reply(NamedTuple):
    step: int
    admitted: bool
    reason: str


class _Sample(NamedTuple):
    loop: int
    run: int
    step: int
    x: Any
    age_ms: float
    """When it was handed to the caller, however long it lay unread."""


class Sample(_Sample):
    """A tuple of five. Whatever else is known of a sample is an attribute, so that unpacking it keeps working."""

    time_ms: float | None = None
    """When it was taken, on this host's CLOCK_MONOTONIC. Like the age, it errs on the old side."""


class Event(NamedTuple):
    loop: int
    event: str
    """Either "stale" or "live"."""
