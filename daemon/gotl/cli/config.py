"""`gotl config check`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from gotl.cli.daemons import KeyFile, Link, Loops, Socket
from gotl_protocol.errors import UsageError

if TYPE_CHECKING:
    from gotl.service.config import ReceiverConfig, SensorConfig

File = Annotated[Path | None, typer.Argument(help="The daemon's TOML file.")]
SameAsFile = Annotated[Path | None, typer.Option(help="The same as FILE.")]
Role = Annotated[
    Literal["sensor", "receiver"] | None, typer.Option(help="Default: sensor if a key is one of a sensor's.")
]


def check(
    file: File = None,
    config: SameAsFile = None,
    role: Role = None,
    loop: Loops = None,
    socket: Socket = None,
    link: Link = None,
    key_file: KeyFile = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not TOML.")] = False,
) -> None:
    """Check a daemon's settings and the keys, models and codec that they name, and print them in full."""
    from gotl.runtime.tomlfile import toml_value
    from gotl.service.config import LoopConfig, SensorConfig

    if file is None and config is None and socket is None:
        raise UsageError("name the file to check: gotl config check FILE")
    flags = {"loop": loop, "socket": socket, "link": link, "key_file": key_file}
    settings = read_settings(file or config, role, flags)
    check_files(settings)
    values = settings.model_dump(exclude_none=True)
    if isinstance(settings, SensorConfig):
        # A pattern keeps to its own keys. In full, it would undo the earlier patterns that fit the same loop.
        values["loops"] = {
            str(each): table.model_dump(exclude_unset=True)
            if "*" in str(each)
            else settings.for_loop(each).model_dump(include=set(LoopConfig.model_fields), exclude_none=True)
            for each, table in settings.loops.items()
        }
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # as TOML and JSON always are
    if as_json:
        import orjson

        print(orjson.dumps(values, str, orjson.OPT_INDENT_2).decode())
    else:
        print(f"# Valid settings for gotl {'sensor' if isinstance(settings, SensorConfig) else 'receiver'}.")
        print(*(f"{key} = {toml_value(value)}" for key, value in values.items()), sep="\n")
        print("# Not set:", ", ".join(key for key, value in settings if value is None) or "nothing")


def read_settings(
    path: Path | None, role: str | None, flags: dict[str, Any]
) -> "SensorConfig | ReceiverConfig":
    from gotl.runtime.tomlfile import fold_key, read_toml
    from gotl.service.config import ReceiverConfig, SensorConfig, load_config

    keys = set(map(fold_key, read_toml(path))) if path else set()
    if role == "sensor" or (
        role is None
        and (flags["loop"] or keys & (SensorConfig.model_fields.keys() - ReceiverConfig.model_fields.keys()))
    ):
        return load_config(SensorConfig, path, flags)
    return load_config(ReceiverConfig, path, flags)


def check_files(settings: "SensorConfig | ReceiverConfig") -> None:
    """Load what the settings name, as the daemon would."""
    from gotl.apps.listener import group_id
    from gotl.receiver.service import ReceiverService
    from gotl.runtime.codecs import load_codec
    from gotl.sensor.service import SensorService
    from gotl.service.config import SensorConfig

    if isinstance(settings, SensorConfig):
        SensorService.load(settings)
    else:
        ReceiverService.load(settings)
    load_codec(settings.codec)
    if settings.socket_group is not None:
        group_id(settings.socket_group)
