"""What the two daemons share: they join an endpoint to a link, the apps and the clock."""

import asyncio
import errno
import faulthandler
import gc
import math
import signal
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import AsyncExitStack
from itertools import islice
from typing import Any, Generic, Protocol, TypeVar

import uvloop

from gotl.apps.connection import Connection
from gotl.apps.desk import Desk
from gotl.apps.listener import claim
from gotl.apps.requests import json_line
from gotl.links.base import Link
from gotl.monitoring.findings import Census
from gotl.monitoring.logs import LogWriter, log
from gotl.monitoring.reporter import Reporter
from gotl.monitoring.survey import Keep, StatusLine
from gotl.runtime import systemd
from gotl.runtime.pulse import Pulse, clock_ms
from gotl.service.config import Config
from gotl_protocol.errors import GotlError
from gotl_protocol.records.trace import Arrival, Control, SensorRow, Tap
from gotl_protocol.session.events import Change, Notice, Output
from gotl_protocol.session.intake import Intake
from gotl_protocol.session.samples import SampleError
from gotl_protocol.session.session import LinkTraits
from gotl_protocol.session.slots import Slots
from gotl_protocol.wire.frames import BadFrame
from gotl_protocol.wire.values import LoopId

STALL_MS = 500.0
REVIEW_MS = 40.0
_SWEEP_MS = 1000.0
_DRAIN_S = 0.05
_LOOPS_PER_TURN = 64  # of a status, so that one of thousands holds up no sample
_MOST_SKIPPED_TICKS = 3
# Frames that have waited have others behind them, and share their reports and writes. A report covers 32.
_BEHIND_MS, _FRAMES_PER_PUMP = 2.0, 16
_LOOPS_PER_FREEZE = 500
_OBJECTS_PER_COLLECTION = 5000  # more than the lines of a turn make, which are gone again by its end

Loaded = TypeVar("Loaded")


class Extension(Protocol):
    """Runs on the event loop beside a service: started before any app can connect, closed after the last."""

    name: str

    async def start(self) -> None:
        """Must not wait for the network. A `GotlError` stops start-up."""

    def status(self) -> dict[str, Any]:
        """Appears in the status under `name`. Its "notes" and "problems" are shown to the operator."""

    async def close(self) -> None: ...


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


class Service(ABC, Generic[Config, Loaded]):
    role: str
    streams: bool
    usage: str
    """For an app whose line is none that this daemon takes."""
    reloadable: frozenset[str] = frozenset(
        ("key_file", "log_level", "summary_s", "stale_after", "max_delay_ms")
    )
    config: Config

    def __init__(
        self,
        read_config: Callable[[], Config],
        config: Config,
        link: Link,
        endpoint: Endpoint,
        rows: Tap[SensorRow | Arrival | Control],
    ) -> None:
        self._read_config: Callable[[], Config] = read_config
        self.config = config
        self.link = link
        self.rows = rows
        self.extensions: list[Extension] = []
        self.bad_frames: Counter[str] = Counter()
        self._endpoint = endpoint
        self._pulse = Pulse(self._on_tick)
        self.desk = Desk(config.socket, self, endpoint.slots, self._pulse, config.max_apps)
        state = systemd.unit_state_dir()
        self.reporter = Reporter(self.role, config.incident_dir or (state and state / "incidents"))
        self.report = self.reporter.report
        if self.reporter.incidents is not None:
            rows.append(self.reporter.incidents.take)
        self._reload_wanted = asyncio.Event()
        self._reload_askers: Counter[Connection] = Counter()
        self._reload_notes: list[str] = []
        self.status_line: Callable[[], bytes | None] = StatusLine(self.survey).advance
        self._skipped_ticks = self._frozen_loops = self._unpumped = 0
        self._watchdog_ms = self._swept_ms = self._reviewed_ms = -math.inf
        self._watchdog_every_ms = systemd.watchdog_every_ms()
        self._waker: asyncio.TimerHandle | None = None
        self._wake_ms = math.inf

    @staticmethod
    @abstractmethod
    def load(config: Config) -> Loaded:
        """Read and check every file that `config` names. It changes nothing, and may run in a thread."""

    @abstractmethod
    def apply(self, loaded: Loaded) -> None: ...

    @abstractmethod
    def route(self, request: dict[str, Any], now_ms: float) -> tuple[Intake, LoopId]: ...

    @abstractmethod
    def take_frame(self, frame: bytes, peer: Hashable, now_ms: float, waited_ms: float) -> None: ...

    @abstractmethod
    def describe(self, now_ms: float) -> dict[str, Any]:
        """The status's "problems" and "notes", an iterator of its "loops", and whatever else is its own."""

    @abstractmethod
    def summaries(self, now_ms: float) -> list[Callable[[], dict[str, Any]]]:
        """For each loop that has one, a call that gives its figures since the last."""

    def review(self, now_ms: float) -> None:
        return

    def review_every_ms(self) -> float:
        return REVIEW_MS

    def count_loops(self) -> int:
        return len(self._endpoint.slots)

    async def await_peer(self) -> None:
        return

    def on_notice(self, event: str, fields: dict[str, Any]) -> None:
        self.report(event, **fields)

    def on_request(self, connection: Connection, request: dict[str, Any]) -> None:
        if request.get("reload"):
            # The answer follows a reload that begins after this, so it covers the files as they are now.
            self._reload_askers[connection] += 1
            self._reload_wanted.set()
            connection.listens = True
        elif "subscribe" not in request:
            raise SampleError(self.usage)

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

    def on_link(self, up: bool, detail: str) -> None:
        self.report("link_up" if up else "link_down", detail=detail)
        systemd.notify(f"STATUS=link {'up' if up else 'down'}: {' '.join(detail.split())}")
        self._endpoint.link = traits_of(self.link)

    def judge(self) -> None:
        self._endpoint.judge(clock_ms())

    def pump(self, late: bool = False) -> None:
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
            delay_s = math.ceil(min(max(due_ms - now_ms, 1.0), _SWEEP_MS)) / 1000
            self._waker = asyncio.get_running_loop().call_later(delay_s, self._wake)

    def run(self) -> None:
        """Serve until SIGTERM or SIGINT."""
        faulthandler.enable()  # the watchdog's SIGABRT then shows where the daemon stood
        self._logs = LogWriter(self.config.log_level)
        try:
            with claim(self.config.socket):
                uvloop.run(self._serve())
        finally:
            self._logs.close()

    def survey(self, keep: Keep) -> Iterator[dict[str, Any] | None]:
        """None after each few loops, and at last the status. Its "loops" are what `keep` makes of them."""
        own, census, kept = self.describe(clock_ms()), Census(), []
        while loops := list(islice(own["loops"], _LOOPS_PER_TURN)):
            for loop in loops:
                census.add(loop)
            kept += keep(loops)
            if len(loops) == _LOOPS_PER_TURN:
                yield None
        own["loops"] = kept
        own["notes"] += self._reload_notes
        extra = {extension.name: extension.status() for extension in self.extensions}
        link, totals = self.link.describe(), self._totals()
        yield self.reporter.status(link, own, census, totals, extra, self.desk.shed_ms, clock_ms())

    def _hand_out(self) -> None:
        out, subscribers = self._endpoint.out, self.desk.subscribers
        # Apps first, so that a command is with them, and has not expired, by the time that a report confirms it.
        if out.events:
            events, out.events = out.events, []
            for event in events:
                if isinstance(event, (Arrival, Change)):
                    subscribers.take(event)
                elif isinstance(event, Notice):
                    self.on_notice(*event)
                else:
                    # Its line may still be waiting for the reply.
                    asyncio.get_running_loop().call_soon(self.desk.tell, event)
            subscribers.flush()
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

    def _totals(self) -> dict[str, Any]:
        apps = self.desk.socket
        return {
            "apps": {"connected": len(apps.connections), **apps.counts},
            "bad_frames": dict(self.bad_frames),
            "stalls": self.reporter.stalls,
            "log_lines_dropped": self._logs.dropped + self._logs.suppressed,
        }

    async def _serve(self) -> None:
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(_log_fault)
        stop = asyncio.Event()
        for number, event in (
            (signal.SIGTERM, stop),
            (signal.SIGINT, stop),
            (signal.SIGHUP, self._reload_wanted),
        ):
            loop.add_signal_handler(number, event.set)
        async with AsyncExitStack() as stack:
            if (incidents := self.reporter.incidents) is not None:
                incidents.open()
                stack.push_async_callback(incidents.close)
            for extension in self.extensions:
                await extension.start()
                stack.push_async_callback(extension.close)
            # What start-up allocated lives for good; without this, each full collection pauses to walk it.
            gc.freeze()
            gc.set_threshold(_OBJECTS_PER_COLLECTION)
            await self.link.start(self)
            stack.push_async_callback(self.link.close)
            self._pulse.start()
            await self.await_peer()
            self.desk.socket.open(self.config.socket_group)
            stack.callback(self.desk.socket.close)
            self.report("started", role=self.role, socket=str(self.config.socket), link=self.config.link)
            systemd.notify("READY=1")
            reloading = asyncio.create_task(self._keep_reloading())
            await stop.wait()
            systemd.notify("STOPPING=1")
            reloading.cancel()
            await self._finish()
        self.report("stopped", role=self.role)

    async def _finish(self) -> None:
        self._pulse.stop()
        self.desk.socket.stop_reading()
        self._summarise(clock_ms())
        self.reporter.log_summaries(None)
        self._endpoint.close(clock_ms())
        self._endpoint.out.events += [Change(key, "daemon_stopped") for key in self._endpoint.slots]
        self._hand_out()
        self.reporter.log_more_loops(clock_ms())
        # Closing a port discards what it has not yet written.
        await asyncio.sleep(_DRAIN_S if self.link.reports_done or self.link.half_duplex else 0)

    def _on_tick(self, now_ms: float, gap_ms: float) -> None:
        if gap_ms > STALL_MS:
            self.reporter.stalls += 1
            self.report("stalled", stalled_ms=round(gap_ms))
        # After a pause, what has piled up is read first. But under overload every tick is late.
        if gap_ms > REVIEW_MS and self._skipped_ticks < _MOST_SKIPPED_TICKS:
            self._skipped_ticks += 1
            return
        if now_ms - self._reviewed_ms < self.review_every_ms():
            return
        self._reviewed_ms, self._skipped_ticks = now_ms, 0
        self._endpoint.review(self.desk.read_ms, now_ms)
        self.review(now_ms)
        self.pump()
        if (loops := self.count_loops()) > self._frozen_loops + _LOOPS_PER_FREEZE:
            # Loops live on too. A collection that walked 10,000 would hold up every sample for 0.1 s.
            self._frozen_loops = loops
            gc.freeze()
        self.desk.subscribers.review(now_ms)
        if now_ms - self._watchdog_ms >= self._watchdog_every_ms:
            self._watchdog_ms = now_ms
            systemd.notify("WATCHDOG=1")
        if now_ms - self._swept_ms >= _SWEEP_MS:
            self._swept_ms = now_ms
            self.desk.socket.sweep()
        if now_ms - self.reporter.summarised_ms >= self.config.summary_s * 1000:
            self._summarise(now_ms)
        self.reporter.review(now_ms)

    def _summarise(self, now_ms: float) -> None:
        link = self.link.describe()
        self.reporter.begin_summary(self.summaries(now_ms), now_ms)
        self.report("totals", link=link["state"], link_drops=link["drops"], **self._totals())

    async def _keep_reloading(self) -> None:
        while await self._reload_wanted.wait():
            self._reload_wanted.clear()
            askers, self._reload_askers = self._reload_askers, Counter()
            systemd.notify(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
            answer = await self._reload()
            systemd.notify("READY=1")
            for connection in askers.elements():
                connection.write(json_line(answer))

    async def _reload(self) -> dict[str, object]:
        try:
            config, fixed, loaded = await asyncio.to_thread(self._read_again)
            self.apply(loaded)
        except Exception as error:  # a user's policy class can raise anything
            text = str(error) if isinstance(error, GotlError) else repr(error)
            self._reload_notes = [f"the last reload failed, so the settings before it apply: {text}"]
            self.report("reload_failed", error=text)
            return {"error": text}
        self.config, self._logs.level = config, config.log_level
        self._reload_notes = [f"a restart is needed for the change to {', '.join(fixed)}"] if fixed else []
        self.pump()
        self.report("reloaded", restart_needed=fixed)
        return {"reloaded": True, "restart_needed": fixed}

    def _read_again(self) -> tuple[Config, list[str], Loaded]:
        new = self._read_config()
        changed = [name for name, value in new if value != getattr(self.config, name)]
        config = self.config.model_copy(update={n: getattr(new, n) for n in changed if n in self.reloadable})
        return config, [name for name in changed if name not in self.reloadable], self.load(config)


def _log_fault(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # aiomqtt asks for its socket to be watched a turn late, by when a dying broker may have closed it.
    if "add_writer" in context["message"] and getattr(context.get("exception"), "errno", None) == errno.EBADF:
        return
    log.error("internal_error", detail=context["message"], exc_info=context.get("exception"))
