"""Congestion control: moves the pace so that the link's queue stays short. See docs/reference/protocol.md.

The rate is unlimited until the link shows a backlog. Then it falls at once to what the line delivers, and from
there on moves in small steps around a target delay. A backlog that outlasts several cuts is not ours: if it is
steady, the route has grown longer; if not, a rival fills the buffer. Loss alone is taken for congestion only when
a trial has shown a policer.

Constants marked "searched" come from a search for the least error over a family of simulated links.
"""

import math

from gotl_protocol.path import policer as policers
from gotl_protocol.path import rival as rivals
from gotl_protocol.path.delay import BARE_BYTES, measure, standing_ms
from gotl_protocol.path.flight import FRAMES, Flight
from gotl_protocol.path.pace import (
    USUAL_BYTES_PER_MS,
    Pace,
    count_delivered,
    note_bytes_out,
    size_window,
    with_losses,
)
from gotl_protocol.window import LOST

_LEAST_BYTES_PER_MS = 0.03
_FORGET_MS = 10_000.0  # a rate that has held nothing back for this long says nothing of the link any more

# The target delay: a least value, and shares of the jitter each way. Searched.
_TARGET_MS, _JITTER_SHARE, _BACK_JITTER_SHARE = 1.0, 0.38, 1.35
# Beyond it by this time, and by that of so many bytes at our rate, a queue is a backlog. Searched.
_BACKLOG_MS, _BACKLOG_BYTES = 16.0, 23.0
_FIRST_BACKLOG_MS = 25.0  # while the rate is unlimited, a host's hiccup is the likelier cause
_STANDING_MS = 1300.0  # a small queue that never empties counts too, or the least delay would creep up on it

# Small steps, as shares of the rate in a turn: a round trip, the gap between reports, and this. Searched.
_TURN_MS = 44.0
_EASE = 0.8  # down, by the excess delay over a turn's length
_DAMPING = 0.085  # and likewise by its rise
_NEWEST_SHARE = 0.33  # of the last frame's wait, against the lesser of the last two
# Up. The slower of two gateways grows by the greater share, on narrow lines and on fast ones. Set for even shares.
_GROWTH, _FAIRNESS = 0.02, 1.3
_FAST_GROWTH, _FAST_BYTES_PER_MS = 0.016, 40.0
_SLOWEST = 1.7  # times under the usual rate, past which that share grows no more
_HASTE, _CALM_MS, _CALM_EXCESS_MS = 0.03, 460.0, 2.3  # and by the square of the time that it has been calm
_RETURN, _USUAL_MS = 0.15, 3700.0  # and towards the rate of the last seconds
_AHEAD = 1.2  # but not beyond this times what is delivered
_MOST_GROWTH, _MOST_EASE, _MOST_DAMPING = 0.6, 0.4, 0.2

# Cuts, to shares of what the line delivered: the first, later ones, and when the backlog has gone. Searched.
_CUT, _FURTHER_CUT, _REGAINED = 0.9, 0.73, 0.85
_SHORTEST_SPAN_MS = 10.0  # of arrivals from which a rate is worked out
_DRAINING = 0.85  # of the wait at the last cut; no further one is needed
_AFTER_STALL = 0.12  # of the usual rate: what a stalled line delivered says nothing once it moves again
_PAUSED = 3.0  # a backlog that comes this much faster than we ever sent was held up by a pause
# After this long with room, a backlog is foreign unless we sent this many times the usual bytes, and a few more.
_ROOM_MS, _BURST, _BURST_BYTES = 300.0, 2.0, 300.0
_FOREIGN_CUTS = 3  # that change nothing, before a backlog is put down to another cause
_REROUTED_MS = 600.0
_LIKELY_REROUTE_MS = 150.0  # a shorter lasting wait is first put down to the route, steady or not
_RIVAL_MS = 2000.0  # by when any gotl on the line has yielded too
_RIVAL_AGAIN_MS = 15_000.0
_YIELDED = 0.25  # of the rate before
# A shallow buffer empties whenever TCP backs off. There the sign is a spell of backlogs with such short gaps and
# waits, which has brought the rate down to this share.
_SPELL_GAP_MS, _SHALLOW_MS, _STARVED = 500.0, 200.0, 0.15


def on_arrival(pace: Pace, flight: Flight, seq: int, arrival_ms: float, now_ms: float) -> None:
    """Frame `seq` arrived at `arrival_ms` on the far clock."""
    delay, rival, sent_ms = pace.delay, pace.rival, flight.sent_ms[seq % FRAMES]
    before_ms, gap_ms = delay.wait_ms, arrival_ms - delay.arrival_ms
    if gap_ms < 0.0:
        return  # a report that was overtaken
    size_bytes = flight.size_bytes[seq % FRAMES]
    if size_bytes == 0 or flight.fate[seq % FRAMES] == LOST:
        # The line has carried it all the same, though it was a probe or came too late to be taken.
        flight.delivered_bytes += max(size_bytes, BARE_BYTES)
    count_delivered(pace, flight, arrival_ms)
    known_per_ms = pace.bytes_per_ms if pace.bytes_per_ms < math.inf else pace.delivered_per_ms
    measure(delay, sent_ms, arrival_ms, size_bytes, max(known_per_ms, _LEAST_BYTES_PER_MS))
    # One late frame is jitter, or a host that paused. It takes two to make a queue.
    pace.queue_ms, pace.first_report_ms = min(delay.wait_ms, before_ms), min(pace.first_report_ms, now_ms)
    target_ms = _TARGET_MS + _JITTER_SHARE * delay.jitter_ms + _BACK_JITTER_SHARE * delay.back_jitter_ms
    if delay.wait_ms <= target_ms:
        _note_clear(pace, flight, sent_ms, now_ms)
    target_ms += standing_ms(delay)
    turn_ms = flight.least_rtt_ms + _TURN_MS + min(gap_ms, 200.0)
    if rival.present:
        # Not by the target, or the small queue of a gateway that has stopped competing would keep the others at it.
        rivals.note_queue(rival, delay.wait_ms > target_ms + _BACKLOG_MS, flight.least_rtt_ms, now_ms)
    if not _is_backlog(pace, delay.wait_ms - target_ms, turn_ms, now_ms):
        _end_backlog(pace, flight, arrival_ms, now_ms)
    elif pace.backlog.since_ms == math.inf:
        _begin_backlog(pace, flight, sent_ms, arrival_ms, now_ms)
    elif not rival.present and sent_ms > pace.backlog.cut_ms and before_ms - delay.wait_ms < gap_ms:
        _cut(pace, flight, sent_ms, arrival_ms, now_ms)
    _watch_losses(pace, flight, now_ms)
    if rival.present:
        pace.backlog.cuts, pace.empty_ms = 0, now_ms  # so that a later backlog is judged afresh
        rivals.compete(rival, flight, flight.rtt_ms[seq % FRAMES], pace.limited_ms, now_ms)
        pace.bytes_per_ms, pace.calm_ms = rival.bytes_per_ms, now_ms
    elif pace.bytes_per_ms < math.inf and not pace.policer.trying:
        wait_ms = pace.queue_ms + _NEWEST_SHARE * (delay.wait_ms - pace.queue_ms)
        _step(pace, max(wait_ms - target_ms, 0.0), min(gap_ms, turn_ms), turn_ms, now_ms)
    size_window(pace, flight)
    note_bytes_out(pace, flight.bytes_out, now_ms)


def _note_clear(pace: Pace, flight: Flight, sent_ms: float, now_ms: float) -> None:
    clear = pace.clear
    clear.sent_ms, clear.room_ms = sent_ms, now_ms - max(pace.limited_ms, pace.first_report_ms)
    clear.delivered_bytes, clear.delivered_per_ms = flight.delivered_bytes, pace.delivered_per_ms


def _watch_losses(pace: Pace, flight: Flight, now_ms: float) -> None:
    policer = pace.policer
    if pace.rival.present or pace.backlog.cuts > 0:
        policers.excuse(policer, flight)
    elif policer.trying:
        pace.bytes_per_ms = policers.follow(policer, flight, pace.bytes_per_ms, now_ms)
        if policer.proven and not policer.trying:
            pace.usual_per_ms = pace.bytes_per_ms
    else:
        pace.bytes_per_ms = policers.suspect(policer, flight, pace.bytes_per_ms, now_ms)
        if policer.trying:
            pace.tokens, pace.calm_ms = min(pace.tokens, 0.0), now_ms


def _is_backlog(pace: Pace, excess_ms: float, turn_ms: float, now_ms: float) -> bool:
    if excess_ms <= 0.0:
        pace.empty_ms = now_ms
        pace.empty_per_ms = min(pace.bytes_per_ms, max(pace.usual_per_ms, pace.delivered_per_ms))
    unlimited = pace.bytes_per_ms == math.inf
    if excess_ms > (
        _FIRST_BACKLOG_MS if unlimited else _BACKLOG_MS + min(_BACKLOG_BYTES / pace.bytes_per_ms, 100.0)
    ):
        return True
    pace.small_ms = now_ms
    return not unlimited and now_ms - pace.empty_ms > _STANDING_MS + 2 * turn_ms


def _begin_backlog(pace: Pace, flight: Flight, sent_ms: float, arrival_ms: float, now_ms: float) -> None:
    backlog, clear = pace.backlog, pace.clear
    backlog.since_ms, backlog.earlier_per_ms = now_ms, pace.bytes_per_ms
    usual_bytes = clear.delivered_per_ms * (sent_ms - clear.sent_ms)
    burst = flight.delivered_bytes - clear.delivered_bytes >= _BURST * usual_bytes + _BURST_BYTES
    backlog.foreign, clear.room_ms = clear.room_ms > _ROOM_MS and not burst, 0.0
    if now_ms - backlog.ended_ms > _SPELL_GAP_MS:
        backlog.spell_ms, backlog.spell_per_ms = now_ms, pace.empty_per_ms
    _mark(pace, flight, sent_ms, arrival_ms)


def _end_backlog(pace: Pace, flight: Flight, arrival_ms: float, now_ms: float) -> None:
    backlog = pace.backlog
    if backlog.cuts > 0 and not pace.rival.present:
        carried = (flight.delivered_bytes - backlog.mark_bytes) / max(arrival_ms - backlog.mark_ms, 0.25)
        paused = carried > _PAUSED * max(pace.empty_per_ms, pace.bytes_per_ms)
        # If it was the line that slowed, the earlier rate soon meets a second backlog, which is believed.
        passed = paused or backlog.foreign
        regained = backlog.earlier_per_ms if passed else min(_REGAINED * carried, backlog.earlier_per_ms)
        pace.bytes_per_ms = max(pace.bytes_per_ms, regained, _AFTER_STALL * pace.usual_per_ms)
        pace.calm_ms = backlog.ended_ms = now_ms
        pace.excess_ms = pace.queue_ms = 0.0
    backlog.since_ms, backlog.cuts, backlog.steady_cuts = math.inf, 0, 0


def _mark(pace: Pace, flight: Flight, sent_ms: float, arrival_ms: float) -> None:
    backlog = pace.backlog
    backlog.mark_ms, backlog.mark_sent_ms, backlog.mark_bytes = arrival_ms, sent_ms, flight.delivered_bytes


def _cut(pace: Pace, flight: Flight, sent_ms: float, arrival_ms: float, now_ms: float) -> None:
    """The line has been busy since the mark, so what it delivered since is our share of it."""
    backlog, delay = pace.backlog, pace.delay
    span_ms = arrival_ms - backlog.mark_ms
    if span_ms < _SHORTEST_SPAN_MS:
        return
    carried = with_losses(flight, flight.delivered_bytes - backlog.mark_bytes) / span_ms
    if pace.bytes_per_ms < math.inf:
        # A few frames of a bursty signal say little of a rate, but their spreading out does.
        carried = max(carried, 0.7 * pace.bytes_per_ms * (sent_ms - backlog.mark_sent_ms) / span_ms)
    if backlog.cuts == 0:  # nor do the few that came between two reports
        busy_ms = max(arrival_ms - delay.least_way_ms - pace.clear.sent_ms, 1.0)
        carried = max(carried, (flight.delivered_bytes - pace.clear.delivered_bytes) / busy_ms)
    draining = backlog.cuts > 0 and delay.wait_ms < _DRAINING * backlog.cut_wait_ms
    steady = backlog.cuts > 0 and abs(delay.wait_ms - backlog.cut_wait_ms) < 2 * _TARGET_MS + delay.jitter_ms
    backlog.steady_cuts = backlog.steady_cuts + 1 if steady else 0
    backlog.cut_ms, backlog.cut_wait_ms = now_ms, delay.wait_ms
    _mark(pace, flight, sent_ms, arrival_ms)
    if draining:
        if (
            not backlog.foreign
        ):  # the cuts work, so whatever is left of the wait, the earlier rate was too high
            backlog.earlier_per_ms = min(backlog.earlier_per_ms, pace.bytes_per_ms / _FURTHER_CUT)
        return
    small = pace.small_ms == now_ms
    share = _CUT if backlog.cuts == 0 or small else _FURTHER_CUT
    pace.bytes_per_ms = max(share * min(carried, pace.bytes_per_ms), _LEAST_BYTES_PER_MS)
    pace.tokens, backlog.cuts = min(pace.tokens, 0.0), backlog.cuts + 1
    if pace.empty_per_ms == 0.0:
        pace.empty_per_ms = pace.bytes_per_ms
    if _is_starved(pace, now_ms):
        rivals.meet(pace.rival, flight, flight.least_rtt_ms + pace.queue_ms, now_ms)
    elif backlog.cuts >= (_FOREIGN_CUTS if steady else _FOREIGN_CUTS - 1):
        _find_cause(pace, flight, now_ms)


def _is_starved(pace: Pace, now_ms: float) -> bool:
    """By a rival in a shallow buffer. Call it after each cut."""
    backlog = pace.backlog
    backlog.spell_per_ms = max(backlog.spell_per_ms, pace.bytes_per_ms)
    if pace.queue_ms > _SHALLOW_MS:
        backlog.spell_ms = now_ms
    recurring = now_ms - backlog.spell_ms > _RIVAL_MS and pace.empty_ms > backlog.spell_ms
    return recurring and backlog.cuts > 1 and pace.bytes_per_ms < _STARVED * backlog.spell_per_ms


def _find_cause(pace: Pace, flight: Flight, now_ms: float) -> None:
    """Of a backlog that our cuts have not touched."""
    backlog, delay = pace.backlog, pace.delay
    large, busy_ms = pace.queue_ms > _FIRST_BACKLOG_MS, now_ms - pace.empty_ms
    steady = backlog.steady_cuts >= _FOREIGN_CUTS and not 0.0 < now_ms - pace.small_ms < _REROUTED_MS
    yielded = pace.bytes_per_ms < _YIELDED * pace.empty_per_ms or busy_ms > 2 * _RIVAL_MS
    # Routes seldom grow twice in a row, but the queue of a rival on a fast line grows slowly enough to look steady.
    lasting = large and yielded and busy_ms > _RIVAL_MS
    rerouted = steady or (lasting and pace.queue_ms < _LIKELY_REROUTE_MS)
    if rerouted and not (large and now_ms - backlog.rerouted_ms < _RIVAL_AGAIN_MS):
        delay.least_way_ms = delay.byte_ms = delay.older_byte_ms = math.inf
        flight.least_rtt_ms = max(flight.least_rtt_ms, flight.srtt_ms)
        pace.bytes_per_ms, pace.empty_ms = max(backlog.earlier_per_ms, pace.empty_per_ms), now_ms
        backlog.rerouted_ms = now_ms if large else backlog.rerouted_ms
        backlog.cuts, backlog.steady_cuts, delay.wait_ms, pace.queue_ms = 0, 0, 0.0, 0.0
    elif lasting:
        rivals.meet(pace.rival, flight, flight.least_rtt_ms + pace.queue_ms, now_ms)


def _step(pace: Pace, excess_ms: float, passed_ms: float, turn_ms: float, now_ms: float) -> None:
    rate = pace.bytes_per_ms
    if excess_ms > _CALM_EXCESS_MS:
        pace.calm_ms = now_ms
    pace.usual_per_ms += (rate - pace.usual_per_ms) * (
        passed_ms / _USUAL_MS if pace.usual_per_ms > 0.0 else 1.0
    )
    if pace.backlog.cuts == 0:
        growth = 0.0
        if now_ms - pace.limited_ms < 2 * turn_ms and (
            rate < _AHEAD * pace.delivered_per_ms or pace.tokens < 0.0
        ):
            growth = _GROWTH * min(USUAL_BYTES_PER_MS / rate, _SLOWEST) ** _FAIRNESS
            growth = max(growth, _FAST_GROWTH * min(_FAST_BYTES_PER_MS / rate, 1.0))
            growth += _HASTE * (min(now_ms - pace.calm_ms, 1e6) / (_CALM_MS + 3 * turn_ms)) ** 2
            growth += _RETURN * math.log(max(pace.usual_per_ms / rate, 1.0))
        change = min(growth, _MOST_GROWTH) - min(_EASE * excess_ms / turn_ms, _MOST_EASE)
        damping = max(-_MOST_DAMPING, min(_DAMPING * (excess_ms - pace.excess_ms) / turn_ms, _MOST_DAMPING))
        pace.bytes_per_ms = max(rate * math.exp(change * passed_ms / turn_ms - damping), _LEAST_BYTES_PER_MS)
    pace.excess_ms = excess_ms
    if now_ms - max(pace.limited_ms, pace.calm_ms) > _FORGET_MS:
        pace.bytes_per_ms, pace.usual_per_ms = math.inf, 0.0
