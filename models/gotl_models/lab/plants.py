"""Many scalar loops at once, cheaply enough to run beside the daemons that carry them."""

from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from gotl_models.lab.apps import App

PERIOD_S = 0.02

Floats = NDArray[np.float64]


class Carrier(Protocol):
    def send(self, step: int, x: Floats) -> None: ...

    def receive(self) -> Iterable[tuple[int, int, float]]:
        """The loop, step and state of each sample that has arrived."""


class Plants:
    """x' = a x + u + w, with w of variance 1, each under a deadbeat controller at the far end.

    The controller rolls its newest sample forward through its own inputs. The MSE is 1 if every sample
    arrives within its period.
    """

    def __init__(self, loops: int, steps: int, a: float, seed: int) -> None:
        self.step = 0
        self.states = np.zeros((steps + 1, loops))
        self.ages: list[int] = []
        """Of each sample that was news, in periods, rounded up."""
        self._a = a
        self._noise = np.random.default_rng(seed).standard_normal((steps, loops))
        self._inputs = np.zeros((steps, loops))
        self._powers = a ** np.arange(steps + 1.0)
        self._estimates = np.zeros(loops)
        self._newest = [-1] * loops

    def tick(self, carrier: Carrier) -> None:
        """Act on what has arrived, go on one step, and hand over the new states."""
        self._estimates[:] = 0.0  # where the last inputs were to bring them
        for sample in carrier.receive():
            self._receive(*sample)
        self._inputs[self.step] = u = -self._a * self._estimates
        self.states[self.step + 1] = self._a * self.states[self.step] + u + self._noise[self.step]
        self.step += 1
        carrier.send(self.step, self.states[self.step])

    def _receive(self, loop: int, step: int, x: float) -> None:
        if step <= self._newest[loop]:
            return
        self._newest[loop], behind = step, self.step - step
        self.ages.append(behind + 1)
        if behind:
            x = (
                self._powers[behind] * x
                + self._powers[behind - 1 :: -1] @ self._inputs[step : self.step, loop]
            )
        self._estimates[loop] = x

    def mse(self, since_step: int) -> Floats:
        """Of each loop."""
        mse: Floats = np.mean(self.states[since_step : self.step + 1] ** 2, axis=0)
        return mse


class ThroughGotl:
    """The loops are shared out among the sensors."""

    def __init__(self, sensors: list[App], controller: App) -> None:
        self._sensors, self._controller = sensors, controller

    def send(self, step: int, x: Floats) -> None:
        lines = [{"loop": f"plant/{loop}", "step": step, "x": state} for loop, state in enumerate(x.tolist())]
        for number, sensor in enumerate(self._sensors):
            sensor.skip()
            sensor.write(lines[number :: len(self._sensors)])

    def receive(self) -> Iterator[tuple[int, int, float]]:
        for line in self._controller.read():
            if "x" in line:
                yield int(line["loop"].removeprefix("plant/")), line["step"], line["x"][0]
