"""The usual ways to send a recording: choices of samples, counted as MQTT 3.1.1 at QoS 0 over TCP."""

from collections.abc import Iterator

import numpy as np

from gotl_models.preview.media import IdealLink
from gotl_models.preview.player import Copy, Playback
from gotl_models.preview.recording import Floats, Mask, Recording, Series
from gotl_models.preview.settings import Tolerances

_SEGMENT_BYTES, _HEADER_BYTES = 1448, 52  # IPv4, and TCP with time stamps
_ACK_DELAY_MS = 40.0
_KEEPALIVE_MS, _PING_BYTES = 60_000.0, 3 * _HEADER_BYTES + 4
_SEARCH_STEPS = 14


class Rivals:
    def __init__(self, recording: Recording, medium: IdealLink) -> None:
        self._recording, self._medium = recording, medium
        bodies = np.concatenate(
            [2 + len(each.name.encode()) + each.payload_bytes for each in recording.series]
        )
        self._message_bytes = bodies + 2 + (bodies > 127) + (bodies > 16_383)
        # As for gotl, each loop's first sample is there from the start.
        self._is_later = np.ones(len(bodies), bool)
        self._is_later[recording.starts[:-1]] = False

    def everything(self) -> Playback:
        return self._outcome(self._is_later)

    def on_change(self, tolerances: Tolerances) -> Playback:
        """A sample goes if a state has changed, or a number is further than its tolerance from the last sent."""
        chosen = np.zeros(len(self._is_later), bool)
        for series, start in zip(self._recording.series, self._recording.starts, strict=False):
            chosen[start + np.fromiter(_changes(series, tolerances), int)] = True
        return self._outcome(chosen)

    def throttle(self, period_ms: float) -> Playback:
        """The first sample of each loop in each period."""
        return self._outcome(self._throttled(period_ms))

    def period_for(self, size_bytes: float) -> float:
        """The longest period at which a throttle has at least so many bytes."""
        short_ms, long_ms = self._recording.usual_gap_ms / 2, self._recording.duration_ms
        for _ in range(_SEARCH_STEPS):
            period_ms = (short_ms * long_ms) ** 0.5
            if self._traffic(self._throttled(period_ms))[2] >= size_bytes:
                short_ms = period_ms
            else:
                long_ms = period_ms
        return short_ms

    def _throttled(self, period_ms: float) -> Mask:
        periods = np.floor(self._recording.time_ms / period_ms)
        chosen: Mask = (np.diff(periods, prepend=0) != 0) & self._is_later
        return chosen

    def _traffic(self, chosen: Mask) -> tuple[Mask, Floats, float]:
        """Which ticks have a write, the bytes that each sends, and all bytes both ways."""
        recording = self._recording
        written = np.bincount(recording.tick, self._message_bytes * chosen)
        writes = written > 0
        segments = np.ceil(written[writes] / _SEGMENT_BYTES)
        sizes = written[writes] + _HEADER_BYTES * segments
        gaps_ms = np.diff(recording.ticks_ms[writes], prepend=0, append=recording.duration_ms)
        # Two segments share an ACK, unless the second is long in coming.
        is_followed = np.diff(recording.ticks_ms[writes], append=np.inf) < _ACK_DELAY_MS
        acks = np.where(is_followed, segments / 2, np.ceil(segments / 2)).sum()
        pings = np.floor(np.maximum(gaps_ms - 1, 0) / _KEEPALIVE_MS).sum()
        return writes, sizes, float(sizes.sum() + _HEADER_BYTES * acks + _PING_BYTES * pings)

    def _outcome(self, chosen: Mask) -> Playback:
        recording = self._recording
        writes, sizes, size_bytes = self._traffic(chosen)
        arrival_ms = np.zeros(len(writes))
        arrival_ms[writes] = self._medium.stream_ms(recording.ticks_ms[writes], sizes)
        copies = []
        for series, start, end in zip(recording.series, recording.starts, recording.starts[1:], strict=False):
            rows = np.flatnonzero(chosen[start:end])
            times_ms = np.append(-np.inf, arrival_ms[recording.tick[start + rows]])
            copies.append(Copy(times_ms, series.numbers[np.append(0, rows)]))
        return Playback(
            copies,
            size_bytes,
            [len(copy.time_ms) - 1 for copy in copies],
            float(sizes.sum()) / max(size_bytes, 1.0),
        )


def _changes(series: Series, tolerances: Tolerances) -> Iterator[int]:
    if series.paths == [""]:
        numbers, band = series.numbers[:, 0].tolist(), tolerances[series.name]
        held = numbers[0]
        for row, number in enumerate(numbers):
            if abs(number - held) > band:
                held = number
                yield row
        return
    bands, last = np.zeros(len(series.paths)), 0
    for signal in series.signals:
        bands[signal.columns] = tolerances[signal.name]
    for row, restated in enumerate(np.diff(series.states).tolist(), 1):
        if restated or (series.paths and (np.abs(series.numbers[row] - series.numbers[last]) > bands).any()):
            last = row
            yield row
