"""The sending half of a session: takes the loops' admitted samples into frames, as records or as messages.

A record carries numbers alone, and only once the far end is known to hold the loop's definition and states.
Anything else is a message. Between a message's sending and its confirmation, numbers go as an early record,
which names the message that it follows.
"""

import math

from gotl_protocol.admission.loop import note_sent
from gotl_protocol.path import packer as packing
from gotl_protocol.path import pricing
from gotl_protocol.path.flight import FRAMES
from gotl_protocol.path.path import FREE, Path, room_bytes
from gotl_protocol.records.trace import OpenRows
from gotl_protocol.session.events import Output
from gotl_protocol.session.mail import Mail, far_end_fits
from gotl_protocol.session.source import Source
from gotl_protocol.window import CONFIRMED
from gotl_protocol.wire.frames import EARLY, section, varint
from gotl_protocol.wire.messages import FRESH_MS
from gotl_protocol.wire.reader import to_bytes
from gotl_protocol.wire.records import MAX_DOUBLES, Writer, clear, size_bits, write_record
from gotl_protocol.wire.sizes import FRAME_BYTES

# While records are wanted on a full link, messages get as many bytes as they do, and at least a frame this often.
_SHARING_MS = 100.0


class Dispatch(Mail):
    def __init__(self, out: Output, path: Path, gateway: str | None, rows: OpenRows | None) -> None:
        super().__init__(out, path, gateway, rows)
        self.wanted_ms = -math.inf
        """When a sample last came that would go as a record."""
        self._writer = Writer()
        self._early: list[Source] = []
        self._credit_bytes = 0
        self._turn_ms = -math.inf

    def owed_since_ms(self, now_ms: float) -> float:
        """Since when samples have been waiting or under way, with none of them known to have arrived."""
        owed = self.packer.ready_count > 0 or self._unconfirmed_seq >= 0
        self._owed_ms = min(self._owed_ms, now_ms) if owed else math.inf
        return self._owed_ms

    def next_fate(self, now_ms: float) -> int:
        seq = pricing.next_fate(self.path, self.packer, self.loops, now_ms)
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
            sent = [*map(self.sources.__getitem__, packer.ready[: packer.chosen]), *self._early]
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
        follows = source.stream.begun and far_end_fits(source, source.told) and not needs_word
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
