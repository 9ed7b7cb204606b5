"""A recording as the loops that an app or a bridge would write, and excerpts of it."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gotl_protocol.wire.values import NUMBER_TYPES, fields

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

MAX_VALUES = 20_000_000

_MOST_STRETCHES, _LEAST_STRETCH_TICKS = 20, 200
_UNSCORED_SHARE = 0.1
_HUGE = 1e150


class RecordedSignal(NamedTuple):
    """What has one tolerance and one row in the report: a number, or a long array of them."""

    name: str
    field: str
    """Its path in the loop's value; empty if it is the value."""
    columns: list[int]
    span: float
    """From its least to its greatest value in the whole recording."""


@dataclass(frozen=True)
class Series:
    """One loop's samples, in order of time."""

    name: str
    time_ms: Floats
    values: Sequence[Any]
    payload_bytes: Ints
    """As the rivals would send each."""
    numbers: Floats
    """A row for each sample and a column for each path, with NaN where there is no number."""
    paths: list[str]
    signals: list[RecordedSignal]
    states: Ints
    """Equal where two samples differ in their numbers only."""
    ignore: Sequence[str] = ()
    scored: Mask | None = None

    def take(self, rows: Ints, time_ms: Floats, scored: Mask) -> "Series":
        return dataclasses.replace(
            self,
            time_ms=time_ms,
            values=[self.values[row] for row in rows.tolist()],
            payload_bytes=self.payload_bytes[rows],
            numbers=self.numbers[rows],
            states=self.states[rows],
            scored=scored,
        )


def numbers_of(values: Sequence[Any], paths: list[str]) -> Floats:
    """Cut to a size whose differences cannot overflow, since some drivers write the largest float for "unknown"."""
    if paths == [""]:
        return np.array(values, float).reshape(-1, 1).clip(-_HUGE, _HUGE)
    rows = (
        {path: leaf for path, leaf in fields(value) if type(leaf) in NUMBER_TYPES} if paths else {}
        for value in values
    )
    numbers = np.array([[row.get(path) for path in paths] for row in rows], float)
    return numbers.reshape(len(values), len(paths)).clip(-_HUGE, _HUGE)


@dataclass(frozen=True)
class Recording:
    """Its time starts at zero. A tick is a moment at which one or more loops have a sample."""

    series: list[Series]
    share: float = 1.0
    """Of the whole recording's samples."""
    stretches: int = 1

    @cached_property
    def ticks_ms(self) -> Floats:
        return np.unique(self.time_ms)

    @cached_property
    def time_ms(self) -> Floats:
        """Of every sample, loop after loop."""
        return np.concatenate([each.time_ms for each in self.series])

    @cached_property
    def tick(self) -> Ints:
        return np.searchsorted(self.ticks_ms, self.time_ms)

    @cached_property
    def starts(self) -> Ints:
        """Where each loop's samples begin in `time_ms`, and where the last one's end."""
        return np.cumsum([0, *(len(each.time_ms) for each in self.series)])

    @cached_property
    def usual_gap_ms(self) -> float:
        return float(np.median(np.diff(self.ticks_ms)))

    @property
    def duration_ms(self) -> float:
        return float(self.ticks_ms[-1])

    @property
    def value_count(self) -> int:
        return sum(len(each.time_ms) * max(len(each.paths), 1) for each in self.series)

    @property
    def signals(self) -> list[RecordedSignal]:
        return [signal for each in self.series for signal in each.signals]

    def excerpt(self, share: float) -> "Recording":
        """Evenly spread stretches, joined end to end. The jump at a joint is not scored."""
        count = len(self.ticks_ms)
        wanted = max(round(share * count), 2)
        if wanted >= count:
            return self
        stretches = min(max(wanted // _LEAST_STRETCH_TICKS, 1), _MOST_STRETCHES)
        length, within = wanted // stretches, np.arange(wanted // stretches)
        firsts = ((np.arange(stretches) + 0.5) * count / stretches - length / 2).astype(int)
        ticks = (firsts[:, None] + within).ravel()
        gaps_ms = np.diff(self.ticks_ms, prepend=-self.usual_gap_ms)[ticks]
        new_ms, scored = np.full(count, np.nan), np.zeros(count, bool)
        new_ms[ticks] = np.cumsum(gaps_ms) - gaps_ms[0]
        scored[ticks] = np.tile(within >= int(_UNSCORED_SHARE * length), stretches)
        series = []
        for each, own in zip(self.series, np.split(self.tick, self.starts[1:-1]), strict=True):
            if len(rows := np.flatnonzero(~np.isnan(new_ms[own]))):
                series.append(each.take(rows, new_ms[own[rows]], scored[own[rows]]))
            else:
                series.append(each.take(np.zeros(1, int), np.zeros(1), np.ones(1, bool)))
        # The first tick only sets the far copies up.
        samples = np.bincount(self.tick)
        return Recording(series, float(samples[ticks[1:]].sum() / samples[1:].sum()), stretches)


def spread(time_ms: Floats) -> Floats:
    """Sorted times, with equal ones dealt evenly over the time to the next, as a coarse clock hides them."""
    distinct, first, counts = np.unique(time_ms, return_index=True, return_counts=True)
    if len(distinct) in (1, len(time_ms)):
        return time_ms
    gaps_ms = np.diff(distinct)
    room_ms = np.minimum(np.append(gaps_ms, np.inf), np.median(gaps_ms))
    place = np.arange(len(time_ms)) - np.repeat(first, counts)
    dealt_ms: Floats = time_ms + place * np.repeat(room_ms / counts, counts)
    return dealt_ms
