"""The listening UNIX socket: who owns its path, who may connect, and how many."""

import asyncio
import errno
import fcntl
import grp
import os
import resource
import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gotl.apps.connection import LATE_MS, Connection, Handler
from gotl.apps.requests import json_line
from gotl.runtime.clock import clock_ms
from gotl.runtime.pulse import Pulse
from gotl_protocol.errors import GotlError

_BACKLOG = 1024
_SPARE_DESCRIPTORS = 128
_OUT_OF_DESCRIPTORS_S = 0.1


def group_id(name: str) -> int:
    try:
        return int(name) if name.isdecimal() else grp.getgrnam(name).gr_gid
    except (KeyError, ValueError):
        raise GotlError(f"socket_group: there is no group {name!r}; create it with groupadd") from None


@contextmanager
def claim(path: Path) -> Iterator[None]:
    """Own `path` for the block. Binding alone would take it from a daemon that is running."""
    in_use = GotlError(f"another daemon is serving {path}; stop it, or choose another --socket")
    lock = Path(f"{path}.lock")
    try:
        descriptor = os.open(lock, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        raise GotlError(f"cannot make the socket {path}: {error.strerror}; choose another folder") from error
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(descriptor), lock.stat()):
                raise in_use
        except OSError:
            raise in_use from None
        try:
            if path.exists() and not path.is_socket():
                raise GotlError(f"{path} exists and is not a socket; choose another --socket")
            with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
                if probe.connect_ex(str(path)) not in (errno.ENOENT, errno.ECONNREFUSED):
                    raise in_use
            path.unlink(missing_ok=True)
            yield
        finally:
            lock.unlink(missing_ok=True)
    finally:
        os.close(descriptor)


class AppSocket:
    def __init__(self, path: Path, handler: Handler, pulse: Pulse, max_apps: int) -> None:
        self.counts = Counter(dict.fromkeys(("bad_lines", "replies_dropped", "turned_away", "lines_shed"), 0))
        self.connections: dict[Connection, None] = {}  # oldest first; the handler removes closed ones
        self._path = path
        self._handler = handler
        self._pulse = pulse
        self._max_apps = max_apps

    def open(self, group: str | None) -> None:
        """Call inside `claim`. The path appears only when it is listening and has its final permissions."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (max(soft, min(hard, self._max_apps + _SPARE_DESCRIPTORS)), hard)
        )
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        folder = os.open(self._path.parent, os.O_PATH)
        name = f".gotl-{os.urandom(4).hex()}"
        scratch = self._path.with_name(name)
        try:
            # By way of the descriptor, since the scratch path may be longer than an address can be.
            self._socket.bind(f"/proc/self/fd/{folder}/{name}")
            scratch.chmod(0o600 if group is None else 0o660)
            if group is not None:
                os.chown(scratch, -1, group_id(group))
            self._socket.listen(_BACKLOG)
            scratch.replace(self._path)
        except OSError as error:
            self._socket.close()
            remedy = f"add this user to the group {group}" if group else "choose another --socket"
            raise GotlError(f"cannot make the socket {self._path}: {error.strerror}; {remedy}") from error
        finally:
            os.close(folder)
            scratch.unlink(missing_ok=True)
        self._listen()

    def sweep(self) -> None:
        for connection in list(self.connections):
            connection.check()

    def stop_reading(self) -> None:
        """Take no more apps and no more lines. What is written to them still goes out."""
        if self._socket.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._socket.fileno())
            self._socket.close()
            self._path.unlink(missing_ok=True)
        for connection in self.connections:
            connection.stop_reading()

    def close(self) -> None:
        self.stop_reading()
        for connection in list(self.connections):
            connection.close()

    def _listen(self) -> None:
        if self._socket.fileno() >= 0:
            asyncio.get_running_loop().add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        if clock_ms() - self._pulse.polled_ms > LATE_MS:
            # An app that gave up on the stalled daemon has older lines in its last connection than in its next.
            for connection in list(self.connections):
                connection.read()
        for _ in range(_BACKLOG):
            try:
                opened, _ = self._socket.accept()
            except BlockingIOError:
                return
            except OSError:
                loop = asyncio.get_running_loop()
                loop.remove_reader(self._socket.fileno())
                loop.call_later(_OUT_OF_DESCRIPTORS_S, self._listen)
                return
            opened.setblocking(False)
            connection = Connection(opened, self._handler, self.counts, self._pulse)
            self.connections[connection] = None
            self._handler.on_open(connection)
            if len(self.connections) > self._max_apps:
                self._turn_one_away(connection)
            connection.read()

    def _turn_one_away(self, newcomer: Connection) -> None:
        # The youngest silent one goes: a heap of idle connections then locks out neither a newcomer
        # nor a controller that has only ever listened.
        silent = (each for each in reversed(self.connections) if not each.has_spoken and each is not newcomer)
        leaving = next(silent, newcomer)
        self.counts["turned_away"] += 1
        leaving.write(
            json_line({"error": f"more than {self._max_apps} connections; close some, or raise max_apps"})
        )
        leaving.close()
