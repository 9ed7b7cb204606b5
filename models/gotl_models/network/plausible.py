"""Other networks that would have given the same traces, which is the error of a fit.

Traces of one load pin down a few sums of a network's keys, and a model that is trained on one set of them
learns its accidents. So a random walk sets out from the fit, and takes each step that matches about as well.
"""

import math
from collections.abc import Iterator

import numpy as np

from gotl_models.network.figures import Judge, Match
from gotl_models.network.radio_fit import FITTED, with_values
from gotl_models.network.spec import AnyNetwork, Network

# As `FITTED`: the unit, the lowest and the highest.
_OF_A_LINK = {
    "scale": (0.01, 0.001, 1000),
    "buffer_bytes": (100, 100, 100_000_000),
    "delay_ms": (1.0, 0, 2000),
    "jitter_ms": (1.0, 0, 2000),
    "loss": (0.01, 0, 1),
    "burst_share": (0.01, 0, 0.9),
    "burst_ms": (10.0, 10, 3_600_000),
}
_CHOICES = {"rest_after": ("queued", "every"), "receivers": ("per-loop", "shared")}
_SPREAD = 0.7  # of a key about which the traces say nothing, in asinh(value / unit): a factor of two
_STRIDES = (0.15, 0.4, 0.9)  # as shares of that
_KEYS_A_STEP, _STEPS_BETWEEN, _STEPS_FIRST = 3, 8, 24
_FRAMES = 10_000
_ERROR_SLACK, _DELAY_SLACK = 0.02, 0.05


def plausible_networks(
    fit: AnyNetwork, judge: Judge | None, rng: np.random.Generator
) -> Iterator[AnyNetwork]:
    """Without end. Without a `judge` of the traces, every step is taken."""
    keys = FITTED if isinstance(fit, Network) else _OF_A_LINK
    if (
        not fit.burst_share
    ):  # as in a fit, the traces have to show them: one long burst loses an unstable plant
        keys = {key: each for key, each in keys.items() if not key.startswith("burst")}
    unit, lowest, highest = np.array(list(keys.values()), float).T
    point = origin = np.arcsinh([getattr(fit, key) for key in keys] / unit)
    best = judge.match(fit, _FRAMES) if judge else None
    network, steps = fit, _STEPS_FIRST
    while True:
        for _ in range(steps):
            moved, stride = rng.choice(len(keys), _KEYS_A_STEP, replace=False), rng.choice(_STRIDES)
            # Each step also falls back towards the fit, by as much as keeps the spread steady.
            away = math.sqrt(1 - stride**2) * (point - origin) + stride * rng.normal(0, _SPREAD, len(keys))
            tried = point.copy()
            tried[moved] = (origin + away)[moved]
            values = dict(zip(keys, (np.sinh(tried) * unit).clip(lowest, highest).tolist(), strict=True))
            other = _changed(network, values, rng)
            if judge is None or best is None or _as_good(judge.match(other, _FRAMES), best):
                point, network = tried, other
        yield network
        steps = _STEPS_BETWEEN


def _changed(network: AnyNetwork, values: dict[str, float], rng: np.random.Generator) -> AnyNetwork:
    if not isinstance(network, Network):
        return network.model_copy(update=values | {"buffer_bytes": round(values["buffer_bytes"])})
    chosen = {key: each[rng.integers(2)] for key, each in _CHOICES.items() if rng.random() < 0.15}
    return with_values(network, values).model_copy(update=chosen)


def _as_good(match: Match, best: Match) -> bool:
    return match.error <= best.error + _ERROR_SLACK and match.delay_error <= best.delay_error + _DELAY_SLACK
