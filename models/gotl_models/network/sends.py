"""The frames that a trace table sent, on one time line, with what is known of their fate."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gotl_models.network.channel import MAX_LOOPS
from gotl_models.traces.table import ROUND_TRIP, STEP_MS
from gotl_protocol.errors import GotlError
from gotl_protocol.wire.sizes import FRAME_BYTES, REPORT_BYTES

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

_DATA_BYTES = FRAME_BYTES + 11  # one exact number
_ACK_BYTES = FRAME_BYTES + REPORT_BYTES
_SAME_FRAME_MS = 1000.0
# Traces do not hold the size of an ACK. Those of the GO RL TL testbed are known by their data frames.
_PAPER_DATA_BYTES = 21
_PAPER_ACK_BYTES = 9
_PING = pl.col("reason").eq_missing(ROUND_TRIP)
_BLIND = (
    pl.col("reason").is_null()
    | _PING
    | ((pl.col("reason") == "policy") & pl.col("model").fill_null("").str.contains(r"^(all|random)(,|$)"))
)
_BETWEEN_RUNS_MS = 100_000.0


@dataclass(frozen=True)
class Sends:
    """A row for each frame, in order of time. Runs follow each other with a long silence between."""

    frames: pl.DataFrame
    step_ms: float
    open_loop: bool
    """False if the table says that a policy or the guard, which react to losses, chose the frames."""
    round_trips: bool
    """Whether these are pings, which count as delivered only if they are answered."""
    crowded_run: str | None
    """A run with more loops than the radio model takes."""

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, column: str) -> NDArray[Any]:
        return self.frames[column].to_numpy(writable=True)


def sends_of(table: pl.DataFrame, tick_jitter_ms: float, seed: int) -> Sends:
    """Lay out a table that is sorted as `read_table` leaves it.

    Columns: `row` in the table; `run` and `loop`, counted from 0; `run_ms`, the recorded time within the run;
    `at_ms` and `step_ms`, for the channel; `size_bytes`, `ack_bytes` (0: no ACK asked for); and the outcome as
    floats, NaN where unknown: `delivered`, `delay_steps` and `rtt_ms`.
    """
    rows = _ticks(table)
    step_ms = float(np.median(rows["recorded_step_ms"].to_numpy()))
    rng = np.random.default_rng(seed)
    # Times that are only step numbers in disguise would put all loops in phase for ever.
    phases = pl.Series(rng.random(rows["series"][-1] + 1)).gather(rows["series"])
    rows = rows.with_columns(phase=phases, late=pl.Series(rng.exponential(size=len(rows)) - 1.0))
    slower = pl.when("nominal").then(1 + tick_jitter_ms / pl.col("step_ms")).otherwise(1.0)
    drift = pl.col("phase") * pl.col("step_ms") + tick_jitter_ms * pl.col("late").cum_sum().over("series")
    rows = rows.with_columns(
        at_ms=pl.col("run_ms") * slower + pl.when("nominal").then(drift).otherwise(0.0),
        step_ms=pl.col("step_ms") * slower,
    )
    ends = rows.group_by("run").agg(pl.col("at_ms").max()).sort("run")["at_ms"] + _BETWEEN_RUNS_MS
    rows = rows.with_columns(pl.col("at_ms") + (ends.cum_sum() - ends).gather(rows["run"]))

    # A daemon gives a size for just the samples that left the host, which are not quite the admitted ones.
    size = pl.col("frame_bytes")
    sized = (size.is_null().any() & size.is_not_null().any()).over("series")
    sent = pl.when(sized).then(size > 0).otherwise("admitted")
    asked = pl.col("ack_requested").fill_null(True)
    ack_bytes = pl.when(size == _PAPER_DATA_BYTES).then(_PAPER_ACK_BYTES).otherwise(_ACK_BYTES)
    wait_ms = pl.col("wait_ms").fill_null(0.0).clip(lower_bound=0)
    arrived = pl.when(pl.col("delay_steps").is_not_null() | pl.col("rtt_ms").is_not_null()).then(True)
    outcome = {
        "delivered": pl.col("delivered").fill_null(arrived),
        "delay_steps": (pl.col("delay_steps") - wait_ms // pl.col("step_ms")).clip(lower_bound=1),
        "rtt_ms": pl.when(asked).then("rtt_ms"),
    }
    rows = rows.filter(sent).with_columns(pl.col("at_ms") + wait_ms)
    frames = _one_for_each_frame(rows).select(
        *("row", "run", "loop", "series", "step", "run_ms", "at_ms", "step_ms"),
        *(value.cast(pl.Float64).fill_null(np.nan).alias(name) for name, value in outcome.items()),
        size_bytes=size.fill_null(_DATA_BYTES).clip(lower_bound=0),
        ack_bytes=pl.when(asked).then(ack_bytes).otherwise(0).cast(pl.Int64),
    )
    blind, pings = table.select(_BLIND.all(), pings=_PING.all()).row(0)
    crowded = rows.filter(pl.col("loop") >= MAX_LOOPS)["name"]
    return Sends(frames.sort("at_ms"), step_ms, blind, pings, next(iter(crowded), None))


def _one_for_each_frame(rows: pl.DataFrame) -> pl.DataFrame:
    """Of the samples that left together, the first stands for their frame."""
    if rows["frame"].null_count() == len(rows):
        return rows
    rows = rows.sort("run", "sender", "frame", "at_ms")
    # The numbers begin again with each session.
    same = pl.all_horizontal(pl.col(name) == pl.col(name).shift() for name in ("run", "sender", "frame"))
    return rows.filter(~(same & (pl.col("at_ms").diff() < _SAME_FRAME_MS)).fill_null(False))


def _ticks(table: pl.DataFrame) -> pl.DataFrame:
    """Number the runs and loops, and find each loop's step."""
    if table.is_empty():
        raise GotlError("the traces hold no samples; record or import some first")
    rows = table.drop(
        "x", "u", "reference", "reason", "model", "name", "gateway", "goal", "value", "link", "settings"
    ).with_row_index("row")
    rows = rows.with_columns(series=pl.struct("run", "loop").rle_id().cast(pl.Int64), name="run")
    rows = rows.with_columns(run=pl.col("run").rle_id().cast(pl.Int64))
    pace = pl.col("time_ms").diff() / pl.col("step").diff()
    loops = rows.group_by("series", maintain_order=True).agg(
        pl.col("run").first(),
        # Loops of one daemon share its radio.
        radio=pl.coalesce(pl.col("sender").first(), -1 - pl.col("series").first()),
        step_ms=STEP_MS,
        nominal=(pace.max() - pace.min() < 1e-6).fill_null(False),
    )
    usual_ms = loops["step_ms"].filter(loops["step_ms"] > 0).median()
    if usual_ms is None:
        raise GotlError("time_ms does not advance with step in these traces; give each sample its time")
    loops = (
        loops.with_row_index("place")
        .with_columns(pl.col("place").min().over("run", "radio"))
        .select(
            step_ms=pl.when(pl.col("step_ms") > 0).then("step_ms").otherwise(usual_ms),
            nominal="nominal",
            loop=(pl.col("place").rank("dense").over("run") - 1).cast(pl.Int64),
        )
    )
    rows = rows.with_columns(*loops[rows["series"]]).with_columns(
        run_ms=pl.col("time_ms") - pl.col("time_ms").min().over("run"), recorded_step_ms="step_ms"
    )
    return rows
