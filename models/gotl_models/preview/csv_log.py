"""A CSV log of any signals as typed columns. The trace readers cut it into cells and read its numbers."""

import codecs
import csv
import itertools
import re
from collections import Counter
from pathlib import Path

import polars as pl

from gotl_models.preview import times
from gotl_models.preview.times import Timing
from gotl_models.traces.csv_cells import Header
from gotl_models.traces.csv_file import Samples, say_left_out
from gotl_models.traces.csv_values import decimal_mark, values_of
from gotl_models.traces.table import say
from gotl_protocol.errors import GotlError

MAX_BYTES = 256 * 2**20

_SEPARATORS = "\t;|,"  # of two that cut a file evenly, the comma is likelier to be a decimal mark
_HEAD_BYTES, _HEAD_LINES = 2**20, 100
_NUMBER = r"[(+\-\u2212]?[.,]?\d[\d.,' \xa0\u202f]*(?:[eE][+\-]?\d+)?[)\-]?"
_WITH_UNIT = r"^([$€£]?)(.*\d)\s?([^\d\s.,)\-][^\d]{0,7})?$"
_TRUTHS = {"true": True, "false": False}
_TIME = "time_ms"


def read_log(path: Path, timing: Timing) -> tuple[pl.Series, list[pl.Series]]:
    """Each row's time in milliseconds, and the other columns under their titles."""
    if path.stat().st_size > MAX_BYTES:
        raise GotlError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB; preview a part of it")
    header = _find_header(path, timing)
    samples = Samples(path, header)
    if not (pieces := list(samples)):
        raise GotlError(f"{path} has a header but no samples")
    cells = pl.concat(pieces)
    pieces.clear()
    for why, lines in (samples.left_out | {"cut short": [samples.ending.line] * samples.ending.cut}).items():
        say_left_out(path, pl.Series(lines), why)
    titles = {name: title.strip() for name, title in zip(header.names, header.titles, strict=True) if name}
    if timing.rate_hz:
        cells, titles["x"] = cells.rename({_TIME: "x"}), titles.pop(_TIME)
    cells = _with_text_times(cells, titles, path)
    numeric = {
        name: column
        for name in cells.columns[1:]
        if cells[name].dtype == pl.String
        and (column := _as_numbers(cells, name, titles[name], path)) is not None
    }
    # Errors name a column by its title.
    labels = {
        name: f"column {header.names.index(name) + 1 if name != 'x' else 1} ({titles[name]}):"
        for name in numeric
    }
    texts = pl.DataFrame([cells["line"], *(column.alias(labels[name]) for name, column in numeric.items())])
    numbers = values_of(texts, decimal_mark([texts], header.separator, path) if numeric else ".", path)
    columns = {
        name: numbers[labels[name]] if name in numeric else _as_states(cells[name])
        for name in cells.columns[1:]
    }
    if timing.rate_hz:
        time_ms = pl.int_range(len(cells), eager=True) * (1000 / timing.rate_hz)
    elif _TIME in numeric:
        unit_ms = samples.units_ms[_TIME]
        time_ms = times.numbers_ms(columns.pop(_TIME), titles[_TIME], unit_ms, timing, path)
    elif (time_ms := columns.pop(_TIME)).dtype != pl.Float64:
        raise GotlError(
            f"{path}: the column {titles[_TIME]!r} holds neither numbers nor times such as 2026-03-01 12:00:00; "
            "name the time's column with --time"
        )
    say_left_out(path, cells["line"].filter(time_ms.is_null()), "no time")
    return time_ms, [column.alias(titles[name]) for name, column in columns.items()]


def _find_header(path: Path, timing: Timing) -> Header:
    with path.open("rb") as file:
        lines = file.read(_HEAD_BYTES).splitlines(keepends=True)[:_HEAD_LINES]
    try:
        texts = [codecs.getincrementaldecoder("utf-8-sig")().decode(line) for line in lines]
    except UnicodeDecodeError as error:
        raise GotlError(f"{path} is not UTF-8 text; give CSV in UTF-8, Parquet, a ROS bag or MCAP") from error
    texts = [text[: csv.field_size_limit()].replace("\0", "") for text in texts]
    cut = {mark: [next(csv.reader([text], delimiter=mark), []) for text in texts] for mark in _SEPARATORS}
    widths = {mark: Counter(len(row) for row in rows if len(row) > 1) for mark, rows in cut.items()}
    separator = max(_SEPARATORS, key=lambda mark: max(widths[mark].values(), default=0))
    rows, ends = cut[separator], list(itertools.accumulate(map(len, lines)))
    # The header is among the rows of words that come before the samples.
    wordy = [
        index
        for index, row in enumerate(rows)
        if any(map(str.strip, row)) and not re.match(r"\s*[+\-.]?\d", row[0]) and _is_titles(row)
    ]
    timed = [index for index in wordy if len(rows[index]) > 1 and times.time_titles(rows[index], timing)]
    if not (found := wordy[:] if timing.rate_hz and not timed else timed or wordy):
        raise times.no_time(path, timing)
    index = max(found, key=lambda index: sum(bool(cell.strip()) for cell in rows[index]))
    titles = rows[index]
    dated = [i for row in rows[index + 1 :][-1:] for i, cell in enumerate(row) if re.match(times.DAY, cell)]
    candidates = (
        [0] if timing.rate_hz else times.time_titles(titles, timing) or ([] if timing.title else dated)
    )
    if not candidates or candidates[0] >= len(titles):
        raise times.no_time(path, timing)
    names: list[str | None] = [_TIME if i == candidates[0] else f"x{i}" for i in range(len(titles))]
    if len(titles) == 1:
        titles, names = [*titles, ""], [*names, "x1"]
    return Header(
        index + 1, separator, titles, names, {_TIME: times.unit_in(titles[candidates[0]])}, ends[index]
    )


def _is_titles(row: list[str]) -> bool:
    return not all(re.fullmatch(rf"\s*({_NUMBER})?\s*", cell) for cell in row)


def _with_text_times(cells: pl.DataFrame, titles: dict[str, str], path: Path) -> pl.DataFrame:
    """With the time in milliseconds, if it is a date or a time of day, or one of each in two columns."""

    def holds(name: str, pattern: str) -> bool:
        return cells[name].dtype == pl.String and cells[name].drop_nulls().head(1).str.contains(pattern).any()

    if _TIME not in cells.columns or not holds(_TIME, f"{times.DAY}|{times.CLOCK}"):
        return cells
    days = [name for name in titles if holds(name, times.DAY) and not holds(name, ":")]
    clocks = [name for name in titles if holds(name, times.CLOCK)]
    if days and clocks and _TIME in (days[0], clocks[0]):
        joined = pl.concat_str(days[0], clocks[0], separator=" ").alias(_TIME)
        cells = cells.with_columns(joined).drop({days[0], clocks[0]} - {_TIME})
    return cells.with_columns(times.texts_ms(cells, path).alias(_TIME))


def _as_numbers(cells: pl.DataFrame, name: str, title: str, path: Path) -> pl.Series | None:
    """The column's text without units and without words such as "Bad"; None if it is not one of numbers."""
    column = cells[name]
    plain = column.cast(pl.Float64, strict=False)
    if plain.null_count() == column.null_count() and plain.is_finite().all():
        return column
    if column.drop_nulls().head(1).str.contains(times.DAY).any():
        return None
    parts = column.str.extract_groups(_WITH_UNIT).struct.unnest().drop_nulls("2")
    if parts.select("1", "3").n_unique() == 1 and (
        parts.item(0, "1") or parts.item(0, "3") not in (None, ")")
    ):
        column = column.str.replace(_WITH_UNIT, "${2}")
    is_number = column.str.contains(f"^{_NUMBER}$")
    if 2 * is_number.sum() <= column.count():
        return None
    is_word = (~is_number & column.str.contains(r"^[#\p{L}+\-?*]\D*$|^#")).fill_null(False)
    for word in column.filter(is_word).head(1):
        lines = cells["line"].filter(is_word)
        say(
            path,
            f"{title!r} has no reading in {len(lines):,} row(s), such as {word!r:.40} in line {lines[0]}",
        )
    return pl.select(pl.when(~is_word).then(column)).to_series()


def _as_states(column: pl.Series) -> pl.Series:
    if column.dtype == pl.String and column.str.to_lowercase().drop_nulls().is_in(list(_TRUTHS)).all():
        return column.str.to_lowercase().replace_strict(_TRUTHS, return_dtype=pl.Boolean)
    return column
