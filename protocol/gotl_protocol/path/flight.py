"""The frames under way, and what the far end's reports say of their fates. `gotl_protocol.window` has the fates."""

import math
from dataclasses import dataclass

from gotl_protocol.flat import floats, ints
from gotl_protocol.window import ACKED, CONFIRMED, IN_FLIGHT, LOST, TIMED_OUT, UNKNOWN

FRAMES = 512
BITMAP_BITS = 32
FIRST_TIMEOUT_MS = 100.0

_TIMEOUT_MARGIN_MS = 10.0  # a steady link's deviation tends to zero, but a host still pauses now and then
_LEAST_RTT_CREEP = 1.002  # for each ACK, so that the floor follows a path that has become longer for good
_RECENT_LOSS_GAIN = 1 / 16
_LOSS_GAIN = 1 / 64
# A longer run of losses is an outage, which says nothing about how crowded the channel is afterwards.
_LONGEST_COUNTED_RUN = 5
_OUTAGE_MS = 600.0
_STALE_TIMEOUT_MS = 1000.0  # a timeout this far beyond the round trip is left over from a stall


@dataclass(slots=True)
class Flight:
    """Frame number `seq` has the slot `seq % FRAMES` in each list."""

    next_seq: int = 0
    timed_seq: int = 0  # no earlier frame can still time out
    settled_seq: int = 0  # every earlier frame has been judged by a report
    bytes_out: int = 0  # of the frames from `settled_seq` on
    srtt_ms: float = 0.0  # zero until the first ACK
    rtt_deviation_ms: float = 0.0
    least_rtt_ms: float = 0.0
    timeout_ms: float = FIRST_TIMEOUT_MS
    loss: float = 0.0
    recent_loss: float = 0.0
    answered_loss: float = 0.0  # `loss` as it was after the last report
    judged: int = 0
    last_ack_ms: float = -math.inf
    last_ask_ms: float = -math.inf
    last_ask_seq: int = -1
    unanswered_ms: float = math.inf  # when it first asked since the last report
    delivered: int = 0
    delivered_bytes: int = 0
    lost: int = 0
    timeouts: int = 0
    fate: list[int] = ints(FRAMES)
    asked: list[int] = ints(FRAMES)
    size_bytes: list[int] = ints(FRAMES)
    sent_ms: list[float] = floats(FRAMES)
    rtt_ms: list[float] = floats(FRAMES)  # zero without an ACK of its own
    blamed_at: list[int] = ints(FRAMES)  # the value of `judged` when it raised the loss estimates, or zero
    # Frames whose fate has changed, for `next_news`.
    news_count: int = 0
    news_read: int = 0
    news: list[int] = ints(2 * FRAMES)


def record_frame(flight: Flight, size_bytes: int, ask_ack: bool, now_ms: float) -> int:
    """Return its number. Read the news first: this may take the slot of the oldest frame."""
    seq = flight.next_seq
    slot = seq % FRAMES
    flight.next_seq = seq + 1
    flight.fate[slot] = IN_FLIGHT
    flight.asked[slot] = int(ask_ack)
    flight.size_bytes[slot] = size_bytes
    flight.sent_ms[slot] = now_ms
    flight.rtt_ms[slot] = 0.0
    flight.blamed_at[slot] = 0
    flight.bytes_out += size_bytes
    if ask_ack:
        flight.last_ask_ms, flight.last_ask_seq = now_ms, seq
        flight.unanswered_ms = min(flight.unanswered_ms, now_ms)
    _give_up_before(flight, seq + 2 - FRAMES)
    return seq


def next_news(flight: Flight) -> int:
    """A frame whose fate has changed since it was last returned, or -1."""
    if flight.news_read == flight.news_count:
        flight.news_read = flight.news_count = 0
        return -1
    flight.news_read += 1
    return flight.news[flight.news_read - 1]


def next_timeout_ms(flight: Flight) -> float:
    flight.timed_seq = max(flight.timed_seq, flight.settled_seq)
    while flight.timed_seq < flight.next_seq:
        slot = flight.timed_seq % FRAMES
        if flight.asked[slot] != 0 and flight.fate[slot] == IN_FLIGHT:
            return flight.sent_ms[slot] + flight.timeout_ms
        flight.timed_seq += 1
    return math.inf


def expire(flight: Flight, now_ms: float) -> None:
    while now_ms >= next_timeout_ms(flight):
        # It counts as a loss at once: on a collapsed channel no bitmap comes to say so.
        _blame(flight, flight.timed_seq % FRAMES)
        _tell(flight, flight.timed_seq, TIMED_OUT)
        flight.timeouts += 1


def take_report(flight: Flight, seq: int, bitmap: int, rtt_ms: float, now_ms: float) -> None:
    """Bit i of `bitmap` says that frame seq - i was taken. Frame `seq` itself took `rtt_ms` there and back."""
    slot = seq % FRAMES
    if now_ms - flight.unanswered_ms > _OUTAGE_MS + flight.timeout_ms:
        flight.loss = flight.recent_loss = flight.answered_loss
        for earlier in range(flight.settled_seq, seq):
            flight.blamed_at[earlier % FRAMES] = 0
    flight.last_ack_ms, flight.unanswered_ms = now_ms, math.inf
    flight.rtt_ms[slot] = rtt_ms
    measure_rtt(flight, rtt_ms)
    covered = max(0, flight.next_seq - FRAMES + 1, seq - BITMAP_BITS + 1)
    _give_up_before(flight, covered)
    # Judged frames need a second look only if one of them was taken for lost.
    first = covered if flight.lost > 0 else max(covered, min(flight.settled_seq, seq))
    run = 0
    for each in range(first, seq + 1):
        fate = flight.fate[each % FRAMES]
        if (bitmap >> (seq - each)) & 1:
            run = 0
            if fate > CONFIRMED or fate == IN_FLIGHT:
                _confirm(flight, each, ACKED if each == seq and fate == IN_FLIGHT else CONFIRMED)
        elif each >= flight.settled_seq:
            run += 1
            mark_lost(flight, each, run <= _LONGEST_COUNTED_RUN)
    _give_up_before(flight, seq + 1)
    flight.answered_loss = flight.loss


def measure_rtt(flight: Flight, rtt_ms: float) -> None:
    """Feed a round trip, from an ACK or a handshake, to the adaptive timeout (RFC 6298)."""
    if flight.srtt_ms == 0.0:
        flight.least_rtt_ms = rtt_ms
    if flight.srtt_ms == 0.0 or flight.timeout_ms > _STALE_TIMEOUT_MS + 8 * rtt_ms:
        flight.srtt_ms, flight.rtt_deviation_ms = rtt_ms, rtt_ms / 2
    flight.rtt_deviation_ms += (abs(rtt_ms - flight.srtt_ms) - flight.rtt_deviation_ms) / 4
    flight.srtt_ms += (rtt_ms - flight.srtt_ms) / 8
    flight.least_rtt_ms = min(rtt_ms, flight.least_rtt_ms * _LEAST_RTT_CREEP)
    flight.timeout_ms = flight.srtt_ms + max(4 * flight.rtt_deviation_ms, _TIMEOUT_MARGIN_MS)


def mark_lost(flight: Flight, seq: int, blame_channel: bool) -> None:
    slot = seq % FRAMES
    if flight.fate[slot] == IN_FLIGHT and blame_channel:
        _blame(flight, slot)
    if flight.fate[slot] == IN_FLIGHT or flight.fate[slot] == TIMED_OUT:
        _tell(flight, seq, LOST)
        flight.lost += 1


def _give_up_before(flight: Flight, seq: int) -> None:
    while flight.settled_seq < seq:
        slot = flight.settled_seq % FRAMES
        if flight.fate[slot] == IN_FLIGHT:
            _tell(flight, flight.settled_seq, UNKNOWN)
        flight.bytes_out -= flight.size_bytes[slot]
        flight.settled_seq += 1


def _tell(flight: Flight, seq: int, fate: int) -> None:
    flight.fate[seq % FRAMES] = fate
    flight.news[flight.news_count] = seq
    flight.news_count += 1


def _confirm(flight: Flight, seq: int, fate: int) -> None:
    slot = seq % FRAMES
    flight.lost -= int(flight.fate[slot] == LOST)
    flight.delivered += 1
    flight.delivered_bytes += flight.size_bytes[slot]
    _tell(flight, seq, fate)
    if flight.blamed_at[slot] == 0:
        _judge(flight, 0.0)
        return
    # Take back what is left of the blame.
    since = flight.judged - flight.blamed_at[slot]
    flight.loss = max(0.0, flight.loss - _loss_gain(flight) * (1 - _LOSS_GAIN) ** since)
    flight.recent_loss = max(0.0, flight.recent_loss - _RECENT_LOSS_GAIN * (1 - _RECENT_LOSS_GAIN) ** since)


def _blame(flight: Flight, slot: int) -> None:
    _judge(flight, 1.0)
    flight.blamed_at[slot] = flight.judged


def _judge(flight: Flight, lost: float) -> None:
    flight.judged += 1
    flight.loss += (lost - flight.loss) * _loss_gain(flight)
    flight.recent_loss += (lost - flight.recent_loss) * _RECENT_LOSS_GAIN


def _loss_gain(flight: Flight) -> float:
    # A plain mean at first, so that a sensor that joins a crowded channel learns it quickly.
    return max(_LOSS_GAIN, 1 / (flight.judged + 8))
