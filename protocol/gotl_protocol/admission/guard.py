"""Promises that hold whatever the policy says: the user's cap, limits, steps and the longest silence."""

import math
from dataclasses import dataclass

from gotl_protocol.admission.signal import MAX_COMPONENTS, Signal
from gotl_protocol.decision import FALLBACK, Decision
from gotl_protocol.flat import floats

DEFAULT_MAX_SILENCE = 20
NEVER = 2**62

# One token is kept back for an urgent sample. The half lets a cap of 8 Hz on a 10 Hz signal give 8 Hz, not 5.
_CAP_TOKENS = 2.5
_FALLBACK_SCALES = 6.0
_STEP_SCALES = 20.0
_RARE_MOVES = _STEP_SCALES / 4


@dataclass(slots=True)
class Guard:
    enabled: bool = True
    max_rate_hz: float = math.inf
    max_silence: int = DEFAULT_MAX_SILENCE
    limit_count: int = 0
    low: list[float] = floats(MAX_COMPONENTS, -math.inf)
    high: list[float] = floats(MAX_COMPONENTS, math.inf)
    tokens: float = _CAP_TOKENS
    filled_ms: float = -math.inf


def take_token(guard: Guard, urgent: bool, now_ms: float) -> bool:
    """Whether the user's cap lets one more sample go."""
    if guard.max_rate_hz == math.inf:
        return True
    earned = max(now_ms - guard.filled_ms, 0.0) * guard.max_rate_hz / 1000
    guard.tokens, guard.filled_ms = min(guard.tokens + earned, _CAP_TOKENS + 0.5), now_ms
    if guard.tokens < (1.0 if urgent else 2.0):
        return False
    guard.tokens -= 1.0
    return True


def beyond_limits(guard: Guard, signal: Signal) -> bool:
    for i in range(min(guard.limit_count, signal.count)):
        part = signal.components[i]
        if not part.absent and not guard.low[i] <= part.x <= guard.high[i]:
            return True
    return False


def has_stepped(signal: Signal) -> bool:
    """Whether a component has left a value at which it rested, or has jumped far beyond its noise."""
    for i in range(signal.count):
        part = signal.components[i]
        move = abs(part.x - part.previous)
        if move <= _RARE_MOVES * part.mean_move or move <= part.tolerance:
            continue
        if part.absent or part.ignored or part.x == part.sent:
            continue
        rested = part.previous == part.before_previous
        if rested or (move > _STEP_SCALES * part.scale and move > _STEP_SCALES * part.mean_move):
            return True
    return False


def has_stayed(signal: Signal) -> bool:
    """Whether a component made a rare move with the sample before this one, and has not moved since."""
    for i in range(signal.count):
        part = signal.components[i]
        move = abs(part.previous - part.before_previous)
        if part.absent or part.ignored or move <= part.tolerance or part.x != part.previous:
            continue
        if move > _RARE_MOVES * part.mean_move:
            return True
    return False


def fallback(signal: Signal) -> Decision:
    """The plain rule for when a policy fails: send what has moved clearly since the last sample sent."""
    admit = False
    for i in range(signal.count):
        part = signal.components[i]
        admit = admit or abs(part.x - part.sent) > _FALLBACK_SCALES * part.scale
    return Decision(admit, False, 0.0, FALLBACK, 0.0)
