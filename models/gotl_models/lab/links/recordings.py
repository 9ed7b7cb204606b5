"""The signals that the monitoring cases replay."""

import csv
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gotl_models.lab.plants import Floats
from gotl_protocol.errors import GotlError

_SYNTHETIC_ROWS = 6000


class Recording(NamedTuple):
    name: str
    values: Floats
    """A column for each signal. None is constant."""


def recordings(paths: Sequence[Path], seed: int) -> list[Recording]:
    return [_read(path) for path in paths] or [_synthetic(seed)]


def _read(path: Path) -> Recording:
    """A header, then rows of a time and numbers, between commas. Rows are replayed evenly, whatever their times."""
    form = "give a header, then rows of a time and numbers with decimal points, between commas"
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = [(number, row) for number, row in enumerate(csv.reader(file), 1) if "".join(row).strip()]
    except (UnicodeDecodeError, csv.Error) as error:
        raise GotlError(f"{path} is not CSV in UTF-8; {form}") from error
    if len(rows) < 3 or (width := len(rows[0][1])) < 2:
        raise GotlError(f"{path} has too few rows or columns; {form}")
    values = np.full((len(rows) - 1, width - 1), np.nan)
    for numbers, (line, cells) in zip(values, rows[1:], strict=True):
        with suppress(ValueError):
            numbers[:] = list(map(float, cells[1:])) if len(cells) == width else np.nan
        if not np.isfinite(numbers).all():
            raise GotlError(f"{path}, line {line} is not a time and {width - 1} finite numbers; {form}")
    if not (moving := np.ptp(values, axis=0) > 0).any():
        raise GotlError(f"no column of {path} ever changes")
    return Recording(path.name, values[:, moving])


def _synthetic(seed: int) -> Recording:
    """A drift, a swing and a level that jumps, each with noise and three decimals."""
    random, rows = np.random.default_rng(seed), _SYNTHETIC_ROWS
    drift = random.standard_normal(rows).cumsum()
    swing = np.sin(np.arange(rows) / 40) + np.sin(np.arange(rows) / 170)
    level = (random.standard_normal(rows) * (random.random(rows) < 0.01)).cumsum()
    values = np.column_stack([drift, swing, level])
    values += 0.003 * values.std(axis=0) * random.standard_normal(values.shape)
    return Recording("a synthetic signal", values.round(3))
