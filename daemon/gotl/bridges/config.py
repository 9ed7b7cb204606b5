"""The settings that both bridges have, from a TOML file and the flags."""

from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import model_validator

from gotl.runtime.tomlfile import Table, fold_key, read_toml, validate


class BridgeConfig(Table):
    socket: Path
    topics: list[str] = []  # noqa: RUF012
    events: list[str] = []  # noqa: RUF012
    to: list[str] = []  # noqa: RUF012
    by_gateway: bool = False

    @model_validator(mode="after")
    def _one_way_to_address(self) -> Self:
        if self.to and self.by_gateway:
            raise ValueError("with by_gateway, each topic names its gateway; leave out to")
        return self


T = TypeVar("T", bound=BridgeConfig)


def load_bridge_config(table: type[T], path: Path | None, flags: dict[str, Any]) -> T:
    """Flags go before the file, whose paths are relative to itself."""
    values: dict[str, Any] = {}
    if path is not None:
        for key, value in read_toml(path).items():
            is_path = isinstance(value, str) and fold_key(key).endswith(("socket", "_file"))
            values[fold_key(key)] = path.parent / value if is_path else value
    values |= {name: value for name, value in flags.items() if value}
    return validate(values, table, str(path or "the options"))
