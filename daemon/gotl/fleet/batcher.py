"""Gathers trace rows into batches, and hands each to a thread that may wait for the disk."""

import asyncio
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from gotl.monitoring.events import Report
from gotl_protocol.fleet.batch import BatchBuilder, BatchId, Origin, SettingsOf
from gotl_protocol.records.trace import Arrival, Control, SensorRow

_MAX_WAITING = 64

T = TypeVar("T")


class Batcher:
    def __init__(
        self,
        origin: Origin,
        settings_of: SettingsOf,
        every_s: float,
        keep: Callable[[bytes], object],
        report: Report,
        wake: asyncio.Event | None,
    ) -> None:
        """`keep` is called in the thread, and `wake` is set when it has returned."""
        self.counters = dict.fromkeys(("rows_written", "rows_dropped"), 0)
        self.problem = ""
        self._origin, self._settings_of, self._every_s = origin, settings_of, every_s
        self._keep, self._report, self._wake = keep, report, wake
        self._builder = BatchBuilder(settings_of)
        self._next = BatchId(os.urandom(8), 0)
        self._waiting = 0
        self._thread = ThreadPoolExecutor(1, "traces")
        self._timer = asyncio.get_running_loop().call_later(every_s, self._tick)

    def take(self, row: SensorRow | Arrival | Control) -> None:
        if not self._builder.add(row):
            self.counters["rows_dropped"] += 1
        elif self._builder.full:
            self._flush()

    def on_disk(self, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        """Run something in the same thread, after what is already waiting."""
        return asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    async def finish(self) -> None:
        self._timer.cancel()
        self._flush()
        await self.on_disk(lambda: None)

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._every_s, self._tick)
        self._flush()

    def _flush(self) -> None:
        if not self._builder.rows:
            return
        # A batch that is dropped still takes a number, so that the trainer sees the gap.
        builder, batch_id = self._builder, self._next
        self._builder, self._next = BatchBuilder(self._settings_of), batch_id._replace(seq=batch_id.seq + 1)
        if self._waiting >= _MAX_WAITING:
            self._lose(builder.rows, "the disk does not keep up")
            return
        self._waiting += 1
        epoch_ms = 1000 * (time.time() - time.monotonic())
        written = self.on_disk(lambda: self._keep(builder.encode(batch_id, self._origin, epoch_ms)))
        written.add_done_callback(lambda done: self._written(builder.rows, done))

    def _written(self, rows: int, done: asyncio.Future[object]) -> None:
        self._waiting -= 1
        try:
            done.result()
        except OSError as error:
            self._lose(rows, str(error))
            return
        self.counters["rows_written"] += rows
        self.problem = ""
        if self._wake is not None:
            self._wake.set()

    def _lose(self, rows: int, why: str) -> None:
        self.counters["rows_dropped"] += rows
        if not self.problem:
            self._report("traces_dropped", error=why)
        self.problem = f"traces are being dropped: {why}"
