"""Reads a trace table from CSV as loggers and spreadsheets write it. What is ambiguous is refused."""

import csv
import io
import itertools
import re
import sys
from pathlib import Path

import polars as pl

from gotl_models.traces.table import SCHEMA, conform
from gotl_protocol.errors import GotlError

_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 50
_NEEDED = ("time_ms", "x", "admitted")
_COLUMN_OF = {name.replace("_", ""): name for name in SCHEMA}
_BLANKS = ["", "-", "na", "n/a", "#n/a", "nan", "null", "none"]
_TRUTHS = {
    word: truth
    for truth, words in {True: "true t yes y 1 1.0 1,0", False: "false f no n 0 0.0 0,0"}.items()
    for word in words.split()
}
_THOUSANDS = r"[+-]?[1-9]\d{{0,2}}(?:[{0}]\d{{3}})+"
_SPACES = " \xa0\u202f'"


def read_csv(path: Path, default_run: str) -> pl.DataFrame:
    """Without such columns, the run is `default_run`, the loop 1, and the steps count each loop's rows."""
    cells, separator = _read_cells(path)
    parts = {name: _split(cells, name) for name in cells.columns[1:] if _dtype(name) == pl.List}
    scalars = {
        name: cells.select("line", text=name, verbatim=False)
        for name in cells.columns[1:]
        if _dtype(name).is_numeric()
    }
    mark = _decimal_mark(pl.concat([*parts.values(), *scalars.values()]), separator, path)
    table = cells.select("line")
    for name in cells.columns[1:]:
        if name in parts:
            unclear = cells[name].str.contains(r"^[\[(][^;.]*\d,\d[^;.]*$") & (mark == ",")
            _refuse(cells, unclear, name, "may hold decimals or items; separate items with semicolons", path)
            numbers = _numbers(parts[name], name, mark, path).group_by("line", maintain_order=True).agg(name)
            table = table.join(numbers, on="line", how="left", maintain_order="left")
        elif name in scalars:
            table = table.with_columns(_numbers(scalars[name], name, mark, path)[name])
        elif _dtype(name) == pl.Boolean:
            truth = cells[name].str.to_lowercase().replace_strict(_TRUTHS, default=None)
            _refuse(cells, cells[name].is_not_null() & truth.is_null(), name, "is not true or false", path)
            table = table.with_columns(truth)
        else:
            table = table.with_columns(cells[name])
    for name in ("x", "reference", "u"):
        table = _join_components(table, name, path)
    for name in {"run", "loop", "step", *_NEEDED} & set(table.columns):
        for line in table.filter(pl.col(name).is_null())["line"].head(1):
            raise GotlError(f"{path}, line {line}: {name} is empty; fill it in or remove the line")
    defaults = {
        "run": pl.lit(default_run),
        "loop": pl.lit(1),
        "step": pl.int_range(pl.len()).over("run", "loop"),
    }
    for name, default in defaults.items():
        if name not in table.columns:
            table = table.with_columns(default.alias(name))
    return conform(table, str(path))


def _dtype(name: str) -> pl.DataType:
    return SCHEMA.get(name, pl.Float64())  # the others are components, such as x0


def _column_name(title: str) -> str | None:
    folded = re.sub(r"[\W_]", "", title.lower())
    return folded if re.fullmatch(r"(x|u|reference)[0-9]{1,3}", folded) else _COLUMN_OF.get(folded)


def _read_cells(path: Path) -> tuple[pl.DataFrame, str]:
    """The line numbers and the known columns as trimmed text, null where blank; and the separator."""
    try:
        text = io.StringIO(path.read_text("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise GotlError(f"{path} is not UTF-8 text; save it as CSV in UTF-8") from error
    header_line, separator, titles = _find_header(text, path)
    names = [_column_name(title) for title in titles]
    for name in {name for name in names if name and names.count(name) > 1}:
        raise GotlError(f"{path} has two columns named {name}; remove one")
    if unknown := [title for title, name in zip(titles, names, strict=True) if title.strip() and not name]:
        print(f"gotl: {path}: not in the trace table, so left out: {str(unknown)[1:-1]}", file=sys.stderr)
    # The header is written anew, with one column more to catch lines that have too many cells.
    header = separator.join([*(name or f"_{i}" for i, name in enumerate(names)), "_beyond"])
    try:
        cells = pl.read_csv(
            f"{header}\n{text.read()}".encode(),
            separator=separator,
            infer_schema=False,
            truncate_ragged_lines=True,
            row_index_name="line",
            row_index_offset=header_line + 1,
        )
    except pl.exceptions.PolarsError as error:
        raise GotlError(
            f"{path} is not valid CSV; check its quotes ({str(error).splitlines()[0]})"
        ) from error
    texts = pl.exclude("line")
    cells = cells.with_columns(texts.str.strip_chars().replace("", None))
    too_many = "is beyond the last column; put quotes around cells that hold the separator"
    _refuse(cells.rename({"_beyond": "cell"}), cells["_beyond"].is_not_null(), "cell", too_many, path)
    cells = cells.select("line", *filter(None, names))
    repeated_header = pl.col("admitted").str.to_lowercase().eq_missing("admitted")
    cells = cells.filter(pl.any_horizontal(texts.is_not_null()) & ~repeated_header)
    if cells.is_empty():
        raise GotlError(f"{path} has a header but no samples")
    values = [pl.col(name) for name in cells.columns[1:] if _dtype(name) != pl.String]
    return cells.with_columns(
        pl.when(~v.str.to_lowercase().is_in(_BLANKS)).then(v) for v in values
    ), separator


def _find_header(text: io.StringIO, path: Path) -> tuple[int, str, list[str]]:
    """Read `text` up to the end of its header, and return that line's number, separator and titles."""
    missing = list(_NEEDED)
    for number, line in enumerate(itertools.islice(text, _HEADER_WITHIN_LINES), 1):
        for separator in _SEPARATORS:
            titles = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator))
            found = {(_column_name(title) or "").rstrip("0123456789") for title in titles}
            missing = min(missing, [name for name in _NEEDED if name not in found], key=len)
            if not missing:
                return number, separator, titles
    raise GotlError(f"{path} has no column {', '.join(missing)}; its header must name {', '.join(_NEEDED)}")


def _split(cells: pl.DataFrame, name: str) -> pl.DataFrame:
    """A row of line and text for each number in the column's cells, such as 1.5, [1.5, 2] or 1,5;2."""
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
    rows = (
        cells.select("line", text=items, verbatim=verbatim)
        .filter(pl.col("text").list.len() > 0)
        .explode("text")
    )
    return rows.with_columns(pl.col("text").str.strip_chars())


def _decimal_mark(numbers: pl.DataFrame, separator: str, path: Path) -> str:
    """The file's decimal mark, judged by numbers that cannot be read as thousands."""
    numbers = numbers.filter(~pl.col("verbatim"))
    text = numbers["text"]
    doubtful = text.str.contains(f"^{_THOUSANDS.format('.,')}$") & ~text.str.contains(r"\..*,|,.*\.")
    point, comma = (text.str.contains(f"[{mark}][^.,]*$") & ~doubtful for mark in ".,")
    numbers = numbers.rename({"text": "the number"})
    if point.any() and comma.any():
        rarer = comma if comma.sum() <= point.sum() else point
        _refuse(
            numbers, rarer, "the number", "has another decimal mark than the rest; use one throughout", path
        )
    if not point.any() and not comma.any():
        unclear = doubtful & (text.str.contains(",") | (separator == ";"))
        _refuse(numbers, unclear, "the number", "may be a decimal or thousands; write another decimal", path)
    return "," if comma.any() else "."


def _numbers(rows: pl.DataFrame, name: str, mark: str, path: Path) -> pl.DataFrame:
    grouping = _SPACES + ("." if mark == "," else ",")
    text = pl.col("text").str.replace("\u2212", "-", literal=True)
    grouped = text.str.contains(f"^{_THOUSANDS.format(grouping)}([{mark}]\\d*)?$")
    plain = (
        pl.when(grouped & ~pl.col("verbatim")).then(text.str.replace_all(f"[{grouping}]", "")).otherwise(text)
    )
    number = rows.select(
        plain.str.replace(mark, ".", literal=True).cast(pl.Float64, strict=False)
    ).to_series()
    whole = _dtype(name) == pl.Int64
    good = number.is_finite() & (number == number.round() if whole else True)
    fault = "is not a whole number" if whole else "is not a finite number"
    _refuse(
        rows.rename({"text": name}), rows["text"].is_not_null() & ~good.fill_null(False), name, fault, path
    )
    return rows.select("line", number.alias(name))


def _join_components(table: pl.DataFrame, name: str, path: Path) -> pl.DataFrame:
    """Make one list of the columns x0, x1 and so on."""
    columns = sorted((c for c in table.columns if re.fullmatch(rf"{name}\d+", c)), key=lambda c: (len(c), c))
    if not columns:
        return table
    if name in table.columns:
        raise GotlError(f"{path} has both {name} and {columns[0]}; keep one form")
    # Loops may differ in length, so cells at the end may be empty.
    for earlier, later in itertools.pairwise(columns):
        gap = table[earlier].is_null() & table[later].is_not_null()
        _refuse(table, gap, later, f"follows an empty {earlier}; fill that in", path)
    joined = pl.when(pl.col(columns[0]).is_not_null()).then(pl.concat_list(columns).list.drop_nulls())
    return table.with_columns(joined.alias(name))


def _refuse(rows: pl.DataFrame, bad: pl.Series, name: str, fault: str, path: Path) -> None:
    for line, value in rows.filter(bad).select("line", name).head(1).rows():
        raise GotlError(f"{path}, line {line}: {name} {str(value)[:40]!r} {fault}")
