"""Whether the app that writes a loop is still at it."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

APP_GONE, APP_SILENT = "app_gone", "app_silent"
GAPS_TO_KNOW = 3

# An app is silent after this many of its longest recent gaps. For one that writes at random times the longest
# is several times the mean, so it is hardly ever taken for silent.
_SILENT_GAPS = 5.0
_GAP_MEMORY = 0.96
LEAST_SILENCE_MS = 250.0  # a healthy app on a busy host pauses for less
_LEAST_GAP_MS = LEAST_SILENCE_MS / _SILENT_GAPS  # shorter gaps make no difference
_FIRST_SILENCE_MS = 2000.0


@dataclass(slots=True, eq=False)
class Life:
    writers: set[Hashable] = field(default_factory=set)
    writer: Hashable = None  # the last
    heard_ms: float = -math.inf
    left_ms: float = math.inf
    longest_gap_ms: float = 0.0
    gaps: int = 0  # up to `GAPS_TO_KNOW`
    gaps_to_watch: float = 0  # before that many, no silence counts
    cause: str | None = None

    def hear(self, heard_ms: float) -> None:
        gap_ms, longest_ms = heard_ms - self.heard_ms, self.longest_gap_ms
        if gap_ms > 0.0:
            self.heard_ms = heard_ms
        if self.gaps < GAPS_TO_KNOW:
            if gap_ms < math.inf:
                self.longest_gap_ms, self.gaps = max(gap_ms, longest_ms * _GAP_MEMORY), self.gaps + 1
        elif gap_ms > _LEAST_GAP_MS or longest_ms > _LEAST_GAP_MS:
            # A pause raises it by degrees, so that one outage does not hide the next.
            most_ms = 2.0 * (longest_ms if longest_ms > _LEAST_GAP_MS else _LEAST_GAP_MS)
            gap_ms, faded_ms = gap_ms if gap_ms < most_ms else most_ms, longest_ms * _GAP_MEMORY
            self.longest_gap_ms = gap_ms if gap_ms > faded_ms else faded_ms

    def silent_at_ms(self) -> float:
        if self.gaps < self.gaps_to_watch:
            return math.inf
        known_ms = _SILENT_GAPS * self.longest_gap_ms
        least_ms = LEAST_SILENCE_MS if self.gaps >= GAPS_TO_KNOW else _FIRST_SILENCE_MS
        return self.heard_ms + (known_ms if known_ms > least_ms else least_ms)
