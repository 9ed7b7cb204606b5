"""What a policy may know of the link: the path's figures, and the fates of its own loop's recent frames.

A frame's life:

    IN_FLIGHT -> ACKED       its own ACK came in time
    IN_FLIGHT -> CONFIRMED   a later ACK's bitmap names it
    IN_FLIGHT -> TIMED_OUT   it asked, and no ACK came in time   -> CONFIRMED (late ACK or bitmap) or LOST
    IN_FLIGHT -> LOST        a bitmap lacks it, or the radio gave up   -> CONFIRMED (it was only overtaken)
    IN_FLIGHT -> UNKNOWN     it is too old for any bitmap that came
"""

import math
from dataclasses import dataclass

from gotl_protocol.flat import floats, ints

RING = 256

# The order matters: those that arrived follow IN_FLIGHT, up to CONFIRMED.
IN_FLIGHT, ACKED, CONFIRMED, TIMED_OUT, LOST, UNKNOWN = range(6)


@dataclass(slots=True)
class Window:
    # The path's, copied in before each decision.
    contended: bool = False
    srtt_ms: float = 0.0  # zero until the first ACK
    least_rtt_ms: float = 0.0
    queue_ms: float = 0.0
    loss: float = 0.0
    recent_loss: float = 0.0
    last_ask_ms: float = -math.inf
    price: float = -math.inf
    hold: bool = False
    least_service_ms: float = math.inf
    excess: float = 0.0
    contention: float = 0.0
    lag: float = 0.0

    # The loop's own. It numbers the frames that carried it, and frame `seq` has the slot `seq % RING`.
    next_seq: int = 0
    confirmed_seq: int = -1  # the newest frame known to have arrived
    confirmed_tick: int = -1  # the newest sample known to have arrived
    last_lost: bool = False
    delivered: int = 0
    lost: int = 0
    remembers: bool = True  # if its policy needs no history, the lists are empty
    tick: list[int] = ints(RING)
    fate: list[int] = ints(RING)
    asked: list[int] = ints(RING)
    sent_ms: list[float] = floats(RING)
    rtt_ms: list[float] = floats(RING)  # zero without an ACK of its own


def note_frame(window: Window, tick: int, asked: bool, now_ms: float) -> None:
    if window.remembers:
        slot = window.next_seq % RING
        window.tick[slot] = tick
        window.fate[slot] = IN_FLIGHT
        window.asked[slot] = int(asked)
        window.sent_ms[slot] = now_ms
        window.rtt_ms[slot] = 0.0
    window.next_seq += 1
    window.last_lost = False


def note_fate(window: Window, seq: int, tick: int, fate: int, rtt_ms: float) -> None:
    arrived = fate <= CONFIRMED
    if arrived:
        window.delivered += 1
        if seq > window.confirmed_seq:
            window.confirmed_seq, window.confirmed_tick = seq, tick
    elif fate == LOST:
        window.lost += 1
    if seq == window.next_seq - 1:
        window.last_lost = not arrived
    if window.remembers and seq >= window.next_seq - RING:
        window.fate[seq % RING] = fate
        window.rtt_ms[seq % RING] = rtt_ms


def outstanding(window: Window) -> int:
    """Frames that asked for an ACK, and that neither a later ACK nor the timeout has cleared."""
    count = 0
    for seq in range(max(window.confirmed_seq + 1, window.next_seq - len(window.fate)), window.next_seq):
        count += int(window.asked[seq % RING] != 0 and window.fate[seq % RING] == IN_FLIGHT)
    return count
