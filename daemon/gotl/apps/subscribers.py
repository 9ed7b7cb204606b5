"""The apps that listen. Each gets the loops that it asked for, and a slow one costs the others nothing."""

import asyncio
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable
from itertools import accumulate, repeat, starmap
from typing import Any

from gotl.apps.connection import Connection
from gotl.apps.requests import json_line, json_lines, weight_bytes
from gotl.runtime.clock import clock_ms
from gotl_protocol.records.trace import Arrival
from gotl_protocol.session.events import Change, LoopKey, named
from gotl_protocol.session.samples import SampleError, loop_id
from gotl_protocol.session.slots import NEVER_HEARD, Slots
from gotl_protocol.wire.messages import MAX_LOOPS, MAX_PATTERNS
from gotl_protocol.wire.values import LoopId, is_name, matcher

MAX_BACKLOG = 20_000
MAX_KEPT_EVENTS = 2**14
MAX_KEPT_BYTES = 16 * 2**20
PULSE_MS = 200.0

_BACKLOG_MS = 1000.0
_GREETING_S = 0.02  # time to say which loops, before the last values of all are sent
_GREETING_WITH_EVENTS_S = 0.25  # so that a slow `gotl status` does not take what is kept for another
_UNHEARD_S = 1.0
_LINES_PER_WRITE = 1024

Item = Arrival | Change


def sample_line(arrival: Arrival, age_ms: float, time_ms: float) -> dict[str, Any]:
    line = {
        "loop": arrival.loop,
        "run": arrival.run,
        "step": arrival.step,
        "from": arrival.gateway,
        "value" if arrival.x is None else "x": arrival.value if arrival.x is None else arrival.x,
        "age_ms": math.floor(age_ms * 100.0) / 100,
        "time_ms": time_ms,
    }
    if arrival.gateway is None:
        del line["from"]
    if arrival.is_event:
        line["goal"] = "event"
    return line


class Wish:
    """The loops that a `subscribe` names."""

    def __init__(self, loops: Any = None, gateways: Any = None) -> None:
        """Raises `SampleError`."""
        given = [] if loops is None else list(map(loop_id, _as_list(loops, MAX_LOOPS)))
        patterns = _as_list([each for each in given if type(each) is str and "*" in each], MAX_PATTERNS)
        names = ["*"] if gateways is None else _as_list(gateways, MAX_PATTERNS)
        if not all(map(is_name, names)):
            raise SampleError("from must be a gateway's name, a pattern, or a list of them")
        self.exact: set[LoopId] = set(given).difference(patterns)
        self._all, self._fits, self._is_from = loops is None, matcher(patterns), matcher(names)

    def __call__(self, key: LoopKey) -> bool:
        gateway, loop = key
        wanted = self._all or loop in self.exact or bool(self._fits(str(loop)))
        return wanted and (gateway is None or bool(self._is_from(gateway)))


class Untaken:
    """The events that have been written to no app yet, the oldest first."""

    def __init__(self, counts: Counter[str]) -> None:
        self.events: OrderedDict[int, tuple[Arrival, int]] = OrderedDict()
        self._counts = counts
        self._bytes = 0

    def add(self, event: Arrival) -> None:
        self.events[id(event)] = event, (size_bytes := weight_bytes(event.x, event.value))
        self._bytes += size_bytes
        while len(self.events) > MAX_KEPT_EVENTS or self._bytes > MAX_KEPT_BYTES:
            self._drop_oldest()

    def remove(self, event: Arrival) -> None:
        self._bytes -= self.events.pop(id(event), (event, 0))[1]

    def expire(self, taken_before_ms: float) -> None:
        while self.events and (oldest := self._oldest()).time_ms - oldest.age_ms < taken_before_ms:
            self._drop_oldest()

    def _oldest(self) -> Arrival:
        return next(iter(self.events.values()))[0]

    def _drop_oldest(self) -> None:
        self.remove(self._oldest())
        self._counts["events_dropped"] += 1


class Subscriber:
    """While its socket is full it has a backlog."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.wants: Callable[[LoopKey], bool] = _nothing
        self.greeted = self.parked = self.pulsed = self.owed_pulse = False
        self.timer: asyncio.TimerHandle | None = None
        self.backlog: deque[Item] = deque()
        self.backlog_ms = 0.0  # since when it has had one, or has not worked off what it had a second ago
        self.backlog_left = 0
        self.events_dropped = 0
        self.written: dict[LoopKey, Arrival] = {}
        self.stale: dict[LoopKey, str] = {}

    def lines(self, items: list[Item], max_age_ms: float, now_ms: float) -> list[dict[str, Any]]:
        """A command that has grown too old has none."""
        lines, written, time_ms = [], self.written, math.floor(now_ms * 100.0) / 100
        for item in items:
            if isinstance(item, Arrival):
                if written.get(key := (item.gateway, item.loop)) is item:
                    continue  # a greeting has had it
                written[key] = item
                if (age_ms := item.age_ms + now_ms - item.time_ms) <= max_age_ms:
                    lines.append(sample_line(item, age_ms, time_ms))
                    if max_age_ms < math.inf:
                        lines[-1]["max_age_ms"] = max_age_ms
            elif line := self._tell(item):
                lines.append(line)
        return lines

    def _tell(self, change: Change) -> dict[str, Any] | None:
        if change.key[0] is not None and self.stale.get(unheard := (None, change.key[1])) == NEVER_HEARD:
            self.stale[change.key] = self.stale.pop(unheard)  # it was told before the loop had a gateway
        if self.stale.get(change.key) == change.cause:
            return None
        if change.cause is None:
            del self.stale[change.key]
            return named(change.key) | {"event": "live"}
        self.stale[change.key] = change.cause
        return named(change.key) | {"event": "stale", "cause": change.cause}


class Subscribers:
    """One that falls far behind is parked: only events are kept for it, and it is greeted anew once it reads."""

    def __init__(self, counts: Counter[str], slots: Slots) -> None:
        self.max_age_ms = math.inf
        counts["samples_skipped"] = counts["events_dropped"] = 0
        self._counts = counts
        self._slots = slots
        self._of: dict[Connection, Subscriber] = {}
        self._routes: dict[LoopKey, list[Subscriber]] = {}
        self._untaken = Untaken(counts)
        self._pulsed_ms = -math.inf

    def add(self, connection: Connection) -> None:
        """It gets every loop, unless it says otherwise at once."""
        subscriber = self._of[connection] = Subscriber(connection)
        connection.listens, subscriber.wants = True, Wish()
        self._routes.clear()
        wait_s = _GREETING_WITH_EVENTS_S if self._untaken.events else _GREETING_S
        # One that has only written a command or a request may never read an event.
        subscriber.timer = asyncio.get_running_loop().call_later(
            wait_s, lambda: self._greet(subscriber, _nothing, with_events=not connection.has_spoken)
        )

    def remove(self, connection: Connection) -> None:
        if (subscriber := self._of.pop(connection, None)) is not None:
            self._routes.clear()
            if subscriber.timer is not None:
                subscriber.timer.cancel()

    def subscribe(self, connection: Connection, request: dict[str, Any]) -> None:
        wish = Wish(request["subscribe"], request.get("from"))
        if connection not in self._of:
            self._of[connection] = Subscriber(connection)
        subscriber = self._of[connection]
        connection.listens = connection.listens or request["subscribe"] != []
        subscriber.pulsed = subscriber.owed_pulse = bool(request.get("pulse"))
        if subscriber.timer is not None:
            subscriber.timer.cancel()
        had = subscriber.wants if subscriber.greeted else _nothing
        subscriber.wants = _nothing if request["subscribe"] == [] else wish
        subscriber.backlog = deque(item for item in subscriber.backlog if subscriber.wants(_key_of(item)))
        self._routes.clear()
        if wish.exact:
            subscriber.timer = asyncio.get_running_loop().call_later(
                _UNHEARD_S, self._tell_unheard, subscriber, wish
            )
        self._greet(subscriber, had, with_events=True)

    def take(self, items: Iterable[Item]) -> None:
        routes, touched = self._routes, dict[Subscriber, None]()
        for item in items:
            if isinstance(item, Arrival):
                key, is_event = (item.gateway, item.loop), item.is_event
                if is_event:
                    self._untaken.add(item)
            else:
                key, is_event = item.key, False
            listeners = routes.get(key)
            if listeners is None:
                listeners = routes[key] = [each for each in self._of.values() if each.wants(key)]
            for subscriber in listeners:
                if is_event or not subscriber.parked:
                    subscriber.backlog.append(item)
                    touched[subscriber] = None
                else:
                    self._counts["samples_skipped"] += isinstance(item, Arrival)
        now_ms = clock_ms()
        for subscriber in touched:
            self._write(subscriber, now_ms)

    def on_drained(self, connection: Connection) -> None:
        if subscriber := self._of.get(connection):
            self._write(subscriber, clock_ms())

    def review(self, now_ms: float) -> None:
        if now_ms - self._pulsed_ms < PULSE_MS:
            return
        self._pulsed_ms = now_ms
        self._untaken.expire(now_ms - self.max_age_ms)
        slots = self._slots
        if len(self._routes) > 2 * len(slots):
            self._routes.clear()
        for subscriber in self._of.values():
            if len(subscriber.written) > 2 * len(slots):  # loops come and go
                subscriber.written = {key: last for key, last in subscriber.written.items() if key in slots}
                subscriber.stale = {key: cause for key, cause in subscriber.stale.items() if key in slots}
            subscriber.owed_pulse = subscriber.pulsed
            if subscriber.pulsed or subscriber.backlog:
                self._write(subscriber, now_ms)

    def _write(self, subscriber: Subscriber, now_ms: float) -> None:
        connection, backlog = subscriber.connection, subscriber.backlog
        if subscriber.backlog_left > 0 and now_ms - subscriber.backlog_ms > _BACKLOG_MS:
            self._park(subscriber)
        while subscriber.greeted and not connection.unsent:
            if subscriber.events_dropped:
                text = f"{subscriber.events_dropped} events were dropped, because none was being read"
                connection.write(json_line({"error": text, "loop": None}))
                subscriber.events_dropped = 0
            elif backlog:
                self._write_some(subscriber, now_ms)
            elif subscriber.parked:
                subscriber.parked, subscriber.owed_pulse = False, subscriber.pulsed
                self._queue_states(subscriber, _nothing)
            else:
                if subscriber.owed_pulse:
                    connection.write(json_line({"pulse": int(now_ms * 100) / 100}))
                subscriber.owed_pulse, subscriber.backlog_left = False, 0
                return
        # A greeting has a sample and a change for each loop.
        if len(backlog) > MAX_BACKLOG + 2 * len(self._slots):
            self._park(subscriber)
        if subscriber.backlog_left <= 0:
            subscriber.backlog_ms, subscriber.backlog_left = now_ms, len(backlog)

    def _write_some(self, subscriber: Subscriber, now_ms: float) -> None:
        backlog = subscriber.backlog
        items = list(starmap(backlog.popleft, repeat((), min(len(backlog), _LINES_PER_WRITE))))
        subscriber.backlog_left -= len(items)
        subscriber.connection.write(json_lines(subscriber.lines(items, self.max_age_ms, now_ms)))
        # An app may have hung up a moment ago, and its events are then for the next.
        if self._untaken.events and not subscriber.connection.deaf:
            for item in items:
                if isinstance(item, Arrival) and item.age_ms + now_ms - item.time_ms <= self.max_age_ms:
                    self._untaken.remove(item)

    def _park(self, subscriber: Subscriber) -> None:
        samples = [item for item in subscriber.backlog if isinstance(item, Arrival)]
        events = [sample for sample in samples if sample.is_event]
        sizes = accumulate(
            weight_bytes(event.x, event.value) for event in reversed(events[-MAX_KEPT_EVENTS:])
        )
        dropped = len(events) - sum(size <= MAX_KEPT_BYTES for size in sizes)
        self._counts["samples_skipped"] += len(samples) - len(events)
        subscriber.events_dropped += dropped
        subscriber.backlog.clear()
        subscriber.backlog += events[dropped:]
        subscriber.parked, subscriber.backlog_left = True, 0

    def _queue_states(self, subscriber: Subscriber, had: Callable[[LoopKey], bool]) -> None:
        wants, written = subscriber.wants, subscriber.written
        slots = [slot for key, slot in self._slots.items() if wants(key) and not had(key) and slot.known]
        # The longest neglected first, or one that is parked again and again would never get the last loops.
        for slot in sorted(
            slots, key=lambda slot: written[slot.key].time_ms if slot.key in written else -math.inf
        ):
            if slot.cause is None:
                subscriber.backlog.append(Change(slot.key, None))
            if slot.last is not None and not slot.last.is_event:
                subscriber.backlog.append(slot.last)
            subscriber.backlog.append(Change(slot.key, slot.cause))

    def _greet(self, subscriber: Subscriber, had: Callable[[LoopKey], bool], with_events: bool) -> None:
        wants, backlog = subscriber.wants, subscriber.backlog
        if not subscriber.greeted:
            # Each loop's state follows its last sample below.
            backlog = subscriber.backlog = deque(item for item in backlog if isinstance(item, Arrival))
        subscriber.greeted = True
        if wants is not _nothing:
            if with_events:
                queued, kept = set(map(id, backlog)), reversed(self._untaken.events.values())
                backlog.extendleft(
                    event
                    for event, _ in kept
                    if id(event) not in queued and wants((event.gateway, event.loop))
                )
            if not subscriber.parked:
                self._queue_states(subscriber, had)
        self._write(subscriber, clock_ms())

    def _tell_unheard(self, subscriber: Subscriber, wish: Wish) -> None:
        """A controller must also fail safe for a sensor that was dead before this daemon started."""
        heard = {loop for (_, loop), slot in self._slots.items() if slot.known and wish(slot.key)}
        subscriber.backlog += (
            Change((None, loop), NEVER_HEARD) for loop in sorted(wish.exact - heard, key=str)
        )
        self._write(subscriber, clock_ms())


def _key_of(item: Item) -> LoopKey:
    return (item.gateway, item.loop) if isinstance(item, Arrival) else item.key


def _nothing(key: LoopKey) -> bool:
    return False


def _as_list(given: Any, most: int) -> list[Any]:
    items = given if type(given) is list else [given]
    if len(items) > most:
        raise SampleError(f"a subscription has at most {MAX_LOOPS:,} loops and {MAX_PATTERNS} patterns")
    return items
