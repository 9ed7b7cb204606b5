"""What a part of the benchmark is given, what it returns, and how that is printed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gotl_models.lab.trials import Trials
from gotl_models.markdown import table

_NOTED_HELD_SHARE = 0.03

Row = dict[str, Any]


@dataclass(frozen=True)
class BenchSetup:
    seconds: float
    """Of one run."""
    seed: int
    quick: bool = False
    """Only to see that it works: nothing is tuned."""
    thorough: bool = False
    traces: Sequence[Path] = ()
    trace_scale: float = 0.125
    recordings: Sequence[Path] = ()
    trials: Trials = field(default_factory=Trials)


@dataclass
class Measured:
    """One table."""

    name: str
    kind: str
    """`live` or `simulated`."""
    title: str
    columns: dict[str, str]
    """The keys of the rows that are shown, with their headings. The JSON has every key."""
    rows: list[Row]
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        held = max((row.get("held_share", 0.0) for row in self.rows), default=0.0)
        if held > _NOTED_HELD_SHARE:
            self.notes.append(f"The machine was busy and held up a run for {held:.0%} of its time.")

    def cells(self) -> list[list[str]]:
        return [[_cell(row.get(key)) for key in self.columns] for row in self.rows]

    def as_markdown(self) -> str:
        grid = table(list(self.columns.values()), self.cells())
        return "\n\n".join([f"{self.title} ({self.kind}):", grid, *self.notes])


def _cell(value: object) -> str:
    if not isinstance(value, int | float):
        return "" if value is None else str(value)
    if math.isinf(value):
        return "never"
    if abs(value) >= 1e9:
        return f"{value:.0e}"
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 100 else f"{value:.3g}"
