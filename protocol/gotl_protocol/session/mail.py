"""A sender's messages about its loops: definitions, states, events and causes, and what becomes of each."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from gotl_protocol.admission.guard import take_token
from gotl_protocol.admission.loop import Loop, forget_far_end, note_held, note_sent
from gotl_protocol.path import packer as packing
from gotl_protocol.path import pricing
from gotl_protocol.path.packer import Packer
from gotl_protocol.path.path import Path
from gotl_protocol.records.trace import OpenRows, SensorRow
from gotl_protocol.session.events import Output, Receipt
from gotl_protocol.session.outbox import Message, Outbox, abandon
from gotl_protocol.session.samples import EVENT, States
from gotl_protocol.session.source import Source, Told, encode_message
from gotl_protocol.window import CONFIRMED, note_fate
from gotl_protocol.wire.messages import FRESH_MS
from gotl_protocol.wire.records import rounded

EXPIRED, UNANSWERED = "expired", "unanswered"
MAX_QUEUED = 2**14
"""Of one loop's events and changes of state."""
MAX_QUEUED_BYTES = 8 * 2**20
"""Of the lines of all loops' together."""

_FIRST_ITEMS = 64
_MOST_OVERDUE = 1000  # at once, so that the message is one that can be deflated


@dataclass(slots=True, eq=False)
class _Letter:
    """A loop's message."""

    mail: "Mail"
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
        self.mail.route(self.source)

    def on_confirmed(self, age_ms: float, now_ms: float) -> None:
        self.mail.on_confirmed(self, age_ms, now_ms)


class Mail:
    def __init__(self, out: Output, path: Path, gateway: str | None, rows: OpenRows | None) -> None:
        self.path = path
        self.sources: list[Source] = []
        self.loops: list[Loop] = []
        self.packer = _new_packer(0)
        self.lifetime_ms = math.inf
        """Of a command. Other samples have no end."""
        self.queued_bytes = 0
        self._out = out
        self._gateway = gateway
        self._rows = rows
        self._outbox: Outbox | None = None
        self._owed_ms, self._unconfirmed_seq = math.inf, -1  # the last frame with records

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
            pricing.resend(self.packer, self.loops, source.index, now_ms)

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
        loop.by_host = len(stream) > 0 or not far_end_fits(source, told)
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


def far_end_fits(source: Source, told: Told) -> bool:
    """Whether numbers alone say all that the far end needs to know."""
    if told.gap_ms != source.gap_ms or told.cause is not None:
        return False
    return told.definition is source.definition and told.states == source.states and source.life.cause is None


def _new_packer(loops: int) -> Packer:
    packer = Packer(ready=[0] * (loops + 1), order=[0.0] * (loops + 1), parked=[0] * (loops + 1))
    packer.item_loop, packer.item_seq, packer.item_tick = ([0] * _FIRST_ITEMS for _ in range(3))
    return packer
