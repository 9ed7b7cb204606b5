"""The signals that the monitoring cases replay."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gotl_models.lab.plants import Floats
from gotl_protocol.errors import GotlError

_SYNTHETIC_ROWS = 6000


class Columns(NamedTuple):
    name: str
    values: Floats
    """A column for each signal. None is constant."""


def recordings(paths: Sequence[Path], seed: int) -> list[Columns]:
    return [_read(path) for path in paths] or [_synthetic(seed)]


@cache
def _read(path: Path) -> Columns:
    """A row for each time at which any signal has a sample. The others hold their values."""
    from gotl_models.preview.recording import MAX_VALUES
    from gotl_models.preview.sources import read_recording
    from gotl_models.preview.times import Timing

    recording, columns = read_recording(path, Timing(), []), []
    if len(recording.ticks_ms) * sum(len(each.paths) for each in recording.series) > MAX_VALUES:
        raise GotlError(f"{path} makes a table of over {MAX_VALUES:,} values; give a part of it")
    for series in recording.series:
        for numbers in series.numbers.T:
            known = np.isfinite(numbers)
            if known.any() and np.ptp(numbers[known]) > 0:
                rows = np.searchsorted(series.time_ms[known], recording.ticks_ms, side="right") - 1
                columns.append(numbers[known][rows.clip(0)])
    if not columns:
        raise GotlError(f"no number in {path} ever changes")
    return Columns(path.name, np.column_stack(columns))


def _synthetic(seed: int) -> Columns:
    """A drift, a swing and a level that jumps, each with noise and three decimals."""
    random, rows = np.random.default_rng(seed), _SYNTHETIC_ROWS
    drift = random.standard_normal(rows).cumsum()
    swing = np.sin(np.arange(rows) / 40) + np.sin(np.arange(rows) / 170)
    level = (random.standard_normal(rows) * (random.random(rows) < 0.01)).cumsum()
    values = np.column_stack([drift, swing, level])
    values += 0.003 * values.std(axis=0) * random.standard_normal(values.shape)
    return Columns("a synthetic signal", values.round(3))
