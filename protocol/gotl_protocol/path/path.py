"""One direction of a session: how much may be sent now, when to ask for a report, and when to probe."""

import math
from dataclasses import dataclass, field

from gotl_protocol.path import budget as budgets
from gotl_protocol.path import pace as paces
from gotl_protocol.path.budget import Budget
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
"""The price, which is a logarithm, while the link has room."""

_ASK_AGAIN_MS = 250.0
_ASK_EVERY_BYTES = 400
_HEARTBEATS_SHARE = 0.25  # of a budget, at most
_BARE_BYTES = 120  # a heartbeat and its ACK, with their headers
_LONGEST_FRAME_MS = 60.0


@dataclass(slots=True)
class Path:
    # What the link is.
    contended: bool = False  # radios compete for the air, and ACKs are dear
    half_duplex: bool = False
    max_frame_bytes: int = 1200
    overhead_bytes: int = 28  # what the link adds to each frame
    # Settings.
    guarded: bool = True  # false for the paper's senders, which have no cap, probe or repair
    heartbeat_ms: float = DEFAULT_HEARTBEAT_MS

    price: float = FREE
    last_frame_ms: float = -math.inf
    news_seq: int = -1  # the last frame that carried more than a report
    unasked_bytes: int = 0
    flight: Flight = field(default_factory=Flight)
    pace: Pace = field(default_factory=Pace)
    radio: Radio = field(default_factory=Radio)
    budget: Budget = field(default_factory=Budget)


def open_at_ms(path: Path, urgent: bool, now_ms: float) -> float:
    """When a frame with content may go: `now_ms` if at once, and infinity if only after a report."""
    budgets.refill(path.budget, now_ms)
    at_ms = budgets.affordable_at_ms(path.budget, path.max_frame_bytes + _BARE_BYTES, urgent, now_ms)
    flight, pace = path.flight, path.pace
    if path.contended:
        return max(at_ms, free_at_ms(path.radio, flight.loss if path.guarded else 0.0, now_ms))
    paces.refill(pace, now_ms)
    spare = 2 * path.max_frame_bytes if urgent else 0
    if flight.bytes_out >= pace.window_bytes + spare or flight.next_seq - flight.settled_seq > FRAMES - 64:
        pace.limited = True
        return math.inf
    if pace.tokens + spare < -1e-6:
        pace.limited = True
        return max(at_ms, now_ms - (pace.tokens + spare) / pace.bytes_per_ms)
    return at_ms


def room_bytes(path: Path) -> int:
    """The size of the frame that may go now, without the link's overhead."""
    rate = min(path.pace.bytes_per_ms, path.budget.bytes_per_ms)
    return int(min(path.max_frame_bytes, max(rate * _LONGEST_FRAME_MS, 150.0)))


def wants_report(path: Path, size_bytes: int, now_ms: float) -> bool:
    flight = path.flight
    if flight.last_ask_seq < 0 or flight.next_seq - flight.last_ask_seq >= ASK_EVERY_FRAMES:
        return True
    unanswered = flight.fate[flight.last_ask_seq % FRAMES] >= TIMED_OUT
    if now_ms - flight.last_ask_ms >= (_ASK_AGAIN_MS if unanswered else ASK_EVERY_MS):
        return True
    if path.contended:
        return False
    crowded = 2 * (path.unasked_bytes + size_bytes) >= path.pace.window_bytes
    alone = now_ms - path.last_frame_ms >= _probe_wait_ms(path)
    return crowded or alone or unanswered or path.unasked_bytes + size_bytes >= _ASK_EVERY_BYTES


def needs_probe(path: Path) -> bool:
    """Whether a frame with content has no known fate, so that a frame without any should ask."""
    return path.guarded and path.news_seq >= path.flight.settled_seq


def bare_at_ms(path: Path, now_ms: float) -> float:
    """When a frame is due even if there is nothing to put in it: a heartbeat or a probe."""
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
    return max(1 / budget.frames_per_ms, _BARE_BYTES / _HEARTBEATS_SHARE / max(budget.bytes_per_ms, 1e-9))


def on_sent(path: Path, size_bytes: int, has_news: bool, ask: bool, now_ms: float) -> int:
    """Account for a frame, and return its number."""
    size_bytes += path.overhead_bytes
    # Nobody reports on a mere report until something else asks, so it must not fill the window.
    seq = record_frame(path.flight, size_bytes if has_news else 0, ask, now_ms)
    budgets.spend(path.budget, size_bytes, int(has_news or ask))
    path.pace.tokens -= size_bytes
    path.last_frame_ms = now_ms
    path.unasked_bytes = 0 if ask else path.unasked_bytes + size_bytes * int(has_news)
    if has_news:
        path.news_seq = seq
        hand_over(path.radio, seq, now_ms)
    return seq


def on_received(path: Path, size_bytes: int) -> None:
    """A frame came the other way, which a budget counts too."""
    budgets.spend(path.budget, size_bytes + path.overhead_bytes, 0)


def on_report(path: Path, seq: int, bitmap: int, arrival_ms: float, held_ms: float, now_ms: float) -> bool:
    """Frame `seq` came at `arrival_ms` on the far clock, `held_ms` before the report left. False if no news."""
    flight = path.flight
    if not max(0, flight.next_seq - FRAMES + 1) <= seq < flight.next_seq:
        return False
    known = flight.rtt_ms[seq % FRAMES]
    rtt_ms = max(now_ms - flight.sent_ms[seq % FRAMES] - held_ms, 1e-3)
    take_report(flight, seq, bitmap, known if known > 0.0 else rtt_ms, now_ms)
    if known == 0.0 and not path.contended:
        paces.on_arrival(path.pace, flight, seq, arrival_ms, now_ms)
    return known == 0.0


def on_done(path: Path, seq: int, on_air: bool, now_ms: float) -> None:
    """The radio has finished with frame `seq`, or the link would not take it."""
    flight = path.flight
    if not on_air and seq >= flight.settled_seq and flight.fate[seq % FRAMES] == IN_FLIGHT:
        mark_lost(flight, seq, True)
    note_done(path.radio, seq, on_air, now_ms)


def show(path: Path, window: Window) -> None:
    """Let a loop's policy see the path."""
    flight, radio = path.flight, path.radio
    window.contended, window.price, window.queue_ms = path.contended, path.price, path.pace.queue_ms
    window.srtt_ms, window.least_rtt_ms = flight.srtt_ms, flight.least_rtt_ms
    window.loss, window.recent_loss, window.last_ask_ms = flight.loss, flight.recent_loss, flight.last_ask_ms
    window.hold, window.least_service_ms = radio.hold, radio.least_service_ms
    window.excess, window.contention, window.lag = radio.excess, radio.contention, radio.lag


def _probe_wait_ms(path: Path) -> float:
    return DEFAULT_HEARTBEAT_MS if path.contended else max(1.5 * path.flight.timeout_ms, 30.0)
