"""What a daemon needs from a link, and what the link tells it in return."""

from collections.abc import Hashable, Mapping
from typing import Protocol


class LinkListener(Protocol):
    """Called on the event loop."""

    def on_frame(self, frame: bytes, peer: Hashable) -> None:
        """A frame arrived. Passing `peer` to `Link.send` answers its sender."""

    def on_done(self, loop: int, on_air: bool) -> None:
        """The radio has finished with a frame of `loop`; `on_air` is false if it gave up."""

    def on_link(self, up: bool, detail: str) -> None:
        """The link's state, or the reason it is down, changed."""


class Link(Protocol):
    reports_done: bool
    """Whether `on_done` follows each frame that `send` took."""

    async def start(self, listener: LinkListener) -> None:
        """Begin, without waiting for a device: a missing one is reported and retried."""

    def send(self, frame: bytes, loop: int, peer: Hashable = None, *, replaceable: bool = False) -> bool:
        """Hand over a frame without blocking; false if it was dropped (and counted).

        A radio may replace a waiting `replaceable` frame by the next such frame of the same loop.
        """

    def describe(self) -> Mapping[str, object]:
        """State, counters and the radio's version, as JSON values, for `gotl status`."""

    async def close(self) -> None: ...
