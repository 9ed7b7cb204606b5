"""What a client hands to its caller."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from gotl_protocol.errors import GotlError

Loop = int | str
Line = dict[str, Any]


class DaemonError(GotlError, ConnectionError):
    """The daemon is not there, has gone, or does not answer. The next call tries again."""


class Refused(GotlError, ValueError):
    """A sample or a request was not taken. The connection is still good."""

    loop: Loop | None = None
    replies: Sequence["Reply | Refused"] = ()
    """From `send_many`: what became of each sample."""


class Reply(NamedTuple):
    step: int
    admitted: bool
    reason: str


class Receipt(NamedTuple):
    """What became of an event or a command. It is true if the far daemon confirmed it."""

    loop: Loop | None
    step: int
    confirmed: bool
    reason: str | None = None
    to: str | None = None

    def __bool__(self) -> bool:
        return self.confirmed


class _Sample(NamedTuple):
    loop: Any
    """A number or a name."""
    run: int
    step: int
    x: Any
    """A list of numbers, with None for a missing one; or None if the sample was sent as a `value`."""
    age_ms: float
    """When it was handed to the caller, however long it lay unread."""


class Sample(_Sample):
    """A tuple of five. Whatever else is known of a sample is an attribute, so that unpacking it keeps working."""

    gateway: str | None = None
    """Whose named loop it is, at a receiver."""
    is_event: bool = False
    time_ms: float | None = None
    """When it was taken, on this host's CLOCK_MONOTONIC. Like the age, it errs on the old side."""
    max_age_ms: float = math.inf
    """Of a command: the age beyond which it must not be acted on."""

    @cached_property
    def value(self) -> Any:
        """What was sent, whether as `value` or as `x`."""
        return self.x

    def __repr__(self) -> str:
        return _with(super().__repr__(), {k: v for k, v in vars(self).items() if v is not self.x})


class _Event(NamedTuple):
    loop: Any
    event: str
    """ "stale" or "live"; or at a sensor "expired", for an event that grew too old while it lay unread."""


class Event(_Event):
    """A tuple of two, with attributes."""

    cause: str | None = None
    """Why the loop is stale."""
    gateway: str | None = None

    def __repr__(self) -> str:
        return _with(super().__repr__(), vars(self))


def _with(text: str, attributes: dict[str, Any]) -> str:
    return text[:-1] + "".join(f", {k}={v!r}" for k, v in attributes.items() if v is not None) + ")"


def age_of(line: Line, now_ms: float) -> float:
    age_ms: float = line["age_ms"] + max(0.0, now_ms - line["time_ms"])
    return age_ms


def sample_of(line: Line, now_ms: float) -> Sample:
    """Every sample comes this way, and the class's own constructor takes twice as long."""
    age_ms, time_ms = line["age_ms"], line["time_ms"]
    unread_ms = now_ms - time_ms if now_ms > time_ms else 0.0
    x = line.get("x")
    sample = tuple.__new__(Sample, (line["loop"], line["run"], line["step"], x, age_ms + unread_ms))
    sample.__dict__ = {
        "time_ms": time_ms - age_ms,
        "value": line.get("value", x),
        "gateway": line.get("from"),
    }
    if "max_age_ms" in line:
        sample.max_age_ms = line["max_age_ms"]
    if "goal" in line:
        sample.is_event = line["goal"] == "event"
    return sample


def event_of(line: Line) -> Event:
    event = Event(line["loop"], line["event"])
    event.cause, event.gateway = line.get("cause"), line.get("from")
    return event


def receipt_of(line: Line) -> Receipt:
    return Receipt(line["loop"], line["step"], line["confirmed"], line.get("reason"), line.get("to"))


def refusal_of(line: Line) -> Refused:
    loop = line.get("loop")
    refused = Refused(line["error"] if loop is None else f"loop {loop!r}: {line['error']}")
    refused.loop = loop
    return refused
