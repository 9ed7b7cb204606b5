"""Figures 4 and 5 of the ABSA paper, drawn from the benchmark's rows."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from gotl_models.codebook.bench import Row

_NAMES = {"absa1": "ABSA-1", "absa2": "ABSA-2", "saic": "SAIC", "hoc": "HOC", "hnc": "HNC"}
_COLOURS = {
    "search": "C3",
    "absa2": "black",
    "saic": "C0",
    "random": "C2",
    "hoc": "C1",
    "hnc": "C7",
    "absa1": "C4",
}
_LINES = {"dqn, d = 1": ":", "dqn, d = 2": "-.", "own": "--", "relay": ":"}


def draw(rows: list[Row], path: Path) -> None:
    figure = Figure((13, 5), layout="constrained")
    training, budgets = figure.subplots(1, 2)
    series: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        style = _style(row["method"], row["controller"])
        if row["agents"] == 2:
            series.setdefault((row["method"], row["controller"]), []).append(row)
        elif curve := row.get("curve"):
            training.plot(np.linspace(0, 1, len(curve) + 1)[1:], curve, **style)
        else:
            training.plot([0, 0.5, 1], [row["score"] * row["optimum"]] * 3, **style)
    for key, points in series.items():
        # A single point is a scheme with a budget of its own, which the paper draws as a level.
        symbols = [row["symbols"] for row in points] if len(points) > 1 else [2, 3, 4, 5]
        budgets.plot(symbols, np.broadcast_to([row["score"] for row in points], len(symbols)), **_style(*key))
    training.set(
        title="Figure 4: three agents, three symbols", xlabel="Share of the DQN's training", ylabel="Return"
    )
    budgets.set(
        title="Figure 5: two agents",
        xlabel="Symbols",
        ylabel="Share of the optimal return",
        xticks=[2, 3, 4, 5],
    )
    for axes in (training, budgets):
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
    figure.legend(*budgets.get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=80)


def _style(method: str, controller: str) -> dict[str, Any]:
    detail = "" if controller in ("own", "relay") else f" ({controller.replace('dqn', 'DQN')})"
    return {
        "label": _NAMES.get(method, method) + detail,
        "color": _COLOURS[method],
        "linestyle": _LINES.get(controller, "-"),
        "linewidth": 3 if method == "search" else 1.5,
        "marker": "o" if controller == "belief" else None,
    }
