"""The monitoring cases: what tags cost within a tolerance, what a budget buys, and what rest costs."""

import asyncio
import statistics
from dataclasses import asdict

import numpy as np

from gotl_models.lab.links.peers import MqttPeer
from gotl_models.lab.links.recordings import Columns, recordings
from gotl_models.lab.links.sections import BenchSetup, Measured, Row
from gotl_models.lab.links.signals import Feed, SignalScore, run_gotl, run_mqtt, run_mqtt_packed
from gotl_models.lab.plants import Floats
from gotl_protocol.errors import GotlError

_TOLERANCE_SHARE = 0.01
_TAG_PERIOD_S = 0.1
_BUDGET_PERIOD_S = 0.02
_DEADBAND_SHARE = 0.1  # of the values that the deadband lets through
_HEARTBEAT_S = 25
_RESTING_TAGS = 300

_USUAL = "Mosquitto: names, text, TLS"
_COMPACT = "Mosquitto: numbers, float32, no TLS"
_PACKED = "Mosquitto: a codec by hand, no TLS"


async def tags(bench: BenchSetup) -> list[Measured]:
    found = recordings(bench.recordings, bench.seed)
    rows = await asyncio.gather(*(_tag_rows(bench, found, count) for count in (300, 20)))
    columns = {
        "tags": "Tags",
        "transport": "Transport",
        "bytes_per_tick": "Bytes a tick",
        "times_gotl": "Times gotl's",
        "outside": "Copies outside tolerance",
        "worst_error": "Worst error, in tolerances",
    }
    title = f"Tags within 1% of their deviation, from {', '.join(each.name for each in found)}"
    return [Measured("tags", "live", title, columns, [row for group in rows for row in group])]


async def _tag_rows(bench: BenchSetup, found: list[Columns], count: int) -> list[Row]:
    ticks, random = round(bench.seconds / _TAG_PERIOD_S), np.random.default_rng(bench.seed)
    columns = [column for each in found for column in each.values.T]
    sources = [columns[tag % len(columns)] for tag in range(count)]
    values = np.column_stack(
        [_stretch(column, int(random.integers(len(column))), ticks) for column in sources]
    )
    tolerances = _TOLERANCE_SHARE * np.array([column.std() for column in sources])
    feed, cores = Feed(values, tolerances, _TAG_PERIOD_S, ticks // 7), 0.04 + count / 2000
    scores = await asyncio.gather(
        bench.trials.run(2 * cores, run_gotl, feed, True),
        bench.trials.run(cores, run_mqtt, feed, MqttPeer(tls=True), False),
        bench.trials.run(cores, run_mqtt, feed, MqttPeer(), True),
        bench.trials.run(cores, run_mqtt_packed, feed, MqttPeer()),
    )
    return [
        {"tags": count, "transport": transport, "bytes_per_tick": score.bytes_per_s * _TAG_PERIOD_S}
        | {"times_gotl": score.bytes_per_s / scores[0].bytes_per_s}
        | asdict(score)
        for transport, score in zip(("gotl", _USUAL, _COMPACT, _PACKED), scores, strict=True)
    ]


async def budget(bench: BenchSetup) -> list[Measured]:
    pairs = await asyncio.gather(
        *(_at_equal_bytes(bench, each) for each in recordings(bench.recordings, bench.seed))
    )
    columns = {
        "recording": "Recording",
        "transport": "Transport",
        "bytes_per_s": "Bytes a second",
        "rms_error": "RMS error",
        "worst_error": "Worst error",
    }
    ratios = [ours["rms_error"] / theirs["rms_error"] for ours, theirs in pairs if theirs["rms_error"]]
    notes = []
    if ratios and min(ratios) > 0:
        mean = statistics.geometric_mean(ratios)
        notes.append(f"gotl's RMS error is {mean:.2f} of the deadband's, as a geometric mean.")
    title = "No tolerance, and the bytes of a deadband; errors in deviations"
    return [Measured("budget", "live", title, columns, [row for pair in pairs for row in pair], notes)]


async def _at_equal_bytes(bench: BenchSetup, recording: Columns) -> tuple[Row, Row]:
    """The deadband goes first, and what it spends is gotl's budget."""
    ticks = round(bench.seconds / _BUDGET_PERIOD_S)
    values = _stretch(recording.values, max(0, len(recording.values) - ticks) // 2, ticks)
    feed = Feed(values, recording.values.std(axis=0), _BUDGET_PERIOD_S, ticks // 7)
    band = _band_for(feed)
    theirs = await bench.trials.run(0.04, run_mqtt, feed, MqttPeer(), True, band)
    if not theirs.bytes_per_s:
        raise GotlError(
            f"the middle of {recording.name} is at rest, so a deadband gives no budget to compare at"
        )
    words = ("--budget", f"{theirs.bytes_per_s * 8 / 1000:.3f}kbit/s")
    ours = await bench.trials.run(0.06 + values.shape[1] / 250, run_gotl, feed, False, *words)

    def row(transport: str, score: SignalScore) -> Row:
        return {"recording": recording.name, "transport": transport} | asdict(score)

    return row(f"gotl `{' '.join(words)}`", ours), row(f"Mosquitto, deadband {band:.2g}", theirs)


def _band_for(feed: Feed) -> float:
    """The deadband, in units, that lets `_DEADBAND_SHARE` of the values through."""
    low, high = 1e-6, 10.0
    for _ in range(16):
        band, held, sent = (low * high) ** 0.5, feed.values[0], 0
        for row in feed.values:
            due = np.abs(row - held) > band * feed.units
            held, sent = np.where(due, row, held), sent + due.sum()
        low, high = (band, high) if sent > _DEADBAND_SHARE * feed.values.size else (low, band)
    return high


async def rest(bench: BenchSetup) -> list[Measured]:
    warmup_s, beats = 10, 1 if bench.quick else 4
    row = np.random.default_rng(bench.seed).uniform(0, 100, _RESTING_TAGS).round(2)
    feed = Feed(np.tile(row, (warmup_s + beats * _HEARTBEAT_S, 1)), np.full(len(row), 0.01), 1.0, warmup_s)
    scores = await asyncio.gather(
        bench.trials.run(0.0, run_gotl, feed, False, "--heartbeat-ms", 1000 * _HEARTBEAT_S),
        bench.trials.run(0.0, run_mqtt, feed, MqttPeer(tls=True, keepalive_s=_HEARTBEAT_S), False),
        bench.trials.run(0.0, run_mqtt, feed, MqttPeer(keepalive_s=_HEARTBEAT_S), True),
    )
    rows = [
        {"transport": transport, "mb_per_hour": score.bytes_per_s * 3600 / 1e6} | asdict(score)
        for transport, score in zip(("gotl", _USUAL, _COMPACT), scores, strict=True)
    ]
    columns = {"transport": "Transport", "mb_per_hour": "MB an hour", "outside": "Wrong copies"}
    title = f"{_RESTING_TAGS} tags at rest, with a heartbeat of {_HEARTBEAT_S} s"
    return [Measured("rest", "live", title, columns, rows)]


def _stretch(values: Floats, start: int, count: int) -> Floats:
    """`count` rows from `start`. At the end the recording turns back, which makes no jump."""
    there_and_back = np.concatenate([values, values[::-1]])
    return there_and_back.take(np.arange(start, start + count), axis=0, mode="wrap")
