"""Fills frames from the loops' slots, in order of worth for each byte, and sets the price that admits them.

For each sample, call `take_sample`; if `needs_policy`, then `brief` and ask it; and give the decision to
`admit`. After the last of the samples written together, after a report, and at `next_due_ms`:

    review, and then for as long as `choose` finds something: write_chosen, wants_ack, on_sent, commit
"""

import math
from dataclasses import dataclass

from gotl_protocol.admission.guard import take_token
from gotl_protocol.admission.loop import (
    ADMITTED,
    URGENT,
    Loop,
    has_come_to_rest,
    note_held,
    note_sent,
    settle,
    study,
)
from gotl_protocol.decision import POLICY, Decision
from gotl_protocol.flat import drop_first, floats, ints, sort_by
from gotl_protocol.path.budget import is_running_down
from gotl_protocol.path.flight import FRAMES, expire, next_news, next_timeout_ms
from gotl_protocol.path.metering import counts_moves, is_worth_a_report, monitor_worth, pays_for_frame
from gotl_protocol.path.path import (
    FREE,
    TICK_MS,
    Path,
    bare_at_ms,
    charge,
    is_metered,
    lower_price,
    note_wait,
    open_at_ms,
    room_bytes,
    show,
    wants_report,
)
from gotl_protocol.window import CONFIRMED, note_fate
from gotl_protocol.wire.records import Writer, clear, size_bits, write_record
from gotl_protocol.wire.sizes import FRAME_BYTES

LOOPS = 512
ITEMS = 4096

_SWEEP_MS = 50.0  # how often the samples that were refused are looked at again
_LATE_TICK = 1.5  # periods after which the next sample is not waited for
_USUAL_BITS = 72  # of an exact scalar
_FEW_LOOPS = 4  # with fewer, waiting finds no company
_HEADER_SHARE = 0.43  # under one, since what waits a tick loses only part of its worth
_SILENT_MS = 400.0  # without a report for this long the link is down, which no price would mend
_TOP_WORTH_FALL = 0.01  # for each sample, so the top is that of the last few hundred


@dataclass(slots=True)
class Packer:
    """A daemon sizes the lists: those of loops hold one more than it has, and those of items a few frames'."""

    # Loops with an admitted sample, the first `chosen` of them for the next frame; and those with another.
    ready_count: int = 0
    chosen: int = 0
    ready: list[int] = ints(LOOPS)
    order: list[float] = floats(LOOPS)  # as long as `ready`: what it is sorted by
    in_order: bool = False  # all of `ready` are due, and the best are first
    overflows: bool = False  # all of it are due, and not all were chosen
    parked_count: int = 0
    parked: list[int] = ints(LOOPS)
    swept_ms: float = -math.inf
    passed_bytes: float = 0.0  # admitted, but replaced before their turn; not yet in the price
    urgent: bool = False
    first_due_ms: float = math.inf
    held_until_ms: float = -math.inf  # what waits is kept for the next samples, or until this time
    thin: bool = False  # and that is by choice, not for want of room
    top_worth: float = 0.0  # of late; a higher price would refuse nothing more
    # What the frames in flight carry: frame `seq` has the items from `first_item[seq % FRAMES]` to `end_item`.
    item_count: int = 0
    first_item: list[int] = ints(FRAMES)
    end_item: list[int] = ints(FRAMES)
    item_loop: list[int] = ints(ITEMS)
    item_seq: list[int] = ints(ITEMS)  # in the loop's own count of frames
    item_tick: list[int] = ints(ITEMS)


def bar(path: Path) -> float:
    """The worth from which a sample is admitted. On a contention radio the model sees the load, and counts it."""
    return 0.0 if path.contended and path.price < 0.0 else path.price


def has_room(path: Path) -> bool:
    return path.price == FREE and not path.contended


def needs_policy(path: Path, loop: Loop) -> bool:
    """A model that ranks is not asked while the link has room, nor about an error that has a unit already."""
    if not loop.ranked:
        return True
    return loop.unsent and loop.tolerances == math.inf and not (has_room(path) or counts_moves(path, loop))


def brief(path: Path, loop: Loop) -> None:
    show(path, loop.window)
    loop.radio_busy = path.radio.busy_seq >= 0
    if loop.ranked:
        study(loop)


def admit(
    path: Path, packer: Packer, loops: list[Loop], index: int, decision: Decision, now_ms: float
) -> int:
    """Return the reason. The loop's `waiting` says whether the sample is admitted."""
    loop, overdue, price = loops[index], False, bar(path)
    period_ms = loop.signal.period_ms
    if path.budget.bytes_per_ms < math.inf and counts_moves(path, loop):
        decision = Decision(True, False, 0.0, POLICY, monitor_worth(loop.signal))
    if price > FREE and loop.ranked:
        overdue = packer.ready_count == 0 and now_ms + period_ms >= path.last_frame_ms + path.heartbeat_ms
        if loop.waiting and loop.worth < ADMITTED and not (packer.thin or _is_silent(path, now_ms)):
            packer.passed_bytes += loop.bits / 8 + (FRAME_BYTES + path.overhead_bytes) / max(
                packer.ready_count, 1
            )
    reason = settle(loop, decision, price, path.contended, overdue, now_ms)
    if FREE < loop.worth < ADMITTED:
        top = packer.top_worth - _TOP_WORTH_FALL
        packer.top_worth = top if top > loop.worth else loop.worth
    if loop.waiting:
        packer.held_until_ms = -math.inf
        path.period_ms = period_ms if 0.0 < period_ms < TICK_MS else TICK_MS
    enlist(packer, loops, index)
    return reason


def resend(packer: Packer, loops: list[Loop], index: int, now_ms: float) -> None:
    """Send the newest sample whatever it is worth, as soon as the user's cap allows."""
    loop = loops[index]
    loop.unsent, loop.worth = True, max(loop.worth, ADMITTED) if loop.waiting else ADMITTED
    loop.owed = True
    if not loop.waiting and take_token(loop.guard, False, now_ms):
        loop.waiting, loop.send_at_ms = True, now_ms
    enlist(packer, loops, index)


def enlist(packer: Packer, loops: list[Loop], index: int) -> None:
    """Call it again for a loop that is no longer blocked."""
    loop = loops[index]
    if loop.waiting and not loop.blocked:
        packer.in_order = False
        if loop.worth >= URGENT:
            packer.urgent = True
        if loop.send_at_ms < packer.first_due_ms:
            packer.first_due_ms = loop.send_at_ms
        if not loop.listed:
            loop.listed, packer.ready[packer.ready_count] = True, index
            packer.ready_count += 1
    elif loop.unsent and not loop.parked:
        loop.parked, packer.parked[packer.parked_count] = True, index
        packer.parked_count += 1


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
        index, own_seq = packer.item_loop[item % ring], packer.item_seq[item % ring]
        loop = loops[index]
        note_fate(loop.window, own_seq, packer.item_tick[item % ring], fate, rtt_ms)
        if fate <= CONFIRMED:
            note_held(loop, own_seq)
        elif path.guarded and own_seq == loop.window.next_seq - 1:
            _repair(path, packer, loops, index, now_ms)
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
    if now_ms < packer.swept_ms + _SWEEP_MS:
        return
    packer.swept_ms = now_ms
    count, packer.parked_count = packer.parked_count, 0
    for at in range(count):
        index = packer.parked[at]
        loop = loops[index]
        loop.parked = False
        if loop.unsent and not loop.waiting:
            if loop.worth >= ADMITTED or has_come_to_rest(loop, now_ms):
                resend(packer, loops, index, now_ms)
            elif _is_affordable(path, loop, now_ms) and take_token(loop.guard, False, now_ms):
                loop.waiting, loop.send_at_ms = True, now_ms
        if not loop.blocked:
            enlist(packer, loops, index)


def choose(path: Path, packer: Packer, loops: list[Loop], now_ms: float) -> int:
    """Put the loops for the next frame first in `ready`, in rising order, and return how many they are."""
    packer.chosen, packer.overflows = 0, False
    if packer.ready_count == 0 or now_ms < _first_due_ms(packer):
        return 0
    if open_at_ms(path, packer.urgent, now_ms) > now_ms:
        packer.thin = False
        _await_tick(path, packer, now_ms)
        return 0
    packer.thin = _awaits_company(path, packer, loops, now_ms)
    if packer.thin:
        return 0
    if packer.ready_count == 1:
        packer.chosen = int(loops[packer.ready[0]].waiting and not loops[packer.ready[0]].blocked)
        if packer.chosen == 0:
            _tidy(packer, loops)
        return packer.chosen
    spare_bits, due = 8 * (room_bytes(path) - FRAME_BYTES), packer.ready_count
    # A burst is put in order once, and not for each of its frames. On a link with room any order will do.
    if packer.in_order or (has_room(path) and path.paced and not packer.urgent):
        packer.chosen = _count_fitting(packer, loops, due, spare_bits, now_ms)
    if packer.chosen == 0:
        due = _put_due_first(packer, loops, now_ms)
        packer.chosen = _count_fitting(packer, loops, due, spare_bits, now_ms)
        if packer.chosen < due:
            _put_best_first(packer, loops, due, now_ms)
            packer.chosen = _count_fitting(packer, loops, due, spare_bits, now_ms)
            packer.in_order = due == packer.ready_count
    packer.overflows = packer.chosen < due == packer.ready_count
    if packer.chosen < due and room_bytes(path) < path.max_frame_bytes:
        path.pace.limited_ms = now_ms
        _await_tick(path, packer, now_ms)
        note_wait(path, now_ms)
    for at in range(packer.chosen):
        packer.order[packer.ready[at]] = packer.ready[at]
    sort_by(packer.ready, packer.chosen, packer.order)
    if due == 0:
        _tidy(packer, loops)
    return packer.chosen


def write_chosen(
    path: Path, packer: Packer, loops: list[Loop], writer: Writer, used_bytes: int, now_ms: float
) -> None:
    """Write as many as fit after `used_bytes` of the frame. One that no frame holds becomes the host's."""
    clear(writer)
    written, filled_bits, room_bits = 0, 0, 8 * (path.max_frame_bytes - used_bytes)
    for at in range(packer.chosen):
        index = packer.ready[at]
        loop = loops[index]
        if loop.by_host or loop.blocked or not loop.waiting:
            continue
        word, bits, doubles = writer.word, writer.bits, writer.double_count
        write_record(writer, loop, index, now_ms)
        loop.bits = size_bits(writer) - filled_bits
        filled_bits += loop.bits
        if filled_bits > room_bits:
            writer.word, writer.bits, writer.double_count = word, bits, doubles
            loop.by_host = loop.bits > 8 * (path.max_frame_bytes - FRAME_BYTES) - 64
            break
        if at > written:
            packer.ready[at], packer.ready[written] = packer.ready[written], index
        written += 1
    packer.chosen = written


def wants_ack(path: Path, packer: Packer, loops: list[Loop], size_bytes: int, now_ms: float) -> bool:
    if wants_report(path, size_bytes, now_ms):
        return True
    for at in range(packer.chosen):
        loop = loops[packer.ready[at]]
        # Off the radio, a model's wish counts for nothing: the path knows best what reports it needs.
        # On a modem no policy's does, since each request ends the turn.
        if loop.waiting_ask and (path.contended or not loop.ranked) and not path.half_duplex:
            return True
        if is_metered(path) and loop.ranked and not path.half_duplex and is_worth_a_report(path, loop):
            return True
    return False


def commit(packer: Packer, loops: list[Loop], seq: int, asked: bool, now_ms: float) -> None:
    """The records written have gone out as frame `seq`. Call it for every frame, with none chosen if need be."""
    item, ring = packer.item_count, len(packer.item_loop)
    packer.first_item[seq % FRAMES] = item
    for at in range(packer.chosen):
        index, slot = packer.ready[at], (item + at) % ring
        loop = loops[index]
        packer.item_loop[slot], packer.item_seq[slot] = index, loop.window.next_seq
        packer.item_tick[slot] = loop.signal.tick
        note_sent(loop, asked, now_ms)
        loop.listed = False
    packer.item_count = packer.end_item[seq % FRAMES] = item + packer.chosen
    if packer.chosen > 0:
        drop_first(packer.ready, packer.ready_count, packer.chosen)
    packer.ready_count, packer.chosen = packer.ready_count - packer.chosen, 0
    if packer.urgent or not packer.overflows:
        _tidy(packer, loops)


def next_due_ms(path: Path, packer: Packer, now_ms: float) -> float:
    """When to look again, if nothing else happens first."""
    due_ms = min(bare_at_ms(path, now_ms), next_timeout_ms(path.flight))
    if packer.ready_count > 0:
        due_ms = min(due_ms, max(_first_due_ms(packer), open_at_ms(path, packer.urgent, now_ms)))
    if packer.parked_count > 0:
        due_ms = min(due_ms, packer.swept_ms + _SWEEP_MS)
    return due_ms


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


def _is_affordable(path: Path, loop: Loop, now_ms: float) -> bool:
    """Whether the price has fallen to its worth, and no fresher sample is about to come."""
    period_ms = loop.signal.period_ms
    fresher = period_ms < TICK_MS and now_ms < loop.signal.sample_ms + _LATE_TICK * period_ms
    return loop.worth > FREE and loop.worth >= bar(path) and not fresher


def _awaits_company(path: Path, packer: Packer, loops: list[Loop], now_ms: float) -> bool:
    """Whether what waits is held back, as it is not yet worth a header."""
    if path.price <= 0.0 or path.contended:
        return False
    if is_metered(path):
        # A heartbeat would cost that header anyway.
        last_ms = min(path.last_frame_ms, packer.first_due_ms) + path.heartbeat_ms
        if now_ms >= last_ms or pays_for_frame(path, loops, packer.ready, packer.ready_count, now_ms):
            return False
        packer.held_until_ms = min(now_ms + _SWEEP_MS, last_ms)
        return True
    if not _is_too_thin(path, packer, loops):
        return False
    _await_tick(path, packer, now_ms)
    return True


def _is_too_thin(path: Path, packer: Packer, loops: list[Loop]) -> bool:
    """Whether what waits is not worth a header, when one tick later more loops could share it."""
    if path.period_ms >= TICK_MS or packer.held_until_ms > -math.inf:
        return False
    lacking = _HEADER_SHARE * 8 * (FRAME_BYTES + path.overhead_bytes)
    for at in range(packer.ready_count):
        loop = loops[packer.ready[at]]
        if loop.waiting:
            lacking -= (
                loop.bits * (math.exp(min(loop.worth - path.price, 5.0)) - 1)
                if loop.worth < URGENT
                else math.inf
            )
            if lacking <= 0.0:
                return False
    return packer.ready_count + packer.parked_count >= _FEW_LOOPS


def _await_tick(path: Path, packer: Packer, now_ms: float) -> None:
    """What cannot go now goes with the next samples, when it is fresh again and shares their header."""
    if path.period_ms < TICK_MS and not path.contended and packer.held_until_ms == -math.inf:
        packer.held_until_ms = now_ms + _LATE_TICK * path.period_ms


def _first_due_ms(packer: Packer) -> float:
    return packer.first_due_ms if packer.urgent else max(packer.first_due_ms, packer.held_until_ms)


def _count_fitting(packer: Packer, loops: list[Loop], count: int, spare_bits: int, now_ms: float) -> int:
    """How many of the first `count` in `ready` fit, and at least one; but none if one of them is not due."""
    for at in range(count):
        loop = loops[packer.ready[at]]
        if loop.blocked or not loop.waiting or loop.send_at_ms > now_ms:
            return 0
        spare_bits -= loop.bits
        if spare_bits < 0:
            return max(at, 1)
    return count


def _put_due_first(packer: Packer, loops: list[Loop], now_ms: float) -> int:
    due = 0
    for at in range(packer.ready_count):
        index = packer.ready[at]
        loop = loops[index]
        if loop.waiting and not loop.blocked and loop.send_at_ms <= now_ms:
            packer.ready[at], packer.ready[due] = packer.ready[due], index
            due += 1
    return due


def _put_best_first(packer: Packer, loops: list[Loop], count: int, now_ms: float) -> None:
    """Sort the first `count` of `ready` by worth for each byte."""
    for at in range(count):
        index = packer.ready[at]
        loop = loops[index]
        # Among equals, and among those that are promised a place, the longest unsent goes first.
        silence_ms = now_ms - loop.sent_ms if now_ms - loop.sent_ms < 1e5 else 1e5
        if loop.worth >= ADMITTED:
            packer.order[index] = -loop.worth - silence_ms
        else:
            packer.order[index] = math.log(loop.bits / _USUAL_BITS) - loop.worth - 1e-7 * silence_ms
    sort_by(packer.ready, count, packer.order)


def _tidy(packer: Packer, loops: list[Loop]) -> None:
    """Take out of `ready` the loops that no longer wait."""
    count, packer.ready_count = packer.ready_count, 0
    packer.urgent, packer.first_due_ms = False, math.inf
    for at in range(count):
        loops[packer.ready[at]].listed = False
        enlist(packer, loops, packer.ready[at])
