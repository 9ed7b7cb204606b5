"""A socket that any number of asyncio tasks wait on."""

import asyncio
import math
import time

_LINGER_S = 1.0


class SocketWatch:
    """To register a socket and set a timer costs more than a sample, so both stay until they find nobody waiting.

    A wait may therefore end early, and the caller looks again.
    """

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._loop: asyncio.AbstractEventLoop | None = None
        self._waiters: list[asyncio.Future[None]] = []
        self._reading = self._writing = self._has_woken = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_s = math.inf

    def wait(self, for_data: bool, for_room: bool, patience_s: float) -> asyncio.Future[None]:
        if (loop := asyncio.get_running_loop()) is not self._loop:
            self.stop()
            self._loop = loop
        if for_data and not self._reading:
            self._reading = True
            loop.add_reader(self._fd, self._on_data)
        if for_room and not self._writing:
            self._writing = True
            loop.add_writer(self._fd, self.stop)
        patience_s = min(patience_s, _LINGER_S)
        if (due_s := time.monotonic() + patience_s) < self._timer_s:
            if self._timer is not None:
                self._timer.cancel()
            # uvloop's timers count whole milliseconds, and may fire early.
            self._timer, self._timer_s = (
                loop.call_later(math.ceil(1000 * patience_s) / 1000, self.stop),
                due_s,
            )
        self._waiters.append(waiter := loop.create_future())
        return waiter

    def wake(self) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not (waiter.done() or waiter.get_loop().is_closed()):
                waiter.set_result(None)

    def stop(self) -> None:
        """Wake everyone, and leave nothing with the event loop."""
        self.wake()
        if self._loop is not None and not self._loop.is_closed():
            if self._reading:
                self._loop.remove_reader(self._fd)
            if self._writing:
                self._loop.remove_writer(self._fd)
            if self._timer is not None:
                self._timer.cancel()
        self._reading = self._writing = False
        self._timer, self._timer_s = None, math.inf

    def _on_data(self) -> None:
        if self._has_woken:
            self._has_woken = False  # asyncio looks at the socket once more before the tasks get to read it
        elif self._waiters:
            self._has_woken = True
            self.wake()
        else:
            self.stop()
