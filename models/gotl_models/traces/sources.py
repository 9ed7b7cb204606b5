"""Finds the recordings under the paths that a user names, and joins them into one trace table."""

from collections.abc import Collection, Sequence
from pathlib import Path

import polars as pl

from gotl_models.progress import progress
from gotl_models.traces import authors
from gotl_models.traces.csv_file import read_csv
from gotl_models.traces.ping import is_ping, read_ping
from gotl_models.traces.recordings import is_recording, read_recorded_files
from gotl_models.traces.table import conform, is_table, read_table, say
from gotl_protocol.errors import GotlError


def read_sources(sources: Sequence[Path], ping_interval_ms: float | None = None) -> pl.DataFrame:
    """Read files, and folders at any depth. A recording that is named twice is read once."""
    files = sorted({file for source in sources for file in _recordings(source)})
    loops = [file for file in files if authors.FILE_NAME.fullmatch(file.name)]
    recorded = list(filter(is_recording, files))
    others = sorted(set(files) - set(loops) - set(recorded))
    folder_names = _short_names({file.parent for file in loops}, least_parts=2)
    file_names = _short_names(others, least_parts=1)
    tables, loop_tables = [], []
    with progress("Reading traces", len(loops) + len(others)) as advance:
        for file in loops:
            loop_tables.append(authors.read_loop(file, folder_names))
            advance(1)
        for file in others:
            if is_table(file):
                tables.append(read_table(file))
            elif is_ping(file):
                tables.append(read_ping(file, file_names[file], ping_interval_ms))
            else:
                tables.append(read_csv(file, default_run=file_names[file]))
            advance(1)
    source = ", ".join(map(str, sources))
    if (joined := read_recorded_files(recorded, source)) is not None:
        tables.append(joined)
    elif not (tables or loop_tables):
        raise GotlError(f"{source} holds no samples from a sensor; run gotl sensor with --record-dir")
    elif recorded:
        say(recorded[0].parent, "left out the daemons' recordings, which hold no samples from a sensor")
    if loop_tables:
        tables.append(conform(pl.concat(loop_tables), source))
    return tables[0] if len(tables) == 1 else conform(pl.concat(tables), source)


def _recordings(source: Path) -> set[Path]:
    if not source.exists():
        raise GotlError(f"{source} does not exist; name a CSV file or a folder of recordings")
    source = source.resolve()
    files = [file for file in source.rglob("*") if file.is_file()] if source.is_dir() else [source]
    found = {authors.states_file(file) for file in files if authors.FILE_NAME.fullmatch(file.name)}
    found |= {file for file in files if file.suffix.lower() in (".csv", ".tsv") and file.name[0] != "."}
    found |= set(filter(is_recording, files))
    if not found and source.is_dir():
        raise GotlError(
            f"{source} holds no CSV file, no daemon's recording and no file named like states1_0.txt"
        )
    return found or {source}


def _short_names(paths: Collection[Path], least_parts: int) -> dict[Path, str]:
    """Name each path by its last few parts: as many as it takes to tell them all apart."""
    names = {path: "/".join(path.parts[-least_parts:]) for path in paths}
    return names if len(set(names.values())) == len(paths) else _short_names(paths, least_parts + 1)
