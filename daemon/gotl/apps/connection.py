"""One app's connection: lines in, lines out, with a bound on both.

It uses the socket directly. An asyncio transport would hold a reply back until the callback ends,
and would hand over thousands of lines at once.
"""

import asyncio
import socket
from collections import Counter, deque
from typing import Protocol

import orjson

MAX_LINE_BYTES = 64 * 2**10
MAX_UNREAD_BYTES = 2**20
_READ_BYTES = 32 * 2**10
_LINES_PER_TURN = 32  # so that a flooding app delays neither another app nor the link
_RETRY_S = 0.001


def json_line(value: object) -> bytes:
    return orjson.dumps(value, None, orjson.OPT_APPEND_NEWLINE)


class Handler(Protocol):
    streams: bool
    """Whether an app that has finished writing still has something to wait for."""

    def on_open(self, connection: "Connection") -> None: ...

    def on_line(self, connection: "Connection", line: bytes) -> bool:
        """False to be offered the same line again shortly."""

    def on_drained(self, connection: "Connection") -> None: ...

    def on_close(self, connection: "Connection") -> None: ...


class Connection:
    def __init__(self, opened: socket.socket, handler: Handler, counts: Counter[str]) -> None:
        self.lines: deque[bytes] = deque()
        self.unsent = bytearray()
        self.has_spoken = self.has_sampled = self.closed = False
        self._socket = opened
        self._handler = handler
        self._counts = counts
        self._loop = asyncio.get_running_loop()
        self._partial = b""
        self._skipping = self._ended = self._deaf = False
        self._unwritten = 0
        self._reading = True
        self._loop.add_reader(opened.fileno(), self._read)

    def write(self, data: bytes) -> None:
        if self._deaf:
            return
        if not self.unsent:
            sent = self._send(data)
            if sent < len(data):
                self.unsent += data[sent:]
                self._loop.add_writer(self._socket.fileno(), self._flush)
        elif self._unwritten or len(self.unsent) > MAX_UNREAD_BYTES:
            # An app that never reads its replies keeps its loop running.
            self._unwritten += 1
            self._counts["replies_dropped"] += 1
        else:
            self.unsent += data

    def refuse(self, why: str) -> None:
        self._counts["bad_lines"] += 1
        self.write(json_line({"error": why}))

    def has_unread(self) -> bool:
        try:
            return bool(self.lines or self._socket.recv(1, socket.MSG_PEEK))
        except OSError:
            return False

    def check(self) -> None:
        """Close if the app has gone. Once it has finished writing, only a write can tell."""
        if self._ended and not self.lines and not self.closed:
            self._send(b"")
            if self._deaf or not (self._handler.streams or self.unsent):
                self.close()

    def close(self) -> None:
        if not self.closed:
            self.closed = self._deaf = True
            self.lines.clear()
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()
            self._handler.on_close(self)

    def _read(self) -> None:
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._ended = True
            data = b"\n" if self._partial else b""
        elif self._skipping:
            _, newline, data = data.partition(b"\n")
            self._skipping = not newline
        *lines, self._partial = (self._partial + data).split(b"\n")
        if len(self._partial) > MAX_LINE_BYTES:
            lines.append(self._partial)
            self._partial, self._skipping = b"", True
        self.lines += lines
        self._serve()

    def _serve(self) -> None:
        lines, on_line, wait_s = self.lines, self._handler.on_line, 0.0
        try:
            for _ in range(_LINES_PER_TURN):
                if not lines:
                    break
                self.has_spoken = True
                line = lines.popleft()
                if len(line) > MAX_LINE_BYTES:
                    self.refuse(f"the line is over the limit of {MAX_LINE_BYTES} bytes")
                elif not on_line(self, line):
                    lines.appendleft(line)
                    wait_s = _RETRY_S
                    break
        finally:
            if lines or self._ended or not self._reading:
                self._continue(wait_s)

    def _continue(self, wait_s: float) -> None:
        if self.closed:
            return
        reading = not self.lines and not self._ended
        if reading and not self._reading:
            self._loop.add_reader(self._socket.fileno(), self._read)
        elif self._reading and not reading:
            self._loop.remove_reader(self._socket.fileno())
        self._reading = reading
        if self.lines:
            self._loop.call_later(wait_s, self._serve)
        self.check()

    def _send(self, data: bytes | bytearray) -> int:
        try:
            return self._socket.send(data, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return 0
        except OSError:
            # The lines that the app wrote before it left still count.
            self._deaf = True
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
