"""A batch's records as arrays, checked."""

import functools

import numpy as np

from gotl_protocol.decision import REASONS
from gotl_protocol.fleet.batch import FIELDS, UNKNOWN, BatchSeries
from gotl_protocol.fleet.messages import BadMessage

_LARGEST = np.finfo(np.float64).max
_RANGES = {
    "step": (0, 2**62),
    "time_ms": (0, 1e15),
    "rtt_ms": (0, 1e15),
    "age_ms": (0, 1e15),
    "wait_ms": (-1e15, 1e15),
    "reason": (0, len(REASONS) - 1),
    "admitted": (0, 1),
    "ack_requested": (0, UNKNOWN),
    "delivered": (0, UNKNOWN),
    "vectors": (-_LARGEST, _LARGEST),
}


def records_of(series: BatchSeries, data: bytes) -> np.ndarray:
    """The fields are the kind's `FIELDS`, and `vectors`. Raises `BadMessage`."""
    records = np.frombuffer(data, _dtype(series.layout, series.vectors, series.width))
    for name in records.dtype.names or ():
        column = records[name]
        if name == "vectors" and series.goal:
            column = column[~np.isnan(column)]  # a missing number, or a state
        # NaN fails both comparisons.
        if (
            name in _RANGES
            and column.size
            and not _RANGES[name][0] <= column.min() <= column.max() <= _RANGES[name][1]
        ):
            raise BadMessage("malformed", f"a batch has a value out of range in {name}")
    return records


@functools.cache
def _dtype(kind: str, vectors: int, width: int) -> np.dtype:
    fields = [(name, f"<{code}") for name, code in FIELDS[kind].items()]
    return np.dtype([*fields, ("vectors", "<d", (vectors, width))])
