"""A second policy that decides on every sample, behind a guard of its own, and sends nothing."""

import copy

from gotl_protocol.admission.loop import Loop, next_frame, settle, take_sample
from gotl_protocol.admission.signal import set_reference
from gotl_protocol.policies.base import Policy, decide_safely
from gotl_protocol.window import Window


class Shadow:
    """It measures change from what it would have sent itself, but sees the link as it really is."""

    def __init__(self, name: str, policy: Policy, running: Loop) -> None:
        self.name = name
        self.samples = self.admitted = self.disagreed = self.failed = 0
        self._policy = policy
        self._unsent = Window()
        self._loop = copy.deepcopy(running, {id(running.window): running.window})
        self._loop.hold = self._loop.radio_busy = self._loop.waiting = False

    def decide(
        self, x: list[float], reference: list[float] | None, really_admitted: bool, now_ms: float
    ) -> bool:
        loop = self._loop
        if reference is not None:
            set_reference(loop.signal, reference, len(x))
        take_sample(loop, x, len(x), now_ms)
        decision, error = decide_safely(self._policy, loop, now_ms)
        admitted, _ = settle(loop, decision, now_ms)
        if admitted:
            real, loop.window = loop.window, self._unsent
            next_frame(loop, loop.send_at_ms)
            loop.window = real
        self.samples += 1
        self.admitted += admitted
        self.disagreed += admitted != really_admitted
        self.failed += error is not None
        return admitted
