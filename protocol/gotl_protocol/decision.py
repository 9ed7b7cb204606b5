"""What a policy answers, and the reasons that the sender gives to the app."""

from typing import NamedTuple

REASONS = (
    *("policy", "max_rate", "limits", "out_of_range", "max_silence", "fallback", "replace"),
    *("unchanged", "step", "state", "event", "shed"),
)
POLICY, MAX_RATE, LIMITS, OUT_OF_RANGE, MAX_SILENCE, FALLBACK, REPLACE = range(7)
UNCHANGED, STEP, STATE, EVENT, SHED = range(7, 12)


class Decision(NamedTuple):
    admit: bool
    ask_ack: bool = False
    delay_ms: float = 0.0
    """How long the sample waits before it is sent. A newer one that comes meanwhile takes its place."""
    reason: int = POLICY
    """OUT_OF_RANGE or FALLBACK when a model cannot vouch for its answer."""
    worth: float = 0.0
    """From a model that ranks: Q(admit) - Q(drop). The path's price then decides, and not `admit`."""
