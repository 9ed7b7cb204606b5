"""Reads a trace table from CSV as loggers and spreadsheets write it, and says what it leaves out."""

from collections.abc import Iterator
from pathlib import Path

import polars as pl

from gotl_models.traces.csv_cells import UNIT_MS, Ending, Header, read_cells, read_header, refuse
from gotl_models.traces.csv_values import (
    BLANKS,
    DATE,
    dates_ms,
    decimal_mark,
    dtype_of,
    time_units,
    values_of,
)
from gotl_models.traces.table import as_round_trips, conform, say
from gotl_protocol.errors import GotlError

_MOST_REMARK_ROWS = 10  # under the header, and at the end
_NO_ANSWER = r"(?i)^(\*|inf|lost|loss|fail\w*|.*time.?out.*|.*timed out.*)$"
_BREAKS_PER_JUMP = 10


def read_csv(path: Path, default_run: str) -> pl.DataFrame:
    """Without such columns, the run is `default_run`, the loop 1, and the steps count each loop's rows."""
    header = read_header(path)
    if unknown := [
        title for title, name in zip(header.titles, header.names, strict=True) if title.strip() and not name
    ]:
        say(path, f"not in the trace table, so left out: {str(unknown)[1:-1]:.400}")
    mark = decimal_mark(Samples(path, header), header.separator, path)
    samples = Samples(path, header)
    pieces = []
    for cells in samples:
        try:
            pieces.append(values_of(cells, mark, path))
        except GotlError:
            if cells["line"][0] != samples.ending.line or not pieces:
                raise
            samples.ending.cut = True
    samples.left_out["cut short"] = [samples.ending.line] * samples.ending.cut
    if not pieces:
        raise GotlError(f"{path} has a header but no samples")
    table = pl.concat(pieces)
    pieces.clear()
    for why, lines in samples.left_out.items():
        say_left_out(path, pl.Series(lines), why)
    for name in ("time_ms", "run", "loop", "step", "admitted"):
        if name in table.columns:
            table = _without(table, table[name].is_null(), f"no {name}", path)
    for name, unit_ms in samples.units_ms.items():
        if name in table.columns and (unit_ms := unit_ms or _unit_of(table[name], header, path)) != 1:
            table = table.with_columns(pl.col(name) * unit_ms)
    loop: list[str] = [name for name in ("run", "loop") if name in table.columns]
    if "step" not in table.columns:
        table = _counted(table, loop, path)
    table = table.with_columns(
        pl.lit(value).alias(name)
        for name, value in {"run": default_run, "loop": 1}.items()
        if name not in loop
    )
    if not header.has("x"):
        return conform(as_round_trips(table), str(path))
    lacking = pl.col("x").is_null()
    if "x" not in header.names:
        lacking |= pl.col("x").list.len() < _each(pl.col("x").list.len().max(), loop)
    table = _without(table, table.select(lacking).to_series(), "a reading that is empty or NaN", path)
    if "admitted" not in table.columns:
        say(path, "there is no column admitted, so every sample counts as sent")
        table = table.with_columns(admitted=True)
    return conform(table, str(path))


class Samples:
    """A pass over the cells of the rows that are samples, null where unknown, with dates as numbers."""

    def __init__(self, path: Path, header: Header) -> None:
        self._path, self._header = path, header
        self.units_ms, self.ending = dict(header.units_ms), Ending()
        self.left_out: dict[str, list[int]] = {
            "units or remarks": [],
            "a total or a footer": [],
        }

    def __iter__(self) -> Iterator[pl.DataFrame]:
        held, dated = None, None
        for cells in read_cells(self._path, self._header, self.ending):
            values = [pl.col(name) for name in cells.columns[1:] if dtype_of(name) != pl.String]
            cells = cells.with_columns(pl.when(~v.str.to_lowercase().is_in(BLANKS)).then(v) for v in values)
            # Rows whose time is no number are remarks if they come first or last, and faults among samples.
            cells = cells if held is None else pl.concat([held, cells])
            timed = cells["time_ms"].str.contains(r"^[+\-\u2212.,]?\d").fill_null(False).arg_true()
            end = max(timed[-1] + 1 if len(timed) else 0, len(cells) - _MOST_REMARK_ROWS)
            cells, held = cells[:end], cells[end:]
            if cells.is_empty():
                continue
            if dated is None:
                first = timed[0] if len(timed) and timed[0] <= _MOST_REMARK_ROWS else 0
                self._take_units(cells[:first])
                cells = cells[first:]
                dated = bool(cells["time_ms"].head(1).str.contains(DATE).any())
            if dated:
                cells, self.units_ms["time_ms"] = cells.with_columns(dates_ms(cells, self._path)), 1.0
            if not self._header.has("x"):
                rtt = (
                    pl.col("rtt_ms").str.replace(" ?ms$", "")
                    if self.units_ms["rtt_ms"] in (None, 1)
                    else pl.col("rtt_ms")
                )
                cells = cells.with_columns(pl.when(~rtt.str.contains(_NO_ANSWER)).then(rtt))
            yield cells
        if held is not None:
            self.left_out["a total or a footer"] += held["line"].to_list()

    def _take_units(self, rows: pl.DataFrame) -> None:
        self.left_out["units or remarks"] += rows["line"].to_list()
        for name in self.units_ms.keys() & rows.columns:
            for word in rows[name].drop_nulls().str.strip_chars("[]() ").str.to_lowercase():
                if word in UNIT_MS and self.units_ms[name] not in (None, UNIT_MS[word]):
                    title = self._header.title(name)
                    raise GotlError(
                        f"{self._path}: the unit {word} contradicts the title {title!r}; correct one"
                    )
                self.units_ms[name] = UNIT_MS.get(word, self.units_ms[name])


def _unit_of(column: pl.Series, header: Header, path: Path) -> float:
    """Of a column whose title names none."""
    if column.name == "rtt_ms":
        usual = float(column.filter(column > 0).median() or 0)  # type: ignore[arg-type]
        words = ["ms"] if usual >= 1 else []
    else:
        words = time_units(column)
    title, stem = header.title(column.name), column.name.removesuffix("_ms")
    if not words:
        raise GotlError(f"{path}: the column {title!r} may be in any unit; name it {stem}_ms or {stem}_s")
    say(path, f"the column {title!r} is read as {stem}_{words[0]}; rename it if that is wrong")
    return UNIT_MS[words[0]]


def _counted(table: pl.DataFrame, loop: list[str], path: Path) -> pl.DataFrame:
    """Number each loop's rows in order of time."""
    gap = _each(pl.col("time_ms").diff(), loop)
    back, forth = table.select(back=(gap < 0).sum(), forth=(gap > 0).sum()).row(0)
    if back > forth:
        table, back = table.reverse(), forth
        say(path, "the newest row is first, so the rows are reversed")
    count = _each(pl.int_range(pl.len()), loop)
    if back:
        jumps = table.select(gap < 0).to_series()
        ordered = table.with_columns(step=count).sort("time_ms", maintain_order=True)
        # Sorting would deal two stretches that cover the same time into each other, like a pack of cards.
        if ordered.select(_each(pl.col("step").diff() != 1, loop).sum()).item() > _BREAKS_PER_JUMP * back:
            refuse(
                table, jumps, "time_ms", "goes back over earlier rows; give each experiment its own run", path
            )
        say(path, "the rows are not in order of time, so they are sorted")
        table = ordered
    return table.with_columns(step=count)


def _each(value: pl.Expr, loop: list[str]) -> pl.Expr:
    return value.over(loop) if loop else value


def _without(table: pl.DataFrame, bad: pl.Series, why: str, path: Path) -> pl.DataFrame:
    if bad.all():
        raise GotlError(f"{path} has no samples: every row has {why}")
    say_left_out(path, table["line"].filter(bad), why)
    return table.filter(~bad) if bad.any() else table


def say_left_out(path: Path, lines: pl.Series, why: str) -> None:
    if len(lines):
        more = f" and {len(lines) - 5:,} more" if len(lines) > 5 else ""
        say(
            path,
            f"left out line{'s' * (len(lines) > 1)} {', '.join(map(str, lines.sort()[:5]))}{more}: {why}",
        )
