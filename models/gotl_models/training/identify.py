"""Recovers plants and their controllers from the x and u of a trace table.

The plant is a least-squares fit of x[k] = A x[k-1] + B u[k] + w. The delays say which samples the controller
had at each step, so its estimate can be rebuilt, and its gains are a second least-squares fit. A monitored
signal is a plant without inputs.
"""

import functools
import math
from dataclasses import dataclass
from operator import itemgetter

import numpy as np
import polars as pl
from pydantic import ValidationError

from gotl.plants.spec import PlantSpec
from gotl_models.plants.dynamics import new_plant, squared_error, step_plant
from gotl_models.traces.table import signals_of
from gotl_protocol.control import MAX_INPUTS, MAX_STATES, receive

_MOST_STRETCHES = 24
_LONGEST_HELD_STEPS = 64
_MOST_KURTOSIS = 5.0
_LEAST_STEPS, _MOST_STEPS = 300, 5000
_LARGEST_UNEXPLAINED = 0.1  # share of the input's variance
_LARGEST_UNEXPLAINED_BY_CHOICE = 0.01
_CLOSE, _EXACT = 2e-3, 1e-5
_SHIFTS = (0, -1, 1, 2)  # steps by which a recorded delay may be off
_MOST_EXCESS_STEPS = 3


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


@dataclass(frozen=True)
class Identified:
    plant: PlantSpec
    loops: tuple[int, ...]
    """Those from which it was recovered."""
    steps: int
    doubt: np.ndarray
    """Standard normal numbers times this, times a state's noise, give an error of its row of [A B]."""

    def draw(self, rng: np.random.Generator) -> PlantSpec:
        """Another plant that might have given the same traces."""
        plant, n = self.plant, self.plant.states
        noise = np.array(plant.noise)
        errors = noise[:, None] * rng.standard_normal((n, len(self.doubt))) @ self.doubt
        values = {
            "A": (plant.A + errors[:, :n]).tolist(),
            "B": plant.B and (plant.B + errors[:, n:]).tolist(),
            "noise": (noise * np.exp(rng.normal(0, (2 * self.steps) ** -0.5, n))).tolist(),
        }
        return PlantSpec.model_validate(plant.model_dump(exclude_unset=True) | values)


def identify_plants(table: pl.DataFrame) -> list[Identified]:
    """The distinct plants among some loops spread over the table; empty if none can be recovered."""
    groups: list[list[_Stretch]] = []
    for stretch in _stretches(table):
        group = next((group for group in groups if _same_plant(stretch, group[0])), None)
        if group is None:
            groups.append([stretch])
        else:
            group.append(stretch)
    return [_with_doubt(plant, group) for group in groups if (plant := _identify(group))]


def with_true_delays(table: pl.DataFrame) -> pl.DataFrame:
    """Shorten a gateway's delays by as many steps as its controllers acted before the samples are said to come.

    A daemon never understates an age. So once the way back has become slower, it counts that as the way out.
    """
    gateway = pl.coalesce(-1 - pl.col("sender"), "loop").alias("gateway")
    found = [
        each.rows.head(1).select("run", gateway, excess=_excess_steps(each))
        for each in _stretches(signals_of(table))
        if each.u.size
    ]
    if not found:
        return table
    excess = pl.concat(found).group_by("run", "gateway").agg(pl.col("excess").quantile(0.5, "lower"))
    own = table.select("run", gateway).join(excess, ("run", "gateway"), "left", maintain_order="left")
    delays = table["delay_steps"]
    return table.with_columns((delays - own["excess"].fill_null(0)).clip(1).cast(delays.dtype))


def _excess_steps(stretch: _Stretch) -> int:
    a, b = np.hsplit(_dynamics([stretch]), [stretch.x.shape[1]])
    told = stretch.rows["reference"].null_count() == 0
    reference = np.array(stretch.rows["reference"].to_list()) if told else 0.0
    unexplained = [
        min(
            _law(_estimates(stretch, a, b, how, -excess) - reference, stretch.u, stretch.calm, how)[0]
            for how in ("predict", "hold")
        )
        for excess in range(_MOST_EXCESS_STEPS + 1)
    ]
    if min(unexplained) > _LARGEST_UNEXPLAINED:
        return 0
    # The least that will do, since a derivative term can make up for a sample that is taken a step too early.
    return next(excess for excess, each in enumerate(unexplained) if each <= 2 * min(unexplained) + _EXACT)


def _stretches(table: pl.DataFrame) -> list[_Stretch]:
    loop, u = ("run", "loop"), pl.col("u")
    # A controller that acts only when a sample comes reports only then, and its input holds in between.
    reported = pl.when(u.is_not_null()).then("step")
    held = (reported.backward_fill() - reported.forward_fill()).over(loop) <= _LONGEST_HELD_STEPS
    source = pl.when(u.is_not_null()).then(pl.int_range(pl.len())).forward_fill()
    table = table.with_columns(u=u.gather(pl.when(held).then(source)))
    known = table.filter(u.is_not_null() | pl.col("goal").eq_missing("monitor"))
    number = (pl.col("step").diff() != 1).fill_null(True).cum_sum().over(loop)
    stretches = (
        known.with_columns(stretch=number)
        .filter(pl.len().over(*loop, "stretch") >= _LEAST_STEPS)
        .partition_by(*loop, "stretch")
    )
    chosen = stretches[:: max(1, math.ceil(len(stretches) / _MOST_STRETCHES))]
    return list(filter(None, (_stretch(rows.tail(_MOST_STEPS)) for rows in chosen)))


def _with_doubt(plant: PlantSpec, group: list[_Stretch]) -> Identified:
    given = np.vstack([stretch.given for stretch in group])
    _, sizes, axes = np.linalg.svd(given, full_matrices=False)
    loops = tuple(dict.fromkeys(stretch.rows["loop"][0] for stretch in group))
    return Identified(plant, loops, len(given), axes / sizes[:, None])


def _stretch(rows: pl.DataFrame) -> _Stretch | None:
    monitor = rows["goal"][0] == "monitor"
    if any(rows[column].list.len().n_unique() > 1 for column in (("x",) if monitor else ("x", "u"))):
        return None
    x = np.array(rows["x"].to_list())
    x, u = (x - x.mean(axis=0), x[:, :0]) if monitor else (x, np.array(rows["u"].to_list(), float))
    if x.shape[1] > MAX_STATES or u.shape[1] > MAX_INPUTS or not np.isfinite(u).all():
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
    noise = fit[1].std(axis=0)
    # A signal that moves in rare jumps is not what the simulator's noise would make of it.
    if not noise.all() or (monitor and ((fit[1] / noise) ** 4).mean(axis=0).max() > _MOST_KURTOSIS):
        return None
    return _Stretch(rows, x, u, calm, given, wanted, noise)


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
    spread, noise = x[calm].std(axis=0), np.mean([s.noise for s in group], axis=0)
    values: dict[str, object] = {"period_ms": group[0].period_ms, "A": a.tolist(), "noise": noise.tolist()}
    if not u.size:
        values |= {"clip": 1e5 * spread.max(), "weights": (noise.max() ** 2 / noise**2).tolist()}
        return _valid(values) if np.abs(np.linalg.eigvals(a)).max() < 1 + 2 / _LEAST_STEPS else None
    told = rows["reference"].null_count() == 0
    reference = np.array(rows["reference"].to_list()) if told else np.zeros_like(x)

    @functools.cache
    def errors(how: str, shift: int = 0) -> np.ndarray:
        return np.asarray(np.vstack([_estimates(s, a, b, how, shift) for s in group]) - reference)

    def feedback(how: str) -> tuple[float, dict[str, object]]:
        return _feedback(np.array([errors(how, shift) for shift in _SHIFTS]), u, calm, how)

    # Feedback on a held sample fits exactly or not at all. A prediction has the error of A in it.
    unexplained, controller = feedback("hold")
    if unexplained > _EXACT:
        unexplained, controller = feedback("predict")
    # A PID law comes second. Between samples a prediction only decays, so there it can trade Kp for Ki.
    if unexplained > _CLOSE:
        laws = (_law(errors(how), u, calm, how) for how in ("predict", "hold"))
        missed, pid = min(laws, key=itemgetter(0))
        if missed <= _LARGEST_UNEXPLAINED:
            controller = pid
        elif unexplained > _LARGEST_UNEXPLAINED_BY_CHOICE:
            return None
    centre = np.median(reference if told else x, axis=0)
    if not told:
        centre[np.abs(centre) < np.median(np.abs(x - centre), axis=0)] = 0.0
    values |= {
        "B": b.tolist(),
        "initial": centre.tolist(),
        "clip": float(1e5 * spread.max() + np.abs(centre).max()),
        "weights": (spread.max() ** 2 / spread**2).tolist(),
        "set_point": {"values": [centre.tolist()], "told": told},
    }
    # An error in A can pass for a sum of the wrong sign, which no working controller has.
    for law in (controller, {name: gain for name, gain in controller.items() if name != "Ki"}):
        if (plant := _valid(values | {"controller": law})) and _settles(plant, 100 * n * spread.max() ** 2):
            return plant
    return None


def _valid(values: dict[str, object]) -> PlantSpec | None:
    try:
        return PlantSpec.model_validate(values)
    except ValidationError:
        return None


def _estimates(stretch: _Stretch, a: np.ndarray, b: np.ndarray, estimator: str, shift: int) -> np.ndarray:
    """Row k: what the controller took x[k-1] to be when it computed u[k]. NaN until it has a sample."""
    x, u, delays = stretch.x, stretch.u, stretch.rows["delay_steps"].fill_null(0).to_numpy()
    newest = np.full(len(x) + 1, -1)
    arrived = np.flatnonzero(delays > 0)
    np.maximum.at(newest, np.minimum(arrived + (delays[arrived] + shift).clip(1), len(x)), arrived)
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
    at_stop, stops = _stops(u)
    free = calm & ~at_stop & np.isfinite(e).all(axis=1)
    # A holding controller mostly changes nothing, and gains of zero would explain those rows perfectly.
    moved = np.abs(np.diff(u, axis=0)).sum(axis=1) > 0
    usable = free[2:] & free[1:-1] & free[:-2] & (moved[1:] | moved[:-1])
    terms = np.hstack([np.diff(e, axis=0)[1:], e[2:], np.diff(e, 2, axis=0), np.ones((len(e) - 2, 1))])
    change = -np.diff(u, axis=0)[1:][usable]
    terms = terms[usable]
    # A delay that was recorded one step off spoils a few estimates badly, so the worst rows are left out.
    kept = np.ones(len(terms), bool)
    for _ in range(6):
        fit = _regress(terms[kept], change[kept], strict=False)
        if fit is None or not change[kept].var(axis=0).any():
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
    return float(fit[1].var(axis=0).sum() / change[kept].var(axis=0).sum()), law | stops


def _feedback(
    choices: np.ndarray, u: np.ndarray, calm: np.ndarray, estimator: str
) -> tuple[float, dict[str, object]]:
    """As `_law`, for plain state feedback on a host whose ticks jitter, so that many delays are a step off.

    Each row takes whichever of its `choices` of estimate explains its input best.
    """
    at_stop, stops = _stops(u)
    usable = calm & ~at_stop & np.isfinite(choices).all(axis=(0, 2))
    choices, wanted = np.dstack([choices, np.ones(choices.shape[:2])])[:, usable], -u[usable]
    terms, kept = choices[0], np.ones(len(wanted), bool)
    for _ in range(20):
        fit = _regress(terms[kept], wanted[kept], strict=False)
        if fit is None or not wanted[kept].var(axis=0).any():
            return np.inf, {}
        unexplained = float(fit[1].var(axis=0).sum() / wanted[kept].var(axis=0).sum())
        misses = np.abs(wanted - choices @ fit[0].T).sum(axis=2)
        terms = choices[misses.argmin(axis=0), np.arange(len(wanted))]
        kept = misses.min(axis=0) <= np.quantile(misses.min(axis=0), 0.8)
    assert fit is not None
    return unexplained, {"kind": "pid", "estimator": estimator, "Kp": fit[0][:, :-1].tolist()} | stops


def _stops(u: np.ndarray) -> tuple[np.ndarray, dict[str, object]]:
    """The rows on which an input sat at an end of its range, and the ends that all inputs have."""
    edges = {"u_min": u.min(axis=0), "u_max": u.max(axis=0)}
    # A held input stays at its largest value for a while, too; only one that returns to it has a stop.
    at = {name: (u == edge) & (np.diff(u == edge, axis=0).sum(axis=0) > 4) for name, edge in edges.items()}
    stops: dict[str, object] = {name: edges[name].tolist() for name in at if at[name].any(axis=0).all()}
    return (at["u_min"] | at["u_max"]).any(axis=1), stops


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
