"""The one interface of every policy, built in or a user's own."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from gotl_protocol.admission.guard import fallback
from gotl_protocol.admission.loop import Loop
from gotl_protocol.decision import FALLBACK, OUT_OF_RANGE, POLICY, Decision
from gotl_protocol.policies.qnetwork import QPolicy

_NOT_FINITE = ValueError("the model's answer is not finite")


class Policy(Protocol):
    """Each loop has its own instance."""

    def decide(self, loop: Loop, now_ms: float) -> Decision:
        """Called once for every sample, which is in `loop.signal`. It must not change `loop`."""


class NamedPolicy(NamedTuple):
    name: str
    make: Callable[[], Policy]


def ranks(policy: Policy) -> bool:
    """Whether it gives each sample a worth for the price to judge. Otherwise it says yes or no."""
    return isinstance(policy, QPolicy) and policy.ranks


def decide_together(
    policies: list[Policy], loops: list[Loop], now_ms: float
) -> list[tuple[Decision, Exception | None]]:
    """`decide_safely` for loops that all run the same policy. A network is called once."""
    if not isinstance(policies[0], QPolicy):
        return [decide_safely(policy, loop, now_ms) for policy, loop in zip(policies, loops, strict=True)]
    try:
        decisions = policies[0].decide_all(loops, now_ms)
    except Exception as error:
        return [(fallback(loop.signal), error) for loop in loops]
    return [(each, _NOT_FINITE if each.reason == FALLBACK else None) for each in decisions]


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
