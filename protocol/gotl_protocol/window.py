"""The sender's record of recent frames, and what their ACKs say about the link.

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
BITMAP_BITS = 32
_BITMAP_MASK = (1 << BITMAP_BITS) - 1

IN_FLIGHT, ACKED, CONFIRMED, TIMED_OUT, LOST, UNKNOWN = range(6)
NO_SAMPLE = -1

FIRST_TIMEOUT_MS = 100.0
_TIMEOUT_MARGIN_MS = 10.0  # a steady link's deviation tends to zero, but a host still pauses now and then
_RECENT_LOSS_GAIN = 1 / 16
_LOSS_GAIN = 1 / 64
# A longer run of losses is an outage, which says nothing about how crowded the channel is afterwards.
_LONGEST_COUNTED_RUN = 5


@dataclass(slots=True)
class Window:
    """Frame number `seq` has the slot `seq % RING` in each list."""

    next_seq: int = 0
    timed_seq: int = 0  # no earlier frame can still time out
    settled_seq: int = 0  # every earlier frame has been judged by an ACK
    srtt_ms: float = 0.0  # zero until the first ACK
    rtt_deviation_ms: float = 0.0
    least_rtt_ms: float = 0.0
    timeout_ms: float = FIRST_TIMEOUT_MS
    loss: float = 0.0
    recent_loss: float = 0.0
    judged: int = 0
    last_ack_ms: float = -math.inf
    last_ask_ms: float = -math.inf
    last_ask_seq: int = -1
    confirmed_seq: int = -1  # the newest frame known to have arrived
    confirmed_tick: int = -1  # the newest sample known to have arrived
    delivered: int = 0
    lost: int = 0
    timeouts: int = 0
    late_acks: int = 0
    tick: list[int] = ints(RING)
    fate: list[int] = ints(RING)
    asked: list[int] = ints(RING)
    sent_ms: list[float] = floats(RING)
    rtt_ms: list[float] = floats(RING)  # zero without an ACK of its own
    blamed_at: list[int] = ints(RING)  # the value of `judged` when it raised the loss estimates, or zero


def open_frame(window: Window, tick: int, ask_ack: bool, now_ms: float) -> int:
    """Record a frame that carries sample `tick`, or NO_SAMPLE, and return its number."""
    seq = window.next_seq
    slot = seq % RING
    if window.timed_seq <= seq - RING:
        _time_out_oldest(window)
    window.settled_seq = max(window.settled_seq, seq - RING + 1)
    window.next_seq = seq + 1
    window.tick[slot] = tick
    window.fate[slot] = IN_FLIGHT
    window.asked[slot] = int(ask_ack)
    window.sent_ms[slot] = now_ms
    window.rtt_ms[slot] = 0.0
    window.blamed_at[slot] = 0
    if ask_ack:
        window.last_ask_ms = now_ms
        window.last_ask_seq = seq
    return seq


def expire(window: Window, now_ms: float) -> None:
    while window.timed_seq < window.next_seq:
        slot = window.timed_seq % RING
        waiting = window.asked[slot] != 0 and window.fate[slot] == IN_FLIGHT
        if waiting and now_ms - window.sent_ms[slot] <= window.timeout_ms:
            return
        _time_out_oldest(window)


def on_ack(window: Window, seq: int, bitmap: int, now_ms: float) -> bool:
    """Take the ACK of frame `seq`, in which bit i stands for frame seq - 1 - i. False if it is no news."""
    oldest = max(0, window.next_seq - RING)
    slot = seq % RING
    if not oldest <= seq < window.next_seq or window.rtt_ms[slot] > 0.0:
        return False
    expire(window, now_ms)
    in_time = window.fate[slot] == IN_FLIGHT
    window.late_acks += int(not in_time)
    window.last_ack_ms = now_ms
    window.rtt_ms[slot] = max(now_ms - window.sent_ms[slot], 1e-3)
    measure_rtt(window, window.rtt_ms[slot])
    covered = max(oldest, seq - BITMAP_BITS)
    for earlier in range(window.settled_seq, covered):
        if window.fate[earlier % RING] == IN_FLIGHT:
            window.fate[earlier % RING] = UNKNOWN
    # Judged frames need a second look only if one of them was taken for lost.
    first = covered if window.lost > 0 else max(covered, window.settled_seq)
    run = 0
    for earlier in range(first, seq):
        if (bitmap >> (seq - 1 - earlier)) & 1:
            run = 0
            if window.fate[earlier % RING] > CONFIRMED or window.fate[earlier % RING] == IN_FLIGHT:
                _confirm(window, earlier, CONFIRMED)
        elif earlier >= window.settled_seq:
            run += 1
            mark_lost(window, earlier, run <= _LONGEST_COUNTED_RUN)
    if window.fate[slot] != CONFIRMED:
        _confirm(window, seq, ACKED if in_time else CONFIRMED)
    window.settled_seq = max(window.settled_seq, seq + 1)
    return True


def measure_rtt(window: Window, rtt_ms: float) -> None:
    """Feed a round trip, from an ACK or a handshake, to the adaptive timeout (RFC 6298)."""
    if window.srtt_ms == 0.0:
        window.srtt_ms = window.least_rtt_ms = rtt_ms
        window.rtt_deviation_ms = rtt_ms / 2
    window.rtt_deviation_ms += (abs(rtt_ms - window.srtt_ms) - window.rtt_deviation_ms) / 4
    window.srtt_ms += (rtt_ms - window.srtt_ms) / 8
    # The floor creeps up, so that it follows a path that has become longer for good.
    window.least_rtt_ms = min(rtt_ms, window.least_rtt_ms * 1.002)
    window.timeout_ms = window.srtt_ms + max(4 * window.rtt_deviation_ms, _TIMEOUT_MARGIN_MS)


def mark_lost(window: Window, seq: int, blame_channel: bool) -> None:
    slot = seq % RING
    if window.fate[slot] == IN_FLIGHT and blame_channel:
        _blame(window, slot)
    if window.fate[slot] == IN_FLIGHT or window.fate[slot] == TIMED_OUT:
        window.fate[slot] = LOST
        window.lost += 1


def outstanding(window: Window) -> int:
    """Frames that asked for an ACK, and that neither a later ACK nor the timeout has cleared."""
    count = 0
    for seq in range(max(window.timed_seq, window.settled_seq), window.next_seq):
        count += int(window.asked[seq % RING] != 0 and window.fate[seq % RING] == IN_FLIGHT)
    return count


def _time_out_oldest(window: Window) -> None:
    slot = window.timed_seq % RING
    window.timed_seq += 1
    if window.asked[slot] != 0 and window.fate[slot] == IN_FLIGHT:
        # It counts as a loss at once: on a collapsed channel no bitmap comes to say so.
        window.fate[slot] = TIMED_OUT
        window.timeouts += 1
        _blame(window, slot)


def _confirm(window: Window, seq: int, fate: int) -> None:
    slot = seq % RING
    window.lost -= int(window.fate[slot] == LOST)
    window.delivered += 1
    window.fate[slot] = fate
    window.confirmed_seq = max(window.confirmed_seq, seq)
    window.confirmed_tick = max(window.confirmed_tick, window.tick[slot])
    if window.blamed_at[slot] == 0:
        _judge(window, 0.0)
        return
    # Take back what is left of the blame.
    since = window.judged - window.blamed_at[slot]
    window.loss = max(0.0, window.loss - _loss_gain(window) * (1 - _LOSS_GAIN) ** since)
    window.recent_loss = max(0.0, window.recent_loss - _RECENT_LOSS_GAIN * (1 - _RECENT_LOSS_GAIN) ** since)


def _blame(window: Window, slot: int) -> None:
    _judge(window, 1.0)
    window.blamed_at[slot] = window.judged


def _judge(window: Window, lost: float) -> None:
    window.judged += 1
    window.loss += (lost - window.loss) * _loss_gain(window)
    window.recent_loss += (lost - window.recent_loss) * _RECENT_LOSS_GAIN


def _loss_gain(window: Window) -> float:
    # A plain mean at first, so that a sensor that joins a crowded channel learns it quickly.
    return max(_LOSS_GAIN, 1 / (window.judged + 8))


@dataclass(slots=True)
class Seen:
    """The receiver's record of which frames arrived: the source of an ACK's bitmap, and the replay filter."""

    newest_seq: int = -1
    bitmap: int = 0  # bit i stands for frame newest_seq - 1 - i


def is_new(seen: Seen, seq: int) -> bool:
    """Whether frame `seq` is neither a repeat nor too old to tell."""
    behind = seen.newest_seq - seq
    return behind < 0 or (0 < behind <= BITMAP_BITS and (seen.bitmap >> (behind - 1)) & 1 == 0)


def mark_seen(seen: Seen, seq: int) -> None:
    """Record a frame for which `is_new` holds."""
    ahead = seq - seen.newest_seq
    if ahead < 0:
        seen.bitmap |= 1 << (-ahead - 1)
        return
    if ahead > BITMAP_BITS or seen.newest_seq < 0:
        seen.bitmap = 0
    else:
        seen.bitmap = ((seen.bitmap << 1 | 1) & (_BITMAP_MASK >> (ahead - 1))) << (ahead - 1)
    seen.newest_seq = seq


def bitmap_before(seen: Seen, seq: int) -> int:
    """The bitmap for the ACK of frame `seq`, which has been marked."""
    behind = seen.newest_seq - seq
    return seen.bitmap >> behind
