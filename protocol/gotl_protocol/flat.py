"""Fixed-size fields for state that both the daemon and the compiled simulator use.

Flat state is a `@dataclass(slots=True)` whose fields are `int`, `float`, `bool`, other flat state, or the
fixed-length lists made here. The daemon runs plain functions on such objects; the simulator compiles the
same functions for a record of the same layout. Those functions may read and write fields and items, but
may not resize, slice or rebind a list, and their integers must fit in 64 bits.

What runs for every sample compares by hand where `min` or `max` would do, since each call of theirs costs the
daemon as much as five comparisons.
"""

from collections.abc import Callable
from dataclasses import field
from typing import TypeVar

T = TypeVar("T")


def floats(length: int, fill: float = 0.0) -> list[float]:
    return field(default_factory=lambda: [fill] * length)


def ints(length: int, fill: int = 0) -> list[int]:
    return field(default_factory=lambda: [fill] * length)


def sort_by(items: list[int], count: int, keys: list[float]) -> None:
    """Put the first `count` items in rising order of `keys[item]`. Equal ones keep their order."""
    items[:count] = sorted(items[:count], key=keys.__getitem__)


def sort_first(items: list[int], count: int) -> None:
    items[:count] = sorted(items[:count])


def drop_first(items: list[int], count: int, dropped: int) -> None:
    """Move the rest of the first `count` items up."""
    items[: count - dropped] = items[dropped:count]


def bit_length(number: int) -> int:
    return number.bit_length()


def records(length: int, make: Callable[[], T]) -> list[T]:
    return field(default_factory=lambda: [make() for _ in range(length)])
