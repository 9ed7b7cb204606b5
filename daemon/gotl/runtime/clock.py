"""The clock that the daemons, the clients and the bridges of a host share."""

from time import monotonic


def clock_ms() -> float:
    return 1000 * monotonic()
