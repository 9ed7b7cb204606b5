"""Serves the apps' lines: samples go to an intake, and each line gets its answer in turn."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any, Protocol

from gotl.apps.connection import LATE_MS, Connection, loop_of
from gotl.apps.listener import AppSocket
from gotl.apps.requests import json_line, json_lines
from gotl.apps.subscribers import Subscribers
from gotl.runtime.clock import clock_ms
from gotl.runtime.pulse import Pulse
from gotl_protocol.session.events import Receipt
from gotl_protocol.session.intake import Intake
from gotl_protocol.session.samples import SampleError
from gotl_protocol.session.slots import Slots
from gotl_protocol.session.source import Source

# So that a flooding app delays neither another app nor the link. Samples of different loops belong together.
_LINES_PER_TURN = 1024
_SENDS_PER_TURN = 32


class Host(Protocol):
    streams: bool
    """Whether an app gets every loop without asking."""

    def route(self, request: dict[str, Any], now_ms: float) -> tuple[Intake, Source]:
        """Where a sample goes. Raises `SampleError`."""

    def on_request(self, connection: Connection, request: dict[str, Any]) -> None:
        """A line that is no sample, subscription or status request. Raises `SampleError`."""

    def status_line(self) -> bytes | None:
        """None until it is complete. Each call describes some more of the loops."""

    def on_app_gone(self, app: Hashable, now_ms: float) -> None: ...

    def judge(self) -> None:
        """Complete the replies to the samples offered."""

    def pump(self, late: bool = False) -> None:
        """Send what is due; if the samples are `late`, only once all are read."""


class Desk:
    def __init__(self, path: Path, host: Host, slots: Slots, pulse: Pulse, max_apps: int) -> None:
        self.socket = AppSocket(path, self, pulse, max_apps)
        self.subscribers = Subscribers(self.socket.counts, slots)
        self.shed_ms = -float("inf")
        """When a sample was last shed."""
        self._host = host
        self._pulse = pulse
        self._behind: set[Connection] = set()

    @property
    def read_ms(self) -> float:
        """Every line written before this has been taken."""
        self._behind = {each for each in self._behind if not each.closed and each.behind_ms < float("inf")}
        return min([self._pulse.polled_ms, *(each.behind_ms for each in self._behind)])

    def on_open(self, connection: Connection) -> None:
        if self._host.streams:
            self.subscribers.add(connection)

    def on_lines(self, connection: Connection) -> None:
        lines, now_ms, sends = connection.lines, clock_ms(), 0
        replies: list[dict[str, Any]] = []
        late, left = now_ms - connection.oldest_ms > LATE_MS, min(len(lines), _LINES_PER_TURN)
        try:
            while left := self._offer_samples(connection, left, replies, late, now_ms):
                request = lines[0][0]
                if type(request) is not dict:
                    replies.append(self._refusal(request))
                elif "value" in request or "x" in request:
                    self._host.pump()
                    sends, now_ms = sends + 1, clock_ms()
                    if sends == _SENDS_PER_TURN:
                        break
                    continue
                else:
                    self._answer(connection, replies, late)
                    if request.get("status"):
                        self._on_status(connection, request)
                        break
                    self._on_request(connection, request)
                lines.popleft()
                left -= 1
        except BaseException:
            lines.popleft()
            replies.append({"error": "a bug in the daemon kept it from taking this line; see its log"})
            raise
        finally:
            self._answer(connection, replies, late)
            self._behind.add(connection)

    def on_ended(self, connection: Connection) -> None:
        self._host.on_app_gone(connection, clock_ms())

    def on_drained(self, connection: Connection) -> None:
        self.subscribers.on_drained(connection)

    def on_close(self, connection: Connection) -> None:
        del self.socket.connections[connection]
        self.subscribers.remove(connection)

    def tell(self, receipt: Receipt) -> None:
        assert isinstance(receipt.app, Connection)
        gateway, loop = receipt.key
        line: dict[str, Any] = {"loop": loop, "step": receipt.step, "confirmed": receipt.failure is None}
        optional = {"to": gateway, "reason": receipt.failure}
        receipt.app.write(json_line(line | {key: text for key, text in optional.items() if text}))

    def _offer_samples(
        self, connection: Connection, count: int, replies: list[dict[str, Any]], late: bool, now_ms: float
    ) -> int:
        """Offer up to `count` lines, and return how many of them are left.

        It stops at one that is no sample, and at one whose loop has a sample that must be sent first.
        """
        lines, route = connection.lines, self._host.route
        for left in range(count, 0, -1):
            request, size_bytes, written_ms = lines[0]
            if type(request) is not dict or ("value" not in request and "x" not in request):
                return left
            try:
                intake, source = route(request, now_ms)
                if late:
                    reply = self._offer_late(connection, request, intake, source, now_ms)
                elif source.round == intake.round:
                    return left
                else:
                    reply = intake.offer(source, request, connection, size_bytes, written_ms, now_ms)
            except SampleError as error:
                replies.append(
                    self._refusal(error) | (_about(request) if request.get("reply") is False else {})
                )
            else:
                if "confirm" in request:
                    connection.listens = True
                if request.get("reply") is not False:
                    replies.append(reply)
            lines.popleft()
        return 0

    def _offer_late(
        self, connection: Connection, request: dict[str, Any], intake: Intake, source: Source, now_ms: float
    ) -> dict[str, Any]:
        """The first of the connection's lines. It is shed if a newer one of its loop is waiting."""
        _, size_bytes, written_ms = connection.lines[0]
        shed = connection.newest.get(loop_of(request), request) is not request
        try:
            reply = intake.offer(source, request, connection, size_bytes, written_ms, now_ms, shed)
        except SampleError:
            if source.id in intake.sources:
                # The sample before it may have been shed in its favour, and must now go after all.
                intake.dispatch.route(source)
            raise
        if shed and not reply["admitted"]:
            self.socket.counts["lines_shed"] += 1
            self.shed_ms = now_ms
        return reply

    def _on_status(self, connection: Connection, request: dict[str, Any]) -> None:
        """The line keeps its place until the status is complete, and other apps are served meanwhile."""
        if "subscribe" in request:
            self._on_request(connection, request)
            del request["subscribe"]
        if (line := self._host.status_line()) is not None:
            connection.write(line)
            connection.lines.popleft()

    def _on_request(self, connection: Connection, request: dict[str, Any]) -> None:
        try:
            if "subscribe" in request:
                self.subscribers.subscribe(connection, request)
            if "subscribe" not in request or "u" in request or "reload" in request:
                self._host.on_request(connection, request)
        except SampleError as error:
            # Such lines get no reply when they are good, so their errors come out of turn.
            out_of_turn = "subscribe" in request or "u" in request
            connection.write(json_line(self._refusal(error) | (_about(request) if out_of_turn else {})))

    def _answer(self, connection: Connection, replies: list[dict[str, Any]], late: bool) -> None:
        """The app goes on with its work while the frames are made."""
        try:
            self._host.judge()
        finally:
            if replies:
                connection.write(json_lines(replies), len(replies))
                replies.clear()
        self._host.pump(late)

    def _refusal(self, error: object) -> dict[str, Any]:
        self.socket.counts["bad_lines"] += 1
        return {"error": str(error)}


def _about(request: dict[str, Any]) -> dict[str, Any]:
    return {"loop": loop if type(loop := request.get("loop")) in (int, str) else None}
