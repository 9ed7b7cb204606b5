"""`gotl bench codebook`."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Literal

import typer

from gotl.runtime.files import replacing
from gotl_models.commands.codebook import AsJson, Effort, Seed
from gotl_protocol.errors import UsageError

_DETAIL = ("curve", "optimum", "expected_return", "standard_error")


def codebook(
    method: Annotated[
        Literal["paper", "search", "stress", "continuous"],
        typer.Option(
            help="paper: figures 4 and 5 of ABSA with the search added. search: its table of scores. "
            "stress: walls and lost messages. continuous: the codecs on a 12-state plant."
        ),
    ] = "paper",
    out: Annotated[
        Path | None, typer.Option(help="The paper's figures: a .png, .svg or .pdf. Default: codebook.png.")
    ] = None,
    seed: Seed = 0,
    effort: Effort = 1.0,
    as_json: AsJson = False,
) -> None:
    """Learn every codebook afresh and compare the returns. The default takes about a quarter of an hour."""
    from rich.console import Console
    from rich.table import Table

    from gotl_models.codebook import bench, figures
    from gotl_models.codebook.learning import Recipe

    if out and method != "paper":
        raise UsageError("only --method paper draws figures; leave out --out")
    out = out or Path("codebook.png")
    if out.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"cannot draw into {out}; end the name in .png, .svg or .pdf")
    if method == "continuous":
        from gotl_models.codebook.continuous import compare

        pending = compare(seed, effort)
    else:
        experiment = {"paper": bench.paper, "search": bench.search_table, "stress": bench.stress}[method]
        pending = experiment(Recipe(seed=seed, effort=effort))
    rows, lines = [], []
    with ExitStack() as stack:
        picture = stack.enter_context(replacing(out)) if method == "paper" else None
        for row in pending:
            rows.append(row)
            lines.append({key: _text(value) for key, value in row.items() if key not in _DETAIL})
            print(", ".join(map(" ".join, lines[-1].items())), file=sys.stderr, flush=True)
        if picture:
            figures.draw(rows, picture)
            print(f"figures: {out}", file=sys.stderr)
    if as_json:
        print(json.dumps(rows))
        return
    keys = dict.fromkeys(key for line in lines for key in line)
    columns = [key for key in keys if len({line.get(key) for line in lines}) > 1]
    table = Table(*(column.replace("_", " ") for column in columns), box=None)
    for line in lines:
        table.add_row(*(line.get(column, "") for column in columns))
    Console().print(table)


def _text(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
