"""What the conversations with a bridge and with a modem have in common. Time is an argument."""

from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from gotl_protocol.radio.framing import Deframer

TICK_MS = 100.0


class Line(Protocol):
    """An open serial port. Nothing here waits."""

    writable: bool

    def write(self, data: bytes) -> None:
        """Write all of `data`, or none of it while not `writable`."""

    def unsent_bytes(self) -> int: ...

    def discard_output(self) -> None: ...

    def set_baud(self, baud: int) -> None:
        """A port that cannot take the rate says nothing, as many drivers do."""


class Arrived(NamedTuple):
    frame: bytes
    peer: int | None


class Finished(NamedTuple):
    token: int
    on_air: bool


class Changed(NamedTuple):
    up: bool
    detail: str


class SerialConversation(ABC):
    """One end of a serial line, through any number of openings of its port.

    Take the `events` after each call. `send` never adds any.
    """

    _line: Line

    def __init__(self, device: str, deframer: Deframer, drops: Iterable[str]) -> None:
        self.events: deque[Arrived | Finished | Changed] = deque()
        self.state = "opening"
        self.detail = f"opening {device}"
        self._device = device
        self._deframer = deframer
        self._counts = Counter(dict.fromkeys(("opens", "sent", "received"), 0))
        self._drops = Counter(dict.fromkeys(("link_down", "bad_length", "queue_full", *drops), 0))

    @property
    def up(self) -> bool:
        return self.state == "up"

    def on_open(self, line: Line, now_ms: float) -> None:
        self._line = line
        self._counts["opens"] += 1

    @abstractmethod
    def on_data(self, data: bytes, now_ms: float) -> None: ...

    @abstractmethod
    def on_writable(self, now_ms: float) -> None: ...

    @abstractmethod
    def on_tick(self, now_ms: float) -> None:
        """Every `TICK_MS` while the port is open."""

    @abstractmethod
    def send(self, frame: bytes, token: int, peer: int | None, now_ms: float) -> bool: ...

    def set_state(self, state: str, detail: str) -> None:
        """Also how the port's owner says why there is no port."""
        if (state, detail) != (self.state, self.detail):
            self.state, self.detail = state, detail
            self.events.append(Changed(self.up, detail))

    def describe(self) -> dict[str, object]:
        return {
            "up": self.up,
            "state": self.state,
            "detail": self.detail,
            **self._counts,
            "serial_errors": self._deframer.errors,
            "drops": dict(self._drops),
        }

    def _refuse(self, reason: str) -> bool:
        self._drops[reason] += 1
        return False
