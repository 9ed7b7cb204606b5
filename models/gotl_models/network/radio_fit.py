"""Fitting a radio to traces by CMA-ES, replaying their frames through each candidate."""

import math
import warnings
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from gotl_models.network.objective import Batch, Objective
from gotl_models.network.replay import check_radios, outcome_of
from gotl_models.network.score import FitScore, compare, with_loads
from gotl_models.network.sends import Floats, Sends
from gotl_models.network.spec import MAX_QUEUE_FRAMES, Network, load_radio
from gotl_models.threads import worker_threads
from gotl_protocol.errors import GotlError

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # cma warns about plotting, which is not used
    import cma

MIN_FRAMES = 2000
_MIN_LOAD_RATIO = 1.5
_LOAD_BLOCK_STEPS = 300
_CHANCE = 6 / math.sqrt(_LOAD_BLOCK_STEPS)  # the spread that a steady rate shows in such blocks, with room
_MIN_RUNS_TO_HOLD_OUT = 3
_POPULATION = 16
_GENERATIONS = 260
_BATCH_FRAMES = (15_000, 90_000)  # the search starts on small batches and settles on large ones
_DECIDING_FRAMES = 360_000

# Key: (unit, lowest, highest). The search moves in asinh(value / unit): in steps of about `unit` near zero,
# and by factors above it.
FITTED = {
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
    "burst_share": (0.02, 0, 0.9),
    "burst_ms": (10.0, 10, 60_000),
    "delay_ms": (1.0, 0, 500),
    "jitter_ms": (1.0, 0, 500),
}
_UNIT, _LOWEST, _HIGHEST = np.array(list(FITTED.values()), float).T
_DATA_AIR, _ACK_AIR = (list(FITTED).index(key) for key in ("data_air_ms", "ack_air_ms"))
_WHOLE = ("queue_frames", "attempts")
# What the traces leave open stays near the start.
_PULL = 2e-5
# Two readings must earn their place by this factor in distance: rests between queued frames only, which
# promises rates that the traces may never have shown, and bursts, which would lose loops in simulation.
_MARGIN = 1.15


def check_for_radio(sends: Sends, any_load: bool) -> None:
    check_radios(sends)
    low, high = _loads(sends)
    if not any_load and (high < _MIN_LOAD_RATIO * low or high - low < _CHANCE * math.sqrt(high)):
        raise GotlError(
            f"the traces show one load only ({low:.2f} to {high:.2f} frames a step), so they cannot tell how "
            "a radio behaves at others; add runs with more or fewer loops, or use 'gotl probe'; "
            "or if this is an IP link, give --kind ip"
        )


def fit_radio(
    sends: Sends,
    start: Network | None,
    effort: float,
    seed: int,
    advance: Callable[[float], None],
) -> tuple[Network, FitScore, str]:
    """Fit on two thirds of the frames. Returns the network, its score on the rest, and that part in words.

    The search begins at `start`, whose other keys (receivers, rest_after, byte_ms...) are kept; without one it
    tries the shipped networks first. Time grows with `effort`, and hardly with the table.
    """
    starts = [start] if start else usual_starts()
    low, high = _loads(sends)
    held, part = _hold_out(sends)
    objective = Objective(sends, ~held)
    rng = np.random.default_rng(seed)
    generations = max(4, round(_GENERATIONS * effort))
    trial = generations // 6 if len(starts) > 1 else 0
    sizes = np.geomspace(*_BATCH_FRAMES, generations).astype(int)
    plan = [sizes[:trial]] * len(starts) + [sizes[trial:]]
    work = sum(int(stage.sum()) for stage in plan)
    with worker_threads() as pool:
        roughly = partial(_roughly, objective=objective, batch=objective.batch(_BATCH_FRAMES[1], rng))
        searches = [_Search(network, objective, pool, rng) for network in pool.map(roughly, starts)]
        for index, stage in enumerate(plan):
            if index < len(searches):
                search = searches[index]
            else:
                batch = objective.batch(_BATCH_FRAMES[1], rng)
                search = min(searches, key=lambda search: _doubt(search.best(), objective, batch))
            for frames in stage:
                search.step(frames)
                advance(frames / work)
    # A warm start that was already right is not traded for the noise of a short search.
    batches = [objective.batch(_DECIDING_FRAMES, rng)]
    # One batch of short traces is so small that chance alone would pass the margin.
    batches += [
        objective.batch(_DECIDING_FRAMES, rng) for _ in range(_DECIDING_FRAMES // batches[0].frames - 1)
    ]
    found = search.best()
    steady = found.changed(
        burst_share=0, loss=round(found.loss + (1 - found.loss) * found.burst_share * found.burst_loss, 3)
    )
    network = min(
        steady, found, search.start, key=lambda each: sum(_doubt(each, objective, batch) for batch in batches)
    )
    loads = f"loads of {low:.2f} to {high:.2f} frames a step"
    network = network.changed(description=f"Fitted to {len(sends) - held.sum():,} frames, at {loads}")
    return network, compare(sends, outcome_of(network, sends, seed), held), part


class _Search:
    def __init__(
        self, start: Network, objective: Objective, pool: Executor, rng: np.random.Generator
    ) -> None:
        self.start, self._objective, self._pool, self._rng = start, objective, pool, rng
        self._origin = np.arcsinh([getattr(start, key) for key in FITTED] / _UNIT)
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

    def _cost(self, point: Floats, batch: Batch) -> float:
        outside = point - np.clip(point, np.arcsinh(_LOWEST / _UNIT), np.arcsinh(_HIGHEST / _UNIT))
        outside[_ACK_AIR] = max(0.0, point[_ACK_AIR] - point[_DATA_AIR])
        penalty = _PULL * np.square(point - self._origin).sum() + 100 * _PULL * np.square(outside).sum()
        return self._objective.distance(self._network(point), batch) + float(penalty)

    def _network(self, point: Floats) -> Network:
        return with_values(self.start, dict(zip(FITTED, (np.sinh(point) * _UNIT).tolist(), strict=True)))


def usual_starts() -> list[Network]:
    networks = [load_radio(name) for name in ("testbed-strict", "ieee802154", "testbed")]
    return networks + [network.changed(receivers="shared") for network in networks[:2]]


def _roughly(start: Network, objective: Objective, batch: Batch) -> Network:
    """Take the long strides that the search is slow at: to the traces' round trip, and to their loss."""
    recorded_ms, modelled_ms = objective.rtt_ms(start.changed(loss=0, burst_share=0), batch)
    timings = [start]
    if recorded_ms and modelled_ms:
        delay_ms = np.clip(start.delay_ms + (recorded_ms - modelled_ms) / 2, 0, 500)
        times = [key for key in FITTED if key.endswith("_ms") and key != "burst_ms"]
        scaled = {key: getattr(start, key) * recorded_ms / modelled_ms for key in times}
        timings += [start.changed(delay_ms=round(float(delay_ms), 3)), with_values(start, scaled)]
    shares = (0.01, 0.03, 0.06, 0.1, 0.15, 0.2, 0.3, 0.4, 0.55, 0.7)
    doubt = partial(_doubt, objective=objective, batch=batch)
    # Timing and loss are chosen together, or a slow channel's collisions would be taken for plain loss.
    steady = [timing.changed(loss=share, burst_share=0) for timing in timings for share in (0, *shares)]
    nearest = min(timings + steady, key=doubt)
    bursty = [nearest.changed(loss=0, burst_share=share, burst_ms=ms) for share in shares for ms in (40, 250)]
    return min([nearest, *bursty], key=doubt)


def with_values(start: Network, values: dict[str, float]) -> Network:
    """`start` with some fitted keys set, each brought into its range."""
    update = {}
    for key, value in values.items():
        _, lowest, highest = FITTED[key]
        value = min(max(value, lowest), highest)
        update[key] = round(value) if key in _WHOLE else round(float(value), 3)
    # Where every frame is ACKed, traces show only the sum of the two air times. Left free, the search may
    # put most of it on the shorter frame, which would flatter policies that ask for few ACKs.
    update["ack_air_ms"] = min(update["ack_air_ms"], update["data_air_ms"])
    return start.model_copy(update=update)


def _doubt(network: Network, objective: Objective, batch: Batch) -> float:
    bold = (network.rest_after == "queued") + (network.burst_share > 0)
    return objective.distance(network, batch) * _MARGIN**bold


def _loads(sends: Sends) -> tuple[float, float]:
    """The lightest and heaviest load, in frames a step, that a fair number of the frames met."""
    frames = with_loads(sends, _LOAD_BLOCK_STEPS)
    whole = frames.filter(
        ((pl.col("block") < pl.col("block").max()) | (pl.col("block") == pl.col("block").min())).over("run")
    )
    load = whole.select(pl.len().over("run", "block") / _LOAD_BLOCK_STEPS).to_series()
    low, high = np.quantile(load.to_numpy(), (0.02, 0.98))
    return float(low), float(high)


def _hold_out(sends: Sends) -> tuple[pl.Series, str]:
    """Every third run in order of load; or, of a few long runs, every third stretch of time."""
    runs = sends.frames.group_by("run").agg(loops=pl.col("loop").n_unique(), frames=pl.len())
    chosen = runs.sort("loops", "run")["run"].gather_every(3, offset=1)
    held = sends.frames["run"].is_in(chosen.implode())
    if len(runs) >= _MIN_RUNS_TO_HOLD_OUT and 0.15 * len(held) < held.sum() < 0.5 * len(held):
        return held, f"{len(chosen)} of {len(runs)} runs"
    return pl.int_range(len(sends), eager=True) * 12 // len(sends) % 3 == 1, "4 of 12 stretches of time"
