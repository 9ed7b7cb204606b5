"""The daemons' settings: a TOML file, with flags on top. `docs/reference/configuration.md` is the reference."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar

from pydantic import (
    AfterValidator,
    AllowInfNan,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    model_validator,
)

from gotl.links.dispatch import check_link_url, split_address
from gotl.runtime.tomlfile import ANY_CASE, Table, fold_key, read_toml, validate
from gotl.service.fleet_config import FleetConfig
from gotl_protocol.admission.signal import MAX_COMPONENTS
from gotl_protocol.errors import GotlError, UsageError
from gotl_protocol.session.samples import check_aim
from gotl_protocol.session.session import DEFAULT_STALE_AFTER
from gotl_protocol.wire.messages import MAX_PATTERNS
from gotl_protocol.wire.values import MAX_LOOP, MAX_NAME_BYTES, is_name, matcher

MAX_SOCKET_PATH_BYTES = 107
MAX_SENSOR_LOOPS = 1024
MAX_KEYS_PER_LOOP = 4
_LEAST_MONTHLY_BYTES, _LEAST_BYTES_A_SECOND = 1e6, 12.5
_PATH_KEYS = ("socket", "file")
_PATH_ENDINGS = ("_file", "_dir")


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("this must be a number")
    return value


def _as_list(value: Any) -> Any:
    values = value if isinstance(value, list) else [value]
    return [part for each in values for part in (each.split(",") if isinstance(each, str) else [each])]


def _as_pairs(value: Any) -> Any:
    if isinstance(value, str):
        sides = (pair.partition(":") for pair in value.split(","))
        return [
            (low.strip() or "-inf", (high.strip() or "inf") if colon else "") for low, colon, high in sides
        ]
    return [value] if isinstance(value, list) and value and not isinstance(value[0], list | tuple) else value


def _ordered(pairs: list[tuple[float, float]]) -> list[tuple[float, float]]:
    if not all(low < high for low, high in pairs):
        raise ValueError("each pair must be a low limit and then a higher one")
    return pairs


def _fits_socket(path: Path) -> Path:
    if len(os.fsencode(path)) > MAX_SOCKET_PATH_BYTES:
        raise ValueError(f"a socket's path is at most {MAX_SOCKET_PATH_BYTES} bytes; choose a shorter one")
    return path


def _as_address(value: Any) -> str:
    address = f"127.0.0.1:{value}" if str(value).isdigit() else str(value)
    split_address(address)
    return address


def _as_tolerance(value: Any) -> Any:
    if isinstance(value, str):
        try:
            value = [float(part) for part in value.split(",")]
        except ValueError:
            raise ValueError(
                "this must be a number in the signal's own units, or several with commas"
            ) from None
        value = value[0] if len(value) == 1 else value
    check_aim("tolerance", value)
    return value


def _named(value: str) -> str:
    # Bytes on the command line that are not UTF-8 come as lone surrogates.
    if not is_name(value) or re.search(r"[\ud800-\udfff]", value):
        raise ValueError(f"a name has 1 to {MAX_NAME_BYTES} bytes of UTF-8")
    return value


def _table_key(value: Any) -> int | str:
    """A key of digits is a loop's number, and any other a name or a pattern."""
    if not re.fullmatch("-?[0-9]+", str(value).strip()):
        return _named(str(value))
    if not 0 <= int(value) <= MAX_LOOP:
        raise ValueError(f"a loop's number is from 0 to {MAX_LOOP}")
    return int(value)


class ByteLimit(NamedTuple):
    size_bytes: float
    """In a month, or else in a second."""
    monthly: bool

    def __str__(self) -> str:
        scale, unit = (1e6, "MB/month") if self.monthly else (125, "kbit/s")
        return f"{self.size_bytes / scale:.6f}".rstrip("0").rstrip(".") + unit


def _as_limit(value: Any) -> ByteLimit:
    units = r"((?i:[kmg]i?)?)((?i:bits?|bytes?)|B|b(?=p|/s))"  # Mb/month might mean either
    pattern = rf"([0-9]{{1,15}}(?:\.[0-9]{{1,15}})?) *{units} *(?:/ *|p)((?i:s|month))"
    match = re.fullmatch(pattern, str(value).strip())
    if match is None:
        raise ValueError("write a rate such as 64kbit/s or 8kB/s, or a volume such as 500MB/month")
    number, prefix, unit, period = match[1], match[2].lower(), match[3], match[4].lower()
    scale = (1024 if "i" in prefix else 1000) ** (" kmg".index(prefix[:1] or " "))
    limit = ByteLimit(
        float(number) * scale / (1 if unit == "B" or "y" in unit.lower() else 8), period == "month"
    )
    if limit.size_bytes < (_LEAST_MONTHLY_BYTES if limit.monthly else _LEAST_BYTES_A_SECOND):
        raise ValueError("this would not pay for the heartbeats; give at least 0.1kbit/s or 1MB/month")
    return limit


_Name = Annotated[str, AfterValidator(_named)]
_Names = Annotated[
    list[_Name],
    BeforeValidator(lambda given: given if isinstance(given, list) else [given]),
    Field(max_length=MAX_PATTERNS),
]
LoopId = Annotated[int, BeforeValidator(_not_bool), Field(ge=0, le=MAX_LOOP)]
LoopIds = Annotated[list[LoopId], BeforeValidator(_as_list)]
_Bound = Annotated[float, AllowInfNan(True)]
Limits = Annotated[
    list[tuple[_Bound, _Bound]],
    Field(max_length=MAX_COMPONENTS),
    BeforeValidator(_as_pairs),
    AfterValidator(_ordered),
]
_Number = BeforeValidator(_not_bool)


class DaemonConfig(Table):
    socket: Annotated[Path, AfterValidator(_fits_socket)]
    link: Annotated[str, AfterValidator(check_link_url)]
    codec: str = "float64"
    socket_group: str | None = None
    max_apps: Annotated[int, _Number, Field(ge=1, le=16384)] = 256
    metrics: Annotated[str, BeforeValidator(_as_address)] | None = None
    incident_dir: Path | None = None
    log_level: Annotated[Literal["info", "warning", "error"], ANY_CASE] = "info"
    summary_s: Annotated[float, _Number, Field(ge=0.1)] = 60.0
    detailed_loops: Annotated[int, _Number, Field(ge=0)] = 32
    stale_after: Annotated[float, _Number, Field(ge=2, le=1000)] = DEFAULT_STALE_AFTER
    # A timestamp wraps after 16 s, so a longer delay could not be measured.
    max_delay_ms: Annotated[float, _Number, Field(ge=10, le=10_000)] | None = None
    record_dir: Path | None = None
    record_mb: Annotated[float, _Number, Field(ge=0.5, le=2**30)] = 1024.0
    fleet: FleetConfig | None = None


class LoopConfig(Table):
    policy: str = "default"
    shadow: str | None = None
    goal: Annotated[Literal["control", "monitor", "event"], ANY_CASE] | None = None
    tolerance: Annotated[Any, BeforeValidator(_as_tolerance)] = 0.0
    priority: Annotated[float, _Number, Field(ge=1e-6, le=1e6)] = 1.0
    ignore: _Names = Field(default_factory=list)
    periodic: bool = True
    guard: bool = True
    hold: bool = True
    max_rate_hz: Annotated[float, _Number, Field(ge=0.02)] | None = None
    limits: Limits = Field(default_factory=list)
    max_silence: Annotated[int, _Number, Field(ge=1, le=10**9)] | None = None
    heartbeat_ms: Annotated[float, _Number, Field(ge=10, le=60_000)] | None = None


class _Tables(dict[Any, LoopConfig]):
    """Its patterns are compiled once, since there may be a table for each of thousands of loops."""

    def __init__(self, tables: dict[Any, LoopConfig]) -> None:
        super().__init__(tables)
        patterns = [key for key in tables if "*" in str(key)]
        if len(patterns) > MAX_PATTERNS:
            raise ValueError(f"at most {MAX_PATTERNS} tables may have a pattern")
        self.patterns = {pattern: matcher([pattern]) for pattern in patterns}


class SensorConfig(LoopConfig, DaemonConfig):
    key_file: Path
    loop: LoopIds = Field(default_factory=list)
    loops: Annotated[
        dict[Annotated[Any, PlainValidator(_table_key)], LoopConfig],
        AfterValidator(lambda each: _Tables(each)),
    ] = Field(default_factory=dict, validate_default=True)
    name: _Name | None = None
    accept: _Names = Field(default_factory=list)
    budget: Annotated[ByteLimit, PlainValidator(_as_limit), PlainSerializer(str)] | None = None
    budget_file: Path | None = None
    fleet_off_budget: bool = False

    @model_validator(mode="after")
    def _check_loops(self) -> Self:
        if len(self.loop_ids) > MAX_SENSOR_LOOPS:
            raise ValueError(f"the settings may number up to {MAX_SENSOR_LOOPS} loops; give the others names")
        for loop in list(map(self.for_loop, [*self.loop, *self.loops])) or [self]:
            if not loop.guard and (loop.limits or loop.max_rate_hz):
                raise ValueError("limits and max_rate_hz do nothing with the guard off; turn it on")
        return self

    @property
    def loop_ids(self) -> list[int]:
        return list(dict.fromkeys([*self.loop, *(loop for loop in self.loops if isinstance(loop, int))]))

    @property
    def gateway_name(self) -> str:
        return self.name or os.uname().nodename

    def for_loop(self, loop: int | str) -> LoopConfig:
        """The top-level settings; then those of each pattern that fits, in the file's order; then its own."""
        assert isinstance(self.loops, _Tables)
        fitting = [key for key, fits in self.loops.patterns.items() if key != loop and fits(str(loop))]
        tables = [self.loops[key] for key in (*fitting, loop) if key in self.loops]
        changes = {name: getattr(table, name) for table in tables for name in table.model_fields_set}
        return self.model_copy(update=changes) if changes else self


class KeyEntry(Table):
    file: Path
    name: _Name | None = None
    loops: LoopIds = Field(default_factory=list)


class ReceiverConfig(DaemonConfig):
    key_file: Path | None = None
    keys: list[KeyEntry] = Field(default_factory=list)

    @model_validator(mode="after")
    def _needs_a_key(self) -> Self:
        if self.key_file is None and not self.keys:
            raise ValueError("a receiver needs a key; give --key-file FILE, made by: gotl keygen FILE")
        return self


Config = TypeVar("Config", SensorConfig, ReceiverConfig)
_Settings = TypeVar("_Settings", bound=Table)


def load_config(table: type[_Settings], path: Path | None, flags: Mapping[str, Any]) -> _Settings:
    """Flags that are None were not given. The others win, over a loop's own table too."""
    given = {name: value for name, value in flags.items() if value not in (None, [], ())}
    in_file = _anchor(read_toml(path), path.parent) if path else {}
    values = {key: value for key, value in in_file.items() if fold_key(key) not in given} | given
    for key, tables in values.items():
        if fold_key(key) == "loops" and isinstance(tables, dict):
            for own in filter(lambda own: isinstance(own, dict), tables.values()):
                for name in [name for name in own if fold_key(name) in given]:
                    del own[name]
    try:
        return validate(values, table, "")
    except GotlError as error:
        key, _, rest = str(error).partition(": ")
        name = key.partition(".")[0]
        flag = "--" + name.replace("_", "-")
        if name in given:
            raise UsageError(f"{flag}: {rest}") from error
        if path:
            raise GotlError(f"{path}: {error}") from error
        missing = name in table.model_fields
        raise UsageError(
            f"{flag} is missing; give it, or --config FILE" if missing else str(error)
        ) from error


def _anchor(value: Any, folder: Path, key: str = "") -> Any:
    """Make the paths in a file relative to that file, wherever the daemon is started."""
    if isinstance(value, dict) and key != "tolerance":
        return {
            name: _anchor(each, folder, "" if key == "loops" else fold_key(name))
            for name, each in value.items()
        }
    if isinstance(value, list):
        return [_anchor(each, folder, key) for each in value]
    if isinstance(value, str) and (
        key in _PATH_KEYS
        or key.endswith(_PATH_ENDINGS)
        or (key in ("policy", "shadow") and value.lower().endswith(".onnx"))
        or (key in ("network", "plant") and value.lower().endswith(".toml"))
        or (key == "codec" and (folder / value).is_file())
    ):
        return str(folder / os.path.expanduser(value))  # noqa: PTH111 (Path's raises for an unknown user)
    return value
