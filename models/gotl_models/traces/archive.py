"""The trainer's batches, in one SQLite file: each once, gaps counted, and the oldest dropped to keep a size."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

from gotl_protocol.errors import GotlError
from gotl_protocol.fleet.batch import BatchId
from gotl_protocol.fleet.topics import Address

FILE_NAME = "traces.db"
FORMAT = 1

_STREAMS_REMEMBERED = 10_000
_PAGE_BATCHES = 256
# A stream is one boot of one daemon. Its row outlives its batches, so that a late copy is still known.
_SCHEMA = f"""
    CREATE TABLE IF NOT EXISTS streams (
        id INTEGER PRIMARY KEY AUTOINCREMENT, site TEXT, daemon TEXT, boot BLOB,
        stored INTEGER DEFAULT 0, highest INTEGER DEFAULT -1, evicted INTEGER DEFAULT -1,
        UNIQUE (site, daemon, boot));
    CREATE TABLE IF NOT EXISTS batches (
        id INTEGER PRIMARY KEY AUTOINCREMENT, site TEXT, stream INTEGER, seq INTEGER, data BLOB,
        UNIQUE (stream, seq));
    CREATE INDEX IF NOT EXISTS by_site ON batches (site);
    PRAGMA user_version = {FORMAT};
"""


class Archive:
    """For one thread at a time."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._db = _connect(path, "rwc")
        self._db.executescript(
            "PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
            f"PRAGMA journal_size_limit = {4 * 2**20}; {_SCHEMA}"
        )

    def add(self, batches: Iterable[tuple[Address, BatchId, bytes]]) -> list[bool]:
        """Return for each whether it was new. All are on the disk by then."""
        with self._db:
            new = [self._add(*each) for each in batches]
            while self.size_bytes() > self._max_bytes and self._evict():
                pass
        return new

    def size_bytes(self) -> int:
        query = (
            "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, "
        )
        return int(self._db.execute(query + "pragma_page_size").fetchone()[0])

    def counts(self) -> dict[tuple[str, str], tuple[int, int]]:
        """For each site and daemon: batches ever stored, and those missing before the newest of a boot."""
        query = "SELECT site, daemon, sum(stored), sum(highest + 1 - stored) FROM streams GROUP BY 1, 2"
        return {(site, daemon): (stored, gaps) for site, daemon, stored, gaps in self._db.execute(query)}

    def newest_id(self) -> int:
        return int(self._db.execute("SELECT coalesce(max(id), 0) FROM batches").fetchone()[0])

    def close(self) -> None:
        self._db.close()

    def _add(self, address: Address, batch_id: BatchId, batch: bytes) -> bool:
        run, key = self._db.execute, (address.site, address.name, batch_id.boot)
        known = run("SELECT id, evicted FROM streams WHERE (site, daemon, boot) = (?, ?, ?)", key).fetchone()
        stream, evicted = known or (
            run("INSERT INTO streams (site, daemon, boot) VALUES (?, ?, ?)", key).lastrowid,
            -1,
        )
        insert = "INSERT OR IGNORE INTO batches (site, stream, seq, data) VALUES (?, ?, ?, ?)"
        if batch_id.seq <= evicted or not run(insert, (address.site, stream, batch_id.seq, batch)).rowcount:
            return False
        run(
            "UPDATE streams SET stored = stored + 1, highest = max(highest, ?) WHERE id = ?",
            (batch_id.seq, stream),
        )
        return True

    def _evict(self) -> bool:
        run = self._db.execute
        gone = run("SELECT id, stream, seq FROM batches ORDER BY id LIMIT 16").fetchall()
        for number, stream, seq in gone:
            run("DELETE FROM batches WHERE id = ?", (number,))
            run("UPDATE streams SET evicted = max(evicted, ?) WHERE id = ?", (seq, stream))
        run(
            "DELETE FROM streams WHERE id < (SELECT max(id) FROM streams) - ? "
            "AND NOT EXISTS (SELECT 1 FROM batches WHERE stream = streams.id)",
            (_STREAMS_REMEMBERED,),
        )
        return bool(gone)


def read_archive(path: Path, site: str | None = None, after_id: int = 0) -> Iterator[tuple[int, str, bytes]]:
    """Yield the id, site and bytes of batches, newest first. Safe while the trainer runs."""
    where = "id > :after AND id < :before" + (" AND site = :site" if site else "")
    query = f"SELECT id, site, data FROM batches WHERE {where} ORDER BY id DESC LIMIT {_PAGE_BATCHES}"
    bounds = {"after": after_id, "before": 2**63 - 1, "site": site}
    with closing(_connect(path, "ro")) as db:
        try:
            # In pages, since the writer's log grows for as long as one read lasts.
            while page := db.execute(query, bounds).fetchall():
                yield from page
                bounds["before"] = page[-1][0]
        except sqlite3.Error as error:
            raise GotlError(f"cannot read {path}: {error}") from error


def _connect(path: Path, mode: str) -> sqlite3.Connection:
    try:
        db = sqlite3.connect(f"{path.absolute().as_uri()}?mode={mode}", uri=True, check_same_thread=False)
        version = db.execute("PRAGMA user_version").fetchone()[0]
    except sqlite3.Error as error:
        raise GotlError(f"cannot open {path}: {error}; check its permissions, or move it away") from error
    if version > FORMAT:
        db.close()
        raise GotlError(f"{path} has format {version}, and this gotl reads up to {FORMAT}; upgrade gotl")
    return db
