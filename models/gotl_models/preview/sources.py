"""Opens a recording of any kind."""

import dataclasses
from pathlib import Path

from gotl_models.preview.recording import Recording
from gotl_models.preview.tables import read_table
from gotl_models.preview.times import Timing
from gotl_protocol.errors import GotlError
from gotl_protocol.wire.messages import MAX_ALL_LEAVES, MAX_LOOPS
from gotl_protocol.wire.values import matcher

_BAG_SUFFIXES = (".bag", ".mcap", ".db3")
_LONGEST_MS = 20 * 365 * 86_400_000.0


def read_recording(path: Path, timing: Timing, patterns: list[str]) -> Recording:
    """With `patterns`, only the loops that fit one."""
    timing.check()
    if not path.exists():
        raise GotlError(f"{path} does not exist; name a CSV or Parquet log, a ROS bag or an MCAP file")
    wanted = matcher([*patterns, *(pattern.lstrip("/") for pattern in patterns)] or ["*"])
    if path.is_dir() or path.suffix in _BAG_SUFFIXES:
        from gotl_models.preview.bags import read_bag

        series = read_bag(path, wanted)
    else:
        series = read_table(path, timing, wanted)
    if not series:
        raise GotlError(f"{path} has no signal{' that fits --signal' if patterns else ' with a reading'}")
    if len(series) > MAX_LOOPS or sum(len(each.paths) for each in series) > MAX_ALL_LEAVES:
        raise GotlError(f"{path} has more signals than a gateway takes; choose some with --signal")
    first_ms = min(each.time_ms[0] for each in series)
    recording = Recording([dataclasses.replace(each, time_ms=each.time_ms - first_ms) for each in series])
    if len(recording.ticks_ms) < 2:
        raise GotlError(f"all samples of {path} have the same time; a preview needs a longer recording")
    if not recording.duration_ms < _LONGEST_MS:
        raise GotlError(f"{path} spans over 20 years; look for a wrong time in it, or give --time-unit")
    return recording
