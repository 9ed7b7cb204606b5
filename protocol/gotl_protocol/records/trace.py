"""What the daemons record of each sample, and the tap through which they offer it.

Times are those of the recording host's monotonic clock. A sensor's and a receiver's rows for one sample
share `loop`, `run` and `step`.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from gotl_protocol.window import ACKED, CONFIRMED, LOST, RING, Window

_LONGEST_WAIT_MS = 3000.0
_MAX_OPEN_ROWS = 4096


@dataclass(slots=True)
class SensorRow:
    loop: int
    run: int
    step: int
    time_ms: float
    x: Sequence[float]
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


@dataclass(slots=True)
class Arrival:
    loop: int
    run: int
    step: int
    time_ms: float
    x: Sequence[float]
    age_ms: float
    frame_bytes: int


@dataclass(slots=True)
class Control:
    """A controller's report of its step and input."""

    loop: int
    run: int | None
    """That of the loop's newest arrival."""
    step: int
    time_ms: float
    u: Sequence[float]


Row = TypeVar("Row")


class Tap(list[Callable[[Row], None]], Generic[Row]):
    """Append a listener to get rows. It runs on the sample path, so it must only queue them."""

    def offer(self, row: Row) -> None:
        for listener in self:
            listener(row)


class OpenRows:
    """Holds one loop's rows until the fate of their frames is known, and offers them in order."""

    def __init__(self, window: Window, tap: Tap[SensorRow]) -> None:
        self._window = window
        self._tap = tap
        self._rows: deque[tuple[SensorRow, list[int]]] = deque()

    def add(self, row: SensorRow) -> None:
        self._rows.append((row, []))

    def note_frame(self, step: int, seq: int, size: int, ask: bool) -> None:
        if self._rows and self._rows[-1][0].step == step:
            row, frames = self._rows[-1]
            if not frames:
                row.frame_bytes, row.ack_requested = size, ask
            frames.append(seq)

    def note_shadow(self, admitted: bool) -> None:
        if self._rows:
            self._rows[-1][0].shadow_admitted = admitted

    def release(self, now_ms: float) -> None:
        rows, window = self._rows, self._window
        while rows:
            row, frames = rows[0]
            if frames:
                slot = frames[0] % RING
                fates = [window.fate[seq % RING] for seq in frames]
                if ACKED in fates or CONFIRMED in fates:
                    row.delivered, row.rtt_ms = True, window.rtt_ms[slot] or None
                elif fates.count(LOST) == len(fates):
                    row.delivered = False
                else:
                    row.delivered = None
            elif row.admitted and len(rows) > 1:
                row.delivered = False
            # The newest sample may still be repeated.
            known = row.delivered or (len(rows) > 1 and (not frames or frames[-1] < window.settled_seq))
            forgetting = frames and window.next_seq - frames[0] > RING - 8
            if not (
                known or forgetting or len(rows) > _MAX_OPEN_ROWS or now_ms > row.time_ms + _LONGEST_WAIT_MS
            ):
                return
            self._tap.offer(rows.popleft()[0])
