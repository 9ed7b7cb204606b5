"""Recovers plants and their controllers from the x and u of a trace table.

The plant is a least-squares fit of x[k] = A x[k-1] + B u[k] + w. The delays say which samples the controller
had at each step, so its estimate can be rebuilt, and its gains are a second least-squares fit.
"""

import math
from dataclasses import dataclass

import numpy as np
import polars as pl
from pydantic import ValidationError

from gotl.plants.spec import PlantSpec
from gotl_models.plants.dynamics import new_plant, squared_error, step_plant
from gotl_protocol.control import MAX_INPUTS, MAX_STATES, receive

_MOST_LOOPS = 12
_LEAST_STEPS, _MOST_STEPS = 300, 5000
_LARGEST_UNEXPLAINED = 0.1  # share of the input's variance


@dataclass(frozen=True)
class _Stretch:
    """Consecutive steps of one loop that follow a linear law: `wanted` = [A B] `given` + noise."""

    rows: pl.DataFrame
    x: np.ndarray
    u: np.ndarray
    calm: np.ndarray
    given: np.ndarray
    wanted: np.ndarray
    noise: np.ndarray

    @property
    def period_ms(self) -> float:
        return float(np.median(np.diff(self.rows["time_ms"].to_numpy())))


def identify_plants(table: pl.DataFrame) -> list[PlantSpec]:
    """The distinct plants among some loops spread over the table; empty if none can be recovered."""
    known = table.filter(pl.col("u").is_not_null())
    number = (pl.col("step").diff() != 1).fill_null(True).cum_sum().over("run", "loop")
    stretches = (
        known.with_columns(stretch=number)
        .filter(pl.len().over("run", "loop", "stretch") >= _LEAST_STEPS)
        .partition_by("run", "loop", "stretch")
    )
    chosen = stretches[:: max(1, len(stretches) // _MOST_LOOPS)]
    groups: list[list[_Stretch]] = []
    for stretch in filter(None, (_stretch(rows.head(_MOST_STEPS)) for rows in chosen)):
        group = next((group for group in groups if _same_plant(stretch, group[0])), None)
        if group is None:
            groups.append([stretch])
        else:
            group.append(stretch)
    return list(filter(None, map(_identify, groups)))


def _stretch(rows: pl.DataFrame) -> _Stretch | None:
    if any(rows[column].list.len().n_unique() > 1 for column in ("x", "u")):
        return None
    x, u = np.array(rows["x"].to_list()), np.array(rows["u"].to_list())
    n, m = x.shape[1], u.shape[1]
    if n > MAX_STATES or not 1 <= m <= MAX_INPUTS:
        return None
    # Steps on which the plant had run away, or sat at a stop, do not follow the linear law.
    offset = np.abs(x - np.median(x, axis=0))
    calm = (offset <= 30 * np.quantile(offset, 0.25, axis=0) + 10 * np.median(offset, axis=0)).all(axis=1)
    calm &= (np.abs(x) < np.abs(x).max(axis=0)).all(axis=1)
    usable = calm[1:] & calm[:-1]
    given, wanted = np.hstack([x[:-1], u[1:]])[usable], x[1:][usable]
    fit = _regress(given, wanted)
    if fit is None or not _is_white(fit[1]):
        return None
    return _Stretch(rows, x, u, calm, given, wanted, fit[1].std(axis=0))


def _dynamics(stretches: list[_Stretch]) -> np.ndarray:
    """[A B], fitted to all of `stretches` at once."""
    given, wanted = np.vstack([s.given for s in stretches]), np.vstack([s.wanted for s in stretches])
    fit = _regress(given, wanted, strict=False)
    assert fit is not None  # each stretch is long enough by itself
    return fit[0]


def _same_plant(one: _Stretch, other: _Stretch) -> bool:
    """Whether one fit explains both as well as their own do, but for chance.

    Under feedback one loop pins A down poorly, so copies of a plant would otherwise pass for different ones.
    """
    if (one.x.shape[1], one.u.shape[1]) != (other.x.shape[1], other.u.shape[1]):
        return False
    if not np.allclose(one.noise, other.noise, rtol=0.3, atol=0):
        return False
    if not math.isclose(one.period_ms, other.period_ms, rel_tol=0.1):
        return False
    both = _dynamics([one, other])
    for own in (one, other):
        steps, terms = own.given.shape
        missed = np.square(own.wanted - own.given @ both.T).mean(axis=0)
        # By chance the excess is at most chi-squared in `terms`, over `steps`.
        if (missed > own.noise**2 * (1 + (12 + 3 * terms) / steps)).any():
            return False
    return True


def _identify(group: list[_Stretch]) -> PlantSpec | None:
    """The plant that all these stretches follow, with the one controller that they are taken to share."""
    rows = pl.concat(stretch.rows for stretch in group)
    x, u = np.vstack([s.x for s in group]), np.vstack([s.u for s in group])
    # No difference may reach from one stretch into the next.
    calm = np.concatenate([np.r_[False, s.calm[1:]] for s in group])
    n = x.shape[1]
    a, b = np.hsplit(_dynamics(group), [n])
    told = rows["reference"].null_count() == 0
    reference = np.array(rows["reference"].to_list()) if told else np.zeros_like(x)
    laws = [
        _law(np.vstack([_estimates(s, a, b, how) for s in group]) - reference, u, calm, how)
        for how in ("predict", "hold")
    ]
    unexplained, controller = min(laws, key=lambda law: law[0])
    if unexplained > _LARGEST_UNEXPLAINED:
        return None
    centre = np.median(reference if told else x, axis=0)
    if not told:
        centre[np.abs(centre) < np.median(np.abs(x - centre), axis=0)] = 0.0
    spread = x[calm].std(axis=0)
    values = {
        "period_ms": group[0].period_ms,
        "A": a.tolist(),
        "B": b.tolist(),
        "noise": np.mean([s.noise for s in group], axis=0).tolist(),
        "initial": centre.tolist(),
        "clip": float(1e5 * spread.max() + np.abs(centre).max()),
        "weights": (spread.max() ** 2 / spread**2).tolist(),
        "controller": controller,
        "set_point": {"values": [centre.tolist()], "told": told},
    }
    try:
        plant = PlantSpec.model_validate(values)
    except ValidationError:
        return None
    return plant if _settles(plant, 100 * n * spread.max() ** 2) else None


def _estimates(stretch: _Stretch, a: np.ndarray, b: np.ndarray, estimator: str) -> np.ndarray:
    """Row k: what the controller took x[k-1] to be when it computed u[k]. NaN until it has a sample."""
    x, u, delays = stretch.x, stretch.u, stretch.rows["delay_steps"].fill_null(0).to_numpy()
    newest = np.full(len(x) + 1, -1)
    arrived = np.flatnonzero(delays > 0)
    np.maximum.at(newest, np.minimum(arrived + delays[arrived], len(x)), arrived)
    newest = np.maximum.accumulate(newest)
    estimates = np.full_like(x, np.nan)
    for k in np.flatnonzero(newest[:-1] >= 0):
        fresh = newest[k] != newest[k - 1]
        estimate = x[newest[k]] if fresh else estimates[k - 1]
        if estimator == "predict":
            for step in range(newest[k] + 1 if fresh else k - 1, k):
                estimate = a @ estimate + b @ u[step]
        estimates[k] = estimate
    return estimates


def _law(e: np.ndarray, u: np.ndarray, calm: np.ndarray, estimator: str) -> tuple[float, dict[str, object]]:
    """Fit the differences of the PID law, in which the sum drops out. Also return the share unexplained."""
    n = e.shape[1]
    at_stop = [(u == edge) & ((u == edge).sum(axis=0) > 2) for edge in (u.min(axis=0), u.max(axis=0))]
    free = calm & ~(at_stop[0] | at_stop[1]).any(axis=1) & np.isfinite(e).all(axis=1)
    usable = free[2:] & free[1:-1] & free[:-2]
    terms = np.hstack([np.diff(e, axis=0)[1:], e[2:], np.diff(e, 2, axis=0), np.ones((len(e) - 2, 1))])
    change = -np.diff(u, axis=0)[1:][usable]
    terms = terms[usable]
    # A delay that was recorded one step off spoils a few estimates badly, so the worst rows are left out.
    kept = np.ones(len(terms), bool)
    for _ in range(6):
        fit = _regress(terms[kept], change[kept], strict=False)
        if fit is None or not change[kept].any():
            return np.inf, {}
        misses = np.abs(change - terms @ fit[0].T).sum(axis=1)
        kept = misses <= np.quantile(misses, 0.8)
    assert fit is not None
    kp, ki, kd = (fit[0][:, i * n : (i + 1) * n] for i in range(3))
    # A sum that is only fitting error would wind up in the simulator.
    if estimator == "predict" and np.abs(ki).max() < 0.03 * np.abs(kp).max():
        ki = 0 * ki
    law: dict[str, object] = {"kind": "pid", "estimator": estimator}
    law |= {"Kp": kp.tolist(), "Ki": ki.tolist(), "Kd": kd.tolist()}
    for name, stops, edge in zip(("u_min", "u_max"), at_stop, (u.min(axis=0), u.max(axis=0)), strict=True):
        if stops.any(axis=0).all():
            law[name] = edge.tolist()
    return float(fit[1].var(axis=0).sum() / change[kept].var(axis=0).sum()), law


def _regress(
    given: np.ndarray, wanted: np.ndarray, strict: bool = True
) -> tuple[np.ndarray, np.ndarray] | None:
    """The matrix that maps rows of `given` to `wanted`, and what is left over."""
    if len(given) < _LEAST_STEPS // 2:
        return None
    size = np.abs(given).max(axis=0) + 1e-300
    solution, _, rank, _ = np.linalg.lstsq(given / size, wanted, rcond=1e-7)
    # On a perfect link u is a fixed function of x, and A cannot be told from B.
    if strict and rank < given.shape[1]:
        return None
    return solution.T / size, wanted - given / size @ solution


def _is_white(residue: np.ndarray) -> bool:
    """Under feedback, a disturbance that lasts biases the fit. It shows as correlation in what is left."""
    limit = (0.05 + 4 / np.sqrt(len(residue))) * (residue**2).sum(axis=0)
    return all((np.abs((residue[lag:] * residue[:-lag]).sum(axis=0)) <= limit).all() for lag in (1, 2, 3))


def _settles(spec: PlantSpec, largest_error: float) -> bool:
    """Whether the recovered controller holds the recovered plant on a perfect link."""
    plant = new_plant(spec)
    for _ in range(2000):
        step_plant(plant)
        receive(plant.controller, plant.controller.step, plant.measured)
    return squared_error(plant) < largest_error
