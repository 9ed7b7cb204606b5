"""The user's bounds on a link: bytes in both directions, and frames a second."""

import math
from dataclasses import dataclass

# Events, heartbeats and handshakes may borrow this much of a rate, and samples wait until it is paid back.
_CREDIT_MS = 1000.0
_LEAST_CREDIT_BYTES = 400.0
_SAVED_FRAMES = 2.0
# The price follows the logarithm of the savings, so a burst of news raises it by degrees, and they seldom
# run out. The shares are of the most that may be saved.
_PRICE_FOR_SAVINGS = 2.0
_FLOOR_SHARE, _AIMED_SHARE, _RUN_DOWN_SHARE = 0.06, 0.55, 0.2
_RESTORING = 0.4


@dataclass(slots=True)
class Budget:
    bytes_per_ms: float = math.inf
    saved_ms: float = 4000.0  # how much of the rate may be saved up, for the moments when a signal moves
    credit_bytes: float = 0.0  # what may be borrowed on top of the usual credit
    left_bytes: float = math.inf  # nothing at all is sent beyond this
    frames_per_ms: float = math.inf  # for frames without samples; each loop's guard caps the others
    used_bytes: int = 0
    tokens: float = 0.0
    peak_tokens: float = 0.0  # since samples were last priced
    frame_tokens: float = _SAVED_FRAMES
    filled_ms: float = -math.inf


def refill(budget: Budget, now_ms: float) -> None:
    passed_ms = now_ms - budget.filled_ms
    if passed_ms == math.inf and budget.left_bytes == math.inf:
        passed_ms = _LEAST_CREDIT_BYTES / budget.bytes_per_ms + 1.0  # a plain rate starts with nothing saved
    if passed_ms > 0.0:
        budget.tokens = min(budget.tokens + passed_ms * budget.bytes_per_ms, most_tokens(budget))
        budget.frame_tokens = min(budget.frame_tokens + passed_ms * budget.frames_per_ms, _SAVED_FRAMES)
        budget.filled_ms = now_ms


def most_tokens(budget: Budget) -> float:
    return max(budget.saved_ms * budget.bytes_per_ms, _LEAST_CREDIT_BYTES)


def depth_bytes(budget: Budget) -> float:
    """The demand that raises the price by one."""
    return (max(budget.tokens, 0.0) + _FLOOR_SHARE * most_tokens(budget)) / _PRICE_FOR_SAVINGS


def drain_per_ms(budget: Budget) -> float:
    """The demand at which the price stays as it is: a little under the rate while the savings are low."""
    share = max(budget.tokens, 0.0) / most_tokens(budget)
    return budget.bytes_per_ms * (1.0 + _RESTORING * (share - _AIMED_SHARE))


def is_running_down(budget: Budget) -> bool:
    """Whether samples that go unpriced are eating the savings, which the rest of a burst will need."""
    budget.peak_tokens = max(budget.peak_tokens, budget.tokens)
    return budget.tokens < budget.peak_tokens - _RUN_DOWN_SHARE * most_tokens(budget)


def frame_bytes(budget: Budget) -> float:
    """The most that a frame may take now. It may borrow a little, or a backlog would go in mere headers."""
    return math.inf if budget.bytes_per_ms == math.inf else max(budget.tokens, _credit_bytes(budget) / 2)


def spend(budget: Budget, size_bytes: int, frames: int) -> None:
    budget.used_bytes += size_bytes
    budget.left_bytes -= size_bytes
    budget.tokens -= size_bytes
    budget.frame_tokens = max(budget.frame_tokens - frames, -_SAVED_FRAMES)


def affordable_at_ms(budget: Budget, size_bytes: float, borrow: bool, now_ms: float) -> float:
    """Call `refill` first."""
    if budget.left_bytes < size_bytes:
        return math.inf
    if budget.bytes_per_ms == math.inf:
        return now_ms
    lacking = -budget.tokens - (_credit_bytes(budget) + budget.credit_bytes if borrow else 0.0)
    return now_ms if lacking <= 1e-6 else now_ms + lacking / max(budget.bytes_per_ms, 1e-12)


def bare_frame_at_ms(budget: Budget, size_bytes: float, now_ms: float) -> float:
    """When a heartbeat, a probe or a handshake may go. Call `refill` first."""
    capped_ms = now_ms
    if budget.frame_tokens < 0.999 and budget.frames_per_ms < math.inf:
        capped_ms += (1.0 - budget.frame_tokens) / budget.frames_per_ms
    return max(capped_ms, affordable_at_ms(budget, size_bytes, True, now_ms))


def _credit_bytes(budget: Budget) -> float:
    return max(_CREDIT_MS * budget.bytes_per_ms, _LEAST_CREDIT_BYTES)
