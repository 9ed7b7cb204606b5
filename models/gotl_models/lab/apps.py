"""What the experiments' apps are made of: a clock, and a connection that writes a tick's lines together."""

import select
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import orjson

from gotl.client.status import fetch_status
from gotl_models.lab.rig import LabRig
from gotl_protocol.errors import GotlError

_LATE_S = 0.003
_PATIENCE_S = 30.0

Json = dict[str, Any]


class Clock:
    """Ticks in real time. When this process is held up, the clock either stops for as long or catches up.

    Where a line's rate is the limit it must catch up, or a slow transport would get more bytes for each tick.
    """

    def __init__(self, period_s: float, catches_up: bool) -> None:
        self._period_s, self._catches_up = period_s, catches_up
        self._due_s = self._began_s = time.monotonic()
        self._held_s = 0.0

    def ticks(self, count: int, wait: Callable[[float], object] = time.sleep) -> Iterator[int]:
        """`wait` takes the time that is left before a tick, and may return early."""
        last_s = self._due_s
        for tick in range(count):
            self._due_s += self._period_s
            while (left_s := self._due_s - time.monotonic()) > 0:
                wait(left_s)
            now_s = time.monotonic()
            if (late_s := now_s - max(self._due_s, last_s)) > _LATE_S:
                self._held_s += late_s
                self._due_s += 0.0 if self._catches_up else late_s
            last_s = now_s
            yield tick
            # Being held up within a tick must not take away the time that its samples have to arrive.
            over_s = time.monotonic() - now_s - self._period_s / 4
            if over_s > 0 and not self._catches_up:
                self._held_s += over_s
                self._due_s += over_s

    @property
    def held_share(self) -> float:
        return self._held_s / (time.monotonic() - self._began_s)


class OnSocket:
    """Can be waited on, and closes its socket when its `with` block ends."""

    _socket: socket.socket

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def fileno(self) -> int:
        return self._socket.fileno()


class App(OnSocket):
    """A connection to either daemon. An error line raises."""

    def __init__(self, path: Path) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(_PATIENCE_S)
        self._socket.connect(str(path))
        self._unfinished = b""

    def write(self, lines: Iterable[Json]) -> None:
        self._socket.sendall(b"".join(orjson.dumps(line) + b"\n" for line in lines))

    def read(self, timeout_s: float = 0.0) -> list[Json]:
        return [orjson.loads(line) for line in self._whole_lines(timeout_s).splitlines()]

    def skip(self) -> None:
        """Read replies without the cost of parsing them."""
        self._whole_lines(0.0)

    def _whole_lines(self, timeout_s: float) -> bytes:
        data = self._unfinished
        while select.select([self._socket], (), (), timeout_s)[0]:
            if not (more := self._socket.recv(2**18)):
                raise GotlError("a daemon closed its socket during the run")
            data, timeout_s = data + more, 0.0
        lines, _, self._unfinished = data.rpartition(b"\n")
        if b'"error":' in lines:
            refusal = next(line for line in lines.splitlines() if b'"error":' in line)
            raise GotlError(f"a daemon refused a line: {refusal.decode()}")
        return lines


def wait_until_up(rig: LabRig, sensor: Path) -> None:
    rig.wait_for(lambda: fetch_status(sensor, _PATIENCE_S)["state"] == "up", "a session to start")
