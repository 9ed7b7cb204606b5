"""Plays a recording every way, and scores the far copies."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gotl_models.network.spec import AnyNetwork
from gotl_models.preview import settings
from gotl_models.preview.media import medium_of
from gotl_models.preview.player import MONTH_S, Copy, Playback, Player
from gotl_models.preview.recording import Floats, Recording, Series
from gotl_models.preview.rivals import Rivals
from gotl_models.preview.settings import Tolerances
from gotl_models.progress import progress

GOTL, EVERYTHING, THROTTLE, ON_CHANGE = "gotl", "everything", "throttle", "mqtt_on_change"

# Seconds of the player's counted work.
WORK_S, POINT_WORK_S = 21.0, 0.3
_FACTORS = (1 / 16, 1 / 4, 1.0, 4.0, 16.0)
_FIRST_TICKS, _GROWTH = 8, 16
_THROTTLE_POINTS = 8


class Error(NamedTuple):
    rms: float
    worst: float


@dataclass(frozen=True)
class PreviewScore:
    size_bytes: float
    """For the whole recording."""
    bytes_per_month: float
    samples_sent: float
    errors: dict[str, Error]
    """By signal, in its units."""
    overall: Error
    """Over the signals that move, in shares of each one's range."""
    up_share: float


@dataclass(frozen=True)
class Study:
    recording: Recording
    played: Recording
    tolerances: Tolerances
    scores: dict[str, PreviewScore]
    copies: list[Copy]
    setup_bytes: float
    refused: dict[str, int]
    throttle_ms: float
    link_kbit_s: float
    curve_excerpt: Recording
    curves: dict[str, list[PreviewScore]]


def held_by(copy: Copy, series: Series, last_gap_ms: float) -> Floats:
    """The copy as it stands just before each sample is replaced by the next."""
    until_ms = np.append(series.time_ms[1:], series.time_ms[-1] + last_gap_ms)
    return copy.numbers[np.searchsorted(copy.time_ms, until_ms) - 1]


def study(
    recording: Recording,
    tolerances: Tolerances,
    network: AnyNetwork | None,
    budget: str | None,
    work_s: float,
) -> Study:
    bench = _Bench(recording, network)
    with progress("Drawing the curve", len(_FACTORS) + 1) as advance:
        excerpt, whole_s = bench.size_up(tolerances, budget)
        advance(1)
        rivals = Rivals(excerpt, medium_of(network))
        curves: dict[str, list[PreviewScore]] = {GOTL: [], ON_CHANGE: []}
        usual = {
            each.name: tolerances[each.name] or settings.DEFAULT_SHARE * each.span
            for each in recording.signals
        }
        for factor in _FACTORS:
            scaled = {name: factor * size for name, size in usual.items()}
            curves[GOTL].append(bench.score(excerpt, bench.player(scaled, None).play(excerpt)))
            curves[ON_CHANGE].append(bench.score(excerpt, rivals.on_change(scaled)))
            advance(1)
    periods_ms = np.geomspace(2 * excerpt.usual_gap_ms, excerpt.duration_ms / 8, _THROTTLE_POINTS)
    curves[THROTTLE] = [bench.score(excerpt, rivals.throttle(period_ms)) for period_ms in periods_ms]
    curves[EVERYTHING] = [bench.score(excerpt, rivals.everything())]

    played, player = recording.excerpt(min(work_s / whole_s, 1.0)), bench.player(tolerances, budget)
    with progress("Playing", len(played.ticks_ms)) as advance:
        ours = player.play(played, advance)
    medium = medium_of(network)
    rivals = Rivals(played, medium)
    throttle_ms = rivals.period_for(ours.size_bytes)
    scores = {
        GOTL: bench.score(played, ours),
        EVERYTHING: bench.score(played, rivals.everything()),
        THROTTLE: bench.score(played, rivals.throttle(throttle_ms)),
        ON_CHANGE: bench.score(played, rivals.on_change(tolerances)),
    }
    return Study(
        recording,
        played,
        tolerances,
        scores,
        ours.copies,
        player.setup_bytes,
        player.refused,
        throttle_ms,
        medium.kbit_s,
        excerpt,
        curves,
    )


class _Bench:
    def __init__(self, recording: Recording, network: AnyNetwork | None) -> None:
        self._recording, self._network = recording, network

    def player(self, tolerances: Tolerances, budget: str | None) -> Player:
        files = settings.load(settings.to_toml(self._recording, tolerances, budget))
        return Player(files, medium_of(self._network))

    def size_up(self, tolerances: Tolerances, budget: str | None) -> tuple[Recording, float]:
        """An excerpt that is quick enough to play for each point of the curve, and the work of the whole."""
        share = _FIRST_TICKS / len(self._recording.ticks_ms)
        while True:
            excerpt, player = self._recording.excerpt(share), self.player(tolerances, budget)
            player.play(excerpt)
            work_s = player.work_us / 1e6
            if excerpt.share == 1 or work_s > POINT_WORK_S / 2:
                return excerpt, work_s / excerpt.share
            share *= min(POINT_WORK_S / work_s, _GROWTH)

    def score(self, played: Recording, outcome: Playback) -> PreviewScore:
        errors, shares = {}, []
        for series, copy in zip(played.series, outcome.copies, strict=True):
            last_gap_ms = played.duration_ms + played.usual_gap_ms - series.time_ms[-1]
            off = np.abs(held_by(copy, series, last_gap_ms) - series.numbers)
            off = off if series.scored is None else off[series.scored]
            for signal in series.signals:
                own = off[:, signal.columns]
                own = own[~np.isnan(own)]
                worst = float(own.max(initial=0))
                rms = worst and worst * math.sqrt(np.mean((own / worst) ** 2))
                errors[signal.name] = Error(rms, worst)
                if signal.span:
                    shares.append(Error(rms / signal.span, worst / signal.span))
        overall = Error(
            math.sqrt(sum(each.rms**2 for each in shares) / max(len(shares), 1)),
            max((each.worst for each in shares), default=0.0),
        )
        size_bytes = outcome.size_bytes / played.share
        per_month = size_bytes * 1000 * MONTH_S / self._recording.duration_ms
        return PreviewScore(
            size_bytes, per_month, sum(outcome.sent) / played.share, errors, overall, outcome.up_share
        )
