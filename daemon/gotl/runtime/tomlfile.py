"""The one reader of TOML files: daemon configs, plants, networks and tasks."""

import difflib
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from gotl_protocol.errors import GotlError

MAX_BYTES = 16 * 2**20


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
                raise ValueError(f"unknown key {key!r}; did you mean {known[nearest[0]]!r}?")
            if name in matched:
                raise ValueError(f"{name!r} is given twice; keep one")
            matched[name] = value
        return matched


T = TypeVar("T", bound=BaseModel)


def load_toml(path: Path, table: type[T]) -> T:
    return validate(read_toml(path), table, str(path))


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise GotlError(f"{path} is over the limit of {MAX_BYTES // 2**20} MiB for a TOML file")
        return tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise GotlError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise GotlError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise GotlError(f"{path} is not valid TOML: {error}") from error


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
