"""Everything that a client does, once for both flavours.

A call that may wait is a generator. It yields the connection to wait on and a deadline, and `apps.py` does
the waiting, with poll or with asyncio.
"""

import math
import os
import time
from collections import deque
from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar, cast

import orjson

from gotl.client.connection import DaemonConnection
from gotl.client.inbox import Mailbox
from gotl.client.lines import SETTINGS, encode, fill, lines_of, numbers
from gotl.client.messages import (
    DaemonError,
    Event,
    Line,
    Loop,
    Receipt,
    Refused,
    Reply,
    Sample,
    receipt_of,
    refusal_of,
)
from gotl.client.status import explain_socket_error
from gotl.runtime.clock import clock_ms

T = TypeVar("T")
Waits = Generator[tuple[DaemonConnection, float], None, T]
Address = str | os.PathLike[str]
Loops = Loop | Iterable[Loop] | None

_CATCH_UP_S = 0.05


@dataclass(slots=True)
class _Call:
    """Lines that are owed replies. They are counted off even if the caller has stopped waiting."""

    connection: DaemonConnection
    lines: list[Line]
    settings: frozenset[str]
    """Those that any of the lines gives."""
    wants_receipt: bool
    replies: list[Reply | Refused] = field(default_factory=list)
    has_refusal: bool = False
    receipt: Receipt | None = None

    def reply(self) -> Reply:
        if isinstance(reply := self.replies[0], Refused):
            raise reply
        return reply


def subscription(loops: Loops = None, gateways: str | Iterable[str] | None = None) -> bytes:
    line: Line = {"subscribe": None, "pulse": True}
    if loops is not None:
        each = [loops] if isinstance(loops, str) or not isinstance(loops, Iterable) else loops
        line["subscribe"] = [loop if isinstance(loop, str) else int(loop) for loop in each]
    if gateways is not None:
        line["from"] = [gateways] if isinstance(gateways, str) else list(gateways)
    return bytes(encode([line]))


class Conversation:
    def __init__(self, path: Address, loop: Loop | None, subscribe: bytes, timeout_s: float) -> None:
        self._path = os.fspath(path)
        self._defaults: Line = {} if loop is None else {"loop": loop}
        self._subscribe = subscribe
        self._timeout_s = timeout_s
        self._inbox = Mailbox()
        # They go with every sample, since a daemon that has restarted knows none.
        self._settings: dict[tuple[Any, Any], Line] = {}
        self._calls: deque[_Call] = deque()
        self._confirming: dict[tuple[Any, Any, int], _Call] = {}
        self._receipts: list[Line] = []
        self._connection: DaemonConnection | None = None
        self._open()

    @property
    def skipped(self) -> int:
        """Samples that `receive` will never give: pushed out by newer ones, or commands that grew too old."""
        return self._inbox.skipped

    def current(
        self, loop: Loop, gateway: str | None = None, *, max_age_ms: float | None = None
    ) -> Sample | None:
        """The loop's newest sample if it can be trusted, and otherwise None, as while the daemon is away.

        `max_age_ms` is by default the gateway's `max_delay_ms` for a command that is no event, or else none.
        """
        try:
            self._catch_up()
        except DaemonError:
            return None
        return self._inbox.current(loop, gateway, clock_ms(), max_age_ms)

    def latest(self, loop: Loop, gateway: str | None = None) -> Sample | None:
        """The loop's newest sample, or None before the first. It never waits for one."""
        self._catch_up()
        return self._inbox.latest(loop, gateway, clock_ms())

    def is_stale(self, loop: Loop, gateway: str | None = None) -> bool:
        """True unless the loop has a sample and can be trusted. It never waits for one, nor raises."""
        try:
            self._catch_up()
            return self._inbox.is_stale(loop, gateway, clock_ms())
        except (DaemonError, Refused):
            return True

    def report(self, loop: Loop, step: int, u: Any, gateway: str | None = None) -> None:
        """Put the controller's step and input into the traces."""
        line = {"loop": loop, "step": step, "u": numbers("u", u)} | ({"from": gateway} if gateway else {})
        connection = self._open()
        was_clear = not connection.unsent
        connection.write(encode([line]))
        if was_clear and connection.unsent:
            self._drain(connection)
            raise connection.fail(TimeoutError())

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send_many(
        self, samples: Iterable[Mapping[str, Any]], common: Mapping[str, Any], wait: bool
    ) -> Waits[list[Reply]]:
        call = yield from self._exchange(samples, common, wait)
        if call.has_refusal:
            refusals = [reply for reply in call.replies if isinstance(reply, Refused)]
            count = f"{len(refusals)} of {len(call.replies)} samples were refused"
            refused = refusal_of({"loop": refusals[0].loop, "error": f"{refusals[0]} ({count})"})
            refused.replies = call.replies
            raise refused
        if not wait and (earlier := self._inbox.take_refusal()):
            raise earlier
        return cast("list[Reply]", call.replies)

    def _send_event(self, sample: Line, timeout_s: float) -> Waits[Receipt]:
        call = yield from self._exchange(
            [sample | {"goal": "event", "confirm": True}], {}, wants_receipt=True
        )
        reply, connection, deadline_s = call.reply(), call.connection, time.monotonic() + timeout_s
        try:
            while call.receipt is None and time.monotonic() < deadline_s:
                yield connection, deadline_s
                while call.receipt is None and self._read(connection) and not connection.drained:
                    pass
        finally:
            call.wants_receipt = False
        to, loop = call.lines[0].get("to"), call.lines[0].get("loop")
        return Receipt(loop, reply.step, False, "timeout", to) if call.receipt is None else call.receipt

    def _exchange(
        self,
        samples: Iterable[Mapping[str, Any]],
        common: Mapping[str, Any],
        wait: bool = True,
        wants_receipt: bool = False,
    ) -> Waits[_Call]:
        shared = fill(self._defaults | {"time_ms": math.floor(1e5 * time.monotonic()) / 100}, common)
        if not wait:
            shared["reply"] = False
        lines = lines_of(samples, shared)
        settings = SETTINGS & set().union(*lines)
        data = encode(self._with_settings(lines) if settings or self._settings else lines)
        connection = self._open()
        call = _Call(connection, lines, settings, wants_receipt)
        if not wait:
            self._remember(lines, settings)
            self._read(connection)
        elif lines:
            self._calls.append(call)
        replies, owed, progress, deadline_s = call.replies, len(lines), None, 0.0
        try:
            connection.write(data)
            while len(replies) < owed if wait else connection.unsent:
                if progress != (progress := (len(connection.unsent), len(replies))):
                    deadline_s = time.monotonic() + self._timeout_s
                elif time.monotonic() >= deadline_s:
                    raise DaemonError(explain_socket_error(self._path, TimeoutError()))
                yield connection, deadline_s
                if wait and len(replies) == owed:
                    break  # another task has read them
                # A stall of this process is no fault of the daemon's, so all that has come counts.
                while self._read(connection) and wait and len(replies) < owed and not connection.drained:
                    pass
        except BaseException:
            call.wants_receipt = False
            if connection.unsent:  # or samples would pile up here behind a daemon that is stopped
                connection.close()
            raise
        return call

    def _receive(self, timeout_s: float | None) -> Waits[Sample | Event | Receipt | None]:
        """For when nothing is unread."""
        deadline_s = math.inf if timeout_s is None else time.monotonic() + timeout_s
        connection = self._listen()
        while True:
            if connection.drained and time.monotonic() < deadline_s:
                yield connection, min(deadline_s, self._inbox.frozen_at_ms() / 1000)
            if not self._inbox.has_unread():  # or another task has read it meanwhile
                self._read(connection)
            item = self._inbox.next(clock_ms())
            if item is not None or (connection.drained and time.monotonic() >= deadline_s):
                return item

    def _catch_up(self) -> None:
        connection = self._listen()
        had_lines, inbox = self._drain(connection), self._inbox
        # If old lines filled the socket, the news is still with the daemon, which takes a moment to write it.
        deadline_s = time.monotonic() + _CATCH_UP_S
        while (had_lines and inbox.is_outdated(clock_ms())) or inbox.is_being_greeted(clock_ms()):
            if time.monotonic() >= deadline_s:
                return
            connection.wait(deadline_s)
            self._drain(connection)

    def _drain(self, connection: DaemonConnection) -> bool:
        """Read to the end, where a closed connection shows; but a daemon that floods must not hold us for ever."""
        had_lines, deadline_s = False, time.monotonic() + _CATCH_UP_S
        while self._read(connection) and time.monotonic() < deadline_s:
            had_lines = True
        return had_lines

    def _read(self, connection: DaemonConnection) -> bool:
        text, now_ms = connection.read(), clock_ms()
        if not text:
            self._inbox.on_silence(now_ms)
            return False
        lines = orjson.loads(b"[%b]" % text.replace(b"\n", b","))
        line_bytes = len(text) / len(lines)
        if self._calls or self._confirming:
            lines = [line for line in lines if "age_ms" in line or not self._answers_a_call(line)]
        if self._settings and text.find(b'"error":') >= 0:
            self._forget_refused(lines)
        if lines:
            self._inbox.take(lines, line_bytes, now_ms)
        if self._receipts:
            self._hand_out_receipts(now_ms)
        connection.wake()
        return True

    def _hand_out_receipts(self, now_ms: float) -> None:
        """One may overtake the reply that tells its step, and then waits for that."""
        lines, self._receipts = self._receipts, []
        for line in lines:
            to, step = line.get("to"), line["step"]
            call = self._confirming.pop((to, line["loop"], step), None)
            call = call or self._confirming.pop((to, None, step), None)
            if call is not None and call.wants_receipt:
                call.receipt = receipt_of(line)
            elif call is None and any(each.wants_receipt for each in self._calls):
                self._receipts.append(line)
            else:
                self._inbox.take([line], 0, now_ms)

    def _answers_a_call(self, line: Line) -> bool:
        if "confirmed" in line:
            self._receipts.append(line)
            return True
        if not self._calls or not ("admitted" in line or ("error" in line and "loop" not in line)):
            return False
        call = self._calls[0]
        sent = call.lines[len(call.replies)]
        if "error" in line:
            call.replies.append(refused := refusal_of(line))
            refused.loop, call.has_refusal = sent.get("loop"), True
        else:
            call.replies.append(tuple.__new__(Reply, (line["step"], line["admitted"], line["reason"])))
            if call.settings:
                self._remember([sent], call.settings)
            if call.wants_receipt:
                self._confirming[sent.get("to"), sent.get("loop"), line["step"]] = call
        if len(call.replies) == len(call.lines):
            self._calls.popleft()
        return True

    def _with_settings(self, lines: list[Line]) -> list[Line]:
        held = self._settings.get
        try:
            return [held((line.get("to"), line.get("loop")), {}) | line for line in lines]
        except TypeError:
            raise Refused("loop must be a number or a name, and to a name") from None

    def _remember(self, lines: list[Line], settings: frozenset[str]) -> None:
        for name in settings:
            for line in lines:
                if name in line:
                    self._settings.setdefault((line.get("to"), line.get("loop")), {})[name] = line[name]

    def _forget_refused(self, lines: list[Line]) -> None:
        """A setting that was sent without waiting may have been the fault, and would be in every later sample."""
        refused = {(line.get("loop"), line["error"].partition(" ")[0]) for line in lines if "error" in line}
        for (_, loop), settings in self._settings.items():
            for name in [name for name in settings if (loop, name) in refused]:
                del settings[name]

    def _listen(self) -> DaemonConnection:
        """The connection, subscribed to every loop unless the caller has named some."""
        connection = self._open()
        if not self._subscribe:
            self._subscribe = subscription()
            self._greet(connection)
        return connection

    def _open(self) -> DaemonConnection:
        if self._connection is None or self._connection.lost:
            self._inbox.end()
            self._calls.clear()
            self._confirming.clear()
            self._hand_out_receipts(clock_ms())
            self._connection = DaemonConnection(self._path)
            self._greet(self._connection)
        return self._connection

    def _greet(self, connection: DaemonConnection) -> None:
        connection.write(self._subscribe)
        if self._subscribe:
            self._inbox.begin(clock_ms())
