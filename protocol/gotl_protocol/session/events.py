"""What an endpoint gives its host. It appends to one `Output`, which the host empties after each call."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gotl_protocol.records.trace import Arrival
from gotl_protocol.wire.values import LoopId

LoopKey = tuple[str | None, LoopId]
"""A gateway and a loop. A numbered loop has no gateway, and nor has a command."""

NO_FRAME_TOKEN = -1


class Frame(NamedTuple):
    data: bytes
    token: int
    """For the endpoint's `on_done`."""
    peer: Hashable


class Change(NamedTuple):
    key: LoopKey
    cause: str | None
    """Why the loop has gone stale; None if it is live again."""


class Receipt(NamedTuple):
    """What became of an event, or of a command that did not arrive."""

    app: Hashable
    key: LoopKey
    step: int
    failure: str | None


class Notice(NamedTuple):
    """One of the log events in docs/reference/monitoring.md."""

    event: str
    fields: dict[str, Any]


Event = Arrival | Change | Receipt | Notice


@dataclass(slots=True)
class Output:
    frames: list[Frame] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)

    def notice(self, event: str, **fields: Any) -> None:
        self.events.append(Notice(event, fields))


def named(key: LoopKey) -> dict[str, Any]:
    """The fields by which lines and logs name a loop."""
    return {"loop": key[1]} if key[0] is None else {"loop": key[1], "from": key[0]}
