"""The least of recent measurements: a clock offset or a round trip, without the queueing in it."""

WINDOW_MS = 2500.0


class RecentMinimum:
    """The minimum over the last one to two windows, so that it follows a drifting clock or a new route.

    Windows turn over one at a time and only when fed: the late frames that follow a stall or a
    blackout are still measured against what was seen before it.
    """

    __slots__ = ("_current", "_turn_ms", "value")

    def __init__(self, first: float, now_ms: float) -> None:
        self.value = self._current = first
        self._turn_ms = now_ms + WINDOW_MS

    def add(self, measured: float, now_ms: float) -> None:
        if now_ms >= self._turn_ms:
            self.value, self._current = self._current, measured
            self._turn_ms = now_ms + WINDOW_MS
        elif measured < self._current:
            self._current = measured
        if measured < self.value:
            self.value = measured
