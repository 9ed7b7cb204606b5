"""What the two daemons share: start and stop, signals, the tick, reload, and status."""

import asyncio
import faulthandler
import gc
import math
import os
import signal
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import AsyncExitStack
from itertools import islice
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import uvloop

from gotl.apps.connection import Connection, json_line
from gotl.apps.listener import AppSocket, claim
from gotl.links.dispatch import open_link
from gotl.monitoring.events import EVENTS, INCIDENTS
from gotl.monitoring.incidents import Incidents
from gotl.monitoring.logs import LogWriter, log
from gotl.runtime import systemd
from gotl.runtime.config import Config
from gotl.status import STATUS_VERSION
from gotl_protocol.errors import GotlError

TICK_S = 0.1
_DRAIN_S = 0.05
STALL_MS = 500.0
_SWEEP_MS = 1000.0
_STRANGER_QUIET_MS = 10_000.0
_SUMMARIES_PER_TICK = 100  # a thousand at once would overflow the link's buffer
_STATUS_SHARE = 20  # building status takes at most one part in this many of the daemon's time

Loaded = TypeVar("Loaded")


def clock_ms() -> float:
    return time.monotonic() * 1000


class Extension(Protocol):
    """Runs on the event loop beside a service: started before any app can connect, closed after the last."""

    name: str

    async def start(self) -> None:
        """Must not wait for the network. A `GotlError` stops start-up."""

    def status(self) -> dict[str, Any]:
        """Appears in the status under `name`. The strings in a "notes" list are shown to the operator."""

    async def close(self) -> None: ...


class Service(ABC, Generic[Config, Loaded]):
    role: str
    streams: bool
    reloadable: frozenset[str] = frozenset(("key_file", "log_level", "summary_s"))
    config: Config

    def __init__(self, read_config: Callable[[], Config], first_loop: Callable[[Config], int | None]) -> None:
        self._read_config: Callable[[], Config] = read_config
        self.config = read_config()
        self.link = open_link(self.config.link, first_loop(self.config))
        self.apps = AppSocket(self.config.socket, self, self.config.max_apps)
        self.extensions: list[Extension] = []
        self.bad_frames: Counter[str] = Counter()
        self.stalls = 0
        self.stranger: tuple[float, dict[str, object]] | None = None
        """When a HELLO under an unknown key last came, and its loop and key id."""
        self.started_ms = clock_ms()
        self.ticked_ms = math.inf
        self._unlogged: Iterator[dict[str, Any]] = iter(())
        self._reload_wanted = asyncio.Event()
        self._reload_askers: Counter[Connection] = Counter()
        self._reload_error = ""
        self._restart_needed: list[str] = []
        self._status_line = b""
        self._status_until_ms = self._watchdog_ms = self._swept_ms = self._stranger_told_ms = -math.inf
        self._summarised_ms = self.started_ms
        self._watchdog_every_ms = systemd.watchdog_every_ms()
        state = os.environ.get("STATE_DIRECTORY", "").partition(":")[0]
        folder = self.config.incident_dir or (Path(state, "incidents") if state else None)
        self.incidents = Incidents(folder, self.role, self.report) if folder else None

    @staticmethod
    @abstractmethod
    def load(config: Config) -> Loaded:
        """Read and check every file that `config` names. It changes nothing, and may run in a thread."""

    @abstractmethod
    def apply(self, loaded: Loaded) -> None: ...

    @abstractmethod
    def review(self, now_ms: float) -> None: ...

    @abstractmethod
    def on_stall(self, since_ms: float, now_ms: float) -> None: ...

    @abstractmethod
    def describe_loops(self, now_ms: float) -> list[dict[str, Any]]: ...

    @abstractmethod
    def summarise(self) -> Iterator[dict[str, Any]]:
        """Each loop's figures since its last summary, taken as the iterator advances."""

    @abstractmethod
    def finish(self, now_ms: float) -> None: ...

    @abstractmethod
    def on_frame(self, frame: bytes, peer: Hashable) -> None: ...

    @abstractmethod
    def on_line(self, connection: Connection, line: bytes) -> bool: ...

    def on_done(self, loop: int, on_air: bool) -> None:
        return

    def on_open(self, connection: Connection) -> None:
        return

    def on_drained(self, connection: Connection) -> None:
        return

    def on_close(self, connection: Connection) -> None:
        del self.apps.connections[connection]
        self._reload_askers.pop(connection, None)

    def on_link(self, up: bool, detail: str) -> None:
        self.report("link_up" if up else "link_down", detail=detail)
        systemd.notify(f"STATUS=link {'up' if up else 'down'}: {' '.join(detail.split())}")

    def run(self) -> None:
        """Serve until SIGTERM or SIGINT."""
        faulthandler.enable()  # the watchdog's SIGABRT then shows where the daemon stood
        self._logs = LogWriter(self.config.log_level)
        try:
            with claim(self.config.socket):
                uvloop.run(self._serve())
        finally:
            self._logs.close()

    def now(self) -> float:
        """The time in ms. Whatever wakes the daemon first after a stall finds out about it here."""
        now_ms = time.monotonic() * 1000
        if now_ms - self.ticked_ms > STALL_MS:
            since_ms, self.ticked_ms = self.ticked_ms, now_ms
            self.stalls += 1
            self.report("stalled", stalled_ms=round(now_ms - since_ms))
            self.on_stall(since_ms, now_ms)
        return now_ms

    def report(self, event: str, **fields: object) -> None:
        if event == "unknown_key":
            # Anyone can cause this one, under any loop id.
            now_ms = clock_ms()
            self.stranger = now_ms, fields
            if now_ms - self._stranger_told_ms < _STRANGER_QUIET_MS:
                return
            self._stranger_told_ms = now_ms
        getattr(log, EVENTS[event])(event, **fields)
        if self.incidents is not None and event in INCIDENTS:
            self.incidents.begin(event, fields, clock_ms())

    def status(self) -> dict[str, Any]:
        now_ms = self.now()
        link, loops = self.link.describe(), self.describe_loops(now_ms)
        extra = {extension.name: extension.status() for extension in self.extensions}
        problems = [] if link["up"] else [f"the link is down: {link['detail']}"]
        problems += [f"loop {loop['loop']}: {text}" for loop in loops for text in loop["problems"]]
        notes = [f"loop {loop['loop']}: {text}" for loop in loops for text in loop["notes"]]
        notes += [text for each in extra.values() for text in each.get("notes", ())]
        if self.stranger and now_ms - self.stranger[0] < _STRANGER_QUIET_MS:
            text = (
                "a sensor of loop {loop} uses the key {key}, which is not accepted; copy the right key file"
            )
            (notes if loops else problems).append(text.format_map(self.stranger[1]))
        elif not loops:
            notes.append("no sensor has connected yet")
        if self._reload_error:
            notes.append(f"the last reload failed, so the settings before it apply: {self._reload_error}")
        if self._restart_needed:
            notes.append(f"a restart is needed for the change to {', '.join(self._restart_needed)}")
        return {
            "version": STATUS_VERSION,
            "role": self.role,
            "healthy": not problems,
            "problems": problems,
            "notes": notes,
            "pid": os.getpid(),
            "uptime_s": round((now_ms - self.started_ms) / 1000, 1),
            "link": link,
            **self._totals(),
            "loops": loops,
            **extra,
        }

    def write_status(self, connection: Connection) -> None:
        if (now_ms := clock_ms()) >= self._status_until_ms:
            began_s = time.thread_time()
            self._status_line = json_line(self.status())
            spent_ms = (time.thread_time() - began_s) * 1000
            self._status_until_ms = now_ms + _STATUS_SHARE * spent_ms if spent_ms > 1 else now_ms
        connection.write(self._status_line)

    def ask_reload(self, connection: Connection) -> None:
        """The answer follows a reload that begins after this call, so it covers the files as they are now."""
        self._reload_askers[connection] += 1
        self._reload_wanted.set()

    def _totals(self) -> dict[str, Any]:
        return {
            "apps": {"connected": len(self.apps.connections), **self.apps.counts},
            "bad_frames": dict(self.bad_frames),
            "stalls": self.stalls,
            "log_lines_dropped": self._logs.dropped + self._logs.suppressed,
        }

    async def _serve(self) -> None:
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(_log_fault)
        stop, hangup = asyncio.Event(), self._reload_wanted
        for number, event in ((signal.SIGTERM, stop), (signal.SIGINT, stop), (signal.SIGHUP, hangup)):
            loop.add_signal_handler(number, event.set)
        async with AsyncExitStack() as stack:
            if self.incidents is not None:
                self.incidents.open()
                stack.push_async_callback(self.incidents.close)
            for extension in self.extensions:
                await extension.start()
                stack.push_async_callback(extension.close)
            # What start-up allocated lives for good; without this, each full collection pauses to walk it.
            gc.freeze()
            self.apps.open(self.config.socket_group)
            stack.callback(self.apps.close)
            self.ticked_ms = clock_ms()
            await self.link.start(self)
            stack.push_async_callback(self.link.close)
            self.report("started", role=self.role, socket=str(self.config.socket), link=self.config.link)
            systemd.notify("READY=1")
            self._tick()
            reloading = asyncio.create_task(self._reload_on(hangup))
            await stop.wait()
            systemd.notify("STOPPING=1")
            reloading.cancel()
            self.finish(self.now())
            self._begin_summary(clock_ms())
            self._log_summaries(None)
            self._timer.cancel()
            if self.link.reports_done:
                await asyncio.sleep(_DRAIN_S)  # closing a port discards what it has not yet written
        self.report("stopped", role=self.role)

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(TICK_S, self._tick)
        now_ms = self.ticked_ms = self.now()
        self.review(now_ms)
        if now_ms - self._watchdog_ms >= self._watchdog_every_ms:
            self._watchdog_ms = now_ms
            systemd.notify("WATCHDOG=1")
        if now_ms - self._swept_ms >= _SWEEP_MS:
            self._swept_ms = now_ms
            self.apps.sweep()
            if self.incidents is not None:
                self.incidents.review(now_ms)
        if now_ms - self._summarised_ms >= self.config.summary_s * 1000:
            self._begin_summary(now_ms)
        self._log_summaries(_SUMMARIES_PER_TICK)

    def _log_summaries(self, most: int | None) -> None:
        for fields in islice(self._unlogged, most):
            self.report("summary", **fields)

    def _begin_summary(self, now_ms: float) -> None:
        self._log_summaries(None)
        period_s = round((now_ms - self._summarised_ms) / 1000, 1)
        self._summarised_ms = now_ms
        self._unlogged = (fields | {"period_s": period_s} for fields in self.summarise())
        link = self.link.describe()
        self.report("totals", link=link["state"], link_drops=link["drops"], **self._totals())

    async def _reload_on(self, hangup: asyncio.Event) -> None:
        while await hangup.wait():
            hangup.clear()
            askers, self._reload_askers = self._reload_askers, Counter()
            answer: dict[str, object]
            systemd.notify(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
            try:
                config, fixed, loaded = await asyncio.to_thread(self._read_again)
                self.apply(loaded)
            except Exception as error:  # a user's policy class can raise anything
                self._reload_error = str(error) if isinstance(error, GotlError) else repr(error)
                self.report("reload_failed", error=self._reload_error)
                answer = {"error": self._reload_error}
            else:
                self.config, self._restart_needed, self._reload_error = config, fixed, ""
                self._logs.level = config.log_level
                self.report("reloaded", restart_needed=fixed)
                answer = {"reloaded": True, "restart_needed": fixed}
            systemd.notify("READY=1")
            for connection in askers.elements():
                connection.write(json_line(answer))

    def _read_again(self) -> tuple[Config, list[str], Loaded]:
        new = self._read_config()
        changed = [name for name, value in new if value != getattr(self.config, name)]
        config = self.config.model_copy(update={n: getattr(new, n) for n in changed if n in self.reloadable})
        return config, [name for name in changed if name not in self.reloadable], self.load(config)


def _log_fault(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    log.error("internal_error", detail=context["message"], exc_info=context.get("exception"))
