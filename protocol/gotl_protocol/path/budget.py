"""The user's bounds on a link: bytes in both directions, and frames a second."""

import math
from dataclasses import dataclass

# Events, heartbeats and handshakes may borrow this much of a rate, and samples wait until it is paid back.
_CREDIT_MS = 1000.0
_LEAST_CREDIT_BYTES = 400.0
_SAVED_FRAMES = 2.0


@dataclass(slots=True)
class Budget:
    bytes_per_ms: float = math.inf
    saved_ms: float = 2000.0  # how much of the rate may be saved up, for the moments when a signal moves
    credit_bytes: float = 0.0  # what may be borrowed on top of the usual credit
    left_bytes: float = math.inf  # nothing at all is sent beyond this
    frames_per_ms: float = math.inf  # for frames without samples; each loop's guard caps the others
    used_bytes: int = 0
    tokens: float = 0.0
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
    credit = max(_CREDIT_MS * budget.bytes_per_ms, _LEAST_CREDIT_BYTES) + budget.credit_bytes
    lacking = -budget.tokens - (credit if borrow else 0.0)
    return now_ms if lacking <= 1e-6 else now_ms + lacking / max(budget.bytes_per_ms, 1e-12)


def bare_frame_at_ms(budget: Budget, size_bytes: float, now_ms: float) -> float:
    """When a heartbeat, a probe or a handshake may go. Call `refill` first."""
    capped_ms = now_ms
    if budget.frame_tokens < 0.999 and budget.frames_per_ms < math.inf:
        capped_ms += (1.0 - budget.frame_tokens) / budget.frames_per_ms
    return max(capped_ms, affordable_at_ms(budget, size_bytes, True, now_ms))
