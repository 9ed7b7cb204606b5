"""A benchmark's findings as tables and plots, and the tables as text."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gotl_models import markdown as tables

LONG_CELL = 24  # a longer cell is text, not a figure
_PIPE_WIDTH = 400


@dataclass(frozen=True)
class ResultTable:
    title: str
    columns: list[str]
    rows: list[list[str]]
    note: str = ""


@dataclass(frozen=True)
class Curve:
    name: str
    y: list[float]
    interval: list[tuple[float, float]] | None = None


@dataclass(frozen=True)
class Plot:
    """Lines over numbers of loops or, with `loops` empty, a bar for each curve."""

    title: str
    measure: str
    loops: list[int]
    curves: list[Curve]
    logarithmic: bool = False


class Summary(NamedTuple):
    what: str
    measured: str


@dataclass
class Section:
    title: str
    tables: list[ResultTable] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    summaries: list[Summary] = field(default_factory=list)

    def summarise(self, title: str, summaries: list[Summary], note: str = "") -> None:
        self.summaries += summaries
        self.tables.append(ResultTable(title, ["Measure", "Result"], list(map(list, summaries)), note))


def number(value: float) -> str:
    """Three significant figures, with an exponent only where it is shorter."""
    return (
        f"{value:,.0f}"
        if 1000 <= float(f"{value:.3g}") < 1e5
        else f"{value:#.3g}".rstrip(".").replace("e+0", "e").replace("e+", "e")
    )


def print_tables(tables: Iterable[ResultTable]) -> None:
    console = Console(highlight=False)
    room = console.width if console.is_terminal else _PIPE_WIDTH
    for table in tables:
        shown = Table(box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), show_edge=False)
        widths = _widths(table, room)
        for i, (column, width) in enumerate(zip(table.columns, widths, strict=True)):
            figures = i > 0 and all(len(row[i]) <= LONG_CELL for row in table.rows)
            shown.add_column(
                Text(column), justify="right" if figures else "left", overflow="fold", width=width
            )
        for row in table.rows:
            shown.add_row(*map(Text, row))
        console.width = max(room, sum(widths) + 2 * len(widths) - 1)
        console.print(Text(table.title, "bold"), shown, sep="\n")
        console.print(Text(table.note + "\n" if table.note else ""), soft_wrap=True)


def _widths(table: ResultTable, room: int) -> list[int]:
    """To fit, headings wrap and then long texts. A figure never does: the table runs over the edge instead."""
    columns = list(zip(table.columns, *table.rows, strict=True))
    room -= 2 * len(columns) - 1
    widths = [max(map(len, column)) for column in columns]
    if sum(widths) > room:
        widths = [max(map(len, (*heading.split(), *cells))) for heading, *cells in columns]
    while sum(widths) > room and max(widths) > LONG_CELL:
        widths[widths.index(max(widths))] -= 1
    return widths


def markdown(table: ResultTable) -> str:
    grid = tables.table(table.columns, table.rows) + "\n"
    return f"### {table.title}\n\n{grid}" + (f"\n{table.note}\n" if table.note else "")
