"""The plant file: a linear plant, its controller, its sensor and what disturbs it."""

from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    model_validator,
)

from gotl.runtime.tomlfile import ANY_CASE, Table, load_toml
from gotl_protocol.control import MAX_INPUTS, MAX_STATES
from gotl_protocol.errors import GotlError

FORMAT = 1
MAX_SET_POINTS = 8
SHIPPED = Path(__file__).parent


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


# A bare number stands for a vector or a matrix of one item.
Vector = Annotated[tuple[float, ...], BeforeValidator(_listed)]
Sizes = Annotated[tuple[NonNegativeFloat, ...], BeforeValidator(_listed)]
Matrix = Annotated[tuple[Vector, ...], BeforeValidator(_listed)]


class ControllerSpec(Table):
    kind: Annotated[Literal["lqg", "pid"], ANY_CASE]
    estimator: Annotated[Literal["predict", "hold"], ANY_CASE] = "predict"
    commands: Annotated[Literal["direct", "link"], ANY_CASE] = "direct"
    Q: Sizes = (1.0,)
    R: Sizes = (1.0,)
    Kp: Matrix | None = None
    Ki: Matrix | None = None
    Kd: Matrix | None = None
    u_min: Vector | None = None
    u_max: Vector | None = None

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        foreign = {"lqg": {"Kp", "Ki", "Kd"}, "pid": {"Q", "R"}}[self.kind] & self.model_fields_set
        if foreign:
            raise ValueError(f"{min(foreign)} has no meaning for kind = {self.kind!r}; remove it")
        if self.kind == "pid" and self.Kp is None:
            raise ValueError("a PID controller needs Kp")
        if min(self.R, default=0) <= 0:
            raise ValueError("R must be positive")
        return self


class SetPoint(Table):
    values: Annotated[Matrix, Field(min_length=1, max_length=MAX_SET_POINTS)]
    every_s: PositiveFloat = 10.0
    told: bool = True


class Disturbance(Table):
    size: Sizes
    every_s: PositiveFloat
    lasts_s: NonNegativeFloat = 0.0


class SensorSpec(Table):
    noise: Sizes = (0.0,)
    quantum: Sizes = (0.0,)
    missed: Annotated[float, Field(ge=0, lt=1)] = 0.0
    jitter_ms: NonNegativeFloat = 0.0


class PlantSpec(Table):
    format: int = FORMAT
    period_ms: Annotated[float, Field(ge=0.1, le=3_600_000)] = 10.0
    A: Annotated[Matrix, Field(min_length=1, max_length=MAX_STATES)]
    B: Matrix | None = None
    noise: Sizes = (0.0,)
    initial: Vector = (0.0,)
    clip: PositiveFloat = 1e5
    weights: Sizes = (1.0,)
    limits: tuple[tuple[float, float], ...] = ()
    controller: ControllerSpec | None = None
    set_point: SetPoint | None = None
    disturbance: Disturbance | None = None
    sensor: SensorSpec = SensorSpec()

    @property
    def states(self) -> int:
        return len(self.A)

    @property
    def inputs(self) -> int:
        return len(self.B[0]) if self.B else 1

    @property
    def monitor(self) -> bool:
        """Without a controller the goal is a faithful copy of the signal."""
        return self.controller is None

    @property
    def remote(self) -> bool:
        """Whether the controller's commands cross the link too."""
        return self.controller is not None and self.controller.commands == "link"

    @model_validator(mode="before")
    @classmethod
    def _check_format(cls, given: Any) -> Any:
        # Checked first, because a newer file would otherwise be blamed for its unknown keys.
        for key, version in given.items() if isinstance(given, dict) else ():
            if key.lower() == "format" and str(version) != str(FORMAT):
                raise ValueError(f"this gotl reads plant format {FORMAT}, not {version!r}; upgrade gotl")
        return given

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        n, m = self.states, self.inputs
        if any(len(row) != n for row in self.A):
            raise ValueError(f"A has {n} rows, so each must have {n} numbers")
        if self.B is not None and (len(self.B) != n or any(len(row) != m for row in self.B)):
            raise ValueError(f"B must have {n} rows of equal length, one for each state")
        if not 1 <= m <= MAX_INPUTS:
            raise ValueError(f"B has {m} columns; a plant has 1 to {MAX_INPUTS} inputs")
        if self.limits and (len(self.limits) != n or any(low >= high for low, high in self.limits)):
            raise ValueError(f"limits must be {n} pairs [low, high], one for each state")
        per_state = {"noise": self.noise, "initial": self.initial, "weights": self.weights}
        per_state |= {"sensor.noise": self.sensor.noise, "sensor.quantum": self.sensor.quantum}
        if self.disturbance:
            per_state["disturbance.size"] = self.disturbance.size
        if self.set_point and any(len(value) != n for value in self.set_point.values):
            raise ValueError(f"set_point.values is a list of set points, each with {n} numbers")
        _check_lengths(per_state, n, "state")
        if self.controller:
            self._check_controller(self.controller)
        return self

    def _check_controller(self, controller: ControllerSpec) -> None:
        n, m = self.states, self.inputs
        if self.B is None:
            raise ValueError("a plant with a controller needs B")
        _check_lengths({"controller.Q": controller.Q}, n, "state")
        per_input = {"R": controller.R, "u_min": controller.u_min, "u_max": controller.u_max}
        _check_lengths({f"controller.{k}": v for k, v in per_input.items() if v is not None}, m, "input")
        if controller.u_min and controller.u_max and np.any(np.greater(controller.u_min, controller.u_max)):
            raise ValueError("controller.u_min is above u_max")
        for name in ("Kp", "Ki", "Kd"):
            gain = getattr(controller, name)
            if gain is not None and (len(gain) != m or any(len(row) != n for row in gain)):
                raise ValueError(f"controller.{name} must be {m} row(s) of {n} number(s), as [[...]]")
        if controller.kind == "lqg":
            lqr_gain(self.A, self.B, controller.Q, controller.R)


def _check_lengths(vectors: dict[str, tuple[float, ...]], length: int, what: str) -> None:
    for name, vector in vectors.items():
        if len(vector) not in (1, length):
            raise ValueError(f"{name} has {len(vector)} numbers; give one, or one for each {what} ({length})")


@lru_cache(maxsize=32)
def lqr_gain(a: Matrix, b: Matrix, q: Sizes, r: Sizes) -> np.ndarray:
    """K such that u = -K x minimises the sum of x'Qx + u'Ru; `q` and `r` are the diagonals."""
    A, B = np.array(a), np.array(b)
    R = np.diag(np.broadcast_to(r, B.shape[1]))
    # The doubling algorithm for the Riccati equation. scipy has a solver, but the demo runs without scipy.
    F, G, P = A, B @ np.linalg.solve(R, B.T), np.diag(np.broadcast_to(q, len(A)))
    with np.errstate(all="ignore"):
        for _ in range(40):
            W = np.linalg.inv(np.eye(len(A)) + G @ P)
            F, G, P = F @ W @ F, G + F @ W @ G @ F.T, P + F.T @ P @ W @ F
        gain: np.ndarray = np.linalg.solve(R + B.T @ P @ B, B.T @ P @ A)
    if not np.isfinite(gain).all() or max(abs(np.linalg.eigvals(A - B @ gain))) > 1 + 1e-9:
        raise ValueError("no LQG gain stabilises this plant; check A, B and Q")
    return gain


def load_plant(name_or_path: str) -> PlantSpec:
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.toml"))}
    path = shipped.get(name_or_path.lower(), Path(name_or_path))
    if not path.exists():
        raise GotlError(f"no plant {name_or_path!r}; give a TOML file or one of {', '.join(shipped)}")
    return load_toml(path, PlantSpec)
