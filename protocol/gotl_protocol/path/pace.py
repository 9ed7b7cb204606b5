"""Congestion control for a link with a queue: the rate that keeps that queue short. See docs/congestion.md.

The rate is unlimited until the link shows a queue. From then on it creeps up and down around a small target
delay, and falls at once to what the line delivers if a real queue forms. A queue that outlasts several such cuts
is not ours: if it is steady, the route has grown longer; if not, another flow fills the buffer, and we compete.
Loss alone is never taken for congestion.
"""

import math
from dataclasses import dataclass, field

from gotl_protocol.path.delay import Delay, measure
from gotl_protocol.path.flight import FRAMES, Flight

K0 = {'TARGET_MS': 1.0, 'JITTERS': 0.447, 'QUEUE_MS': 19.6, 'CUT': 0.897, 'EASE': 0.00977, 'GROWTH': 0.0133, 'HASTE': 0.0326, 'SPARE_MS': 50.7, 'FAIR': 0.311, 'TURN_MS': 39.7, 'BURST': 1.19, 'BURST_BYTES': 86.1, 'GOOD_BYTES': 144.0, 'DEPTH_BYTES': 478.0, 'DEPTH_MS': 88.7, 'ASK_MS': 50.9, 'FILL': 0.58, 'LOW': 0.637, 'CALM_MS': 391.0, 'RECUT': 0.741, 'HEADER': 0.442, 'QUEUE_BYTES': 25.2, 'RETURN': 0.102, 'USUAL_MS': 2630.0, 'AHEAD': 1.28, 'FOLLOW': 0.905, 'RAW': 0.299, 'CALM_QUEUE': 2.85, 'DAMP': 0.00131, 'REGAIN': 0.811, 'OWN': 0.881, 'SLOPE_MS': 2150.0, 'STANDING_MS': 1070.0, 'BACK': 1.5, 'TRUST_MS': 2500.0, 'SLACK': 12.0}
TARGET_MS, JITTERS, QUEUE_MS, CUT, EASE, GROWTH, HASTE, SPARE_MS, FAIR, TURN_MS, BURST, BURST_BYTES, GOOD_BYTES, DEPTH_BYTES, DEPTH_MS, ASK_MS, FILL, LOW, CALM_MS, RECUT, HEADER, QUEUE_BYTES, RETURN, USUAL_MS, AHEAD, FOLLOW, RAW, CALM_QUEUE, DAMP, REGAIN, OWN, SLOPE_MS, STANDING_MS, BACK, TRUST_MS, SLACK = range(36)

_FIRST_WINDOW_BYTES = 3000.0  # two seconds of the slowest line that is likely, and plenty for most signals
_LEAST_WINDOW_BYTES = 170.0  # three frames of a lone loop
_NEAR_MS = 8.0  # a shorter round trip means a LAN, where a host that pauses is likelier than a slow line
_GRACE_MS = 60.0  # a link that has shown no queue may overrun its window this long, as a burst on a LAN does
_GRACE_BYTES = 1500  # and by this much, or more once it has carried a lot
_SMALL_FRAME_BYTES = 150
_LEAST_BYTES_PER_MS = 0.03
_FORGET_MS = 10_000.0  # a rate that has held nothing back for this long says nothing of the link any more
_USUAL_BYTES_PER_MS = 8.0
_SHORTEST_SPAN_MS = 10.0  # of arrivals from which a rate is worked out
_MOST_LOSS = 0.35  # the most that is put down to chance, and not to a full buffer
_DRAINING = 0.85
_YIELDED = 0.25
_RIVAL_GONE_MS = 300.0
_STEADY_CUTS = 3
_REROUTED_MS = 600.0
_FOREIGN_MS = 2000.0
_RIVAL_MEMORY_MS = 10_000.0
_RIVAL_GROWTH = 0.3  # of the window in a round trip
_RIVAL_TURNS = 6.0  # round trips between two halvings, at most
_OUR_FALL = 0.72  # of the round trip when we halve our window, if we hold over half of the buffer


@dataclass(slots=True)
class Pace:
    k: list[float] = field(default_factory=lambda: list(K0.values()))
    bytes_per_ms: float = math.inf
    window_bytes: float = _FIRST_WINDOW_BYTES
    tokens: float = 0.0
    filled_ms: float = -math.inf
    full_ms: float = math.inf  # since when the window has been full
    limited_ms: float = -math.inf  # when something last had to wait, or was priced out
    queue_ms: float = 0.0
    delay: Delay = field(default_factory=Delay)
    empty_ms: float = -math.inf  # when a frame last waited no longer than the target
    full_per_ms: float = 0.0  # the rate then
    busy_ms: float = -math.inf  # and when one last waited longer
    small_ms: float = -math.inf  # and no longer than the steering copes with
    calm_ms: float = -math.inf  # when the queue was last over its target
    usual_per_ms: float = 0.0  # the rate over the last seconds, to which it returns after a cut
    excess_ms: float = 0.0
    # The delivered rate, over a round trip or so.
    delivered_per_ms: float = 0.0
    counted_bytes: int = 0
    counted_ms: float = -math.inf
    # The present queue: the rate before it, the report from which the line's rate is measured, and the cuts.
    queued_ms: float = math.inf
    earlier_per_ms: float = math.inf
    mark_ms: float = 0.0
    mark_sent_ms: float = 0.0
    mark_bytes: int = 0
    cuts: int = 0
    room_ms: float = 0.0  # for how long nothing had waited before it
    hasty: bool = False  # it is not yet quite gone
    spare_ms: float = 0.0  # how long nothing has been priced out
    cut_ms: float = -math.inf
    cut_queue_ms: float = 0.0
    steady_cuts: int = 0
    # Beside a flow that fills the buffer, the window rules and the rate follows it.
    competing: bool = False
    competed_ms: float = -math.inf
    rival_window_bytes: float = 0.0
    peak_rtt_ms: float = 0.0  # since the window was last halved
    known_lost: int = 0
    turn_bytes: int = 0  # on a modem: sent since the last report


def refill(pace: Pace, period_ms: float, now_ms: float) -> None:
    if now_ms > pace.filled_ms:
        earned = (now_ms - pace.filled_ms) * pace.bytes_per_ms
        pace.tokens, pace.filled_ms = min(pace.tokens + earned, most_tokens(pace, period_ms)), now_ms


def most_tokens(pace: Pace, period_ms: float) -> float:
    """What one tick earns, so that its samples leave together; or a few frames of a lone loop."""
    return max(pace.k[BURST] * period_ms * pace.bytes_per_ms, pace.k[BURST_BYTES])


def is_full(pace: Pace, flight: Flight, spare_bytes: int, now_ms: float) -> bool:
    over_bytes = flight.bytes_out - spare_bytes - pace.window_bytes
    if over_bytes < 0.0:
        return False
    if pace.bytes_per_ms < math.inf or now_ms - pace.full_ms >= _GRACE_MS:
        return True
    # Small frames in a row are one loop's samples, of which each would replace the last if it had to wait.
    small = flight.bytes_out < _SMALL_FRAME_BYTES * (flight.next_seq - flight.settled_seq)
    return not small and over_bytes > _GRACE_BYTES + min(flight.delivered_bytes / 2, 4 * pace.window_bytes)


def note_bytes_out(pace: Pace, bytes_out: int, now_ms: float) -> None:
    pace.full_ms = min(pace.full_ms, now_ms) if bytes_out >= pace.window_bytes else math.inf


def on_arrival(pace: Pace, flight: Flight, seq: int, arrival_ms: float, now_ms: float) -> None:
    """Frame `seq` arrived at `arrival_ms` on the far clock."""
    delay, sent_ms = pace.delay, flight.sent_ms[seq % FRAMES]
    before_ms, gap_ms = delay.wait_ms, arrival_ms - delay.arrival_ms
    if gap_ms < 0.0:
        return  # a report that was overtaken
    _count(pace, flight, arrival_ms)
    known_per_ms = pace.bytes_per_ms if pace.bytes_per_ms < math.inf else pace.delivered_per_ms
    measure(
        delay,
        sent_ms,
        arrival_ms,
        flight.size_bytes[seq % FRAMES],
        max(known_per_ms, _LEAST_BYTES_PER_MS) / pace.k[OWN],
        pace.k[SLOPE_MS],
    )
    # One late frame is jitter, or a host that paused. It takes two to make a queue.
    pace.queue_ms = min(delay.wait_ms, before_ms)
    target_ms = pace.k[TARGET_MS] + pace.k[JITTERS] * delay.jitter_ms + pace.k[BACK] * delay.back_jitter_ms
    turn_ms = flight.least_rtt_ms + pace.k[TURN_MS] + min(gap_ms, 200.0)
    turns = min(gap_ms / turn_ms, 1.0)
    if now_ms - pace.limited_ms > turn_ms:
        pace.spare_ms += min(gap_ms, turn_ms)
    if delay.wait_ms <= target_ms or pace.empty_ms == -math.inf:
        pace.empty_ms, pace.full_per_ms = now_ms, min(pace.bytes_per_ms, max(pace.usual_per_ms, pace.delivered_per_ms))
    else:
        pace.busy_ms = now_ms
    if pace.competing and now_ms - pace.busy_ms > _RIVAL_GONE_MS + 4 * flight.least_rtt_ms:
        pace.competing = False
    # A small queue is left to the steering, unless it never empties.
    allowed_ms = pace.k[QUEUE_MS] + min(pace.k[QUEUE_BYTES] / pace.bytes_per_ms, 100.0)
    small = delay.wait_ms <= target_ms + allowed_ms
    if small:
        pace.small_ms = now_ms
    if small and (
        now_ms - pace.empty_ms <= pace.k[STANDING_MS] + 2 * turn_ms or pace.bytes_per_ms == math.inf
    ):
        if pace.cuts > 0 and not pace.competing:
            # If the line had only paused, the backlog has now come all at once.
            carried = (flight.delivered_bytes - pace.mark_bytes) / max(arrival_ms - pace.mark_ms, 0.25)
            pace.bytes_per_ms = max(pace.bytes_per_ms, min(pace.k[REGAIN] * carried, pace.earlier_per_ms))
            # After a long time with room it may have been a passing upset, so the rate grows back quickly.
            pace.calm_ms, pace.excess_ms, pace.queue_ms = now_ms - pace.room_ms, 0.0, 0.0
            pace.hasty = pace.room_ms > 0.0
        pace.hasty = pace.hasty and (pace.cuts > 0 or delay.wait_ms > target_ms)
        pace.queued_ms, pace.cuts, pace.steady_cuts = math.inf, 0, 0
    elif pace.queued_ms == math.inf:
        pace.queued_ms, pace.earlier_per_ms = now_ms, pace.bytes_per_ms
        pace.room_ms, pace.spare_ms, pace.hasty = min(pace.spare_ms, pace.k[TRUST_MS]), 0.0, False
        _mark(pace, flight, sent_ms, arrival_ms)
    elif not pace.competing and sent_ms > pace.cut_ms and before_ms - delay.wait_ms < gap_ms:
        _cut(pace, flight, sent_ms, arrival_ms, now_ms)
    if pace.competing:
        _compete(pace, flight, sent_ms, gap_ms, now_ms)
    else:
        _steer(
            pace,
            pace.queue_ms + pace.k[RAW] * (delay.wait_ms - pace.queue_ms) - target_ms,
            turns,
            turn_ms,
            now_ms,
        )
        _size_window(pace, flight)
    note_bytes_out(pace, flight.bytes_out, now_ms)


def _count(pace: Pace, flight: Flight, arrival_ms: float) -> None:
    span_ms = arrival_ms - pace.counted_ms
    if span_ms >= 100.0 and (flight.delivered_bytes - pace.counted_bytes >= 200 or span_ms > 500.0):
        carried = (flight.delivered_bytes - pace.counted_bytes) / (1 - min(flight.loss, _MOST_LOSS))
        pace.delivered_per_ms = carried / span_ms
        pace.counted_bytes, pace.counted_ms = flight.delivered_bytes, arrival_ms


def _mark(pace: Pace, flight: Flight, sent_ms: float, arrival_ms: float) -> None:
    pace.mark_ms, pace.mark_sent_ms, pace.mark_bytes = arrival_ms, sent_ms, flight.delivered_bytes


def _steer(pace: Pace, excess_ms: float, turns: float, turn_ms: float, now_ms: float) -> None:
    """Small steps around the target. Growth quickens while the link stays calm."""
    if pace.bytes_per_ms == math.inf:
        return
    if excess_ms > pace.k[CALM_QUEUE] and not pace.hasty:
        pace.calm_ms = now_ms
    excess_ms = max(excess_ms, 0.0)
    if pace.usual_per_ms == 0.0:
        pace.usual_per_ms = pace.bytes_per_ms
    pace.usual_per_ms += (pace.bytes_per_ms - pace.usual_per_ms) * min(
        turns * turn_ms / pace.k[USUAL_MS], 1.0
    )
    if pace.cuts == 0:
        growth = 0.0
        in_use = pace.bytes_per_ms < pace.k[AHEAD] * pace.delivered_per_ms or pace.tokens < 0.0
        if now_ms - pace.limited_ms < 2 * turn_ms and in_use:
            # The slower of two gateways grows by the greater share, which evens them out.
            growth = pace.k[GROWTH] * (_USUAL_BYTES_PER_MS / pace.bytes_per_ms) ** pace.k[FAIR]
            growth += pace.k[HASTE] * ((now_ms - pace.calm_ms) / (pace.k[CALM_MS] + 3 * turn_ms)) ** 2
            growth += pace.k[RETURN] * max(math.log(pace.usual_per_ms / pace.bytes_per_ms), 0.0)
        ease = min(pace.k[EASE] * excess_ms * 70.0 / turn_ms, 0.4)
        rise = max(-0.2, min(pace.k[DAMP] * (excess_ms - pace.excess_ms) * 70.0 / turn_ms, 0.2))
        pace.bytes_per_ms *= math.exp(turns * (min(growth, 0.6) - ease) - rise)
    pace.excess_ms = excess_ms
    if now_ms - max(pace.limited_ms, pace.calm_ms) > _FORGET_MS:
        pace.bytes_per_ms, pace.usual_per_ms = math.inf, 0.0
    pace.bytes_per_ms = max(pace.bytes_per_ms, _LEAST_BYTES_PER_MS)


def _cut(pace: Pace, flight: Flight, sent_ms: float, arrival_ms: float, now_ms: float) -> None:
    """The line has been busy since the mark, so what it delivered since is our share of it."""
    span_ms, wait_ms = arrival_ms - pace.mark_ms, pace.delay.wait_ms
    if span_ms < _SHORTEST_SPAN_MS:
        return
    carried = (flight.delivered_bytes - pace.mark_bytes) / span_ms / (1 - min(flight.loss, _MOST_LOSS))
    if pace.bytes_per_ms < math.inf:
        # A few frames of a bursty signal say little of a rate, but their spreading out does.
        carried = max(carried, 0.7 * pace.bytes_per_ms * (sent_ms - pace.mark_sent_ms) / span_ms)
    draining = pace.cuts > 0 and wait_ms < _DRAINING * pace.cut_queue_ms
    steady = pace.cuts > 0 and abs(wait_ms - pace.cut_queue_ms) < pace.k[TARGET_MS] + pace.delay.jitter_ms
    pace.steady_cuts = pace.steady_cuts + 1 if steady else 0
    pace.cut_ms, pace.cut_queue_ms = now_ms, wait_ms
    _mark(pace, flight, sent_ms, arrival_ms)
    if draining:
        return
    long_ms = now_ms - pace.small_ms
    share = pace.k[CUT] if pace.cuts == 0 or long_ms == 0.0 else pace.k[RECUT]
    pace.bytes_per_ms = max(share * min(carried, pace.bytes_per_ms), _LEAST_BYTES_PER_MS)
    if pace.full_per_ms == 0.0:
        pace.full_per_ms = pace.bytes_per_ms
    pace.tokens, pace.cuts = min(pace.tokens, 0.0), pace.cuts + 1
    if pace.steady_cuts >= _STEADY_CUTS and (long_ms == 0.0 or long_ms > _REROUTED_MS):
        pace.delay.least_way_ms += wait_ms
        pace.empty_ms = now_ms
        flight.least_rtt_ms = max(flight.least_rtt_ms, flight.srtt_ms)
        pace.bytes_per_ms = max(pace.earlier_per_ms, pace.full_per_ms)
        pace.cuts, pace.delay.wait_ms, pace.queue_ms = 0, 0.0, 0.0
    elif _is_foreign(pace, now_ms):
        rival_known = now_ms - pace.competed_ms < _RIVAL_MEMORY_MS
        pace.competing, pace.peak_rtt_ms, pace.known_lost = True, 0.0, flight.lost
        pace.window_bytes = max(pace.rival_window_bytes if rival_known else 0.0, _FIRST_WINDOW_BYTES / 4)


def _is_foreign(pace: Pace, now_ms: float) -> bool:
    """Any gotl on the line has yielded as we have by now, and still the queue has not once been empty."""
    yielded = pace.bytes_per_ms < _YIELDED * pace.full_per_ms
    return yielded and pace.queue_ms > pace.k[QUEUE_MS] and now_ms - pace.empty_ms > _FOREIGN_MS


def _compete(pace: Pace, flight: Flight, sent_ms: float, gap_ms: float, now_ms: float) -> None:
    """Grow the window, and halve it at a loss or now and then; again and again while that drains the queue.

    So we hold up to half of the buffer. When only gotl is left in it, the halvings empty it.
    """
    rtt_ms = flight.least_rtt_ms + pace.queue_ms
    since_ms, turn_ms = sent_ms - pace.cut_ms, max(rtt_ms, 100.0)
    pace.peak_rtt_ms = max(pace.peak_rtt_ms, rtt_ms)
    fallen = rtt_ms < _OUR_FALL * pace.peak_rtt_ms
    lost = flight.lost > pace.known_lost and since_ms > turn_ms
    if since_ms > 0.0 and (fallen or lost or since_ms > _RIVAL_TURNS * turn_ms):
        pace.window_bytes = max(pace.window_bytes / 2, _LEAST_WINDOW_BYTES)
        pace.peak_rtt_ms, pace.cut_ms = rtt_ms, now_ms
    elif since_ms > 0.0 and now_ms - pace.limited_ms < turn_ms and pace.busy_ms == now_ms:
        pace.window_bytes *= 1 + _RIVAL_GROWTH * min(gap_ms / turn_ms, 1.0)
    pace.known_lost, pace.rival_window_bytes = flight.lost, pace.window_bytes
    pace.competed_ms = pace.calm_ms = now_ms
    pace.bytes_per_ms = pace.window_bytes / max(rtt_ms, 1.0)


def _size_window(pace: Pace, flight: Flight) -> None:
    """It bounds the queue that forms when the line slows or stalls, before any report can say so."""
    span_ms = flight.least_rtt_ms + pace.k[SPARE_MS] + 2 * pace.delay.jitter_ms
    # Under loss, several reports in a row may fail to come.
    slack = 1 + pace.k[SLACK] * min(flight.loss, _MOST_LOSS)
    if pace.bytes_per_ms == math.inf and pace.queued_ms < math.inf:
        pace.window_bytes = max(min(pace.window_bytes, flight.bytes_out), _LEAST_WINDOW_BYTES)
        pace.full_ms = min(pace.full_ms, pace.queued_ms - _GRACE_MS)
    elif pace.bytes_per_ms == math.inf:
        least = _FIRST_WINDOW_BYTES
        if flight.least_rtt_ms > _NEAR_MS:
            least = min(least, _USUAL_BYTES_PER_MS * span_ms * slack)
        pace.window_bytes = max(2 * pace.delivered_per_ms * span_ms * slack, least, 0.85 * pace.window_bytes)
    else:
        span_ms += (slack - 1) * pace.k[SPARE_MS]
        pace.window_bytes = max(pace.bytes_per_ms * span_ms, _LEAST_WINDOW_BYTES * slack)
