"""ROS messages as a loop's values. It needs no ROS, so that a preview of a bag plays what the bridge would send."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

TRANSFORMS = "tf2_msgs/msg/TFMessage"
OWN_TOPICS = ("/gotl/stale", "/rosout", "/rosout_agg", "/parameter_events")
FLOAT, OCTET, PLAIN = "float", "octet", "plain"
TREE_PERIOD_S = 0.02
"""The least time between two samples of a tree that is not latched. Each of them has every frame."""

_TIME, _HEADER = "builtin_interfaces/msg/Time", "std_msgs/msg/Header"
_INFINITE = {"inf": math.inf, "-inf": -math.inf}
_FRAME_LIFE_S = 10.0  # as long as tf2 keeps a transform
_GAPS, _QUICK_S, _JITTER, _PAUSE = 4, 0.25, 1.25, 4.0


class Field(NamedTuple):
    name: str
    kind: str
    """`FLOAT`, `OCTET`, `PLAIN`, or the name of a message type."""
    is_list: bool


Describe = Callable[[str], Iterable[Field]]


def reader_of(kind: str, describe: Describe) -> Callable[[Any], dict[str, Any]]:
    """What makes a value of a message of this type."""
    readers = [(field.name, _reader_of_field(field, describe)) for field in describe(kind)]
    return lambda message: {name: read(getattr(message, name)) for name, read in readers}


def stamps_of(kind: str, describe: Describe) -> list[str]:
    """The fields that never cause a send: times, and the count in a header of ROS 1."""
    paths = []
    for field in describe(kind):
        name = f"{field.name}.*" if field.is_list else field.name
        if field.kind == _TIME or (kind, name) == (_HEADER, "seq"):
            paths.append(name)
        elif field.kind not in (FLOAT, OCTET, PLAIN):
            paths += [f"{name}.{path}" for path in stamps_of(field.kind, describe)]
    return paths


def float_of(value: Any) -> float:
    return math.nan if value is None else _INFINITE.get(value) or float(value)


class Tree:
    """The newest transform of each frame. Each publisher has only some frames, and a loop only one value.

    Frames that rest ride along with those that move, so that tf2 finds a time that they all have.
    """

    def __init__(self, is_static: bool) -> None:
        self._life_s = math.inf if is_static else _FRAME_LIFE_S
        self._frames: dict[str, tuple[float, Any]] = {}

    def add(self, value: dict[str, Any], now_s: float) -> list[Any]:
        """Returns the transforms that it did not have."""
        new = [each for each in value["transforms"] if self._frames.get(_frame(each), (0, None))[1] != each]
        self._frames |= {_frame(each): (now_s, each) for each in value["transforms"]}
        self._frames = {name: each for name, each in self._frames.items() if now_s - each[0] < self._life_s}
        return new

    def value(self) -> dict[str, Any]:
        return {"transforms": [self._frames[name][1] for name in sorted(self._frames)]}


class Rhythm:
    """Whether a topic is published by a clock. Then its last message is a reading, and not a thing said once."""

    def __init__(self) -> None:
        self._last_s: float | None = None
        self._gaps_s: deque[float] = deque(maxlen=_GAPS)
        self._within_s = 0.0

    def next_within_s(self, published_s: float) -> float:
        """The time within which the next message comes, or 0 if nobody knows. It seldom changes."""
        gaps_s = self._gaps_s
        if self._last_s is not None:
            gaps_s.append(published_s - self._last_s)
            period_s = max(_QUICK_S, *gaps_s)
            if len(gaps_s) == _GAPS and period_s <= max(_QUICK_S, _JITTER * min(gaps_s)):
                if not period_s < self._within_s < _PAUSE * period_s:
                    self._within_s = 2 * period_s
            elif gaps_s[-1] > _PAUSE * self._within_s:
                self._within_s = 0.0
        self._last_s = published_s
        return self._within_s


def _frame(transform: Any) -> str:
    return str(transform.get("child_frame_id"))


def _reader_of_field(field: Field, describe: Describe) -> Callable[[Any], Any]:
    if field.is_list and field.kind in (FLOAT, PLAIN):
        return _floats if field.kind == FLOAT else _as_list
    read = _BASIC.get(field.kind) or reader_of(field.kind, describe)
    return (lambda items: list(map(read, _as_list(items)))) if field.is_list else read


def _as_list(items: Any) -> list[Any]:
    plain: list[Any] = items.tolist() if hasattr(items, "tolist") else list(items)
    return plain


def _floats(items: Any) -> list[Any]:
    numbers = _as_list(items)
    return numbers if math.isfinite(sum(numbers)) else list(map(_float, numbers))


def _float(number: float) -> float | str | None:
    if math.isfinite(number):
        return number
    return None if math.isnan(number) else str(number)


_BASIC: dict[str, Callable[[Any], Any]] = {
    FLOAT: _float,
    OCTET: lambda octet: octet if isinstance(octet, int) else octet[0],
    PLAIN: lambda value: value,
}
