"""A folder of append-only files of batches, held to a size by dropping the oldest file.

Both the spool and a recording are such a folder. Each batch stands behind a mark, its length and its CRC, so
a power cut or a bad sector costs only the batches that it touches.
"""

import contextlib
import os
import re
import struct
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gotl.runtime.files import sync_path

SUFFIX = ".gotl"
MAX_SEGMENT_BYTES = 4 * 2**20

_MARK = b"gotl-seg"
_FRAME = struct.Struct("<8sII")


class Place(NamedTuple):
    path: Path
    offset: int
    size: int

    def read(self) -> bytes:
        """The batch, or nothing if it has been dropped or damaged since."""
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            file.seek(self.offset)
            return next((batch for _, batch in _batches(file.read(self.size))), b"")
        return b""


def read_segment(path: Path) -> Iterator[tuple[Place, bytes]]:
    for offset, batch in _batches(path.read_bytes()):
        yield Place(path, offset, _FRAME.size + len(batch)), batch


class SegmentLog:
    """It touches only the files that carry its `name`, so daemons can record to one folder."""

    def __init__(self, folder: Path, name: str, max_bytes: int, segment_bytes: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # so that a read-only folder is found at the start
        self._folder, self._name = folder, name
        self._max_bytes, self._segment_bytes = max_bytes, min(segment_bytes, max_bytes // 8)
        pattern = re.compile(rf"{re.escape(name)}\.([0-9]+){SUFFIX}")
        found = sorted(
            (int(match[1]), path) for path in folder.iterdir() if (match := pattern.fullmatch(path.name))
        )
        self.sizes = {path: path.stat().st_size for _, path in found}
        self.size = sum(self.sizes.values())
        self._number = found[-1][0] if found else 0
        self._current: Path | None = None

    def append(self, batch: bytes) -> tuple[Place, list[Path]]:
        """Put `batch` on the disk for good. Return its place, and the files that had to go."""
        record = _FRAME.pack(_MARK, len(batch), zlib.crc32(batch)) + batch
        if self._current is None or self.sizes[self._current] >= self._segment_bytes:
            self._number += 1
            self._current = self._folder / f"{self._name}.{self._number:08d}{SUFFIX}"
            self.sizes[self._current] = 0
        path = self._current
        with path.open("ab") as file:
            offset = file.tell()
            file.write(record)
            file.flush()
            os.fsync(file.fileno())
        if offset == 0:
            sync_path(self._folder)
        self.size += offset + len(record) - self.sizes[path]
        self.sizes[path] = offset + len(record)
        dropped = []
        while self.size > self._max_bytes and len(self.sizes) > 1:
            dropped.append(next(iter(self.sizes)))
            self.remove(dropped[-1])
        return Place(path, offset, len(record)), dropped

    def remove(self, path: Path) -> None:
        self.size -= self.sizes.pop(path)
        if path == self._current:
            self._current = None
        with contextlib.suppress(OSError):
            path.unlink()


def _batches(data: bytes) -> Iterator[tuple[int, bytes]]:
    at = data.find(_MARK)
    while 0 <= at <= len(data) - _FRAME.size:
        _, size, crc = _FRAME.unpack_from(data, at)
        batch = data[at + _FRAME.size : at + _FRAME.size + min(size, MAX_SEGMENT_BYTES)]
        whole = 0 < len(batch) == size and zlib.crc32(batch) == crc
        if whole:
            yield at, batch
        at = data.find(_MARK, at + (_FRAME.size + size if whole else 1))
