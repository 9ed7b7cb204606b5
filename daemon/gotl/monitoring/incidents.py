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

from gotl.apps.requests import json_line, weight_bytes
from gotl.monitoring.events import Report
from gotl.runtime.files import write_atomic
from gotl_protocol.errors import GotlError
from gotl_protocol.records.trace import Arrival, Control, SensorRow
from gotl_protocol.session.events import LoopKey, named

FORMAT = 1
MAX_FILES = 100
MAX_BYTES = 32 * 2**20
ROWS_EACH_SIDE = 500
_BYTES_IN_MEMORY = 12 * 2**20  # over all loops, counted as lines: about 100,000 plain rows
_BYTES_EACH_SIDE = 2**20
_CAPTURE_MS = 5000.0  # longer than a sensor holds a row back
_MAX_CAPTURES = 16
_MAX_LOOPS = 20_000
_NAME_CHARACTERS = 60

Row = SensorRow | Arrival | Control


@dataclass(slots=True)
class _Rows:
    """The newest rows, within a count and a size."""

    held: deque[tuple[Row, int]] = field(default_factory=deque)
    size_bytes: int = 0

    def add(self, row: Row, size_bytes: int, most_bytes: float = _BYTES_EACH_SIDE) -> None:
        self.held.append((row, size_bytes))
        self.size_bytes += size_bytes
        while len(self.held) > ROWS_EACH_SIDE or (self.size_bytes > most_bytes and len(self.held) > 1):
            self.size_bytes -= self.held.popleft()[1]


@dataclass(slots=True)
class _Capture:
    event: str
    fields: dict[str, object]
    time_ms: float
    before: _Rows
    after: _Rows = field(default_factory=_Rows)
    when: datetime = field(default_factory=lambda: datetime.now(UTC))


class Incidents:
    def __init__(self, folder: Path, role: str, report: Report) -> None:
        self._folder = folder
        self._role = role
        self._report = report
        self._recent: defaultdict[LoopKey, _Rows] = defaultdict(_Rows)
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
        size_bytes = weight_bytes(row.u, None) if isinstance(row, Control) else weight_bytes(row.x, row.value)
        self._recent[key].add(row, size_bytes, min(_BYTES_EACH_SIDE, _BYTES_IN_MEMORY / len(self._recent)))
        capture = self._captures.get(key)
        if capture is None:
            return
        if row.time_ms < capture.time_ms:
            capture.before.add(row, size_bytes)
        elif (
            len(capture.after.held) < ROWS_EACH_SIDE
            and capture.after.size_bytes + size_bytes < _BYTES_EACH_SIDE
        ):
            capture.after.add(row, size_bytes)

    def begin(self, event: str, fields: dict[str, Any], now_ms: float) -> None:
        """An event of the link as a whole is captured for its first few loops."""
        loop = fields.get("loop")
        keys = islice(self._recent, _MAX_CAPTURES) if loop is None else [(fields.get("from"), loop)]
        for key in keys:
            if key not in self._captures and len(self._captures) < _MAX_CAPTURES:
                recent = self._recent.get(key, _Rows())
                before = _Rows(recent.held.copy(), recent.size_bytes)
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
                "rows": [row for row, _ in (*capture.before.held, *capture.after.held)],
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
