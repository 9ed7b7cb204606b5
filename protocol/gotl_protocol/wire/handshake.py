"""HELLO and WELCOME: the two Noise messages, what they carry, and their way through small frames."""

import struct
from collections.abc import Callable, Hashable
from typing import NamedTuple

from gotl_protocol.wire.frames import BadFrame, first_byte
from gotl_protocol.wire.sizes import MIN_FRAME_BYTES

RandomBytes = Callable[[int], bytes]
"""Must be fit for keys."""

PROLOGUE = b"gotl 2"
BOOT_ID_BYTES = 8
NO_SESSION = bytes(4)
CAPABILITIES = 0
"""A bit for each optional feature. An end uses one only if both have set its bit."""

_PART = struct.Struct("<HB")  # attempt; this part's number in the high four bits, and the count in the low
_HELLO = struct.Struct(f"<{BOOT_ID_BYTES}s4sdHB")
_WELCOME = struct.Struct("<H4sdHB")
_MOST_UNFINISHED = 256
_LARGEST_CLOCK_MS = 1e15


class Hello(NamedTuple):
    boot_id: bytes
    lineage: bytes
    """Of the session to go on with under new keys, or `NO_SESSION`."""
    clock_ms: float
    max_frame_bytes: int
    capabilities: int = CAPABILITIES

    def pack(self) -> bytes:
        return _HELLO.pack(*self)


class Welcome(NamedTuple):
    session_id: int
    lineage: bytes
    """The HELLO's if that session goes on, and otherwise a new one."""
    clock_ms: float
    max_frame_bytes: int
    capabilities: int = CAPABILITIES

    def pack(self) -> bytes:
        return _WELCOME.pack(*self)


def read_hello(payload: bytes) -> Hello:
    return Hello(*_unpack(_HELLO, payload))  # type: ignore[arg-type]


def read_welcome(payload: bytes) -> Welcome:
    return Welcome(*_unpack(_WELCOME, payload))  # type: ignore[arg-type]


def _unpack(layout: struct.Struct, payload: bytes) -> tuple[object, ...]:
    """Bytes after the known fields are a later version's."""
    if len(payload) < layout.size:
        raise BadFrame("malformed")
    fields = layout.unpack_from(payload)
    if not (abs(fields[2]) < _LARGEST_CLOCK_MS and fields[3] >= MIN_FRAME_BYTES):
        raise BadFrame("malformed")
    return fields


def cut(kind: int, attempt: int, message: bytes, max_frame_bytes: int) -> list[bytes]:
    size = max_frame_bytes - 1 - _PART.size
    parts = [message[at : at + size] for at in range(0, len(message), size)]
    return [
        first_byte(kind) + _PART.pack(attempt, i << 4 | len(parts)) + part for i, part in enumerate(parts)
    ]


class Joiner:
    """Puts handshake messages together again."""

    def __init__(self) -> None:
        self._unfinished: dict[tuple[Hashable, int, int], dict[int, bytes]] = {}

    def take(self, frame: bytes, peer: Hashable) -> tuple[int, bytes] | None:
        """The attempt and the message, once it is whole."""
        attempt, place = _PART.unpack_from(frame, 1)
        number, count = divmod(place, 16)
        if number >= count:
            raise BadFrame("malformed")
        key = peer, attempt, count
        parts = self._unfinished.pop(key, {})
        parts[number] = frame[1 + _PART.size :]
        if len(parts) == count:
            return attempt, b"".join(parts[i] for i in range(count))
        self._unfinished[key] = parts
        if len(self._unfinished) > _MOST_UNFINISHED:
            del self._unfinished[next(iter(self._unfinished))]
        return None
