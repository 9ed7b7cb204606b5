"""The sending half of a session: takes the loops' admitted samples into frames, as records or as messages.

A record carries numbers alone, and only once the far end is known to hold the loop's definition and states.
Anything else is a message. Between a message's sending and its confirmation, numbers go as an early record,
which names the message that it follows.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from gotl_protocol.admission.guard import take_token
from gotl_protocol.admission.loop import Loop, forget_far_end, note_held, note_sent
from gotl_protocol.path import packer as packing
from gotl_protocol.path.flight import FRAMES
from gotl_protocol.path.packer import Packer
from gotl_protocol.path.path import FREE, Path, room_bytes
from gotl_protocol.records.trace import OpenRows, SensorRow
from gotl_protocol.session.events import Output, Receipt
from gotl_protocol.session.outbox import Message, Outbox, abandon
from gotl_protocol.session.samples import EVENT, States
from gotl_protocol.session.source import Source, Told, encode_message
from gotl_protocol.window import CONFIRMED, note_fate
from gotl_protocol.wire.frames import EARLY, section, varint
from gotl_protocol.wire.messages import FRESH_MS
from gotl_protocol.wire.reader import to_bytes
from gotl_protocol.wire.records import MAX_DOUBLES, Writer, clear, rounded, size_bits, write_record
from gotl_protocol.wire.sizes import FRAME_BYTES

EXPIRED, UNANSWERED = "expired", "unanswered"
MAX_QUEUED = 2**14
"""Of one loop's events and changes of state."""
MAX_QUEUED_BYTES = 8 * 2**20
"""Of the lines of all loops' together."""

_FIRST_ITEMS = 64
_MOST_OVERDUE = 1000  # at once, so that the message is one that can be deflated
# While records are wanted on a full link, messages get as many bytes as they do, and at least a frame this often.
_SHARING_MS = 100.0


@dataclass(slots=True, eq=False)
class _Letter:
    """A loop's message."""

    dispatch: "Dispatch"
    source: Source
    definition: dict[str, Any]
    step: int | None
    states: States
    numbers: list[float]
    cause: str | None
    taken_ms: float
    queued_ms: float
    urgent: bool
    size_bytes: int
    paid: bool = True  # the user's cap has been asked
    own_seq: int = -1
    tick: int = -1
    app: Hashable = None  # that is to hear of its fate
    confirm: bool = False  # of a good one too
    row: SensorRow | None = None

    def encode(self) -> bytes:
        data = encode_message(
            self.source.told,
            self.definition,
            self.step,
            self.states,
            self.numbers,
            self.cause,
            self.source.gap_ms,
        )

        self.source.tally.frames += 1
        self.source.tally.bits += 8 * len(data)
        return data

    def may_go(self, now_ms: float) -> bool:
        paid, self.paid = self.paid, False
        return paid or take_token(self.source.loop.guard, True, now_ms)

    def vouches(self, now_ms: float) -> bool:
        source, stream, loop = self.source, self.source.stream, self.source.loop
        if stream.queued or stream.begun[-1].message is not self:
            return False
        trusted = self.cause is None and source.life.cause is None and now_ms < source.life.silent_at_ms()
        is_newest = self.step is None or not (loop.unsent or loop.sent_tick > self.tick)
        source.told.doubted = not (trusted and is_newest)
        source.told.owes_word &= trusted and not is_newest
        return not source.told.doubted

    def on_sent(self) -> None:
        self.dispatch.route(self.source)

    def on_confirmed(self, age_ms: float, now_ms: float) -> None:
        self.dispatch.on_confirmed(self, age_ms, now_ms)


class Dispatch:
    def __init__(self, out: Output, path: Path, gateway: str | None, rows: OpenRows | None) -> None:
        self.path = path
        self.sources: list[Source] = []
        self.loops: list[Loop] = []
        self.packer = _new_packer(0)
        self.lifetime_ms = math.inf
        """Of a command. Other samples have no end."""
        self.queued_bytes = 0
        self.wanted_ms = -math.inf
        """When a sample last came that would go as a record."""
        self._out = out
        self._gateway = gateway
        self._rows = rows
        self._outbox: Outbox | None = None
        self._writer = Writer()
        self._early: list[Source] = []
        self._credit_bytes = 0
        self._turn_ms = -math.inf
        self._owed_ms, self._unconfirmed_seq = math.inf, -1  # the last frame with records

    def owed_since_ms(self, now_ms: float) -> float:
        """Since when samples have been waiting or under way, with none of them known to have arrived."""
        owed = self.packer.ready_count > 0 or self._unconfirmed_seq >= 0
        self._owed_ms = min(self._owed_ms, now_ms) if owed else math.inf
        return self._owed_ms

    def place(self, source: Source) -> None:
        """Call it for a new loop, and when its flat loop has been replaced."""
        if source.index == len(self.sources):
            self.sources.append(source)
            self.loops.append(source.loop)
            self.packer.ready.append(0)
            self.packer.order.append(0.0)
            self.packer.parked.append(0)
        self.sources[source.index], self.loops[source.index] = source, source.loop

    def attach(self, path: Path, outbox: Outbox | None) -> None:
        """The far end is a new one, which knows nothing; or with no `outbox`, there is none."""
        self.path, self._outbox, self.packer = path, outbox, _new_packer(len(self.loops))
        self._owed_ms, self._unconfirmed_seq = math.inf, -1
        for source in self.sources:
            abandon(source.stream, lambda letter: self._settle(letter, UNANSWERED))
            source.told, source.granted = Told(), False
            source.loop.listed = source.loop.parked = False
            forget_far_end(source.loop)
            self.route(source)
        self.withdraw_commands()

    def withdraw_commands(self) -> None:
        """None outlives an outage, or the daemon that it was meant for."""
        for source in self.sources if self.lifetime_ms < math.inf else ():
            self.expire(source, math.inf)
            source.withdrawn = True
            for begun in source.stream.begun:
                # It must still arrive, to keep its stream in step, but will look too old to be delivered.
                begun.message.taken_ms -= self.lifetime_ms

    def grant(self, source: Source, now_ms: float) -> None:
        source.granted = True
        self._wake(source)
        self.refresh(source, now_ms)

    def reassure(self, now_ms: float) -> None:
        """The far end has taken every loop for stale. A record revives one only if its sample is fresh."""
        for source in self.sources:
            source.told.doubted = True
            self.refresh(source, now_ms)

    def refresh(self, source: Source, now_ms: float) -> None:
        """Tell the far end the loop's newest sample and whether to trust it, unless a message is about to."""
        source.told.owes_word = self._is_current(source)
        if source.step < 0 or not source.granted or source.told.owes_word:
            self.route(source)
        elif source.goal == EVENT or source.life.cause or self._is_expired(source, now_ms):
            self.tell_cause(source, now_ms)
        else:
            self.route(source)
            packing.resend(self.packer, self.loops, source.index, now_ms)

    def tell_cause(self, source: Source, now_ms: float) -> None:
        """With the newest sample, so that the value at which a signal ends always arrives."""
        if not source.granted:
            return
        loop = source.loop
        has_it = (
            source.told.definition is source.definition and loop.window.confirmed_tick == loop.signal.tick
        )
        if has_it and source.told.cause == source.life.cause is not None and not source.stream.queued:
            return  # it stays stale whatever befalls the link, and there may be thousands like it
        if source.goal == EVENT or has_it or self._is_expired(source, now_ms):
            trusted = source.life.cause is None
            if source.goal == EVENT or not trusted:
                self._queue(self._letter(source, None, [], now_ms, now_ms))
        else:
            self.post(source, now_ms)

    def post(
        self,
        source: Source,
        now_ms: float,
        app: Hashable = None,
        confirm: bool = False,
    ) -> None:
        """Queue the newest sample as a message."""
        loop, numbers = source.loop, []
        for part in loop.signal.components:
            if not part.absent:
                part.pending = rounded(part, part.number)
                numbers.append(part.pending)
        letter = self._letter(source, source.step, numbers, loop.signal.sample_ms, now_ms)
        letter.paid, letter.own_seq, letter.tick = loop.waiting, loop.window.next_seq, loop.signal.tick
        letter.app, letter.confirm = app, confirm
        if self._rows is not None:
            letter.row = self._rows.note_message(source.id, source.size_bytes)
        note_sent(loop, True, now_ms)
        self._queue(letter)

    def route(self, source: Source) -> None:
        """Tell the packer how the loop's next sample may travel."""
        loop, told, stream = source.loop, source.told, source.stream
        loop.blocked = not (source.granted and stream.is_sent)
        loop.by_host = len(stream) > 0 or not _far_end_fits(source, told)
        if loop.unsent:
            packing.enlist(self.packer, self.loops, source.index)

    def expire(self, source: Source, now_ms: float) -> float:
        """Give up the commands that have grown too old, and return when the next one will have."""
        if self.lifetime_ms == math.inf:
            return math.inf
        stream, loop, oldest_ms = source.stream, source.loop, now_ms - self.lifetime_ms
        letters = [each for each in stream.queued if isinstance(each, _Letter) and each.step is not None]
        for letter in letters:
            if letter.taken_ms <= oldest_ms:
                stream.queued.remove(letter)
                self._settle(letter, EXPIRED)
        letters += [each.message for each in stream.begun if isinstance(each.message, _Letter)]
        for letter in letters:
            if letter.taken_ms <= oldest_ms:
                self._tell(letter, UNANSWERED)
        times_ms = [letter.taken_ms for letter in letters if letter.app is not None]
        if source.unsettled_step >= 0 and loop.window.confirmed_tick < loop.signal.tick:
            if loop.signal.sample_ms > oldest_ms:
                times_ms.append(loop.signal.sample_ms)
            else:
                failure = UNANSWERED if loop.sent_tick == loop.signal.tick else EXPIRED
                self._out.events.append(Receipt(source.life.writer, self._key(source), source.step, failure))
                source.unsettled_step = self._unconfirmed_seq = -1
        if loop.signal.sample_ms <= oldest_ms:
            loop.unsent = loop.waiting = False
        self.route(source)
        return min(times_ms, default=math.inf) + self.lifetime_ms

    def overdue(self, due_ms: float, now_ms: float) -> list[int]:
        """The streams that the far end may trust, though their news has waited for the link since `due_ms`.

        The heartbeat vouches for a resting loop, so the far end must be told of one that is only crowded out.
        """
        if self._outbox is None or self.lifetime_ms < math.inf:
            return []
        ready = (self.sources[index] for index in self.packer.ready[: self.packer.ready_count])
        since_ms = {
            source: source.loop.send_at_ms for source in ready if source.loop.waiting and not source.gap_ms
        }
        for stream in self._outbox.waiting():
            first = stream.begun[0].message if stream.begun else next(iter(stream.queued), None)
            if isinstance(first, _Letter):
                since_ms[first.source] = first.queued_ms
        late = [
            source
            for source, at_ms in since_ms.items()
            # Only news from after the last notice can have had a fresh sample before it, to revive the loop.
            if source.told.definition is not None and source.told.overdue_ms - FRESH_MS < at_ms < due_ms
        ]
        for source in (late := late[:_MOST_OVERDUE]):
            told = source.told
            source.loop.owed |= source.loop.waiting
            told.overdue_ms, told.doubted, told.owes_word = now_ms, True, len(source.stream) > 0
        return sorted(source.stream.id for source in late)

    def on_confirmed(self, letter: _Letter, age_ms: float, now_ms: float) -> None:
        source = letter.source
        loop = source.loop
        self._settle(letter, None if age_ms <= self.lifetime_ms else UNANSWERED)
        if letter.row is not None:
            letter.row.delivered = True
        if letter.own_seq >= 0 and source.goal != EVENT:
            self._owed_ms, self._unconfirmed_seq = math.inf, -1
        if letter.own_seq >= 0:
            note_fate(loop.window, letter.own_seq, letter.tick, CONFIRMED, 0.0)
            note_held(loop, letter.own_seq)
        self.route(source)
        # An early record is never known to have been used, so the newest sample goes once more.
        can_repeat = source.goal != EVENT and not self._is_expired(source, now_ms)
        unsure = (can_repeat and loop.window.confirmed_tick < loop.sent_tick) or source.told.owes_word
        if unsure and not len(source.stream) and not loop.waiting:
            self.refresh(source, now_ms)

    def next_fate(self, now_ms: float) -> int:
        seq = packing.next_fate(self.path, self.packer, self.loops, now_ms)
        if seq < 0:
            return seq
        flight, packer, slot = self.path.flight, self.packer, seq % FRAMES
        if self._rows is not None:
            self._rows.note_fate(seq, flight.fate[slot], flight.rtt_ms[slot])
        if flight.fate[slot] <= CONFIRMED and packer.end_item[slot] > packer.first_item[slot]:
            self._owed_ms = max(self._owed_ms, flight.sent_ms[slot])
            self._unconfirmed_seq = -1 if seq >= self._unconfirmed_seq else self._unconfirmed_seq
        return seq

    def fill(self, sections: list[bytes], used_bytes: int, now_ms: float) -> bytes:
        """Add the next frame's messages and early records to `sections`, and return its records."""
        assert self._outbox is not None
        path, packer = self.path, self.packer
        if not packer.ready_count and self._outbox.is_idle:
            return b""
        old_ms = now_ms - FRESH_MS if self.lifetime_ms == math.inf else math.inf
        early = [
            source
            for index in packer.ready[: packing.choose(path, packer, self.loops, now_ms)]
            if ((loop := self.loops[index]).by_host or loop.signal.sample_ms <= old_ms)
            and self._goes_early(source := self.sources[index], now_ms)
        ]
        if not self._outbox.is_idle:
            ordinary = self.ordinary_from_ms() <= now_ms
            self._outbox.is_crowding = path.price > FREE and self._credit_bytes < room_bytes(path)
            spent = self._outbox.fill(sections, used_bytes, ordinary, packer.chosen > 0, now_ms)
            used_bytes += spent
            self._turn_ms = now_ms if spent and ordinary else self._turn_ms
            self._credit_bytes = max(self._credit_bytes - spent, -room_bytes(path))
        self._early = []
        for source in early:
            text = self._early_section(source, now_ms)
            if used_bytes + len(text) <= path.max_frame_bytes:
                sections.append(text)
                used_bytes += len(text)
                self._early.append(source)
        if not packer.chosen:
            return b""
        first = next(
            (self.loops[at] for at in packer.ready[: packer.chosen] if not self.loops[at].by_host), None
        )
        packing.write_chosen(path, packer, self.loops, self._writer, used_bytes, now_ms)
        if not (packer.chosen or early) and first is not None and first.by_host:
            return self.fill(sections, used_bytes, now_ms)  # one has proved too large for any frame
        return to_bytes(self._writer)

    def commit(self, seq: int, ask: bool, size_bytes: int, now_ms: float) -> None:
        packer = self.packer
        if packer.chosen or self._early:
            sent = [self.sources[index] for index in packer.ready[: packer.chosen]] + self._early
            for source in sent:
                tally, loop = source.tally, source.loop
                tally.frames += 1
                tally.bits += loop.bits
                if tally.longest_gap_ms < now_ms - loop.sent_ms < math.inf:
                    tally.longest_gap_ms = now_ms - loop.sent_ms
            for source in self._early:
                note_sent(source.loop, False, now_ms)
            self._credit_bytes = min(self._credit_bytes + size_bytes, 2 * room_bytes(self.path))
            self._early, self._unconfirmed_seq = [], seq
            self._make_room()
        else:
            sent = []
        if self._rows is not None:
            self._rows.note_frame((source.id for source in sent), seq, size_bytes, ask, now_ms)
        packing.commit(packer, self.loops, seq, ask, now_ms)

    def ordinary_from_ms(self) -> float:
        """From when on messages other than events may go, so that they cannot starve the records."""
        if self._credit_bytes >= 0 or (self.path.price == FREE and not self.packer.ready_count):
            return -math.inf
        return (
            self._turn_ms if self.packer.ready_count else min(self._turn_ms, self.wanted_ms)
        ) + _SHARING_MS

    def _goes_early(self, source: Source, now_ms: float) -> bool:
        """Deal with a chosen loop that is the host's, unless it can go as an early record."""
        loop = source.loop
        if self._is_expired(source, now_ms):
            loop.unsent = loop.waiting = False
        # An old sample revives a loop only with a message's word that it is still the newest.
        needs_word = source.told.doubted and now_ms - loop.signal.sample_ms >= FRESH_MS
        if not ((loop.by_host or needs_word) and loop.waiting) or loop.blocked:
            return False
        follows = source.stream.begun and _far_end_fits(source, source.told) and not needs_word
        if follows and len(self._early_section(source, now_ms)) <= self.path.max_frame_bytes - FRAME_BYTES:
            return True
        self.post(source, now_ms)
        return False

    def _early_section(self, source: Source, now_ms: float) -> bytes:
        writer = Writer(doubles=[0.0] * max(MAX_DOUBLES, source.loop.signal.count))
        clear(writer)
        write_record(writer, source.loop, source.index, now_ms)
        source.loop.bits = size_bits(writer)
        return section(EARLY, varint(source.stream.numbered) + to_bytes(writer))

    def _letter(
        self, source: Source, step: int | None, numbers: list[float], taken_ms: float, now_ms: float
    ) -> _Letter:
        # That a loop must not be trusted is as urgent as an event.
        urgent = source.goal == EVENT or source.life.cause is not None
        size_bytes = 0 if step is None else source.size_bytes
        cause = source.life.cause
        return _Letter(
            self,
            source,
            source.definition,
            step,
            source.states,
            numbers,
            cause,
            taken_ms,
            now_ms,
            urgent,
            size_bytes,
        )

    def _queue(self, letter: _Letter) -> None:
        self.queued_bytes += letter.size_bytes
        letter.source.stream.queued.append(letter)
        self._wake(letter.source)

    def _wake(self, source: Source) -> None:
        if source.granted and self._outbox is not None:
            self._outbox.wake(source.stream)
        self.route(source)

    def _settle(self, letter: Message, failure: str | None) -> None:
        assert isinstance(letter, _Letter)
        self.queued_bytes -= letter.size_bytes
        self._tell(letter, failure)

    def _tell(self, letter: _Letter, failure: str | None) -> None:
        if letter.app is not None and letter.step is not None and (failure or letter.confirm):
            self._out.events.append(Receipt(letter.app, self._key(letter.source), letter.step, failure))
        letter.app = None

    def _key(self, source: Source) -> tuple[str | None, int | str]:
        return self._gateway, source.id

    def _is_current(self, source: Source) -> bool:
        last = source.stream.last
        return isinstance(last, _Letter) and last.step == source.step and last.cause == source.life.cause

    def _is_expired(self, source: Source, now_ms: float) -> bool:
        return source.withdrawn or now_ms - source.loop.signal.sample_ms >= self.lifetime_ms

    def _make_room(self) -> None:
        """Grow the packer's ring of items, so that it holds those of every frame in flight."""
        packer, flight = self.packer, self.path.flight
        unsettled = flight.settled_seq < flight.next_seq - 1
        oldest = packer.first_item[flight.settled_seq % FRAMES] if unsettled else packer.item_count
        while packer.item_count + packer.chosen - oldest > (ring := len(packer.item_loop)):
            for slot in range(FRAMES):
                packer.first_item[slot] = max(packer.first_item[slot], packer.item_count - ring)
            packer.item_loop *= 2
            packer.item_seq *= 2
            packer.item_tick *= 2


def _far_end_fits(source: Source, told: Told) -> bool:
    """Whether numbers alone say all that the far end needs to know."""
    if told.gap_ms != source.gap_ms or told.cause is not None:
        return False
    return told.definition is source.definition and told.states == source.states and source.life.cause is None


def _new_packer(loops: int) -> Packer:
    packer = Packer(ready=[0] * (loops + 1), order=[0.0] * (loops + 1), parked=[0] * (loops + 1))
    packer.item_loop, packer.item_seq, packer.item_tick = ([0] * _FIRST_ITEMS for _ in range(3))
    return packer
