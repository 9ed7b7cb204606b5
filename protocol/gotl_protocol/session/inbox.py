"""The receiving half of a session: pieces into messages, messages and records into samples.

Whatever the far end sends, memory stays bounded: past a limit that it must keep, this raises `BadFrame`.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from gotl_protocol.codecs.log import MIN_BITS
from gotl_protocol.records.trace import Arrival
from gotl_protocol.session.events import LoopKey
from gotl_protocol.session.outbox import MAX_UNFINISHED_BYTES
from gotl_protocol.session.slots import DELAYED, STOPPED, Slot, Slots
from gotl_protocol.wire.frames import BadFrame, read_varint
from gotl_protocol.wire.messages import (
    FLAG_BITS,
    FRESH_MS,
    LAST,
    MAX_ALL_BYTES,
    MAX_ALL_LEAVES,
    MAX_LOOPS,
    MAX_STEP,
    VOUCHED,
    Definition,
    Head,
    inflated,
    parse,
)
from gotl_protocol.wire.reader import Grid, Reader
from gotl_protocol.wire.records import QUARTERS_PER_MS
from gotl_protocol.wire.values import NUMBER_TYPES, LoopId, Skeleton, build, leaf_count

_PIECE_BYTES = 64  # what holding a piece costs beside its data
_MOST_HELD_BYTES = 16 * MAX_UNFINISHED_BYTES
# Streams do not keep in step, so the far end's sums may be passed for a moment.
_LEEWAY = 4
_LEAF_BYTES = 50
_EXACT: Grid = (0.0, 1.0, False)


@dataclass(slots=True)
class Passage:
    """How a frame came."""

    seq: int
    now_ms: float
    transit_ms: float
    may_revive: bool
    """It came in good time, on a session that is trusted."""
    size_bytes: int


@dataclass(slots=True)
class _Shape:
    """What is kept of a `Definition`, whose own fields are slow to read."""

    loop: LoopId
    run: int
    form: Skeleton
    x: bool
    event: bool
    log: int


@dataclass(slots=True)
class _Parts:
    pieces: dict[int, bytes] = field(default_factory=dict)
    count: int = -1
    taken_ms: float = 0.0
    vouched_ms: float = -math.inf  # when the far end last called it the newest of a live loop


@dataclass(slots=True)
class _Stream:
    applied: int = 0  # messages
    unfinished: dict[int, _Parts] = field(default_factory=dict)
    message_seq: int = -1  # a record in an earlier frame may have another layout
    seq: int = -1  # a record in an earlier frame is overtaken
    fresh_seq: int = -1  # the last frame that showed the loop to be up to date
    definition: _Shape | None = None
    slot: Slot | None = None
    leaves: list[Any] = field(default_factory=list)
    grids: list[Grid] = field(default_factory=list)
    numbered: list[int] = field(default_factory=list)  # the leaves that are numbers
    is_one_exact: bool = False  # its records hold one number, which is not rounded
    step: int = 0
    gap_ms: float = math.inf
    heard_ms: float = math.inf
    size_bytes: int = 0
    form_bytes: int = 0


class Inbox:
    def __init__(self, slots: Slots, key_of: Callable[[LoopId], LoopKey | None]) -> None:
        """`key_of` gives None for a loop that the far end may not send."""
        self.lifetime_ms = math.inf
        """No sample older than this is delivered."""
        self.terms: list[bytes] = []
        """Messages of stream 0, for the session to take."""
        self.doubts = False
        """Whether a loop stays stale because the far end's word for it came too late to count."""
        self._slots = slots
        self._key_of = key_of
        self._streams: dict[int, _Stream] = {}
        self._promised: dict[int, _Stream] = {}  # those with a gap, by identity
        self._held_bytes = self._leaves = self._bytes = 0

    def slots(self) -> list[Slot]:
        return [stream.slot for stream in self._streams.values() if stream.slot is not None]

    def review(self, due_ms: float) -> None:
        """A loop that promised a sample by then has been crowded out, however well the others are doing."""
        for stream in self._promised.values():
            if (
                stream.heard_ms + stream.gap_ms < due_ms
                and stream.slot is not None
                and stream.slot.cause is None
            ):
                self._slots.mark(stream.slot, DELAYED)

    def doubt(self, stream_ids: Iterable[int], seq: int) -> None:
        """These had news held up when frame `seq` was next. It may have come since."""
        for stream in filter(None, map(self._streams.get, stream_ids)):
            if stream.fresh_seq < seq and stream.slot is not None and stream.slot.cause is None:
                self._slots.mark(stream.slot, DELAYED)

    def recheck(self, cause: str) -> None:
        """Deliver the loops that the far end may send now. The others go stale for this cause."""
        for stream in self._streams.values():
            key = stream.definition and self._key_of(stream.definition.loop)
            if key:
                stream.slot = stream.slot or self._slots.open(key)
            else:
                self._let_go(stream, cause)

    def close(self, cause: str) -> None:
        for stream in self._streams.values():
            self._let_go(stream, cause)

    def _let_go(self, stream: _Stream, cause: str) -> None:
        if (slot := stream.slot) is not None:
            if slot.cause is None or cause == STOPPED:
                self._slots.mark(slot, cause)
            self._slots.release(slot, stream.size_bytes + _LEAF_BYTES * len(stream.leaves))
            stream.slot = None

    def take_piece(self, body: bytes, passage: Passage) -> None:
        stream_id, at = read_varint(body, 0)
        number, at = read_varint(body, at)
        place, at = read_varint(body, at)
        if stream_id > MAX_LOOPS:
            raise BadFrame("payload")
        stream = self._streams.get(stream_id) or self._streams.setdefault(stream_id, _Stream())
        if number < stream.applied:
            if place & VOUCHED and number == stream.applied - 1 and passage.seq > stream.seq:
                self._take_word(stream, passage)
            return
        parts, piece = stream.unfinished.setdefault(number, _Parts()), place >> FLAG_BITS
        if piece in parts.pieces:
            return
        if not piece:
            age_quarters, at = read_varint(body, at)
            parts.taken_ms = passage.now_ms - passage.transit_ms - age_quarters / QUARTERS_PER_MS
        if place & LAST:
            parts.count = piece + 1
        parts.pieces[piece] = body[at:]
        parts.vouched_ms = passage.now_ms - passage.transit_ms if place & VOUCHED else -math.inf
        self._held_bytes += len(body) - at + _PIECE_BYTES
        if self._held_bytes > _MOST_HELD_BYTES:
            raise BadFrame("payload")
        while (first := stream.unfinished.get(stream.applied)) and len(first.pieces) == first.count:
            data = b"".join(first.pieces.get(i, b"") for i in range(first.count))
            self._held_bytes -= sum(map(len, first.pieces.values())) + _PIECE_BYTES * first.count
            del stream.unfinished[stream.applied]
            stream.applied += 1
            stream.message_seq = stream.seq = max(stream.seq, passage.seq)
            if stream_id:
                self._take_message(stream, data, first, passage)
            else:
                self.terms.append(data)

    def take_early(self, body: bytes, passage: Passage) -> None:
        follows, at = read_varint(body, 0)
        reader = Reader(body[at:])
        if reader.next_record():
            stream = self._streams.get(reader.index + 1)
            if stream is not None and stream.applied == follows:
                self._take_record(stream, reader, passage)

    def take_records(self, data: bytes, passage: Passage) -> bool:
        """False if the frame was overtaken by a message, so that the rest of it cannot be read."""
        reader, streams = Reader(data), self._streams
        while reader.next_record():
            stream = streams.get(reader.index + 1)
            if stream is None:
                raise BadFrame("payload")
            if passage.seq < stream.message_seq:
                return False
            self._take_record(stream, reader, passage)
        return True

    def _take_word(self, stream: _Stream, passage: Passage) -> None:
        """The last message has come again, to say that its sample is still the newest."""
        if (slot := stream.slot) is None:
            return
        if passage.may_revive and slot.last is not None and slot.last.step == stream.step:
            stream.fresh_seq = passage.seq
            self._slots.mark(slot, None)
        else:
            self.doubts |= slot.cause is not None

    def _take_record(self, stream: _Stream, reader: Reader, passage: Passage) -> None:
        leaves = [reader.exact()] if stream.is_one_exact else _read_leaves(stream, reader)
        seq, slot = passage.seq, stream.slot
        if seq < stream.seq:
            if slot is not None:
                slot.dropped["overtaken"] += 1
            return
        stream.seq, stream.leaves, stream.heard_ms = seq, leaves, passage.now_ms
        stream.step += (reader.low_step - stream.step) & reader.step_mask
        if stream.step > MAX_STEP:
            raise BadFrame("payload")
        if slot is not None:
            fresh = reader.waited_ms < FRESH_MS and passage.may_revive
            self._deliver(stream, slot, passage.transit_ms + reader.waited_ms, fresh, passage)

    def _take_message(self, stream: _Stream, data: bytes, parts: _Parts, passage: Passage) -> None:
        text, _, numbers = inflated(data).partition(b"\n")
        head = parse(Head, text)
        if head.d is not None:
            self._define(stream, head.d, len(text))
        if stream.definition is None:
            raise BadFrame("payload")
        if head.g is not None:
            stream.gap_ms = head.g or math.inf
            self._promised[id(stream)] = stream
        stream.heard_ms = passage.now_ms
        if head.s is not None:
            self._take_sample(stream, head, Reader(numbers))
            stream.step = head.s
        slot, age_ms = stream.slot, passage.now_ms - parts.taken_ms
        if slot is None:
            return
        # It may have waited here for one before it. One that is not the newest shows a live loop if it is young.
        vouched = passage.now_ms - passage.transit_ms - parts.vouched_ms < FRESH_MS
        fresh = passage.may_revive and head.c is None and (vouched or age_ms < FRESH_MS)
        self.doubts |= parts.vouched_ms > -math.inf and not (fresh or head.c or slot.cause is None)
        if head.s is not None:
            self._deliver(
                stream, slot, age_ms, fresh, replace(passage, size_bytes=max(passage.size_bytes, len(data)))
            )
        if head.c is not None or (fresh and head.s is None):
            stream.fresh_seq = stream.seq
            self._slots.mark(slot, head.c)
        elif not slot.known:
            self._slots.mark(slot, DELAYED)

    def _define(self, stream: _Stream, definition: Definition, size_bytes: int) -> None:
        count = leaf_count(definition.form)
        self._leaves += count - len(stream.leaves)
        runs = sum(run[0] for run in definition.grids)
        if self._leaves > _LEEWAY * MAX_ALL_LEAVES or runs > count or 0 < definition.log < MIN_BITS:
            raise BadFrame("payload")
        stream.leaves, stream.form_bytes = [0.0] * count, size_bytes
        try:
            build(definition.form, stream.leaves)
        except ValueError:
            raise BadFrame("payload") from None
        stream.grids = [run[1:] for run in definition.grids for _ in range(run[0])] + [_EXACT] * (
            count - runs
        )
        # The loop that had this stream is forgotten, unless it has come back on another.
        if (
            stream.slot is not None
            and stream.slot.key[1] != definition.loop
            and stream.slot.cause is not None
        ):
            self._slots.pop(stream.slot.key, None)
        key = self._key_of(definition.loop)
        stream.definition = _Shape(
            definition.loop, definition.run, definition.form, definition.x, definition.event, definition.log
        )
        self._survey(stream)
        stream.slot = key and self._slots.open(key)

    def _take_sample(self, stream: _Stream, head: Head, reader: Reader) -> None:
        leaves = stream.leaves = stream.leaves.copy()
        try:
            for i, state in (*head.p, *((i, 0.0) for i in head.n)):
                leaves[i] = state
        except IndexError:
            raise BadFrame("payload") from None
        if head.p or head.n:
            self._survey(stream)
        for i in stream.numbered:
            number = reader.exact()
            leaves[i] = int(number) if stream.grids[i][2] and abs(number) < 2**63 else number

    def _survey(self, stream: _Stream) -> None:
        """The loop's definition or its states have changed."""
        assert stream.definition is not None
        stream.numbered = [i for i, leaf in enumerate(stream.leaves) if type(leaf) in NUMBER_TYPES]
        is_one = len(stream.numbered) == len(stream.leaves) == 1
        stream.is_one_exact = is_one and not (stream.definition.log or stream.grids[0][0])
        size_bytes = stream.form_bytes + sum(len(leaf) for leaf in stream.leaves if type(leaf) is str)
        self._bytes += size_bytes - stream.size_bytes
        stream.size_bytes = size_bytes
        if self._bytes > _LEEWAY * MAX_ALL_BYTES:
            raise BadFrame("payload")

    def _deliver(self, stream: _Stream, slot: Slot, age_ms: float, fresh: bool, passage: Passage) -> None:
        shape = stream.definition
        assert shape is not None
        if age_ms > self.lifetime_ms:
            slot.dropped["too_old"] += 1
            return
        if fresh:
            stream.fresh_seq = stream.seq
            if slot.cause is not None:
                self._slots.mark(slot, None)
        gateway, loop = slot.key
        arrival = Arrival(
            loop,
            shape.run,
            stream.step,
            passage.now_ms,
            stream.leaves if shape.x else None,
            age_ms,
            passage.size_bytes,
            None if shape.x else build(shape.form, stream.leaves),
            gateway,
            shape.event,
        )
        self._slots.deliver(slot, arrival)


def _read_leaves(stream: _Stream, reader: Reader) -> list[Any]:
    if stream.definition is None:
        raise BadFrame("payload")
    leaves, numbered, log_bits = stream.leaves.copy(), stream.numbered, stream.definition.log
    for i in numbered if log_bits or len(leaves) == 1 else reader.changed(numbered):
        grid = stream.grids[i]
        if log_bits:
            leaves[i] = reader.logarithm(log_bits)
        else:
            leaves[i] = reader.on_grid(grid, leaves[i]) if grid[0] else reader.exact()
    return leaves
