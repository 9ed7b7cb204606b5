"""`gotl traces import`."""

from pathlib import Path
from typing import Annotated

import typer

from gotl_protocol.errors import UsageError

PingInterval = Annotated[
    float | None,
    typer.Option(min=0.01, max=3.6e6, help="For a ping log that does not give its interval. Default: 1000."),
]


def import_(
    sources: Annotated[
        list[Path],
        typer.Argument(
            metavar="SOURCE...",
            help="CSV files, ping logs, trace tables, or folders of CSV, recordings or GO RL TL's files.",
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="FILE.parquet", help="The trace table to write.")],
    ping_interval_ms: PingInterval = None,
) -> None:
    """Read recordings into the trace table that `gotl train` and `gotl network fit` take."""
    from gotl_models.traces.sources import read_sources
    from gotl_models.traces.table import write_table

    if out.suffix.lower() in (".csv", ".tsv", ".txt", ".log"):
        raise UsageError(
            f"--out {out} could replace a recording, and the table is Parquet; end it in .parquet"
        )
    table = read_sources(sources, ping_interval_ms)
    write_table(table, out)
    print(
        f"{out}: {table['run'].n_unique():,} runs, {table.n_unique(['run', 'loop']):,} loop runs, "
        f"{len(table):,} samples, {table['admitted'].sum():,} sent, {table['delivered'].sum():,} delivered, "
        f"{table['rtt_ms'].count():,} ACKed"
    )
