"""Follows a sensor's loops, so that a model can be tried against what they did before."""

import itertools
import math
from dataclasses import dataclass, field

from gotl_protocol.fleet.probation import ErrorWatch
from gotl_protocol.policies.base import Policy, decide_together
from gotl_protocol.session.intake import Intake
from gotl_protocol.session.samples import CONTROL, EVENT
from gotl_protocol.session.source import Source

MOST_WATCHED = 64
_IDLE_MS = 10_000.0
_IDLE_PERIODS = 5
_CHOOSE_EVERY_MS = 2000.0  # among more loops than are watched


@dataclass(slots=True)
class _Watched:
    samples: int
    watch: ErrorWatch = field(default_factory=ErrorWatch)


class ModelTrial:
    def __init__(self, intake: Intake) -> None:
        self.on_trial: list[Source] = []
        self._intake = intake
        self._watched: dict[Source, _Watched] = {}
        self._chosen_ms = -math.inf
        self._spare: Policy | None = None

    def observe(self, now_ms: float) -> None:
        few = len(self._intake.sources) <= MOST_WATCHED
        if not self.on_trial and (few or now_ms - self._chosen_ms > _CHOOSE_EVERY_MS):
            self._choose(now_ms)
        loss = self._intake.dispatch.path.flight.loss
        for source, each in self._watched.items():
            tally = source.tally
            if fresh := tally.samples - each.samples:
                each.watch.observe(fresh, tally.unjudged_deviation or 0.0, loss)
                each.samples, tally.unjudged_deviation = tally.samples, 0.0

    def is_sampling(self, now_ms: float) -> bool:
        return any(_is_active(source, now_ms) for source in self._watched)

    def is_ready(self, now_ms: float) -> bool:
        return _enough({source: each.watch.has_baseline for source, each in self._watched.items()}, now_ms)

    def begin(self, spare: Policy) -> None:
        """`spare` is an instance of the model that no loop runs."""
        self._spare = spare
        self.on_trial = [source for source, each in self._watched.items() if each.watch.has_baseline]
        for source in self.on_trial:
            self._watched[source].watch.begin_trial(judge_error=source.goal == CONTROL)

    def fault(self, now_ms: float) -> str:
        if all(_has_stopped(source, now_ms) for source in self.on_trial):
            # The model may be why. Loops that have come since have no past to compare with.
            return "every loop that was trying it has stopped"
        # A link with room asks a model nothing, so it is asked here, and its answers go unused.
        assert self._spare is not None
        answers = decide_together(
            [self._spare] * len(self.on_trial), [each.loop for each in self.on_trial], now_ms
        )
        errors = {source: error for source, (_, error) in zip(self.on_trial, answers, strict=True)}
        for source, each in self._watched.items():
            failure = source.policy_error or errors.get(source)
            if fault := each.watch.fault or (failure and f"inference failed: {failure}"):
                return f"loop {source.id}: {fault}"
        return ""

    def has_passed(self, samples: int, now_ms: float) -> bool:
        return _enough(
            {source: self._watched[source].watch.has_passed(samples) for source in self.on_trial}, now_ms
        )

    def end(self, kept: bool) -> None:
        for source, each in self._watched.items():
            if source in self.on_trial:
                each.watch.end_trial(kept)
            elif kept:
                each.watch.forget()
        self.on_trial = []

    def forget(self) -> None:
        for each in self._watched.values():
            each.watch.forget()

    def _choose(self, now_ms: float) -> None:
        """Control loops first, and of those the ones that already have a past."""
        self._chosen_ms, sources = now_ms, self._intake.sources
        kept = (source for source in self._watched if sources.get(source.id) is source)
        active = (source for source in sources.values() if _is_active(source, now_ms))
        found = dict.fromkeys(itertools.chain(kept, active))
        order = sorted(found, key=lambda source: (not _is_active(source, now_ms), source.goal != CONTROL))
        for source in order[:MOST_WATCHED]:
            if source not in self._watched:
                source.tally.unjudged_deviation = 0.0
        self._watched = {
            each: self._watched.get(each) or _Watched(each.tally.samples) for each in order[:MOST_WATCHED]
        }


def _is_active(source: Source, now_ms: float) -> bool:
    return now_ms - source.life.heard_ms < _IDLE_MS and source.goal != EVENT


def _has_stopped(source: Source, now_ms: float) -> bool:
    silent_ms = now_ms - source.life.heard_ms
    return source.goal == EVENT or silent_ms > max(_IDLE_MS, _IDLE_PERIODS * source.loop.signal.period_ms)


def _enough(done: dict[Source, bool], now_ms: float) -> bool:
    """Every active control loop has a say. Without any, one monitor will do, since others may be very slow."""
    active = [source for source in done if _is_active(source, now_ms)]
    controls = [done[source] for source in active if source.goal == CONTROL]
    return all(controls) if controls else any(done[source] for source in active)
