"""A policer drops what exceeds its rate, and makes no queue. Only a trial tells that from random loss.

When many frames are lost, the rate falls for a moment to what got through. If the losses stop, it stays there.
If they go on, the earlier rate returns after a few frames, and further trials come ever more seldom.
"""

import math
from dataclasses import dataclass

from gotl_protocol.path.flight import FRAMES, Flight
from gotl_protocol.window import LOST

_FRAMES = 32  # that are judged together, before a trial and in it
_SUSPECT_LOSS = 0.22  # under lighter random loss a trial would last long, and too often pass by luck
_SUSPECT_RUNS = 4  # of losses; fewer are a fade or an outage
_SHORTEST_SPAN_MS = 100.0
_TRIED = 0.9  # of the rate that got through
_FORGIVEN_LOSSES = 1
_FIRST_REST_MS, _REST_GROWTH, _LONGEST_REST_MS = 2000.0, 4.0, 60_000.0


@dataclass(slots=True)
class Policer:
    trying: bool = False
    proven: bool = False  # by the last trial, so that fewer losses call for the next
    first_seq: int = 0  # no earlier frame counts, in the trial or towards one
    earlier_per_ms: float = math.inf
    next_ms: float = -math.inf
    rest_ms: float = _FIRST_REST_MS


def excuse(policer: Policer, flight: Flight) -> None:
    """A queue explains the losses so far."""
    policer.trying, policer.first_seq = False, flight.next_seq


def suspect(policer: Policer, flight: Flight, bytes_per_ms: float, now_ms: float) -> float:
    """Begin a trial if the losses call for one. Returns the rate from now on."""
    heavy = flight.recent_loss > _SUSPECT_LOSS / 2 and (policer.proven or flight.loss > _SUSPECT_LOSS)
    if not heavy or now_ms < policer.next_ms:
        return bytes_per_ms
    # Its bucket is empty at each loss, so what passes between two of them is the policer's rate.
    first, last, runs, since_bytes, passed_bytes = -1, -1, 0, 0, 0
    for seq in range(max(flight.settled_seq - _FRAMES, _oldest(policer, flight)), flight.settled_seq):
        if flight.fate[seq % FRAMES] == LOST:
            runs += int(first < 0 or seq > last + 1)
            first, last, passed_bytes = seq if first < 0 else first, seq, since_bytes
        elif first >= 0:
            since_bytes += flight.size_bytes[seq % FRAMES]
    span_ms = flight.sent_ms[last % FRAMES] - flight.sent_ms[first % FRAMES]
    if runs < _SUSPECT_RUNS or span_ms < _SHORTEST_SPAN_MS or passed_bytes == 0:
        return bytes_per_ms
    policer.trying, policer.first_seq, policer.earlier_per_ms = True, flight.next_seq, bytes_per_ms
    return min(_TRIED * passed_bytes / span_ms, bytes_per_ms)


def follow(policer: Policer, flight: Flight, bytes_per_ms: float, now_ms: float) -> float:
    """End the trial once its outcome is clear. Returns the rate from now on."""
    lost = 0
    for seq in range(_oldest(policer, flight), flight.settled_seq):
        lost += int(flight.fate[seq % FRAMES] == LOST)
    if lost > _FORGIVEN_LOSSES:
        policer.trying, policer.proven, policer.first_seq = False, False, flight.settled_seq
        policer.next_ms = now_ms + policer.rest_ms
        policer.rest_ms = min(_REST_GROWTH * policer.rest_ms, _LONGEST_REST_MS)
        return policer.earlier_per_ms
    if flight.settled_seq - policer.first_seq >= _FRAMES:
        policer.trying, policer.proven, policer.first_seq = False, True, flight.settled_seq
        policer.rest_ms = _FIRST_REST_MS
    return bytes_per_ms


def _oldest(policer: Policer, flight: Flight) -> int:
    return max(policer.first_seq, flight.next_seq - FRAMES + 1)
