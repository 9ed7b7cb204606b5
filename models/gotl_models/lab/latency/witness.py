"""A sensor app and a controller in one thread, which checks everything that the daemons hand back."""

import math
import select
import socket
import threading
import time
from collections import Counter, deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from gotl_models.lab.background import Background

_REMEMBERED_STEPS = 2**18
AGE_MARGIN_MS = 25.0  # the daemons promise 20 ms and half a round trip
_RECONNECT_MS = 5.0


def value_at(step: float) -> float:
    """A slow swing with noise on it, from the step alone."""
    return 3 * math.sin(step / 40) + 4 * (math.sin(step * 12.9898) * 43758.5453 % 1 - 0.5)


class PatientSocket:
    """A connection that never blocks, and can be made again."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.socket: socket.socket | None = None
        self._partial = b""

    def connect(self) -> bool:
        """Whether a new connection was made."""
        if self.socket is not None:
            return False
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        if self.socket.connect_ex(str(self.path)):
            self.close()
        return self.socket is not None

    def write(self, *lines: dict[str, Any]) -> bool:
        """Up to 32 kB, which a UNIX socket takes whole or not at all."""
        data = b"".join(orjson.dumps(line) + b"\n" for line in lines)
        with suppress(OSError):
            return self.socket is not None and self.socket.send(data) > 0
        return False

    def read(self) -> list[dict[str, Any]]:
        data = b""
        with suppress(OSError):
            data = self.socket.recv(2**16) if self.socket else b""
        if not data:
            self.close()
        *lines, self._partial = (self._partial + data).split(b"\n")
        return list(map(orjson.loads, lines))

    def close(self) -> None:
        if self.socket is not None:
            self.socket.close()
        self.socket, self._partial = None, b""


def readable(ends: Iterable[PatientSocket], wait_ms: float) -> list[PatientSocket]:
    by_descriptor = {end.socket.fileno(): end for end in ends if end.socket}
    poller = select.poll()
    for descriptor in by_descriptor:
        poller.register(descriptor, select.POLLIN)
    return [by_descriptor[descriptor] for descriptor, _ in poller.poll(wait_ms)]


class Witness(Background):
    def __init__(self, sensor: Path, receiver: Path, loop: int = 1, rate_hz: float = 100.0) -> None:
        self.counts: Counter[str] = Counter()
        """`sent`, `answered` and `delivered` samples, and `stale` and `live` events."""
        self.wrong: Counter[str] = Counter()
        """`reply`, `corrupt`, `repeated`, `reordered`, or `old`: older than its line says."""
        self._app, self._controller = PatientSocket(sensor), PatientSocket(receiver)
        self._loop, self._period_s = loop, 1 / rate_hz
        # Steps come from the clock, so that the last value of an earlier witness is not taken for one of ours.
        self._step = self._first_step = int(time.monotonic() * 10_000)
        self._last_step = -1
        self._sent_s = [0.0] * _REMEMBERED_STEPS
        self._unanswered: deque[int] = deque()
        self._since_s = self._flowed_s = math.inf
        self._flowing = threading.Event()
        self._due_s = time.monotonic()

    def _close(self) -> None:
        self._app.close()
        self._controller.close()

    def time_to_flow_s(self, patience_s: float = 30.0) -> float:
        """How long from now until the controller has a sample that was taken after now. Infinite if never."""
        self._since_s = since_s = time.monotonic()
        self._flowing.clear()
        return self._flowed_s - since_s if self._flowing.wait(patience_s) else math.inf

    def _turn(self) -> None:
        if self._app.connect():
            self._unanswered.clear()
        if self._controller.connect():
            self._last_step = -1  # a connection starts with the last value
            self._controller.write({"subscribe": [self._loop]})
        if (now_s := time.monotonic()) >= self._due_s:
            self._due_s = max(self._due_s + self._period_s, now_s - 0.1)
            self._sample()
        wait_ms = max(0.0, self._due_s - time.monotonic()) * 1000
        if not (self._app.socket and self._controller.socket):
            wait_ms = min(wait_ms, _RECONNECT_MS)
        for end in readable((self._app, self._controller), wait_ms):
            for line in end.read():
                (self._on_reply if end is self._app else self._on_delivery)(line)

    def _sample(self) -> None:
        self._step += 1
        written = self._app.write({"loop": self._loop, "step": self._step, "x": [value_at(self._step)]})
        # Read afterwards, since this thread may have been held up before it could write.
        self._sent_s[self._step % _REMEMBERED_STEPS] = time.monotonic()
        if written:
            self._unanswered.append(self._step)
            self.counts["sent"] += 1

    def _on_reply(self, line: dict[str, Any]) -> None:
        self.counts["answered"] += 1
        if not self._unanswered or line.get("step") != self._unanswered.popleft():
            self.wrong["reply"] += 1

    def _on_delivery(self, line: dict[str, Any]) -> None:
        if line.get("loop") != self._loop:
            return
        if "event" in line:
            self.counts[line["event"]] += 1
            return
        step, sent_s = line["step"], self._sent_s[line["step"] % _REMEMBERED_STEPS]
        age_ms = line["time_ms"] - 1000 * sent_s
        checks = {
            "corrupt": line["x"] != [value_at(step)] or step > self._step,
            "repeated": step == self._last_step,
            "reordered": step < self._last_step,
            "old": step > self._first_step and age_ms > line["age_ms"] + AGE_MARGIN_MS,
        }
        self.wrong.update(name for name, failed in checks.items() if failed)
        self.counts["delivered"] += 1
        self._last_step = step
        if step > self._first_step and sent_s >= self._since_s and not self._flowing.is_set():
            self._flowed_s = time.monotonic()
            self._flowing.set()
