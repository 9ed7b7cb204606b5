"""A link over UDP, one frame a datagram. The receiver binds the address and the sensor sends to it."""

import asyncio
import socket
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

from gotl.links.base import LinkListener
from gotl.links.dispatch import host_bytes
from gotl_protocol.errors import GotlError

_READS_PER_TURN = 128
_SINGLE_TURNS = 7
# Room for a pause of the receiver under a thousand loops; the kernel caps it at net.core.rmem_max.
_RECEIVE_BUFFER_BYTES = 8 * 2**20
# Frames must not age in a queue behind a slow interface.
_SENSOR_SEND_BUFFER_BYTES = 64 * 2**10
_RESOLVE_AGAIN_S = 1.0
_SO_MEMINFO, _MEMINFO_DROPS = 55, 8


class UdpLink:
    max_frame_bytes = 1200
    overhead_bytes = 28
    contended = half_duplex = reports_done = False
    _listener: LinkListener

    def __init__(self, host: str, port: int, *, listen: bool) -> None:
        self._host, self._port, self._listen = host, port, listen
        self._name = f"udp://[{host}]:{port}" if ":" in host else f"udp://{host}:{port}"
        self._socket: socket.socket | None = None
        self._address: Any = None
        self._detail = f"looking up {host}"
        self._resolving: asyncio.Task[None] | None = None
        self._sent = self._received = 0
        self._single_turns = 0
        self._drops: Counter[str] = Counter()

    async def start(self, listener: LinkListener) -> None:
        self._listener = listener
        # A sensor starts without its name server; a receiver that cannot bind has nothing to wait for.
        try:
            self._open(self._look_up(0 if self._listen else socket.AI_NUMERICHOST))
        except OSError as error:
            if self._listen:
                raise GotlError(
                    f"cannot listen on {self._name}: {error.strerror}; "
                    "choose an address of this machine and a free port"
                ) from error
            self._resolving = asyncio.create_task(self._keep_looking_up())

    def send(self, frame: bytes, token: int, peer: Hashable = None) -> bool:
        if self._socket is None:
            self._drops["link_down"] += 1
            return False
        try:
            self._socket.sendto(frame, peer or self._address)  # type: ignore[arg-type]
        except OSError as error:
            self._drops["queue_full" if isinstance(error, BlockingIOError) else "unreachable"] += 1
            return False
        self._sent += 1
        return True

    def try_elsewhere(self) -> None:
        return

    def describe(self) -> Mapping[str, object]:
        drops = dict(self._drops)
        if self._socket is not None and (overflows := _overflows(self._socket)):
            drops["receive_buffer"] = overflows
        return {
            "kind": "udp",
            "up": self._socket is not None,
            "state": "down" if self._socket is None else "up",
            "detail": self._detail,
            "sent": self._sent,
            "received": self._received,
            "drops": drops,
        }

    async def close(self) -> None:
        if self._resolving is not None:
            self._resolving.cancel()
        if self._socket is not None:
            asyncio.get_running_loop().remove_reader(self._socket.fileno())
            self._socket.close()
            self._socket = None

    def _look_up(self, flags: int) -> tuple[socket.AddressFamily, Any]:
        found = socket.getaddrinfo(host_bytes(self._host), self._port, type=socket.SOCK_DGRAM, flags=flags)
        # IPv4 first, so that both ends take the same meaning of a name such as localhost.
        family, _, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        return family, address

    async def _keep_looking_up(self) -> None:
        while self._socket is None:
            try:
                self._open(await asyncio.to_thread(self._look_up, 0))
            except OSError as error:
                detail = f"cannot use {self._name}: {error.strerror}; check the name"
                if detail != self._detail:
                    self._detail = detail
                    self._listener.on_link(False, detail)
                await asyncio.sleep(_RESOLVE_AGAIN_S)

    def _open(self, found: tuple[socket.AddressFamily, Any]) -> None:
        family, self._address = found
        self.overhead_bytes = 48 if family == socket.AF_INET6 else 28
        # Never connected: a receiver with several addresses may answer from another, and frames are sealed.
        opened = socket.socket(family, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        try:
            opened.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _RECEIVE_BUFFER_BYTES)
            if self._listen:
                opened.bind(self._address)
            else:
                opened.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SENSOR_SEND_BUFFER_BYTES)
        except OSError:
            opened.close()
            raise
        self._socket, self._detail = opened, self._name
        asyncio.get_running_loop().add_reader(opened.fileno(), self._read, opened)
        self._listener.on_link(True, self._name)

    def _read(self, opened: socket.socket) -> None:
        on_frame = self._listener.on_frame
        # A quiet link has one frame waiting, and the read that finds no second is as dear as a frame.
        # So after a drain that found only one, a few turns read just one.
        most = 1 if self._single_turns else _READS_PER_TURN
        self._single_turns = max(0, self._single_turns - 1)
        for count in range(most):
            try:
                frame, peer = opened.recvfrom(self.max_frame_bytes + 1)
            except OSError:
                self._single_turns = _SINGLE_TURNS if count <= 1 else 0
                return
            self._received += 1
            on_frame(frame, peer)


def _overflows(opened: socket.socket) -> int:
    """Datagrams that the kernel dropped because this process did not read in time."""
    try:
        return memoryview(opened.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, 36)).cast("I")[_MEMINFO_DROPS]
    except OSError:
        return 0
