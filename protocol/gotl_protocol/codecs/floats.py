"""Codecs turn a sample's values into a frame's payload and back."""

import math
import struct
from collections.abc import Sequence
from typing import Protocol

MAX_PAYLOAD_BYTES = 97
CODEC_ID_BYTES = 8


class CodecError(ValueError):
    """Values that a codec cannot carry, or a payload that it did not write. The message goes to the app."""


class Codec(Protocol):
    """Frames get lost, so a codec keeps no state: each payload decodes by itself."""

    @property
    def name(self) -> str:
        """What status and logs call it."""

    @property
    def id(self) -> bytes:
        """`CODEC_ID_BYTES` that differ whenever the meaning of a payload does. The handshake compares them."""

    @property
    def max_length(self) -> int:
        """The most components that fit in `MAX_PAYLOAD_BYTES`."""

    def encode(self, values: Sequence[float]) -> bytes:
        """Pack 1 to `max_length` finite values, or raise `CodecError`."""

    def decode(self, payload: bytes) -> Sequence[float]:
        """Unpack finite values, or raise `CodecError`."""


class FloatCodec:
    """IEEE 754 numbers, little-endian, one after another."""

    def __init__(self, name: str, letter: str) -> None:
        self.name = name
        self.id = name.encode().ljust(CODEC_ID_BYTES, b"\0")
        self.max_length = MAX_PAYLOAD_BYTES // struct.calcsize(letter)
        self._by_length = {n: struct.Struct(f"<{n}{letter}") for n in range(1, self.max_length + 1)}
        self._by_size = {layout.size: layout for layout in self._by_length.values()}

    def encode(self, values: Sequence[float]) -> bytes:
        try:
            return self._by_length[len(values)].pack(*values)
        except KeyError:
            raise CodecError(
                f"x has {len(values)} components, but a {self.name} frame holds 1 to {self.max_length}"
            ) from None
        except OverflowError:
            raise CodecError(f"x is too large for {self.name}; scale it or use the float64 codec") from None

    def decode(self, payload: bytes) -> Sequence[float]:
        layout = self._by_size.get(len(payload))
        if layout is None or not all(map(math.isfinite, values := layout.unpack(payload))):
            raise CodecError(f"the payload is not a list of finite {self.name} values")
        return values


FLOAT64 = FloatCodec("float64", "d")
FLOAT32 = FloatCodec("float32", "f")
