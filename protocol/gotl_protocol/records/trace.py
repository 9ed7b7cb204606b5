"""What the daemons record of each sample, and the tap through which they offer it.

Times are those of the recording host's monotonic clock. A sensor's and a receiver's rows for one sample
share `loop`, `run` and `step`.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from gotl_protocol.path.flight import FRAMES
from gotl_protocol.window import CONFIRMED, LOST
from gotl_protocol.wire.values import LoopId

CAPACITY_PROBE = "capacity probe"
"""The `model` of the rows that `gotl probe` writes when it measures a line."""

_LONGEST_WAIT_MS = 3000.0
_MAX_OPEN_ROWS = 100_000


@dataclass(slots=True)
class SensorRow:
    loop: LoopId
    run: int
    step: int
    time_ms: float
    x: Sequence[float]
    """The sample's numbers, with NaN for a missing one or a state."""
    reference: Sequence[float] | None
    admitted: bool
    reason: str
    model: str
    frame_bytes: int | None = None
    """None if it never went out. A sample that was not admitted goes out if the signal rests on it."""
    ack_requested: bool | None = None
    delivered: bool | None = None
    """False for an admitted sample that a newer one replaced. None if not sent, or if no ACK told."""
    rtt_ms: float | None = None
    shadow_admitted: bool | None = None
    goal: str = "control"
    value: Any = None
    """What the app gave in place of `x`."""
    frame: int = -1
    wait_ms: float = 0.0
    """The number of the first frame that carried it, which other rows may share, and how much later that left."""


@dataclass(slots=True)
class Arrival:
    loop: LoopId
    run: int
    step: int
    time_ms: float
    x: Sequence[float | None] | None
    """None if the sample is a `value`."""
    age_ms: float
    frame_bytes: int
    value: Any = None
    gateway: str | None = None
    """Of a named loop, at a receiver."""
    is_event: bool = False


@dataclass(slots=True)
class Control:
    """A controller's report of its step and input."""

    loop: LoopId
    run: int | None
    """That of the loop's newest arrival."""
    step: int
    time_ms: float
    u: Sequence[float]
    gateway: str | None = None


Row = TypeVar("Row")


class Tap(list[Callable[[Row], None]], Generic[Row]):
    """Append a listener to get rows. It runs on the sample path, so it must only queue them."""

    def offer(self, row: Row) -> None:
        for listener in self:
            listener(row)


class OpenRows:
    """Holds rows until the fate of their frames is known, and offers them in order."""

    def __init__(self, tap: Tap[SensorRow]) -> None:
        self._tap = tap
        self._rows: deque[SensorRow] = deque()
        self._newest: dict[LoopId, SensorRow] = {}
        self._by_frame: dict[int, list[SensorRow]] = {}

    def add(self, row: SensorRow) -> None:
        self._rows.append(row)
        self._newest[row.loop] = row

    def note_frame(
        self, loops: Iterable[LoopId], seq: int, size_bytes: int, ask: bool, now_ms: float
    ) -> None:
        """The newest samples of `loops` are in frame `seq`."""
        newest = self._newest
        rows = self._by_frame[seq % FRAMES] = (
            [newest[loop] for loop in loops if loop in newest] if newest else []
        )
        for row in rows:
            if row.frame_bytes is None:
                row.frame_bytes, row.ack_requested = size_bytes, ask
                row.frame, row.wait_ms = seq, now_ms - row.time_ms
            row.delivered = row.delivered or None

    def note_message(self, loop: LoopId, size_bytes: int) -> SensorRow | None:
        """The loop's newest sample goes as a message, whose sender marks the row delivered."""
        row = self._newest.get(loop)
        if row is not None and row.frame_bytes is None:
            row.frame_bytes, row.ack_requested = min(size_bytes, 0xFFFF), True
        return row

    def note_fate(self, seq: int, fate: int, rtt_ms: float) -> None:
        for row in self._by_frame.get(seq % FRAMES, ()):
            if fate <= CONFIRMED:
                row.delivered, row.rtt_ms = True, row.rtt_ms or rtt_ms or None
            elif fate == LOST and not row.delivered:
                row.delivered = False

    def release(self, now_ms: float) -> None:
        rows = self._rows
        while rows:
            row = rows[0]
            # The newest sample may still be sent, or sent again.
            newest = self._newest.get(row.loop) is row
            known = row.delivered or (not newest and (row.frame_bytes is None or row.delivered is False))
            if not (known or len(rows) > _MAX_OPEN_ROWS or now_ms > row.time_ms + _LONGEST_WAIT_MS):
                return
            if newest:
                del self._newest[row.loop]
            elif row.admitted and row.frame_bytes is None:
                row.delivered = False
            self._tap.offer(rows.popleft())
