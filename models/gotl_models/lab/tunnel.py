"""The modelled IP link between two tun devices, for what tbf cannot do: a delay, and a rate that changes.

netem is missing from many kernels, and tbf refills its bucket whenever its rate is set, which would add
1,600 bytes to each step of a trace.
"""

import fcntl
import select
import struct
from contextlib import suppress
from functools import partial
from io import FileIO

from gotl.runtime.clock import clock_ms
from gotl_models.lab.background import Background
from gotl_models.network.ip import HEADER_BYTES, MTU_BYTES
from gotl_models.network.ip_emulator import Route
from gotl_models.network.ip_spec import IpNetwork

_TUNSETIFF = 0x400454CA
_TUN_WITHOUT_HEADER = 0x1001
_LOOK_FOR_STOP_MS = 100.0


def open_tun(name: str) -> FileIO:
    """A device in this thread's namespace, which lasts until the file is closed."""
    device = FileIO("/dev/net/tun", "r+")
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TUN_WITHOUT_HEADER))
    return device


class Tunnel(Background):
    """The uplink is from `near` to `far`. Until `start_clock` it has only the delay."""

    def __init__(self, near: FileIO, far: FileIO, delay_ms: float, changing: IpNetwork | None) -> None:
        self._near, self._far = near, far
        # Each with the moment from which its time counts. The last takes the new packets.
        self._routes = [
            (Route(IpNetwork(rate_kbit_s=1e6, buffer_bytes=10**6, delay_ms=delay_ms), 0), clock_ms())
        ]
        self._changing = changing and Route(changing.changed(delay_ms=delay_ms), 0)

    def start_clock(self) -> None:
        if self._changing:
            self._routes = [self._routes[0], (self._changing, clock_ms())]

    def _turn(self) -> None:
        due_ms = min(zero_ms + route.next_event_ms for route, zero_ms in self._routes)
        wait_ms = max(0.0, min(due_ms - clock_ms(), _LOOK_FOR_STOP_MS))
        for source in select.select([self._near, self._far], (), (), wait_ms / 1000)[0]:
            packet, uplink = source.read(MTU_BYTES), source is self._near
            deliver = partial(_deliver, self._far if uplink else self._near, packet)
            route, zero_ms = self._routes[-1]
            route.send(clock_ms() - zero_ms, 0, uplink, len(packet) - HEADER_BYTES, deliver)
        for route, zero_ms in self._routes:
            route.run_until(clock_ms() - zero_ms)


def _deliver(device: FileIO, packet: bytes) -> None:
    with suppress(OSError):  # the device is not up yet
        device.write(packet)
