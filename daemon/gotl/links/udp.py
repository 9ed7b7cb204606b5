"""A link over UDP, one frame a datagram. The receiver binds the address and the sensor sends to it."""

import asyncio
import errno
import socket
import struct
import threading
import time
from collections import Counter
from collections.abc import Hashable, Mapping
from concurrent.futures import Future
from ipaddress import ip_address
from typing import Any, NamedTuple

from gotl.links.base import LinkListener
from gotl_protocol.errors import GotlError

_READS_PER_TURN = 128
# Room for a pause of the receiver under a thousand loops; the kernel caps it at net.core.rmem_max.
_RECEIVE_BUFFER_BYTES = 8 * 2**20
# Frames must not age in a queue behind a slow interface.
_SENSOR_SEND_BUFFER_BYTES = 64 * 2**10
_RESOLVE_AGAIN_S = 1.0
# A metered link pays for look-ups too, so they thin out as a silence goes on.
_LOOK_UP_SHARE, _LOOK_UP_MOST_S = 0.25, 30.0
# Linux's, which the socket module lacks.
_IP_PKTINFO, _SO_TIMESTAMPNS, _SO_MEMINFO, _MEMINFO_DROPS = 8, 35, 55, 8
_TIMESPEC = struct.Struct("qq")
_ANCILLARY_BYTES = socket.CMSG_SPACE(_TIMESPEC.size) + socket.CMSG_SPACE(20)
_LONGEST_WAIT_MS = 1000.0  # the stamps are of the wall clock, which may step
_NOT_OURS = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)

_Address = tuple[Any, ...]  # as the socket module has it: two parts for IPv4, four for IPv6


class _Peer(NamedTuple):
    address: _Address
    asked: tuple[tuple[int, int, bytes], ...]
    """The address that it wrote to, as ancillary data. A NAT or a firewall drops a reply from any other."""
    via: socket.socket

    def __str__(self) -> str:
        return _text(self.address)


class UdpLink:
    max_frame_bytes = 1200
    overhead_bytes = 28
    contended = half_duplex = reports_done = False
    _listener: LinkListener

    def __init__(self, host: str, port: int, *, listen: bool) -> None:
        self._host, self._port, self._listen = host, port, listen
        self._name = f"udp://{_text((host, port))}"
        self._sockets: list[socket.socket] = []
        self._addresses: list[_Address] = []
        """Those that a receiver has bound, or that a sensor may try, in the resolver's order."""
        self._target: _Peer | None = None
        self._tried: set[_Address] = set()
        self._silent_since_s: float | None = None
        self._looked_up_s = 0.0
        self._resolving: asyncio.Task[None] | None = None
        self._detail = f"looking up {host}"
        self._send_error = ""
        self._sent = self._received = 0
        self._drops: Counter[str] = Counter()

    async def start(self, listener: LinkListener) -> None:
        self._listener = listener
        # A sensor starts without its name server; a receiver that cannot bind has nothing to wait for.
        try:
            if self._listen:
                self._bind()
            else:
                self._addresses = _look_up(self._host, self._port, socket.AI_NUMERICHOST)
                self._move_on()
        except OSError as error:
            if self._listen:
                await self.close()
                raise GotlError(
                    f"cannot listen on {self._name}: {error.strerror}; "
                    "choose an address of this machine and a free port"
                ) from error
            self._resolving = asyncio.create_task(self._resolve())

    def send(self, frame: bytes, token: int, peer: Hashable = None) -> bool:
        to = peer if isinstance(peer, _Peer) else self._target
        if to is None:
            self._drops["link_down"] += 1
            return False
        try:
            to.via.sendmsg([frame], to.asked, 0, to.address)
        except BlockingIOError:
            self._drops["queue_full"] += 1
            return False
        except OSError as error:
            self._drops["unreachable"] += 1
            self._send_error = f" (cannot send to {to}: {error.strerror})"
            return False
        self._sent += 1
        self._send_error = ""
        return True

    def try_elsewhere(self) -> None:
        if self._resolving is None or self._target is None:
            return  # the address was given as a number, or has yet to be found
        now_s = time.monotonic()
        if self._silent_since_s is None:
            self._silent_since_s, self._tried = now_s, {self._target.address}
        self._move_on()
        pause_s = min(_LOOK_UP_SHARE * (now_s - self._silent_since_s), _LOOK_UP_MOST_S)
        if self._resolving.done() and now_s - self._looked_up_s >= pause_s:
            self._looked_up_s = now_s
            self._resolving = asyncio.create_task(self._resolve())

    def describe(self) -> Mapping[str, object]:
        drops = dict(self._drops)
        if overflows := sum(map(_overflows, self._sockets)):
            drops["receive_buffer"] = overflows
        return {
            "kind": "udp",
            "up": bool(self._sockets),
            "state": "up" if self._sockets else "down",
            "detail": self._detail + self._send_error,
            "addresses": list(map(_text, self._addresses)),
            "sent": self._sent,
            "received": self._received,
            "drops": drops,
        }

    async def close(self) -> None:
        if self._resolving is not None:
            self._resolving.cancel()
        for opened in self._sockets:
            asyncio.get_running_loop().remove_reader(opened.fileno())
            opened.close()
        self._sockets, self._target = [], None

    def _bind(self) -> None:
        found = _look_up(self._host, self._port)
        own_name = (
            self._host.partition(".")[0] == socket.gethostname().lower().partition(".")[0] != "localhost"
        )
        if own_name and all(ip_address(each[0]).is_loopback for each in found):
            # Debian gives a host's own name the address 127.0.1.1, which is not what others know it by.
            found = _look_up(None, self._port, socket.AI_PASSIVE)
        for address in found:
            try:
                self._open(address, alone=len(found) == 1)
                self._addresses.append(address)
            except OSError as error:
                if error.errno not in _NOT_OURS or (address == found[-1] and not self._addresses):
                    raise
        self._announce(self._addresses)

    async def _resolve(self) -> None:
        while True:
            try:
                self._addresses = await _look_up_aside(self._host, self._port)
                if self._target is None or (
                    self._silent_since_s is not None and self._target.address not in self._addresses
                ):
                    self._move_on()
                return
            except OSError as error:
                if self._target is not None:
                    return  # the name server may have gone with the link, and the old addresses be right
                detail = f"cannot use {self._name}: {error.strerror}; check the name"
                if detail != self._detail:
                    self._detail = detail
                    self._listener.on_link(False, detail)
                await asyncio.sleep(_RESOLVE_AGAIN_S)

    def _move_on(self) -> None:
        """Aim at the first address not yet tried. Counting places would miss some if the order rotates."""
        if self._tried.issuperset(self._addresses):
            self._tried.clear()
        for address in sorted(self._addresses, key=self._tried.__contains__):
            self._tried.add(address)
            try:
                via = next((each for each in self._sockets if each.family == _family(address)), None)
                self._aim(address, via or self._open(address))
                return
            except OSError as error:  # this kernel lacks the family
                failure = error
        if self._target is None:
            raise failure

    def _aim(self, address: _Address, via: socket.socket) -> None:
        first, self._target = self._target is None, _Peer(address, (), via)
        self._announce([address], tell=first)

    def _announce(self, addresses: list[_Address], tell: bool = True) -> None:
        self.overhead_bytes = 48 if socket.AF_INET6 in map(_family, addresses) else 28
        where = " and ".join(map(_text, addresses))
        self._detail = self._name if self._name == f"udp://{where}" else f"{self._name} at {where}"
        if tell:
            self._listener.on_link(True, self._detail)

    def _open(self, address: _Address, alone: bool = True) -> socket.socket:
        # Never connected: one socket serves every address of its family, and frames are sealed.
        opened = socket.socket(_family(address), socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        try:
            opened.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _RECEIVE_BUFFER_BYTES)
            opened.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
            if not self._listen:
                opened.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SENSOR_SEND_BUFFER_BYTES)
            else:
                if opened.family == socket.AF_INET:
                    opened.setsockopt(socket.IPPROTO_IP, _IP_PKTINFO, 1)
                else:
                    opened.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)
                    opened.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, not alone)
                opened.bind(address)
        except OSError:
            opened.close()
            raise
        self._sockets.append(opened)
        asyncio.get_running_loop().add_reader(opened.fileno(), self._read, opened)
        return opened

    def _read(self, opened: socket.socket) -> None:
        for _ in range(_READS_PER_TURN):
            try:
                frame, ancillary, _, source = opened.recvmsg(self.max_frame_bytes + 1, _ANCILLARY_BYTES)
            except OSError:
                return
            self._received += 1
            if self._silent_since_s is not None and source in self._addresses:
                # On a slow path the answer comes when the next address already has its turn.
                self._silent_since_s = None
                self._aim(source, opened)
            (_, _, stamp), *asked = ancillary
            seconds, nanoseconds = _TIMESPEC.unpack(stamp)
            waited_ms = (time.time_ns() - seconds * 10**9 - nanoseconds) / 1e6
            peer = _Peer(source, tuple(map(_as_source, asked)), opened) if self._listen else None
            self._listener.on_frame(frame, peer, waited_ms if 0.0 < waited_ms < _LONGEST_WAIT_MS else 0.0)


def _as_source(pktinfo: tuple[int, int, bytes]) -> tuple[int, int, bytes]:
    """Keep the local address and clear the interface, so that routing still chooses the way back."""
    level, kind, data = pktinfo
    if level == socket.IPPROTO_IP:
        return level, kind, bytes(4) + data[4:8] + bytes(4)
    link_local = data.startswith(b"\xfe\x80")  # such an address means nothing without its interface
    return level, kind, data if link_local else data[:16] + bytes(4)


def _look_up(host: str | None, port: int, flags: int = 0) -> list[_Address]:
    found = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM, flags=flags)
    return list(dict.fromkeys(each[4] for each in found))


async def _look_up_aside(host: str, port: int) -> list[_Address]:
    """Not in the event loop's executor, for which a stop would wait as long as a dead name server takes."""
    found: Future[list[_Address]] = Future()
    found.set_running_or_notify_cancel()

    def run() -> None:
        try:
            found.set_result(_look_up(host, port))
        except OSError as error:
            found.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(found)


def _family(address: _Address) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address[0] else socket.AF_INET


def _text(address: _Address) -> str:
    return f"[{address[0]}]:{address[1]}" if ":" in address[0] else f"{address[0]}:{address[1]}"


def _overflows(opened: socket.socket) -> int:
    """Datagrams that the kernel dropped because this process did not read in time."""
    try:
        return memoryview(opened.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, 36)).cast("I")[_MEMINFO_DROPS]
    except OSError:
        return 0
