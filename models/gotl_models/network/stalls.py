"""Explains a spread of round trips as an IP link's delay, jitter and stalls.

A frame that meets a stall of length D waits for what is left of it, which is uniform from 0 to D. So a tail that
thins out steadily is a mixture of such waits, whose weights are the shares of time spent in stalls of each length.
"""

import itertools
from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls
from scipy.special import expit, logit

from gotl_models.network.sends import Floats

MAX_WAY_MS = 2000.0
_POINTS, _GRID = 60, 200
_SLACK_MS = 1.0
_LENGTH_RATIO = 1.3
_SHORTEST_MS = 4.0
_MOST_STALLED = 0.8
# Jitter and short stalls can look alike, and jitter is the plainer reading.
_COST_OF_STALLED, _COST_OF_ANY = 0.005, 0.002
_MOST_STALLS = 3000
_PERIOD_S = (60.0, 3600.0)
_GOLDEN = 0.6180339887


@dataclass(frozen=True)
class Delays:
    delay_ms: float
    jitter_ms: float
    lengths_ms: Floats
    shares: Floats

    @property
    def stalled(self) -> float:
        return float(self.shares.sum())


def fit_delays(rtt_ms: Floats) -> Delays:
    edge = logit(max(1 / (len(rtt_ms) + 1), 1e-4))
    below = expit(np.linspace(max(edge, logit(0.01)), -edge, _POINTS))
    at_ms = np.quantile(rtt_ms, below)
    weight = 1 / np.sqrt(below * (1 - below))  # so that the tail counts as much as the bulk
    bases_ms = np.quantile(rtt_ms, (0, 0.005, 0.02, 0.05)).clip(0, 2 * MAX_WAY_MS)
    widest_ms = np.clip(np.quantile(rtt_ms, 0.9) - bases_ms[0], 0.02, MAX_WAY_MS)
    found = []
    for base_ms, jitter_ms in itertools.product(bases_ms, np.geomspace(widest_ms / 200, widest_ms, 40)):
        shortest_ms = max(_SHORTEST_MS, 2 * jitter_ms)
        count = np.log(max(1.0, (at_ms[-1] - base_ms) / shortest_ms)) / np.log(_LENGTH_RATIO)
        lengths_ms = shortest_ms * _LENGTH_RATIO ** np.arange(int(count) + 2)
        plain, effect = _chances(at_ms - base_ms, jitter_ms, lengths_ms)
        shares = nnls(effect * weight[:, None], (plain - below) * weight, maxiter=100 * len(lengths_ms))[0]
        shares *= min(1.0, _MOST_STALLED / max(shares.sum(), 1e-9))
        # Judged by time, not by chance: a hundredth of the frames may be ten times late.
        grid_ms = np.geomspace(jitter_ms / 10, 2 * jitter_ms + lengths_ms[-1], _GRID)
        plain, effect = _chances(grid_ms, jitter_ms, lengths_ms)
        for price, each in ((_COST_OF_ANY + _COST_OF_STALLED * shares.sum(), shares), (0.0, 0 * shares)):
            model_ms = base_ms + np.interp(below, plain - effect @ each, grid_ms)
            cost = price + np.mean(np.log((model_ms + _SLACK_MS) / (at_ms + _SLACK_MS)) ** 2)
            found.append((cost, Delays(base_ms / 2, jitter_ms, lengths_ms, each)))
    return min(found, key=lambda each: each[0])[1]


def _chances(late_ms: Floats, jitter_ms: float, lengths_ms: Floats) -> tuple[Floats, Floats]:
    """The chance of being at most so late by jitter alone, and what stalls of each length take from it."""
    plain, late_ms = _jittered(late_ms, jitter_ms, 2), late_ms[:, None]
    stalled = (_jittered(late_ms, jitter_ms, 3) - _jittered(late_ms - lengths_ms, jitter_ms, 3)) / lengths_ms
    return plain, plain[:, None] - stalled


def _jittered(late_ms: Floats, jitter_ms: float, power: int) -> Floats:
    """The chance that two uniform jitters sum to less than `late_ms` (power 2), or its integral (power 3)."""
    within = late_ms.clip(0, 2 * jitter_ms)
    curve = (within**power - 2 * (within - jitter_ms).clip(0) ** power) / jitter_ms**2
    return np.asarray(curve / 2 if power == 2 else curve / 6 + (late_ms - within).clip(0))


def stalls_of(delays: Delays, recorded_s: float, rng: np.random.Generator) -> list[tuple[float, float]]:
    """One period of pairs of seconds: how long the line runs, and how long it then stands."""
    each_s = float((1000 * delays.shares / delays.lengths_ms).sum())
    period_s = min(float(np.clip(recorded_s, *_PERIOD_S)), _MOST_STALLS / max(each_s, 1e-9))
    lengths_s: list[float] = []
    owed_s = 0.0
    for length_s, share in zip(delays.lengths_ms[::-1] / 1000, delays.shares[::-1], strict=True):
        # The time of stalls too rare for a period goes to the next shorter ones.
        owed_s += share * period_s
        count = max(0, round(owed_s / length_s)) if share > 0 else 0
        lengths_s += [length_s] * count
        owed_s -= count * length_s
    # Long and short are dealt evenly, so that any stretch is like the whole.
    order = np.argsort(np.arange(len(lengths_s)) * _GOLDEN % 1)
    gaps = rng.uniform(0.2, 1.8, len(lengths_s))
    running_s = max(period_s - sum(lengths_s), (1 - _MOST_STALLED) * period_s)
    return [(running_s * gap / gaps.sum(), lengths_s[index]) for gap, index in zip(gaps, order, strict=True)]
