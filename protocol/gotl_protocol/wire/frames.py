"""The frames of a session, sealed and opened, and the sections inside them.

Counter and stamp travel as their low 16 bits, but are authenticated in full. A wrong reconstruction
therefore fails the tag; it never yields a wrong value.
"""

import math
import struct
from typing import Final, NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESCCM

from gotl_protocol.wire.records import QUARTERS_PER_MS
from gotl_protocol.wire.sizes import FRAME_BYTES, HEADER_BYTES, TAG_BYTES

VERSION = 2
# The kinds of frame. One of an unknown kind is counted and ignored.
DATA: Final = 0
HELLO: Final = 1
WELCOME: Final = 2
NUDGE: Final = 3
# The kinds of section. One of an unknown kind is skipped, and so are bytes after a section's known fields.
REPORT: Final = 0
PIECE: Final = 1
EARLY: Final = 2
BYE: Final = 3
STUCK: Final = 4
"""The sender has news that it cannot send, so this frame vouches for no loop."""

_KIND: Final = 0x07
_SECTIONS: Final = 0x08
_ASK: Final = 0x10
_MORE: Final = 0x80
_HEADER = struct.Struct("<BHHH")  # version, flags and kind; session; counter; stamp
_NONCE = struct.Struct("<4xQ")
_STAMP = struct.Struct("<q")
LONGEST_HELD_MS = 255 / QUARTERS_PER_MS
_REPORT = struct.Struct("<HIHB")  # counter, bitmap, arrival, time held
_LOW = 0xFFFF
# A frame can be much later than expected, but earlier only by the error in the clock offset.
_EARLY_QUARTERS = 2000 * QUARTERS_PER_MS


class BadFrame(ValueError):
    """The peer, or someone else, sent bytes that are not a valid frame. The message names the counter."""


class Opened(NamedTuple):
    seq: int
    asks: bool
    sent_ms: float
    """On our clock, as well as the sender can tell, erring early."""
    sections: list[tuple[int, bytes]]
    records: bytes
    size_bytes: int


def first_byte(kind: int) -> bytes:
    return bytes([VERSION << 5 | kind])


def kind_of(frame: bytes) -> int:
    """Nothing is authenticated yet."""
    if len(frame) < 1 + TAG_BYTES // 2:
        raise BadFrame("malformed")
    if frame[0] >> 5 != VERSION:
        raise BadFrame("version")
    return frame[0] & _KIND


def is_version_1(frame: bytes) -> bool:
    """Whether it has the looks of that version's handshake, which such a sensor repeats."""
    return len(frame) == 75 and frame[0] == 0x25


def session_of(frame: bytes) -> int:
    return int.from_bytes(frame[1:3], "little")


def nudge(frame: bytes) -> bytes:
    """Says "I have no session for `frame`". Only someone who saw that frame can make it."""
    return first_byte(NUDGE) + frame[-TAG_BYTES:]


def quarters(time_ms: float) -> int:
    return math.floor(time_ms * QUARTERS_PER_MS)


def widen(low: int, top: int) -> int:
    """The largest number up to `top` that ends in the 16 bits `low`."""
    return top - ((top - low) & _LOW)


class Channel:
    """The keys from one handshake. Each end uses a counter once, which is what keeps nonces from repeating."""

    def __init__(self, session_id: int, key_id: bytes, sending: bytes, receiving: bytes) -> None:
        self.id = session_id
        self.key_id = key_id
        self._sending = AESCCM(sending, TAG_BYTES)
        self._receiving = AESCCM(receiving, TAG_BYTES)

    def seal(self, seq: int, ask: bool, far_ms: float, sections: list[bytes], records: bytes) -> bytes:
        stamp = quarters(far_ms)
        first = VERSION << 5 | DATA | (_ASK if ask else 0) | (_SECTIONS if sections else 0)
        head = _HEADER.pack(first, self.id, seq & _LOW, stamp & _LOW)
        if sections:
            records = b"".join(
                [*(bytes([s[0] | _MORE]) + s[1:] for s in sections[:-1]), sections[-1], records]
            )
        return head + self._sending.encrypt(_NONCE.pack(seq), records, head + _STAMP.pack(stamp))

    def open(self, frame: bytes, newest_seq: int, now_ms: float) -> Opened:
        if len(frame) < FRAME_BYTES:
            raise BadFrame("malformed")
        first, _, low_seq, low_stamp = _HEADER.unpack_from(frame)
        # Far more frames can be lost in a row than can overtake one.
        seq = widen(low_seq, max(newest_seq + _LOW - 1024, _LOW))
        stamp = widen(low_stamp, quarters(now_ms) + _EARLY_QUARTERS)
        try:
            body = self._receiving.decrypt(
                _NONCE.pack(seq), frame[HEADER_BYTES:], frame[:HEADER_BYTES] + _STAMP.pack(stamp)
            )
        except InvalidTag:
            raise BadFrame("unauthentic") from None
        sections, at, more = [], 0, first & _SECTIONS
        while more:
            length, start = read_varint(body, at + 1)
            if start + length > len(body):
                raise BadFrame("payload")
            sections.append((body[at] & ~_MORE, body[start : start + length]))
            more, at = body[at] & _MORE, start + length
        return Opened(seq, bool(first & _ASK), stamp / QUARTERS_PER_MS, sections, body[at:], len(frame))


def section(kind: int, body: bytes) -> bytes:
    return bytes([kind]) + varint(len(body)) + body


def report(seq: int, bitmap: int, arrival_ms: float, held_ms: float) -> bytes:
    held = quarters(min(max(held_ms, 0.0), LONGEST_HELD_MS))
    return section(REPORT, _REPORT.pack(seq & _LOW, bitmap, quarters(arrival_ms) & _LOW, held))


def read_report(body: bytes, newest_seq: int) -> tuple[int, int, int, float]:
    """The counter, the bitmap, the low bits of the arrival for `arrival_of`, and the time held in ms."""
    if len(body) < _REPORT.size:
        raise BadFrame("payload")
    low_seq, bitmap, low_arrival, held = _REPORT.unpack_from(body)
    return widen(low_seq, newest_seq), bitmap, low_arrival, held / QUARTERS_PER_MS


def arrival_of(low: int, far_sent_ms: float) -> float:
    return widen(low, quarters(far_sent_ms) + _LOW - _EARLY_QUARTERS) / QUARTERS_PER_MS


def varint(number: int) -> bytes:
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    out.append(number)
    return bytes(out)


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    """The number, and where the next field begins."""
    number = 0
    for count, byte in enumerate(data[at : at + 9]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, at + count + 1
    raise BadFrame("payload")
