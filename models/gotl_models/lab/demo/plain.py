"""The plain relay that the demos compare with: every sample in a datagram of its own, and nothing else."""

import socket
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from urllib.parse import urlsplit

from gotl_models.lab.apps import OnSocket

_HEAD = struct.Struct("<BI")  # the loop and the step


class PlainEnd(OnSocket):
    """A UDP socket in a daemon's place. The end that listens answers whoever wrote last."""

    def __init__(self, url: str, listens: bool = False) -> None:
        address = urlsplit(url).hostname, urlsplit(url).port
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._peer = None if listens else address
        if listens:
            self._socket.bind(address)

    def send(self, datagram: bytes) -> None:
        if self._peer:
            self._socket.sendto(datagram, self._peer)

    def arrived(self) -> Iterator[bytes]:
        with suppress(BlockingIOError):
            while True:
                datagram, self._peer = self._socket.recvfrom(2048)
                yield datagram

    def send_sample(self, loop: int, step: int, x: Sequence[float]) -> None:
        self.send(_HEAD.pack(loop, step) + struct.pack(f"<{len(x)}d", *x))

    def arrived_samples(self) -> Iterator[tuple[int, int, list[float]]]:
        for datagram in self.arrived():
            loop, step = _HEAD.unpack_from(datagram)
            yield loop, step, [x for (x,) in struct.iter_unpack("<d", datagram[_HEAD.size :])]
