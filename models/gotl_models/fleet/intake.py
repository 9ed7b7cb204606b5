"""Takes batches from the broker, stores them many at a time, and says which can be signed for."""

import asyncio
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from gotl_models.traces.archive import Archive
from gotl_models.traces.records import records_of
from gotl_protocol.fleet.batch import BatchId, id_of, open_batch
from gotl_protocol.fleet.messages import Acknowledgement, BadMessage
from gotl_protocol.fleet.topics import Address

_MAX_WAITING_BYTES = 32 * 2**20
_MAX_WAITING = 20_000

T = TypeVar("T")
Waiting = list[tuple[Address, BatchId, bytes]]


class BatchIntake:
    def __init__(self, archive: Archive, refuse: Callable[[Address, BadMessage], None]) -> None:
        self.archive = archive
        self.counters = Counter(dict.fromkeys(("batches", "samples", "rows", "duplicates", "deferred"), 0))
        self.problem = ""
        self._refuse = refuse
        self._waiting: Waiting = []
        self._waiting_bytes = 0
        self._thread = ThreadPoolExecutor(1, "archive")

    def take(self, address: Address, batch: bytes) -> None:
        """Raises `BadMessage`."""
        batch_id = id_of(batch)
        if self._waiting_bytes > _MAX_WAITING_BYTES or len(self._waiting) >= _MAX_WAITING:
            self.counters["deferred"] += 1  # with no receipt, its daemon sends it again
            return
        self._waiting.append((address, batch_id, batch))
        self._waiting_bytes += len(batch)

    async def on_disk(self, function: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function)

    async def store(self) -> list[tuple[Address, Acknowledgement]]:
        """Store what waits. A malformed batch is signed for too, or it would block its daemon's spool."""
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        if not waiting:
            return []
        try:
            counts, refused = await self.on_disk(lambda: self._store(waiting))
        except sqlite3.Error as error:
            self.problem = f"cannot store traces: {error}; the daemons keep them in their spools"
            self.counters["deferred"] += len(waiting)
            return []
        self.problem = ""
        self.counters.update(counts)
        for each in refused:
            self._refuse(*each)
        seqs = defaultdict(set)
        for address, (boot, seq), _ in waiting:
            seqs[address, boot].add(seq)
        return [
            (address, Acknowledgement(boot=boot.hex(), seqs=sorted(each)))
            for (address, boot), each in seqs.items()
        ]

    def _store(self, waiting: Waiting) -> tuple[Counter[str], list[tuple[Address, BadMessage]]]:
        sound, contents, refused = [], [], []
        for each in waiting:
            try:
                _, header, parts = open_batch(each[2])
                for series, part in zip(header.series, parts, strict=True):
                    records_of(series, part)
            except BadMessage as error:
                refused.append((each[0], error))
            else:
                sound.append(each)
                contents.append(header.series)
        counts: Counter[str] = Counter()
        for new, content in zip(self.archive.add(sound), contents, strict=True):
            counts["batches" if new else "duplicates"] += 1
            for series in content if new else ():
                counts["rows"] += series.rows
                counts["samples"] += series.rows * (series.kind == "sample")
        return counts, refused
