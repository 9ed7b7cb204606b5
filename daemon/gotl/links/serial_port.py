"""An open serial port that never blocks the event loop and holds at most one unwritten message."""

import asyncio
import errno
import os
import termios
from collections.abc import Callable
from contextlib import suppress

import serial
from serial_asyncio import SerialTransport

_READ_BYTES = 4096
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


def open_device(device: str, baud: int, rtscts: bool) -> serial.Serial:
    """Blocks, so it belongs in a thread. DTR and RTS stay as the kernel sets them: the board acts on both."""
    try:
        # An inter-byte timeout makes an empty read mean a hang-up and nothing else.
        opened = serial.Serial(device, baud, rtscts=rtscts, exclusive=True, inter_byte_timeout=0)
    except (OSError, ValueError, termios.error) as error:
        raise PortError(device, error) from error
    with suppress(ValueError):  # only some USB adapters have a latency timer
        opened.set_low_latency_mode(True)
    return opened


def close_device(device: serial.Serial) -> None:
    """Blocks too, and would wait for unsent bytes if they were not discarded."""
    with suppress(termios.error):
        device.reset_output_buffer()
    with suppress(OSError):
        device.close()


class _Descriptor:
    """What the transport uses in place of pyserial's own reads and writes.

    Those spin on a full port and fail on descriptors above 1023, and its flush and close block.
    `test_a_process_with_over_a_thousand_descriptors` cannot pass on them.
    """

    def __init__(self, fd: int, on_lost: Callable[[], None]) -> None:
        self._fd = fd
        self._on_lost = on_lost

    def fileno(self) -> int:
        return self._fd

    def read(self, _size: int) -> bytes:
        try:
            data = os.read(self._fd, _READ_BYTES)
        except BlockingIOError:
            return b""
        except OSError:
            data = b""
        if not data:
            self._on_lost()
        return data

    def write(self, data: bytes) -> int:
        try:
            return os.write(self._fd, data)
        except BlockingIOError:
            return 0
        except OSError:
            self._on_lost()
            return len(data)

    def flush(self) -> None:
        """Left to `close_device`."""

    close = flush


class Port(asyncio.Protocol):
    """Reads and writes an open device until `lost` is set. The caller then closes the device."""

    def __init__(
        self, device: serial.Serial, on_data: Callable[[bytes], None], on_writable: Callable[[], None]
    ) -> None:
        self.lost = asyncio.Event()
        self.writable = True
        self._device = device
        self._on_data = on_data
        self._on_writable = on_writable
        self._descriptor = _Descriptor(device.fileno(), self.abort)
        self._transport = SerialTransport(asyncio.get_running_loop(), self, self._descriptor)
        self._transport.set_write_buffer_limits(high=0)

    def write(self, data: bytes) -> None:
        """Write all of `data`, or none of it while not `writable`, so messages never interleave."""
        if self.writable:
            # Going through the transport would cost a turn of the loop; it only gets what is left over.
            written = self._descriptor.write(data)
            if written < len(data):
                self._transport.write(data[written:])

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
        if not self.lost.is_set():
            self.lost.set()
            self.writable = False
            self._transport.abort()

    def data_received(self, data: bytes) -> None:
        self._on_data(data)

    def pause_writing(self) -> None:
        self.writable = False

    def resume_writing(self) -> None:
        if not self.lost.is_set():
            self.writable = True
            # Not from here: the transport is still in the middle of its write.
            asyncio.get_running_loop().call_soon(self._on_writable)
