"""The ptys and UDP ports of `gotl radio`, and the loop that runs the channel on the wall clock."""

import math
import os
import select
import signal
import socket
import time
import tty
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import NoReturn

from gotl_models.network.emulator import Air, Bridge
from gotl_models.network.ip_emulator import MAX_PAYLOAD_BYTES, Route
from gotl_models.network.modem import ModemPair
from gotl_protocol.radio.bridge import MAX_FRAME_BYTES

_HOST = "127.0.0.1"
_LATENESS_SAMPLES = 100_000

Address = tuple[str, int]


class Ports(ExitStack):
    """A link for each sensor, and one for the receiver or for each loop's receiver. Closes them on exit."""

    def __init__(self, air: Air | Route | ModemPair) -> None:
        super().__init__()
        self._air = air
        self._readers: dict[int, Callable[[], None]] = {}
        self._began_s = time.monotonic()
        self.sensor_urls: list[str] = []
        self.receiver_urls: list[str] = []
        self.late_ms: deque[float] = deque(maxlen=_LATENESS_SAMPLES)
        """How long after its time each of the latest events was handled."""

    def open_ptys(self, loops: int, receivers: int) -> None:
        ends = [self._open_bridge(index, False, self.receiver_urls) for index in range(receivers)]
        for loop in range(loops):
            sensor, receiver = self._open_bridge(loop, True, self.sensor_urls), ends[loop % receivers]
            sensor.peers.append(receiver)
            receiver.peers.append(sensor)

    def open_modems(self, pair: ModemPair) -> None:
        for end, urls in enumerate((self.sensor_urls, self.receiver_urls)):
            url, write = self._open_pty(partial(pair.feed, end))
            pair.connect(end, write)
            urls.append(f"{url}?radio=modem&baud={pair.modem.baud}")

    def open_udp(self, loops: int, receivers: int) -> None:
        assert not isinstance(self._air, ModemPair), "a modem has only serial ports"
        # The receivers bind their own ports. These are held until all are chosen, so that none is given twice.
        with ExitStack() as reserved:
            ends = [reserved.enter_context(_bound_socket()).getsockname() for _ in range(receivers)]
            for loop in range(loops):
                port = self.enter_context(_bound_socket())
                relay = _Relay(self._air, loop, port, ends[loop % receivers])
                self._readers[port.fileno()] = partial(relay.read, self.now_ms)
                self.sensor_urls.append(f"udp://{_HOST}:{port.getsockname()[1]}")
        self.receiver_urls += [f"udp://{_HOST}:{port}" for _, port in ends]

    def on_signal(self, number: signal.Signals, act: Callable[[], None]) -> None:
        """Have `serve` call `act` between two events, where a handler could run in the middle of one."""
        ours, theirs = map(self.enter_context, socket.socketpair())
        self.callback(signal.signal, number, signal.signal(number, lambda *_: theirs.send(b"!")))

        def read() -> None:
            ours.recv(4096)
            act()

        self._readers[ours.fileno()] = read

    def serve(self) -> NoReturn:
        """Run until a signal raises an exception."""
        descriptors = list(self._readers)
        while True:
            due_ms = self._air.next_event_ms
            wait_s = None if due_ms == math.inf else max(0.0, due_ms - self.now_ms()) / 1000
            # select takes microseconds, where poll, epoll and asyncio's timers round up to a millisecond.
            ready, _, _ = select.select(descriptors, (), (), wait_s)
            now_ms = self.now_ms()
            if now_ms >= due_ms:
                self.late_ms.append(now_ms - due_ms)
                self._air.run_until(now_ms)
            for descriptor in ready:
                self._readers[descriptor]()

    def now_ms(self) -> float:
        return 1000 * (time.monotonic() - self._began_s)

    def _open_bridge(self, loop: int, uplink: bool, urls: list[str]) -> Bridge:
        assert isinstance(self._air, Air), "only a radio channel has bridges"
        url, write = self._open_pty(lambda now_ms, data: radio.feed(now_ms, data))
        radio = Bridge(self._air, loop, uplink, write)
        urls.append(url)
        return radio

    def _open_pty(self, feed: Callable[[float, bytes], None]) -> tuple[str, Callable[[bytes], None]]:
        """`feed` gets what the daemon writes. Returns the port's URL, and the way to write to the daemon."""
        ours, theirs = os.openpty()
        self.callback(os.close, ours)
        # Kept open, or reading our end would fail whenever no daemon has the other.
        self.callback(os.close, theirs)
        tty.setraw(theirs)
        os.set_blocking(ours, False)

        def write(data: bytes) -> None:
            with suppress(BlockingIOError):  # like a UART, it does not wait for a host that is not reading
                os.write(ours, data)

        def read() -> None:
            with suppress(BlockingIOError):  # the daemon discarded its output in the meantime
                feed(self.now_ms(), os.read(ours, 4096))

        self._readers[ours] = read
        return f"serial://{os.ttyname(theirs)}", write


class _Relay:
    """One sensor's port. The receiver sees it as that sensor; anyone else who writes to it is the sensor."""

    def __init__(self, air: Air | Route, loop: int, port: socket.socket, receiver: Address) -> None:
        self._air, self._loop, self._port, self._receiver = air, loop, port, receiver
        self._sensor: Address | None = None
        self._most_bytes = MAX_FRAME_BYTES if isinstance(air, Air) else MAX_PAYLOAD_BYTES

    def read(self, now_ms: Callable[[], float]) -> None:
        frame, source = self._port.recvfrom(self._most_bytes + 1)
        uplink = source != self._receiver
        if uplink:
            self._sensor = source
        target = self._receiver if uplink else self._sensor
        if target and 0 < len(frame) <= self._most_bytes:
            self._air.send(now_ms(), self._loop, uplink, len(frame), partial(self._deliver, frame, target))

    def _deliver(self, frame: bytes, target: Address) -> None:
        with suppress(BlockingIOError):
            self._port.sendto(frame, target)


def _bound_socket() -> socket.socket:
    port = socket.socket(socket.AF_INET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    port.bind((_HOST, 0))
    return port
