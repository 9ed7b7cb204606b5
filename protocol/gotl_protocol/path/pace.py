"""The rate and the window of a link with a queue. `steering` moves them."""

import math
from dataclasses import dataclass, field

from gotl_protocol.path.delay import Delay
from gotl_protocol.path.flight import Flight
from gotl_protocol.path.policer import Policer
from gotl_protocol.path.rival import Rival

USUAL_BYTES_PER_MS = 8.0  # a narrow line, against which other rates count as high or low

_FIRST_WINDOW_BYTES = 3000.0  # a few seconds of the slowest likely line, and plenty for most signals
_LEAST_WINDOW_BYTES = 170.0  # three frames of a lone loop
_NEAR_MS = 8.0  # a shorter round trip means a LAN, where a host that pauses is likelier than a slow line
_GRACE_MS = 60.0  # a link that has shown no queue may overrun its window this long, as a burst on a LAN does
_GRACE_BYTES = 1500  # and by this much, or more once it has carried a lot
_WARY_MS = 1000.0  # after a backlog there is no grace for this long, since the line may have slowed
_SMALL_FRAME_BYTES = 150
_SPARE_MS = 45.0  # of the rate, beyond a round trip: about the time between two reports
_SPARE_FOR_LOSS = 11.0  # the spare grows by this times the loss, since several reports in a row may fail
_MOST_LOSS = 0.35  # the most that is put down to chance, and not to a full buffer
_BURST_TICKS = 1.2
_BURST_BYTES = 80.0


@dataclass(slots=True)
class Backlog:
    """A queue that has grown past what small steps can mend, and the cuts that were made for it."""

    since_ms: float = math.inf  # infinite while there is none
    earlier_per_ms: float = math.inf  # the rate before it
    foreign: bool = False  # it came while the link had room, and we sent no more than usual
    cuts: int = 0
    steady_cuts: int = 0  # in a row, that left the queue as it was
    cut_ms: float = -math.inf
    cut_wait_ms: float = 0.0
    rerouted_ms: float = -math.inf
    ended_ms: float = -math.inf
    # Since when short backlogs have followed hard on each other, and the highest rate in that time.
    spell_ms: float = 0.0
    spell_per_ms: float = 0.0
    # The report from which the line's rate is measured.
    mark_ms: float = 0.0
    mark_sent_ms: float = 0.0
    mark_bytes: int = 0


@dataclass(slots=True)
class Clear:
    """The last frame that waited no longer than the target, and how things stood at its report."""

    sent_ms: float = 0.0
    delivered_bytes: int = 0
    delivered_per_ms: float = 0.0
    room_ms: float = 0.0  # for how long nothing had had to wait


@dataclass(slots=True)
class Pace:
    bytes_per_ms: float = math.inf  # until the link first shows a queue
    window_bytes: float = _FIRST_WINDOW_BYTES
    tokens: float = 0.0
    filled_ms: float = -math.inf
    full_ms: float = math.inf  # since when the window has been full
    limited_ms: float = -math.inf  # when something last had to wait, or was priced out
    first_report_ms: float = math.inf
    queue_ms: float = 0.0
    excess_ms: float = 0.0  # over the target
    # When a frame last waited no longer than the target, and the rate then; and when one was short of a backlog.
    empty_ms: float = -math.inf
    empty_per_ms: float = 0.0
    small_ms: float = -math.inf
    calm_ms: float = -math.inf  # the growth of the rate quickens with the time since
    usual_per_ms: float = 0.0  # the rate over the last seconds, to which it returns after a cut
    # The delivered rate, over a tenth of a second or a few frames.
    delivered_per_ms: float = 0.0
    counted_bytes: int = 0
    counted_ms: float = -math.inf
    turn_bytes: int = 0  # on a modem: sent since the last report
    delay: Delay = field(default_factory=Delay)
    backlog: Backlog = field(default_factory=Backlog)
    clear: Clear = field(default_factory=Clear)
    rival: Rival = field(default_factory=Rival)
    policer: Policer = field(default_factory=Policer)


def refill(pace: Pace, period_ms: float, now_ms: float) -> None:
    if now_ms > pace.filled_ms:
        earned = (now_ms - pace.filled_ms) * pace.bytes_per_ms
        pace.tokens, pace.filled_ms = min(pace.tokens + earned, most_tokens(pace, period_ms)), now_ms


def most_tokens(pace: Pace, period_ms: float) -> float:
    """What one tick earns, so that its samples leave together; or two frames of a lone loop."""
    return max(_BURST_TICKS * period_ms * pace.bytes_per_ms, _BURST_BYTES)


def is_full(pace: Pace, flight: Flight, spare_bytes: int, now_ms: float) -> bool:
    over_bytes = flight.bytes_out - spare_bytes - pace.window_bytes
    if over_bytes < 0.0:
        return False
    wary = pace.backlog.since_ms < math.inf or now_ms - pace.backlog.ended_ms < _WARY_MS
    if pace.bytes_per_ms < math.inf or wary or now_ms - pace.full_ms >= _GRACE_MS:
        return True
    # Small frames in a row are one loop's samples, of which each would replace the last if it had to wait.
    small = flight.bytes_out < _SMALL_FRAME_BYTES * (flight.next_seq - flight.settled_seq)
    return not small and over_bytes > _GRACE_BYTES + min(flight.delivered_bytes / 2, 4 * pace.window_bytes)


def note_bytes_out(pace: Pace, bytes_out: int, now_ms: float) -> None:
    pace.full_ms = min(pace.full_ms, now_ms) if bytes_out >= pace.window_bytes else math.inf


def with_losses(flight: Flight, delivered_bytes: float) -> float:
    """What the line carried. Frames lost by chance have used it too."""
    return delivered_bytes / (1 - min(flight.loss, _MOST_LOSS))


def count_delivered(pace: Pace, flight: Flight, arrival_ms: float) -> None:
    span_ms, more_bytes = arrival_ms - pace.counted_ms, flight.delivered_bytes - pace.counted_bytes
    if span_ms >= 100.0 and (more_bytes >= 200 or span_ms > 500.0):
        pace.delivered_per_ms = with_losses(flight, more_bytes) / span_ms
        pace.counted_bytes, pace.counted_ms = flight.delivered_bytes, arrival_ms


def size_window(pace: Pace, flight: Flight) -> None:
    """It bounds the queue that forms when the line slows or stalls, before any report can say so."""
    span_ms = flight.least_rtt_ms + _SPARE_MS + 2 * pace.delay.jitter_ms
    slack = 1 + _SPARE_FOR_LOSS * min(flight.loss, _MOST_LOSS)
    if pace.rival.present:
        pace.window_bytes = max(2 * pace.bytes_per_ms * pace.rival.rtt_ms, _LEAST_WINDOW_BYTES)
    elif pace.bytes_per_ms < math.inf:
        span_ms += (slack - 1) * _SPARE_MS
        pace.window_bytes = max(pace.bytes_per_ms * span_ms, _LEAST_WINDOW_BYTES * slack)
    elif pace.backlog.since_ms < math.inf:  # no more is added while the next report may bear it out
        pace.window_bytes = max(min(pace.window_bytes, flight.bytes_out), _LEAST_WINDOW_BYTES)
    else:
        least = _FIRST_WINDOW_BYTES
        if flight.least_rtt_ms > _NEAR_MS:
            least = min(least, USUAL_BYTES_PER_MS * span_ms * slack)
        pace.window_bytes = max(2 * pace.delivered_per_ms * span_ms * slack, least, 0.85 * pace.window_bytes)
