"""Fitting a network to traces by CMA-ES, replaying their frames through each candidate."""

import math
import os
import warnings
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from gotl_models.network.objective import Objective
from gotl_models.network.replay import inputs_of, play
from gotl_models.network.score import Score, compare, with_loads
from gotl_models.network.sends import Floats, Sends, sends_of
from gotl_models.network.spec import MAX_QUEUE_FRAMES, Network, load_network
from gotl_protocol.errors import GotlError

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # cma warns about plotting, which is not used
    import cma

MIN_FRAMES = 2000
_MIN_RUNS_TO_HOLD_OUT = 3
_POPULATION = 16
_GENERATIONS = 260
_BATCH_FRAMES = (15_000, 90_000)  # the search starts on small batches and settles on large ones

# Key: (unit, lowest, highest). The search moves in asinh(value / unit): in steps of about `unit` near zero,
# and by factors above it.
_FITTED = {
    "data_in_ms": (1.0, 0, 500),
    "ack_in_ms": (1.0, 0, 500),
    "in_jitter_ms": (0.5, 0, 500),
    "data_out_ms": (1.0, 0, 500),
    "ack_out_ms": (1.0, 0, 500),
    "queue_frames": (1.0, 1, MAX_QUEUE_FRAMES),
    "rest_ms": (2.0, 0, 500),
    "rest_jitter_ms": (3.0, 0, 500),
    "rest_share": (0.5, 0, 1),
    "rest_credit_ms": (5.0, 0, 500),
    "backlog_loss": (0.1, 0, 1),
    "attempts": (1.0, 1, 32),
    "first_window_ms": (1.0, 0, 500),
    "backoff_ms": (0.5, 0, 500),
    "window_ms": (1.0, 0, 500),
    "window_growth": (1.0, 1, 4),
    "blind_ms": (0.2, 0, 500),
    "capture": (0.4, 0, 1),
    "data_air_ms": (0.5, 0.01, 500),
    "ack_air_ms": (0.5, 0.01, 500),
    "loss": (0.03, 0, 1),
}
_UNIT, _LOWEST, _HIGHEST = np.array(list(_FITTED.values()), float).T
_DATA_AIR, _ACK_AIR = (list(_FITTED).index(key) for key in ("data_air_ms", "ack_air_ms"))
_WHOLE = ("queue_frames", "attempts")
# What the traces leave open stays near the start.
_PULL = 2e-5


@dataclass(frozen=True)
class Fit:
    network: Network
    held_out: Score
    held_out_part: str  # in words


def fit_network(
    table: pl.DataFrame,
    *,
    start: Network | None = None,
    effort: float = 1.0,
    seed: int = 0,
    any_load: bool = False,
    threads: int | None = None,
    advance: Callable[[float], None] = lambda share: None,
) -> Fit:
    """Fit on two thirds of `table` and score on the rest. The result depends only on the arguments.

    The search begins at `start`, whose other keys (receivers, rest_after, bursts...) are kept; without one it
    tries the shipped networks first. Time grows with `effort`, and hardly with the table. `advance` is called
    with shares of the work that add up to 1. Raises GotlError if the traces cannot support a fit.
    `any_load` accepts traces of a single load, for a model that is to be used near that load only.
    """
    starts = [start] if start else _usual_starts()
    sends = sends_of(table, starts[0].tick_jitter_ms, seed)
    _check_support(sends)
    if not any_load:
        _check_loads(sends)
    held, part = _hold_out(sends)
    objective = Objective(sends, ~held)
    rng = np.random.default_rng(seed)
    generations = max(4, round(_GENERATIONS * effort))
    trial = generations // 6 if len(starts) > 1 else 0
    sizes = np.geomspace(*_BATCH_FRAMES, generations).astype(int)
    plan = [sizes[:trial]] * len(starts) + [sizes[trial:]]
    work = sum(int(stage.sum()) for stage in plan)
    with ThreadPoolExecutor(threads or min(os.cpu_count() or 1, 8)) as pool:
        searches = [_Search(network, objective, pool, rng) for network in starts]
        for index, stage in enumerate(plan):
            if index < len(searches):
                search = searches[index]
            else:
                batch = objective.batch(_BATCH_FRAMES[1], rng)
                search = min(searches, key=lambda search: objective.distance(search.best(), batch))
            for frames in stage:
                search.step(frames)
                advance(frames / work)
    # A warm start that was already right is not traded for the noise of a short search.
    batch = objective.batch(4 * _BATCH_FRAMES[1], rng)
    network = min(search.best(), search.start, key=lambda network: objective.distance(network, batch))
    network = network.changed(description=f"Fitted to {len(sends) - held.sum():,} frames")
    return Fit(network, compare(sends, play(network, inputs_of(sends), seed), held), part)


class _Search:
    def __init__(
        self, start: Network, objective: Objective, pool: Executor, rng: np.random.Generator
    ) -> None:
        self.start, self._objective, self._pool, self._rng = start, objective, pool, rng
        self._origin = np.arcsinh([getattr(start, key) for key in _FITTED] / _UNIT)
        options = {
            "popsize": _POPULATION,
            "randn": lambda *shape: rng.standard_normal(shape),
            "seed": math.nan,
            "verbose": -9,
        }
        self._strategy: Any = cma.CMAEvolutionStrategy(self._origin, 0.25, options)
        self._means = [self._origin]

    def step(self, frames: int) -> None:
        points = self._strategy.ask()
        cost = partial(self._cost, batch=self._objective.batch(frames, self._rng))
        self._strategy.tell(points, list(self._pool.map(cost, points)))
        self._means.append(self._strategy.mean.copy())

    def best(self) -> Network:
        """Each batch pulls the search its own way, so its last positions are averaged."""
        return self._network(np.mean(self._means[-1 - len(self._means) // 10 :], axis=0))

    def _cost(self, point: Floats, batch: Any) -> float:
        outside = point - np.clip(point, np.arcsinh(_LOWEST / _UNIT), np.arcsinh(_HIGHEST / _UNIT))
        outside[_ACK_AIR] = max(0.0, point[_ACK_AIR] - point[_DATA_AIR])
        penalty = _PULL * np.square(point - self._origin).sum() + 100 * _PULL * np.square(outside).sum()
        return self._objective.distance(self._network(point), batch) + float(penalty)

    def _network(self, point: Floats) -> Network:
        values = np.clip(np.sinh(point) * _UNIT, _LOWEST, _HIGHEST).round(3).tolist()
        update = {key: round(v) if key in _WHOLE else v for key, v in zip(_FITTED, values, strict=True)}
        # Where every frame is ACKed, traces show only the sum of the two air times. Left free, the search may
        # put most of it on the shorter frame, which would flatter policies that ask for few ACKs.
        update["ack_air_ms"] = min(update["ack_air_ms"], update["data_air_ms"])
        return self.start.model_copy(update=update)


def _usual_starts() -> list[Network]:
    networks = [load_network(name) for name in ("testbed", "ieee802154")]
    return [network.changed(receivers=kind) for network in networks for kind in ("per-loop", "shared")]


def _check_support(sends: Sends) -> None:
    known = int(sends.frames["delivered"].is_not_nan().sum())
    if known < len(sends) / 2:
        raise GotlError(
            f"the traces say of only {known:,} of {len(sends):,} frames whether they arrived; "
            "a fit needs the delivered column for most"
        )
    if known < MIN_FRAMES:
        raise GotlError(
            f"the traces are too short for a fit: {known:,} frames of known delivery, "
            f"and it needs {MIN_FRAMES:,}; record for longer"
        )
    if all(sends.frames[name].is_not_nan().sum() < 100 for name in ("delay_steps", "rtt_ms")):
        raise GotlError(
            "the traces hold too few delays or round trips for a fit; record with ACKs for longer"
        )


def _check_loads(sends: Sends) -> None:
    # Over a long block, so that the chance clumps of one steady rate do not pass for a change of load.
    load = with_loads(sends, 100).select(pl.len().over("run", "block") / 100).to_series()
    low, high = np.quantile(load.to_numpy(), (0.03, 0.97))
    chance = 2 * math.sqrt(high / 100) + 2 * math.sqrt(low / 100)
    if high < 1.3 * low or high - low < 1.1 * chance:
        raise GotlError(
            f"the traces show one load only (about {load.to_numpy().mean():.2f} frames a step), so they cannot "
            "tell how the network behaves at others; add runs with more or fewer loops, or use 'gotl probe'"
        )


def _hold_out(sends: Sends) -> tuple[pl.Series, str]:
    """Every third run in order of load; or, of a few long runs, every third stretch of time."""
    runs = sends.frames.group_by("run").agg(loops=pl.col("loop").n_unique(), frames=pl.len())
    chosen = runs.sort("loops", "run")["run"].gather_every(3, offset=1)
    held = sends.frames["run"].is_in(chosen.implode())
    if len(runs) >= _MIN_RUNS_TO_HOLD_OUT and 0.15 * len(held) < held.sum() < 0.5 * len(held):
        return held, f"{len(chosen)} of {len(runs)} runs"
    return pl.int_range(len(sends), eager=True) * 12 // len(sends) % 3 == 1, "4 of 12 stretches of time"
