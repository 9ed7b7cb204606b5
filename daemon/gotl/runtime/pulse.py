"""A steady tick, by which the daemon knows how long input may have lain unread.

A UNIX socket does not say when a line was written, and a stopped process cannot tell. But the event loop
looks at every socket in each of its turns, so two turns after a tick, whatever is unread was written after it.
"""

import asyncio
import time
from collections.abc import Callable

from gotl.runtime.clock import clock_ms

TICK_MS = 15.0
UNSEEN_MS = 18.0
"""A line is taken to be this much younger than it can be at most, so that a prompt one has no age added."""

_ASLEEP_S = 0.0005


class Pulse:
    def __init__(self, on_tick: Callable[[float, float], None]) -> None:
        """`on_tick` gets the time, and how long it is since the last tick."""
        self.polled_ms = clock_ms()
        """Whatever came before this has been seen."""
        self._on_tick = on_tick
        self._used_s = 0.0

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.polled_ms = clock_ms()
        self._timer = self._loop.call_later(TICK_MS / 1000, self._tick)

    def stop(self) -> None:
        self._timer.cancel()

    def _tick(self) -> None:
        self._timer = self._loop.call_later(TICK_MS / 1000, self._tick)
        now_ms, used_s, self._used_s = clock_ms(), self._used_s, time.thread_time()
        if now_ms - self.polled_ms < UNSEEN_MS and self._used_s - used_s < _ASLEEP_S:
            self._confirm(now_ms)  # on time and with no work done, it has been watching the sockets all along
        else:
            self._loop.call_soon(self._loop.call_soon, self._confirm, now_ms)

    def _confirm(self, ticked_ms: float) -> None:
        gap_ms, self.polled_ms = ticked_ms - self.polled_ms, ticked_ms
        if not self._timer.cancelled():
            self._on_tick(clock_ms(), gap_ms)
