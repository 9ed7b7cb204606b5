"""The receiver's apps. Each gets the loops that it asked for, and a slow one costs the others nothing."""

import asyncio
import math
from collections import Counter, deque
from collections.abc import Callable, Iterable

from gotl.apps.connection import Connection, json_line
from gotl_protocol.records.trace import Arrival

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
    """While its socket is full it has a backlog."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.loops: frozenset[int] | None = None
        self.greeted = self.parked = False
        self.timer: asyncio.TimerHandle | None = None
        self.backlog: deque[Arrival | Event] = deque()
        self.written: dict[int, Arrival] = {}
        self._queued_ms: deque[float] = deque()
        self._told_stale: set[int] = set()

    def queue(self, item: Arrival | Event, now_ms: float) -> None:
        self.backlog.append(item)
        self._queued_ms.append(now_ms)

    def is_behind(self, known_loops: int, now_ms: float) -> bool:
        # A greeting has a sample and an event for each loop.
        too_long = len(self.backlog) > MAX_BACKLOG + 2 * known_loops
        return too_long or (bool(self.backlog) and now_ms - self._queued_ms[0] > _BACKLOG_MS)

    def forget(self) -> int:
        """Drop the backlog, and return how many samples it had."""
        samples = sum(isinstance(item, Arrival) for item in self.backlog)
        self.backlog.clear()
        self._queued_ms.clear()
        return samples

    def flush(self, now_ms: float) -> None:
        while self.backlog and self.greeted and not self.connection.unsent:
            lines = []
            for _ in range(min(len(self.backlog), _LINES_PER_WRITE)):
                self._queued_ms.popleft()
                lines.append(self._line(self.backlog.popleft(), now_ms))
            self.connection.write(b"".join(lines))

    def _line(self, item: Arrival | Event, now_ms: float) -> bytes:
        loop = item.loop if isinstance(item, Arrival) else item[0]
        if self.loops is not None and loop not in self.loops:
            return b""
        if not isinstance(item, Arrival):
            return self._tell(loop, item[1])
        if self.written.get(loop) is item:
            return b""
        self.written[loop] = item
        # If it missed the `live` before this sample, it would also be denied the `stale` after it.
        return self._tell(loop, True) + sample_line(item, now_ms)

    def _tell(self, loop: int, live: bool) -> bytes:
        if live != (loop in self._told_stale):
            return b""
        self._told_stale ^= {loop}
        return json_line({"loop": loop, "event": "live" if live else "stale"})


class Subscribers:
    """One that falls far behind is parked: it costs a sample nothing, and is greeted anew once it reads."""

    def __init__(self, counts: Counter[str], clock_ms: Callable[[], float]) -> None:
        counts["samples_skipped"] = 0
        self._counts = counts
        self._clock_ms = clock_ms
        self._of: dict[Connection, Subscriber] = {}
        # By loop, with None for those that take every loop.
        self._listed: dict[int | None, list[Subscriber]] = {}
        self._parked: Counter[int | None] = Counter()
        self._last: dict[int, Arrival] = {}
        self._live: dict[int, bool] = {}

    def add(self, connection: Connection) -> None:
        subscriber = self._of[connection] = Subscriber(connection)
        self._enrol(subscriber, frozenset())
        subscriber.timer = asyncio.get_running_loop().call_later(_GREETING_S, self._greet, subscriber)

    def remove(self, connection: Connection) -> None:
        self._withdraw(self._of.pop(connection))

    def subscribe(self, connection: Connection, loops: frozenset[int] | None) -> None:
        subscriber = self._of[connection]
        had = frozenset() if subscriber.parked else subscriber.loops
        self._withdraw(subscriber)
        subscriber.loops = loops
        self._enrol(subscriber, had)
        if loops:
            subscriber.timer = asyncio.get_running_loop().call_later(
                _UNHEARD_S, self._tell_unheard, subscriber
            )
        self._greet(subscriber)

    def flush(self, connection: Connection) -> None:
        subscriber, now_ms = self._of[connection], self._clock_ms()
        self._park_if_behind(subscriber, now_ms)
        if not subscriber.parked:
            subscriber.flush(now_ms)
        elif not connection.unsent:
            self.subscribe(connection, subscriber.loops)

    def deliver(self, arrival: Arrival) -> None:
        loop, listed = arrival.loop, self._listed
        self._last[loop] = arrival
        if self._parked:
            self._counts["samples_skipped"] += self._parked[loop] + self._parked[None]
        line = b""
        for subscriber in (*listed.get(loop, ()), *listed.get(None, ())):
            if subscriber.backlog or subscriber.connection.unsent or not subscriber.greeted:
                subscriber.queue(arrival, arrival.time_ms)
                self._park_if_behind(subscriber, arrival.time_ms)
            else:
                line = line or sample_line(arrival, arrival.time_ms)
                subscriber.connection.write(line)
                subscriber.written[loop] = arrival

    def announce(self, loop: int, live: bool) -> None:
        self._live[loop] = live
        now_ms = self._clock_ms()
        for subscriber in (*self._listed.get(loop, ()), *self._listed.get(None, ())):
            subscriber.queue((loop, live), now_ms)
            self.flush(subscriber.connection)

    def _enrol(self, subscriber: Subscriber, had: frozenset[int] | None) -> None:
        """List it, and queue the state of the loops that are new to it."""
        for key in _keys(subscriber):
            self._listed.setdefault(key, []).append(subscriber)
        if had is None:
            return
        known = self._live.keys() if subscriber.loops is None else self._live.keys() & subscriber.loops
        now_ms, written = self._clock_ms(), subscriber.written
        # The longest neglected first, or one that is parked again and again would never get the last loops.
        for loop in sorted(known - had, key=lambda n: (written[n].time_ms if n in written else -math.inf, n)):
            if loop in self._last:
                subscriber.queue(self._last[loop], now_ms)
            subscriber.queue((loop, self._live[loop]), now_ms)

    def _withdraw(self, subscriber: Subscriber) -> None:
        if subscriber.timer is not None:
            subscriber.timer.cancel()
        if subscriber.parked:
            subscriber.parked = False
            self._parked -= Counter(_keys(subscriber))
        else:
            self._unlist(subscriber)

    def _unlist(self, subscriber: Subscriber) -> None:
        for key in _keys(subscriber):
            self._listed[key].remove(subscriber)
            if not self._listed[key]:
                del self._listed[key]

    def _park_if_behind(self, subscriber: Subscriber, now_ms: float) -> None:
        if not subscriber.parked and subscriber.is_behind(len(self._live), now_ms):
            self._unlist(subscriber)
            subscriber.parked = True
            self._parked.update(_keys(subscriber))
            self._counts["samples_skipped"] += subscriber.forget()

    def _greet(self, subscriber: Subscriber) -> None:
        subscriber.greeted = True
        self.flush(subscriber.connection)

    def _tell_unheard(self, subscriber: Subscriber) -> None:
        """A controller must also fail safe for a sensor that was dead before this daemon started."""
        now_ms = self._clock_ms()
        for loop in sorted((subscriber.loops or frozenset()) - self._live.keys()):
            subscriber.queue((loop, False), now_ms)
        self.flush(subscriber.connection)


def _keys(subscriber: Subscriber) -> Iterable[int | None]:
    return (None,) if subscriber.loops is None else subscriber.loops
