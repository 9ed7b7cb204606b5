"""Clients of the app sockets, blocking and asyncio."""

import math
import os
import select
import socket
import time
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self, SupportsFloat

import orjson

from gotl.client.messages import DaemonError, Event, Refused, Reply, Sample
from gotl.client.status import connect, explain_socket_error

if TYPE_CHECKING:
    import asyncio

Values = SupportsFloat | Iterable[SupportsFloat]
Address = str | os.PathLike[str]

_READ_BYTES = 2**16
_MAX_UNREAD = 2**16
_CONNECT_S = 5.0


def _line(**fields: Any) -> bytes:
    given = {name: value for name, value in fields.items() if value is not None}
    # orjson writes a NaN as null, which the daemon refuses inside a list.
    return orjson.dumps(given, None, orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY)


def _floats(values: Any) -> list[float] | None:
    if hasattr(values, "ravel"):
        values = values.ravel().tolist()
    if values is None:
        return None
    return list(map(float, values)) if hasattr(values, "__iter__") else [float(values)]


def _reply(answer: dict[str, Any]) -> Reply:
    if "error" in answer:
        raise Refused(answer["error"])
    if "admitted" not in answer:
        raise Refused("this socket is a receiver's; connect to the sensor's")
    return Reply(answer["step"], answer["admitted"], answer["reason"])


class _Client:
    """A non-blocking socket and its lines, under both the blocking and the asyncio clients."""

    def __init__(self, path: Address, greeting: bytes = b"") -> None:
        self._path = os.fspath(path)
        self._greeting = greeting
        self._socket: socket.socket | None = None
        self._partial = b""
        self._waiter: tuple[asyncio.AbstractEventLoop, int, asyncio.Event] | None = None
        self._connected()

    def close(self) -> None:
        self._wake()
        if self._socket is not None:
            self._socket.close()
        self._socket, self._partial = None, b""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def _connected(self) -> socket.socket:
        if self._socket is None:
            self._socket = socket.socket(socket.AF_UNIX)
            try:
                connect(self._socket, self._path, _CONNECT_S)
                self._socket.sendall(self._greeting)
            except OSError as error:
                raise self._lost(error) from error
            self._socket.setblocking(False)
            self._poller = select.poll()
            self._poller.register(self._socket, select.POLLIN)
        return self._socket

    def _lost(self, error: OSError) -> DaemonError:
        self.close()
        return DaemonError(explain_socket_error(self._path, error))

    def _write(self, line: bytes) -> None:
        opened = self._connected()
        try:
            opened.sendall(line, socket.MSG_NOSIGNAL)
        except OSError as error:
            raise self._lost(error) from error

    def _read(self) -> list[dict[str, Any]] | None:
        """The lines that have come, or None if no bytes have."""
        opened = self._connected()
        try:
            data = opened.recv(_READ_BYTES)
        except BlockingIOError:
            return None
        except OSError as error:
            raise self._lost(error) from error
        if not data:
            raise self._lost(ConnectionResetError("it closed the connection"))
        *lines, self._partial = (self._partial + data).split(b"\n")
        return list(map(orjson.loads, lines))

    def _wait(self, deadline_s: float) -> bool:
        self._connected()
        left_ms = max(0.0, deadline_s - time.monotonic()) * 1000
        return bool(self._poller.poll(None if left_ms == math.inf else left_ms))

    async def _readable(self) -> None:
        import asyncio

        loop, descriptor, ready = asyncio.get_running_loop(), self._connected().fileno(), asyncio.Event()
        self._waiter = loop, descriptor, ready
        loop.add_reader(descriptor, self._wake)
        try:
            await ready.wait()
        finally:
            self._wake()
        if self._socket is None:
            raise DaemonError(f"the connection to {self._path} was closed")

    def _wake(self) -> None:
        """End the wait in `_readable`. Another task may have read the bytes that it waits for, or closed."""
        if self._waiter is not None:
            (loop, descriptor, ready), self._waiter = self._waiter, None
            loop.remove_reader(descriptor)
            ready.set()


class Sensor(_Client):
    """Gives samples to `gotl sensor`. Use it from one thread."""

    def __init__(self, path: Address, loop: int | None = None, *, timeout_s: float = 1.0) -> None:
        super().__init__(path)
        self._loop = loop
        self._timeout_s = timeout_s

    def send(self, x: Values, step: int | None = None, *, reference: Values | None = None) -> Reply:
        line = _line(x=_floats(x), step=step, reference=_floats(reference), loop=self._loop)
        deadline_s, answers = time.monotonic() + self._timeout_s, None
        try:
            self._write(line)
            while not answers:
                if not self._wait(deadline_s):
                    raise self._lost(TimeoutError())
                answers = self._read()
        except BaseException:
            self.close()  # or the late reply would be taken for the next sample's
            raise
        return _reply(answers[0])


class AsyncSensor(_Client):
    """`Sensor` for asyncio. Tasks may share one."""

    def __init__(self, path: Address, loop: int | None = None, *, timeout_s: float = 1.0) -> None:
        import asyncio

        super().__init__(path)
        self._loop = loop
        self._timeout_s = timeout_s
        self._turn = asyncio.Lock()

    async def send(self, x: Values, step: int | None = None, *, reference: Values | None = None) -> Reply:
        import asyncio

        line, answers = _line(x=_floats(x), step=step, reference=_floats(reference), loop=self._loop), None
        async with self._turn:
            try:
                self._write(line)
                async with asyncio.timeout(self._timeout_s):
                    while not answers:
                        await self._readable()
                        answers = self._read()
            except TimeoutError as error:
                raise self._lost(error) from None
            except BaseException:
                self.close()
                raise
        return _reply(answers[0])


class _Controller(_Client):
    def __init__(self, path: Address, loops: Iterable[int] | None = None) -> None:
        """`loops`: which to receive; by default all."""
        wanted = None if loops is None else list(map(int, loops))
        self._unread: deque[dict[str, Any]] = deque(maxlen=_MAX_UNREAD)
        self._latest: dict[int, dict[str, Any]] = {}
        self._live: set[int] = set()
        super().__init__(path, orjson.dumps({"subscribe": wanted}) + b"\n")

    def latest(self, loop: int) -> Sample | None:
        """The loop's newest sample, or None before the first. It never waits for one."""
        self._catch_up()
        return _sample(self._latest[loop]) if loop in self._latest else None

    def is_stale(self, loop: int) -> bool:
        """True unless the loop has a sample and its sensor is being heard. It never waits, nor raises."""
        try:
            self._catch_up()
        except DaemonError:
            return True
        return loop not in self._live

    def report(self, loop: int, step: int, u: Values) -> None:
        """Put the controller's step and input into the traces."""
        self._write(_line(loop=loop, step=step, u=_floats(u)))

    def close(self) -> None:
        self._live.clear()
        super().close()

    def _catch_up(self) -> None:
        while self._take():
            pass

    def _take(self) -> bool:
        lines = self._read()
        for line in lines or ():
            if "x" in line:
                self._latest[line["loop"]] = line
                self._live.add(line["loop"])
            elif line.get("event") == "stale":
                self._live.discard(line["loop"])
            elif "event" in line and line["loop"] in self._latest:
                self._live.add(line["loop"])
            self._unread.append(line)
            self._wake()
        return lines is not None

    def _next(self) -> Sample | Event:
        line = self._unread.popleft()
        if "error" in line:
            raise Refused(line["error"])
        return _sample(line) if "x" in line else Event(line["loop"], line["event"])


def _sample(line: dict[str, Any]) -> Sample:
    unread_ms = max(0.0, time.monotonic() * 1000 - line["time_ms"])
    sample = Sample(line["loop"], line["run"], line["step"], line["x"], line["age_ms"] + unread_ms)
    sample.time_ms = line["time_ms"] - line["age_ms"]
    return sample


class Receiver(_Controller):
    """Takes samples from `gotl receiver`. Use it from one thread."""

    def receive(self, timeout_s: float | None = None) -> Sample | Event | None:
        """The next sample or event; None if there is none in time."""
        deadline_s = math.inf if timeout_s is None else time.monotonic() + timeout_s
        while not self._unread:
            if not self._wait(deadline_s):
                return None
            self._take()
        return self._next()

    def __iter__(self) -> Iterator[Sample | Event]:
        while (item := self.receive()) is not None:
            yield item


class AsyncReceiver(_Controller):
    """`Receiver` for asyncio. One task at a time may wait in `receive`."""

    async def receive(self) -> Sample | Event:
        while not self._unread:
            if not self._take():
                await self._readable()
        return self._next()

    async def __aiter__(self) -> AsyncIterator[Sample | Event]:
        while True:
            yield await self.receive()
