"""Simulated runs as a trace table."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl

from gotl_models.sim.scenario import LoopSpec, Scenario
from gotl_models.traces.table import conform
from gotl_protocol.decision import REASONS


def simulated_traces(scenario: Scenario, seeds: Iterable[int], name: str = "simulated") -> pl.DataFrame:
    """A run for each seed, called NAME/SEED. Loops count from 1."""
    tables = [
        _table(rows, spec).with_columns(
            run=pl.lit(f"{name}/{seed}"), loop=number, sender=int(scenario.gateway_of[number - 1])
        )
        for seed in seeds
        for number, (rows, spec) in enumerate(zip(scenario.log(seed), scenario.loops, strict=True), 1)
    ]
    return conform(pl.concat(tables), name)


def _table(rows: Any, spec: LoopSpec) -> pl.DataFrame:
    plant = spec.plant
    # A loop that starts afresh counts its steps from one again, but a table holds each step once.
    restarts = np.flatnonzero(np.diff(rows["spell"])) + 1
    skipped = np.zeros(len(rows), np.int64)
    skipped[restarts] = rows["step"][restarts - 1] + 1
    columns = {
        name: np.ascontiguousarray(rows[name])
        for name in ("time_ms", "admitted", "sent", "asked", "delay_steps", "rtt_ms", "frame_bytes")
    }
    columns |= {name: np.ascontiguousarray(rows[name]) for name in ("frame", "wait_ms")}
    for name, width in (("x", plant.states), ("reference", plant.states), ("u", plant.inputs)):
        columns[name] = np.ascontiguousarray(rows[name][:, :width])
    told = plant.set_point is not None and plant.set_point.told
    return pl.DataFrame(columns).select(
        "time_ms",
        "admitted",
        pl.col("x").arr.to_list(),
        pl.when(told).then(pl.col("reference").arr.to_list()),
        pl.when(not plant.monitor).then(pl.col("u").arr.to_list()),
        pl.when(pl.col("delay_steps") > 0).then("delay_steps"),
        pl.when(pl.col("rtt_ms") > 0).then("rtt_ms"),
        pl.when("sent").then(pl.col("frame", "wait_ms")),
        step=pl.Series(rows["step"] + skipped.cumsum()),
        reason=pl.Series(REASONS).gather(np.ascontiguousarray(rows["reason"])),
        model=pl.lit(spec.sender.policy.name),
        frame_bytes=pl.when("sent").then("frame_bytes"),
        ack_requested=pl.when("sent").then("asked"),
        delivered=pl.when("sent").then(pl.col("delay_steps") > 0),
    )
