"""Saves the samples around an outage or a guard trip, in a folder that never grows past its bounds."""

import asyncio
import re
import zlib
from collections import defaultdict, deque
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

from gotl.apps.requests import json_line
from gotl.monitoring.events import Report
from gotl.runtime.files import write_atomic
from gotl_protocol.errors import GotlError
from gotl_protocol.records.trace import Arrival, Control, SensorRow
from gotl_protocol.session.events import LoopKey, named

FORMAT = 1
MAX_FILES = 100
MAX_BYTES = 32 * 2**20
ROWS_EACH_SIDE = 500
_ROWS_IN_MEMORY = 100_000  # over all loops
_CAPTURE_MS = 5000.0  # longer than a sensor holds a row back
_MAX_CAPTURES = 16
_MAX_LOOPS = 20_000
_NAME_CHARACTERS = 60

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
        self._recent: defaultdict[LoopKey, deque[Row]] = defaultdict(deque)
        self._captures: dict[LoopKey, _Capture] = {}
        self._saving: asyncio.Task[None] | None = None

    def open(self) -> None:
        try:
            self._folder.mkdir(0o750, parents=True, exist_ok=True)
        except OSError as error:
            # A full or read-only disk is no reason to leave a plant without its samples.
            self._report("incident_failed", error=f"cannot make {self._folder}: {error.strerror}")

    def take(self, row: Row) -> None:
        key = getattr(row, "gateway", None), row.loop
        if key not in self._recent and len(self._recent) >= _MAX_LOOPS:
            del self._recent[next(iter(self._recent))]
        recent = self._recent[key]
        recent.append(row)
        while len(recent) > ROWS_EACH_SIDE or len(recent) * len(self._recent) > _ROWS_IN_MEMORY:
            recent.popleft()
        capture = self._captures.get(key)
        if capture is None:
            return
        if row.time_ms < capture.time_ms:
            capture.before.append(row)
        elif len(capture.after) < ROWS_EACH_SIDE:
            capture.after.append(row)

    def begin(self, event: str, fields: dict[str, Any], now_ms: float) -> None:
        """An event of the link as a whole is captured for its first few loops."""
        keys = (
            [(fields.get("from"), fields["loop"])]
            if "loop" in fields
            else islice(self._recent, _MAX_CAPTURES)
        )
        for key in keys:
            if key not in self._captures and len(self._captures) < _MAX_CAPTURES:
                before = deque(self._recent.get(key, ()), ROWS_EACH_SIDE)
                self._captures[key] = _Capture(event, fields | named(key), now_ms, before)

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
                self._report("incident_failed", **named(loop), error=str(error))
            else:
                self._report("incident_saved", **named(loop), file=str(path))

    def _save(self, loop: LoopKey, capture: _Capture) -> Path:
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
        name = str(loop[1])
        if isinstance(loop[1], str):
            # The hash tells apart names that differ only in what a file's name cannot hold.
            name = f"{re.sub(r'[^A-Za-z0-9]', '_', name)[:_NAME_CHARACTERS]}.{zlib.crc32(repr(loop).encode()):08x}"
        path = (
            self._folder / f"incident-{capture.when:%Y%m%dT%H%M%S}Z-{self._role}-{name}-{capture.event}.json"
        )
        write_atomic(path, data, 0o640)
        return path
