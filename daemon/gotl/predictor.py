"""The estimator of equation 11, for a controller that must act on every step though samples are few."""

from collections import deque

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gotl.client import Sample

HISTORY_STEPS = 1024


class Predictor:
    """Rolls the newest sample forward through the inputs since: x[k+1] = A x[k] + B u[k].

    Steps are the sensor app's. Give `advance` the input of every step, and `update` whatever has arrived.
    """

    x: NDArray[np.float64]
    """The estimate of x[step]. It starts at zero."""

    def __init__(self, a: ArrayLike, b: ArrayLike, step: int = 0) -> None:
        self._a = np.atleast_2d(np.asarray(a, dtype=float))
        states = len(self._a)
        self._b = np.asarray(b, dtype=float)
        if self._b.ndim < 2:
            self._b = self._b.reshape((1, -1) if states == 1 else (-1, 1))
        if self._a.shape != (states, states) or self._b.ndim != 2 or len(self._b) != states:
            raise ValueError(f"A must be n by n and B n by m, not {self._a.shape} and {self._b.shape}")
        self.step = step
        self.x = np.zeros(states)
        self._inputs: deque[NDArray[np.float64]] = deque(maxlen=HISTORY_STEPS)
        self._newest: tuple[int, int] | None = None

    def update(self, sample: Sample | None) -> NDArray[np.float64]:
        """Take a sample, such as `Receiver.latest` returns, and return the estimate.

        One that is not news changes nothing. The predictor takes the step of a sample that is ahead of
        it, or that begins a new run; the inputs before that no longer apply.
        """
        if sample is None or (
            self._newest and sample.run == self._newest[0] and sample.step <= self._newest[1]
        ):
            return self.x
        x = np.array(sample.x, dtype=float)
        if x.shape != self.x.shape:
            raise ValueError(f"the sample has {len(x)} components, but A is for {len(self.x)}")
        behind = self.step - sample.step
        if behind < 0 or (self._newest and sample.run != self._newest[0]):
            self.step, behind = sample.step, 0
            self._inputs.clear()
        self._newest = sample.run, sample.step
        # Inputs from before the first `advance` were zero; those that have been forgotten are unknown.
        unknown = max(0, behind - len(self._inputs))
        if behind > HISTORY_STEPS:
            return self.x
        x = np.linalg.matrix_power(self._a, unknown) @ x
        for back in range(behind - unknown, 0, -1):
            x = self._a @ x + self._b @ self._inputs[-back]
        self.x = np.asarray(x, dtype=np.float64)
        return self.x

    def advance(self, u: ArrayLike) -> NDArray[np.float64]:
        """Apply u[step], go on one step, and return the estimate for it."""
        applied = np.array(u, dtype=float).reshape(self._b.shape[1])
        self._inputs.append(applied)
        self.step += 1
        self.x = np.asarray(self._a @ self.x + self._b @ applied, dtype=np.float64)
        return self.x
