"""Whether a trace table can support the paper's method, and the unit in which to measure its deviations."""

import numpy as np
import polars as pl

from gotl_models.paper.environment import Transitions
from gotl_models.paper.states import matrix, replay_states, stretches, values_and_references
from gotl_protocol.errors import GotlError

LEAST_STEPS = 5000

_LEAST_ASKING_SHARE = 0.5
_LEAST_COVERAGE = 0.25
_LEAST_CALM_STEPS = 30
_WIDEST_NOISE_RATIO = 10.0
_FARTHEST_CALM_UNITS = 10.0
_MEDIAN_OF_NORMAL = 0.6745

_COLLECT = "record with `gotl sensor --policy random`, or use the default method"


def prepare(table: pl.DataFrame) -> tuple[Transitions, float]:
    """Return the table's transitions and their unit, or say why the method cannot learn from it."""
    parts = stretches(table)
    if (steps := len(table) - len(parts)) < LEAST_STEPS:
        raise _cannot(
            f"they hold {steps:,} consecutive steps and it needs {LEAST_STEPS:,}; record for longer"
        )
    if table["admitted"].n_unique() == 1:
        raise _cannot(
            f"they show only one decision, and it must see samples admitted and dropped; {_COLLECT}"
        )
    asked = table.filter("admitted")["ack_requested"].drop_nulls()
    if not table["rtt_ms"].count() or asked.sum() < _LEAST_ASKING_SHARE * len(asked):
        raise _cannot(f"it needs an ACK for each frame, in rtt_ms, and few or none asked for one; {_COLLECT}")
    unit = _noise(parts)
    states = replay_states(table, unit)
    if np.quantile(np.abs(states.x), 0.02) > _FARTHEST_CALM_UNITS:
        raise _cannot(
            "x is never near its reference, which is 0 unless given; add the set point as `reference`"
        )
    transitions = Transitions(states)
    if transitions.coverage < _LEAST_COVERAGE:
        raise _cannot(
            f"only {transitions.coverage:.0%} of their states show both decisions often enough; "
            "record for longer, with `gotl sensor --policy random`"
        )
    return transitions, unit


def _noise(parts: list[pl.DataFrame]) -> float:
    """The size of what no linear model predicts, rounded to 1, 1.6, 2.5, 4 or 6.3 times a power of ten.

    It is 1 for the paper's plants.
    """
    sizes = []
    for rows in parts:
        x, reference = values_and_references(rows)
        u = matrix(rows["u"], max(1, rows["u"].list.len().fill_null(0).to_numpy().max()))
        known = np.hstack([x[1:-1], x[:-2], u[2:], np.ones_like(x[2:, :1])])
        # A loop that ran away sits still at a limit, and its large values would decide the fit.
        moving = np.flatnonzero((x[2:] != x[1:-1]).any(axis=1))
        deviation = np.abs(x - reference).sum(axis=1)[1:-1]
        calm = moving[np.argsort(deviation[moving], kind="stable")[: len(moving) // 3]]
        if len(calm) >= _LEAST_CALM_STEPS + known.shape[1]:
            residual = x[2:][calm] - known[calm] @ np.linalg.lstsq(known[calm], x[2:][calm])[0]
            sizes.append(np.linalg.norm(np.median(np.abs(residual), axis=0)) / _MEDIAN_OF_NORMAL)
    if not sizes or np.median(sizes) == 0:
        raise _cannot("x hardly moves, or they come in pieces of under 100 steps; use the default method")
    low, high = np.quantile(sizes, (0.1, 0.9), method="nearest")
    if high > _WIDEST_NOISE_RATIO * low:
        raise _cannot(
            f"their loops' noise runs from {low:.2g} to {high:.2g}, and such a model has one scale; "
            "train on each kind of loop apart, or use the default method"
        )
    return float(f"{10 ** (round(5 * np.log10(np.median(sizes))) / 5):.2g}")


def _cannot(reason: str) -> GotlError:
    return GotlError(f"the paper's method cannot learn from these traces: {reason}")
