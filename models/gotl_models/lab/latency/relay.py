"""A UDP path on loopback that can lose, delay, repeat, reorder, damage and replay frames."""

import heapq
import random
import select
import socket
import time
from collections import Counter, deque
from dataclasses import dataclass
from itertools import count
from typing import Any

from gotl_models.lab.background import Background
from gotl_models.lab.process import udp_url

_LONGEST_DELAY_S = 0.05
_REMEMBERED = 4096
_IP_AND_UDP_BYTES = 28


@dataclass(frozen=True)
class Faults:
    """The chance of each, for a frame in either direction."""

    lose: float = 0.0
    duplicate: float = 0.0
    reorder: float = 0.0
    damage: float = 0.0
    """A copy with one bit changed goes ahead of the frame."""
    replay: float = 0.0
    """An earlier frame, from either end, goes with it."""
    delay_s: float = 0.0
    """No chance: a queue that stands before the receiver."""
    one_way: bool = False
    """Nothing reaches the sensor."""


CLEAN = Faults()
BLACKOUT = Faults(lose=1.0)
HOSTILE = Faults(0.1, 0.2, 0.2, 0.2, 0.2)


class FaultyRelay(Background):
    """One sensor sends to `url`; frames go on to the receiver at `port`. Assign to `faults` at any time."""

    def __init__(self, port: int) -> None:
        self.faults = CLEAN
        self.counts: Counter[str] = Counter()
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.bind(("127.0.0.1", 0))
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)
        self.url = udp_url(self._socket.getsockname()[1])
        self._receiver = self._sensor = ("127.0.0.1", port)
        self._random = random.Random(0)
        self._late: list[tuple[float, int, bytes, Any]] = []
        self._order = count()
        self._past: deque[bytes] = deque(maxlen=_REMEMBERED)

    def _close(self) -> None:
        self._socket.close()

    def _turn(self) -> None:
        if self._poller.poll(5 if self._late else 50):
            frame, source = self._socket.recvfrom(2048)
            if source != self._receiver:
                self._sensor = source
            self.counts["bytes"] += len(frame) + _IP_AND_UDP_BYTES
            self._pass(frame, self._sensor if source == self._receiver else self._receiver)
        while self._late and self._late[0][0] <= time.monotonic():
            self._socket.sendto(*heapq.heappop(self._late)[2:])

    def _pass(self, frame: bytes, to: Any) -> None:
        self._past.append(frame)
        if self._befalls("lose") or (self.faults.one_way and to != self._receiver):
            return
        if self._befalls("damage"):
            damaged = int.from_bytes(frame) ^ 1 << self._random.randrange(8 * len(frame))
            self._socket.sendto(damaged.to_bytes(len(frame)), to)
        if self._befalls("replay"):
            self._socket.sendto(self._random.choice(self._past), to)
        for _ in range(1 + self._befalls("duplicate")):
            delay_s = self.faults.delay_s if to == self._receiver else 0.0
            if self._befalls("reorder"):
                delay_s += self._random.uniform(0, _LONGEST_DELAY_S)
            if delay_s:
                due_s = time.monotonic() + delay_s
                heapq.heappush(self._late, (due_s, next(self._order), frame, to))
            else:
                self._socket.sendto(frame, to)

    def _befalls(self, fault: str) -> bool:
        befalls: bool = self._random.random() < getattr(self.faults, fault)
        self.counts[fault] += befalls
        return befalls
