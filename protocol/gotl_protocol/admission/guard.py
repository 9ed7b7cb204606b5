"""Promises that hold whatever the policy says. In order: rate cap, limits and range, longest silence."""

import math
from dataclasses import dataclass

from gotl_protocol.admission.signal import MAX_COMPONENTS, Signal
from gotl_protocol.decision import (
    FALLBACK,
    LIMITS,
    MAX_RATE,
    MAX_SILENCE,
    OUT_OF_RANGE,
    POLICY,
    Decision,
)
from gotl_protocol.flat import floats

DEFAULT_MAX_SILENCE = 20

_RATE_AT_HALF_LOSS_HZ = 25.0
_LEAST_RATE_HZ = 8.0  # enough to notice within 0.3 s that a dead link is back
_BURST_FRAMES = 3.0
_BURST_MS = 20.0
_FALLBACK_SCALES = 6.0


@dataclass(slots=True)
class Guard:
    enabled: bool = True
    max_rate_hz: float = math.inf
    max_silence: int = DEFAULT_MAX_SILENCE
    limit_count: int = 0
    low: list[float] = floats(MAX_COMPONENTS, -math.inf)
    high: list[float] = floats(MAX_COMPONENTS, math.inf)
    # A token bucket, so that a cap of 8 Hz on a 10 Hz signal gives 8 Hz and not 5.
    tokens: float = _BURST_FRAMES
    filled_ms: float = -math.inf


def rate_cap_hz(guard: Guard, loss: float) -> float:
    """Falls with the square of the odds of delivery: when every loop is in trouble, more frames hurt all."""
    odds = (1 - loss) / max(loss, 1e-3)
    return min(guard.max_rate_hz, max(_LEAST_RATE_HZ, _RATE_AT_HALF_LOSS_HZ * odds * odds))


def take_token(guard: Guard, loss: float, now_ms: float) -> bool:
    per_ms = rate_cap_hz(guard, loss) / 1000
    guard.tokens = min(guard.tokens + (now_ms - guard.filled_ms) * per_ms, _BURST_FRAMES + _BURST_MS * per_ms)
    guard.filled_ms = now_ms
    if guard.tokens < 1.0:
        return False
    guard.tokens -= 1.0
    return True


def review(
    guard: Guard, signal: Signal, decision: Decision, overdue: bool, loss: float, now_ms: float
) -> tuple[bool, int]:
    """Return whether the newest sample is admitted, and why. `overdue`: the silence is at its limit."""
    if not guard.enabled:
        return decision.admit, FALLBACK if decision.reason == FALLBACK else POLICY
    if beyond_limits(guard, signal):
        reason = LIMITS
    elif decision.reason == OUT_OF_RANGE:
        reason = OUT_OF_RANGE
    elif decision.admit:
        reason = decision.reason
    elif overdue:
        reason = MAX_SILENCE
    else:
        return False, decision.reason
    if take_token(guard, loss, now_ms):
        return True, reason
    return False, MAX_RATE


def beyond_limits(guard: Guard, signal: Signal) -> bool:
    for i in range(min(guard.limit_count, signal.count)):
        if not guard.low[i] <= signal.components[i].x <= guard.high[i]:
            return True
    return False


def fallback(signal: Signal) -> Decision:
    """The plain rule for when a policy fails: send what has moved clearly since the last sample sent."""
    admit = False
    for i in range(signal.count):
        part = signal.components[i]
        admit = admit or abs(part.x - part.sent) > _FALLBACK_SCALES * part.scale
    return Decision(admit, False, 0.0, FALLBACK)
