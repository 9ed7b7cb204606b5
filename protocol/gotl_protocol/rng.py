"""Seeded random numbers that come out the same in Python and compiled. Not for keys."""

import math
from dataclasses import dataclass

_WORD = 0xFFFFFFFF
# Multiply-with-carry: this multiplier gives a period near 2**62 and keeps every product within 63 bits.
_MULTIPLIER = 2083801278


@dataclass(slots=True)
class Rng:
    state: int = 1


def reseed(rng: Rng, seed: int, stream: int) -> None:
    """Start one of the independent streams of `seed`."""
    # The generator is linear, so neighbouring seeds would give related streams if they were not scrambled.
    low = _scramble(_scramble(seed & _WORD) ^ (stream & _WORD))
    carry = _scramble(_scramble(low ^ ((seed >> 32) & _WORD)) + (stream & _WORD) + 1)
    rng.state = ((1 + carry % (_MULTIPLIER - 2)) << 32) | low


def uniform(rng: Rng) -> float:
    """A number strictly between 0 and 1."""
    rng.state = _MULTIPLIER * (rng.state & _WORD) + (rng.state >> 32)
    return ((rng.state & _WORD) + 0.5) * 2.0**-32


def exponential(rng: Rng) -> float:
    return -math.log(uniform(rng))


def normal(rng: Rng) -> float:
    while True:
        a = 2.0 * uniform(rng) - 1.0
        b = 2.0 * uniform(rng) - 1.0
        square = a * a + b * b
        if square < 1.0:
            return a * math.sqrt(-2.0 * math.log(square) / square)


def _scramble(word: int) -> int:
    for _ in range(3):
        word = (((word & _WORD) ^ ((word & _WORD) >> 16)) * 0x45D9F3B + 0x3779B9) & _WORD
    return word ^ (word >> 16)
