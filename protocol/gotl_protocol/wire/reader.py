"""Reads the bits that `gotl_protocol.wire.records` writes. Anything else raises `BadFrame`."""

import math
import struct

from gotl_protocol.codecs.log import value_of
from gotl_protocol.wire.frames import BadFrame
from gotl_protocol.wire.records import DECIMAL, DECIMAL_PLACES, SINGLE, STEP_BITS, WHOLE, Writer, level_on

_DOUBLE = struct.Struct(">d")
_LONGEST_NUMBER_BITS = 64

Grid = tuple[float, float, bool]
"""A component's grain and per, and whether it is an integer."""


def to_bytes(writer: Writer) -> bytes:
    """The bits, filled up with zeros, and then the full floats from the last to the first."""
    length, count = (writer.bits + 7) // 8, writer.double_count
    bits = (writer.word << 8 * length - writer.bits).to_bytes(length)
    return bits + struct.pack(f">{count}d", *writer.doubles[count - 1 :: -1]) if count else bits


class Reader:
    __slots__ = ("_at", "_bits", "_data", "_end", "age_ticks", "index", "low_step", "step_bits")

    def __init__(self, data: bytes) -> None:
        self._data = data
        # As text, where `find` and `int` do the work of a loop over the bits.
        self._bits = bin(int.from_bytes(b"\x01" + data))[3:]
        self._at, self._end = 0, len(self._bits)
        self.index = -1
        self.step_bits = self.low_step = self.age_ticks = 0

    def next_record(self) -> bool:
        """Read a record's head into the fields. False at the end."""
        if self.step_bits and self._bits.startswith(
            "11", self._at, self._end
        ):  # the next loop, and "as before"
            self._at += 2
            self.index += 1
            return True
        if self._bits.find("1", self._at, self._end) < 0:
            return False
        self.index += self._gamma()
        if not self.flag():
            self.step_bits = STEP_BITS[self.take(2)]
            self.low_step = self.take(self.step_bits)
            self.age_ticks = self._gamma() - 1
        elif not self.step_bits:
            raise BadFrame("payload")
        return True

    def flag(self) -> bool:
        at = self._at
        if at >= self._end:
            raise BadFrame("payload")
        self._at = at + 1
        return self._bits[at] == "1"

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
        if not self.flag():
            self._end -= 64
            number: float = (
                _DOUBLE.unpack_from(self._data, self._end // 8)[0] if self._at <= self._end else math.nan
            )
            if math.isfinite(number):
                return number
        elif (form := self.take(2)) == WHOLE:
            if (whole := self._signed()) >= -(2**63):
                return whole
        elif form == DECIMAL:
            if (places := self._rice()) <= DECIMAL_PLACES:
                return self._signed() / 10.0**places
        elif form == SINGLE:
            negative, exponent = self.take(1), self.take(8) - 128
            return math.ldexp((self.take(23) + (1 << 23)) * (-1.0 if negative else 1.0), exponent - 24)
        raise BadFrame("payload")

    def _zeros(self) -> int:
        zeros = self._bits.find("1", self._at, self._at + _LONGEST_NUMBER_BITS) - self._at
        if zeros < 0:
            raise BadFrame("payload")
        self._at += zeros
        return zeros

    def _gamma(self) -> int:
        return self.take(self._zeros() + 1)

    def _rice(self) -> int:
        number = 4 * self._zeros() + self.take(3) - 4
        if number > _LONGEST_NUMBER_BITS:
            raise BadFrame("payload")
        return number

    def _signed(self) -> int:
        width = self._rice()
        if not width:
            return 0
        field, top = self.take(width), 1 << width - 1
        return -field if field >= top else field + top
