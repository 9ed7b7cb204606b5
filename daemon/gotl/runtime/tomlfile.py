"""The one reader of TOML files: daemon configs, plants, networks and tasks."""

import difflib
import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from gotl.runtime.files import why_unreadable
from gotl_protocol.errors import GotlError

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 32
_MAX_INTEGER_BITS = 1023  # still a float
# Looked for before parsing, whose time and memory grow with the square of a key's parts.
_LONG_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]{{0,200}}+"|'[^'\n]{{0,200}}+')[ \t]*+){{{MAX_DEPTH}}}"""
)
ANY_CASE = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
"""For a key whose value is one of a few words."""


class Table(BaseModel):
    """A TOML table. Keys match whatever their case, and an unknown key names the nearest known one."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _match_keys(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        known = {
            fold_key(field.alias or name): field.alias or name for name, field in cls.model_fields.items()
        }
        matched = {}
        for key, value in given.items():
            name = known.get(fold_key(key))
            if name is None:
                nearest = difflib.get_close_matches(fold_key(key), known, n=1, cutoff=0)
                raise ValueError(f"unknown key {key!r:.60}; did you mean {known[nearest[0]]!r}?")
            if name in matched:
                raise ValueError(f"{name!r} is given twice; keep one")
            matched[name] = value
        return matched


T = TypeVar("T", bound=BaseModel)


def load_toml(path: Path, table: type[T]) -> T:
    return validate(read_toml(path), table, str(path))


def toml_value(value: Any) -> str:
    """As it stands after a key's `=`. A string also serves as a key."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml_value(key)} = {toml_value(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(toml_value, value)) + "]"
    if isinstance(value, float):
        return repr(value)
    return json.dumps(value, default=str, ensure_ascii=False).replace("\x7f", "\\u007f")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise GotlError(f"{path} is over the limit of {MAX_BYTES // 2**20} MiB for a TOML file")
        text = data.decode("utf-8-sig")
        if _LONG_KEY.search(text):
            raise GotlError(f"{path} has a key of over {MAX_DEPTH} parts")
        values = tomllib.loads(text)
    except OSError as error:
        raise GotlError(f"cannot read {path}: {why_unreadable(path, error)}") from error
    except UnicodeDecodeError as error:
        raise GotlError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise GotlError(f"{path} is not valid TOML: {error}") from error
    except ValueError as error:  # Python's own limit on the digits of an integer
        raise GotlError(f"{path} has a number that is too large") from error
    _check_plain(values, path, "", 0)
    return values


def _check_plain(value: Any, path: Path, key: str, depth: int) -> None:
    """Refuse what is valid TOML, but which no setting can mean and no path or message can hold."""
    if depth > MAX_DEPTH:
        raise GotlError(f"{path} is nested over {MAX_DEPTH} levels deep")
    if isinstance(value, dict):
        for name, each in value.items():
            _check_plain(each, path, name, depth + 1)
    elif isinstance(value, list):
        for each in value:
            _check_plain(each, path, key, depth + 1)
    elif isinstance(value, str) and "\0" in value:
        raise GotlError(f"{path}: {key:.60} holds a NUL character; remove it")
    elif isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
        raise GotlError(f"{path}: {key:.60} is a number that is too large")


def validate(values: Mapping[str, Any], table: type[T], source: str) -> T:
    """Check `values`, and report the first fault as one line that starts with `source`."""
    try:
        return table.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(str(part) for part in fault["loc"])
        message = fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "missing":
            message = "this key is required"
        elif isinstance(fault["input"], str | int | float) and fault["type"] != "value_error":
            message += f", not {fault['input']!r:.60}"
        raise GotlError(": ".join(filter(None, (source, where, message)))) from error


def fold_key(key: str) -> str:
    return re.sub(r"[- ]", "_", key.strip().lower())
