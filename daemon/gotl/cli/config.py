"""`gotl config check`."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from gotl.cli.daemons import KeyFile, Link, Loops, Socket
from gotl_protocol.errors import UsageError


def check(
    file: Annotated[Path | None, typer.Argument(help="The daemon's TOML file.")] = None,
    config: Annotated[Path | None, typer.Option(help="The same as FILE.")] = None,
    role: Annotated[
        Literal["sensor", "receiver"] | None, typer.Option(help="Default: sensor if a loop is named.")
    ] = None,
    loop: Loops = None,
    socket: Socket = None,
    link: Link = None,
    key_file: KeyFile = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not TOML.")] = False,
) -> None:
    """Check a daemon's settings and the keys, models and codec that they name, and print them in full."""
    from gotl.codecs import load_codec
    from gotl.config import LoopConfig, ReceiverConfig, SensorConfig, load_config
    from gotl.services.appsocket import group_id
    from gotl.services.receiver import ReceiverService
    from gotl.services.sensor import SensorService
    from gotl.tomlfile import fold_key, read_toml

    path = file or config
    if path is None and socket is None:
        raise UsageError("name the file to check: gotl config check FILE")
    flags = {"loop": loop, "socket": socket, "link": link, "key_file": key_file}
    keys = set(map(fold_key, read_toml(path))) if path else set()
    settings: SensorConfig | ReceiverConfig
    if role == "sensor" or (role is None and (loop or keys & {"loop", "loops", *LoopConfig.model_fields})):
        settings = load_config(SensorConfig, path, flags)
        SensorService.load(settings)
        values = settings.model_dump(exclude_none=True)
        values["loops"] = {
            str(each): settings.for_loop(each).model_dump(
                include=set(LoopConfig.model_fields), exclude_none=True
            )
            for each in settings.loops
        }
    else:
        settings = load_config(ReceiverConfig, path, flags)
        ReceiverService.load(settings)
        values = settings.model_dump(exclude_none=True)
    load_codec(settings.codec)
    if settings.socket_group is not None:
        group_id(settings.socket_group)
    if as_json:
        import orjson

        print(orjson.dumps(values, str, orjson.OPT_INDENT_2).decode())
    else:
        print(f"# Valid settings for gotl {'sensor' if isinstance(settings, SensorConfig) else 'receiver'}.")
        print(*(f"{key} = {_toml(value)}" for key, value in values.items()), sep="\n")


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return repr(value) if isinstance(value, float) else json.dumps(value, default=str, ensure_ascii=False)
