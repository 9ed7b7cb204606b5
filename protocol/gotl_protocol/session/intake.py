"""Samples from apps: checked, given to their loops, judged in batches, and handed to the dispatch.

Call `offer` for each of the lines written together, and then `judge`, which completes their replies.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from gotl_protocol.admission.loop import take_sample
from gotl_protocol.admission.signal import MAX_COMPONENTS, set_reference
from gotl_protocol.decision import EVENT as AS_EVENT
from gotl_protocol.decision import POLICY, REASONS, SHED, STATE, Decision
from gotl_protocol.path.path import Path, has_room
from gotl_protocol.path.pricing import admit, brief, needs_policy, wave_through
from gotl_protocol.policies.base import decide_together
from gotl_protocol.records.tally import TRIPS, count_sample
from gotl_protocol.records.trace import OpenRows, SensorRow, Tap
from gotl_protocol.session.dispatch import Dispatch
from gotl_protocol.session.events import Output
from gotl_protocol.session.roster import Roster
from gotl_protocol.session.samples import (
    EVENT,
    NUMBER,
    Settings,
    read_content,
    read_options,
)
from gotl_protocol.session.source import Source
from gotl_protocol.wire.handshake import RandomBytes
from gotl_protocol.wire.messages import MAX_STEP
from gotl_protocol.wire.values import LoopId

_LONGEST_BATCH = 128  # the loops of a longer one would no longer be in the processor's cache
_YES = Decision(True)
_TRIP_QUIET_MS = 10_000.0


class Intake(Roster):
    def __init__(
        self,
        out: Output,
        path: Path,
        settings_for: Callable[[LoopId], Settings],
        random_bytes: RandomBytes,
        tap: Tap[SensorRow] | None = None,
        to: str | None = None,
    ) -> None:
        """With `to`, the loops are commands for that gateway."""
        self._tap = tap
        self._rows = None if tap is None else OpenRows(tap)
        super().__init__(out, Dispatch(out, path, to, self._rows), settings_for, random_bytes, to is not None)
        self._batches: dict[str, list[Source]] = defaultdict(list)  # by policy
        self.round = 0
        """A loop of this round has a sample that has had no chance to leave."""

    def offer(
        self,
        source: Source,
        request: dict[str, Any],
        app: Hashable,
        size_bytes: int,
        written_ms: float,
        now_ms: float,
        shed: bool = False,
    ) -> dict[str, Any]:
        """Take a sample that `app` wrote no earlier than `written_ms`, and return its reply.

        With `shed`, a newer one is already waiting. Raises `SampleError`.
        """
        if source.reply is not None:
            self._ask_policies(now_ms)
        content = is_x, skeleton, leaves, states = read_content(request, source.settings.codec)
        count = len(leaves)
        step, taken_ms, asked, reference = read_options(
            request, count, source.step + 1, written_ms, source.asked, now_ms
        )
        change = None
        if not (
            app is source.regular
            and source.step < step <= MAX_STEP
            and size_bytes <= source.size_bytes
            and asked is source.asked
            and is_x is source.is_x
            and skeleton == source.skeleton
            and states == source.states
            and not (source.integers and source.has_turned(leaves))
        ):
            change = self._adapt(source, content, step, asked, app, size_bytes, written_ms, now_ms)
            step %= MAX_STEP + 1

        loop, dispatch = source.loop, self.dispatch
        if reference is not None:
            set_reference(loop.signal, reference, count)
            source.reference = reference
        if source.has_tolerance and loop.unsent and loop.monitor:
            source.behind_ms = now_ms
        source.step, source.leaves = step, leaves
        path = dispatch.path
        free = has_room(path)
        take_sample(loop, leaves, count, step, taken_ms, free and source.shadow is None)
        self.watch.hear(source, written_ms, now_ms)
        if source.gap_ms:
            least_ms, most_ms = source.gap_periods_ms
            if not least_ms <= loop.signal.period_ms < most_ms and source.review_gap():
                dispatch.route(source)

        reply = {"step": step, "admitted": True, "reason": "policy"}
        if change is not None:
            self._follow_up(source, change, now_ms)
            if change.must_arrive:
                self._post(source, reply, app, bool(request.get("confirm")), now_ms)
                return reply
        if shed:
            self._account(source, reply, False, SHED, now_ms)
            return reply
        source.round = self.round
        if (
            free
            and source.unbound
            and wave_through(path, dispatch.packer, dispatch.loops, source.index, now_ms)
        ):
            if not loop.by_host:
                dispatch.wanted_ms = now_ms
            count_sample(source.tally, loop.signal, True, POLICY)
            if self._tap:
                self._trace(source, True, "policy")
        elif needs_policy(path, loop):
            brief(path, loop)
            source.reply = reply
            batch = self._batches[source.policy_name]
            batch.append(source)
            if len(batch) == _LONGEST_BATCH:
                self._ask_policies(now_ms)
        else:
            self._admit(source, reply, _YES, now_ms)
        return reply

    def judge(self, now_ms: float) -> None:
        self.round += 1
        self._ask_policies(now_ms)

    def review(self, read_ms: float, now_ms: float) -> None:
        """Call it many times a second. Every line written before `read_ms` has been offered."""
        self.watch.review(read_ms, now_ms)
        if self._rows is not None:
            self._rows.release(now_ms)

    def close(self) -> None:
        if self._rows is not None:
            self._rows.release(math.inf)

    def _post(
        self, source: Source, reply: dict[str, Any], app: Hashable, confirm: bool, now_ms: float
    ) -> None:
        loop = source.loop
        loop.admitted_tick = loop.signal.tick
        self._account(source, reply, True, AS_EVENT if source.goal == EVENT else STATE, now_ms)
        self.dispatch.post(source, now_ms, app if confirm or self._commands else None, confirm)
        if now_ms - loop.signal.sample_ms >= self.dispatch.lifetime_ms:
            self.dispatch.expire(source, now_ms)

    def _ask_policies(self, now_ms: float) -> None:
        while self._batches:
            group = self._batches.pop(next(iter(self._batches)))
            answers = decide_together([each.policy for each in group], [each.loop for each in group], now_ms)
            for source, (decision, error) in zip(group, answers, strict=True):
                if error is not None:
                    source.policy_error = f"{type(error).__name__}: {error}"[:200]
                reply, source.reply = source.reply, None
                assert reply is not None
                self._admit(source, reply, decision, now_ms)

    def _admit(self, source: Source, reply: dict[str, Any], decision: Decision, now_ms: float) -> None:
        dispatch, loop = self.dispatch, source.loop
        reason = admit(dispatch.path, dispatch.packer, dispatch.loops, source.index, decision, now_ms)
        if loop.unsent and not loop.by_host:
            dispatch.wanted_ms = now_ms
        row = self._account(source, reply, loop.waiting, reason, now_ms)
        if source.shadow is not None:
            would = source.shadow.decide(source.loop, dispatch.path, now_ms)
            if row is not None:
                row.shadow_admitted = would

    def _account(
        self, source: Source, reply: dict[str, Any], admitted: bool, reason: int, now_ms: float
    ) -> SensorRow | None:
        reply["admitted"] = admitted
        reply["reason"] = why = REASONS[reason]
        count_sample(source.tally, source.loop.signal, admitted, reason)
        if reason in TRIPS:
            if now_ms - source.tripped_ms.get(why, -math.inf) > _TRIP_QUIET_MS:
                detail = {"error": source.policy_error} if why == "fallback" else {}
                x = source.leaves[:MAX_COMPONENTS]
                self._out.notice("guard_tripped", loop=source.id, reason=why, step=source.step, x=x, **detail)
            source.tripped_ms[why] = now_ms
        return self._trace(source, admitted, why) if self._tap else None

    def _trace(self, source: Source, admitted: bool, why: str) -> SensorRow:
        assert self._rows is not None
        x, states = source.leaves, source.states
        if states is not None:
            x = [leaf if state is NUMBER else math.nan for leaf, state in zip(x, states, strict=True)]
        taken_ms, value = source.loop.signal.sample_ms, None if source.is_x else source.value()
        row = SensorRow(
            source.id,
            source.run,
            source.step,
            taken_ms,
            x,
            source.reference,
            admitted,
            why,
            source.policy_name,
        )
        row.goal, row.value = source.goal, value
        self._rows.add(row)
        return row
