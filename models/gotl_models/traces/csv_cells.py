"""Cuts a CSV file into its header and pieces of text cells, so that only a piece is ever held as text."""

import codecs
import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import polars as pl

from gotl_models.traces.table import SCHEMA
from gotl_protocol.errors import GotlError

PIECE_BYTES = 8 * 2**20
UNIT_MS = {
    word: size_ms
    for size_ms, words in {
        60_000.0: "min minutes",
        1000.0: "s sec secs second seconds",
        1.0: "ms msec millis milliseconds",
        1e-3: "us µs μs usec microseconds",
        1e-6: "ns nsec nanoseconds",
    }.items()
    for word in words.split()
}
_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 50
_MAX_LINE_BYTES = 2**20
# In a user's file, such titles mean something else.
_RECORDED_ONLY = ("name", "gateway", "goal", "value", "link", "sender", "frame", "wait_ms", "settings")
_COLUMN_OF = {name.replace("_", ""): name for name in SCHEMA if name not in _RECORDED_ONLY}
_UNIT = f"({'|'.join(UNIT_MS)})?"
_OTHER_TITLES = {
    "time_ms": re.compile(rf"(?:(?:date|elapsed|unix|send)?time|timestamp|elapsed|epoch|t)(?:utc)?{_UNIT}"),
    "rtt_ms": re.compile(rf"(?:rtt|roundtrip(?:time)?|ping|latency|delay){_UNIT}"),
}


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    titles: list[str]
    names: list[str | None]
    """The table's column for each title, or a component such as x0."""
    units_ms: dict[str, float | None]
    """Of `time_ms` and `rtt_ms`, if their titles say."""
    start: int = 0
    """Where the samples begin in the file."""

    def title(self, name: str) -> str:
        return self.titles[self.names.index(name)].strip()

    def has(self, name: str) -> bool:
        return any(each and each.rstrip("0123456789") == name for each in self.names)


@dataclass
class Ending:
    """A last line without a line break, which the logger may not have finished."""

    line: int = 0
    cut: bool = False


def read_header(path: Path) -> Header:
    missing = "time_ms"
    with path.open("rb") as file:
        head = file.read(_MAX_LINE_BYTES)
    lines = head.splitlines(keepends=True)[:_HEADER_WITHIN_LINES]
    for number, (line, end) in enumerate(zip(lines, itertools.accumulate(map(len, lines)), strict=True), 1):
        text = _decoded(line.removeprefix(codecs.BOM_UTF8)[: csv.field_size_limit()], path)
        for separator in _SEPARATORS:
            titles = next(csv.reader([text], delimiter=separator), [])
            header = Header(number, separator, titles, *_names(titles), start=end)
            if header.has("time_ms") and (header.has("x") or header.has("rtt_ms")):
                for name in {name for name in header.names if name and header.names.count(name) > 1}:
                    raise GotlError(f"{path} has two columns named {name}; remove one")
                return header
            if header.has("time_ms") and len(titles) > 1:
                missing = "x or rtt_ms"
    raise GotlError(
        f"{path} has no column {missing}; its header must name time_ms or time_s, and x or rtt_ms"
    )


def _names(titles: list[str]) -> tuple[list[str | None], dict[str, float | None]]:
    folded = [re.sub(r"[\W_]", "", title.lower()) for title in titles]
    names = [
        each if re.fullmatch(r"(x|u|reference)[0-9]{1,3}", each) else _COLUMN_OF.get(each) for each in folded
    ]
    units_ms: dict[str, float | None] = dict.fromkeys(_OTHER_TITLES, 1.0)
    has_x = any(re.fullmatch(r"x\d*", each) for each in folded)
    for name, pattern in _OTHER_TITLES.items():
        found = [(index, match) for index, each in enumerate(folded) if (match := pattern.fullmatch(each))]
        if name == "rtt_ms" and has_x:  # beside a signal, a "delay" may be anything
            found = [(index, match) for index, match in found if folded[index].startswith("r")]
        if found and name not in names:
            # One with a unit first; and a lone "t" last, since it may be a temperature.
            index, match = min(found, key=lambda each: (each[1][1] is None, each[1][0] == "t"))
            names[index], units_ms[name] = name, UNIT_MS.get(match[1])
    return names, units_ms


def read_cells(path: Path, header: Header, ending: Ending) -> Iterator[pl.DataFrame]:
    """The line numbers and the known columns as trimmed text, null where empty. It fills in `ending`."""
    # The header is written anew, with one column more to catch lines that have too many cells.
    names = [*(name or f"_{i}" for i, name in enumerate(header.names)), "_beyond"]
    top, line = header.separator.join(names).encode() + b"\n", header.line + 1
    with path.open("rb") as file:
        file.seek(header.start)
        for piece in _pieces(file, path):
            if not piece.endswith(b"\n"):
                ending.line, ending.cut = line, _is_cut(piece, header)
                if ending.cut:
                    return
            _decoded(piece, path)
            try:
                cells = pl.read_csv(
                    top + piece,
                    separator=header.separator,
                    infer_schema=False,
                    truncate_ragged_lines=True,
                    row_index_name="line",
                    row_index_offset=line,
                )
            except pl.exceptions.PolarsError as error:
                why = str(error).splitlines()[0][:200]
                raise GotlError(f"{path} is not valid CSV; check its quotes ({why})") from error
            line += piece.count(b"\n")
            texts = pl.exclude("line")
            cells = cells.with_columns(texts.str.strip_chars().replace("", None))
            too_many = "is beyond the last column; put quotes around cells that hold the separator"
            refuse(cells.rename({"_beyond": "cell"}), cells["_beyond"].is_not_null(), "cell", too_many, path)
            cells = cells.select("line", *filter(None, header.names))
            again = pl.col("time_ms").str.to_lowercase().eq_missing(header.title("time_ms").lower())
            yield cells.filter(pl.any_horizontal(texts.is_not_null()) & ~again)


def _pieces(file: BinaryIO, path: Path) -> Iterator[bytes]:
    """Whole rows; and on its own whatever follows the last of them."""
    rest = b""
    while block := file.read(PIECE_BYTES):
        data = rest + block
        if data.endswith(b"\r"):
            data += file.read(1)
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        end = data.rfind(b"\n") + 1
        quotes = data.count(b'"', 0, end)
        while quotes % 2:  # that line break is inside a cell
            before = data.rfind(b"\n", 0, data.rfind(b'"', 0, end)) + 1
            quotes, end = quotes - data.count(b'"', before, end), before
        rest = data[end:]
        if len(rest) > _MAX_LINE_BYTES:
            raise GotlError(f"{path} has a row of over {_MAX_LINE_BYTES // 2**20} MiB; check its quotes")
        if end:
            yield data[:end]
    if b"\n" in rest and rest.count(b'"') % 2:
        raise GotlError(
            f"{path} is not valid CSV; a quote is never closed in {rest[:40].decode(errors='replace')!r}"
        )
    if rest.strip():
        yield rest


def _is_cut(line: bytes, header: Header) -> bool:
    unquoted = b"".join(line.split(b'"')[::2])
    cells = unquoted.count(header.separator.encode()) + 1
    # After a power cut a file often ends in zeros.
    return cells < len(header.titles) or line.count(b'"') % 2 == 1 or line.endswith(b"\0")


def _decoded(data: bytes, path: Path) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise GotlError(f"{path} is not UTF-8 text; save it as CSV in UTF-8") from error


def refuse(rows: pl.DataFrame, bad: pl.Series, name: str, fault: str, path: Path) -> None:
    for line, value in rows.filter(bad).select("line", name).head(1).rows():
        raise GotlError(f"{path}, line {line}: {name} {str(value)[:40]!r} {fault}")
