"""What the receiving end knows of each loop, from one session to the next: its last sample, and whether to trust it."""

from collections import Counter
from dataclasses import dataclass, field

from gotl_protocol.records.trace import Arrival
from gotl_protocol.session.events import Change, LoopKey, Output, named

LINK, DELAYED, STOPPED, NEVER_HEARD = "link", "delayed", "stopped", "never_heard"
MAX_SLOTS = 2**20


@dataclass(slots=True, eq=False)
class Slot:
    key: LoopKey
    cause: str | None = NEVER_HEARD
    """Why it is stale; None while it is live."""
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

    def open(self, key: LoopKey) -> Slot:
        if key not in self:
            if len(self) >= MAX_SLOTS:
                self.forget_ended()
            self[key] = Slot(key)
        return self[key]

    def forget_ended(self) -> None:
        for key in [key for key, slot in self.items() if slot.cause in (STOPPED, "app_gone")]:
            del self[key]

    def mark(self, slot: Slot, cause: str | None, **details: object) -> None:
        if cause == slot.cause:
            return
        was_live, slot.cause = slot.cause is None, cause
        self._out.events.append(Change(slot.key, cause))
        if cause is None:
            self[slot.key] = slot
            self._out.notice("loop_live", **named(slot.key), **details)
        elif cause == STOPPED:
            self._out.notice("loop_stopped", **named(slot.key))
        else:
            slot.outages += was_live
            self._out.notice("loop_stale", **named(slot.key), cause=cause, **details)

    def is_news(self, slot: Slot, run: int, step: int) -> bool:
        last = slot.last
        if last is not None and last.run == run and step <= last.step:
            slot.dropped["repeat" if step == last.step else "overtaken"] += 1
            return False
        return True

    def deliver(self, slot: Slot, arrival: Arrival) -> None:
        if slot.last is not None and arrival.time_ms - slot.last.time_ms > slot.longest_gap_ms:
            slot.longest_gap_ms = arrival.time_ms - slot.last.time_ms
        if arrival.age_ms > slot.peak_age_ms:
            slot.peak_age_ms = arrival.age_ms
        slot.last = arrival
        slot.delivered += 1
        self._out.events.append(arrival)
