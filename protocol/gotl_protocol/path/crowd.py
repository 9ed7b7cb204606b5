"""Tells when a contention radio lies beneath a link that does not say so, as under UDP over 802.15.4.

Pacing by delay fails there: reports take air from the samples, and overload shows as collisions. The sign is
that frames queue and get lost while the way back, which carries only a few reports, is slow too. Jitter with
random loss looks the same but for the queue.
"""

import math
from dataclasses import dataclass

_ROUND_TRIPS_MS = (5.0, 35.0)  # of one or two hops of such a radio, idle
_LARGEST_FRAME_BYTES = 144  # with IP and UDP
_BACK_WAIT_MS = 2.5
_WAIT_MS = 5.0
_QUEUE_MS = 20.0  # on top of what jitter explains
_QUEUE_MEMORY_MS = 2000.0
_LOSS = 0.08
_GAIN = 1 / 4
_LONGEST_WAIT_MS = 400.0  # no radio's queue is so long, but that of a slow line is
_BELIEF_MS = 60_000.0
_DRIFT = 5e-4


@dataclass(slots=True)
class Crowd:
    until_ms: float = -math.inf  # the link is treated as a contention radio until then
    queued_ms: float = -math.inf
    doubted_ms: float = -math.inf
    least_back_ms: float = math.inf
    back_wait_ms: float = 0.0
    wait_ms: float = 0.0
    seen_ms: float = -math.inf


def note_waits(crowd: Crowd, wait_ms: float, back_ms: float, now_ms: float) -> None:
    """`back_ms` is a report's time on its way, plus the unknown offset of the clocks."""
    crowd.least_back_ms = min(back_ms, crowd.least_back_ms + _DRIFT * min(now_ms - crowd.seen_ms, 1e6))
    crowd.back_wait_ms += (back_ms - crowd.least_back_ms - crowd.back_wait_ms) * _GAIN
    crowd.wait_ms += (wait_ms - crowd.wait_ms) * _GAIN
    crowd.seen_ms = now_ms
    if crowd.wait_ms > _QUEUE_MS + 3 * crowd.back_wait_ms:
        crowd.queued_ms = now_ms


def is_radio(crowd: Crowd, least_rtt_ms: float, loss: float, size_bytes: int, now_ms: float) -> bool:
    if crowd.wait_ms > _LONGEST_WAIT_MS or size_bytes > _LARGEST_FRAME_BYTES:
        crowd.until_ms, crowd.doubted_ms = -math.inf, now_ms
    elif _ROUND_TRIPS_MS[0] < least_rtt_ms < _ROUND_TRIPS_MS[1] and now_ms - crowd.doubted_ms > _BELIEF_MS:
        suspected = now_ms < max(crowd.until_ms, crowd.queued_ms + _QUEUE_MEMORY_MS)
        if suspected and crowd.back_wait_ms > _BACK_WAIT_MS and crowd.wait_ms > _WAIT_MS and loss > _LOSS:
            crowd.until_ms = now_ms + _BELIEF_MS
    return now_ms < crowd.until_ms
