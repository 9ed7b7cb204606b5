"""`gotl doctor`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import orjson
import typer

from gotl.cli.config import File, Role, SameAsFile, check_files, read_settings
from gotl.cli.daemons import KeyFile, Link, Loops, Socket
from gotl.cli.layout import printable
from gotl_protocol.errors import GotlError, UsageError

if TYPE_CHECKING:
    from gotl.doctor.finding import Finding

_NO_SOCKET = Path("/dev/null")


def doctor(
    file: File = None,
    config: SameAsFile = None,
    role: Role = None,
    loop: Loops = None,
    socket: Socket = None,
    link: Link = None,
    key_file: KeyFile = None,
    name: Annotated[str | None, typer.Option(help="The sensor's --name.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print versioned JSON, on one line.")] = False,
) -> None:
    """Check a daemon's settings, key, socket, port, peer and broker, and say what to do. Exits with 1 on a fault.

    Give the daemon's config file or its flags; --socket alone checks a daemon that runs. A running daemon
    is only asked, and never disturbed. Without one, the link is opened and the receiver is greeted.
    """
    from gotl.doctor.finding import FAIL

    if not (file or config or socket or link):
        raise UsageError(
            "name what to check: gotl doctor FILE, or --socket PATH, or --link URL --key-file FILE"
        )
    findings = []
    flags = {"loop": loop, "socket": socket, "link": link, "key_file": key_file, "name": name}
    for finding in _examine(file or config, role or ("sensor" if name else None), flags):
        findings.append(finding._asdict())
        if not as_json:
            print(printable(f"{finding.level:<8}{finding.subject:<10}{finding.text}"), flush=True)
    healthy = all(finding["level"] != FAIL for finding in findings)
    if as_json:
        print(orjson.dumps({"version": 1, "healthy": healthy, "findings": findings}).decode())
    raise typer.Exit(0 if healthy else 1)


def _examine(path: Path | None, role: str | None, flags: dict[str, Any]) -> Iterator["Finding"]:
    from gotl.client.status import fetch_status
    from gotl.doctor import access, host, remote
    from gotl.doctor.finding import FAIL, OK, Finding
    from gotl.service.config import SensorConfig

    if path is None and not (flags["link"] or flags["key_file"]):
        try:
            yield from remote.judge_status(fetch_status(flags["socket"]))
        except GotlError as error:
            yield Finding(FAIL, "daemon", str(error))
        return
    try:
        settings = read_settings(
            path, role, flags if path else flags | {"socket": flags["socket"] or _NO_SOCKET}
        )
    except UsageError:
        raise
    except GotlError as error:
        yield Finding(FAIL, "settings", str(error))
        return
    keys = list(host.check_keys(settings))
    yield from keys
    has_keys = all(finding.level != FAIL for finding in keys)
    if has_keys:
        try:
            check_files(settings)
            yield Finding(
                OK,
                "settings",
                f"valid for a {'sensor' if isinstance(settings, SensorConfig) else 'receiver'}",
            )
        except GotlError as error:
            yield Finding(FAIL, "settings", str(error))
    yield from access.check_access(path, settings)
    status = None
    if settings.socket != _NO_SOCKET:
        status, found = host.check_socket(settings.socket)
        yield from found
    if status is not None:
        yield from remote.judge_status(status)
    else:
        port = list(host.check_port(settings.link, None))
        yield from port
        if all(finding.level != FAIL for finding in port):
            yield from remote.try_link(settings, greet=has_keys)
    if settings.fleet is not None:
        yield remote.try_broker(settings.fleet)
