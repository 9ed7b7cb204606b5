"""The main demo's table and plot, drawn with text."""

import io
import math
import statistics
from collections.abc import Sequence

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from gotl_models.lab.demo.control import DemoRun

WIDTH = 80

COLOURS = ("cyan", "red")
_AXIS_WIDTH = 8
_PLOT_ROWS = 12
_BLOCKS = " ▁▂▃▄▅▆▇█"
_ASCII_BLOCKS = " ..::::##"
_NOTED_PAUSE_SHARE = 0.1


def table(results: Sequence[DemoRun]) -> Table:
    """A row for each loop, with the runs side by side."""
    drawn = Table("loop", "plant", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for result, colour in zip(results, COLOURS, strict=False):
        for title in (f"{result.title}\nMSE", "admitted", "RTT ms"):
            drawn.add_column(title, justify="right", style=colour, header_style=f"bold {colour}")
    for same_loop in zip(*(result.loops for result in results), strict=True):
        cells = [
            cell
            for loop in same_loop
            for cell in (figure(loop.mse), f"{loop.admitted_share:.0%}", figure(loop.rtt_ms))
        ]
        drawn.add_row(str(same_loop[0].loop), same_loop[0].plant.upper(), *cells)
    drawn.add_row(
        "median", "", *(cell for r in results for cell in (figure(r.median_mse), "", "")), style="bold"
    )
    return drawn


def report(results: Sequence[DemoRun], network: str, ascii_only: bool) -> Group:
    ours = results[0]
    models = ", ".join(dict.fromkeys(loop.model for loop in ours.loops))
    heading = (
        f"{len(ours.loops)} unstable loops for {ours.seconds:g} s: live daemons, emulated radio ({network})"
    )
    notes = []
    for relay in results[1:]:
        notes.append(
            f"Sending everything gave {figure(relay.median_mse / ours.median_mse)} times the median MSE."
        )
    return Group(
        Text(heading, "bold"),
        Text(f"Policy: {models}\n"),
        table(results),
        plot(results, ascii_only),
        *map(Text, notes),
        *busy_note(max(result.paused_s / result.seconds for result in results)),
    )


def busy_note(paused_share: float) -> list[Text]:
    note = f"A busy machine held up the plants {paused_share:.0%} of the time, so these figures are rough."
    return [Text(note)] if paused_share > _NOTED_PAUSE_SHARE else []


def as_svg(results: Sequence[DemoRun], network: str) -> str:
    console = Console(file=io.StringIO(), width=WIDTH, record=True)
    console.print(report(results, network, ascii_only=False))
    return console.export_svg(title="gotl demo")


def plot(results: Sequence[DemoRun], ascii_only: bool) -> Text:
    """The median loop's RMS error over time, on a logarithmic axis that the runs share."""
    blocks = _ASCII_BLOCKS if ascii_only else _BLOCKS
    width = (WIDTH - _AXIS_WIDTH) // len(results) - 2
    curves = [_log_rms(result, width) for result in results]
    low = -0.5
    # Whole decades, and a number of them that divides the rows.
    decades = next((n for n in (2, 3, 4) if max(map(max, curves)) <= low + n), 6)
    rows_per_decade = _PLOT_ROWS // decades
    text = Text("\nRMS error of the median loop\n", no_wrap=True, overflow="crop")
    for row in reversed(range(_PLOT_ROWS)):
        decade, part = divmod(row - rows_per_decade // 2, rows_per_decade)
        text.append(f"{'' if part else f'{10**decade:,}':>{_AXIS_WIDTH - 1}} ", "dim")
        for curve, colour in zip(curves, COLOURS, strict=False):
            eighths = (round(8 * ((value - low) * rows_per_decade - row)) for value in curve)
            text.append("".join(blocks[max(0, min(count, 8))] for count in eighths) + "  ", colour)
        text.append("\n")
    text.append(" " * _AXIS_WIDTH)
    for result, colour in zip(results, COLOURS, strict=False):
        end = f"{result.seconds:g} s"
        text.append(f"0{result.title:^{width - 1 - len(end)}}{end}  ", colour)
    return text + "\n"


def _log_rms(result: DemoRun, columns: int) -> list[float]:
    def mean_square(errors: list[float], column: int) -> float:
        start = len(errors) * column // columns
        return statistics.fmean(errors[start : max(start + 1, len(errors) * (column + 1) // columns)])

    return [
        math.log10(statistics.median(mean_square(loop.squared_errors, column) for loop in result.loops)) / 2
        for column in range(columns)
    ]


def figure(value: float) -> str:
    if math.isnan(value):
        return "-"
    return f"{value:.1f}" if value < 1000 else f"{value:,.0f}"
