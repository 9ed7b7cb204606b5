"""A plant with its controller and sensor, as flat state: the demo runs it as it is, the simulator compiled."""

import math
from dataclasses import dataclass, field

from gotl.plants.controller import fill, new_controller
from gotl.plants.spec import MAX_SET_POINTS, PlantSpec
from gotl_protocol.control import MAX_INPUTS, MAX_STATES, Controller, act, propagate
from gotl_protocol.flat import floats
from gotl_protocol.rng import Rng, exponential, normal


@dataclass(slots=True)
class Plant:
    monitor: bool = False
    clip: float = math.inf
    set_point_count: int = 0
    set_point_steps: int = 1
    disturbance_steps: float = 0.0  # mean time between two; zero for none
    disturbance_lasts: int = 1
    disturb_at: int = 0
    calm_at: int = 0
    steered: bool = False  # the controller has already acted for the next step
    # If set, the actuator applies `held`, the newest command to have reached it.
    remote: bool = False
    held_step: int = 0
    held: list[float] = floats(MAX_INPUTS)
    rng: Rng = field(default_factory=Rng)
    x: list[float] = floats(MAX_STATES)
    measured: list[float] = floats(MAX_STATES)
    noise: list[float] = floats(MAX_STATES)
    push: list[float] = floats(MAX_STATES)
    push_size: list[float] = floats(MAX_STATES)
    sensor_noise: list[float] = floats(MAX_STATES)
    quantum: list[float] = floats(MAX_STATES)
    weights: list[float] = floats(MAX_STATES)
    set_points: list[float] = floats(MAX_SET_POINTS * MAX_STATES)
    controller: Controller = field(default_factory=Controller)


def steer(plant: Plant) -> None:
    """The controller works out its next input."""
    controller = plant.controller
    if plant.set_point_count > 1:
        current = controller.step // plant.set_point_steps % plant.set_point_count
        for i in range(controller.states):
            controller.reference[i] = plant.set_points[current * controller.states + i]
    act(controller)
    plant.steered = True


def step_plant(plant: Plant) -> None:
    """One tick: the controller acts on what it has received, the plant moves, and the sensor reads it.

    The reading is `plant.measured`, and its step is `plant.controller.step`.
    """
    controller = plant.controller
    n = controller.states
    if not plant.steered:
        steer(plant)
    plant.steered = False
    propagate(controller, plant.x, controller.step)
    for j in range(controller.inputs if plant.remote else 0):
        missed = plant.held[j] - controller.u[j]
        for i in range(n):
            plant.x[i] += controller.b[i * controller.inputs + j] * missed
    if plant.disturbance_steps > 0.0:
        _disturb(plant, controller.step)
    for i in range(n):
        x = plant.x[i] + plant.push[i]
        if plant.noise[i] > 0.0:
            x += plant.noise[i] * normal(plant.rng)
        plant.x[i] = x = max(-plant.clip, min(x, plant.clip))
        if plant.sensor_noise[i] > 0.0:
            x += plant.sensor_noise[i] * normal(plant.rng)
        if plant.quantum[i] > 0.0:
            x = plant.quantum[i] * math.floor(x / plant.quantum[i] + 0.5)
        plant.measured[i] = x


def state_error(plant: Plant, i: int) -> float:
    """Distance of state `i` from the set point or, for a monitor, from the last value received."""
    return plant.x[i] - (plant.controller.estimate[i] if plant.monitor else plant.controller.reference[i])


def squared_error(plant: Plant) -> float:
    """The weighted sum over the states."""
    total = 0.0
    for i in range(plant.controller.states):
        error = state_error(plant, i)
        total += plant.weights[i] * error * error
    return total


def _disturb(plant: Plant, step: int) -> None:
    if step == plant.calm_at:
        for i in range(plant.controller.states):
            plant.push[i] = 0.0
    if step >= plant.disturb_at:
        if plant.disturb_at > 0:
            plant.calm_at = step + plant.disturbance_lasts
            for i in range(plant.controller.states):
                plant.push[i] = plant.push_size[i] * normal(plant.rng)
        plant.disturb_at = step + 1 + int(plant.disturbance_steps * exponential(plant.rng))


def new_plant(spec: PlantSpec) -> Plant:
    """A plant at its initial state. Seed `plant.rng` before stepping it."""
    n = spec.states
    plant = Plant(monitor=spec.monitor, clip=spec.clip, controller=new_controller(spec))
    fill(plant.x, spec.initial, n)
    fill(plant.noise, spec.noise, n)
    fill(plant.weights, spec.weights, n)
    fill(plant.sensor_noise, spec.sensor.noise, n)
    fill(plant.quantum, spec.sensor.quantum, n)
    if spec.set_point:
        plant.set_point_count = len(spec.set_point.values)
        plant.set_point_steps = max(1, round(1000 * spec.set_point.every_s / spec.period_ms))
        fill(plant.set_points, spec.set_point.values, (plant.set_point_count, n))
    if spec.disturbance:
        plant.disturbance_steps = 1000 * spec.disturbance.every_s / spec.period_ms
        plant.disturbance_lasts = max(1, round(1000 * spec.disturbance.lasts_s / spec.period_ms))
        fill(plant.push_size, spec.disturbance.size, n)
    return plant
