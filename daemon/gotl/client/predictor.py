"""The estimator of equation 11, for a controller that must act on every step though samples are few."""

import math
import time
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice, takewhile

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gotl.client.messages import Sample

HISTORY_STEPS = 1024

# How much later than its age says a sample was taken: at the least, most likely, and at the most.
_AGE_ERRORS_MS = -4.0, 1.0, 12.0
_FIRST_AGE_ERRORS_MS = (
    -1.0,
    1.0,
    5.0,
)  # narrower, since a run's first sample cannot be checked against the plant
# Misfits are summed over about ten samples, and another placing must do clearly better to be taken.
_MEMORY, _CLEARLY = 0.9, 0.7
# Steps that come faster than this are a simulation's, on a clock of its own.
_SHORTEST_PERIOD_MS = 0.5


@dataclass(slots=True)
class _Step:
    x: NDArray[np.float64]
    u: NDArray[np.float64]
    applied_ms: float


class Predictor:
    """Rolls the newest sample forward through the inputs since: x[k+1] = A x[k] + B u[k].

    Give `advance` the input of every step as it is applied, and `update` whatever has arrived. The sample's
    age tells which inputs came after it, so the controller need not start, pause or tick with the sensor.
    """

    x: NDArray[np.float64]
    """The estimate of x[step]. It starts at zero."""
    step: int
    """The present step, as the sensor's app counts them."""

    def __init__(
        self, a: ArrayLike, b: ArrayLike, step: int = 0, *, clock: Callable[[], float] | None = None
    ) -> None:
        """`clock` gives the seconds by which ages are counted, if that is not `time.monotonic`."""
        self._a = np.atleast_2d(np.asarray(a, dtype=float))
        states = len(self._a)
        self._b = np.asarray(b, dtype=float)
        if self._b.ndim < 2:
            self._b = self._b.reshape((1, -1) if states == 1 else (-1, 1))
        if self._a.shape != (states, states) or self._b.ndim != 2 or len(self._b) != states:
            raise ValueError(f"A must be n by n and B n by m, not {self._a.shape} and {self._b.shape}")
        self.step = self._own_step = step
        self.x = np.zeros(states)
        self._clock = clock
        self._past: deque[_Step] = deque(maxlen=HISTORY_STEPS + 1)  # the newest first
        self._newest: Sample | None = None
        self._misfits: dict[int, float] = {}  # by how far our own count is ahead of the sensor's

    def update(self, sample: Sample | None) -> NDArray[np.float64]:
        """Take a sample, such as `Receiver.latest` returns, and return the estimate.

        One that is no newer than the last changes nothing. A missing component keeps its prediction.
        """
        last = self._newest if sample and self._newest and sample.run == self._newest.run else None
        if sample is None or (last and sample.step <= last.step):
            return self.x
        x = np.array(sample.x, dtype=float)
        if x.shape != self.x.shape:
            given = "no x" if sample.x is None else f"{x.size} components"
            raise ValueError(f"the sample has {given}, but A is for {len(self.x)}")
        behind = self._steps_since(sample, last)
        self._newest = Sample(sample.loop, sample.run, sample.step, x, sample.age_ms)
        if behind > HISTORY_STEPS:
            late = f"a sample came over {HISTORY_STEPS} steps late and cannot be rolled forward"
            warnings.warn(late, RuntimeWarning, stacklevel=2)
            return self.x
        self.step = sample.step + behind
        since = list(islice(self._past, behind))[::-1]
        if np.isnan(x).any():
            # A prediction that overflowed in a long outage would otherwise never recover.
            predicted = np.nan_to_num(since[0].x if since else self.x, posinf=0, neginf=0)
            x = np.where(np.isnan(x), predicted, x)
        if behind > len(since):  # inputs from before the first `advance` were zero
            x = np.linalg.matrix_power(self._a, behind - len(since)) @ x
        for step in since:
            step.x, x = x, self._a @ x + self._b @ step.u
        self.x = x
        return self.x

    def advance(self, u: ArrayLike) -> NDArray[np.float64]:
        """Apply u[step], go on one step, and return the estimate for it."""
        applied = np.array(u, dtype=float).reshape(self._b.shape[1])
        self._past.appendleft(_Step(self.x, applied, self._now_ms()))
        self.step += 1
        self._own_step += 1
        self.x = np.asarray(self._a @ self.x + self._b @ applied, dtype=np.float64)
        return self.x

    def _steps_since(self, sample: Sample, last: Sample | None) -> int:
        """The age leaves a step or so in doubt. The count settles that, unless the plant's motion disagrees."""
        by_own, by_last, now_ms = self._own_step - sample.step, self.step - sample.step, self._now_ms()
        if self._is_simulated(sample, now_ms):
            most = sample.age_ms / _SHORTEST_PERIOD_MS or math.inf
            return by_last if 0 <= by_last <= most and (last or not self._newest) else 0
        taken_ms = now_ms - sample.age_ms if self._clock or sample.time_ms is None else sample.time_ms
        errors_ms = _AGE_ERRORS_MS if last else _FIRST_AGE_ERRORS_MS
        most, likely, fewest = (self._inputs_after(taken_ms + error_ms) for error_ms in errors_ms)
        possible = range(fewest, most + 1)
        usual = next(behind for behind in (by_last if last else by_own, likely) if behind in possible)
        known, self._misfits = self._misfits, {}
        if last is None or fewest == most or most + sample.step - last.step > len(self._past):
            return usual
        misfits = {behind: self._misfit(last, sample, behind) for behind in possible}
        worst = max(misfits.values())
        if not 0 < worst < math.inf:
            return usual
        # One sample weighs no more than all before it, so a glitch is soon forgotten. A placing that has not
        # been tried starts level with the best.
        weight = min(1.0, max(known.values(), default=worst) / worst)
        start = min(known.values(), default=worst)
        for behind, misfit in misfits.items():
            self._misfits[by_own - behind] = weight * misfit + _MEMORY * known.get(by_own - behind, start)
        best = min(self._misfits, key=self._misfits.__getitem__)
        return by_own - best if self._misfits[best] < _CLEARLY * self._misfits[by_own - usual] else usual

    def _misfit(self, last: Sample, sample: Sample, behind: int) -> float:
        """How far the sample is from where the last one leads, if it was taken `behind` steps ago."""
        x = last.x
        for step in reversed(list(islice(self._past, behind, behind + sample.step - last.step))):
            x = self._a @ x + self._b @ step.u
        return float(np.nansum(np.square(x - np.array(sample.x, dtype=float))))

    def _is_simulated(self, sample: Sample, now_ms: float) -> bool:
        """Whether the caller made up the sample, with an age that no clock of ours can place."""
        if self._clock or sample.time_ms is not None:
            return False
        return not self._past or now_ms - self._past[-1].applied_ms < _SHORTEST_PERIOD_MS * len(self._past)

    def _inputs_after(self, time_ms: float) -> int:
        return sum(1 for _ in takewhile(lambda step: step.applied_ms > time_ms, self._past))

    def _now_ms(self) -> float:
        return 1000 * (self._clock or time.monotonic)()
