"""One loop at the sender: from a sample and a policy's decision to the frames that go out.

For each sample, call `take_sample`, ask the policy, and give its answer to `settle`. After that, after
`on_done`, and at `next_deadline_ms`, call `next_frame` and send what it names. ACKs go to `window.on_ack`.
"""

import math
from dataclasses import dataclass, field

from gotl_protocol.admission.guard import Guard, review, take_token
from gotl_protocol.admission.signal import Signal, take
from gotl_protocol.decision import REPLACE, Decision
from gotl_protocol.window import NO_SAMPLE, RING, TIMED_OUT, Window, expire, mark_lost, open_frame

NO_FRAME, SAMPLE, REPEAT, KEEPALIVE = range(4)

DEFAULT_HEARTBEAT_MS = 200.0
# Heartbeats would be most of a slow loop's frames, so on a lossy channel they may come this much less often.
HEARTBEAT_STRETCH = 3
_STRETCH_FROM_LOSS, _STRETCH_UNTIL_LOSS = 0.08, 0.02
_STRETCH_AFTER_STEPS = 20
# Whatever the policy says, the sender asks often enough for bitmaps to cover every frame and show a dead link.
ASK_EVERY_FRAMES = 24
ASK_EVERY_MS = 1000.0
_ASK_AGAIN_MS = 250.0
_DONE_TIMEOUT_MS = 150.0  # a report lost on the serial line must not silence the loop
_SHORTEST_SERVICE_MS = 1.0
_SHARE_GAIN = 1 / 32
_RECENT_SHARE_GAIN = 1 / 6


@dataclass(slots=True)
class Loop:
    monitor: bool = False  # the goal is a faithful copy of the signal, not a plant held at its set point
    hold: bool = False  # keep a sample back while the radio is busy; needs a link that reports `on_done`
    heartbeat_ms: float = DEFAULT_HEARTBEAT_MS
    may_stretch: bool = True
    stretch_seq: int = -1  # from this frame on, frames announce a stretched heartbeat; -1 while they do not
    # The one waiting slot always holds the newest sample.
    waiting: bool = False
    waiting_ask: bool = False
    send_at_ms: float = 0.0
    radio_busy: bool = False
    # How much longer than its best time the radio takes over a frame. It senses load at no cost in ACKs.
    least_service_ms: float = math.inf
    done_ms: float = -math.inf
    excess: float = 0.0  # for the last frame
    contention: float = 0.0  # for a frame that finds the radio rested, so it waits only for the channel
    lag: float = 0.0  # for a frame close behind another
    last_frame_ms: float = -math.inf
    admitted_tick: int = -1  # the newest admitted sample
    sent_tick: int = -1  # the newest sample sent
    earlier_sent_tick: int = -1
    sent_ms: float = -math.inf
    sent_history: int = 0  # bit i: whether the sample i steps before the newest was admitted
    admitted_share: float = 0.0
    recent_share: float = 0.0
    replaced: int = 0  # admitted samples that gave way to a newer one
    guard: Guard = field(default_factory=Guard)
    signal: Signal = field(default_factory=Signal)
    window: Window = field(default_factory=Window)


def take_sample(loop: Loop, x: list[float], count: int, now_ms: float) -> None:
    take(loop.signal, x, count, now_ms)
    expire(loop.window, now_ms)
    loop.sent_history = (loop.sent_history << 1) & 0xFFFF


def settle(loop: Loop, decision: Decision, now_ms: float) -> tuple[bool, int]:
    """Put the policy's decision past the guard. Return whether the sample is admitted, and the reason."""
    signal = loop.signal
    if loop.waiting:
        # The channel is spent on a frame either way, so it carries the freshest value.
        admitted, reason = True, REPLACE
        loop.replaced += 1
        loop.waiting_ask = loop.waiting_ask or (decision.admit and decision.ask_ack)
    else:
        overdue = (
            loop.admitted_tick < 0
            or signal.tick - loop.admitted_tick >= loop.guard.max_silence
            # The heartbeat would carry this sample before the next one comes, only staler.
            or now_ms + signal.period_ms >= _heartbeat_due_ms(loop)
        )
        admitted, reason = review(loop.guard, signal, decision, overdue, loop.window.loss, now_ms)
        loop.waiting = admitted
        loop.waiting_ask = decision.ask_ack
        loop.send_at_ms = now_ms + min(decision.delay_ms, signal.period_ms)
    if admitted:
        loop.admitted_tick = signal.tick
        loop.sent_history |= 1
    loop.admitted_share += (float(admitted) - loop.admitted_share) * _SHARE_GAIN
    loop.recent_share += (float(admitted) - loop.recent_share) * _RECENT_SHARE_GAIN
    return admitted, reason


def next_deadline_ms(loop: Loop) -> float:
    """When `next_frame` will next have something to send, if nothing else happens first."""
    due_ms = loop.send_at_ms if loop.waiting else _heartbeat_due_ms(loop)
    if loop.radio_busy:
        return max(due_ms, loop.last_frame_ms + _DONE_TIMEOUT_MS)
    return due_ms


def next_frame(loop: Loop, now_ms: float) -> tuple[int, int, bool]:
    """Return the kind of frame to send now, its number, and whether it asks for an ACK.

    SAMPLE and REPEAT carry the newest sample. After a heartbeat of silence that sample is repeated until
    it is confirmed, admitted or not, so the value at which a signal comes to rest always arrives.
    """
    if now_ms < next_deadline_ms(loop):
        return NO_FRAME, 0, False
    signal, window = loop.signal, loop.window
    expire(window, now_ms)
    _review_stretch(loop)
    if loop.waiting:
        kind, ask = SAMPLE, loop.waiting_ask or _ask_is_due(window, now_ms)
    elif signal.tick > window.confirmed_tick:
        kind, ask = REPEAT, True
        take_token(loop.guard, window.loss, now_ms)
    else:
        ask = _ask_is_due(window, now_ms)
        return KEEPALIVE, open_keepalive(loop, ask, now_ms), ask
    loop.waiting = False
    loop.radio_busy = loop.hold
    loop.last_frame_ms = loop.sent_ms = now_ms
    loop.earlier_sent_tick, loop.sent_tick = loop.sent_tick, signal.tick
    for i in range(signal.count):
        part = signal.components[i]
        part.earlier_sent, part.sent = part.sent, part.x
    return kind, open_frame(window, signal.tick, ask, now_ms), ask


def open_keepalive(loop: Loop, ask_ack: bool, now_ms: float) -> int:
    """Number a frame that carries no sample. It is short and rare, so no sample is held back for it."""
    loop.last_frame_ms = now_ms
    loop.radio_busy = False
    return open_frame(loop.window, NO_SAMPLE, ask_ack, now_ms)


def on_done(loop: Loop, on_air: bool, now_ms: float) -> None:
    """The radio has finished with the last frame that it was given."""
    if loop.radio_busy and not on_air:
        mark_lost(loop.window, loop.window.next_seq - 1, True)
    elif loop.radio_busy:
        service_ms = max(now_ms - loop.last_frame_ms, _SHORTEST_SERVICE_MS)
        loop.least_service_ms = min(service_ms, loop.least_service_ms * 1.002)
        loop.excess = excess = min(service_ms / loop.least_service_ms - 1, 2.0)
        if loop.last_frame_ms - loop.done_ms > 2.5 * loop.least_service_ms:
            loop.contention += (excess - loop.contention) * _SHARE_GAIN
        else:
            loop.lag += (excess - loop.lag) * _SHARE_GAIN
    loop.radio_busy = False
    loop.done_ms = now_ms


def on_new_peer(loop: Loop) -> None:
    """The receiver may have restarted, so the newest sample counts as unconfirmed and is due at once."""
    loop.window.confirmed_tick = loop.stretch_seq = -1
    loop.last_frame_ms = -math.inf
    loop.radio_busy = False


def _heartbeat_due_ms(loop: Loop) -> float:
    # A receiver that had not heard of the stretch would take the longer silence for a dead link.
    stretched = 0 <= loop.stretch_seq <= loop.window.confirmed_seq
    return loop.last_frame_ms + loop.heartbeat_ms * (HEARTBEAT_STRETCH if stretched else 1)


def _review_stretch(loop: Loop) -> None:
    slow = loop.signal.tick >= _STRETCH_AFTER_STEPS and 5 * loop.signal.period_ms >= loop.heartbeat_ms
    if not (slow and loop.may_stretch) or loop.window.loss < _STRETCH_UNTIL_LOSS:
        loop.stretch_seq = -1
    elif loop.stretch_seq < 0 and loop.window.loss > _STRETCH_FROM_LOSS:
        loop.stretch_seq = loop.window.next_seq


def _ask_is_due(window: Window, now_ms: float) -> bool:
    if window.next_seq - window.last_ask_seq >= ASK_EVERY_FRAMES or window.last_ask_seq < 0:
        return True
    unanswered = window.fate[window.last_ask_seq % RING] >= TIMED_OUT
    return now_ms - window.last_ask_ms >= (_ASK_AGAIN_MS if unanswered else ASK_EVERY_MS)
