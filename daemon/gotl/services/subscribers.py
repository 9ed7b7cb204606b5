"""The receiver's apps. Each gets the loops that it asked for, and a slow one costs the others nothing."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from itertools import count

from gotl.services.connection import Connection, json_line
from gotl_protocol.trace import Arrival

MAX_BACKLOG = 20_000
_BACKLOG_MS = 1000.0
_GREETING_S = 0.02  # time to say which loops, before the last values of all are sent
_UNHEARD_S = 1.0
_LINES_PER_WRITE = 256

Event = tuple[int, bool]  # a loop, and whether it is live


def sample_line(arrival: Arrival, now_ms: float) -> bytes:
    return json_line(
        {
            "loop": arrival.loop,
            "run": arrival.run,
            "step": arrival.step,
            "x": arrival.x,
            "age_ms": int((arrival.age_ms + now_ms - arrival.time_ms) * 100) / 100,
            "time_ms": int(now_ms * 100) / 100,
        }
    )


class Subscriber:
    """While its socket is full it has a backlog; once that is old or long, only each loop's newest is kept."""

    def __init__(self, connection: Connection, counts: Counter[str]) -> None:
        self.connection = connection
        self.loops: frozenset[int] | None = None
        self.greeted = False
        self.timer: asyncio.TimerHandle | None = None
        self._counts = counts
        self._backlog: OrderedDict[Hashable, tuple[Arrival | Event, float]] = OrderedDict()  # and when queued
        self._newest_only = False
        self._keys = count()
        self._written: dict[int, Arrival] = {}
        self._told_stale: set[int] = set()

    def put_sample(self, arrival: Arrival, line: bytes) -> None:
        if self._backlog or self.connection.unsent or not self.greeted:
            self.queue(arrival, arrival.time_ms)
        else:
            self.connection.write(line)
            self._written[arrival.loop] = arrival

    def queue(self, item: Arrival | Event, now_ms: float) -> None:
        if not self._backlog:
            self._newest_only = False
        self._thin(now_ms)
        self._add(item, now_ms)

    def flush(self, now_ms: float) -> None:
        self._thin(now_ms)
        while self._backlog and self.greeted and not self.connection.unsent:
            oldest = [
                self._backlog.popitem(last=False)[1] for _ in range(min(len(self._backlog), _LINES_PER_WRITE))
            ]
            self.connection.write(b"".join(self._line(item, now_ms) for item, _ in oldest))

    def _line(self, item: Arrival | Event, now_ms: float) -> bytes:
        loop = item.loop if isinstance(item, Arrival) else item[0]
        if self.loops is not None and loop not in self.loops:
            return b""
        if isinstance(item, Arrival):
            if self._written.get(loop) is item:
                return b""
            self._written[loop] = item
            return sample_line(item, now_ms)
        live = item[1]
        if live != (loop in self._told_stale):
            return b""
        self._told_stale ^= {loop}
        return json_line({"loop": loop, "event": "live" if live else "stale"})

    def _thin(self, now_ms: float) -> None:
        if self._newest_only or not self._backlog:
            return
        _, since_ms = next(iter(self._backlog.values()))
        if now_ms - since_ms > _BACKLOG_MS or len(self._backlog) >= MAX_BACKLOG:
            items, self._backlog, self._newest_only = self._backlog.values(), OrderedDict(), True
            for item, queued_ms in items:
                self._add(item, queued_ms)

    def _add(self, item: Arrival | Event, now_ms: float) -> None:
        key: Hashable = next(self._keys)
        if self._newest_only:
            key = (item.loop, "sample") if isinstance(item, Arrival) else (item[0], "event")
            self._counts["samples_skipped"] += bool(self._backlog.pop(key, None)) and isinstance(
                item, Arrival
            )
        self._backlog[key] = item, now_ms


class Subscribers:
    def __init__(self, counts: Counter[str], clock_ms: Callable[[], float]) -> None:
        counts["samples_skipped"] = 0
        self._counts = counts
        self._clock_ms = clock_ms
        self._of: dict[Connection, Subscriber] = {}
        self._to_all: list[Subscriber] = []
        self._to_loop: dict[int, list[Subscriber]] = {}
        self._last: dict[int, Arrival] = {}
        self._live: dict[int, bool] = {}

    def add(self, connection: Connection) -> None:
        subscriber = self._of[connection] = Subscriber(connection, self._counts)
        self._enrol(subscriber, frozenset())
        subscriber.timer = asyncio.get_running_loop().call_later(_GREETING_S, self._greet, subscriber)

    def remove(self, connection: Connection) -> None:
        self._withdraw(self._of.pop(connection))

    def subscribe(self, connection: Connection, loops: frozenset[int] | None) -> None:
        subscriber = self._of[connection]
        self._withdraw(subscriber)
        had, subscriber.loops = subscriber.loops, loops
        self._enrol(subscriber, had)
        self._greet(subscriber)
        if loops:
            subscriber.timer = asyncio.get_running_loop().call_later(
                _UNHEARD_S, self._tell_unheard, subscriber
            )

    def flush(self, connection: Connection) -> None:
        self._of[connection].flush(self._clock_ms())

    def deliver(self, arrival: Arrival) -> None:
        self._last[arrival.loop] = arrival
        own = self._to_loop.get(arrival.loop, ())
        if own or self._to_all:
            line = sample_line(arrival, arrival.time_ms)
            for subscriber in own:
                subscriber.put_sample(arrival, line)
            for subscriber in self._to_all:
                subscriber.put_sample(arrival, line)

    def announce(self, loop: int, live: bool) -> None:
        self._live[loop] = live
        now_ms = self._clock_ms()
        for subscriber in (*self._to_loop.get(loop, ()), *self._to_all):
            subscriber.queue((loop, live), now_ms)
            subscriber.flush(now_ms)

    def _enrol(self, subscriber: Subscriber, had: frozenset[int] | None) -> None:
        """List it, and queue the state of the loops that are new to it."""
        if subscriber.loops is None:
            self._to_all.append(subscriber)
        for loop in subscriber.loops or ():
            self._to_loop.setdefault(loop, []).append(subscriber)
        now_ms = self._clock_ms()
        for loop, live in self._live.items():
            if had is not None and loop not in had:
                if loop in self._last:
                    subscriber.queue(self._last[loop], now_ms)
                subscriber.queue((loop, live), now_ms)

    def _withdraw(self, subscriber: Subscriber) -> None:
        if subscriber.timer is not None:
            subscriber.timer.cancel()
        if subscriber.loops is None:
            self._to_all.remove(subscriber)
        for loop in subscriber.loops or ():
            self._to_loop[loop].remove(subscriber)
            if not self._to_loop[loop]:
                del self._to_loop[loop]

    def _greet(self, subscriber: Subscriber) -> None:
        subscriber.greeted = True
        subscriber.flush(self._clock_ms())

    def _tell_unheard(self, subscriber: Subscriber) -> None:
        """A controller must also fail safe for a sensor that was dead before this daemon started."""
        now_ms = self._clock_ms()
        for loop in sorted((subscriber.loops or frozenset()) - self._live.keys()):
            subscriber.queue((loop, False), now_ms)
        subscriber.flush(now_ms)
