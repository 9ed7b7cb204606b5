"""Beside a flow that fills the buffer, as a TCP upload does, yielding to delay would mean starving.

So the window grows, and is halved at a loss, now and then, and whenever the queue has fallen by much. While we
hold over half of the buffer, each halving brings on the next. When only gotl is left in it, they empty it.
"""

import math
from dataclasses import dataclass

LEAST_WINDOW_BYTES = 170.0  # three frames of a lone loop

_FIRST_WINDOW_BYTES = 750.0  # half a TCP segment
_MEMORY_MS = 10_000.0  # a rival that comes back within this finds the window as it was
_GONE_MS = 300.0  # and four round trips: longer than a shallow buffer stays empty after TCP has halved
_GROWTH = 0.3  # in a round trip
_TURNS = 6.0  # round trips between two halvings, at most
_SHORTEST_TURN_MS = 100.0
_FALL = 0.72  # of the round trip when half of the buffer's bytes are halved


@dataclass(slots=True)
class Rival:
    present: bool = False
    window_bytes: float = 0.0
    busy_ms: float = -math.inf  # when the queue was last seen, beside it
    halved_ms: float = -math.inf
    peak_rtt_ms: float = 0.0  # since then
    known_lost: int = 0


def meet(rival: Rival, lost: int, now_ms: float) -> None:
    known_bytes = rival.window_bytes if now_ms - rival.busy_ms < _MEMORY_MS else 0.0
    rival.present, rival.window_bytes = True, max(known_bytes, _FIRST_WINDOW_BYTES)
    rival.busy_ms, rival.halved_ms, rival.peak_rtt_ms, rival.known_lost = now_ms, now_ms, 0.0, lost


def note_queue(rival: Rival, empty: bool, least_rtt_ms: float, now_ms: float) -> None:
    if not empty:
        rival.busy_ms = now_ms
    rival.present = now_ms - rival.busy_ms <= _GONE_MS + 4 * least_rtt_ms


def compete(
    rival: Rival, rtt_ms: float, lost: int, sent_ms: float, gap_ms: float, limited_ms: float, now_ms: float
) -> None:
    """On the report of a frame that was sent at `sent_ms`, and arrived `gap_ms` after the last one reported."""
    since_ms, turn_ms = sent_ms - rival.halved_ms, max(rtt_ms, _SHORTEST_TURN_MS)
    rival.peak_rtt_ms = max(rival.peak_rtt_ms, rtt_ms)
    overflowed, rival.known_lost = lost > rival.known_lost and since_ms > turn_ms, lost
    if since_ms <= 0.0:
        return
    if overflowed or rtt_ms < _FALL * rival.peak_rtt_ms or since_ms > _TURNS * turn_ms:
        # With nothing left to halve, it is time to see whether the rival is real.
        rival.present = rival.window_bytes > LEAST_WINDOW_BYTES
        rival.window_bytes = max(rival.window_bytes / 2, LEAST_WINDOW_BYTES)
        rival.peak_rtt_ms, rival.halved_ms = rtt_ms, now_ms
    elif now_ms - limited_ms < turn_ms and rival.busy_ms == now_ms:
        rival.window_bytes *= 1 + _GROWTH * min(gap_ms / turn_ms, 1.0)
