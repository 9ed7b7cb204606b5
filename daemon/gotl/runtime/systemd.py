"""The state folder, and readiness and watchdog messages, which go nowhere without a service manager."""

import math
import os
import socket
from contextlib import suppress
from pathlib import Path


def unit_state_dir() -> Path | None:
    given = os.environ.get("STATE_DIRECTORY", "").partition(":")[0]
    return Path(given) if given else None


def state_dir() -> Path:
    return unit_state_dir() or Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "gotl")


def notify(message: str) -> None:
    address = os.environ.get("NOTIFY_SOCKET")
    if address:
        with (
            suppress(OSError),
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as out,
        ):
            out.sendto(message.encode(errors="replace"), "\0" + address[1:] if address[0] == "@" else address)


def watchdog_every_ms() -> float:
    period_us = os.environ.get("WATCHDOG_USEC", "")
    ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    return int(period_us) / 1000 / 3 if ours and period_us.isdecimal() and int(period_us) else math.inf
