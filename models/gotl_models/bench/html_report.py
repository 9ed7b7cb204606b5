"""One self-contained HTML page, with its plots as inline SVG."""

import io
from html import escape

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from gotl_models.bench.report import LONG_CELL, Plot, ResultTable, Section
from gotl_models.plants import RUNAWAY_MSE

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c; max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ccc }
svg { max-width: 100%; height: auto }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .7rem; border-bottom: 1px solid #e4e4e4; text-align: right }
th:first-child, td:first-child, td.text { text-align: left }
.note { color: #555 }
"""
_MARKERS = "osD^vP*Xhp<>"


def html_report(method: str, sections: list[Section]) -> str:
    parts = [f"<h1>gotl: control error beside its rivals</h1><p>{escape(method)}</p>"]
    for section in sections:
        parts += [
            f"<h2>{escape(section.title)}</h2>",
            *map(_svg, section.plots),
            *map(_table, section.tables),
        ]
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>gotl bench</title>'
    )
    return (
        f'<!doctype html>\n<html lang="en">{head}<style>{_STYLE}</style>\n' + "\n".join(parts) + "\n</html>\n"
    )


def _table(table: ResultTable) -> str:
    def cell(text: str) -> str:
        kind = "text" if len(text) > LONG_CELL else "figure"
        return f'<td class="{kind}">{escape(text)}</td>'

    head = "".join(f"<th>{escape(column)}</th>" for column in table.columns)
    body = "".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in table.rows)
    return (
        f'<h3>{escape(table.title)}</h3><div class="scroll"><table><tr>{head}</tr>{body}</table></div>'
        f'<p class="note">{escape(table.note)}</p>'
    )


def _svg(plot: Plot) -> str:
    # Text stays text, and a $ in a policy's name is no formula.
    with matplotlib.rc_context({"svg.fonttype": "none", "text.parse_math": False}):
        figure = Figure(figsize=(9, 4.2), layout="constrained")
        axes = figure.subplots()
        (_lines if plot.loops else _bars)(axes, plot)
        if plot.logarithmic:
            axis = axes.yaxis if plot.loops else axes.xaxis
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter(StrMethodFormatter("{x:g}"))
            axis.set_minor_formatter(NullFormatter())
        axes.set_title(plot.title, loc="left")
        axes.spines[["top", "right"]].set_visible(False)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()[text.getvalue().index("<svg") :]


def _colour(index: int) -> str:
    """The candidate comes first, and in black."""
    return f"C{index - 1}" if index else "black"


def _lines(axes: Axes, plot: Plot) -> None:
    for i, curve in enumerate(plot.curves):
        line = _MARKERS[i % len(_MARKERS)] + ("--" if i > 10 else "-")  # there are ten colours
        axes.plot(plot.loops, curve.y, line, label=curve.name, color=_colour(i), ms=4, lw=1.2 if i else 2.5)
        if curve.interval:
            low, high = np.transpose(curve.interval)
            axes.vlines(plot.loops, low, high, color=_colour(i), alpha=0.5)
    if plot.logarithmic:
        axes.set(yscale="log", ylim=(1, RUNAWAY_MSE))
    axes.set(xlabel="loops", ylabel=plot.measure, xticks=plot.loops)
    axes.grid(alpha=0.25)
    axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize=9)


def _bars(axes: Axes, plot: Plot) -> None:
    for i, curve in enumerate(plot.curves):
        axes.barh(curve.name, curve.y[0], color=_colour(i))
        if curve.interval:
            axes.plot(curve.interval[0], [i, i], color="grey", marker="|")
    if plot.logarithmic:
        axes.set(xscale="log", xlim=(1, RUNAWAY_MSE))
    axes.set_xlabel(plot.measure)
    axes.invert_yaxis()
