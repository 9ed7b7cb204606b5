"""How well a network matches traces: delivery and delay by the loop's own rate and the others' load."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from gotl_models.network.replay import OUTCOME, outcome_of
from gotl_models.network.sends import Floats, Sends, sends_of
from gotl_models.network.spec import AnyNetwork
from gotl_protocol.errors import GotlError

# Frames a step. The others' load is the sum of their rates, each capped at what one testbed radio can send.
OWN_EDGES = (0.15, 0.3, 0.45, 0.65)
OTHERS_EDGES = (1e-9, 0.25, 0.5, 1.0)
OWN_NAMES = ("< 0.15", "0.15-0.3", "0.3-0.45", "0.45-0.65", "> 0.65")
OTHERS_NAMES = ("alone", "< 0.25", "0.25-0.5", "0.5-1", "> 1")
GAP_EDGES = (2, 3, 5)  # steps since the loop's frame before
_RATE_CAP = 0.42

BLOCK_STEPS = 100
# The start of a block still shows the load of the block before.
SCORED = (pl.col("block") > 0) & (pl.col("run_step") % BLOCK_STEPS).is_between(25, 98)
_MIN_CELL_FRAMES = 50
_IDLE_GAP_STEPS = 5
_MIN_IDLE_FRAMES = 20


@dataclass(frozen=True)
class Cell:
    """Pairs are (traces, model). Delay is NaN where the traces have none."""

    own: str
    others: str
    frames: int
    delivery: tuple[float, float]
    delay_steps: tuple[float, float]


@dataclass(frozen=True)
class FitScore:
    """Errors are means over the cells, and None where the traces hold nothing to compare with."""

    cells: list[Cell]
    delivery_error: float
    delay_error: float | None  # relative
    idle_rtt_ms: tuple[float, float] | None  # the median in the traces and in the model
    idle_within_step: tuple[float, float] | None  # the share of idle frames in time for the next step

    @property
    def rtt_error(self) -> float | None:
        return abs(self.idle_rtt_ms[1] / self.idle_rtt_ms[0] - 1) if self.idle_rtt_ms else None

    @property
    def close(self) -> bool:
        """Whether the network can stand in for the one that made the traces."""
        return self.delivery_error <= 0.05 and max(self.delay_error or 0, self.rtt_error or 0) <= 0.2


def score_network(network: AnyNetwork, table: pl.DataFrame, seed: int = 0) -> FitScore:
    """Replay `table` through `network` and compare with what the table recorded."""
    sends = sends_of(table, network.tick_jitter_ms, seed)
    return compare(sends, outcome_of(network, sends, seed))


def compare(sends: Sends, outcome: Floats, chosen: pl.Series | None = None) -> FitScore:
    """Score the modelled `outcome` of `sends`, on the `chosen` frames or on all."""
    modelled = (pl.Series(f"model_{name}", values) for name, values in zip(OUTCOME, outcome, strict=True))
    # Where a policy chose the frames, losses cause load as well, so only the load before a frame may sort it.
    frames = with_loads(sends, BLOCK_STEPS, blocks_ago=0 if sends.open_loop else 1)
    frames = frames.with_columns(modelled, chosen=True if chosen is None else chosen)
    if not sends.open_loop:
        frames = _given_last_outcome(frames)
    frames = frames.with_columns(idle=idle(frames)).filter("chosen").fill_nan(None)
    rows = (
        frames.filter(SCORED, pl.col("delivered").is_not_null())
        .group_by(own=classes("own", OWN_EDGES), others=classes("others", OTHERS_EDGES))
        .agg(pl.len(), pl.col("delivered", "model_delivered", "delay_steps", "model_delay_steps").mean())
        .filter(pl.col("len") >= _MIN_CELL_FRAMES)
        .sort("own", "others")
        .with_columns(pl.col(pl.Float64).fill_null(np.nan))
    )
    cells = [
        Cell(OWN_NAMES[own], OTHERS_NAMES[others], count, (got, model_got), (delay, model_delay))
        for own, others, count, got, model_got, delay, model_delay in rows.rows()
    ]
    if not cells:
        raise GotlError("the traces hold too few frames of known delivery to compare; record for longer")
    delays = np.array([cell.delay_steps for cell in cells if not np.isnan(cell.delay_steps[0])])
    quiet = frames.filter("idle")
    return FitScore(
        cells,
        float(np.mean([abs(cell.delivery[1] - cell.delivery[0]) for cell in cells])),
        # A model that delivers nothing in a cell is wholly wrong about its delay.
        float(np.nan_to_num(abs(delays[:, 1] / delays[:, 0] - 1), nan=1.0).mean()) if len(delays) else None,
        _pair(quiet, "rtt_ms", pl.all().median()),
        _pair(quiet, "delay_steps", (pl.all() == 1).mean()),
    )


def with_loads(sends: Sends, block_steps: int, blocks_ago: int = 0) -> pl.DataFrame:
    """Add each frame's `block` of time, the `own` and `others` load in it or before it, and the loop's `gap`."""
    run_step = (pl.col("run_ms") / sends.step_ms + 1e-6).floor().cast(pl.Int64)
    gap = pl.col("step").diff().over("series").fill_null(block_steps)
    frames = sends.frames.with_columns(run_step=run_step, block=run_step // block_steps, gap=gap)
    loads = frames.group_by("run", "series", pl.col("block") + blocks_ago).agg(own=pl.len() / block_steps)
    capped = pl.col("own").clip(upper_bound=_RATE_CAP)
    totals = loads.group_by("run", "block").agg(others=capped.sum())
    return (
        frames.join(loads, on=("run", "series", "block"), how="left", maintain_order="left")
        .join(totals, on=("run", "block"), how="left", maintain_order="left")
        .with_columns(pl.col("own", "others").fill_null(0.0))
        .with_columns(others=(pl.col("others") - capped).round(6))
    )


def _given_last_outcome(frames: pl.DataFrame) -> pl.DataFrame:
    """Restate modelled delivery as the model's chance of it after the outcome that the loop really had last.

    A policy sends more after a loss, so more of its frames meet a burst of loss than would in a replay,
    where bursts come at other times. The right model would seem wrong.
    """
    alike = {
        "own_class": classes("own", OWN_EDGES),
        "others_class": classes("others", OTHERS_EDGES),
        "gap_class": classes("gap", GAP_EDGES),
    }
    frames = frames.with_columns(**alike, last=pl.col("delivered").shift().over("series"))
    chances = frames.group_by(*alike, last=pl.col("model_delivered").shift().over("series")).agg(
        chance=pl.col("model_delivered").mean()
    )
    frames = frames.join(chances, on=(*alike, "last"), how="left", maintain_order="left")
    return frames.with_columns(model_delivered=pl.coalesce("chance", "model_delivered"))


def idle(frames: pl.DataFrame) -> pl.Series:
    """The frames that met the least traffic: after a pause of their own loop, at the lowest total load."""
    load = frames["own"] + frames["others"]
    settled = frames["block"] > 0
    paused = settled & (frames["gap"] >= _IDLE_GAP_STEPS)
    if paused.sum() < 10 * _MIN_IDLE_FRAMES:
        paused = settled & (frames["gap"] >= frames["gap"].median())
    return paused & (load <= max(OWN_EDGES[0], load.filter(paused).quantile(0.1) or 0.0))


def classes(column: str, edges: tuple[float, ...]) -> pl.Expr:
    return pl.sum_horizontal(pl.col(column) >= edge for edge in edges).cast(pl.Int64)


def _pair(frames: pl.DataFrame, column: str, statistic: pl.Expr) -> tuple[float, float] | None:
    if frames[column].count() < _MIN_IDLE_FRAMES:
        return None
    recorded, modelled = frames.select(column, f"model_{column}").select(statistic).row(0)
    return recorded, modelled or 0.0
