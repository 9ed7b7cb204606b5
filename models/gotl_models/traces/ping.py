"""Reads the output of `ping`, as Linux, BusyBox, macOS and Windows write it."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import polars as pl

from gotl_models.traces.table import as_round_trips, conform, say
from gotl_protocol.errors import GotlError

MAX_PINGS = 5_000_000
_HEAD_BYTES = 2**16
_USUAL_INTERVAL_MS = 1000.0
_WINDOWS_TIMEOUT_MS = 5000.0
_ICMP_BYTES = 8
_SEQS = 2**16

_BEGINS = re.compile(r"(?:PING6?|Pinging) ?\S")
_STAMP = re.compile(r"\[(\d{1,12}[.,]\d{1,9})\]")
_SEQ = re.compile(r"\b(?:icmp_[rs]eq|seq)[= ](\d{1,5})\b")
_RTT = re.compile(r"\w[=<](\d{1,9}(?:[.,]\d{1,9})?) ?ms\b")
_SIZE = re.compile(r"(\d{1,5}) bytes from|bytes=(\d{1,5})", re.IGNORECASE)
_WINDOWS = re.compile(r"Reply from|Request timed out|General failure|PING: transmit failed")
_SUMMARY = re.compile(r"(\d{1,9}) packets transmitted(?:.*time (\d{1,12}) ?ms)?")


def is_ping(path: Path) -> bool:
    with path.open("rb") as file:
        lines = file.read(_HEAD_BYTES).decode("utf-8-sig", "replace").splitlines()
    return any(_RTT.search(line) and (_SEQ.search(line) or _WINDOWS.search(line)) for line in lines)


@dataclass
class _Run:
    first: int | None
    """The first ping's number, if the log begins with it."""
    last: int | None = None
    rtts_ms: dict[int, float] = field(default_factory=dict)
    sent_ms: dict[int, float] = field(default_factory=dict)
    size_bytes: int | None = None
    transmitted: int = 0
    interval_ms: float | None = None
    in_turn: bool = False
    """Windows sends the next ping only after an answer or a timeout."""

    def take(self, line: str) -> None:
        if summary := _SUMMARY.search(line):
            self.transmitted = int(summary[1])
            if summary[2] and self.transmitted > 1:
                self.interval_ms = int(summary[2]) / (self.transmitted - 1)
            return
        if seq := _SEQ.search(line):
            near = int(seq[1]) if self.last is None else self.last
            number = near + (int(seq[1]) - near + _SEQS // 2) % _SEQS - _SEQS // 2
        elif _WINDOWS.search(line):
            number, self.in_turn = 0 if self.last is None else self.last + 1, True
        else:
            return
        self.last = number if self.last is None else max(self.last, number)
        if (rtt := _RTT.search(line)) and number not in self.rtts_ms:  # a second answer is a duplicate
            self.rtts_ms[number] = float(rtt[1].replace(",", "."))
            if stamp := _STAMP.match(line):
                self.sent_ms[number] = 1000 * float(stamp[1].replace(",", ".")) - self.rtts_ms[number]
            if self.size_bytes is None and (size := _SIZE.search(line)):
                self.size_bytes = int(size[2]) if size[2] else max(1, int(size[1]) - _ICMP_BYTES)


def read_ping(path: Path, default_run: str, interval_ms: float | None) -> pl.DataFrame:
    """Each ping command in the file is a run. `interval_ms` serves a log that does not tell its own."""
    runs = [_Run(None)]
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for line in map(str.strip, file):
            if _BEGINS.match(line):
                runs.append(_Run(_first_number(line)))
            else:
                runs[-1].take(line)
    runs = [run for run in runs if run.last is not None]
    names = [default_run] if len(runs) == 1 else [f"{default_run}/{i + 1}" for i in range(len(runs))]
    if interval_ms is None and any(not run.interval_ms and len(run.sent_ms) < 2 for run in runs):
        say(path, "the log does not give its interval, so it is read as 1 s; else give --ping-interval-ms")
    tables = (
        _table(run, interval_ms or _USUAL_INTERVAL_MS, path).with_columns(run=pl.lit(name), loop=1)
        for run, name in zip(runs, names, strict=True)
    )
    return conform(as_round_trips(pl.concat(tables)), str(path))


def _first_number(heading: str) -> int:
    """Linux's ping counts from one, and the others from nought."""
    return 0 if re.search(r": \d+ data bytes|^Pinging|^PING6", heading) else 1


def _table(run: _Run, interval_ms: float, path: Path) -> pl.DataFrame:
    assert run.last is not None
    # Without its first line the log may be the tail of a longer one, whose summary counts pings not in it.
    lowest = min(run.rtts_ms, default=run.last)
    first = 0 if run.in_turn else min(lowest, lowest if run.first is None else run.first)
    count = max(run.last - first + 1, run.transmitted if first <= 1 else 0)
    if count > MAX_PINGS:
        raise GotlError(f"{path} counts {count:,} pings, over the limit of {MAX_PINGS:,}; give a part of it")
    rtt_ms = np.full(count, np.nan)
    rtt_ms[np.array(list(run.rtts_ms), int) - first] = list(run.rtts_ms.values())
    if len(run.sent_ms) > 1:
        steps, sent_ms = np.array(sorted(run.sent_ms.items())).T
        pace_ms = float(np.median(np.diff(sent_ms) / np.diff(steps)))
        numbers = first + np.arange(count)
        time_ms = numbers * pace_ms + np.interp(numbers, steps, sent_ms - steps * pace_ms)
    elif run.in_turn:
        turn_ms = np.maximum(interval_ms, np.nan_to_num(rtt_ms, nan=_WINDOWS_TIMEOUT_MS))
        time_ms = turn_ms.cumsum() - turn_ms
    else:
        time_ms = np.arange(count) * (run.interval_ms or interval_ms)
    table = pl.DataFrame({"step": np.arange(count), "time_ms": time_ms, "rtt_ms": rtt_ms}).fill_nan(None)
    return table.with_columns(frame_bytes=pl.lit(run.size_bytes, pl.Int64))
