"""A radio bridge behind a pty, on the test's event loop, with faults that a test can switch on."""

import asyncio
import os
import termios
import tty
from collections import Counter

from gotl_protocol.radio import bridge
from gotl_protocol.radio.framing import Deframer, enframe

_SPEEDS = {baud: getattr(termios, f"B{baud}") for baud in bridge.BAUDS}


class FakeBridge:
    """`path` is a symlink to the port. Bridges that share an `air` list hear each other."""

    def __init__(self, path, air=None, slots=16):
        self.path = path
        self.url = f"serial://{path}"
        self.air = [] if air is None else air
        self.air.append(self)
        self.slots = slots
        self.version = bridge.PROTOCOL_VERSION
        self.firmware = b"fake bridge 1"
        self.accepts = True
        self.deaf = False
        self.airtime_s = 0.0
        """How long each frame takes; None holds them for ever."""
        self.outcome = bridge.Outcome.SENT
        self.mangle = lambda data: data
        """Applied to the bytes in both directions."""
        self.transmitted = []
        self.counts = Counter()
        self.deframer = Deframer()
        self.master = self.slave = self._timer = None
        self._power_on()

    def _power_on(self):
        self.settings = None
        self.baud = bridge.BOOT_BAUD
        self._forget_frames()

    def _forget_frames(self):
        self.queue = []
        if self._timer:
            self._timer.cancel()
        self._timer = None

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
        self._power_on()

    def reset(self):
        self._power_on()
        self._say_info()

    def pause_reading(self):
        asyncio.get_running_loop().remove_reader(self.master)

    def resume_reading(self):
        asyncio.get_running_loop().add_reader(self.master, self._read)

    def write(self, data):
        """Raw bytes to the host. As on a UART, they are lost if nobody reads."""
        try:
            return os.write(self.master, data)
        except BlockingIOError:
            return 0

    def say(self, message):
        self.write(self._over_the_wire(enframe(bridge.encode(message))))

    def _over_the_wire(self, data):
        # A pty ignores the baud rate but remembers it.
        same_rate = termios.tcgetattr(self.slave)[4] == _SPEEDS[self.baud]
        return self.mangle(data) if same_rate else bytes(len(data))

    def _say_info(self):
        configured = self.settings is not None
        self.say(bridge.Info(self.version, configured, 0, self.slots, 0x00124B0000000001, self.firmware))

    def _read(self):
        try:
            data = os.read(self.master, 4096)
        except BlockingIOError:  # the host discarded its output
            return
        if not self.deaf:
            for message in map(bridge.decode, self.deframer.feed(self._over_the_wire(data))):
                self._handle(message)

    def _handle(self, message):
        if isinstance(message, bridge.Configure):
            self.say(bridge.Configured(self.accepts))
            if self.accepts:
                self._forget_frames()
                self.settings, self.baud = message, message.baud
        elif isinstance(message, bridge.Hello) or self.settings is None:
            self._say_info()
        elif isinstance(message, bridge.Poll):
            held = bytes(send.id for send in self.queue)
            self.say(bridge.Status(message.token, bridge.pack_counters(self.counts), held))
        elif isinstance(message, bridge.Send):
            self._take(message)

    def _take(self, send):
        for place, old in enumerate(self.queue[1:], 1):
            same = (send.loop, send.destination) == (old.loop, old.destination)
            if same and send.replaceable and old.replaceable:
                self.queue[place] = send
                return self._done(old, bridge.Outcome.REPLACED)
        if len(self.queue) == self.slots:
            return self._done(send, bridge.Outcome.QUEUE_FULL)
        self.queue.append(send)
        self._begin_next()

    def _begin_next(self):
        if self.queue and self._timer is None and self.airtime_s is not None:
            self._timer = asyncio.get_running_loop().call_later(self.airtime_s, self._transmit)

    def _transmit(self):
        self._timer = None
        send = self.queue.pop(0)
        self.transmitted.append(send)
        ours = self.settings
        for other in self.air:
            theirs = other.settings
            wanted = (ours.channel, ours.pan, send.destination)
            if theirs and (theirs.channel, theirs.pan, theirs.address) == wanted:
                other.say(bridge.Received(ours.address, -60, send.frame))
        self._done(send, self.outcome)
        self._begin_next()

    def _done(self, send, outcome):
        self.counts[bridge.COUNTER_NAMES[outcome]] += 1
        self.say(bridge.Done(send.id, outcome, 1))
