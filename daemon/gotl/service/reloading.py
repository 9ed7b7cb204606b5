"""Reloads of the settings, one at a time, and what systemd, the log and the apps that asked are told of each."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable

from gotl.apps.connection import Connection
from gotl.apps.requests import json_line
from gotl.monitoring.events import Report
from gotl.runtime import systemd
from gotl_protocol.errors import GotlError


class Reloader:
    def __init__(self, reload: Callable[[], Awaitable[list[str]]], report: Report) -> None:
        """`reload` gives the keys whose change takes a restart."""
        self.wanted = asyncio.Event()
        self.notes: list[str] = []
        """For the status."""
        self._reload = reload
        self._report = report
        self._askers: Counter[Connection] = Counter()

    def ask(self, connection: Connection) -> None:
        """The answer follows a reload that begins after this, so it covers the files as they are now."""
        self._askers[connection] += 1
        self.wanted.set()
        connection.listens = True

    async def run(self) -> None:
        while await self.wanted.wait():
            self.wanted.clear()
            askers, self._askers = self._askers, Counter()
            systemd.notify(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
            answer = await self._attempt()
            systemd.notify("READY=1")
            for connection in askers.elements():
                connection.write(json_line(answer))

    async def _attempt(self) -> dict[str, object]:
        try:
            fixed = await self._reload()
        except Exception as error:  # a user's policy class can raise anything
            text = str(error) if isinstance(error, GotlError) else repr(error)
            self.notes = [f"the last reload failed, so the settings before it apply: {text}"]
            self._report("reload_failed", error=text)
            return {"error": text}
        self.notes = [f"a restart is needed for the change to {', '.join(fixed)}"] if fixed else []
        self._report("reloaded", restart_needed=fixed)
        return {"reloaded": True, "restart_needed": fixed}
