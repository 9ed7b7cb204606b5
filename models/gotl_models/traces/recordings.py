"""From what daemons recorded, or a trainer stored, to the trace table: both sides joined, each sample once."""

import heapq
import struct
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from gotl.fleet.segments import SUFFIX, read_segment
from gotl_models.traces.archive import FILE_NAME, read_archive
from gotl_models.traces.records import records_of
from gotl_models.traces.table import STEP_MS, conform
from gotl_protocol.decision import REASONS
from gotl_protocol.errors import GotlError
from gotl_protocol.fleet.batch import UNKNOWN, BatchHeader, BatchSeries, open_batch
from gotl_protocol.fleet.messages import BadMessage

MAX_BYTES = 128 * 2**20
"""Of packed batches. Beyond it the newest are read, since a recording that is left on grows for days."""

_SILENCE_MS = 10_000.0

_FIRST_NAMED = 2**32

Life = tuple[str, int | tuple[str, str], int]
"""A site, a loop's number or its gateway and name, and one run of it. The table's runs span the loops of a site."""
Stored = tuple[str | None, bytes]
"""A batch, with the site that it came in under, if that is known apart from its own word."""


def is_recording(file: Path) -> bool:
    return file.suffix == SUFFIX or file.name == FILE_NAME


def read_recorded_files(files: Iterable[Path], source: str) -> pl.DataFrame | None:
    """None if they hold no samples."""
    try:
        return join_batches(_newest(_stored(files), source), source)
    except BadMessage as error:
        raise GotlError(f"cannot read {source}: {error}") from error


def join_batches(batches: Iterable[Stored], source: str) -> pl.DataFrame | None:
    """None if they hold no samples."""
    sites = defaultdict(list)
    named: dict[tuple[str, str], int] = {}
    for (site, loop, life), sides in _lives(batches):
        rows = sides["sample"]
        if "arrival" in sides:
            rows = _with_arrivals(rows, sides["arrival"])
        if "control" in sides:
            rows = rows.join(sides["control"].select("step", "u"), "step", "left")
        if isinstance(loop, tuple):
            rows = rows.with_columns(name=pl.lit(loop[1]))
            loop = named.setdefault(loop, _FIRST_NAMED + len(named))
        sites[site].append(
            rows.drop("batch").with_columns(loop=pl.lit(loop, pl.Int64), life=pl.lit(life, pl.Int64))
        )
    tables = [_with_runs(site, pl.concat(sites.pop(site), how="diagonal_relaxed")) for site in list(sites)]
    return conform(pl.concat(tables, how="diagonal_relaxed"), source) if tables else None


def _stored(files: Iterable[Path]) -> Iterator[Stored]:
    for file in files:
        if file.name == FILE_NAME:
            yield from ((site, batch) for _, site, batch in read_archive(file))
        else:
            yield from ((None, batch) for _, batch in read_segment(file))


def _newest(batches: Iterable[Stored], source: str) -> Iterator[Stored]:
    kept: list[tuple[float, int, Stored]] = []
    size = left_out = 0
    for number, stored in enumerate(batches):
        _, header, parts = open_batch(stored[1])
        if parts:
            heapq.heappush(kept, (header.epoch_ms + struct.unpack_from("<qd", parts[0])[1], number, stored))
            size += len(stored[1])
        while size > MAX_BYTES:
            size -= len(heapq.heappop(kept)[2][1])
            left_out += 1
    if left_out:
        print(f"{source}: reading only the newest {MAX_BYTES // 2**20} MiB of traces", file=sys.stderr)
    return (stored for _, _, stored in kept)


@dataclass
class _Pile:
    series: BatchSeries
    header: BatchHeader
    values: list[str] = field(default_factory=list)
    parts: list[bytes] = field(default_factory=list)
    seqs: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)


def _lives(batches: Iterable[Stored]) -> Iterator[tuple[Life, dict[str, pl.DataFrame]]]:
    """The rows of each kind, by step. One life at a time, which takes a fraction of the memory of one join."""
    lives: dict[Life, dict[tuple[Any, ...], _Pile]] = defaultdict(dict)
    epochs_ms: dict[bytes, list[float]] = defaultdict(list)
    for site, batch in batches:
        (boot, seq), header, parts = open_batch(batch)
        epochs_ms[boot].append(header.epoch_ms)
        for series, part in zip(header.series, parts, strict=True):
            owner = series.gateway or header.gateway or ""
            loop = (owner, series.loop) if isinstance(series.loop, str) else series.loop
            piles = lives[site or header.site, loop, series.run]
            shape = (
                boot,
                series.kind,
                series.model,
                series.width,
                series.vectors,
                series.goal,
                bool(series.values),
                series.settings,
            )
            pile = piles.get(shape) or piles.setdefault(shape, _Pile(series, header))
            pile.values += series.values
            pile.parts.append(part)
            pile.seqs.append(seq)
            pile.counts.append(series.rows)
    # One offset for a whole boot, so that a step of the wall clock does not tear a loop's times apart.
    clocks = {boot: (number, np.median(each)) for number, (boot, each) in enumerate(epochs_ms.items())}
    for life in sorted(lives, key=repr):
        frames = defaultdict(list)
        for (boot, kind, *_), pile in lives.pop(life).items():
            number, epoch_ms = clocks[boot]
            frame = _frame(pile, number)
            batch_numbers = pl.Series(np.repeat(pile.seqs, pile.counts) + (number << 33))
            frames[kind].append(frame.with_columns(pl.col("time_ms") + epoch_ms, batch=batch_numbers))
        if "sample" in frames:
            # A restarted controller's first inputs are filed under the old run; the earlier row is the true one.
            ordered = {
                kind: pl.concat(each, how="diagonal_relaxed").sort("step", "time_ms")
                for kind, each in frames.items()
            }
            yield (
                life,
                {kind: rows.filter(pl.col("step").is_first_distinct()) for kind, rows in ordered.items()},
            )


def _frame(pile: _Pile, sender: int) -> pl.DataFrame:
    series, records = pile.series, records_of(pile.series, b"".join(pile.parts))
    names = records.dtype.names or ()
    frame = pl.DataFrame({name: records[name].copy() for name in names if name != "vectors"})
    vectors = [
        pl.Series(records["vectors"][:, i].ravel(), nan_to_null=True)
        .reshape((-1, series.width))
        .arr.to_list()
        for i in range(series.vectors)
    ]
    if series.kind != "sample":
        return frame.with_columns(u=vectors[0]) if vectors else frame
    if series.goal:
        frame = frame.with_columns(
            pl.when(pl.col("frame") >= 0).then(pl.col("frame", "wait_ms")),
            goal=pl.lit(series.goal),
            gateway=pl.lit(pile.header.gateway, pl.String),
            link=pl.lit(pile.header.link, pl.String),
            settings=pl.lit(
                series.settings and series.settings.model_dump_json(exclude_defaults=True), pl.String
            ),
            sender=pl.lit(sender, pl.Int64),
            value=pl.Series(pile.values) if pile.values else pl.lit(None, pl.String),
        )
    return frame.with_columns(
        *(pl.when(pl.col(name) > 0).then(name) for name in ("rtt_ms", "frame_bytes")),
        *(
            pl.when(pl.col(name) != UNKNOWN).then(pl.col(name) == 1)
            for name in ("ack_requested", "delivered")
        ),
        pl.col("admitted") == 1,
        reason=pl.Series(REASONS).gather(frame["reason"]),
        model=pl.lit(series.model),
        x=vectors[0] if vectors else pl.lit([], pl.List(pl.Float64)),
        reference=vectors[1] if series.vectors == 2 else pl.lit(None, pl.List(pl.Float64)),
    )


def _with_arrivals(rows: pl.DataFrame, arrivals: pl.DataFrame) -> pl.DataFrame:
    arrivals = arrivals.select(
        "step", "age_ms", heard="batch", sampled_ms=pl.col("time_ms") - pl.col("age_ms")
    )
    rows = rows.join(arrivals, "step", "left", maintain_order="left")
    time_ms, heard = pl.col("time_ms"), pl.col("heard")
    # The receiver's silence proves a loss only where its record has no gap.
    watched = (heard.backward_fill() - heard.forward_fill()).is_between(0, 1)
    missed = pl.when(watched & pl.col("frame_bytes").is_not_null()).then(False)
    rows = rows.with_columns(
        delivered=pl.coalesce(pl.when(heard.is_not_null()).then(True), "delivered", missed),
        delay_steps=pl.when(STEP_MS > 0).then((pl.col("age_ms") / STEP_MS).floor() + 1),
        # On the receiver's clock the loops line up, however wrong their hosts' clocks are.
        time_ms=time_ms + (pl.col("sampled_ms") - time_ms).median().fill_null(0.0),
    )
    return rows.drop("age_ms", "heard", "sampled_ms")


def _with_runs(site: str, rows: pl.DataFrame) -> pl.DataFrame:
    """Cut one site's time into runs: after a silence, and wherever a loop starts its steps again."""
    lives = rows.group_by("loop", "life").agg(first=pl.col("time_ms").min(), last=pl.col("time_ms").max())
    starts_ms: list[float] = []
    ended_ms: dict[int, float] = {}
    for loop, _, first_ms, last_ms in lives.sort("first").rows():
        silence = not starts_ms or first_ms > max(ended_ms.values()) + _SILENCE_MS
        if silence or ended_ms.get(loop, -np.inf) >= starts_ms[-1]:
            starts_ms.append(first_ms)
        ended_ms[loop] = max(last_ms, ended_ms.get(loop, -np.inf))
    began = (datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=min(abs(ms), 1e14)) for ms in starts_ms)
    names = [f"{site}/{time:%Y-%m-%dT%H:%M:%S}Z/{i}" for i, time in enumerate(began, 1)]
    index = np.searchsorted(starts_ms, rows["time_ms"].to_numpy(), "right") - 1
    rows = rows.with_columns(
        run=pl.Series(names).gather(index), time_ms=rows["time_ms"] - np.take(starts_ms, index)
    )
    # Two sensors with one loop id overlap. The receiver refuses the later one, so the earlier is kept.
    earliest = pl.col("life").get(pl.col("time_ms").arg_min()).over("run", "loop")
    return rows.filter(pl.col("life") == earliest)
