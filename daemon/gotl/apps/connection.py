"""One app's connection: lines in, each with the time from which it may have waited, and lines out.

It uses the socket directly. An asyncio transport would hold a reply back until the callback ends, and would
not say whether it has emptied the socket.
"""

import asyncio
import math
import select
import socket
from collections import Counter, deque
from collections.abc import Hashable
from itertools import repeat
from typing import Protocol

from gotl.apps.requests import Request, json_line, parse_lines
from gotl.runtime.clock import clock_ms
from gotl.runtime.limits import MAX_LINE_BYTES
from gotl.runtime.pulse import UNSEEN_MS, Pulse

MAX_UNREAD_BYTES = 2**20
LATE_MS = 100.0
"""A sample that has waited this long is shed if a newer one of its loop is waiting too."""

_READ_BYTES = 2**16  # a larger buffer is mapped anew for each read
_READS_PER_TURN = 4
_MAX_WAITING_LINES = 2**15
_MAX_WAITING_BYTES = 4 * 2**20
# A socket holds about this much before the app's next write blocks.
_FULL_LINES, _FULL_BYTES = 200, 2**17


Line = tuple[Request, int, float]
"""What it says, its size in bytes, and the earliest that it may have been written."""


class Handler(Protocol):
    def on_open(self, connection: "Connection") -> None: ...

    def on_lines(self, connection: "Connection") -> None:
        """Take some of `connection.lines`."""

    def on_ended(self, connection: "Connection") -> None:
        """The app will write no more."""

    def on_drained(self, connection: "Connection") -> None: ...

    def on_close(self, connection: "Connection") -> None: ...


def loop_of(request: Request) -> Hashable:
    """Equal for the samples of one loop, and None for any other line."""
    if type(request) is dict and ("x" in request or "value" in request):
        loop = request.get("loop")
        return loop if type(loop) is str and "to" not in request else (repr(request.get("to")), repr(loop))
    return None


class Connection:
    def __init__(self, opened: socket.socket, handler: Handler, counts: Counter[str], pulse: Pulse) -> None:
        self.lines: deque[Line] = deque()
        self.newest: dict[Hashable, Request] = {}
        """While lines are late, the last sample of each loop among them."""
        self.unsent = bytearray()
        self.has_spoken = self.closed = False
        self.deaf = False
        """Whether a write has found the app gone."""
        self.listens = False
        """Whether an app that has finished writing still has something to wait for."""
        self._socket = opened
        self._handler = handler
        self._counts = counts
        self._pulse = pulse
        self._loop = asyncio.get_running_loop()
        self._partial = b""
        self._skipping = self._ended = self._serving = self._told_end = False
        self._unwritten = self._waiting_bytes = 0
        self._emptied_ms = pulse.polled_ms
        self._kept_up = True  # the socket was empty after the last read, and is being watched
        self._blocked = (-math.inf, -math.inf)  # since when the app may have been held up, and until when
        self._reading = True
        self._loop.add_reader(opened.fileno(), self.read)

    @property
    def oldest_ms(self) -> float:
        return self.lines[0][2] if self.lines else math.inf

    @property
    def behind_ms(self) -> float:
        """Every line written before this has been taken."""
        if self.lines:
            return self.oldest_ms - UNSEEN_MS
        return math.inf if self._kept_up or self._ended else self._emptied_ms

    def write(self, data: bytes | bytearray, lines: int = 1) -> None:
        if self.deaf:
            return
        if not self.unsent:
            sent = self._send(data)
            if sent < len(data):
                self.unsent += data[sent:]
                self._loop.add_writer(self._socket.fileno(), self._flush)
        elif self._unwritten or len(self.unsent) > MAX_UNREAD_BYTES:
            # An app that never reads its replies keeps its loop running.
            self._unwritten += lines
            self._counts["replies_dropped"] += lines
        else:
            self.unsent += data

    def stop_reading(self) -> None:
        self.lines.clear()
        self._watch(False)
        self._ended = self.listens = True

    def has_left(self) -> bool:
        if self._ended or self.closed:
            return True
        poller = select.poll()
        poller.register(self._socket, select.POLLRDHUP)
        return bool(poller.poll(0))

    def check(self) -> None:
        """Close if the app has gone. Once it has finished writing, only a write can tell."""
        if self._ended and not self.lines and not self.closed:
            self._end()
            self._send(b"")
            if self.deaf or not (self.listens or self.unsent):
                self.close()

    def close(self) -> None:
        if not self.closed:
            self.closed = self.deaf = True
            self.lines.clear()
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()
            self._end()
            self._handler.on_close(self)

    def read(self) -> None:
        if self.closed or not self._reading:
            return
        since_ms = max(self._emptied_ms, self._pulse.polled_ms) if self._kept_up else self._emptied_ms
        began_ms = clock_ms()
        data = self._receive()
        now_ms = clock_ms()
        self._emptied_ms = began_ms if self._kept_up else since_ms
        lines = self._split(data)
        was_full = now_ms - since_ms > UNSEEN_MS and (len(lines) >= _FULL_LINES or len(data) >= _FULL_BYTES)
        # A write that blocked on the full socket comes next, and is as old as the rest.
        blocked_ms, until_ms = self._blocked
        self._blocked = (since_ms, math.inf) if was_full else (-math.inf, -math.inf)
        written_ms = min(now_ms, (blocked_ms if now_ms < until_ms else since_ms) + UNSEEN_MS)
        requests = parse_lines(lines)
        if self.lines or now_ms - written_ms > LATE_MS:
            self.newest.update(zip(map(loop_of, requests), requests, strict=True))
        self.lines += zip(requests, map(len, lines), repeat(written_ms))
        self._waiting_bytes += len(data)
        if not self._serving:
            self._serve()
        elif self._ended or self._is_swamped(now_ms):
            self._watch(False)

    def _receive(self) -> bytes:
        data, self._kept_up = b"", False
        for _ in range(_READS_PER_TURN):
            try:
                more = self._socket.recv(_READ_BYTES)
                self._ended = not more
            except BlockingIOError:
                more = b""
            except OSError:
                more, self._ended = b"", True
            data += more
            if len(more) < _READ_BYTES:
                self._kept_up = True
                break
        return data

    def _split(self, data: bytes) -> list[bytes]:
        if self._skipping:
            _, newline, data = data.partition(b"\n")
            self._skipping = not newline
        *lines, self._partial = (self._partial + data).split(b"\n")
        if len(self._partial) > MAX_LINE_BYTES or (self._ended and self._partial):
            lines.append(self._partial)
            self._partial, self._skipping = b"", True
        return lines

    def _serve(self) -> None:
        self._serving = False
        if self.closed:
            return
        try:
            if self.lines:
                self.has_spoken = True
                self._handler.on_lines(self)
        finally:
            self._continue()

    def _continue(self) -> None:
        if self.closed:
            return
        if self.lines:
            self._serving = True
            self._loop.call_soon(self._serve)
            self._watch(self._reading and not (self._ended or self._is_swamped(clock_ms())))
            return
        self._waiting_bytes = 0
        if self.newest:
            self.newest = {}
        if self._blocked[1] == math.inf:
            self._blocked = self._blocked[0], clock_ms() + UNSEEN_MS
        self._watch(not self._ended)
        self.check()

    def _is_swamped(self, now_ms: float) -> bool:
        """Then no more is read until these are done, or the newest would never get its turn."""
        late = now_ms - self.oldest_ms > LATE_MS and self._kept_up
        return late or len(self.lines) > _MAX_WAITING_LINES or self._waiting_bytes > _MAX_WAITING_BYTES

    def _watch(self, reading: bool) -> None:
        if reading and not self._reading:
            self._loop.add_reader(self._socket.fileno(), self.read)
            self._loop.call_soon(self.read)  # an empty socket says nothing, but ends the doubt
        elif self._reading and not reading:
            self._loop.remove_reader(self._socket.fileno())
            self._kept_up = False
        self._reading = reading

    def _end(self) -> None:
        if not self._told_end:
            self._told_end = True
            self._handler.on_ended(self)

    def _send(self, data: bytes | bytearray) -> int:
        try:
            return self._socket.send(data, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return 0
        except OSError:
            # The lines that the app wrote before it left still count.
            self.deaf = True
            return len(data)

    def _flush(self) -> None:
        del self.unsent[: self._send(self.unsent)]
        if self.unsent:
            return
        self._loop.remove_writer(self._socket.fileno())
        if self._unwritten:
            count, self._unwritten = self._unwritten, 0
            self.write(json_line({"error": f"{count} replies were dropped, because none was being read"}))
        self._handler.on_drained(self)
        self.check()
