"""The one interface of every policy, built in or a user's own."""

from typing import Protocol

from gotl_protocol.admission.guard import fallback
from gotl_protocol.admission.loop import Loop
from gotl_protocol.decision import FALLBACK, OUT_OF_RANGE, POLICY, Decision


class Policy(Protocol):
    """Each loop has its own instance."""

    def decide(self, loop: Loop, now_ms: float) -> Decision:
        """Called once for every sample, which is in `loop.signal`. It must not change `loop`."""


def decide_safely(policy: Policy, loop: Loop, now_ms: float) -> tuple[Decision, Exception | None]:
    """The policy's decision; or, if it raises or answers nonsense, the plain rule's and the error."""
    try:
        return checked(policy.decide(loop, now_ms)), None
    except Exception as error:
        return fallback(loop.signal), error


def checked(decision: Decision) -> Decision:
    if not (decision.delay_ms >= 0.0 and decision.reason in (POLICY, OUT_OF_RANGE, FALLBACK)):
        raise ValueError(f"the policy answered {decision}")
    if type(decision.admit) is not bool or type(decision.ask_ack) is not bool:
        return decision._replace(admit=bool(decision.admit), ask_ack=bool(decision.ask_ack))
    return decision
