"""What the two daemons share: their life from start to stop, the reviews on each tick, and the status."""

import asyncio
import errno
import faulthandler
import gc
import math
import signal
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack
from itertools import islice
from typing import Any, Generic, Protocol, TypeVar

import uvloop

from gotl.apps.connection import Connection
from gotl.apps.desk import Desk
from gotl.apps.listener import claim
from gotl.links.base import Link
from gotl.monitoring.findings import Census
from gotl.monitoring.logs import LogWriter, log
from gotl.monitoring.reporter import Reporter
from gotl.monitoring.survey import Keep, StatusLine
from gotl.runtime import systemd
from gotl.runtime.clock import clock_ms
from gotl.runtime.pulse import Pulse
from gotl.service.config import Config
from gotl.service.exchange import Endpoint, Exchange, traits_of
from gotl.service.reloading import Reloader
from gotl_protocol.records.trace import Arrival, Control, SensorRow, Tap
from gotl_protocol.session.events import Change
from gotl_protocol.session.samples import SampleError

STALL_MS = 500.0
REVIEW_MS = 40.0
_SWEEP_MS = 1000.0
_DRAIN_S = 0.05
_LOOPS_PER_TURN = 64  # of a status, so that one of thousands holds up no sample
_MOST_SKIPPED_TICKS = 3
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


class Service(Exchange, Generic[Config, Loaded]):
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
        self._pulse = Pulse(self._on_tick)
        desk = Desk(config.socket, self, endpoint.slots, self._pulse, config.max_apps)
        super().__init__(link, endpoint, desk, rows)
        self.config = config
        self._read_config: Callable[[], Config] = read_config
        self.extensions: list[Extension] = []
        state = systemd.unit_state_dir()
        self.reporter = Reporter(self.role, config.incident_dir or (state and state / "incidents"))
        self.report = self.reporter.report
        if self.reporter.incidents is not None:
            rows.append(self.reporter.incidents.take)
        self._reloader = Reloader(self._reload, self.report)
        self.status_line: Callable[[], bytes | None] = StatusLine(self.survey).advance
        self._skipped_ticks = self._frozen_loops = 0
        self._watchdog_ms = self._swept_ms = self._reviewed_ms = -math.inf
        self._watchdog_every_ms = systemd.watchdog_every_ms()

    @staticmethod
    @abstractmethod
    def load(config: Config) -> Loaded:
        """Read and check every file that `config` names. It changes nothing, and may run in a thread."""

    @abstractmethod
    def apply(self, loaded: Loaded) -> None: ...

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

    def on_request(self, connection: Connection, request: dict[str, Any]) -> None:
        if request.get("reload"):
            self._reloader.ask(connection)
        elif "subscribe" not in request:
            raise SampleError(self.usage)

    def on_link(self, up: bool, detail: str) -> None:
        self.report("link_up" if up else "link_down", detail=detail)
        systemd.notify(f"STATUS=link {'up' if up else 'down'}: {' '.join(detail.split())}")
        self._endpoint.link = traits_of(self.link)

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
        own["notes"] += self._reloader.notes
        extra = {extension.name: extension.status() for extension in self.extensions}
        link, totals = self.link.describe(), self._totals()
        yield self.reporter.status(link, own, census, totals, extra, self.desk.shed_ms, clock_ms())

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
        loop.add_signal_handler(signal.SIGTERM, stop.set)
        loop.add_signal_handler(signal.SIGINT, stop.set)
        loop.add_signal_handler(signal.SIGHUP, self._reloader.wanted.set)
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
            reloading = asyncio.create_task(self._reloader.run())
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

    async def _reload(self) -> list[str]:
        """Returns the keys whose change takes a restart."""
        config, fixed, loaded = await asyncio.to_thread(self._read_again)
        self.apply(loaded)
        self.config, self._logs.level = config, config.log_level
        self.pump()
        return fixed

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
