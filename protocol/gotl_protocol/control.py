"""A linear controller with the estimator of equation 11, for the simulator, the demo and twin-based rivals.

The plant is x[k] = A x[k-1] + B u[k] + w. Input u[k] is computed from z, the estimate of x[k-1]:

    u = F r - Kp e - Ki (sum of e) - Kd (e - previous e),    e = z - r

LQG has only Kp and F. Matrices are flat, row by row, with no padding.
"""

import math
from dataclasses import dataclass

from gotl_protocol.flat import floats

MAX_STATES = 16
MAX_INPUTS = 12
HISTORY_STEPS = 256  # an older sample cannot be rolled forward, and is ignored


@dataclass(slots=True)
class Controller:
    states: int = 1
    inputs: int = 1
    predict: bool = True  # false: act on the last value received
    step: int = 0  # k of the newest input; the first is u[1]
    sample_step: int = -1  # k of the newest sample received
    estimate: list[float] = floats(MAX_STATES)  # of x[step]
    reference: list[float] = floats(MAX_STATES)
    error_sum: list[float] = floats(MAX_STATES)
    error: list[float] = floats(MAX_STATES)
    scratch: list[float] = floats(MAX_STATES)
    u: list[float] = floats(MAX_INPUTS)
    u_min: list[float] = floats(MAX_INPUTS, -math.inf)
    u_max: list[float] = floats(MAX_INPUTS, math.inf)
    a: list[float] = floats(MAX_STATES * MAX_STATES)
    b: list[float] = floats(MAX_STATES * MAX_INPUTS)
    kp: list[float] = floats(MAX_INPUTS * MAX_STATES)
    ki: list[float] = floats(MAX_INPUTS * MAX_STATES)
    kd: list[float] = floats(MAX_INPUTS * MAX_STATES)
    feedforward: list[float] = floats(MAX_INPUTS * MAX_STATES)
    history: list[float] = floats(HISTORY_STEPS * MAX_INPUTS)


def receive(controller: Controller, step: int, x: list[float]) -> None:
    """Take the sample x[step], unless a newer one came first, and roll it forward through the inputs since."""
    too_old = controller.predict and controller.step - step >= HISTORY_STEPS
    if step <= controller.sample_step or too_old:
        return
    controller.sample_step = step
    for i in range(controller.states):
        controller.estimate[i] = x[i]
    if controller.predict:
        for k in range(step + 1, controller.step + 1):
            propagate(controller, controller.estimate, k)


def act(controller: Controller) -> None:
    """Go on one step: compute the next input into `controller.u`."""
    n, m = controller.states, controller.inputs
    controller.step += 1
    winding_up = False
    for j in range(m):
        wanted = integrating = 0.0
        for i in range(n):
            error = controller.estimate[i] - controller.reference[i]
            at = j * n + i
            integrating -= controller.ki[at] * error
            wanted += (
                controller.feedforward[at] * controller.reference[i]
                - controller.kp[at] * error
                - controller.ki[at] * (controller.error_sum[i] + error)
                - controller.kd[at] * (error - controller.error[i])
            )
        u = max(controller.u_min[j], min(wanted, controller.u_max[j]))
        winding_up = winding_up or (wanted - u) * integrating > 0.0
        controller.u[j] = controller.history[controller.step % HISTORY_STEPS * m + j] = u
    for i in range(n):
        controller.error[i] = controller.estimate[i] - controller.reference[i]
        if not winding_up:
            controller.error_sum[i] += controller.error[i]
    if controller.predict:
        propagate(controller, controller.estimate, controller.step)


def propagate(controller: Controller, x: list[float], step: int) -> None:
    """Replace `x` by A x + B u[step]."""
    n, m = controller.states, controller.inputs
    inputs_at = step % HISTORY_STEPS * m
    for i in range(n):
        total = 0.0
        for j in range(n):
            total += controller.a[i * n + j] * x[j]
        for j in range(m):
            total += controller.b[i * m + j] * controller.history[inputs_at + j]
        controller.scratch[i] = total
    for i in range(n):
        x[i] = controller.scratch[i]
