"""The controller that a plant file describes."""

import math

import numpy as np
from numpy.typing import ArrayLike

from gotl.plants.spec import PlantSpec, lqr_gain
from gotl_protocol.control import Controller


def new_controller(spec: PlantSpec) -> Controller:
    n, m, law = spec.states, spec.inputs, spec.controller
    controller = Controller(states=n, inputs=m, predict=law is not None and law.estimator == "predict")
    fill(controller.a, spec.A, (n, n))
    fill(controller.estimate, spec.initial, n)
    if spec.set_point:
        fill(controller.reference, spec.set_point.values[0], n)
    fill(controller.error, np.subtract(controller.estimate[:n], controller.reference[:n]), n)
    if law is None or spec.B is None:
        return controller
    fill(controller.b, spec.B, (n, m))
    fill(controller.u_min, law.u_min or -math.inf, m)
    fill(controller.u_max, law.u_max or math.inf, m)
    if law.kind == "lqg":
        fill(controller.kp, lqr_gain(spec.A, spec.B, law.Q, law.R), (m, n))
        # The input that holds the plant at a set point r solves r = A r + B u.
        fill(controller.feedforward, np.linalg.pinv(spec.B) @ (np.eye(n) - spec.A), (m, n))
    else:
        for gains, given in ((controller.kp, law.Kp), (controller.ki, law.Ki), (controller.kd, law.Kd)):
            fill(gains, given or 0.0, (m, n))
    return controller


def fill(target: list[float], values: ArrayLike, shape: int | tuple[int, int]) -> None:
    """Write `values`, or one value repeated, to the start of a flat vector or matrix."""
    flat = np.broadcast_to(np.asarray(values, float), shape).ravel().tolist()
    target[: len(flat)] = flat
