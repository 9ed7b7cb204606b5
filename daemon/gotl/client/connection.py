"""One connection to a daemon. Nothing here blocks but `wait`; asyncio has `ready` in its place."""

import math
import select
import socket
import time
from typing import TYPE_CHECKING

from gotl.client.messages import DaemonError
from gotl.client.status import explain_socket_error

if TYPE_CHECKING:
    import asyncio

_READ_BYTES = 2**16
_REDIAL_S = 0.01
_LONGEST_WAIT_S = 3600.0  # poll takes no more than 24 days


class Connection:
    def __init__(self, path: str) -> None:
        self.unsent = bytearray()
        self.lost = ""
        """Why the connection can no longer be used."""
        self.drained = True
        """Whether the last `read` got all that there was."""
        self._path = path
        self._partial = b""
        self._connected = False
        self._waiters: list[asyncio.Future[None]] = []
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._poller = select.poll()

    def write(self, data: bytes = b"") -> None:
        """As much as the socket takes now. The rest stays in `unsent` for the next call."""
        self.unsent += data
        try:
            if not self._connected:
                self._socket.connect(self._path)  # with a full backlog, it fails rather than wait
                self._poller.register(self._socket, select.POLLIN)
                self._connected = True
            if self.unsent:
                del self.unsent[: self._socket.send(self.unsent, socket.MSG_NOSIGNAL)]
        except (BlockingIOError, BrokenPipeError):
            pass  # if the daemon has gone, `read` says so after its last lines
        except OSError as error:
            raise self.fail(error) from error

    def read(self) -> list[bytes]:
        """The whole lines that have come."""
        if self.lost:
            raise DaemonError(self.lost)
        if self.unsent or not self._connected:
            self.write()
        self.drained = True
        if not self._connected:
            return []
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return []
        except OSError as error:
            raise self.fail(error) from error
        if not data:
            raise self.fail(ConnectionResetError("it closed the connection"))
        self.drained = len(data) < _READ_BYTES
        *lines, self._partial = (self._partial + data).split(b"\n")
        return lines

    def wait(self, deadline_s: float) -> None:
        """Until there may be something to read or room to write."""
        if self._connected:
            self._poller.modify(self._socket, select.POLLIN | (select.POLLOUT if self.unsent else 0))
        self._poller.poll(1000 * self._patience_s(deadline_s))

    async def ready(self, deadline_s: float) -> None:
        """`wait` for any number of tasks."""
        import asyncio

        loop = asyncio.get_running_loop()
        self._waiters.append(waiter := loop.create_future())
        if self._connected:
            loop.add_reader(self._socket.fileno(), self.wake)
            if self.unsent:
                loop.add_writer(self._socket.fileno(), self.wake)
        # uvloop's timers count whole milliseconds, and may fire early.
        timer = loop.call_later(math.ceil(1000 * self._patience_s(deadline_s)) / 1000, self.wake)
        try:
            await waiter
        finally:
            timer.cancel()
            if waiter.cancelled():
                self.wake()

    def wake(self) -> None:
        """End every wait in `ready`: another task may have read what they wait for."""
        if not self._waiters:
            return
        waiters, self._waiters = self._waiters, []
        loop = waiters[0].get_loop()
        if not loop.is_closed():
            loop.remove_reader(self._socket.fileno())
            loop.remove_writer(self._socket.fileno())
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(None)

    def fail(self, error: OSError) -> DaemonError:
        self.close(explain_socket_error(self._path, error))
        return DaemonError(self.lost)

    def close(self, why: str = "") -> None:
        self.lost = self.lost or why or f"the connection to {self._path} was closed"
        self.wake()
        self._socket.close()

    def _patience_s(self, deadline_s: float) -> float:
        return min(max(0.0, deadline_s - time.monotonic()), _LONGEST_WAIT_S if self._connected else _REDIAL_S)
