"""Saves the samples around an outage or a guard trip, in a folder that never grows past its bounds."""

import asyncio
from collections import defaultdict, deque
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from gotl.apps.connection import json_line
from gotl.runtime.files import write_atomic
from gotl_protocol.errors import GotlError
from gotl_protocol.records.trace import Arrival, Control, SensorRow
from gotl_protocol.wire.host import Report

FORMAT = 1
MAX_FILES = 100
MAX_BYTES = 32 * 2**20
ROWS_EACH_SIDE = 500
_ROWS_IN_MEMORY = 100_000  # over all loops
_CAPTURE_MS = 5000.0  # longer than a sensor holds a row back
_MAX_CAPTURES = 16

Row = SensorRow | Arrival | Control


@dataclass(slots=True)
class _Capture:
    event: str
    fields: dict[str, object]
    time_ms: float
    before: deque[Row]
    after: list[Row] = field(default_factory=list)
    when: datetime = field(default_factory=lambda: datetime.now(UTC))


class Incidents:
    def __init__(self, folder: Path, role: str, report: Report) -> None:
        self._folder = folder
        self._role = role
        self._report = report
        self._recent: defaultdict[int, deque[Row]] = defaultdict(deque)
        self._captures: dict[Any, _Capture] = {}
        self._saving: asyncio.Task[None] | None = None

    def open(self) -> None:
        try:
            self._folder.mkdir(0o750, parents=True, exist_ok=True)
        except OSError as error:
            # A full or read-only disk is no reason to leave a plant without its samples.
            self._report("incident_failed", error=f"cannot make {self._folder}: {error.strerror}")

    def take(self, row: Row) -> None:
        recent = self._recent[row.loop]
        recent.append(row)
        while len(recent) > ROWS_EACH_SIDE or len(recent) * len(self._recent) > _ROWS_IN_MEMORY:
            recent.popleft()
        capture = self._captures.get(row.loop)
        if capture is None:
            return
        if row.time_ms < capture.time_ms:
            capture.before.append(row)
        elif len(capture.after) < ROWS_EACH_SIDE:
            capture.after.append(row)

    def begin(self, event: str, fields: dict[str, Any], now_ms: float) -> None:
        loop = fields["loop"]
        if loop not in self._captures and len(self._captures) < _MAX_CAPTURES:
            self._captures[loop] = _Capture(event, fields, now_ms, deque(self._recent[loop], ROWS_EACH_SIDE))

    def review(self, now_ms: float) -> None:
        if self._captures and (self._saving is None or self._saving.done()):
            self._saving = asyncio.create_task(self._save_older(now_ms - _CAPTURE_MS))

    async def close(self) -> None:
        if self._saving is not None:
            await self._saving
        await self._save_older(float("inf"))

    async def _save_older(self, time_ms: float) -> None:
        for loop in [loop for loop, capture in self._captures.items() if capture.time_ms <= time_ms]:
            try:
                path = await asyncio.to_thread(self._save, loop, self._captures.pop(loop))
            except (OSError, GotlError) as error:
                self._report("incident_failed", loop=loop, error=str(error))
            else:
                self._report("incident_saved", loop=loop, file=str(path))

    def _save(self, loop: int, capture: _Capture) -> Path:
        data = json_line(
            {
                "format": FORMAT,
                "role": self._role,
                "event": capture.event,
                **capture.fields,
                "timestamp": capture.when,
                "time_ms": capture.time_ms,
                "rows": [*capture.before, *capture.after],
            }
        )
        self._folder.mkdir(0o750, parents=True, exist_ok=True)
        size = len(data)
        for count, old in enumerate(sorted(self._folder.glob("incident-*.json"), reverse=True), 2):
            size += old.stat().st_size
            if count > MAX_FILES or size > MAX_BYTES:
                old.unlink(missing_ok=True)
        path = (
            self._folder / f"incident-{capture.when:%Y%m%dT%H%M%S}Z-{self._role}-{loop}-{capture.event}.json"
        )
        write_atomic(path, data, 0o640)
        return path
