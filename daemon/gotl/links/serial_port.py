"""An open serial port that never blocks the event loop and holds few unwritten bytes."""

import asyncio
import errno
import os
import termios
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import serial
from serial_asyncio import SerialTransport

# Besides the message that passes it. The transport writes only a turn later, so this must hold a burst.
_MOST_UNWRITTEN_BYTES = 1024
_MISSING = (
    "missing",
    "plug the radio in or correct the path; if it vanishes seconds after it appears, remove brltty",
)
_LOCKED = ("locked", "another program has it: stop the other gotl daemon, serial terminal or ModemManager")
_DENIED = ("denied", "add this user to the device's group, usually dialout")
# File modes give EACCES. EPERM comes from a control group's list of devices.
_SANDBOXED = (
    "denied",
    "a sandbox forbids it; under systemd add DeviceAllow={device} rw with systemctl edit, in Docker --device",
)
_UNUSABLE = ("unusable", "check that the path names the radio's serial port")
_BY_ERRNO: dict[int | None, tuple[str, str]] = {
    errno.ENOENT: _MISSING,
    errno.ENODEV: _MISSING,
    errno.ENXIO: _MISSING,
    errno.EAGAIN: _LOCKED,
    errno.EBUSY: _LOCKED,
    errno.EACCES: _DENIED,
    errno.EPERM: _SANDBOXED,
}


class PortError(Exception):
    """The port cannot be opened. `state` is one word for why, and the message adds the remedy."""

    def __init__(self, device: str, error: Exception) -> None:
        code = getattr(error, "errno", None)
        self.state, remedy = _BY_ERRNO.get(code, _UNUSABLE)
        cause = "in use" if self.state == "locked" else os.strerror(code) if code else "not a serial port"
        if isinstance(error, ValueError):  # how pyserial reports a rate that the driver refuses
            cause, remedy = "its driver refuses the baud rate", "choose a rate that port and modem both have"
        super().__init__(f"cannot open {device} ({cause}): {remedy.format(device=device)}")


class Device(serial.PosixPollSerial):
    """pyserial's default class fails on descriptors above 1023.

    The transport ends with `flush` and `close` on the event loop, where both would wait for a modem that holds
    its flow control. So they are put off until `release`.
    """

    def write(self, data: Any) -> int | None:
        try:
            return super().write(data)
        except serial.SerialException:
            return len(data)  # the transport would report a pulled cable as a bug; the next read shows it

    def flush(self) -> None:
        return

    def close(self) -> None:
        return

    def release(self) -> None:
        """Blocks, and would wait for unsent bytes if they were not discarded."""
        with suppress(termios.error):
            self.reset_output_buffer()
        with suppress(OSError):
            super().close()


def open_device(path: str, baud: int, rtscts: bool) -> Device:
    """Blocks, so it belongs in a thread. DTR and RTS stay as the kernel sets them: the board acts on both."""
    try:
        device = Device(path, baud, rtscts=rtscts, exclusive=True)
    except (OSError, ValueError, termios.error) as error:
        raise PortError(path, error) from error
    with suppress(ValueError):  # only some USB adapters have a latency timer
        device.set_low_latency_mode(True)
    return device


class Port(asyncio.Protocol):
    """Reads and writes an open device until `lost` is set. The caller then releases the device."""

    def __init__(
        self, device: Device, on_data: Callable[[bytes], None], on_writable: Callable[[], None]
    ) -> None:
        """Raises `PortError` if the device has gone since it was opened."""
        self.lost = asyncio.Event()
        self.writable = True
        self._device = device
        self._on_data = on_data
        self._on_writable = on_writable
        try:
            self._transport = SerialTransport(asyncio.get_running_loop(), self, device)
        except (OSError, ValueError, termios.error) as error:
            raise PortError(str(device.port), error) from error
        self._transport.set_write_buffer_limits(high=_MOST_UNWRITTEN_BYTES, low=0)

    def write(self, data: bytes) -> None:
        """Write all of `data`, or none of it while not `writable`, so messages never interleave."""
        if self.writable and data:
            self._transport.write(data)

    def unsent_bytes(self) -> int:
        unsent = self._transport.get_write_buffer_size()
        with suppress(OSError):
            unsent += self._device.out_waiting
        return int(unsent)

    def discard_output(self) -> None:
        if not self.lost.is_set():
            with suppress(termios.error):
                self._device.reset_output_buffer()
            self._transport.flush()

    def set_baud(self, baud: int) -> None:
        if baud != self._device.baudrate:
            with suppress(OSError, ValueError, termios.error):  # a hang-up shows in the next read
                self._device.baudrate = baud

    def abort(self) -> None:
        self.connection_lost(None)
        if not self._transport.is_closing():
            self._transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self.lost.set()
        self.writable = False

    def data_received(self, data: bytes) -> None:
        self._on_data(data)

    def pause_writing(self) -> None:
        self.writable = False

    def resume_writing(self) -> None:
        if not self.lost.is_set():
            self.writable = True
            # Not from here: the transport is still in the middle of its write.
            asyncio.get_running_loop().call_soon(self._on_writable)
