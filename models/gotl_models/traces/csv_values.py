"""Turns text cells into numbers, lists, truths and times. What is ambiguous is refused."""

import re
from collections.abc import Iterable
from pathlib import Path

import polars as pl

from gotl_models.traces.csv_cells import UNIT_MS, refuse
from gotl_models.traces.table import SCHEMA
from gotl_protocol.errors import GotlError

BLANKS = ["", "-", "na", "n/a", "#n/a", "nan", "-nan", "null", "none"]
# A clock that counts from 1970 shows its unit by its size.
_EPOCH_MS = (5e11, 5e12)
_SHEET_DAYS = (36_000, 73_000)  # how a spreadsheet counts the dates of this century
DATE = r"^\d{4}-\d\d-\d\d[T ]"
_TRUTHS = {
    word: truth
    for truth, words in {True: "true t yes y 1 1.0 1,0", False: "false f no n 0 0.0 0,0"}.items()
    for word in words.split()
}
_THOUSANDS = r"[+-]?[1-9]\d{{0,2}}(?:[{0}]\d{{3}})+"
_SPACES = " \xa0\u202f'"
_VECTORS = ("x", "reference", "u")


def dtype_of(name: str) -> pl.DataType:
    return SCHEMA.get(name, pl.Float64())  # the others are components, such as x0


def decimal_mark(pieces: Iterable[pl.DataFrame], separator: str, path: Path) -> str:
    """Judged by the first piece with numbers that cannot be read as thousands."""
    unclear = None
    for cells in pieces:
        marked = [
            _texts(cells.filter(pl.col(name).str.contains("[.,]")), name)
            for name in cells.columns[1:]
            if cells[name].dtype == pl.String and (dtype_of(name) == pl.List or dtype_of(name).is_numeric())
        ]
        numbers = pl.concat(marked).sort("line")
        point, comma, doubtful = _marks(numbers)
        if point.any() or comma.any():
            return "," if comma.sum() > point.sum() else "."
        found = numbers.filter(doubtful & (numbers["text"].str.contains(",") | (separator == ";")))
        unclear = unclear or next(found.select("line", "text").iter_rows(), None)
    if unclear:
        raise GotlError(
            f"{path}, line {unclear[0]}: the number {unclear[1]!r} may be a decimal or thousands; "
            "write another decimal"
        )
    return "."


def time_units(times: pl.Series) -> list[str]:
    """The unit that a column of times shows by its numbers, if it shows one."""
    usual = float(times.filter(times > 0).median() or 0)  # type: ignore[arg-type]
    words = [word for word in ("s", "ms", "us", "ns") if _EPOCH_MS[0] < usual * UNIT_MS[word] < _EPOCH_MS[1]]
    if words or _SHEET_DAYS[0] < usual < _SHEET_DAYS[1]:
        return words
    # As milliseconds, these would be over a thousand samples a second. A log may have a few pauses.
    gaps = times.cast(pl.Float64).diff().abs()
    gaps = gaps.filter(gaps > 0)
    return ["s"] if (gaps < 1).sum() > 0.9 * len(gaps) else []


def dates_ms(cells: pl.DataFrame, path: Path) -> pl.Series:
    """ISO 8601 times, as milliseconds since 1970. One without an offset is taken as UTC."""
    text = pl.col("time_ms").str.replace(" ", "T").str.replace(",", ".").str.replace(r" ?(Z|UTC)$", "+00:00")
    text = text.str.replace(r"(T\d\d:\d\d)($|[+-])", "${1}:00${2}").str.replace(r"(T[\d:.]+)$", "${1}+00:00")
    parsed = text.str.to_datetime("%Y-%m-%dT%H:%M:%S%.f%#z", time_unit="us", strict=False)
    time_ms = cells.select(parsed.dt.epoch("us") / 1000).to_series()
    fault = "is not a time such as 2026-03-01T12:00:00.250"
    refuse(cells, cells["time_ms"].is_not_null() & time_ms.is_null(), "time_ms", fault, path)
    return time_ms


def values_of(cells: pl.DataFrame, mark: str, path: Path) -> pl.DataFrame:
    """The table's columns. A list that lacks a component is null."""
    columns = []
    for name in cells.columns:
        dtype = dtype_of(name)
        if cells[name].dtype != pl.String or dtype == pl.String:
            columns.append(cells[name])
        elif dtype == pl.Boolean:
            truth = cells[name].str.to_lowercase().replace_strict(_TRUTHS, default=None)
            refuse(cells, cells[name].is_not_null() & truth.is_null(), name, "is not true or false", path)
            columns.append(truth)
        else:
            columns.append(_column(cells, name, mark, path))
    table = pl.DataFrame(columns)
    for name in _VECTORS:
        table = _join_components(table, name, path)
    return table


def _column(cells: pl.DataFrame, name: str, mark: str, path: Path) -> pl.Series:
    listed = dtype_of(name) == pl.List
    # Most files hold plain numbers, and the patterns below would take most of their time.
    plain = cells[name].cast(pl.Int64 if dtype_of(name) == pl.Int64 else pl.Float64, strict=False)
    if mark == "." and plain.null_count() == cells[name].null_count() and plain.is_finite().all():
        return (
            pl.select(pl.when(plain.is_not_null()).then(pl.concat_list(plain)).alias(name))[name]
            if listed
            else plain
        )
    if not listed:
        return _numbers(_texts(cells, name), name, mark, path)[name].cast(plain.dtype)
    unclear = cells[name].str.contains(r"^[\[(][^;.]*\d,\d[^;.]*$") & (mark == ",")
    refuse(cells, unclear, name, "may hold decimals or items; separate items with semicolons", path)
    lists = _numbers(_texts(cells, name), name, mark, path).group_by("line", maintain_order=True).agg(name)
    whole = lists.filter(pl.col(name).list.len() == pl.col(name).list.drop_nulls().list.len())
    return cells.select("line").join(whole, on="line", how="left", maintain_order="left")[name]


def _texts(cells: pl.DataFrame, name: str) -> pl.DataFrame:
    """A row of line and text for each number in the column's cells, such as 1.5, [1.5, 2] or 1,5;2."""
    if dtype_of(name) != pl.List:
        return cells.select("line", text=name).with_columns(verbatim=False)
    text = pl.col(name)
    # A lone number in round brackets is an accountant's negative, not a list.
    inner = text.str.replace(r"^\[(.*)\]$|^\((.*[,;].*)\)$", "${1}${2}")
    items = (
        pl.when(text.str.contains(";"))
        .then(inner.str.split(";"))
        .when(text.str.contains(r"^[\[(].*,|, "))
        .then(inner.str.strip_suffix(",").str.split(","))
        .when(text.str.contains(f"^{_THOUSANDS.format(_SPACES)}([.,]\\d+)?$"))
        .then(text.str.split(";"))
        .otherwise(inner.str.extract_all(r"\S+"))
    )
    # A program wrote such a list, with points, and a spreadsheet leaves it as it is.
    verbatim = text.str.contains(r"^[\[(][^;]*$")
    rows = cells.select("line", text=items, verbatim=verbatim).filter(pl.col("text").list.len() > 0)
    item = pl.col("text").str.strip_chars()
    return rows.explode("text").with_columns(pl.when(~item.str.to_lowercase().is_in(BLANKS)).then(item))


def _marks(numbers: pl.DataFrame) -> tuple[pl.Series, pl.Series, pl.Series]:
    """Which numbers have a decimal point, which a decimal comma, and which may have either or neither."""
    text, typed = numbers["text"], ~numbers["verbatim"]
    doubtful = text.str.contains(f"^{_THOUSANDS.format('.,')}$") & ~text.str.contains(r"\..*,|,.*\.") & typed
    point, comma = (text.str.contains(f"[{mark}][^.,]*$") & ~doubtful & typed for mark in ".,")
    return point, comma, doubtful


def _numbers(rows: pl.DataFrame, name: str, mark: str, path: Path) -> pl.DataFrame:
    other = _marks(rows)[mark == "."] & ~rows["text"].str.contains("[[:alpha:]--[eE]]")
    refuse(
        rows.rename({"text": name}),
        other,
        name,
        "has another decimal mark than the rest; use one throughout",
        path,
    )
    grouping = _SPACES + ("." if mark == "," else ",")
    text = pl.col("text").str.replace("\u2212", "-", literal=True)
    grouped = text.str.contains(f"^{_THOUSANDS.format(grouping)}([{mark}]\\d*)?$")
    plain = (
        pl.when(grouped & ~pl.col("verbatim")).then(text.str.replace_all(f"[{grouping}]", "")).otherwise(text)
    )
    number = rows.select(
        plain.str.replace(mark, ".", literal=True).cast(pl.Float64, strict=False)
    ).to_series()
    whole = dtype_of(name) == pl.Int64
    good = number.is_finite() & ((number == number.round()) & (number.abs() < 2.0**63) if whole else True)
    fault = "is not a whole number" if whole else "is not a finite number"
    if name == "time_ms":
        fault = "is neither a number nor a time such as 2026-03-01T12:00:00.250"
    refuse(
        rows.rename({"text": name}), rows["text"].is_not_null() & ~good.fill_null(False), name, fault, path
    )
    return rows.select("line", number.alias(name))


def _join_components(table: pl.DataFrame, name: str, path: Path) -> pl.DataFrame:
    """Make one list of the columns x0, x1 and so on. Loops may differ in length, so it may end early."""
    columns = sorted((c for c in table.columns if re.fullmatch(rf"{name}\d+", c)), key=lambda c: (len(c), c))
    if not columns:
        return table
    if name in table.columns:
        raise GotlError(f"{path} has both {name} and {columns[0]}; keep one form")
    joined = pl.concat_list(columns)
    if any(table[column].has_nulls() for column in columns):
        last = pl.max_horizontal(pl.col(each).is_not_null() * index for index, each in enumerate(columns, 1))
        joined = joined.list.drop_nulls()
        joined = pl.when((last > 0) & (joined.list.len() == last)).then(joined)
    return table.with_columns(joined.alias(name)).drop(columns)
