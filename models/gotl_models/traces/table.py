"""The trace table: its columns, and reading and writing it as Parquet.

Every table that leaves this module has exactly the columns of `SCHEMA`, is sorted by run, loop and step, and
holds each of those once. Steps may have gaps.
"""

import itertools
import sys
from pathlib import Path

import polars as pl

from gotl.runtime.files import replacing
from gotl_protocol.errors import GotlError

FORMAT_VERSION = 2
"""It allows an x that is empty or lacks components. A table that has neither is written as format 1."""
_VERSION_KEY = "gotl.traces.version"

SCHEMA = pl.Schema(
    {
        "run": pl.String(),
        "loop": pl.Int64(),
        "step": pl.Int64(),
        "time_ms": pl.Float64(),
        "x": pl.List(pl.Float64),
        "admitted": pl.Boolean(),
        "reference": pl.List(pl.Float64),
        "u": pl.List(pl.Float64),  # the input that produced this row's x
        "reason": pl.String(),
        "model": pl.String(),
        "frame_bytes": pl.Int64(),
        "ack_requested": pl.Boolean(),
        "delivered": pl.Boolean(),
        "delay_steps": pl.Int64(),  # 1: in time for the next step's u
        "rtt_ms": pl.Float64(),
        "name": pl.String(),
        "gateway": pl.String(),
        "goal": pl.String(),
        "value": pl.String(),  # JSON
        "link": pl.String(),
        "sender": pl.Int64(),
        "frame": pl.Int64(),
        "wait_ms": pl.Float64(),
        "settings": pl.String(),  # JSON of `LoopSettings`
    }
)
KEY = ("run", "loop", "step")
REQUIRED = (*KEY, "time_ms", "x", "admitted")
_PACE = pl.col("time_ms").diff() / pl.col("step").diff()
STEP_MS = pl.when(_PACE.median() > 0).then(_PACE.median()).otherwise(_PACE.mean())
"""Of one loop's rows. The mean serves an app that writes several steps at once."""
ROUND_TRIP = "round_trip"
"""The `reason` of a row from a log of round trips, whose `delivered` tells of both ways together."""
_WHOLE_X = pl.col("x").list.drop_nulls().list.len() >= pl.col("x").list.len().clip(lower_bound=1)
_CHECKED_ROWS = 2**20  # at a time, so that the checks need little memory beside the table


def is_table(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() == ".parquet" or file.read(4) == b"PAR1"


def read_table(path: Path) -> pl.DataFrame:
    """Read any Parquet file that keeps the contract, whichever program wrote it."""
    with path.open("rb") as file:
        try:
            version = pl.read_parquet_metadata(file).get(_VERSION_KEY, "1")
            if version not in map(str, range(1, FORMAT_VERSION + 1)):
                raise GotlError(
                    f"{path} has trace format {version}, and this gotl reads up to {FORMAT_VERSION}; upgrade gotl"
                )
            file.seek(0)
            table = pl.read_parquet(file)
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
            raise GotlError(
                f"{path} is not a readable Parquet file; make a trace table with 'gotl traces import'"
            ) from error
    if table.is_empty():
        raise GotlError(f"{path} holds no samples; record or import some first")
    return conform(table, str(path))


def write_table(table: pl.DataFrame, path: Path) -> None:
    """Replace `path` in one step. Optional columns may be missing from `table`."""
    table = conform(table, str(path))
    version = FORMAT_VERSION if any(part.select(~_WHOLE_X.all()).item() for part in _parts(table)) else 1
    with replacing(path) as scratch, scratch.open("wb") as file:
        try:
            table.write_parquet(file, metadata={_VERSION_KEY: str(version)})
        except pl.exceptions.PolarsError as error:
            raise OSError(str(error).rpartition("error: ")[2]) from error


def signals_of(table: pl.DataFrame) -> pl.DataFrame:
    """The rows that a plant or a signal can be learnt from: complete, of a steady shape, and no events."""
    width = pl.col("x").list.len()
    rows = table.filter(_WHOLE_X, pl.col("goal").ne_missing("event"))
    return rows.filter(width == width.last().over("run", "loop"))


def as_round_trips(table: pl.DataFrame) -> pl.DataFrame:
    """Complete a table that has no signal. A round trip that is empty or negative was never answered."""
    rtt_ms = pl.when(pl.col("rtt_ms") >= 0).then("rtt_ms")
    return table.with_columns(
        x=0.0,
        admitted=True,
        reason=pl.lit(ROUND_TRIP),
        ack_requested=True,
        delivered=rtt_ms.is_not_null(),
        rtt_ms=rtt_ms,
    )


def say(source: Path, text: str) -> None:
    print(f"gotl: {source}: {text}", file=sys.stderr)


def conform(table: pl.DataFrame, source: str) -> pl.DataFrame:
    """Check `table` and bring it to `SCHEMA`. Errors name `source`."""
    if missing := [name for name in REQUIRED if name not in table.columns]:
        raise GotlError(f"{source} has no column {', '.join(missing)}; traces need {', '.join(REQUIRED)}")
    table = table.with_columns(
        _typed(table[name], source) if name in table.columns else pl.lit(None, dtype).alias(name)
        for name, dtype in SCHEMA.items()
    ).select(SCHEMA.names())
    for name in REQUIRED:
        if table[name].has_nulls():
            row = table[name].is_null().arg_true()[0] + 1
            raise GotlError(f"{source}: {name} is empty in row {row}; fill it in or remove the row")
    same_run = pl.col("run") == pl.col("run").shift()
    same_loop = same_run & (pl.col("loop") == pl.col("loop").shift())
    earlier = (
        (pl.col("run") < pl.col("run").shift())
        | (same_run & (pl.col("loop") < pl.col("loop").shift()))
        | (same_loop & (pl.col("step") < pl.col("step").shift()))
    )
    if any(part.select(earlier.any()).item() for part in _parts(table)):
        order = table.select(pl.arg_sort_by(KEY)).to_series()
        table = pl.DataFrame(
            [each if each.null_count() == len(each) else each.gather(order) for each in table]
        )
    width, plain = pl.col("x").list.len(), pl.col("value").is_null()
    faults = {
        "appears twice; give each experiment its own run": same_loop & (pl.col("step").diff() == 0),
        "has an x of another length than the step before": same_loop
        & plain
        & plain.shift()
        & (width != width.shift()),
        "has an x that is empty or not finite; remove the row": (plain & (width == 0))
        | pl.col("x").list.eval(~pl.element().is_finite().fill_null(True)).list.any(),
        "has a time_ms that is not finite": pl.col("time_ms").is_infinite(),
        "has a negative delay_steps; leave it empty where unknown": pl.col("delay_steps") < 0,
        "has a negative or infinite rtt_ms; leave it empty where unknown": (pl.col("rtt_ms") < 0)
        | pl.col("rtt_ms").is_infinite(),
    }
    for part, (fault, found) in itertools.product(_parts(table), faults.items()):
        for run, loop, step in part.filter(found).select(KEY).head(1).rows():
            raise GotlError(f"{source}: run {run!r}, loop {loop}, step {step} {fault}")
    return table


def _parts(table: pl.DataFrame) -> list[pl.DataFrame]:
    """They overlap by a row, so that each row is seen beside the one before."""
    return [table.slice(start, _CHECKED_ROWS + 1) for start in range(0, len(table), _CHECKED_ROWS)]


def _typed(column: pl.Series, source: str) -> pl.Series:
    wanted = SCHEMA[column.name]
    if column.dtype.is_float() and column.is_nan().any():
        column = column.fill_nan(None)  # how pandas writes a gap in a column of numbers
    if column.dtype == wanted:
        return column
    if column.null_count() == len(column):
        return pl.Series(column.name, dtype=wanted).clear(len(column))
    try:
        if wanted == pl.List and column.dtype.is_numeric():
            listed = pl.when(column.is_not_null()).then(
                column.cast(pl.Float64).reshape((-1, 1)).arr.to_list()
            )
            return pl.select(listed.alias(column.name)).to_series()
        typed = column.cast(wanted)
        # A cast would quietly turn 1.5 into 1, 2 into true and a date into a count.
        exact = wanted in (pl.Int64, pl.Boolean) and column.dtype.is_numeric()
        foreign = column.dtype.is_temporal() or (wanted == pl.List and column.dtype == pl.String)
        if not foreign and not (exact and (typed.cast(column.dtype) != column).any()):
            return typed
    except pl.exceptions.PolarsError:
        pass
    raise GotlError(f"{source}: column {column.name} holds {column.dtype} values that are not {wanted}")
