"""A caller's samples as lines of JSON. What would not arrive as it was given is refused here."""

import math
from collections.abc import Iterable, Mapping, Set
from numbers import Integral
from typing import Any, TypedDict

import orjson

from gotl.client.messages import Line, Loop, Refused
from gotl.runtime.limits import MAX_LINE_BYTES


class Fields(TypedDict, total=False):
    """What may go with a sample. `docs/reference/apps.md` gives each one's meaning."""

    loop: Loop | None
    value: Any
    reference: Any
    goal: str | None
    tolerance: Any
    priority: float | None
    ignore: Iterable[str] | None
    periodic: bool | None
    time_ms: float | None
    to: str | None
    confirm: bool | None


SETTINGS = frozenset({"goal", "tolerance", "priority", "ignore", "periodic"})
_KNOWN = Fields.__optional_keys__ | {"x", "step"}
_AS_GIVEN = _KNOWN - {"x", "reference", "ignore"}
_EXACT_AS_FLOAT = 2**53
_OPTIONS = orjson.OPT_APPEND_NEWLINE | orjson.OPT_PASSTHROUGH_DATETIME | orjson.OPT_PASSTHROUGH_DATACLASS


def fill(line: Line, sample: Mapping[str, Any]) -> Line:
    """Put a caller's fields into `line`. None leaves a field out, except that it is a missing reading."""
    for name, given in sample.items():
        if (given is not None and name in _AS_GIVEN) or name == "value":
            line[name] = given
        elif name not in _KNOWN:
            raise TypeError(f"a sample has no field {name!r}; it has {', '.join(sorted(_KNOWN))}")
        elif name == "x" or (name == "reference" and given is not None):
            line[name] = numbers(name, given)
        elif given is not None:
            line[name] = [given] if isinstance(given, str) else list(given)
    return line


def lines_of(samples: Iterable[Mapping[str, Any]], shared: Line) -> list[Line]:
    lines = []
    for sample in samples:
        lines.append(line := fill(shared.copy(), sample))
        if ("x" in line) == ("value" in line):
            raise Refused("a sample needs either x or value")
    return lines


def numbers(name: str, given: Any) -> list[float | int | None]:
    if type(given) is not list:
        if hasattr(given, "ravel"):
            given = given.ravel().tolist()
        elif isinstance(given, str | bytes | bytearray | Mapping | Set) or not isinstance(given, Iterable):
            given = [given]
    return [each if type(each) is float else _number(name, each) for each in given]


def _number(name: str, given: Any) -> float | int | None:
    if given is None:
        return None
    if isinstance(given, Integral) and abs(int(given)) > _EXACT_AS_FLOAT:
        return int(given)
    if hasattr(given, "__float__") and not isinstance(given, str | bytes):
        try:
            return float(given)
        except (TypeError, ValueError):
            pass
    advice = "; send anything else as value=" if name == "x" else ""
    raise Refused(f"{name} takes numbers, not the {type(given).__name__} {given!r:.40}{advice}")


def encode(lines: list[Line]) -> bytearray:
    data = bytearray()
    for line in lines:
        try:
            text = orjson.dumps(line, _plain, _OPTIONS)
        except orjson.JSONEncodeError as error:
            raise Refused(f"this sample cannot be sent as JSON: {error.__cause__ or error}") from None
        if len(text) > MAX_LINE_BYTES:
            raise Refused(f"this sample takes {len(text)} bytes as JSON, and the limit is {MAX_LINE_BYTES}")
        data += text  # each holds kilobytes of room, so a list of them all costs five times as much
    # orjson writes NaN as null, which is what it means, but Infinity too.
    if data.find(b"null") >= 0:
        for line, written in zip(lines, data.splitlines(), strict=True):
            for name, given in line.items() if written.find(b"null") >= 0 else ():
                if _has_infinity(given):
                    raise Refused(f"{name} must be finite; send None or NaN for a missing reading")
    return data


def _plain(given: Any) -> Any:
    """numpy's and the array module's numbers. orjson's own support would write a float32 as another number."""
    if hasattr(given, "tolist"):
        return given.tolist()
    if isinstance(given, float):
        return float(given)
    if isinstance(given, tuple):
        return list(given)
    raise TypeError(f"it holds a {type(given).__name__}")


def _has_infinity(given: Any) -> bool:
    if isinstance(given, float):
        return math.isinf(given)
    if isinstance(given, dict):
        return any(map(_has_infinity, given.values()))
    if isinstance(given, list | tuple):
        return any(map(_has_infinity, given))
    return hasattr(given, "tolist") and _has_infinity(given.tolist())
