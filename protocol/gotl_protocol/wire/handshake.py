"""HELLO and WELCOME: both ends contribute a fresh random, from which a session's keys are derived."""

import struct
from enum import IntEnum
from typing import NamedTuple

from cryptography.exceptions import InvalidTag

from gotl_protocol.codecs.floats import CODEC_ID_BYTES
from gotl_protocol.wire.frames import HEADER, HELLO, WELCOME, BadFrame, header, nonce
from gotl_protocol.wire.keys import TAG_BYTES, Key

RANDOM_BYTES = 12
BOOT_ID_BYTES = 8
_KEY_ID_END = HEADER.size + 4
_HELLO_CLEAR = _KEY_ID_END + RANDOM_BYTES
_HELLO_BODY = struct.Struct(f"<{BOOT_ID_BYTES}sIQQqH{CODEC_ID_BYTES}s")
_WELCOME_CLEAR = HEADER.size + RANDOM_BYTES
_MAX_NUMBER = 2**62


class Verdict(IntEnum):
    ACCEPTED = 0
    """The receiver has heard nothing from this sensor process."""
    RESUMED = 1
    LOOP_IN_USE = 2
    CODEC_MISMATCH = 3


class Hello(NamedTuple):
    boot_id: bytes
    run: int
    step: int
    counter: int
    stamp: int
    heartbeat_ms: int
    codec_id: bytes


def seal_hello(key: Key, loop: int, random: bytes, attempt: int, hello: Hello) -> bytes:
    clear = header(HELLO, loop, attempt) + key.id + random
    return clear + key.cipher(b"hello", random).encrypt(
        nonce(HELLO, attempt), _HELLO_BODY.pack(*hello), clear
    )


def peek_hello(frame: bytes) -> tuple[bytes, bytes]:
    """Key id and the sensor's random."""
    if len(frame) != _HELLO_CLEAR + _HELLO_BODY.size + TAG_BYTES:
        raise BadFrame("malformed")
    return frame[HEADER.size : _KEY_ID_END], frame[_KEY_ID_END:_HELLO_CLEAR]


def open_hello(key: Key, frame: bytes, random: bytes, attempt: int) -> Hello:
    cipher = key.cipher(b"hello", random)
    try:
        body = cipher.decrypt(nonce(HELLO, attempt), frame[_HELLO_CLEAR:], frame[:_HELLO_CLEAR])
    except InvalidTag:
        raise BadFrame("unauthentic") from None
    hello = Hello(*_HELLO_BODY.unpack(body))
    if max(hello.step, hello.counter, abs(hello.stamp)) > _MAX_NUMBER:
        raise BadFrame("malformed")
    return hello


def seal_welcome(
    key: Key, loop: int, sensor_random: bytes, receiver_random: bytes, attempt: int, verdict: Verdict
) -> bytes:
    """One `receiver_random` goes with one verdict: another would repeat the nonce."""
    clear = header(WELCOME, loop, attempt) + receiver_random
    cipher = key.cipher(b"welcome", sensor_random + receiver_random)
    return clear + cipher.encrypt(nonce(WELCOME, attempt), bytes([verdict]), clear)


def open_welcome(key: Key, frame: bytes, sensor_random: bytes, attempt: int) -> tuple[bytes, Verdict] | None:
    """The receiver's random and verdict, or None if the frame does not answer `sensor_random`."""
    random = frame[HEADER.size : _WELCOME_CLEAR]
    cipher = key.cipher(b"welcome", sensor_random + random)
    try:
        (verdict,) = cipher.decrypt(nonce(WELCOME, attempt), frame[_WELCOME_CLEAR:], frame[:_WELCOME_CLEAR])
        return random, Verdict(verdict)
    except (InvalidTag, ValueError):
        return None
