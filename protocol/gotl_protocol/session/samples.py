"""What an app may say in a sample, and the settings that stand in where it says nothing."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gotl_protocol.codecs.floats import FLOAT64, Codec, CodecError
from gotl_protocol.policies.base import NamedPolicy
from gotl_protocol.wire.messages import MAX_PATTERNS, MAX_STEP
from gotl_protocol.wire.values import (
    MAX_DEPTH,
    MAX_LOOP,
    MAX_NAME_BYTES,
    NUMBER_TYPES,
    SCALAR,
    LoopId,
    Skeleton,
    fields,
    flatten,
    is_name,
)

GOALS = CONTROL, MONITOR, EVENT = "control", "monitor", "event"
MAX_PRIORITY = 1e6
NUMBER = ...
"""In a list of states, it marks the leaves that are numbers."""

States = list[Any] | None
"""None if every leaf is a number."""
Content = tuple[bool, Skeleton, list[Any], States]
"""Whether a sample is an `x`, its skeleton, its leaves and their states."""

_ONE_COMPONENT: Skeleton = [-1]
_X_TYPES = NUMBER_TYPES | {type(None)}
# Apps on one host share a clock, but may round it.
_CLOCK_SLACK_MS = 5.0


class SampleError(ValueError):
    """A sample that cannot be taken. Nothing has changed, and the message goes to the app."""


class Aims(NamedTuple):
    """What is wanted of a loop. Each is a setting, and a field of a sample that holds until the next."""

    goal: str | None = None
    """None for `control` with an `x`, and `monitor` with a `value`."""
    tolerance: Any = 0.0
    priority: float = 1.0
    ignore: Sequence[str] = ()
    periodic: bool = True


AIMS = frozenset(Aims._fields)


@dataclass(frozen=True)
class Settings:
    policy: NamedPolicy
    shadow: NamedPolicy | None = None
    aims: Aims = Aims()  # noqa: RUF009 (a tuple)
    codec: Codec = FLOAT64
    guard: bool = True
    max_rate_hz: float = math.inf
    limits: Sequence[tuple[float, float]] = ()
    max_silence: int | None = None


def loop_id(given: Any) -> LoopId:
    if type(given) is not str:
        return whole(given, "loop, unless it is a name,", MAX_LOOP)
    if not is_name(given):
        raise SampleError(f"a loop's name must have 1 to {MAX_NAME_BYTES} bytes")
    return given


def whole(given: Any, name: str, most: int) -> int:
    if (type(given) is int or (type(given) is float and given.is_integer())) and 0 <= given <= most:
        return int(given)
    raise SampleError(f"{name} must be a whole number from 0 to {most}")


def numbers(given: Any, name: str) -> list[float]:
    values = given if type(given) is list else [given]
    if not (values and NUMBER_TYPES.issuperset(map(type, values))):
        raise SampleError(f"{name} must be a finite number or a list of them")
    return list(map(float, values))


def states_of(leaves: list[Any]) -> States:
    if NUMBER_TYPES.issuperset(map(type, leaves)):
        return None
    return [NUMBER if type(leaf) in NUMBER_TYPES else leaf for leaf in leaves]


def read_content(request: dict[str, Any], codec: Codec) -> Content:
    if "x" not in request:
        value = request["value"]
        if type(value) in NUMBER_TYPES:
            return False, SCALAR, [value], None
        try:
            skeleton, leaves = flatten(value)
        except ValueError as error:
            raise SampleError(str(error)) from None
        return False, skeleton, leaves, states_of(leaves)
    x = request["x"]
    leaves = x if type(x) is list else [x]
    if len(leaves) == 1 and type(leaves[0]) is float and codec is FLOAT64 and "value" not in request:
        return True, _ONE_COMPONENT, leaves, None
    if not (leaves and _X_TYPES.issuperset(map(type, leaves))):
        raise SampleError(
            'x must be a number or a list of them, null where one is missing; send others as "value"'
        )
    if "value" in request:
        raise SampleError("a sample has x or value, not both")
    if codec is not FLOAT64:
        if codec.shared and None in leaves:
            raise SampleError(f"{codec.name} has no symbol for a missing observation")
        try:
            rounded = iter(codec.apply([each for each in leaves if each is not None]))
        except CodecError as error:
            raise SampleError(str(error)) from None
        leaves = [each if each is None else next(rounded) for each in leaves]
    return True, [-len(leaves)], leaves, states_of(leaves) if None in leaves else None


def read_options(
    request: dict[str, Any], count: int, step: int, taken_ms: float, asked: dict[str, Any], now_ms: float
) -> tuple[int, float, dict[str, Any], list[float] | None]:
    """A sample's step, time, aims and reference. The arguments stand in for those that it leaves out."""
    if (given := request.get("step")) is not None:
        step = read_step(given)
    if (given := request.get("time_ms")) is not None:
        taken_ms = given if type(given) is float and 0.0 < given <= now_ms else read_time(given, now_ms)
    if not AIMS.isdisjoint(request):
        asked = read_aims(request, asked)
    if (reference := request.get("reference")) is not None:
        reference = numbers(reference, "reference")
        if len(reference) != count:
            raise SampleError(f"reference has {len(reference)} components, but x has {count}")
    return step, taken_ms, asked, reference


def read_step(given: Any) -> int:
    return given if type(given) is int and 0 <= given <= MAX_STEP else whole(given, "step", MAX_STEP)


def read_time(given: Any, now_ms: float) -> float:
    if type(given) not in NUMBER_TYPES or not -1e12 < given <= now_ms + _CLOCK_SLACK_MS:
        raise SampleError(
            f"time_ms must be a past reading of this host's CLOCK_MONOTONIC, which now reads {now_ms:.0f} ms"
        )
    return min(float(given), now_ms)


def read_aims(request: dict[str, Any], told: dict[str, Any]) -> dict[str, Any]:
    """`told` itself if the sample changes nothing in it, and otherwise a copy with the changes."""
    changes = {}
    for name in request:
        if name in AIMS and request[name] != told.get(name):
            changes[name] = request[name]
    if not changes:
        return told
    try:
        for name, given in changes.items():
            if given is not None:
                check_aim(name, given)
    except ValueError as error:
        raise SampleError(f"{name} {error}") from None
    return {name: given for name, given in (told | changes).items() if given is not None}


def check_aim(name: str, given: Any) -> None:
    """Raises `ValueError` with the end of a sentence that begins with the name."""
    if name == "goal" and given not in GOALS:
        raise ValueError("must be control, monitor or event")
    if name == "priority" and not (type(given) in NUMBER_TYPES and 1 / MAX_PRIORITY <= given <= MAX_PRIORITY):
        raise ValueError(f"must be a number from {1 / MAX_PRIORITY:g} to {MAX_PRIORITY:g}")
    if name == "periodic" and type(given) is not bool:
        raise ValueError("must be true or false")
    if name == "ignore":
        names = given if type(given) is list else [given]
        if len(names) > MAX_PATTERNS or not all(map(is_name, names)):
            raise ValueError(f'must be up to {MAX_PATTERNS} names of fields, such as ["header.stamp"]')
    if name == "tolerance":
        try:
            sizes = flatten(given)[1]
        except ValueError:
            raise ValueError(f"is nested over {MAX_DEPTH} levels deep") from None
        if not all(type(size) in NUMBER_TYPES and 0 <= size < math.inf for size in sizes):
            raise ValueError("must be a number of zero or more, or a list or an object of such numbers")


def tolerance_by_path(given: Any) -> Callable[[str], float]:
    """For a leaf, the tolerance given for it or for the nearest field that holds it; or else zero."""
    sizes = dict(fields(given))

    def find(path: str) -> float:
        while path and path not in sizes:
            path = path[: path.rfind(".", 0, -1) + 1]
        return float(sizes.get(path, 0.0))

    return find
