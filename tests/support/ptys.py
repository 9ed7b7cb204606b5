"""Serial ports with faults. A radio is the bridge of `gotl radio` behind such a port, on the test's event loop."""

import asyncio
import os
import time
import tty

from gotl_models.network.emulator import Air, Bridge
from gotl_models.network.spec import load_network

_AT_ONCE = {"ack_in_ms": 0, "rest_ms": 0, "first_wait_ms": 0, "first_window_ms": 0, "byte_ms": 0}


class Pty:
    """`path` is a symlink to the port. `on_data` gets what the host writes."""

    def __init__(self, path):
        self.path = path
        self.url = f"serial://{path}"
        self.deaf = False
        self.mangle = bytes
        """Applied to the bytes in both directions."""
        self.heard = bytearray()
        self.master = self.slave = None

    def plug(self):
        self.master, self.slave = os.openpty()
        tty.setraw(self.slave)
        os.set_blocking(self.master, False)
        os.set_blocking(self.slave, False)
        self.path.unlink(missing_ok=True)
        self.path.symlink_to(os.ttyname(self.slave))
        self.resume_reading()
        return self

    def unplug(self):
        if self.master is not None:
            self.pause_reading()
            self.path.unlink()
            os.close(self.master)
            os.close(self.slave)
            self.master = self.slave = None

    def pause_reading(self):
        asyncio.get_running_loop().remove_reader(self.master)

    def resume_reading(self):
        asyncio.get_running_loop().add_reader(self.master, self._read)

    def write(self, data):
        """Bytes to the host. As on a UART, they are lost if nobody reads."""
        try:
            return 0 if self.master is None else os.write(self.master, self.mangle(data))
        except BlockingIOError:
            return 0

    def on_data(self, data):
        self.heard += data

    def take(self):
        heard, self.heard = bytes(self.heard), bytearray()
        return heard

    def _read(self):
        try:
            data = os.read(self.master, 4096)
        except BlockingIOError:  # the host discarded its output
            return
        if not self.deaf:
            self.on_data(self.mangle(data))


class PtyRadio(Pty):
    """Bridges that share an `air` list hear each other. Each has a channel to itself, so nothing collides."""

    def __init__(self, path, air=None):
        super().__init__(path)
        self.air = [] if air is None else air
        self.air.append(self)
        self.channel = Air(load_network("ieee802154"), 0)
        self.take_ms(0.01)
        self._timer = None
        self._power_on()

    def take_ms(self, air_ms):
        """How long each frame takes from now on."""
        self.channel.change(
            load_network("ieee802154").changed(data_air_ms=air_ms, queue_frames=16, **_AT_ONCE)
        )

    def unplug(self):
        super().unplug()
        self._power_on()

    def on_data(self, data):
        self.bridge.peers = [each.bridge for each in self.air]
        self.bridge.feed(1000 * time.monotonic(), data)
        self._run()

    def _power_on(self):
        self.bridge = Bridge(self.channel, 0, True, self.write)

    def _run(self):
        self.channel.run_until(now_ms := 1000 * time.monotonic())
        if self._timer:
            self._timer.cancel()
        wait_s = min(3600, (self.channel.next_event_ms - now_ms) / 1000)
        self._timer = asyncio.get_running_loop().call_later(wait_s, self._run)
