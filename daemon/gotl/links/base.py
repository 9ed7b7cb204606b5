"""What a daemon needs from a link, and what the link tells it in return."""

from collections.abc import Hashable, Mapping
from typing import Protocol


class LinkListener(Protocol):
    """Called on the event loop, and never from inside `Link.send`."""

    def on_frame(self, frame: bytes, peer: Hashable, waited_ms: float = 0.0) -> None:
        """A frame arrived, `waited_ms` ago if the link knows. Passing `peer` to `Link.send` answers its sender."""

    def on_done(self, token: int, on_air: bool) -> None:
        """The radio has finished with the frame sent with `token`; `on_air` is false if it gave up."""

    def on_link(self, up: bool, detail: str) -> None:
        """The link's state, or the reason it is down, changed."""


class Link(Protocol):
    max_frame_bytes: int
    overhead_bytes: int
    """What the link adds to each frame, and a budget counts. Over IP it is known once the link is up."""
    contended: bool
    """Whether other senders compete for the same air, so that loss is a sign of load."""
    half_duplex: bool
    """Whether the two directions take turns, and so share one rate."""
    reports_done: bool
    """Whether `on_done` follows, exactly once, each frame that `send` took."""

    async def start(self, listener: LinkListener) -> None:
        """Begin, without waiting for a device: a missing one is reported and retried."""

    def send(self, frame: bytes, token: int, peer: Hashable = None) -> bool:
        """Hand over a frame without blocking; false if it was dropped (and counted).

        `token` is any number of the caller's choice. Frames leave in the order that they came.
        """

    def try_elsewhere(self) -> None:
        """The peer is silent. A link that may reach it another way, as by a new address, tries that."""

    def describe(self) -> Mapping[str, object]:
        """State, counters and the radio's version, as JSON values, for `gotl status`."""

    async def close(self) -> None: ...
