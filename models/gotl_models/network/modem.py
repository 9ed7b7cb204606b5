"""A pair of transparent serial modems on one half-duplex channel. No I/O, and time is an argument.

Bytes go host -> serial line -> the modem's buffer -> air, a packet at a time -> serial line -> far host.
A modem knows nothing of frames, so a full buffer or a bad byte cuts one anywhere.
"""

import heapq
import itertools
import math
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

_PORT_BYTES = 4096  # what Linux queues for a serial port


@dataclass(frozen=True)
class Modem:
    air_bps: float
    """What the air carries of the hosts' bytes, both directions together."""
    baud: int = 115200
    turnaround_ms: float = 20.0
    buffer_bytes: int = 512
    packet_bytes: int = 64
    """After each packet the other side gets the air, if it has anything to send."""
    byte_errors: float = 0.0
    """The chance that a byte is spoilt on the air. Half of those are changed, and half dropped."""


@dataclass(eq=False)
class _End:
    write: Callable[[bytes], None] = lambda data: None
    buffer: bytearray = field(default_factory=bytearray)
    in_idle_ms: float = -math.inf
    out_idle_ms: float = -math.inf


class ModemPair:
    """Its ends are 0 and 1."""

    def __init__(self, modem: Modem, seed: int) -> None:
        self.modem = modem
        self.counts: Counter[str] = Counter()
        """Bytes that were `offered`, and of those `overflowed`, `spoilt` and `arrived`."""
        self._ends = _End(), _End()
        self._draws = random.Random(seed)
        self._events: list[tuple[float, int, Callable[[float], None]]] = []
        self._order = itertools.count()
        self._sender = 0
        self._busy = False

    def connect(self, end: int, write: Callable[[bytes], None]) -> None:
        """`write` gets the bytes for the host at this end."""
        self._ends[end].write = write

    @property
    def next_event_ms(self) -> float:
        return self._events[0][0] if self._events else math.inf

    def feed(self, end: int, now_ms: float, data: bytes) -> None:
        self.run_until(now_ms)
        near, byte_ms = self._ends[end], 10_000 / self.modem.baud
        self.counts["offered"] += len(data)
        for start in range(0, len(data), self.modem.packet_bytes):
            piece = data[start : start + self.modem.packet_bytes]
            if near.in_idle_ms - now_ms > _PORT_BYTES * byte_ms:
                self.counts["overflowed"] += len(piece)
            else:
                near.in_idle_ms = max(near.in_idle_ms, now_ms) + len(piece) * byte_ms
                self._at(near.in_idle_ms, partial(self._take, near, piece))

    def run_until(self, now_ms: float) -> None:
        while self._events and self.next_event_ms <= now_ms:
            at_ms, _, action = heapq.heappop(self._events)
            action(at_ms)

    def _at(self, at_ms: float, action: Callable[[float], None]) -> None:
        heapq.heappush(self._events, (at_ms, next(self._order), action))

    def _take(self, near: _End, piece: bytes, now_ms: float) -> None:
        room = max(0, self.modem.buffer_bytes - len(near.buffer))
        near.buffer += piece[:room]
        self.counts["overflowed"] += len(piece[room:])
        if not self._busy:
            self._choose_sender(now_ms)

    def _choose_sender(self, now_ms: float) -> None:
        self._busy = any(end.buffer for end in self._ends)
        if self._ends[1 - self._sender].buffer:
            self._sender = 1 - self._sender
            self._at(now_ms + self.modem.turnaround_ms, self._transmit)
        elif self._busy:
            self._transmit(now_ms)

    def _transmit(self, now_ms: float) -> None:
        buffer = self._ends[self._sender].buffer
        packet = bytes(buffer[: self.modem.packet_bytes])
        del buffer[: len(packet)]
        self._at(now_ms + 8000 * len(packet) / self.modem.air_bps, partial(self._receive, packet))

    def _receive(self, packet: bytes, now_ms: float) -> None:
        far, heard = self._ends[1 - self._sender], bytearray()
        for byte in packet:
            draw = self._draws.random()
            self.counts["spoilt" if draw < self.modem.byte_errors else "arrived"] += 1
            if draw >= self.modem.byte_errors:
                heard.append(byte)
            elif draw < self.modem.byte_errors / 2:
                heard.append(byte ^ self._draws.randrange(1, 256))
        far.out_idle_ms = max(far.out_idle_ms, now_ms) + len(heard) * 10_000 / self.modem.baud
        if heard:
            self._at(far.out_idle_ms, lambda _: far.write(bytes(heard)))
        self._choose_sender(now_ms)
