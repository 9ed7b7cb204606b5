"""One direction of a session: how much may be sent now, when to ask for a report, and when to probe."""

import math
from dataclasses import dataclass, field

from gotl_protocol.path import budget as budgets
from gotl_protocol.path import pace as paces
from gotl_protocol.path import steering, turns
from gotl_protocol.path.budget import Budget
from gotl_protocol.path.crowd import Crowd, is_radio, note_waits
from gotl_protocol.path.delay import note_way_back
from gotl_protocol.path.flight import FRAMES, Flight, mark_lost, record_frame, take_report
from gotl_protocol.path.pace import Pace
from gotl_protocol.path.radio import Radio, free_at_ms, hand_over, note_done
from gotl_protocol.window import IN_FLIGHT, TIMED_OUT, Window

DEFAULT_HEARTBEAT_MS = 200.0
LONGEST_HEARTBEAT_MS = 25_000.0  # under the 30 s after which many NATs forget a UDP flow
# Whatever the policy says, it asks often enough for bitmaps to cover every frame and to show a dead link.
ASK_EVERY_FRAMES = 24
ASK_EVERY_MS = 1000.0
FREE = -math.inf
"""The price while the link has room. Otherwise it is zero or more: the logarithm of a worth."""
TICK_MS = 60.0
"""A loop with a period up to this waits for its next sample rather than send a stale one."""

_ASK_AGAIN_MS = 250.0
_ASK_EVERY_BYTES = 360  # over six reports with their headers
_ASK_WHILE_FULL_MS = 45.0
_SPARING = 4  # times fewer reports while they come out of a tight budget, and say that nothing is lost
_HEARTBEATS_SHARE = 0.25  # of a budget, at most
_BARE_BYTES = 120  # a heartbeat and its ACK, with their headers
_LOSSY = 0.04  # from here on a full link has every frame ask, or lost reports would shut its window
_FIRST_FRAMES = 12  # all ask, since nothing is known of the link yet
_LEAST_PROBE_WAIT_MS = 30.0
_PRICED_MS = 200.0  # after anything had to wait, samples are ranked for this long at least
# These come from a search for the least error over a family of simulated links.
_GOOD_FRAME_BYTES = 142.0  # with its headers; it may run up a debt of tokens
_DEPTH_BYTES, _DEPTH_MS = 540.0, 72.0
_LEAST_DRAIN, _DRAIN_FOR_TOKENS = 0.65, 0.58
_FOLLOWED = 0.9  # of a change in the logarithm of the rate, by the price


@dataclass(slots=True)
class Path:
    # What the link is.
    contended: bool = False  # radios compete for the air, and ACKs are dear
    half_duplex: bool = False
    max_frame_bytes: int = 1200
    overhead_bytes: int = 28  # what the link adds to each frame
    # Settings.
    guarded: bool = True  # false for the paper's senders, which have no cap, probe or repair
    paced: bool = True  # false for simulated rivals, which send whatever the link does
    heartbeat_ms: float = DEFAULT_HEARTBEAT_MS

    price: float = FREE
    priced_ms: float = -math.inf
    waited_ms: float = -math.inf  # when something last had to wait for the pace or the budget
    period_ms: float = TICK_MS  # of the loop last admitted, up to TICK_MS
    gap_ms: float = DEFAULT_HEARTBEAT_MS  # the usual time between frames with content
    last_frame_ms: float = -math.inf
    news_seq: int = -1  # the last frame that carried more than a report
    unasked_bytes: int = 0
    flight: Flight = field(default_factory=Flight)
    pace: Pace = field(default_factory=Pace)
    radio: Radio = field(default_factory=Radio)
    crowd: Crowd = field(default_factory=Crowd)
    budget: Budget = field(default_factory=Budget)


def open_at_ms(path: Path, urgent: bool, now_ms: float) -> float:
    """When a frame with content may go: `now_ms` if at once, and infinity if only after a report."""
    budgets.refill(path.budget, now_ms)
    at_ms = budgets.affordable_at_ms(path.budget, path.max_frame_bytes + _BARE_BYTES, urgent, now_ms)
    flight, pace = path.flight, path.pace
    if at_ms > now_ms:
        note_wait(path, now_ms)
    if path.contended:
        return max(at_ms, free_at_ms(path.radio, flight.loss if path.guarded else 0.0, now_ms))
    if not path.paced:
        return at_ms
    if path.half_duplex and not urgent and turns.is_theirs(flight):
        return math.inf
    paces.refill(pace, path.period_ms, now_ms)
    # What is urgent may go one frame ahead of its turn.
    spare = room_bytes(path) + path.overhead_bytes if urgent else 0
    if paces.is_full(pace, flight, spare, now_ms) or flight.next_seq - flight.settled_seq > FRAMES - 64:
        at_ms = math.inf
    elif pace.tokens + spare < -1e-6:
        at_ms = max(at_ms, now_ms - (pace.tokens + spare) / pace.bytes_per_ms)
    else:
        return at_ms
    pace.limited_ms = now_ms
    note_wait(path, now_ms)
    return at_ms


def room_bytes(path: Path) -> int:
    """The size of the frame that may go now, without the link's overhead. A smaller one would be mostly header."""
    tokens = budgets.frame_bytes(path.budget)
    if path.pace.bytes_per_ms < math.inf and path.paced:
        tokens = min(tokens, path.pace.tokens)
    return int(min(path.max_frame_bytes, max(tokens, _GOOD_FRAME_BYTES) - path.overhead_bytes))


def is_metered(path: Path) -> bool:
    """Whether the budget is narrower than the link."""
    return path.budget.bytes_per_ms < path.pace.bytes_per_ms


def note_wait(path: Path, now_ms: float) -> None:
    """Something could not go at once, so from now on samples are ranked."""
    path.waited_ms = now_ms
    if path.price == FREE:
        path.price, path.priced_ms = 0.0, now_ms


def charge(path: Path, size_bytes: float) -> None:
    """The price is a queue of demand: bytes sent or passed over raise it, and the rate drains it."""
    if path.price > FREE:
        path.price += size_bytes / _depth_bytes(path)


def lower_price(path: Path, now_ms: float) -> None:
    if path.price == FREE or now_ms <= path.priced_ms:
        return
    pace, budget = path.pace, path.budget
    rate = math.inf
    # It drains faster while tokens go unused, and slower while they are short.
    if pace.bytes_per_ms < math.inf:
        paces.refill(pace, path.period_ms, now_ms)
        rate = pace.bytes_per_ms * _haste(pace.tokens / paces.most_tokens(pace, path.period_ms))
    if budget.bytes_per_ms < rate:
        budgets.refill(budget, now_ms)
        rate = min(rate, budgets.drain_per_ms(budget))
    elif path.price > 0.0:
        pace.limited_ms = now_ms
    fall = math.inf if rate == math.inf else rate * (now_ms - path.priced_ms) / _depth_bytes(path)
    path.price, path.priced_ms = path.price - fall, now_ms
    if path.price < 0.0:
        path.price = 0.0 if now_ms - path.waited_ms < _PRICED_MS else FREE


def wants_report(path: Path, size_bytes: int, now_ms: float) -> bool:
    flight = path.flight
    if flight.last_ask_seq < 0 or flight.next_seq - flight.last_ask_seq >= ASK_EVERY_FRAMES:
        return True
    unanswered = flight.fate[flight.last_ask_seq % FRAMES] >= TIMED_OUT
    if path.half_duplex:
        size_bytes += path.overhead_bytes
        return unanswered or turns.is_over(path.pace, flight, size_bytes, path.max_frame_bytes, now_ms)
    is_dear = path.price > FREE and is_metered(path) and flight.loss < _LOSSY and not path.contended
    sparing = _SPARING if is_dear else 1
    if now_ms - flight.last_ask_ms >= (_ASK_AGAIN_MS if unanswered else sparing * ASK_EVERY_MS):
        return True
    if path.contended:
        return False
    unasked_bytes = path.unasked_bytes + size_bytes + path.overhead_bytes
    if unanswered or unasked_bytes >= min(sparing * _ASK_EVERY_BYTES, path.pace.window_bytes / 2):
        return True
    if flight.next_seq < _FIRST_FRAMES or path.pace.backlog.since_ms < math.inf:
        return True
    if now_ms - path.pace.limited_ms < _PRICED_MS:  # the pace is steered by reports, however few the bytes
        return flight.loss > _LOSSY or now_ms - flight.last_ask_ms >= _ASK_WHILE_FULL_MS
    # No later frame is in sight to ask for this one, and a probe would cost more.
    return path.price == FREE and max(now_ms - path.last_frame_ms, path.gap_ms) >= _probe_wait_ms(path)


def needs_probe(path: Path) -> bool:
    """Whether a frame with content has no known fate, so that a frame without any should ask."""
    return path.guarded and path.news_seq >= path.flight.settled_seq


def bare_at_ms(path: Path, now_ms: float) -> float:
    """When a frame is due even if there is nothing to put in it: a heartbeat or a probe."""
    if path.half_duplex and turns.is_theirs(path.flight):
        return math.inf
    wait_ms = path.heartbeat_ms
    if needs_probe(path):
        # The probes of an outage come less and less often, but no less than four times a second.
        silent_ms = min(max(path.last_frame_ms - path.flight.unanswered_ms, 0.0), 1e9)
        wait_ms = min(wait_ms, max(_probe_wait_ms(path), min(silent_ms / 2, _ASK_AGAIN_MS), silent_ms / 100))
    budgets.refill(path.budget, now_ms)
    return max(path.last_frame_ms + wait_ms, budgets.bare_frame_at_ms(path.budget, _BARE_BYTES, now_ms))


def least_heartbeat_ms(path: Path) -> float:
    """The shortest that the user's cap and budget can pay for."""
    budget = path.budget
    turn_ms = turns.heartbeat_ms(path.flight) if path.half_duplex else 0.0
    return max(
        turn_ms, 1 / budget.frames_per_ms, _BARE_BYTES / _HEARTBEATS_SHARE / max(budget.bytes_per_ms, 1e-9)
    )


def on_sent(path: Path, size_bytes: int, has_news: bool, ask: bool, now_ms: float) -> int:
    """Account for a frame, and return its number."""
    size_bytes += path.overhead_bytes
    if path.half_duplex and path.pace.bytes_per_ms == math.inf:
        turns.begin(path.pace, path.flight, now_ms)
    path.pace.turn_bytes += size_bytes * int(has_news)
    # Nobody reports on a mere report until something else asks, so it must not fill the window.
    seq = record_frame(path.flight, size_bytes if has_news else 0, ask, now_ms)
    budgets.spend(path.budget, size_bytes, int(has_news or ask))
    # Frames that never wait for tokens must not run up a debt.
    path.pace.tokens -= size_bytes if has_news else min(size_bytes, max(path.pace.tokens, 0.0))
    paces.note_bytes_out(path.pace, path.flight.bytes_out, now_ms)
    charge(path, size_bytes)
    if has_news:
        path.gap_ms += (min(now_ms - path.last_frame_ms, DEFAULT_HEARTBEAT_MS) - path.gap_ms) / 4
    path.last_frame_ms = now_ms
    path.unasked_bytes = 0 if ask else path.unasked_bytes + size_bytes * int(has_news)
    if has_news:
        path.news_seq = seq
        hand_over(path.radio, seq, now_ms)
    return seq


def on_received(path: Path, size_bytes: int) -> None:
    """A frame came the other way, which a budget counts too."""
    budgets.spend(path.budget, size_bytes + path.overhead_bytes, 0)
    if is_metered(path):
        charge(path, size_bytes + path.overhead_bytes)


def on_report(path: Path, seq: int, bitmap: int, arrival_ms: float, held_ms: float, now_ms: float) -> bool:
    """Frame `seq` came at `arrival_ms` on the far clock, `held_ms` before the report left. False if no news."""
    flight = path.flight
    if not max(0, flight.next_seq - FRAMES + 1) <= seq < flight.next_seq:
        return False
    known = flight.rtt_ms[seq % FRAMES]
    rtt_ms = max(now_ms - flight.sent_ms[seq % FRAMES] - held_ms, 1e-3)
    take_report(flight, seq, bitmap, known if known > 0.0 else rtt_ms, now_ms)
    if known == 0.0 and (not path.contended or path.crowd.until_ms > -math.inf):
        _look_for_radio(path, seq, arrival_ms, held_ms, now_ms)
    if known == 0.0 and not path.contended:
        paces.refill(path.pace, path.period_ms, now_ms)
        before = path.pace.bytes_per_ms
        if path.half_duplex:
            turns.on_report(path.pace, flight, seq, now_ms)
        else:
            steering.on_arrival(path.pace, flight, seq, arrival_ms, now_ms)
        # The price need not wait to find out that the rate has moved.
        if path.price > 0.0 and max(before, path.pace.bytes_per_ms) < path.budget.bytes_per_ms:
            path.price = max(path.price + _FOLLOWED * math.log(before / path.pace.bytes_per_ms), 0.0)
    return known == 0.0


def on_done(path: Path, seq: int, on_air: bool, now_ms: float) -> None:
    """The radio has finished with frame `seq`, or the link would not take it."""
    flight = path.flight
    if not on_air and seq >= flight.settled_seq and flight.fate[seq % FRAMES] == IN_FLIGHT:
        mark_lost(flight, seq, True)
    note_done(path.radio, seq, on_air, now_ms)


def has_room(path: Path) -> bool:
    return path.price == FREE and not path.contended


def show(path: Path, window: Window) -> None:
    """Let a loop's policy see the path."""
    flight, radio = path.flight, path.radio
    window.contended, window.price, window.queue_ms = path.contended, path.price, path.pace.queue_ms
    window.srtt_ms, window.least_rtt_ms = flight.srtt_ms, flight.least_rtt_ms
    window.loss, window.recent_loss, window.last_ask_ms = flight.loss, flight.recent_loss, flight.last_ask_ms
    window.hold, window.least_service_ms = radio.hold, radio.least_service_ms
    window.excess, window.contention, window.lag = radio.excess, radio.contention, radio.lag


def _look_for_radio(path: Path, seq: int, arrival_ms: float, held_ms: float, now_ms: float) -> None:
    flight, crowd = path.flight, path.crowd
    if path.half_duplex or not path.paced:
        return
    back_ms = now_ms - held_ms - arrival_ms
    back_wait_ms = max(back_ms - crowd.least_back_ms, 0.0)
    note_way_back(path.pace.delay, back_ms)
    note_waits(crowd, flight.rtt_ms[seq % FRAMES] - flight.least_rtt_ms - back_wait_ms, back_ms, now_ms)
    path.contended = is_radio(
        crowd, flight.least_rtt_ms, flight.loss, flight.size_bytes[seq % FRAMES], now_ms
    )
    if path.contended:
        path.price = FREE


def _probe_wait_ms(path: Path) -> float:
    """A few round trips; but while frames flow steadily or bytes are dear, the next frame will ask."""
    wait_ms = max(1.5 * path.flight.timeout_ms, _LEAST_PROBE_WAIT_MS)
    if path.contended:
        return DEFAULT_HEARTBEAT_MS
    if path.pace.full_ms < math.inf:  # only a report opens the window, and on a lossy link it may not come
        return max(path.flight.srtt_ms, _LEAST_PROBE_WAIT_MS, _BARE_BYTES / path.pace.bytes_per_ms)
    if path.price > FREE:
        return max(
            wait_ms,
            DEFAULT_HEARTBEAT_MS,
            _BARE_BYTES / _HEARTBEATS_SHARE / max(path.budget.bytes_per_ms, 1e-9),
        )
    return max(wait_ms, 1.5 * path.gap_ms) if 1.5 * path.gap_ms < DEFAULT_HEARTBEAT_MS else wait_ms


def _depth_bytes(path: Path) -> float:
    """The demand that raises the price by one: several frames, so that one of them does not jolt it."""
    if is_metered(path):
        return budgets.depth_bytes(path.budget)
    return max(_DEPTH_BYTES, _DEPTH_MS * path.pace.bytes_per_ms)


def _haste(fill: float) -> float:
    return _LEAST_DRAIN + _DRAIN_FOR_TOKENS * max(fill, 0.0)
