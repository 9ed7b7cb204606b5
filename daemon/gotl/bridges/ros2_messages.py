"""A ROS 2 message of any type as a loop's value, and back, by the type's own description of its fields."""

import re
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from rosidl_parser.definition import AbstractNestedType, BasicType, NamespacedType

from gotl.bridges.ros2_values import FLOAT, OCTET, PLAIN, Field, float_of, reader_of, stamps_of

_KINDS = {"float": FLOAT, "double": FLOAT, "octet": OCTET}
_BASIC: dict[str, Callable[[Any], Any]] = {
    FLOAT: float_of,
    OCTET: lambda number: bytes([number]),
    PLAIN: lambda value: value,
}


class MessageCodec(NamedTuple):
    to_value: Callable[[Any], dict[str, Any]]
    to_message: Callable[[Any], Any]
    """Raises TypeError or ValueError for a value that does not fit."""
    stamps: list[str]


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
def codec_of(name: str) -> MessageCodec:
    return MessageCodec(reader_of(name, _describe), _writer_of(name), stamps_of(name, _describe))


def _describe(name: str) -> list[Field]:
    kind, fields = message_class(name), []
    for field, slot in zip(kind.get_fields_and_field_types(), kind.SLOT_TYPES, strict=True):
        is_list = isinstance(slot, AbstractNestedType)
        item = slot.value_type if is_list else slot
        if isinstance(item, NamespacedType):
            fields.append(Field(field, "/".join(item.namespaced_name()), is_list))
        else:
            basic = item.typename if isinstance(item, BasicType) else "string"
            fields.append(Field(field, _KINDS.get(basic, PLAIN), is_list))
    return fields


def _writer_of(name: str) -> Callable[[Any], Any]:
    kind, writers = message_class(name), {field.name: _writer_of_field(field) for field in _describe(name)}

    def write(value: Any) -> Any:
        if not isinstance(value, dict) or not value.keys() <= writers.keys():
            raise ValueError(f"a {name} has the fields {', '.join(writers)}, not {value!r:.80}")
        try:
            # Unchecked, a field of the wrong type would abort the process in ROS's own C.
            return kind(check_fields=True, **{key: writers[key](each) for key, each in value.items()})
        except (AssertionError, OverflowError) as error:
            raise ValueError(f"{error!s:.120}") from None

    return write


def _writer_of_field(field: Field) -> Callable[[Any], Any]:
    write = _BASIC.get(field.kind) or _writer_of(field.kind)
    return (lambda items: list(map(write, items))) if field.is_list else write
