"""The daemon's clock, and a steady tick by which it knows how long input may have lain unread.

A UNIX socket does not say when a line was written, and a stopped process cannot tell. But the event loop
looks at every socket between two ticks, so whatever is unread was written after the tick before last.
"""

import asyncio
import time
from collections.abc import Callable

TICK_MS = 8.0
UNSEEN_MS = 18.0
"""A line is taken to be this much younger than it can be at most, so that a prompt one has no age added."""


def clock_ms() -> float:
    return time.monotonic() * 1000


class Pulse:
    def __init__(self, on_tick: Callable[[float, float], None]) -> None:
        """`on_tick` gets the time, and how long it is since the last tick."""
        self.polled_ms = self._ticked_ms = clock_ms()
        """Whatever came before this has been seen."""
        self._on_tick = on_tick

    def start(self) -> None:
        self.polled_ms = self._ticked_ms = clock_ms()
        self._timer = asyncio.get_running_loop().call_later(TICK_MS / 1000, self._tick)

    def stop(self) -> None:
        self._timer.cancel()

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(TICK_MS / 1000, self._tick)
        now_ms = clock_ms()
        self.polled_ms, self._ticked_ms = self._ticked_ms, now_ms
        self._on_tick(now_ms, now_ms - self.polled_ms)
