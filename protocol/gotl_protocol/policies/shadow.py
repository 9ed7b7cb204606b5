"""A second policy that decides on every sample, behind a guard of its own, and sends nothing."""

import copy

from gotl_protocol.admission.loop import Loop, note_sent, settle, take_sample
from gotl_protocol.decision import Decision
from gotl_protocol.path.path import Path
from gotl_protocol.path.pricing import bar, brief, needs_policy
from gotl_protocol.policies.base import NamedPolicy, decide_together, ranks
from gotl_protocol.window import ACKED, Window, note_fate


class Shadow:
    """It measures change from what it would have sent itself, and takes that to arrive. It sees the real path."""

    def __init__(self, policy: NamedPolicy) -> None:
        self.name = policy.name
        self.samples = self.admitted = self.disagreed = self.failed = 0
        self._policy = policy.make()
        self._loop: Loop | None = None

    def forget(self) -> None:
        """The real loop has changed its shape or its settings."""
        self._loop = None

    def follow(self, real: Loop) -> None:
        """Call it before the real loop takes a sample."""
        if self._loop is None:
            self._loop = copy.deepcopy(real, {id(real.window): Window()})
            self._loop.ranked, self._loop.waiting = ranks(self._policy), False

    def decide(self, real: Loop, path: Path, now_ms: float) -> bool:
        """Call it once the real loop has settled that sample."""
        assert self._loop is not None
        loop, signal, parts = self._loop, real.signal, real.signal.components
        loop.signal.has_reference = signal.has_reference
        for own, part in zip(loop.signal.components, parts, strict=True):
            own.absent, own.reference, own.pending = part.absent, part.reference, part.number
        take_sample(loop, [part.number for part in parts], len(parts), signal.step, signal.sample_ms)
        decision, error = Decision(True), None
        if needs_policy(path, loop):
            brief(path, loop)
            decision, error = decide_together([self._policy], [loop], now_ms)[0]
        settle(loop, decision, bar(path), path.contended, False, now_ms)
        admitted = loop.waiting
        if admitted:
            note_sent(loop, False, now_ms)
            note_fate(loop.window, loop.window.next_seq - 1, loop.signal.tick, ACKED, path.flight.srtt_ms)
        self.samples += 1
        self.admitted += admitted
        self.disagreed += admitted != real.waiting
        self.failed += error is not None
        return admitted
