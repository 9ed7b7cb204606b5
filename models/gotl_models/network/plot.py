"""The picture of a fit: a radio's delivery and delay cell by cell, or the tail of an IP link's round trip."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from gotl_models.network.figures import Match
from gotl_models.network.score import OTHERS_NAMES, OWN_NAMES, FitScore

_MOST_POINTS = 400


def plot_tail(match: Match, title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4.8), layout="constrained")
    figure.suptitle(title, parse_math=False)
    axes = figure.subplots()
    least = 1 / len(match.round_trips_ms[0])
    beyond = np.geomspace(1, least, _MOST_POINTS)
    for rtt_ms, style, label in zip(match.round_trips_ms, ("-", "--"), ("traces", "model"), strict=True):
        if len(rtt_ms):
            axes.loglog(np.quantile(rtt_ms, 1 - beyond).clip(0.01), beyond, style, label=label)
    axes.set(xlabel="Round trip (ms)", ylabel="Share that took longer")
    axes.grid(alpha=0.3, which="both")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)


def plot_score(score: FitScore, title: str, path: Path) -> None:
    """Write a PNG, SVG or PDF file, by the suffix of `path`."""
    figure = Figure(figsize=(11, 4.8), layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = {"delivery": "Share of frames delivered"}
    if score.delay_error is not None:
        panels["delay_steps"] = "Mean delay (steps)"
    legend = [
        Line2D([], [], color="black", marker="o", linestyle="", label="traces"),
        Line2D([], [], color="black", marker="x", label="model"),
    ]
    for axes, (quantity, label) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        for index, others in enumerate(OTHERS_NAMES):
            cells = [cell for cell in score.cells if cell.others == others]
            own = [OWN_NAMES.index(cell.own) for cell in cells]
            axes.plot(own, [getattr(cell, quantity)[0] for cell in cells], "o", color=f"C{index}")
            axes.plot(own, [getattr(cell, quantity)[1] for cell in cells], "x-", color=f"C{index}")
            if cells and quantity == "delivery":
                legend.append(Line2D([], [], color=f"C{index}", linewidth=5, label=f"others: {others}"))
        axes.set_xticks(range(len(OWN_NAMES)), OWN_NAMES)
        axes.set(xlabel="The loop's own rate (frames a step)", ylabel=label, ylim=(0, None))
        axes.grid(alpha=0.3)
    figure.legend(handles=legend, loc="outside right center", frameon=False)
    figure.savefig(path, dpi=120)
