"""One loop at the sending end: its newest sample, what that is worth, and what the far end holds of it."""

import math
from dataclasses import dataclass, field

from gotl_protocol.admission.guard import Guard, beyond_limits, has_stayed, has_stepped, take_token
from gotl_protocol.admission.response import Response, learn
from gotl_protocol.admission.signal import Signal, most_urgent, take
from gotl_protocol.decision import (
    FALLBACK,
    LIMITS,
    MAX_RATE,
    MAX_SILENCE,
    OUT_OF_RANGE,
    POLICY,
    REPLACE,
    STEP,
    UNCHANGED,
    Decision,
)
from gotl_protocol.window import Window, note_frame

# Worths beyond any model's. What the guard admits goes first, and then what a yes-or-no policy admits.
URGENT = 2e6
ADMITTED = 1e6

TOLERANCE_WORTH = 2.0  # an error of one tolerance is worth about what a usual move is to a model
_HISTORY = 0xF
_SHARE_GAIN = 1 / 32
_RECENT_SHARE_GAIN = 1 / 6
_NEARLY_ALL = 1 - 1e-6  # a model, which counts in float32, sees no higher share
_REST_PERIODS = 3.0
_REST_MS = 200.0


@dataclass(slots=True)
class Loop:
    # Settings.
    monitor: bool = False  # the goal is a faithful copy of the signal, not a plant held at its set point
    ranked: bool = False  # its policy gives a worth, and the price decides
    restates: bool = False  # a sample that equals the last is news all the same
    log_priority: float = 0.0
    log_bits: int = 0  # for each component under a logarithmic codec; zero for any other
    # The host sets these two. The packer passes over a blocked loop, and leaves one that is `by_host` to it.
    blocked: bool = False
    by_host: bool = False

    # The one slot always holds the newest sample.
    unsent: bool = False  # the far end would learn something from it
    owed: bool = False  # a send is due whatever the next samples are
    waiting: bool = False  # and it is admitted
    waiting_ask: bool = False
    listed: bool = False  # among the packer's ready loops
    parked: bool = False  # among those that it looks at now and then
    worth: float = 0.0  # the logarithm of a squared error, roughly
    tolerances: float = 0.0  # how far off a monitor's far copy is; infinite if it must be exact, and is not
    send_at_ms: float = 0.0
    bits: int = 72  # of its last record

    radio_busy: bool = False
    admitted_tick: int = -1  # the newest admitted sample
    sent_tick: int = -1  # the newest sample sent
    earlier_sent_tick: int = -1
    sent_ms: float = -math.inf
    sent_history: int = 0  # bit i: whether the sample i steps before the newest was admitted
    admitted_share: float = 0.0
    recent_share: float = 0.0
    replaced: int = 0  # admitted samples that gave way to a newer one
    repeats: int = 0

    # The far end holds no step below `least_step`. The components' newer ranges begin at frame `newer_seq`.
    least_step: int = -1
    sent_step: int = -1
    newer_step: int = -1
    newer_seq: int = 0
    leans: bool = False  # its records count on those ranges, which a lone exact number's do not

    guard: Guard = field(default_factory=Guard)
    signal: Signal = field(default_factory=Signal)
    response: Response = field(default_factory=Response)
    window: Window = field(default_factory=Window)


def take_sample(
    loop: Loop, x: list[float], count: int, step: int, taken_ms: float, free: bool = False
) -> None:
    """`free`: the link has room, so no model will be asked about it."""
    signal = loop.signal
    if loop.waiting and loop.sent_tick < loop.admitted_tick == signal.tick:
        loop.replaced += 1  # and not a repeat, nor one that was refused at first
    off = take(signal, x, count, taken_ms, free and loop.ranked and loop.guard.max_rate_hz == math.inf)
    signal.step = step
    loop.sent_history = (loop.sent_history << 1) & _HISTORY
    off = loop.tolerances = math.inf if loop.restates else off
    loop.unsent = off > 1.0 or loop.sent_tick < 0 or loop.window.last_lost or loop.owed


def study(loop: Loop) -> None:
    """Bring `loop.response` up to date, for a model that is about to judge the newest sample."""
    signal, response = loop.signal, loop.response
    response.part = most_urgent(signal, loop.monitor) if signal.count > 1 else 0
    period_ms = signal.period_ms
    response.delay_steps = 1.0 + 0.5 * loop.window.srtt_ms / (period_ms if period_ms > 1e-3 else 1e-3)
    if not (loop.monitor or loop.window.last_lost or loop.sent_tick < 0):
        learn(response, signal.components[response.part], signal.tick - loop.sent_tick)


def settle(
    loop: Loop, decision: Decision, price: float, contended: bool, overdue: bool, now_ms: float
) -> int:
    """Put the decision past the price and the guard. Return the reason; `loop.waiting` says if it is admitted.

    `overdue`: a heartbeat would go before the next sample comes, so it may as well be this sample.
    """
    signal, guard, was_waiting = loop.signal, loop.guard, loop.waiting
    says_yes, ask_ack, delay_ms, doubt, worth = decision
    reason, capped = POLICY, guard.max_rate_hz < math.inf
    if not loop.ranked or doubt == FALLBACK:
        reason, worth = FALLBACK if doubt == FALLBACK else POLICY, ADMITTED if says_yes else -math.inf
    elif loop.unsent:
        worth = (worth if loop.tolerances == math.inf else tolerance_worth(loop)) + loop.log_priority
        if worth < 0.0 and not contended:
            worth = 0.0  # the lowest price refuses nothing
    else:
        reason, worth = UNCHANGED, -math.inf
    admitted = worth >= price and worth > -math.inf
    if guard.enabled:
        if guard.limit_count > 0 and beyond_limits(guard, signal):
            reason, worth = LIMITS, URGENT
        elif doubt == OUT_OF_RANGE:
            reason, worth = OUT_OF_RANGE, URGENT
        elif (capped or not admitted) and loop.ranked and has_stepped(signal):
            reason, worth = STEP, URGENT
        elif contended and reason == UNCHANGED and _is_step_in_doubt(loop):
            # No later news would make up for a collision, and a probe would find it late.
            reason, worth, ask_ack = STEP, ADMITTED, True
        elif loop.owed or loop.sent_tick < 0 or signal.tick - loop.sent_tick >= guard.max_silence:
            reason, worth = reason if admitted else MAX_SILENCE, ADMITTED
        elif overdue and not admitted and loop.unsent:
            reason, worth = MAX_SILENCE, ADMITTED
        admitted = admitted or worth >= ADMITTED
    if was_waiting and (contended or loop.worth >= ADMITTED):
        # Its place in a frame is promised, and had better carry the freshest value.
        admitted, reason, worth = True, REPLACE, max(worth, loop.worth)
    elif capped and admitted and not was_waiting and not take_token(guard, worth >= URGENT, now_ms):
        admitted, reason, worth = False, MAX_RATE, -math.inf
    if admitted and not was_waiting:
        loop.send_at_ms = now_ms + min(delay_ms, signal.period_ms) if delay_ms > 0.0 else now_ms
    loop.waiting_ask = (was_waiting and loop.waiting_ask) or (ask_ack and admitted)
    if admitted:
        note_admitted(loop, worth)
    else:
        loop.waiting, loop.worth = False, worth
        loop.admitted_share *= 1.0 - _SHARE_GAIN
        loop.recent_share *= 1.0 - _RECENT_SHARE_GAIN
    return reason


def tolerance_worth(loop: Loop) -> float:
    """In the model's place, since the user has said what an error is worth."""
    return TOLERANCE_WORTH + (2.0 * math.log(loop.tolerances) if loop.tolerances > 1.0 else 0.0)


def note_admitted(loop: Loop, worth: float) -> None:
    loop.unsent = loop.waiting = True
    loop.worth, loop.admitted_tick = worth, loop.signal.tick
    loop.sent_history |= 1
    if loop.admitted_share < _NEARLY_ALL:
        loop.admitted_share += (1.0 - loop.admitted_share) * _SHARE_GAIN
        loop.recent_share += (1.0 - loop.recent_share) * _RECENT_SHARE_GAIN


def _is_step_in_doubt(loop: Loop) -> bool:
    return loop.window.confirmed_tick < loop.sent_tick and has_stayed(loop.signal)


def has_come_to_rest(loop: Loop, now_ms: float) -> bool:
    """Whether the newest sample looks like the last for now. It is then sent, admitted or not."""
    signal = loop.signal
    return loop.guard.enabled and now_ms - signal.sample_ms > max(_REST_MS, _REST_PERIODS * signal.period_ms)


def note_sent(loop: Loop, asked: bool, now_ms: float) -> None:
    """The newest sample is on its way, and each component's `pending` is what it will arrive as."""
    signal = loop.signal
    tick, count = signal.tick, signal.count
    if count == 1 and signal.components[0].grain == 0.0:
        part, loop.leans = signal.components[0], False
        part.earlier_sent, part.sent, part.mirror = part.sent, part.x, part.pending
    else:
        loop.leans = True
        _widen_ranges(signal)
    if loop.sent_tick == tick:
        loop.repeats += 1
    loop.unsent = loop.waiting = loop.waiting_ask = loop.owed = False
    loop.earlier_sent_tick, loop.sent_tick = loop.sent_tick, tick
    loop.sent_step, loop.sent_ms = signal.step, now_ms
    note_frame(loop.window, tick, asked, now_ms)


def _widen_ranges(signal: Signal) -> None:
    for i in range(signal.count):
        part = signal.components[i]
        low = high = part.pending
        part.earlier_sent, part.sent, part.mirror = part.sent, part.x, low
        # Minus zero equals zero, so a far end that holds it must not be told "the same".
        if part.absent or (low == 0.0 and math.copysign(1.0, low) < 0.0):
            low, high = -math.inf, math.inf
        elif low == part.least == part.most:
            continue  # the other ranges lie within this one
        if low < part.newer_least:
            part.least, part.newer_least = low if low < part.least else part.least, low
        if high > part.newer_most:
            part.most, part.newer_most = high if high > part.most else part.most, high
        part.last_least, part.last_most = low, high


def note_held(loop: Loop, seq: int) -> None:
    """The loop's frame `seq` has arrived, so the far end holds nothing older."""
    if seq < loop.newer_seq:
        return
    last = loop.window.next_seq - 1
    if loop.leans:
        for i in range(loop.signal.count):
            part = loop.signal.components[i]
            if part.least == part.most:
                continue
            if seq == last:
                part.least, part.most = part.last_least, part.last_most
            else:
                part.least, part.most = part.newer_least, part.newer_most
            part.newer_least, part.newer_most = part.last_least, part.last_most
    loop.least_step = loop.sent_step if seq == last else loop.newer_step
    loop.newer_step, loop.newer_seq = loop.sent_step, last


def forget_far_end(loop: Loop) -> None:
    """Nothing is known of what the far end holds, until a frame sent from now on has arrived."""
    for i in range(len(loop.signal.components)):
        part = loop.signal.components[i]
        part.least = part.newer_least = -math.inf
        part.most = part.newer_most = math.inf
    loop.least_step = loop.newer_step = -1
    loop.newer_seq = loop.window.next_seq
