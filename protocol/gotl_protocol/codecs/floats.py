"""A codec changes the numbers of an `x` into ones that take fewer bits on the link."""

import struct
from collections.abc import Sequence


class CodecError(ValueError):
    """Values that a codec cannot carry. The message goes to the app."""


class Codec:
    """This one leaves them exact."""

    name = "float64"
    log_bits = 0
    """If not zero, each number is a logarithm of this many bits."""
    shared = False
    """Whether the receiver's apps need the same one to make sense of what arrives."""

    def apply(self, values: Sequence[float]) -> Sequence[float]:
        """What the far end gets for these finite numbers. Raises `CodecError`."""
        return values


class _Float32(Codec):
    name = "float32"

    def apply(self, values: Sequence[float]) -> Sequence[float]:
        layout = f"<{len(values)}f"
        try:
            return struct.unpack(layout, struct.pack(layout, *values))
        except OverflowError:
            raise CodecError("x is too large for float32; scale it or use the float64 codec") from None


FLOAT64 = Codec()
FLOAT32 = _Float32()
