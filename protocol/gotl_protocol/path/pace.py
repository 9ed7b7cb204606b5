"""Congestion control for a link with a queue: the rate that keeps that queue short."""

import math
from dataclasses import dataclass

from gotl_protocol.path.flight import FRAMES, Flight

_FIRST_BYTES = 3000.0
_LEAST_BYTES_PER_MS = 0.05
_TARGET_QUEUE_MS = 15.0
_SPARE_MS = 80.0
_BURST_MS = 30.0
_DRIFT = 5e-4


@dataclass(slots=True)
class Pace:
    bytes_per_ms: float = math.inf  # until the link first shows a queue
    window_bytes: float = _FIRST_BYTES
    tokens: float = 0.0
    filled_ms: float = -math.inf
    least_way_ms: float = math.inf  # of the far clock at arrival less ours at sending
    queue_ms: float = 0.0
    delivered_per_ms: float = 0.0
    counted_bytes: int = 0
    counted_ms: float = -math.inf
    changed_ms: float = -math.inf
    reported_ms: float = -math.inf
    limited: bool = False  # something had to wait since the last report


def refill(pace: Pace, now_ms: float) -> None:
    if now_ms > pace.filled_ms:
        most = _BURST_MS * pace.bytes_per_ms
        pace.tokens = min(pace.tokens + (now_ms - pace.filled_ms) * pace.bytes_per_ms, most)
        pace.filled_ms = now_ms


def on_arrival(pace: Pace, flight: Flight, seq: int, arrival_ms: float, now_ms: float) -> None:
    """Frame `seq` arrived at `arrival_ms` on the far clock."""
    slot = seq % FRAMES
    way_ms = arrival_ms - flight.sent_ms[slot]
    pace.least_way_ms = min(way_ms, pace.least_way_ms + _DRIFT * min(now_ms - pace.reported_ms, 1e6))
    pace.reported_ms = now_ms
    own_ms = flight.size_bytes[slot] / pace.bytes_per_ms
    pace.queue_ms = max(0.0, way_ms - pace.least_way_ms - own_ms)
    if arrival_ms - pace.counted_ms >= 100.0:
        pace.delivered_per_ms = (flight.delivered_bytes - pace.counted_bytes) / (arrival_ms - pace.counted_ms)
        pace.counted_bytes, pace.counted_ms = flight.delivered_bytes, arrival_ms
    if pace.queue_ms > _TARGET_QUEUE_MS and pace.delivered_per_ms > 0.0:
        if now_ms - pace.changed_ms > flight.srtt_ms:
            carried = pace.delivered_per_ms / max(1 - flight.loss, 0.5)
            floor = _LEAST_BYTES_PER_MS if pace.bytes_per_ms == math.inf else 0.5 * pace.bytes_per_ms
            pace.bytes_per_ms = max(0.85 * min(carried, pace.bytes_per_ms), floor, _LEAST_BYTES_PER_MS)
            pace.tokens, pace.changed_ms = min(pace.tokens, 0.0), now_ms
    elif pace.limited and pace.bytes_per_ms == math.inf:
        pace.window_bytes *= 1.5
    elif pace.limited:
        pace.bytes_per_ms *= 1.01 + min((now_ms - pace.changed_ms) / 20_000, 0.2)
    if pace.bytes_per_ms < math.inf:
        pace.window_bytes = max(pace.bytes_per_ms * (flight.least_rtt_ms + _SPARE_MS), 200.0)
    pace.limited = False
