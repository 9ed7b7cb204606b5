"""Fitting an IP link to traces: its rate from where it was full, and its delay and loss from where it was not."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gotl_models.network.figures import Judge, Match, recorded, round_trips_ms
from gotl_models.network.ip import HEADER_BYTES
from gotl_models.network.ip_spec import IpNetwork
from gotl_models.network.sends import Floats, Sends
from gotl_models.network.stalls import Delays, fit_delays, stalls_of

MIN_ROUND_TRIPS = 50
ROOMY_KBIT_S = 10_000.0
_KBIT_S = (0.1, 1e6)
_BUFFER_BYTES = (100, 100_000_000)
_DEEP_BUFFER_S = 10.0
_QUEUED_MS = 20.0  # more than jitter is likely to explain
_PIECE_MS = 400.0
_LEAST_PIECES, _MOST_PIECES = 3, 3000
_OVERLOAD = 1.1
_ABOVE_PEAK = 1.05  # a sensor leaves a little of a full line unused
_LIGHT_WAIT_MS = 2.0
_BURST_LAGS = 4
_RATE_STEP, _RATES_TRIED = 1.3, 41
_EXPLAINED = 0.7  # of the spread, at most, may be left
# A bolder reading must lower the error by this much.
_MARGIN = 0.02


@dataclass(frozen=True)
class IpFit:
    network: IpNetwork
    match: Match
    rate_measured: bool


@dataclass(frozen=True)
class _Full:
    """What the line did while it had a queue."""

    seconds: Floats
    kbit_s: Floats
    buffer_bytes: float | None

    @property
    def mean_kbit_s(self) -> float:
        return float(np.average(self.kbit_s, weights=self.seconds))


def fit_ip(
    sends: Sends, judge: Judge, seed: int, assumed_kbit_s: float | None, probed: bool, held_back: bool
) -> IpFit:
    """Where the line was never full it gets `assumed_kbit_s`, or else the least rate that matches the traces.

    `held_back`: the sensors had samples for which they found no room, so the line was full whatever its queue.
    """
    traces = _Traces(sends, seed)

    def tried(network: IpNetwork, measured: bool) -> IpFit:
        return IpFit(network, judge.match(network), measured)

    best = tried(traces.roomy(max(assumed_kbit_s or ROOMY_KBIT_S, traces.peak_kbit_s)), False)
    for network in traces.filled():
        fit = tried(network, True)
        # Stalls can mimic the spread of our own queue, but would then promise a rate that is not there.
        if (
            (probed or judge.queues_with_load) and not best.rate_measured
        ) or fit.match.error < best.match.error - _MARGIN:
            best = fit
    if not best.rate_measured and (paced := traces.paced(held_back)):
        return tried(paced, True)
    if not best.rate_measured and assumed_kbit_s is None:
        # A sensor that has too much to send holds the line just full, with no queue to show for it.
        rate_kbit_s = 1.02 * traces.peak_kbit_s
        while rate_kbit_s < ROOMY_KBIT_S:
            if (
                fit := tried(traces.roomy(rate_kbit_s, least=True), False)
            ).match.error < best.match.error + _MARGIN:
                return fit
            rate_kbit_s *= _RATE_STEP
    return best


class _Traces:
    def __init__(self, sends: Sends, seed: int) -> None:
        self._sends, self._seed = sends, seed
        outcome = recorded(sends)
        self._at_ms, self._delivered = np.asarray(sends["at_ms"], float), outcome[0]
        self._bytes = np.asarray(sends["size_bytes"], float) + HEADER_BYTES
        self._rtt_ms = round_trips_ms(sends, outcome)
        self._timed = np.isfinite(self._rtt_ms)
        self._seconds = (
            sends.frames.group_by("run").agg("run_ms")["run_ms"].list.max().to_numpy().sum() / 1000
        )
        self.peak_kbit_s = self._load_kbit_s(1, 0.98)
        self._everything = np.ones(len(sends), bool)
        self._delays = fit_delays(self._rtt_ms[self._timed])

    def _load_kbit_s(self, window_s: float, share: float) -> float:
        """What this share of the windows with any frames stay under."""
        window = (self._at_ms // (1000 * window_s)).astype(int)
        sums = np.bincount(np.unique(window, return_inverse=True)[1], self._bytes)
        return max(_KBIT_S[0], float(np.quantile(sums, share)) / 125 / window_s)

    def roomy(self, rate_kbit_s: float, least: bool = False) -> IpNetwork:
        # Fitted once for all rates, so the time on the line comes off afterwards.
        line_ms = 8 * float(np.median(self._bytes)) * (1 - self._delays.stalled) / rate_kbit_s
        how = "the least that matches" if least else "assumed"
        rate = f"The rate of {rate_kbit_s:,.0f} kbit/s is {how}: the traces do not show one"
        values = self._values(self._delays, self._everything, np.array([rate_kbit_s]), None, line_ms)
        return self._network(values, rate_kbit_s, None, rate)

    def paced(self, held_back: bool) -> IpNetwork | None:
        """A sensor keeps a full line's queue short. The rate is the one whose queue explains the delays."""
        # A frame may have been lost before the line or after it.
        carried = self._bytes * (self._delivered != 0)

        def rest_ms(kbit_s: float, sizes: Floats) -> Floats:
            line_ms = 8 * sizes / kbit_s
            return np.asarray(self._rtt_ms - _waits_ms(self._at_ms, line_ms) - line_ms)[self._timed]

        def spread_ms(line: tuple[float, Floats]) -> float:
            rest = rest_ms(*line)
            return float(np.abs(rest - np.median(rest)).mean())

        kbit_s = self.peak_kbit_s
        for span in (4.0, 1.1):
            rates = kbit_s * np.geomspace(1 / span, span, _RATES_TRIED)
            kbit_s, sizes = min(itertools.product(rates.tolist(), (self._bytes, carried)), key=spread_ms)
        how, rest = "explains how the round trip follows the load", rest_ms(kbit_s, sizes)
        if self._sends.round_trips or spread_ms((kbit_s, sizes)) >= _EXPLAINED * spread_ms((np.inf, sizes)):
            if not held_back:
                return None
            # Jitter has hidden the queue. The buffer lets single seconds exceed the rate.
            kbit_s, sizes = _ABOVE_PEAK * self._load_kbit_s(4, 0.9), self._bytes
            how = "is about the most for which the sensors found room"
            rest = (self._rtt_ms - 8 * sizes / kbit_s)[self._timed]
        # No stalls: the sensor gave way to any that there were, and a replay of its frames would not.
        delays = fit_delays(rest.clip(0))
        delays = replace(delays, shares=0 * delays.shares)
        kbit_s /= max(0.2, sizes.sum() / self._bytes.sum())
        rate = f"A line of {kbit_s:,.0f} kbit/s {how}"
        return self._network(
            self._values(delays, self._everything, np.array([kbit_s]), None), kbit_s, None, rate
        )

    def filled(self) -> Iterator[IpNetwork]:
        """If the traces filled the line: a link of its mean rate, and one whose rate moves as the line's did."""
        full = None if self._sends.round_trips else self._full()
        if full is None:
            return
        line_ms = 8 * self._bytes / full.mean_kbit_s
        wait_ms = _waits_ms(self._at_ms, 8 * self._bytes / np.quantile(full.kbit_s, 0.02))
        light = wait_ms <= max(_LIGHT_WAIT_MS, np.sort(wait_ms[self._timed])[:MIN_ROUND_TRIPS][-1])
        delays = fit_delays((self._rtt_ms - line_ms)[light & self._timed].clip(0))
        # What was lost on the way had used the line too.
        kbit_s = full.kbit_s / max(0.2, np.nanmean(self._delivered[light]))
        low, high = np.quantile(full.kbit_s, (0.05, 0.95))
        rate = (
            f"The line was full for {full.seconds.sum():.0f} s, and then carried {full.mean_kbit_s:,.0f} kbit/s "
            f"(nine tenths of the time {low:,.0f} to {high:,.0f})"
        )
        mean = np.array([np.average(kbit_s, weights=full.seconds)])
        for rates, seconds in ((mean, None), (kbit_s[:_MOST_PIECES], full.seconds[:_MOST_PIECES])):
            yield self._network(self._values(delays, light, rates, seconds), mean[0], full.buffer_bytes, rate)

    def _full(self) -> _Full | None:
        timed = np.flatnonzero(self._timed)
        sent_ms = self._at_ms[timed]
        left_ms = np.maximum.accumulate(sent_ms + self._rtt_ms[timed] - np.nanmin(self._rtt_ms))
        offered = self._bytes.cumsum()[timed]
        carried = (self._bytes * np.nan_to_num(self._delivered)).cumsum()[timed]
        # The line cannot have rested between two frames if the second was sent well before the first left.
        busy = sent_ms[1:] < left_ms[:-1] - _QUEUED_MS
        spans: list[tuple[int, int]] = []
        for first, last in np.flatnonzero(np.diff(busy, prepend=False, append=False)).reshape(-1, 2):
            count = int((left_ms[last] - left_ms[first]) // _PIECE_MS)
            marks = np.linspace(left_ms[first], left_ms[last], count + 1)
            cuts = np.unique(np.searchsorted(left_ms, marks).clip(first, last))
            spans += itertools.pairwise(cuts)
        if len(spans) < _LEAST_PIECES:
            return None
        begin, end = np.array(spans).T
        took_ms, got = left_ms[end] - left_ms[begin], carried[end] - carried[begin]
        given = offered[end] - offered[begin]
        if not (given * took_ms > _OVERLOAD * got * (sent_ms[end] - sent_ms[begin])).any():
            return None  # it kept up with us, so the queue was somebody else's
        queued = (carried - np.interp(sent_ms, left_ms, carried))[1:][busy]
        usual = np.nanmean(self._delivered[timed[:-1][~busy] + 1]) if not busy.all() else 1.0
        overflowed = got.sum() / given.sum() < usual - 0.03
        return _Full(
            took_ms / 1000, 8 * got / took_ms, float(np.quantile(queued, 0.9)) if overflowed else None
        )

    def _values(
        self, delays: Delays, chosen: Any, kbit_s: Floats, seconds: Floats | None, line_ms: float = 0.0
    ) -> dict[str, Any]:
        delay_ms = max(0.0, delays.delay_ms - line_ms / 2)
        values: dict[str, Any] = {"delay_ms": round(delay_ms, 3), "jitter_ms": round(delays.jitter_ms, 3)}
        values |= self._losses(chosen, delay_ms)
        stalls = stalls_of(delays, self._seconds, np.random.default_rng(self._seed))
        if stalls:  # the line does its work between them
            kbit_s = kbit_s * np.sum(stalls) / sum(run_s for run_s, _ in stalls)
        kbit_s = kbit_s.clip(*_KBIT_S).round(1)
        if seconds is None and not stalls:
            return values | {"rate_kbit_s": float(kbit_s[0])}
        stages = _stages(stalls, kbit_s, seconds)
        return values | {"schedule": [(max(0.001, round(float(s), 3)), float(rate)) for s, rate in stages]}

    def _losses(self, chosen: Any, delay_ms: float) -> dict[str, float]:
        """Bursts show as losses that follow losses, less and less as the frames lie further apart."""
        known = chosen & np.isfinite(self._delivered)
        lost, at_ms = self._delivered[known] == 0, self._at_ms[known]
        share, bursts, values = min(float(lost.mean()), 0.99), 0.0, {}
        pairs = np.array([(lost[lag:] & lost[:-lag]).sum() for lag in range(1, _BURST_LAGS + 2)])
        by_chance = share * lost.sum()
        if pairs[0] > by_chance + 3 * np.sqrt(by_chance) + 2:
            extra = (pairs - by_chance).clip(0) / lost.sum()
            fading = np.clip(extra[1:].sum() / extra[:-1].sum(), 0.05, 0.999)
            odds = extra[0] / fading * share / (1 - share) ** 2
            bursts = min(odds / (1 + odds), share)
            gap_ms = max(0.1, float(np.diff(at_ms).clip(max=10 * np.quantile(np.diff(at_ms), 0.9)).mean()))
            burst_ms = min(-gap_ms / np.log(fading) / (1 - bursts), 3.6e6)
            values["burst_ms"] = round(float(burst_ms), 1)
        loss = 1 - (1 - share) / (1 - bursts)
        if self._sends.round_trips:  # each ping ran both risks twice
            loss = 1 - (1 - loss) ** 0.5
            bursts /= 2 - np.exp(-delay_ms / values.get("burst_ms", 1.0))
        return values | {"loss": round(max(0.0, float(loss)), 5), "burst_share": round(float(bursts), 5)}

    def _network(
        self, values: dict[str, Any], kbit_s: float, buffer_bytes: float | None, rate: str
    ) -> IpNetwork:
        deep_s = max(_DEEP_BUFFER_S, np.nanmax(self._rtt_ms) / 1000)
        size_bytes = int(np.clip(buffer_bytes or 125 * kbit_s * deep_s, *_BUFFER_BYTES))
        text = f"Fitted to {len(self._sends):,} frames, at loads up to {self.peak_kbit_s:,.1f} kbit/s. {rate}"
        return IpNetwork(description=text, buffer_bytes=size_bytes, **values)


def _waits_ms(at_ms: Floats, line_ms: Floats) -> Floats:
    """For a line that is first in, first out, of frames that each hold it for so long."""
    before_ms = line_ms.cumsum() - line_ms
    return np.asarray(before_ms + np.maximum.accumulate(at_ms - before_ms) - at_ms)


def _stages(
    stalls: list[tuple[float, float]], kbit_s: Floats, seconds: Floats | None
) -> list[tuple[float, float]]:
    """The stalls, with the line running between them at one rate or through a cycle of rates."""
    if seconds is None:
        return [stage for run_s, stall_s in stalls for stage in ((run_s, kbit_s[0]), (stall_s, 0.0))]
    stages: list[tuple[float, float]] = []
    index, left_s = 0, seconds[0]
    for run_s, stall_s in stalls:
        while run_s > left_s and len(stages) < _MOST_PIECES:
            stages.append((left_s, kbit_s[index]))
            run_s, index = run_s - left_s, (index + 1) % len(seconds)
            left_s = seconds[index]
        stages += [(run_s, kbit_s[index]), (stall_s, 0.0)]
        left_s = max(0.0, left_s - run_s)
    return stages or list(zip(seconds, kbit_s, strict=True))
