"""A code of 8 to 16 bits a component, for continuous signals.

Each component is a sign and a rounded logarithm of its magnitude, so its error is relative to its own size:
components in different units do not disturb each other, and there is no usual range to leave. The levels are
densest near 1 and thin out slowly towards 1e-18 and 1e18. Nothing is carried from frame to frame, so a lost
frame costs only itself.
"""

import math
from collections.abc import Sequence

from gotl_protocol.codecs.floats import Codec, CodecError

MIN_BITS = 8
MAX_BITS = 16
_OCTAVES = 60.0
LARGEST = 2.0**_OCTAVES
# Levels are about evenly spaced in log2 |x| within this many octaves of 1.
_EVEN_OCTAVES = 8.0
_EDGE = math.asinh(_OCTAVES / _EVEN_OCTAVES)


def payload_bytes(count: int, bits: int) -> int:
    return (count * bits + 7) // 8


def level_of(value: float, bits: int) -> int:
    """The nearest level, from -(2**(bits-1) - 1) to 2**(bits-1) - 1. Level 0 is exactly zero."""
    if not abs(value) >= 1.0 / LARGEST:
        return 0
    side = (1 << (bits - 2)) - 1
    octaves = min(math.log2(abs(value)), _OCTAVES)
    level = side + 1 + math.floor(side * math.asinh(octaves / _EVEN_OCTAVES) / _EDGE + 0.5)
    return level if value > 0.0 else -level


def value_of(level: int, bits: int) -> float:
    if level == 0:
        return 0.0
    side = (1 << (bits - 2)) - 1
    octaves = _EVEN_OCTAVES * math.sinh((abs(level) - side - 1) * _EDGE / side)
    return math.copysign(2.0**octaves, level)


class LogCodec(Codec):
    def __init__(self, bits: int) -> None:
        self.name, self.log_bits = f"log{bits}", bits

    def apply(self, values: Sequence[float]) -> Sequence[float]:
        if max(map(abs, values), default=0.0) > LARGEST:
            raise CodecError(f"x is over {LARGEST:.1e}, too large for {self.name}; scale it or use float64")
        return [value_of(level_of(value, self.log_bits), self.log_bits) for value in values]
