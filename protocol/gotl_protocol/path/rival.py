"""Beside a flow that fills the buffer, as a TCP upload does, yielding to delay would mean starving.

So the rate moves much as TCP's does: up by segments, and down at a loss. But it grows only while the queue does,
and sags otherwise. A rival refills whatever we leave, so beside one the queue keeps growing again. With only gotl
left on the line, however many gateways that is, a queue that has once begun to fall goes on until it is empty.
"""

import math
from dataclasses import dataclass

from gotl_protocol.path.flight import Flight

_FIRST_BYTES = 3000.0  # in a round trip: two segments, the least that TCP keeps
_LEAST_BYTES = 170.0  # three frames of a lone loop
# Set so that real cubic leaves gotl over half of an equal share, and gotl leaves simulated Reno as much.
_STEP_BYTES, _SAG = 2000.0, 0.9
_CUT, _SEGMENT_BYTES = 0.5, 1200.0  # for this much lost. One of our many small frames is not a whole segment
_GROWING = 1.005  # of the last turn's round trip
_OVERFULL = 1.5  # of the longest round trip at a cut. It stands in for loss where the buffer has no end
_MEMORY_MS = 10_000.0  # a rival that comes back within this finds the rate as it was
_GONE_MS = 300.0  # and four round trips: longer than a shallow buffer stays empty after TCP has halved
_SHORTEST_TURN_MS = 100.0


@dataclass(slots=True)
class Rival:
    present: bool = False
    busy_ms: float = -math.inf  # when the queue was last seen, beside it
    bytes_per_ms: float = 0.0
    starting: bool = False  # the rate doubles until the first cut
    was_cut: bool = False  # as this turn began, so its reports are still of the earlier rate
    # A turn lasts a round trip. These are its start, the frames sent and lost by then, and its reports so far.
    turn_ms: float = 0.0
    seq: int = 0
    lost: int = 0
    reports: int = 0
    summed_rtt_ms: float = 0.0
    # Single round trips swing by whole segments, so these are means over a turn.
    rtt_ms: float = 0.0
    full_rtt_ms: float = 0.0


def meet(rival: Rival, flight: Flight, rtt_ms: float, now_ms: float) -> None:
    if now_ms - rival.busy_ms > _MEMORY_MS:
        rival.bytes_per_ms, rival.starting = _FIRST_BYTES / max(rtt_ms, _SHORTEST_TURN_MS), True
    rival.present, rival.busy_ms, rival.was_cut = True, now_ms, False
    rival.rtt_ms = rival.full_rtt_ms = rtt_ms
    _begin_turn(rival, flight, now_ms)


def note_queue(rival: Rival, queued: bool, least_rtt_ms: float, now_ms: float) -> None:
    if queued:
        rival.busy_ms = now_ms
    rival.present = now_ms - rival.busy_ms <= _GONE_MS + 4 * least_rtt_ms


def compete(rival: Rival, flight: Flight, rtt_ms: float, limited_ms: float, now_ms: float) -> None:
    """On the report of a frame whose round trip took `rtt_ms`."""
    rival.reports += 1
    rival.summed_rtt_ms += rtt_ms
    span_ms = now_ms - rival.turn_ms
    if span_ms < max(rtt_ms, _SHORTEST_TURN_MS):
        return
    rtt_ms = rival.summed_rtt_ms / rival.reports
    lost_bytes = (
        (flight.lost - rival.lost) * rival.bytes_per_ms * span_ms / max(flight.next_seq - rival.seq, 1)
    )
    overfull = rtt_ms > _OVERFULL * rival.full_rtt_ms
    if rival.was_cut:
        rival.was_cut = False
    elif lost_bytes > 0.0 or overfull:
        rival.bytes_per_ms *= min(
            1 - _CUT * (1.0 if overfull else min(lost_bytes / _SEGMENT_BYTES, 1.0)), _SAG
        )
        rival.was_cut, rival.starting, rival.full_rtt_ms = True, False, max(rival.full_rtt_ms, rtt_ms)
    elif rtt_ms < _GROWING * rival.rtt_ms or rival.busy_ms < now_ms:
        rival.bytes_per_ms *= _SAG
    elif limited_ms > rival.turn_ms:
        rival.bytes_per_ms += rival.bytes_per_ms if rival.starting else _STEP_BYTES / span_ms
    rival.bytes_per_ms = max(rival.bytes_per_ms, _LEAST_BYTES / span_ms)
    rival.rtt_ms = rtt_ms
    _begin_turn(rival, flight, now_ms)


def _begin_turn(rival: Rival, flight: Flight, now_ms: float) -> None:
    rival.turn_ms, rival.seq, rival.lost = now_ms, flight.next_seq, flight.lost
    rival.reports, rival.summed_rtt_ms = 0, 0.0
