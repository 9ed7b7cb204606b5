"""Batches that the trainer has not yet signed for. Every call waits for the disk, so give it a thread."""

import itertools
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from gotl.fleet.segments import Place, SegmentLog, read_segment
from gotl_protocol.fleet.batch import BatchId, id_of
from gotl_protocol.fleet.messages import BadMessage

# Receipts are not written down, so after a crash the oldest file is sent again from its start.
_SEGMENT_BYTES = 128 * 1024


class Spool:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.dropped = 0
        self._log = SegmentLog(folder, "spool", max_bytes, _SEGMENT_BYTES)
        self._places: dict[BatchId, Place] = {}
        self._waiting: Counter[Path] = Counter()
        for path in list(self._log.sizes):
            for place, batch in read_segment(path):
                try:
                    self._note(id_of(batch), place)
                except BadMessage as error:
                    raise BadMessage(error.why, f"cannot use the spool {path}: {error}") from error
            if not self._waiting[path]:
                self._log.remove(path)

    def __len__(self) -> int:
        return len(self._places)

    def add(self, batch: bytes) -> None:
        place, dropped = self._log.append(batch)
        self._note(id_of(batch), place)
        for path in dropped:
            lost = list(itertools.islice(self._places, self._waiting.pop(path, 0)))
            self.dropped += len(lost)
            for batch_id in lost:
                del self._places[batch_id]

    def oldest(self, count: int, skip: set[BatchId]) -> dict[BatchId, bytes]:
        """Those of the `count` oldest batches that are not in `skip`."""
        wanted = [batch_id for batch_id in itertools.islice(self._places, count) if batch_id not in skip]
        batches = {batch_id: self._places[batch_id].read() for batch_id in wanted}
        damaged = [batch_id for batch_id, batch in batches.items() if not batch]
        self.dropped += len(damaged)
        self.release(damaged)
        return {batch_id: batch for batch_id, batch in batches.items() if batch}

    def release(self, batch_ids: Iterable[BatchId]) -> None:
        for batch_id in batch_ids:
            if place := self._places.pop(batch_id, None):
                self._waiting[place.path] -= 1
                if not self._waiting[place.path]:
                    del self._waiting[place.path]
                    self._log.remove(place.path)

    def _note(self, batch_id: BatchId, place: Place) -> None:
        if self._places.setdefault(batch_id, place) is place:
            self._waiting[place.path] += 1
