"""One connection to a daemon. Nothing here blocks but `wait`; asyncio has `ready` in its place."""

import select
import socket
import time
from typing import TYPE_CHECKING

from gotl.client.messages import DaemonError
from gotl.client.status import explain_socket_error

if TYPE_CHECKING:
    import asyncio

    from gotl.client.watch import SocketWatch

_READ_BYTES = 2**16
_REDIAL_S = 0.01
_LONGEST_WAIT_S = 3600.0  # poll takes no more than 24 days


class DaemonConnection:
    def __init__(self, path: str) -> None:
        self.unsent = bytearray()
        self.lost = ""
        """Why the connection can no longer be used."""
        self.drained = True
        """Whether the last `read` got all that there was."""
        self._path = path
        self._partial = b""
        self._connected = False
        self._watch: SocketWatch | None = None
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._poller = select.poll()
        self._polls_for_room = False

    def write(self, data: bytes | bytearray = b"") -> None:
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

    def read(self) -> bytes:
        """The whole lines that have come, less the last one's end."""
        if self.lost:
            raise DaemonError(self.lost)
        if self.unsent or not self._connected:
            self.write()
        self.drained = True
        if not self._connected:
            return b""
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return b""
        except OSError as error:
            raise self.fail(error) from error
        if not data:
            raise self.fail(ConnectionResetError("it closed the connection"))
        self.drained = len(data) < _READ_BYTES
        lines, _, self._partial = (self._partial + data).rpartition(b"\n")
        return lines

    def wait(self, deadline_s: float) -> None:
        """Until there may be something to read or room to write."""
        if self.lost:
            raise DaemonError(self.lost)
        if self._connected and self._polls_for_room != bool(self.unsent):
            self._polls_for_room = bool(self.unsent)
            self._poller.modify(self._socket, select.POLLIN | (select.POLLOUT if self.unsent else 0))
        self._poller.poll(1000 * self._patience_s(deadline_s))

    def ready(self, deadline_s: float) -> "asyncio.Future[None]":
        """`wait` for any number of tasks."""
        if self.lost:
            raise DaemonError(self.lost)
        if self._watch is None:
            from gotl.client.watch import SocketWatch  # a blocking app need not load asyncio

            self._watch = SocketWatch(self._socket.fileno())
        return self._watch.wait(
            self._connected, self._connected and bool(self.unsent), self._patience_s(deadline_s)
        )

    def wake(self) -> None:
        """End every wait in `ready`: another task may have read what they wait for."""
        if self._watch is not None:
            self._watch.wake()

    def fail(self, error: OSError) -> DaemonError:
        self.close(explain_socket_error(self._path, error))
        return DaemonError(self.lost)

    def close(self, why: str = "") -> None:
        self.lost = self.lost or why or f"the connection to {self._path} was closed"
        if self._watch is not None:
            self._watch.stop()
        self._socket.close()

    def _patience_s(self, deadline_s: float) -> float:
        return min(max(0.0, deadline_s - time.monotonic()), _LONGEST_WAIT_S if self._connected else _REDIAL_S)
