"""Trace tables with random admission and no outcomes, to be replayed through a network."""

import numpy as np
import polars as pl

from gotl_models.traces.table import conform


def pattern(loops, steps, rate=None, *, run="run", ack=True, frame_bytes=25, seed=0):
    """Each loop admits at `rate`, or at a rate redrawn every 100 steps."""
    rng = np.random.default_rng([seed, loops])
    step = np.tile(np.arange(steps), loops)
    if rate is None:
        rate = rng.uniform(0.01, 0.99, loops * steps // 100 + 1).repeat(100)[: loops * steps]
    table = pl.DataFrame(
        {
            "loop": np.arange(1, loops + 1).repeat(steps),
            "step": step,
            "time_ms": 10.0 * step,
            "admitted": rng.random(loops * steps) < rate,
        }
    )
    sent = pl.when("admitted")
    table = table.with_columns(
        run=pl.lit(run), x=0.0, frame_bytes=sent.then(frame_bytes), ack_requested=sent.then(ack)
    )
    return conform(table, "pattern")


def patterns(loop_counts, steps):
    runs = (pattern(loops, steps, run=f"{index:02}", seed=index) for index, loops in enumerate(loop_counts))
    return pl.concat(runs)
