"""What the receiving end keeps of each loop across sessions: its last sample, and whether to trust it."""

from collections import Counter, deque
from dataclasses import dataclass, field

from gotl_protocol.records.trace import Arrival
from gotl_protocol.session.events import Change, LoopKey, Output, named

LINK, DELAYED, STOPPED, NEVER_HEARD = "link", "delayed", "stopped", "never_heard"
MAX_ORPHANED_BYTES = 64 * 2**20
"""For the loops of sessions that have ended. The oldest are forgotten first."""

_SLOT_BYTES = 1000
_FIRST_SAMPLE_MS = 1000.0


@dataclass(slots=True, eq=False)
class Slot:
    key: LoopKey
    cause: str | None = NEVER_HEARD
    """Why it is stale; None while it is live."""
    known: bool = False
    """Whether apps have been told of it. A loop that is only claimed has a moment for its first sample."""
    last: Arrival | None = None
    delivered: int = 0
    outages: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    # These two are reset by each summary.
    longest_gap_ms: float = 0.0
    peak_age_ms: float = 0.0


class Slots(dict[LoopKey, Slot]):
    def __init__(self, out: Output) -> None:
        super().__init__()
        self._out = out
        self._orphans: dict[LoopKey, int] = {}  # with their sizes
        self._orphaned_bytes = 0
        self._expected: deque[tuple[float, Slot]] = deque()

    def open(self, key: LoopKey) -> Slot:
        self._orphaned_bytes -= self._orphans.pop(key, 0)
        if key not in self:
            self[key] = Slot(key)
        return self[key]

    def release(self, slot: Slot, size_bytes: int) -> None:
        """No session feeds it any more. `size_bytes` is about what its last sample takes."""
        self._orphaned_bytes += size_bytes + _SLOT_BYTES - self._orphans.pop(slot.key, 0)
        self._orphans[slot.key] = size_bytes + _SLOT_BYTES
        while self._orphaned_bytes > MAX_ORPHANED_BYTES:
            oldest = next(iter(self._orphans))
            self._orphaned_bytes -= self._orphans.pop(oldest)
            self.pop(oldest, None)

    def expect(self, key: LoopKey, now_ms: float) -> None:
        if key not in self:
            self._expected.append((now_ms + _FIRST_SAMPLE_MS, self.open(key)))

    def review(self, read_ms: float) -> None:
        while self._expected and self._expected[0][0] <= read_ms:
            slot = self._expected.popleft()[1]
            if not slot.known:
                self.mark(slot, NEVER_HEARD)

    def forget_ended(self) -> None:
        for key in [key for key, slot in self.items() if slot.cause in (STOPPED, "app_gone")]:
            del self[key]

    def mark(self, slot: Slot, cause: str | None, **details: object) -> None:
        if cause == slot.cause and slot.known:
            return
        was_live, slot.cause, slot.known = slot.cause is None, cause, True
        self._out.events.append(Change(slot.key, cause))
        self[slot.key] = slot  # it may have been forgotten
        if cause is None:
            self._out.notice("loop_live", **named(slot.key), **details)
        elif cause == STOPPED:
            self._out.notice("loop_stopped", **named(slot.key))
        else:
            slot.outages += was_live
            self._out.notice("loop_stale", **named(slot.key), cause=cause, **details)

    def deliver(self, slot: Slot, arrival: Arrival) -> None:
        """Unless it is no newer than the last."""
        if (last := slot.last) is not None:
            if arrival.step <= last.step and arrival.run == last.run:
                slot.dropped["repeat" if arrival.step == last.step else "overtaken"] += 1
                return
            if arrival.time_ms - last.time_ms > slot.longest_gap_ms:
                slot.longest_gap_ms = arrival.time_ms - last.time_ms
        if arrival.age_ms > slot.peak_age_ms:
            slot.peak_age_ms = arrival.age_ms
        slot.last = arrival
        slot.delivered += 1
        self._out.events.append(arrival)
