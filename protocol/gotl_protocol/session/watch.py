"""Keeps an eye on a sender's loops: who writes each, whose app has gone or fallen silent, and what has expired."""

import heapq
import math
from collections.abc import Callable, Hashable

from gotl_protocol.path.path import DEFAULT_HEARTBEAT_MS, LONGEST_HEARTBEAT_MS
from gotl_protocol.session.dispatch import Dispatch
from gotl_protocol.session.events import Output
from gotl_protocol.session.life import APP_GONE, APP_SILENT, LEAST_SILENCE_MS
from gotl_protocol.session.samples import EVENT, SampleError
from gotl_protocol.session.source import NOBODY, Source

RECENT_MS = 5000.0

_RETURN_MS = 100.0  # an app that connects again within this time has not gone
_OLDEST_FRESH_MS = 1000.0  # a driver may be this late with its samples and still count as writing
_TAKEOVER_MS = 1000.0  # of a loop whose app has no regular period
_HEARTBEAT_PERIODS = 1.25  # so that a sample on time always comes before the heartbeat
_IDLE_HEARTBEATS = 10  # a loop that has rested for this many heartbeats asks for no more than that


class Watch:
    def __init__(self, out: Output, dispatch: Dispatch) -> None:
        self.has_left: Callable[[Hashable], bool] = lambda app: False
        """Whether an app has hung up, though `on_app_gone` has not been called yet."""
        self.heartbeat_ms = DEFAULT_HEARTBEAT_MS
        """What the fastest loop calls for."""
        self.beyond_tolerance = 0
        self.gone: dict[Source, None] = {}
        """The loops whose apps have gone, the longest gone first."""
        self._out = out
        self._dispatch = dispatch
        self._due: list[tuple[float, int]] = []
        self._written: dict[Hashable, dict[Source, None]] = {}
        self._busy_ms = self._swept_ms = -math.inf

    def check_writer(self, source: Source, app: Hashable, written_ms: float) -> None:
        life = source.life
        if app is not life.writer and life.writer in life.writers and not self.has_left(life.writer):
            silent_ms = life.silent_at_ms()
            if written_ms < (silent_ms if silent_ms < math.inf else life.heard_ms + _TAKEOVER_MS):
                raise SampleError("another app is writing this loop; stop it, or give each its own loop")

    def note_writer(self, source: Source, app: Hashable) -> None:
        life = source.life
        if source.goal == EVENT:
            self.heartbeat_ms = DEFAULT_HEARTBEAT_MS
        if app is not life.writer or app not in life.writers:
            if source.goal != EVENT:
                life.writers.clear()
            self._written.setdefault(app, {})[source] = None
            life.writer, life.left_ms = app, math.inf
            life.writers.add(app)
            self.gone.pop(source, None)

    def hear(self, source: Source, written_ms: float, now_ms: float) -> None:
        """The loop has taken a sample."""
        taken_ms, self._busy_ms = source.loop.signal.sample_ms, now_ms
        if written_ms - taken_ms > _OLDEST_FRESH_MS:
            heard_ms = taken_ms + _OLDEST_FRESH_MS
        else:
            heard_ms = written_ms if written_ms > taken_ms else taken_ms
        source.life.hear(heard_ms)
        if heard_ms + LEAST_SILENCE_MS < source.watch_ms:
            self.look_again(source, source.life.silent_at_ms())
        if (
            self.heartbeat_ms > DEFAULT_HEARTBEAT_MS
            and self.heartbeat_ms > _HEARTBEAT_PERIODS * source.loop.signal.period_ms
        ):
            self.heartbeat_ms = min(self.heartbeat_ms, _in_range(_heartbeat_for(source, now_ms)))

    def look_again(self, source: Source, due_ms: float) -> None:
        if due_ms < source.watch_ms:
            source.watch_ms = due_ms
            heapq.heappush(self._due, (due_ms, source.index))

    def on_app_gone(self, app: Hashable, now_ms: float) -> None:
        for source in self._written.pop(app, ()):
            life, source.regular = source.life, NOBODY
            life.writers.discard(app)
            if not life.writers:
                life.left_ms = now_ms
                self.look_again(source, now_ms + _RETURN_MS)

    def review(self, read_ms: float, now_ms: float) -> None:
        """Every line written before `read_ms` has been offered."""
        due, sources = self._due, self._dispatch.sources
        while due and due[0][0] <= read_ms:
            due_ms, index = heapq.heappop(due)
            if due_ms == sources[index].watch_ms:
                self._look_at(sources[index], read_ms, now_ms)
        # With no sample since the last sweep, the next matters only once the rest has grown by half.
        if now_ms - self._swept_ms >= max(RECENT_MS, min(self._rested_ms() / 2, LONGEST_HEARTBEAT_MS)):
            self._sweep(now_ms)

    def _rested_ms(self) -> float:
        return self._swept_ms - self._busy_ms if self._swept_ms > self._busy_ms else 0.0

    def _look_at(self, source: Source, read_ms: float, now_ms: float) -> None:
        life, source.watch_ms = source.life, math.inf
        gone_ms, silent_ms = life.left_ms + _RETURN_MS, life.silent_at_ms()
        cause = APP_GONE if read_ms >= gone_ms else APP_SILENT if read_ms >= silent_ms else life.cause
        expiry_ms = self._dispatch.expire(source, now_ms)
        if cause != life.cause:
            life.cause, source.regular = cause, NOBODY
            self._dispatch.tell_cause(source, now_ms)
            self._out.notice(cause or "", loop=source.id)
        if cause == APP_GONE:
            self.gone[source] = None
        self.look_again(
            source, min((at for at in (gone_ms, silent_ms, expiry_ms) if at > read_ms), default=math.inf)
        )

    def _sweep(self, now_ms: float) -> None:
        if self._busy_ms == -math.inf:
            self._busy_ms = now_ms
        self._swept_ms, self.beyond_tolerance, shortest_ms = now_ms, 0, math.inf
        for source in self._dispatch.sources:
            if source.life.cause is None and source.step >= 0:
                self.beyond_tolerance += now_ms - source.behind_ms < RECENT_MS
                if (heartbeat_ms := _heartbeat_for(source, now_ms)) < shortest_ms:
                    shortest_ms = heartbeat_ms
        idle_ms = (now_ms - self._busy_ms) / _IDLE_HEARTBEATS
        self.heartbeat_ms = _in_range(shortest_ms if shortest_ms < math.inf else idle_ms)


def _heartbeat_for(source: Source, now_ms: float) -> float:
    """A loop's failure is to be noticed within a few of its periods. An event may be needed at any time."""
    if source.goal == EVENT:
        return DEFAULT_HEARTBEAT_MS
    flowing_ms = _HEARTBEAT_PERIODS * source.loop.signal.period_ms
    resting_ms = (now_ms - source.life.heard_ms) / _IDLE_HEARTBEATS
    return flowing_ms if flowing_ms > resting_ms else resting_ms


def _in_range(heartbeat_ms: float) -> float:
    return max(DEFAULT_HEARTBEAT_MS, min(heartbeat_ms, LONGEST_HEARTBEAT_MS))
