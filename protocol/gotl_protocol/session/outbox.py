"""The messages that must arrive: cut into pieces, sent by turns, and repeated until they are confirmed."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from gotl_protocol.path.flight import FRAMES
from gotl_protocol.path.path import Path, open_at_ms, room_bytes
from gotl_protocol.session.clock import FarClock
from gotl_protocol.wire.frames import PIECE, section, varint
from gotl_protocol.wire.messages import FLAG_BITS, LAST, VOUCHED
from gotl_protocol.wire.records import QUARTERS_PER_MS
from gotl_protocol.wire.sizes import FRAME_BYTES

MAX_UNFINISHED_BYTES = 2 * 2**20
"""No message is begun while those begun and not confirmed are this long, which bounds the far end's buffers."""

_AGE_BYTES = 6  # room for a piece's age to grow to decades
_LEAST_PIECE_BYTES = 8
_CAPPED_WAIT_MS = 10.0
# A short message is sent several times in a row on a lossy link, until this few would need a round trip more.
_RESIDUAL_LOSS = 0.002
_MOST_COPIES = 4
_COPIED_BYTES = 120
_FEW_STREAMS = 8
_LEAST_COPY_GAP_MS = 3.0


class Message(Protocol):
    taken_ms: float
    urgent: bool

    def encode(self) -> bytes:
        """Called when its turn comes, and in the stream's order."""

    def may_go(self, now_ms: float) -> bool:
        """Asked before each of its pieces is sent."""

    def vouches(self, now_ms: float) -> bool:
        """Whether it has the newest sample of a loop that is to be trusted."""

    def on_sent(self) -> None:
        """Each of its pieces has been sent once."""

    def on_confirmed(self, age_ms: float, now_ms: float) -> None:
        """It has arrived, and so have all before it. The far end found it `age_ms` old at most."""


@dataclass(slots=True, eq=False)
class _Begun:
    message: Message
    number: int
    data: bytes
    cut_bytes: int = 0
    pieces: int = 0
    unconfirmed: int = 0
    far_taken_ms: float = math.inf  # the earliest that the far end may think it was


@dataclass(slots=True, eq=False)
class _Piece:
    stream: "Stream"
    begun: _Begun
    number: int
    data: bytes
    last: bool
    confirmed: bool = False
    queued: bool = False
    sends: int = 0
    flying: int = 0


@dataclass(slots=True, eq=False)
class Stream:
    id: int
    numbered: int = 0  # messages begun in this session
    queued: deque[Message] = field(default_factory=deque)
    begun: deque[_Begun] = field(default_factory=deque)
    again: deque[_Piece] = field(default_factory=deque)
    listed: bool = False

    @property
    def is_sent(self) -> bool:
        return not self.queued and not (self.begun and self.begun[-1].cut_bytes < len(self.begun[-1].data))

    @property
    def last(self) -> Message | None:
        return self.queued[-1] if self.queued else self.begun[-1].message if self.begun else None

    def __len__(self) -> int:
        return len(self.queued) + len(self.begun)


class Outbox:
    def __init__(self, path: Path, clock: FarClock) -> None:
        self.reported_ms = -math.inf
        """When the far end made its last report, on its own clock."""
        self.is_crowding = False
        """Whether messages are using up their share of a full link."""
        self._path = path
        self._clock = clock
        self._urgent: deque[Stream] = deque()
        self._ordinary: deque[Stream] = deque()
        self._resting: list[Stream] = []
        self._wake_ms = math.inf
        self._copies: deque[tuple[float, _Piece]] = deque()
        # Copies that wait for a frame that goes anyway, since in one of their own they would be half header.
        self._riders: deque[tuple[float, _Piece]] = deque()
        self._filling: list[_Piece] = []
        self._flying: dict[int, list[_Piece]] = {}
        self._doubted: dict[int, list[_Piece]] = {}
        self._unfinished_bytes = 0
        self._owed_ms = math.inf

    @property
    def is_idle(self) -> bool:
        return not (self._urgent or self._ordinary or self._resting or self._copies or self._riders)

    def owed_since_ms(self, now_ms: float) -> float:
        """Since when messages have been waiting or under way, with no piece known to have arrived."""
        owed = self._urgent or self._ordinary or self._unfinished_bytes
        self._owed_ms = min(self._owed_ms, now_ms) if owed else math.inf
        return self._owed_ms

    @property
    def has_filled(self) -> bool:
        """Whether the frame being made has a piece."""
        return bool(self._filling)

    def waiting(self) -> list[Stream]:
        return [*self._urgent, *self._ordinary, *self._resting]

    def wake(self, stream: Stream) -> None:
        """Call it after adding to `stream.queued`."""
        if not stream.listed and (stream.again or not stream.is_sent):
            stream.listed = True
            # Order holds within a stream, so what stands before an event is as urgent as the event.
            last = stream.last
            (self._urgent if last and last.urgent else self._ordinary).append(stream)

    def due_ms(self, ordinary_from_ms: float, now_ms: float) -> float:
        due_ms = min(self._wake_ms, self._copies[0][0] if self._copies else math.inf)
        if self._riders:
            due_ms = min(due_ms, self._riders[0][0] + self._path.flight.least_rtt_ms / 2)
        if self._urgent:
            due_ms = min(due_ms, open_at_ms(self._path, True, now_ms))
        if self._ordinary:
            due_ms = min(due_ms, max(ordinary_from_ms, open_at_ms(self._path, False, now_ms)))
        return due_ms

    def fill(
        self, sections: list[bytes], used_bytes: int, ordinary: bool, has_records: bool, now_ms: float
    ) -> int:
        """Add the pieces that may go now, and return how many bytes they take."""
        path, before = self._path, used_bytes
        self._wake_due(now_ms)
        self._queue_copies(self._copies, 0.0, now_ms)
        goes_anyway = has_records or self._urgent or (ordinary and self._ordinary)
        self._queue_copies(self._riders, 0.0 if goes_anyway else path.flight.least_rtt_ms / 2, now_ms)
        for streams, urgent in ((self._urgent, True), (self._ordinary, False)):
            if not streams or not (urgent or ordinary) or open_at_ms(path, urgent, now_ms) > now_ms:
                continue
            room = room_bytes(path)
            while streams and (text := self._next(streams, room, used_bytes, now_ms)) is not None:
                if text:
                    sections.append(text)
                    used_bytes += len(text)
        return used_bytes - before

    def commit(self, seq: int) -> None:
        """What `fill` added has gone out as frame `seq`."""
        if self._filling:
            self._flying[seq], self._filling = self._filling, []

    def on_fate(self, seq: int, arrived: bool, now_ms: float) -> None:
        if arrived:
            for piece in self._flying.pop(seq, None) or self._doubted.pop(seq, []):
                self._owed_ms = max(self._owed_ms, self._path.flight.sent_ms[seq % FRAMES])
                self._confirm(piece, now_ms)
        elif pieces := self._flying.pop(seq, None):
            self._doubted[seq] = pieces  # its ACK may only be late
            if len(self._doubted) > FRAMES:
                del self._doubted[next(iter(self._doubted))]
            for piece in pieces:
                piece.flying -= 1
                if not piece.flying:
                    self._again(piece)

    def _wake_due(self, now_ms: float) -> None:
        if now_ms >= self._wake_ms:
            resting, self._resting, self._wake_ms = self._resting, [], math.inf
            for stream in resting:
                stream.listed = False
                self.wake(stream)

    def _queue_copies(self, copies: deque[tuple[float, _Piece]], wait_ms: float, now_ms: float) -> None:
        while copies and copies[0][0] + wait_ms <= now_ms:
            piece = copies.popleft()[1]
            # With a backlog, the link is better spent on what has not been sent at all.
            crowded = len(self._ordinary) > _FEW_STREAMS and not piece.begun.message.urgent
            if not (piece.stream.queued or crowded):
                self._again(piece)

    def _again(self, piece: _Piece) -> None:
        if not (piece.confirmed or piece.queued):
            piece.queued = True
            piece.stream.again.append(piece)
            self.wake(piece.stream)

    def _next(self, streams: deque[Stream], room: int, used_bytes: int, now_ms: float) -> bytes | None:
        """The first stream's next section; empty if it has none for now, and None if the frame is full."""
        stream = streams[0]
        while stream.again and stream.again[0].confirmed:
            stream.again.popleft()
        if stream.is_sent and not stream.again:
            stream.listed = False
            streams.popleft()
            return b""
        begun = stream.again[0].begun if stream.again else self._to_cut(stream)
        if begun is None:
            return self._rest(streams, now_ms)
        number = stream.again[0].number if stream.again else begun.pieces
        head = varint(stream.id) + varint(begun.number)
        overhead = 3 + len(head) + len(varint(number << FLAG_BITS)) + (0 if number else _AGE_BYTES)
        # A piece that is alone in its frame goes even if the path would like a shorter one.
        most = (self._path.max_frame_bytes if used_bytes == FRAME_BYTES else room) - used_bytes - overhead
        left = len(begun.data) - begun.cut_bytes
        if most < (
            len(stream.again[0].data) if stream.again else min(left, max(_LEAST_PIECE_BYTES, room // 4))
        ):
            return None
        if not begun.message.may_go(now_ms):
            return self._rest(streams, now_ms)
        size = min(most, max(room - used_bytes - overhead, _LEAST_PIECE_BYTES))
        piece = stream.again.popleft() if stream.again else self._cut(stream, begun, size)
        streams.rotate(-1)
        self._note_send(piece, now_ms)
        head += varint(number << FLAG_BITS | LAST * piece.last | VOUCHED * begun.message.vouches(now_ms))
        if not number:
            age_ms = max(now_ms - begun.message.taken_ms, 0.0)
            begun.far_taken_ms = min(begun.far_taken_ms, self._clock.read(now_ms) - age_ms - 1.0)
            head += varint(int(age_ms * QUARTERS_PER_MS + 0.5))
        return section(PIECE, head + piece.data)

    def _to_cut(self, stream: Stream) -> _Begun | None:
        if not stream.begun or stream.begun[-1].cut_bytes == len(stream.begun[-1].data):
            if self._unfinished_bytes > MAX_UNFINISHED_BYTES:
                return None
            message = stream.queued.popleft()
            stream.begun.append(_Begun(message, stream.numbered, message.encode()))
            stream.numbered += 1
            self._unfinished_bytes += len(stream.begun[-1].data)
        return stream.begun[-1]

    def _cut(self, stream: Stream, begun: _Begun, size: int) -> _Piece:
        data = begun.data[begun.cut_bytes : begun.cut_bytes + size]
        begun.cut_bytes += len(data)
        piece = _Piece(stream, begun, begun.pieces, data, begun.cut_bytes == len(begun.data))
        begun.pieces += 1
        begun.unconfirmed += 1
        if piece.last:
            begun.message.on_sent()
        return piece

    def _note_send(self, piece: _Piece, now_ms: float) -> None:
        piece.queued = False
        piece.sends += 1
        piece.flying += 1
        self._filling.append(piece)
        flight = self._path.flight
        worth_copying = len(piece.begun.data) <= _COPIED_BYTES and not self._path.contended
        most = _MOST_COPIES - self.is_crowding
        if worth_copying and piece.sends < most and flight.loss**piece.sends > _RESIDUAL_LOSS:
            rides = self.is_crowding and not (piece.begun.message.urgent and piece.sends == 1)
            copies = self._riders if rides else self._copies
            copies.append((now_ms + max(flight.least_rtt_ms / 8, _LEAST_COPY_GAP_MS), piece))

    def _rest(self, streams: deque[Stream], now_ms: float) -> bytes:
        self._resting.append(streams.popleft())
        self._wake_ms = min(self._wake_ms, now_ms + _CAPPED_WAIT_MS)
        return b""

    def _confirm(self, piece: _Piece, now_ms: float) -> None:
        if piece.confirmed:
            return
        piece.confirmed = True
        piece.begun.unconfirmed -= 1
        begun = piece.stream.begun
        while begun and not begun[0].unconfirmed and begun[0].cut_bytes == len(begun[0].data):
            done = begun.popleft()
            self._unfinished_bytes -= len(done.data)
            age_ms = max(now_ms - done.message.taken_ms, self.reported_ms - done.far_taken_ms)
            done.message.on_confirmed(age_ms, now_ms)


def abandon(stream: Stream, on_doubt: Callable[[Message], None]) -> None:
    """The session is over. Messages of which nothing was sent stay queued for the next."""
    if stream.begun and not stream.begun[-1].pieces:
        stream.queued.appendleft(stream.begun.pop().message)
    for begun in stream.begun:
        on_doubt(begun.message)
    stream.begun.clear()
    stream.again.clear()
    stream.numbered, stream.listed = 0, False
