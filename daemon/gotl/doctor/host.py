"""Checks that only look: at key files, the socket, the serial port and the other processes."""

import grp
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from gotl.client.status import fetch_status
from gotl.doctor.access import UNIT_SOCKETS
from gotl.doctor.finding import FAIL, OK, WARNING, Finding
from gotl.links.serial_url import parse_serial_url
from gotl.service.config import ReceiverConfig, SensorConfig
from gotl.service.keyfile import load_key
from gotl_protocol.errors import GotlError

_THIEVES = {
    "ModemManager": "it writes to new serial ports; install deploy/udev/70-gotl.rules, or remove it",
    "brltty": "it takes CP210x adapters for braille displays; if you use none, run: apt remove brltty",
}
_UDEV_RULE = Path("/etc/udev/rules.d/70-gotl.rules")
_PTY_MASTERS = {"/dev/ptmx", "/dev/pts/ptmx"}


def check_keys(settings: SensorConfig | ReceiverConfig) -> Iterator[Finding]:
    entries = settings.keys if isinstance(settings, ReceiverConfig) else []
    for path in dict.fromkeys(filter(None, (settings.key_file, *(entry.file for entry in entries)))):
        try:
            name = f"{path} holds the key {load_key(path).id.hex()}"
        except GotlError as error:
            yield Finding(FAIL, "key", str(error))
            continue
        if path.stat().st_mode & (stat.S_IRWXO | stat.S_IWGRP):
            yield Finding(WARNING, "key", f"{name}, and other users can get at it; run: chmod 600 {path}")
        else:
            yield Finding(OK, "key", name)


def check_socket(path: Path) -> tuple[dict[str, Any] | None, list[Finding]]:
    """The status of the daemon at `path` if there is one, and else whether one could start there."""
    try:
        return fetch_status(path), []
    except GotlError as error:
        if not isinstance(error.__cause__, FileNotFoundError | ConnectionRefusedError):
            return None, [Finding(FAIL, "daemon", str(error))]
    findings = [Finding(WARNING, "daemon", f"none is running at {path}; start it once nothing here fails")]
    if path.exists() and not path.is_socket():
        findings.append(Finding(FAIL, "socket", f"{path} exists and is not a socket; choose another"))
    # The units make their folder under /run when they start.
    elif not os.access(path.parent, os.W_OK | os.X_OK) and not path.is_relative_to(UNIT_SOCKETS):
        findings.append(Finding(FAIL, "socket", f"this user cannot write in {path.parent}; make that folder"))
    return None, findings


def check_port(link: str, daemon_pid: int | None) -> Iterator[Finding]:
    """Nothing for a link that is not serial. With a daemon running, its permissions count and not ours."""
    if not link.lower().startswith("serial:"):
        return
    device = Path(parse_serial_url(link).device)
    names = {int(file.parent.name): _read(file) for file in Path("/proc").glob("[0-9]*/comm")}
    for name, remedy in _THIEVES.items():
        if name in names.values() and not (name == "ModemManager" and _UDEV_RULE.exists()):
            yield Finding(WARNING, "port", f"{name} is running: {remedy}")
    try:
        found = device.stat()
    except OSError as error:
        others = ", ".join(map(str, sorted(Path("/dev/serial").glob("by-*/*"))))
        remedy = f"plug the radio in, or use one of {others}" if others else "plug the radio in"
        yield Finding(FAIL, "port", f"{device}: {error.strerror}; {remedy}")
        return
    if not stat.S_ISCHR(found.st_mode):
        yield Finding(FAIL, "port", f"{device} is not a serial port; correct the link")
        return
    if re.fullmatch(r"/dev/tty(USB|ACM)\d+", str(device)):
        yield Finding(WARNING, "port", f"{device} may get another number on a replug; use /dev/serial/by-id/")
    if daemon_pid is None and not os.access(device, os.R_OK | os.W_OK):
        remedy = f"run `adduser $USER {_group_name(found.st_gid)}` as root, and log in again"
        yield Finding(FAIL, "port", f"this user may not open {device}; {remedy}")
        return
    # An emulator keeps its own pty open.
    target = device.resolve()
    is_pty = target.is_relative_to("/dev/pts")
    holders = [
        f"{name} (pid {pid})"
        for pid, name in names.items()
        if pid != daemon_pid
        and str(target) in (held := _open_files(pid))
        and not (is_pty and held & _PTY_MASTERS)
    ]
    if holders:
        yield Finding(
            FAIL, "port", f"{', '.join(holders[:3])} has {device} open; stop it, or give its --socket"
        )
    else:
        unseen = " of this user" if os.geteuid() else ""
        yield Finding(OK, "port", f"{device} is there, and no other program{unseen} has it open")


def _open_files(pid: int) -> set[str]:
    targets = set()
    with suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                targets.add(str(link.readlink()))
    return targets


def _read(file: Path) -> str:
    with suppress(OSError):
        return file.read_text(errors="replace").strip()
    return ""


def _group_name(gid: int) -> str:
    with suppress(KeyError):
        return grp.getgrgid(gid).gr_name
    return str(gid)
