"""What a sensor has seen of one loop: the figures behind status, summaries and rollback."""

from dataclasses import dataclass

from gotl_protocol.admission.signal import Signal
from gotl_protocol.decision import FALLBACK, LIMITS, MAX_RATE, OUT_OF_RANGE, REASONS
from gotl_protocol.flat import ints

TRIPS = frozenset((MAX_RATE, LIMITS, OUT_OF_RANGE, FALLBACK))
"""Reasons that mean trouble. `max_silence` is routine for a quiet signal."""


@dataclass(slots=True)
class Tally:
    """Totals since start, unless a field says otherwise."""

    admitted: list[int] = ints(len(REASONS))
    dropped: list[int] = ints(len(REASONS))
    frames: int = 0
    bits: int = 0
    """Of its records and messages."""
    # These three are reset by each summary.
    squared_deviation: float = 0.0
    """Summed over samples and components; from the reference, or else from the estimated set point."""
    peak_squared_deviation: float = 0.0
    longest_gap_ms: float = 0.0
    unjudged_deviation: float | None = None
    """The same sum, once a judge of models has set it to zero. After a runaway, small errors vanish in a total."""

    @property
    def samples(self) -> int:
        return sum(self.admitted) + sum(self.dropped)

    @property
    def guard_trips(self) -> int:
        return sum(self.admitted[reason] + self.dropped[reason] for reason in TRIPS)


def count_sample(tally: Tally, signal: Signal, admitted: bool, reason: int) -> None:
    (tally.admitted if admitted else tally.dropped)[reason] += 1
    total = 0.0
    for part in signal.components:
        squared = part.level * part.level
        total += squared
        if squared > tally.peak_squared_deviation:
            tally.peak_squared_deviation = squared
    tally.squared_deviation += total
    if tally.unjudged_deviation is not None:
        tally.unjudged_deviation += total


def by_reason(counts: list[int]) -> dict[str, int]:
    return {name: count for name, count in zip(REASONS, counts, strict=True) if count}
