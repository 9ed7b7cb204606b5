"""Fills frames from the loops' slots, in order of worth for each byte.

After the last of the samples written together, after a report, and at `next_due_ms`, call `pricing.review`.
Then, for as long as `choose` finds something: `write_chosen`, `wants_ack`, `on_sent` and `commit`.
"""

import math
from dataclasses import dataclass

from gotl_protocol.admission.loop import (
    ADMITTED,
    URGENT,
    Loop,
    note_sent,
)
from gotl_protocol.flat import drop_first, floats, ints, sort_by, sort_first
from gotl_protocol.path.flight import FRAMES, next_timeout_ms
from gotl_protocol.path.metering import is_worth_a_report, pays_for_frame
from gotl_protocol.path.path import (
    TICK_MS,
    Path,
    bare_at_ms,
    has_room,
    is_metered,
    note_wait,
    open_at_ms,
    room_bytes,
    wants_report,
)
from gotl_protocol.wire.records import Writer, clear, cut_back, size_bits, write_record
from gotl_protocol.wire.sizes import FRAME_BYTES

LOOPS = 512
ITEMS = 4096

SWEEP_MS = 50.0  # how often the samples that were refused are looked at again
LATE_TICK = 1.5  # periods after which the next sample is not waited for
_USUAL_BITS = 72  # of an exact scalar
_FEW_LOOPS = 4  # with fewer, waiting finds no company
_HEADER_SHARE = 0.43  # under one, since what waits a tick loses only part of its worth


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
    sort_first(packer.ready, packer.chosen)
    if due == 0:
        _tidy(packer, loops)
    return packer.chosen


def write_chosen(
    path: Path, packer: Packer, loops: list[Loop], writer: Writer, used_bytes: int, now_ms: float
) -> None:
    """Write as many as fit after `used_bytes` of the frame. One that no frame holds becomes the host's."""
    clear(writer)
    ready, room_bits = packer.ready, 8 * (path.max_frame_bytes - used_bytes)
    written = bits = filled_bits = 0
    for at in range(packer.chosen):
        index = ready[at]
        loop = loops[index]
        if loop.by_host or loop.blocked or not loop.waiting:
            continue
        write_record(writer, loop, index, now_ms)
        grown_bits = size_bits(writer)
        loop.bits = grown_bits - filled_bits
        if grown_bits > room_bits:
            cut_back(writer, bits, filled_bits)
            loop.by_host = loop.bits > 8 * (path.max_frame_bytes - FRAME_BYTES) - 64
            break
        if at > written:
            ready[at], ready[written] = ready[written], index
        written, bits, filled_bits = written + 1, writer.bits, grown_bits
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
        due_ms = min(due_ms, packer.swept_ms + SWEEP_MS)
    return due_ms


def _awaits_company(path: Path, packer: Packer, loops: list[Loop], now_ms: float) -> bool:
    """Whether what waits is held back, as it is not yet worth a header."""
    if path.price <= 0.0 or path.contended:
        return False
    if is_metered(path):
        # A heartbeat would cost that header anyway.
        last_ms = min(path.last_frame_ms, packer.first_due_ms) + path.heartbeat_ms
        if now_ms >= last_ms or pays_for_frame(path, loops, packer.ready, packer.ready_count, now_ms):
            return False
        packer.held_until_ms = min(now_ms + SWEEP_MS, last_ms)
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
        packer.held_until_ms = now_ms + LATE_TICK * path.period_ms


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
