"""Loss and the spread of the round trip, in traces and on a network: how sure each is, and where they part."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import binom

from gotl_models.network.replay import OUTCOME, outcome_of
from gotl_models.network.sends import Floats, Sends
from gotl_models.network.spec import AnyNetwork

_ENOUGH_ROUND_TRIPS, _LEAST_ANSWERED = 200, 0.7
_MODELLED_FRAMES, _MOST_REPLAYS = 50_000, 16
_BLOCKS, _RESAMPLES, _MOST_RESAMPLED = 20, 200, 40_000
_LOAD_WINDOW_MS = 500.0
_HEAVY_SHARE = 0.2
_SPELL_MS = 1000.0
_OWN_QUEUE_MS = 100.0

_QUANTILES = {"median": 0.5, "90th percentile": 0.9, "99th percentile": 0.99}
# A model may be this far outside the traces' interval: a share of the value, and an amount by unit.
_SLACK = 0.15
_SLACK_OF = {"ms": 2.0, "share": 0.01}
_SPELL_SLACK = 0.2


@dataclass(frozen=True)
class Figure:
    name: str
    unit: str
    traces: float
    low: float
    high: float
    """With `low`, the 95% interval of the traces' value."""
    model: float
    slack: float

    @property
    def off(self) -> bool:
        return not (1 - _SLACK) * self.low - self.slack <= self.model <= (1 + _SLACK) * self.high + self.slack

    @property
    def error(self) -> float:
        """Of a time, as a log ratio; of a share, weighted so that five points count as a fifth in time."""
        if self.unit == "ms":
            return abs(float(np.log((self.model + self.slack) / (self.traces + self.slack))))
        return abs(self.model - self.traces) * (4.0 if self.slack < _SPELL_SLACK else 0.5)

    def text(self, value: float) -> str:
        if value == np.inf:
            return "no bound"
        return f"{value:,.1f} ms" if self.unit == "ms" else f"{value:.2%}"


@dataclass(frozen=True)
class Match:
    figures: list[Figure]
    round_trips_ms: tuple[Floats, Floats]
    """In the traces and in the model."""
    delay_error: float
    """Of the mean one-way delay, as a log ratio. Zero if the traces have none."""

    @property
    def error(self) -> float:
        return float(np.mean([figure.error for figure in self.figures]))

    @property
    def misfits(self) -> list[str]:
        return [
            f"{each.name}: {each.text(each.traces)} in the traces, and {each.text(each.model)} in the model"
            for each in self.figures
            if each.off
        ]


def recorded(sends: Sends) -> Floats:
    return np.array([sends[name] for name in OUTCOME], float)


def goes_by_delays(sends: Sends) -> bool:
    """Whether one-way delays tell more: round trips are few, or the sender gave up on many of them."""
    outcome = recorded(sends)
    _, delays, rtts = np.isfinite(outcome).sum(axis=1)
    awaited = ((outcome[0] == 1) & (sends["ack_bytes"] > 0)).sum()
    return bool(delays > 1.5 * rtts and (rtts < _ENOUGH_ROUND_TRIPS or rtts < _LEAST_ANSWERED * awaited))


def round_trips_ms(sends: Sends, outcome: Floats) -> Floats:
    """NaN where unknown. To a one-way delay is added a way back without a queue."""
    if not goes_by_delays(sends):
        return np.asarray(outcome[2])
    one_way_ms = (outcome[1] - 0.5) * sends["step_ms"]
    return np.asarray(one_way_ms + np.min(one_way_ms, initial=np.inf, where=np.isfinite(one_way_ms)))


class Judge:
    """Sets networks beside one table of traces."""

    def __init__(self, sends: Sends, seed: int) -> None:
        self._sends, self._seed = sends, seed
        at_ms, outcome = sends["at_ms"], recorded(sends)
        self._by_delays = goes_by_delays(sends)
        self._known = np.isfinite(outcome[0])
        self._rtt_ms = round_trips_ms(sends, outcome)
        self._later = np.searchsorted(at_ms, at_ms + _SPELL_MS).clip(max=len(sends) - 1)
        total = sends["size_bytes"].cumsum()
        load = total - total[np.searchsorted(at_ms, at_ms - _LOAD_WINDOW_MS)]
        light, heavy = np.quantile(load, (_HEAVY_SHARE, 1 - _HEAVY_SHARE))
        self._loads = {"light": load <= light, "heavy": load >= heavy} if heavy > 2 * light > 0 else {}
        self._slow_ms = max(np.nanquantile(self._rtt_ms, 0.9), 1.5 * np.nanmedian(self._rtt_ms) + 2)
        columns = self._columns(outcome[0], self._rtt_ms)
        self._values = self._measure(columns)
        # Whole stretches are redrawn, since stalls and losses come in runs.
        blocks = np.array_split(columns[:, :: 1 + len(sends) // _MOST_RESAMPLED], _BLOCKS, axis=1)
        draws = np.random.default_rng(seed).integers(_BLOCKS, size=(_RESAMPLES, _BLOCKS))
        self._resampled = [self._measure(np.hstack([blocks[index] for index in draw])) for draw in draws]

    @property
    def queues_with_load(self) -> bool:
        light_ms, heavy_ms = (
            self._values.get(f"Round trip at {name} load, median") for name in ("light", "heavy")
        )
        return light_ms is not None and heavy_ms is not None and heavy_ms > light_ms + _OWN_QUEUE_MS

    def match(self, network: AnyNetwork, frames: int = _MODELLED_FRAMES) -> Match:
        """Short traces are replayed several times, to make up about so many `frames`."""
        parts, delays = [], []
        for replay in range(np.clip(frames // len(self._sends), 1, _MOST_REPLAYS)):
            outcome = outcome_of(network, self._sends, (self._seed + replay) % 2**63, anywhere=replay > 0)
            rtt_ms = round_trips_ms(self._sends, outcome)
            if not (
                self._sends.round_trips or self._by_delays
            ):  # a sender stops waiting, so its traces lack the late ACKs
                rtt_ms = np.where(rtt_ms <= 1.2 * np.nanmax(self._rtt_ms) + 2, rtt_ms, np.nan)
            parts.append(self._columns(outcome[0], rtt_ms))
            delays.append(_finite(outcome[1]))
        columns = np.hstack(parts)
        modelled, figures = self._measure(columns), []
        for name, value in self._values.items():
            others = [each[name] for each in self._resampled if name in each] or [value]
            low, high = np.quantile(others, (0.025, 0.975))
            unit = "ms" if name.startswith("Round trip") else "share"
            if name.startswith("Lost"):  # to have seen none does not show that there are none
                high = max(high, 3 / self._known.sum())
            if share := _QUANTILES.get(name.removeprefix("Round trip, ")):
                high = max(high, self._at_most_ms(share))
            slack = _SPELL_SLACK if name.startswith("Slow") else _SLACK_OF[unit]
            if unit == "ms" and self._by_delays:  # they are counted in whole steps
                slack += self._sends.step_ms
            bounds = float(min(low, value)), float(max(high, value))
            label = name.replace("trip", "trip by delays") if self._by_delays else name
            figures.append(Figure(label, unit, value, *bounds, modelled.get(name, 0.0), slack))
        both = _finite(self._sends["delay_steps"]), np.concatenate(delays)
        delay_error = abs(np.log(both[1].mean() / both[0].mean())) if min(map(len, both)) >= _BLOCKS else 0.0
        return Match(figures, (_finite(self._rtt_ms), _finite(columns[1])), float(delay_error))

    def _at_most_ms(self, share: float) -> float:
        """Redrawing never passes the longest round trip seen, which in a short log bounds nothing."""
        timed = np.sort(_finite(self._rtt_ms))
        index = int(binom.ppf(0.975, len(timed), share))
        return float(timed[index]) if index < len(timed) else np.inf

    def _columns(self, delivered: Floats, rtt_ms: Floats) -> Floats:
        lost = np.where(self._known, 1 - delivered, np.nan)
        later_ms = rtt_ms[self._later]
        again = np.where((rtt_ms > self._slow_ms) & np.isfinite(later_ms), later_ms > self._slow_ms, np.nan)
        return np.array([lost, rtt_ms, again, *self._loads.values()], float)

    def _measure(self, columns: Floats) -> dict[str, float]:
        lost, rtt_ms, again, *loads = columns
        values = {}
        if len(timed := _finite(rtt_ms)):
            found = np.quantile(timed, list(_QUANTILES.values()))
            values = {f"Round trip, {name}": each for name, each in zip(_QUANTILES, found, strict=True)}
        shares = {"Lost": lost}
        if self._sends.open_loop:  # a sender that gives way ends a slow spell, and its replay does not
            shares["Slow again a second later"] = again
        for name, chosen in zip(self._loads, loads, strict=True):
            shares[f"Lost at {name} load"] = lost[chosen > 0]
            if len(timed := _finite(rtt_ms[chosen > 0])) >= _BLOCKS:
                values[f"Round trip at {name} load, median"] = np.median(timed)
        values |= {
            name: known.mean() for name, each in shares.items() if len(known := _finite(each)) >= _BLOCKS
        }
        return {name: float(value) for name, value in values.items()}


def _finite(values: Floats) -> Floats:
    return values[np.isfinite(values)]
