"""Reads the bits that `gotl_protocol.wire.records` writes. Anything else raises `BadFrame`."""

import math
import struct
from collections.abc import Iterator

from gotl_protocol.codecs.log import value_of
from gotl_protocol.wire.frames import BadFrame
from gotl_protocol.wire.records import (
    DECIMAL,
    DECIMAL_PLACES,
    QUARTERS_PER_MS,
    SINGLE,
    STEP_BITS,
    WHOLE,
    Writer,
    level_on,
)

_DOUBLE = struct.Struct(">d")
_LONGEST_NUMBER_BITS = 64
_LOW_BITS = {"100": 0, "101": 1, "110": 2, "111": 3}

Grid = tuple[float, float, bool]
"""A component's grain and per, and whether it is an integer."""


def to_bytes(writer: Writer) -> bytes:
    """The bits, filled up with zeros, and then the full floats from the last to the first."""
    length, count = (writer.bits + 7) // 8, writer.double_count
    bits = (writer.word << 8 * length - writer.bits).to_bytes(length)
    return bits + struct.pack(f">{count}d", *writer.doubles[count - 1 :: -1]) if count else bits


class Reader:
    __slots__ = ("_at", "_bits", "_data", "_end", "index", "low_step", "step_mask", "waited_ms")

    def __init__(self, data: bytes) -> None:
        self._data = data
        # As text, where `find` and `int` do the work of a loop over the bits.
        self._bits = bin(int.from_bytes(b"\x01" + data))[3:]
        self._at, self._end = 0, len(self._bits)
        self.index = -1
        self.step_mask = self.low_step = 0
        self.waited_ms = 0.0

    def next_record(self) -> bool:
        """Read a record's head into the fields. False at the end."""
        if self.step_mask and self._bits.startswith("11", self._at, self._end):  # the next loop, "as before"
            self._at += 2
            self.index += 1
            return True
        if self._bits.find("1", self._at, self._end) < 0:
            return False
        self.index += self._gamma()
        if not self.take(1):
            step_bits = STEP_BITS[self.take(2)]
            self.low_step, self.step_mask = self.take(step_bits), (1 << step_bits) - 1
            self.waited_ms = (self._gamma() - 1) / QUARTERS_PER_MS
        elif not self.step_mask:
            raise BadFrame("payload")
        return True

    def changed(self, components: list[int]) -> Iterator[int]:
        """Each has a bit that says whether its number follows. Read that before asking for the next."""
        bits = self._bits
        for component in components:
            at = self._at
            if at >= self._end:
                raise BadFrame("payload")
            self._at = at + 1
            if bits[at] == "1":
                yield component

    def take(self, bits: int) -> int:
        start = self._at
        self._at = start + bits
        if self._at > self._end:
            raise BadFrame("payload")
        return int(self._bits[start : self._at], 2)

    def logarithm(self, bits: int) -> float:
        half = 1 << bits - 1
        level = (self.take(bits) + half) % (2 * half) - half
        return value_of(level, bits)

    def on_grid(self, grid: Grid, held: float) -> float:
        """A rounded number, which is near the one `held`."""
        grain, per, whole = grid
        width = self._rice()
        if not width:
            number = self.exact()
        else:
            try:
                near, half = level_on(held, grain, per), 1 << width - 1
            except OverflowError:
                raise BadFrame("payload") from None
            number = (near + (self.take(width) - near + half) % (2 * half) - half) * grain / per
        return int(number) if whole and abs(number) < 2**63 else number

    def exact(self) -> float:
        at = self._at
        if at + 64 < self._end and self._bits[at] == "0":
            self._at = at + 1
            self._end -= 64
            number: float = _DOUBLE.unpack_from(self._data, self._end >> 3)[0]
            if math.isfinite(number):
                return number
        elif (form := self.take(3) - 4) == WHOLE:
            if (whole := self._signed()) >= -(2**63):
                return whole
        elif form == DECIMAL:
            if (places := self._rice()) <= DECIMAL_PLACES:
                return self._signed() / 10.0**places
        elif form == SINGLE:
            negative, exponent = self.take(1), self.take(8) - 128
            return math.ldexp((self.take(23) + (1 << 23)) * (-1.0 if negative else 1.0), exponent - 24)
        raise BadFrame("payload")

    def _gamma(self) -> int:
        zeros = self._bits.find("1", self._at, self._at + _LONGEST_NUMBER_BITS) - self._at
        if zeros < 0:
            raise BadFrame("payload")
        self._at += zeros
        return self.take(zeros + 1)

    def _rice(self) -> int:
        start, bits = self._at, self._bits
        one = bits.find("1", start, self._end - 2)
        self._at = one + 3
        if one < 0 or (number := 4 * (one - start) + _LOW_BITS[bits[one : one + 3]]) > _LONGEST_NUMBER_BITS:
            raise BadFrame("payload")
        return number

    def _signed(self) -> int:
        width = self._rice()
        if not width:
            return 0
        field, top = self.take(width), 1 << width - 1
        return -field if field >= top else field + top
