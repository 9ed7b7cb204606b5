"""A ROS 2 message of any type as a loop's value, and back, by the type's own description of its fields."""

import math
import re
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from rosidl_parser.definition import AbstractNestedType, BasicType, NamespacedType

_TIME = ("builtin_interfaces", "msg", "Time")
_INFINITE = {"inf": math.inf, "-inf": -math.inf}


class Codec(NamedTuple):
    to_value: Callable[[Any], Any]
    to_message: Callable[[Any], Any]
    """Raises TypeError or ValueError for a value that does not fit."""
    stamps: tuple[str, ...] = ()
    """The paths of the fields that hold a time."""


def message_class(name: str) -> Any:
    """The name may come from the far end, so nothing is imported but a package of messages."""
    if parts := re.fullmatch(r"(\w+)/msg/(\w+)", name, re.ASCII):
        spec = find_spec(parts[1])
        if any(Path(folder, "msg").is_dir() for folder in (spec and spec.submodule_search_locations) or ()):
            found = getattr(import_module(f"{parts[1]}.msg"), parts[2], None)
            if hasattr(found, "SLOT_TYPES"):
                return found
    raise ValueError(f"this ROS does not know the type {name!r:.80}; source the workspace that has it")


@cache
def codec_of(name: str) -> Codec:
    kind = message_class(name)
    fields = dict(zip(kind.get_fields_and_field_types(), map(_codec_of_field, kind.SLOT_TYPES), strict=True))

    def to_value(message: Any) -> dict[str, Any]:
        return {field: codec.to_value(getattr(message, field)) for field, codec in fields.items()}

    def to_message(value: Any) -> Any:
        if not isinstance(value, dict) or not value.keys() <= fields.keys():
            raise ValueError(f"a {name} has the fields {', '.join(fields)}, not {value!r:.80}")
        try:
            # Unchecked, a field of the wrong type would abort the process in ROS's own C.
            return kind(
                check_fields=True, **{key: fields[key].to_message(each) for key, each in value.items()}
            )
        except (AssertionError, OverflowError) as error:
            raise ValueError(f"{error!s:.120}") from None

    if tuple(name.split("/")) == _TIME:
        return Codec(to_value, to_message, ("",))
    stamps = tuple(_join(field, path) for field, codec in fields.items() for path in codec.stamps)
    return Codec(to_value, to_message, stamps)


def _codec_of_field(kind: Any) -> Codec:
    if isinstance(kind, NamespacedType):
        return codec_of("/".join(kind.namespaced_name()))
    if isinstance(kind, AbstractNestedType):
        each = _codec_of_field(kind.value_type)
        return Codec(
            lambda items: [each.to_value(item) for item in _as_list(items)],
            lambda items: [each.to_message(item) for item in items],
            tuple(_join("*", path) for path in each.stamps),
        )
    basic = kind.typename if isinstance(kind, BasicType) else "string"
    if basic in ("float", "double"):
        return Codec(_float_to_value, _float_to_message)
    if basic == "octet":
        return Codec(
            lambda octet: octet if isinstance(octet, int) else octet[0], lambda number: bytes([number])
        )
    return Codec(_same, _same)


def _join(field: str, path: str) -> str:
    return f"{field}.{path}" if path else field


def _as_list(items: Any) -> Any:
    return items.tolist() if hasattr(items, "tolist") else items


def _same(value: Any) -> Any:
    return value


def _float_to_value(number: float) -> float | str | None:
    if math.isfinite(number):
        return number
    return None if math.isnan(number) else str(number)


def _float_to_message(value: Any) -> float:
    return math.nan if value is None else _INFINITE.get(value) or float(value)
