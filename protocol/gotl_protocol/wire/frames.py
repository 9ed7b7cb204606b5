"""The frames of a session, sealed and opened.

Counter, step and timestamp travel as their low 16 bits and the run does not travel at all, but all four
are authenticated in full. A wrong reconstruction therefore fails the tag; it never yields a wrong value.
"""

import struct
from typing import Final

from cryptography.exceptions import InvalidTag

from gotl_protocol.wire.keys import TAG_BYTES, Key

VERSION = 1
SAMPLE: Final = 0
LATE: Final = 1
SYNC: Final = 2
ACK: Final = 3
BYE: Final = 4
HELLO: Final = 5
WELCOME: Final = 6
NUDGE: Final = 7
KIND: Final = 0x07
STRETCHED: Final = 0x08
ASK: Final = 0x10

MAX_FRAME_BYTES = 116
MAX_LOOP = 0xFFFF
MAX_STEP = 2**48 - 1
MAX_RUN = 2**31 - 1
TICKS_PER_MS = 4
HALF_RANGE = 2**15

HEADER = struct.Struct("<BHH")  # version, flags and kind; loop; counter
MIN_FRAME_BYTES = HEADER.size + TAG_BYTES
_SAMPLE_HEADER = struct.Struct("<BHHHH")  # and then step, stamp
_SYNC_HEADER = struct.Struct("<BHHH")  # and then stamp
_SYNC_BODY = struct.Struct("<IIHe")  # run, step (low 32 and high 16 bits), least round trip in ms
_NONCE = struct.Struct("<BQ")
_IN_FULL = struct.Struct("<IQq")  # run, step, stamp
_AGE = struct.Struct("<e")  # in seconds, so that it reaches 18 hours
_BITMAP = struct.Struct("<I")
_FLOAT16_MAX = 65504.0
_LOW = 0xFFFF
# A frame can be much later than expected, but earlier only by the error in the clock offset.
_STAMP_AHEAD_TICKS = 2000 * TICKS_PER_MS

SAMPLE_OVERHEAD_BYTES = _SAMPLE_HEADER.size + TAG_BYTES
ACK_BYTES = HEADER.size + _BITMAP.size + TAG_BYTES
SYNC_BYTES = _SYNC_HEADER.size + _SYNC_BODY.size + TAG_BYTES


class BadFrame(ValueError):
    """The peer, or someone else, sent bytes that are not a valid frame. The message names the counter."""


def header(kind: int, loop: int, counter: int) -> bytes:
    return HEADER.pack(VERSION << 5 | kind, loop, counter & _LOW)


def parse_header(frame: bytes) -> tuple[int, int, int]:
    """Kind, loop and low counter. Nothing is authenticated yet."""
    if not MIN_FRAME_BYTES <= len(frame) <= MAX_FRAME_BYTES:
        raise BadFrame("malformed")
    first, loop, counter = HEADER.unpack_from(frame)
    if first >> 5 != VERSION:
        raise BadFrame("version")
    return first & KIND, loop, counter


def widen(low: int, near: int, ahead: int = HALF_RANGE) -> int:
    """The latest number that ends in `low` and is at most `ahead` above `near`."""
    top = near + ahead
    return top - ((top - low) & _LOW)


def ticks(time_ms: float) -> int:
    return round(time_ms * TICKS_PER_MS)


def nonce(kind: int, counter: int) -> bytes:
    return _NONCE.pack(kind, counter)


class Channel:
    """One session's keys. The sensor seals what the receiver opens, and the other way round for ACKs.

    Callers use each counter once for a kind of frame, which is what keeps nonces from repeating.
    An `open_` method returns None for a frame that is not this session's.
    """

    def __init__(self, key: Key, loop: int, sensor_random: bytes, receiver_random: bytes) -> None:
        self.key = key
        self.stretched = False  # what the frames sealed next say of the heartbeat
        self._loop = loop
        self._up = key.cipher(b"sensor to receiver", sensor_random + receiver_random)
        self._down = key.cipher(b"receiver to sensor", sensor_random + receiver_random)

    def seal_sample(
        self, counter: int, ask: bool, run: int, step: int, stamp: int, payload: bytes, age_ms: float | None
    ) -> bytes:
        """With `age_ms` the frame is LATE, and `stamp` is the time of sending, not of the sample."""
        kind = SAMPLE
        if age_ms is not None:
            kind = LATE
            payload = _AGE.pack(min(age_ms / 1000, _FLOAT16_MAX)) + payload
        first = VERSION << 5 | kind | (ASK if ask else 0) | (STRETCHED if self.stretched else 0)
        head = _SAMPLE_HEADER.pack(first, self._loop, counter & _LOW, step & _LOW, stamp & _LOW)
        in_full = _IN_FULL.pack(run, step, stamp)
        return head + self._up.encrypt(_NONCE.pack(kind, counter), payload, head + in_full)

    def open_sample(
        self, frame: bytes, counter: int, run: int, near_step: int, near_stamp: int
    ) -> tuple[int, int, float, bytes] | None:
        """Step, stamp, age in ms at that stamp, and payload."""
        first, _, _, step, stamp = _SAMPLE_HEADER.unpack_from(frame)
        step = widen(step, near_step)
        stamp = widen(stamp, near_stamp, _STAMP_AHEAD_TICKS)
        if step < 0:
            return None
        kind = first & KIND
        bound = frame[: _SAMPLE_HEADER.size] + _IN_FULL.pack(run, step, stamp)
        try:
            payload = self._up.decrypt(_NONCE.pack(kind, counter), frame[_SAMPLE_HEADER.size :], bound)
        except InvalidTag:
            return None
        if kind == SAMPLE:
            return step, stamp, 0.0, payload
        if len(payload) < _AGE.size or not 0 <= (age_s := _AGE.unpack_from(payload)[0]) <= _FLOAT16_MAX:
            return None
        return step, stamp, 1000 * age_s, payload[_AGE.size :]

    def seal_sync(
        self, counter: int, ask: bool, run: int, step: int, stamp: int, least_rtt_ms: float
    ) -> bytes:
        first = VERSION << 5 | SYNC | (ASK if ask else 0) | (STRETCHED if self.stretched else 0)
        head = _SYNC_HEADER.pack(first, self._loop, counter & _LOW, stamp & _LOW)
        body = _SYNC_BODY.pack(run, step & 0xFFFFFFFF, step >> 32, min(least_rtt_ms, _FLOAT16_MAX))
        return head + self._up.encrypt(nonce(SYNC, counter), body, head + _IN_FULL.pack(0, 0, stamp))

    def open_sync(self, frame: bytes, counter: int, near_stamp: int) -> tuple[int, int, int, float] | None:
        """Run, step, stamp and the least round trip in ms."""
        stamp = widen(_SYNC_HEADER.unpack_from(frame)[3], near_stamp, _STAMP_AHEAD_TICKS)
        bound = frame[: _SYNC_HEADER.size] + _IN_FULL.pack(0, 0, stamp)
        try:
            body = self._up.decrypt(nonce(SYNC, counter), frame[_SYNC_HEADER.size :], bound)
            run, step_low, step_high, rtt_ms = _SYNC_BODY.unpack(body)
        except (InvalidTag, struct.error):
            return None
        return (run, step_high << 32 | step_low, stamp, rtt_ms) if 0 <= rtt_ms <= _FLOAT16_MAX else None

    def seal_bye(self, counter: int) -> bytes:
        head = header(BYE, self._loop, counter)
        return head + self._up.encrypt(nonce(BYE, counter), b"", head)

    def is_bye(self, frame: bytes, counter: int) -> bool:
        try:
            self._up.decrypt(nonce(BYE, counter), frame[HEADER.size :], frame[: HEADER.size])
        except InvalidTag:
            return False
        return True

    def seal_ack(self, counter: int, bitmap: int) -> bytes:
        head = header(ACK, self._loop, counter)
        return head + self._down.encrypt(_NONCE.pack(ACK, counter), _BITMAP.pack(bitmap), head)

    def open_ack(self, frame: bytes, counter: int) -> int | None:
        """The bitmap of the 32 frames before `counter`."""
        try:
            body = self._down.decrypt(_NONCE.pack(ACK, counter), frame[HEADER.size :], frame[: HEADER.size])
            bitmap: int = _BITMAP.unpack(body)[0]
        except (InvalidTag, struct.error):
            return None
        return bitmap


def nudge(key: Key, frame: bytes) -> bytes:
    """Says "I have no session for `frame`". It fits that frame only, so it cannot be replayed later."""
    _, loop, counter = HEADER.unpack_from(frame)
    return header(NUDGE, loop, counter) + key.nudge_tag(frame)
