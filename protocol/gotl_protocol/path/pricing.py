"""Admits samples to the packer at the path's price, moves that price, and tells the loops their frames' fates.

For each sample, call `take_sample`; if `needs_policy`, then `brief` and ask it; and give the decision to `admit`.
"""

import math

from gotl_protocol.admission.guard import take_token
from gotl_protocol.admission.loop import (
    ADMITTED,
    Loop,
    has_come_to_rest,
    note_admitted,
    note_held,
    settle,
    study,
    tolerance_worth,
)
from gotl_protocol.decision import POLICY, Decision
from gotl_protocol.path.budget import is_running_down
from gotl_protocol.path.flight import FRAMES, expire, next_news
from gotl_protocol.path.metering import counts_moves, monitor_worth
from gotl_protocol.path.packer import LATE_TICK, SWEEP_MS, Packer, enlist
from gotl_protocol.path.path import (
    FREE,
    TICK_MS,
    Path,
    charge,
    has_room,
    is_metered,
    lower_price,
    note_wait,
    show,
)
from gotl_protocol.window import CONFIRMED, note_fate
from gotl_protocol.wire.sizes import FRAME_BYTES

_SILENT_MS = 400.0  # without a report for this long the link is down, which no price would mend
_TOP_WORTH_FALL = 0.01  # for each sample, so the top is that of the last few hundred


def bar(path: Path) -> float:
    """The worth from which a sample is admitted. On a contention radio the model sees the load, and counts it."""
    return 0.0 if path.contended and path.price < 0.0 else path.price


def needs_policy(path: Path, loop: Loop) -> bool:
    """A model that ranks is not asked while the link has room, nor about an error that has a unit already."""
    if not loop.ranked:
        return True
    if not loop.unsent or loop.tolerances < math.inf or has_room(path):
        return False
    return path.budget.bytes_per_ms == math.inf or not counts_moves(path, loop)


def brief(path: Path, loop: Loop) -> None:
    if path.contended or not loop.ranked:
        show(path, loop.window)
        loop.radio_busy = path.radio.busy_seq >= 0
    else:  # the price stands for all the rest
        window, flight = loop.window, path.flight
        window.contended, window.srtt_ms, window.loss = False, flight.srtt_ms, flight.loss
    if loop.ranked:
        study(loop)


def admit(
    path: Path, packer: Packer, loops: list[Loop], index: int, decision: Decision, now_ms: float
) -> int:
    """Return the reason. The loop's `waiting` says whether the sample is admitted."""
    loop, overdue, price = loops[index], False, bar(path)
    if path.budget.bytes_per_ms < math.inf and counts_moves(path, loop):
        decision = Decision(True, False, 0.0, POLICY, monitor_worth(loop.signal))
    if price > FREE and loop.ranked:
        if packer.ready_count == 0:
            overdue = now_ms + loop.signal.period_ms >= path.last_frame_ms + path.heartbeat_ms
        if loop.waiting and loop.worth < ADMITTED and not (packer.thin or _is_silent(path, now_ms)):
            packer.passed_bytes += loop.bits / 8 + (FRAME_BYTES + path.overhead_bytes) / max(
                packer.ready_count, 1
            )
    reason = settle(loop, decision, price, path.contended, overdue, now_ms)
    _note_verdict(path, packer, loop)
    if loop.waiting or not loop.parked:
        enlist(packer, loops, index)
    return reason


def wave_through(path: Path, packer: Packer, loops: list[Loop], index: int, now_ms: float) -> bool:
    """The short way of `admit`, on a link with room, for a loop that ranks and has no limit or cap.

    It admits a sample that is news, for the reason `POLICY`. False if this one needs the long way.
    """
    loop = loops[index]
    is_promised = (
        loop.owed or loop.sent_tick < 0 or loop.signal.tick - loop.sent_tick >= loop.guard.max_silence
    )
    if is_promised or loop.waiting or not loop.unsent or path.budget.bytes_per_ms < math.inf:
        return False
    worth = loop.log_priority if loop.tolerances == math.inf else loop.log_priority + tolerance_worth(loop)
    note_admitted(loop, worth if worth > 0.0 else 0.0)
    loop.send_at_ms, loop.waiting_ask = now_ms, False
    _note_verdict(path, packer, loop)
    enlist(packer, loops, index)
    return True


def _note_verdict(path: Path, packer: Packer, loop: Loop) -> None:
    worth = loop.worth
    if worth > FREE and worth < ADMITTED:
        top = packer.top_worth - _TOP_WORTH_FALL
        packer.top_worth = top if top > worth else worth
    if loop.waiting:
        period_ms, packer.held_until_ms = loop.signal.period_ms, -math.inf
        path.period_ms = period_ms if period_ms > 0.0 and period_ms < TICK_MS else TICK_MS


def resend(packer: Packer, loops: list[Loop], index: int, now_ms: float) -> None:
    """Send the newest sample whatever it is worth, as soon as the user's cap allows."""
    loop = loops[index]
    loop.unsent, loop.worth = True, max(loop.worth, ADMITTED) if loop.waiting else ADMITTED
    loop.owed = True
    if not loop.waiting and take_token(loop.guard, False, now_ms):
        loop.waiting, loop.send_at_ms = True, now_ms
    enlist(packer, loops, index)


def next_fate(path: Path, packer: Packer, loops: list[Loop], now_ms: float) -> int:
    """Tell the loops of a frame whose fate has changed, and return its number. Call it until it gives -1."""
    flight = path.flight
    expire(flight, now_ms)
    seq = next_news(flight)
    if seq < 0:
        return seq
    fate, rtt_ms, ring = flight.fate[seq % FRAMES], flight.rtt_ms[seq % FRAMES], len(packer.item_loop)
    first = max(packer.first_item[seq % FRAMES], packer.item_count - ring)
    for item in range(first, packer.end_item[seq % FRAMES]):
        slot = item % ring
        loop, own_seq = loops[packer.item_loop[slot]], packer.item_seq[slot]
        note_fate(loop.window, own_seq, packer.item_tick[slot], fate, rtt_ms)
        if fate <= CONFIRMED:
            note_held(loop, own_seq)
        elif path.guarded and own_seq == loop.window.next_seq - 1:
            _repair(path, packer, loops, packer.item_loop[slot], now_ms)
    return seq


def review(path: Path, packer: Packer, loops: list[Loop], now_ms: float) -> None:
    """Move the price, and admit the samples that have become worth it or that a signal has come to rest on."""
    if path.price > FREE:
        if not is_metered(path):  # a budget's price follows its savings alone
            charge(path, packer.passed_bytes)
        path.price = min(path.price, max(packer.top_worth, 0.0))
        lower_price(path, now_ms)
        path.budget.peak_tokens = path.budget.tokens
    elif is_metered(path) and is_running_down(path.budget):
        note_wait(path, now_ms)
    packer.passed_bytes = 0.0
    if now_ms < packer.swept_ms + SWEEP_MS:
        return
    packer.swept_ms = now_ms
    count, packer.parked_count = packer.parked_count, 0
    for at in range(count):
        index = packer.parked[at]
        loop = loops[index]
        loop.parked, period_ms = False, loop.signal.period_ms
        # A fresher sample may be about to come.
        flows = period_ms < TICK_MS and now_ms < loop.signal.sample_ms + LATE_TICK * period_ms
        if loop.unsent and not loop.waiting and (loop.worth >= ADMITTED or not flows):
            if loop.worth >= ADMITTED or has_come_to_rest(loop, now_ms):
                resend(packer, loops, index, now_ms)
            elif loop.worth > FREE and loop.worth >= bar(path) and take_token(loop.guard, False, now_ms):
                loop.waiting, loop.send_at_ms = True, now_ms
        if not loop.blocked:
            enlist(packer, loops, index)


def _is_silent(path: Path, now_ms: float) -> bool:
    return now_ms - path.flight.unanswered_ms > _SILENT_MS + path.flight.least_rtt_ms


def _repair(path: Path, packer: Packer, loops: list[Loop], index: int, now_ms: float) -> None:
    """The last frame that carried the loop is lost. A next sample that comes soon will make up for it."""
    loop = loops[index]
    if loop.ranked and not loop.monitor and loop.signal.period_ms < TICK_MS:
        loop.unsent, loop.worth = True, loop.worth if loop.waiting else FREE
        enlist(packer, loops, index)
    else:
        resend(packer, loops, index, now_ms)
