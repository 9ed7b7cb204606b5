"""A binary heap of timed events in two fixed lists, for flat state. Unused times are infinite."""

import math


def push(times: list[float], codes: list[int], count: int, at_ms: float, code: int) -> None:
    """Add an event to a heap that holds `count`."""
    hole = count
    while hole > 0:
        parent = (hole - 1) >> 1
        if times[parent] <= at_ms:
            break
        times[hole] = times[parent]
        codes[hole] = codes[parent]
        hole = parent
    times[hole] = at_ms
    codes[hole] = code


def drop_earliest(times: list[float], codes: list[int], count: int) -> None:
    """Remove item 0 from a heap that holds `count`."""
    last = count - 1
    at_ms = times[last]
    hole = 0
    child = 1
    while child < last:
        # At worst this reads the last item, which is still in place and is the one being moved.
        child += times[child + 1] < times[child]
        if at_ms <= times[child]:
            break
        times[hole] = times[child]
        codes[hole] = codes[child]
        hole = child
        child = 2 * hole + 1
    times[hole] = at_ms
    codes[hole] = codes[last]
    times[last] = math.inf
