"""From a CSV or Parquet log to loops: one for each column, or for each tag of a log with a row a reading."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import polars as pl

from gotl_models.preview import times
from gotl_models.preview.csv_log import read_log
from gotl_models.preview.recording import MAX_VALUES, Floats, RecordedSignal, Series, numbers_of, spread
from gotl_models.preview.times import Timing
from gotl_models.traces.table import say
from gotl_protocol.errors import GotlError
from gotl_protocol.wire.messages import MAX_LOOPS
from gotl_protocol.wire.values import MAX_NAME_BYTES

_TAG_WORDS = "tag topic signal sensor channel metric variable field point item entity device node measurement"
_TAG_TITLES = {word + end for word in ["", *_TAG_WORDS.split()] for end in ("", "name", "id")} - {""}
_VALUE_TITLES = ("value", "val", "reading", "payload", "state")
_ROW_COUNTS = ("", "unnamed0", "index", "indexlevel0")
_MOST_ITEMS = 1024


def read_table(path: Path, timing: Timing, wanted: Callable[[str], object]) -> list[Series]:
    with path.open("rb") as file:
        is_parquet = file.read(4) == b"PAR1"
    time_ms, columns = (_read_parquet if is_parquet else read_log)(path, timing)
    time_ms = time_ms.fill_nan(None)
    if (time_ms.diff() < 0).any() and not _tags_of(columns, time_ms):
        say(path, "the rows are not in order of time, so they are sorted")
    newest_first = (time_ms.diff() < 0).sum() > (time_ms.diff() > 0).sum()
    order = pl.DataFrame({"time": time_ms}).with_row_index().drop_nulls()
    rows = order.sort("time", "index", descending=[False, newest_first])["index"]
    # To the microsecond, so that rounding in a unit's conversion does not part what was written together.
    sorted_ms = (time_ms[rows] - time_ms.min()).round(3).to_numpy()
    columns = [column[rows] for column in _signals_among(columns, path)]
    series: dict[str, Series] = {}
    shared = 0
    for title, own_ms, column in _loops(sorted_ms, columns, path):
        name = _loop_name(title, series)
        present = column.is_not_null() & (column.is_finite() if column.dtype.is_float() else True)
        if present.any() and wanted(name):
            own_ms = own_ms[present.fill_null(False).to_numpy()]
            shared = max(shared, int((np.diff(own_ms) == 0).sum()))
            series[name] = _series(name, spread(own_ms), column.filter(present))
    if shared:
        say(
            path,
            f"{shared:,} row(s) have the time of the row before, and are spread over the time to the next",
        )
    return list(series.values())


def _read_parquet(path: Path, timing: Timing) -> tuple[pl.Series, list[pl.Series]]:
    try:
        scan = pl.scan_parquet(path, glob=False)
        if scan.select(pl.len()).collect().item() * (len(scan.collect_schema()) - 1) > MAX_VALUES:
            raise GotlError(f"{path} is over the limit of {MAX_VALUES:,} values; preview a part of it")
        columns = [leaf for column in scan.collect() for leaf in _leaves(column)]
    except pl.exceptions.PolarsError as error:
        raise GotlError(f"{path} is not a whole Parquet file ({str(error).splitlines()[0]:.200})") from error
    if not columns or not len(columns[0]):
        raise GotlError(f"{path} has no samples")
    if timing.rate_hz:
        return pl.int_range(len(columns[0]), eager=True) * (1000 / timing.rate_hz), columns
    titled = times.time_titles([column.name for column in columns], timing)
    typed = [] if timing.title else [i for i, column in enumerate(columns) if column.dtype.is_temporal()]
    if not (candidates := [i for i in titled if i in typed] or typed or titled):
        raise times.no_time(path, timing)
    time = columns.pop(candidates[0])
    if time.dtype == pl.Duration:
        return time.dt.total_microseconds() / 1000, columns
    if time.dtype.is_temporal() and time.dtype != pl.Time:
        return time.dt.epoch("us") / 1000, columns
    if time.dtype.is_numeric():
        return times.numbers_ms(time, time.name, times.unit_in(time.name), timing, path), columns
    cells = pl.DataFrame({"time_ms": time.cast(pl.String)}).with_row_index("line", 1)
    return times.texts_ms(cells, path), columns


def _leaves(column: pl.Series) -> Iterator[pl.Series]:
    """A column for each field of a struct and each item of a list."""
    if column.dtype == pl.Array:
        column = column.arr.to_list()
    if column.dtype == pl.Struct:
        parts = [part.alias(f"{column.name}.{part.name}") for part in column.struct.unnest()]
    elif (
        column.dtype == pl.List
        and (count := column.list.len().fill_null(0).to_numpy().max(initial=0)) <= _MOST_ITEMS
    ):
        parts = [column.list.get(i, null_on_oob=True).alias(f"{column.name}.{i}") for i in range(count)]
    else:
        kinds = {pl.Categorical: pl.String, pl.Enum: pl.String, pl.Decimal: pl.Float64}
        yield column.cast(kinds.get(column.dtype.base_type(), column.dtype))
        return
    for part in parts:
        yield from _leaves(part)


def _signals_among(columns: list[pl.Series], path: Path) -> list[pl.Series]:
    kept, others = [], []
    for number, column in enumerate(columns):
        title, first = times.folded(column.name), column.drop_nulls().head(1)
        if not len(first):
            continue
        if column.dtype.is_numeric():
            is_time = title != "t" and times.time_titles([title], Timing())
            other = (is_time or title in _ROW_COUNTS) and column.drop_nulls().is_sorted()
        elif column.dtype == pl.String:
            other = first.str.contains(f"{times.DAY}|{times.CLOCK}").any()
        else:
            other = column.dtype != pl.Boolean
        if other:
            others.append(column.name)
        else:
            kept.append(column.alias(column.name or f"column {number + 2}"))
    if others:
        say(path, f"not signals, so left out: {str(others)[1:-1]:.400}")
    return kept


def _tags_of(columns: list[pl.Series], time_ms: pl.Series) -> list[pl.Series]:
    """The columns that say which signal a row belongs to."""
    tags = [each for each in columns if times.folded(each.name) in _TAG_TITLES and each.n_unique() > 1]
    has_value = any(times.folded(each.name) in _VALUE_TITLES for each in columns)
    shares_times = 3 * time_ms.n_unique() < 2 * len(time_ms)
    return [
        each
        for each in tags
        if 2 * each.n_unique() <= len(each) and (shares_times or has_value or each.dtype == pl.String)
    ]


def _loops(time_ms: Floats, columns: list[pl.Series], path: Path) -> Iterator[tuple[str, Floats, pl.Series]]:
    if not (tags := _tags_of(columns, pl.Series(time_ms))):
        yield from ((column.name, time_ms, column) for column in columns)
        return
    others = [each for each in columns if not any(each is tag for tag in tags)]
    values = [each for each in others if times.folded(each.name) in _VALUE_TITLES][:1]
    say(
        path,
        f"each row is read as a sample of the signal that {' and '.join(repr(t.name) for t in tags)} names",
    )
    if values and len(others) > 1:
        say(
            path, f"not values, so left out: {str([c.name for c in others if c is not values[0]])[1:-1]:.400}"
        )
    names = [_whole(tag).cast(pl.String).fill_null("").alias(str(i)) for i, tag in enumerate(tags)]
    rows = pl.DataFrame(names).select(name=pl.concat_str(pl.all(), separator="/")).with_row_index()
    groups = rows.group_by("name", maintain_order=True).agg("index")
    if len(groups) * len(values or others) > MAX_LOOPS:
        raise GotlError(f"{path} has over {MAX_LOOPS:,} signals, which is a gateway's limit")
    for name, own in zip(groups["name"], groups["index"], strict=True):
        for column in values or others:
            yield name if values else f"{name}/{column.name}", time_ms[own.to_numpy()], _typed(column[own])


def _typed(column: pl.Series) -> pl.Series:
    """One tag's readings, from a column that may hold the words of others."""
    if column.dtype != pl.String:
        return column
    numbers = column.cast(pl.Float64, strict=False)
    return numbers if 2 * numbers.count() > column.count() else column


def _whole(column: pl.Series) -> pl.Series:
    if column.dtype.is_float() and ((column == column.round()) & (column.abs() < 2**53)).all():
        return column.cast(pl.Int64)
    return column


def _loop_name(title: str, taken: dict[str, Series]) -> str:
    # In the settings, digits alone would be a loop's number.
    name = f"signal/{title}" if title.strip().lstrip("-").isdigit() or not title else title
    name = name.encode()[: MAX_NAME_BYTES - 8].decode(errors="ignore")
    return next(
        each for i in range(len(taken) + 1) if (each := f"{name} ({i + 1})" if i else name) not in taken
    )


def _series(name: str, time_ms: Floats, column: pl.Series) -> Series:
    column = _whole(column)
    values = column.to_list()
    payload_bytes = column.cast(pl.String).str.len_bytes().cast(pl.Int64).to_numpy()
    if not column.dtype.is_numeric():
        states = column.rle_id().cast(pl.Int64).to_numpy()
        return Series(name, time_ms, values, payload_bytes, np.empty((len(column), 0)), [], [], states)
    numbers = numbers_of(values, [""])
    signals = [RecordedSignal(name, "", [0], float(np.ptp(numbers)))]
    return Series(name, time_ms, values, payload_bytes, numbers, [""], signals, np.zeros(len(column), int))
