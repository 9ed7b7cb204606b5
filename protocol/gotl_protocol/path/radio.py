"""A contention radio: its reports of finished frames sense the load, and its losses cap the rate."""

import math
from dataclasses import dataclass

DONE_TIMEOUT_MS = 150.0  # a report lost on the serial line must not silence the gateway

_SHORTEST_SERVICE_MS = 1.0
_LEAST_SERVICE_CREEP = 1.002
_MOST_EXCESS = 2.0
_RESTED_SERVICES = 2.5
_GAIN = 1 / 32
# At half loss a channel carries about this many frames a second for each of the radios that crowd it.
_RATE_AT_HALF_LOSS_HZ = 25.0
_LEAST_RATE_HZ = 8.0  # enough to notice within 0.3 s that a dead link is back
_BURST_FRAMES = 3.0
_BURST_MS = 20.0


@dataclass(slots=True)
class Radio:
    hold: bool = False  # keep samples back while the radio is busy; needs a link that reports finished frames
    busy_seq: int = -1  # the frame that it is busy with
    handed_ms: float = -math.inf
    # How much longer than its best time the radio takes over a frame. It senses load at no cost in ACKs.
    least_service_ms: float = math.inf
    done_ms: float = -math.inf
    excess: float = 0.0  # for the last frame
    contention: float = 0.0  # for a frame that finds the radio rested, so it waits only for the channel
    lag: float = 0.0  # for a frame close behind another
    tokens: float = _BURST_FRAMES
    filled_ms: float = -math.inf


def crowd_cap_hz(loss: float) -> float:
    """Falls with the square of the odds of delivery: when every radio is in trouble, more frames hurt all."""
    odds = (1 - loss) / max(loss, 1e-3)
    return max(_LEAST_RATE_HZ, _RATE_AT_HALF_LOSS_HZ * odds * odds)


def free_at_ms(radio: Radio, loss: float, now_ms: float) -> float:
    """When the radio may be given its next frame, unless a report comes first."""
    per_ms = crowd_cap_hz(loss) / 1000
    radio.tokens = min(radio.tokens + (now_ms - radio.filled_ms) * per_ms, _BURST_FRAMES + _BURST_MS * per_ms)
    radio.filled_ms = now_ms
    paid_ms = now_ms if radio.tokens > 0.999 else now_ms + (1.0 - radio.tokens) / per_ms
    return max(paid_ms, radio.handed_ms + DONE_TIMEOUT_MS) if radio.busy_seq >= 0 else paid_ms


def hand_over(radio: Radio, seq: int, now_ms: float) -> None:
    radio.tokens = max(radio.tokens - 1.0, -_BURST_FRAMES)
    radio.busy_seq, radio.handed_ms = seq if radio.hold else -1, now_ms


def note_done(radio: Radio, seq: int, on_air: bool, now_ms: float) -> None:
    if seq != radio.busy_seq:
        return
    if on_air:
        service_ms = max(now_ms - radio.handed_ms, _SHORTEST_SERVICE_MS)
        radio.least_service_ms = min(service_ms, radio.least_service_ms * _LEAST_SERVICE_CREEP)
        radio.excess = min(service_ms / radio.least_service_ms - 1, _MOST_EXCESS)
        if radio.handed_ms - radio.done_ms > _RESTED_SERVICES * radio.least_service_ms:
            radio.contention += (radio.excess - radio.contention) * _GAIN
        else:
            radio.lag += (radio.excess - radio.lag) * _GAIN
    radio.busy_seq, radio.done_ms = -1, now_ms
