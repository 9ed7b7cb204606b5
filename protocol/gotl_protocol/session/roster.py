"""A sender's loops: adding them, fitting one to a sample in which more is new than numbers, and their limits."""

from collections.abc import Callable, Hashable
from itertools import islice
from typing import Any, NamedTuple

from gotl_protocol.policies.shadow import Shadow
from gotl_protocol.session.dispatch import Dispatch
from gotl_protocol.session.events import Output
from gotl_protocol.session.life import APP_SILENT
from gotl_protocol.session.mail import MAX_QUEUED, MAX_QUEUED_BYTES
from gotl_protocol.session.outbox import Stream
from gotl_protocol.session.samples import (
    EVENT,
    Content,
    SampleError,
    Settings,
)
from gotl_protocol.session.source import NOBODY, Source
from gotl_protocol.session.watch import Watch
from gotl_protocol.wire.handshake import RandomBytes
from gotl_protocol.wire.messages import MAX_ALL_BYTES, MAX_ALL_LEAVES, MAX_LOOPS, MAX_RUN, MAX_STEP
from gotl_protocol.wire.values import LoopId

_NEARLY_FULL = 7 / 8  # which leaves room for the largest sample
_GONE_TO_TRY = 256  # so that a refusal is quick


class _Change(NamedTuple):
    reshaped: bool
    restated: bool
    changed: bool
    """In a state that is not ignored."""
    must_arrive: bool


class Roster:
    def __init__(
        self,
        out: Output,
        dispatch: Dispatch,
        settings_for: Callable[[LoopId], Settings],
        random_bytes: RandomBytes,
        commands: bool,
    ) -> None:
        self.sources: dict[LoopId, Source] = {}
        self.on_new: Callable[[Source, float], None] = lambda source, now_ms: None
        self.dispatch = dispatch
        self.watch = Watch(out, dispatch)
        self._out = out
        self._settings_for = settings_for
        self._random_bytes = random_bytes
        self._commands = commands
        self._leaves = self._bytes = 0

    def declare(self, loop_id: LoopId, now_ms: float) -> Source:
        """A loop that has had no sample yet."""
        return self.sources.get(loop_id) or self._add(self._new_source(loop_id), now_ms)

    def source_for(self, loop_id: LoopId) -> Source:
        """A new loop is added only once it has taken a sample. Raises `SampleError`."""
        return self.sources.get(loop_id) or self._new_source(loop_id)

    def reconfigure(self) -> None:
        for source in self.sources.values():
            self.set_settings(source, self._settings_for(source.id))
            source.shadow = source.settings.shadow and Shadow(source.settings.shadow)

    def set_settings(self, source: Source, settings: Settings) -> None:
        """A policy of the same name goes on as it is."""
        source.settings, source.regular = settings, NOBODY
        if settings.policy.name != source.policy_name:
            self._out.notice(
                "policy_changed", loop=source.id, model=settings.policy.name, previous=source.policy_name
            )
            source.set_policy(settings.policy)
        if source.skeleton:
            source.reshape(source.is_x, source.skeleton, source.leaves, self._commands)
            self.dispatch.route(source)

    def _new_source(self, loop_id: LoopId) -> Source:
        """Where room is short, it is to take the place of a loop whose app has gone."""
        gone = (each for each in islice(self.watch.gone, _GONE_TO_TRY) if not len(each.stream))
        if len(self.sources) >= MAX_LOOPS:
            if (old := next(gone, None)) is None:
                raise SampleError(
                    f"a gateway has at most {MAX_LOOPS:,} loops that are in use or have samples still to send"
                )
        elif _share(self._leaves, self._bytes) > _NEARLY_FULL:
            # One that is not granted has yet to send its last sample.
            told = (each for each in gone if each.granted)
            old = max(told, key=lambda each: _share(len(each.leaves), each.size_bytes), default=None)
        else:
            old = None
        stream = old.stream if old else Stream(len(self.dispatch.sources) + 1)
        run = int.from_bytes(self._random_bytes(4)) & MAX_RUN
        return Source(loop_id, stream, run, self._settings_for(loop_id))

    def _holder(self, source: Source) -> Source:
        """The loop that has this one's place now: itself, unless it is to succeed another."""
        return self.dispatch.sources[source.index] if source.index < len(self.dispatch.sources) else source

    def _add(self, source: Source, now_ms: float) -> Source:
        if (old := self._holder(source)) is not source:
            del self.sources[old.id], self.watch.gone[old]
            self._leaves, self._bytes = self._leaves - len(old.leaves), self._bytes - old.size_bytes
            source.succeed(old)
        self.sources[source.id] = source
        self.dispatch.place(source)
        self.on_new(source, now_ms)
        return source

    def _adapt(
        self,
        source: Source,
        content: Content,
        step: int,
        asked: dict[str, Any],
        app: Hashable,
        size_bytes: int,
        written_ms: float,
        now_ms: float,
    ) -> _Change:
        """Make a loop ready for a sample in which more is new than numbers, or else raise `SampleError`."""
        is_x, skeleton, leaves, states = content
        new_run = step <= source.step or step > MAX_STEP
        same = skeleton == source.skeleton and is_x == source.is_x and not new_run
        is_event = (asked.get("goal") or source.settings.aims.goal) == EVENT
        # The first sample counts as a change only if it has a state, so that just the newest waits for the link.
        changed = (
            source.changes_state(states)
            if same
            else states is not None or not leaves or (source.step >= 0 and not new_run)
        )
        must_arrive = is_event or (changed and not is_x)
        if not is_event:
            self.watch.check_writer(source, app, written_ms)
        if not same or asked is not source.asked:
            self._check_shape(source, is_x, len(leaves), asked, new_run and app not in source.life.writers)
        self._check_room(source, size_bytes, must_arrive, is_event)

        if source.id not in self.sources:
            self._add(source, now_ms)
        if new_run:
            source.begin_run((source.run + 1) & MAX_RUN)
            self.dispatch.place(source)
            self._out.notice("run_started", loop=source.id, run=source.run, step=step % (MAX_STEP + 1))
        self._leaves += len(leaves) - len(source.leaves)
        self._bytes += size_bytes - source.size_bytes
        source.size_bytes = size_bytes
        reshaped, restated = (
            not same or asked is not source.asked or source.has_turned(leaves),
            states != source.states,
        )
        if reshaped:
            source.asked = asked
            source.reshape(is_x, skeleton, leaves, self._commands)
        elif restated:
            source.set_states(states)
        if source.shadow is not None:
            source.shadow.follow(source.loop)
        self.watch.note_writer(source, app)
        return _Change(reshaped, restated, changed, must_arrive)

    def _follow_up(self, source: Source, change: _Change, now_ms: float) -> None:
        """The loop has taken the sample that `_adapt` made it ready for."""
        loop, life = source.loop, source.life
        # A line that has lain unread for long does not show that its app is writing now.
        was_trusted, life.cause = (
            life.cause is None,
            None if now_ms < life.silent_at_ms() else life.cause and APP_SILENT,
        )
        revived = not was_trusted and life.cause is None
        if change.reshaped or change.restated or revived:
            # A change among the ignored states alone is no news.
            loop.owed = loop.owed or change.reshaped or change.changed or not was_trusted
            loop.unsent = loop.unsent or loop.owed
        if source.review_gap() or change.reshaped or change.restated or revived:
            self.dispatch.route(source)
        if self._commands:
            source.unsettled_step, source.withdrawn = -1 if change.must_arrive else source.step, False
            self.watch.look_again(source, loop.signal.sample_ms + self.dispatch.lifetime_ms)
        is_special = self._commands or source.goal == EVENT or life.cause or source.shadow
        source.regular = NOBODY if is_special else life.writer

    def _check_shape(
        self, source: Source, is_x: bool, count: int, asked: dict[str, Any], afresh: bool
    ) -> None:
        limits, tolerance = source.settings.limits, asked.get("tolerance", source.settings.aims.tolerance)
        if is_x and limits and count != len(limits):
            raise SampleError(f"x has {count} components, but the loop's limits are for {len(limits)}")
        if is_x and type(tolerance) is list and count != len(tolerance):
            raise SampleError(f"x has {count} components, but the loop's tolerance is for {len(tolerance)}")
        if is_x and source.is_x and count != len(source.leaves) and not afresh:
            raise SampleError(
                f"x has {count} components, but this run has {len(source.leaves)}; "
                "to change that, reconnect and start again at step 0"
            )
        if self._leaves + count - len(self._holder(source).leaves) > MAX_ALL_LEAVES:
            raise SampleError(
                f"a gateway's loops have at most {MAX_ALL_LEAVES:,} fields and components in all"
            )

    def _check_room(self, source: Source, size_bytes: int, must_arrive: bool, is_event: bool) -> None:
        if self._bytes + size_bytes - self._holder(source).size_bytes > MAX_ALL_BYTES:
            raise SampleError(
                f"the newest lines of a gateway's loops may have {MAX_ALL_BYTES >> 20} MiB in all"
            )
        # States may fill only half, so that they never keep an event out.
        share = 1.0 if is_event else 0.5
        full = len(source.stream) >= MAX_QUEUED or self.dispatch.queued_bytes > share * MAX_QUEUED_BYTES
        if must_arrive and full and is_event:
            raise SampleError("the queue of events is full, as the link is down or too slow; try again later")
        if must_arrive and full:
            raise SampleError(
                "the queue of changes of state is full, as the link is down or too slow; "
                'name a field that changes all the time in "ignore"'
            )


def _share(leaves: int, size_bytes: int) -> float:
    return max(leaves / MAX_ALL_LEAVES, size_bytes / MAX_ALL_BYTES)
