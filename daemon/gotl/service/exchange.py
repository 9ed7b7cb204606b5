"""A daemon's traffic: frames go to the endpoint, and what it gives goes to the apps and the link."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable
from typing import Any, Protocol

from gotl.apps.connection import Connection
from gotl.apps.desk import Desk
from gotl.apps.subscribers import Item
from gotl.links.base import Link
from gotl.runtime.clock import clock_ms
from gotl_protocol.records.trace import Arrival, Control, SensorRow, Tap
from gotl_protocol.session.events import Change, Notice, Output, Receipt
from gotl_protocol.session.intake import Intake
from gotl_protocol.session.session import LinkTraits
from gotl_protocol.session.slots import Slots
from gotl_protocol.session.source import Source
from gotl_protocol.wire.frames import BadFrame

_LONGEST_SLEEP_MS = 1000.0
# Frames that have waited have others behind them, and share their reports and writes. A report covers 32.
_BEHIND_MS, _FRAMES_PER_PUMP = 2.0, 16


class Endpoint(Protocol):
    out: Output
    slots: Slots
    link: LinkTraits

    def on_leaving(self, token: int, now_ms: float) -> None: ...

    def on_done(self, token: int, on_air: bool, now_ms: float) -> None: ...

    def judge(self, now_ms: float) -> None: ...

    def poll(self, now_ms: float) -> float: ...

    def review(self, read_ms: float, now_ms: float) -> None: ...

    def on_app_gone(self, app: Hashable, now_ms: float) -> None: ...

    def close(self, now_ms: float) -> None: ...


def traits_of(link: Link) -> LinkTraits:
    return LinkTraits(
        link.max_frame_bytes, link.overhead_bytes, link.contended, link.half_duplex, link.reports_done
    )


def has_left(app: Hashable) -> bool:
    return not isinstance(app, Connection) or app.has_left()


class Exchange(ABC):
    def __init__(
        self, link: Link, endpoint: Endpoint, desk: Desk, rows: Tap[SensorRow | Arrival | Control]
    ) -> None:
        self.link = link
        self.desk = desk
        self.rows = rows
        self.bad_frames: Counter[str] = Counter()
        self._endpoint = endpoint
        self._unpumped = 0
        self._waker: asyncio.TimerHandle | None = None
        self._wake_ms = math.inf

    @abstractmethod
    def route(self, request: dict[str, Any], now_ms: float) -> tuple[Intake, Source]: ...

    @abstractmethod
    def take_frame(self, frame: bytes, peer: Hashable, now_ms: float, waited_ms: float) -> None: ...

    @abstractmethod
    def on_notice(self, event: str, fields: dict[str, Any]) -> None: ...

    def on_app_gone(self, app: Hashable, now_ms: float) -> None:
        self._endpoint.on_app_gone(app, now_ms)

    def on_frame(self, frame: bytes, peer: Hashable, waited_ms: float = 0.0) -> None:
        try:
            self.take_frame(frame, peer, clock_ms(), waited_ms)
        except BadFrame as error:
            self.bad_frames[str(error)] += 1
        self._unpumped += 1
        if waited_ms < _BEHIND_MS or self._unpumped == _FRAMES_PER_PUMP:
            self.pump()
        elif self._unpumped == 1:
            asyncio.get_running_loop().call_soon(self.pump)

    def on_done(self, token: int, on_air: bool) -> None:
        self._endpoint.on_done(token, on_air, clock_ms())
        self.pump()

    def judge(self) -> None:
        self._endpoint.judge(clock_ms())

    def pump(self, late: bool = False) -> None:
        if self._endpoint.out.events:
            self._hand_out()  # a sample need not wait for its report to be made
        now_ms, self._unpumped = clock_ms(), 0
        # More may be waiting in other sockets, and only the newest of each loop is to be sent.
        due_ms = now_ms if late else self._endpoint.poll(now_ms)
        self._hand_out()
        # Each frame moves the deadline later. The timer is left alone then, and looks again when it fires.
        if due_ms < self._wake_ms:
            if self._waker is not None:
                self._waker.cancel()
            self._wake_ms = due_ms
            # uvloop's timers count whole milliseconds, and one of zero would spin until the deadline.
            delay_s = math.ceil(min(max(due_ms - now_ms, 1.0), _LONGEST_SLEEP_MS)) / 1000
            self._waker = asyncio.get_running_loop().call_later(delay_s, self._wake)

    def _hand_out(self) -> None:
        out = self._endpoint.out
        # Apps first, so that a command is with them, and has not expired, by the time that a report confirms it.
        if out.events:
            events, out.events = out.events, []
            items: list[Item] = []
            for event in events:
                if type(event) is Arrival or type(event) is Change:
                    items.append(event)
                elif isinstance(event, Notice):
                    self.on_notice(*event)
                elif isinstance(event, Receipt):
                    # Its line may still be waiting for the reply.
                    asyncio.get_running_loop().call_soon(self.desk.tell, event)
            self.desk.subscribers.take(items)
            if self.rows:
                for event in events:
                    if isinstance(event, Arrival):
                        self.rows.offer(event)
        if out.frames:
            frames, out.frames = out.frames, []
            for data, token, peer in frames:
                self._endpoint.on_leaving(token, clock_ms())
                if not self.link.send(data, token, peer):
                    self._endpoint.on_done(token, False, clock_ms())

    def _wake(self) -> None:
        self._wake_ms = math.inf
        self.pump()
