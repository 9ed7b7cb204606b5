"""Tunes a rule for a case, on seeds that no report uses.

Settings lie on a lattice. A level is the signal's own size times a power of two, for each plant and each
component. A scan finds the valley, and a pattern search walks down it, first on short runs and then on full
ones. It stops where no neighbour is better, and the lattice has no edge but those of the options themselves.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from gotl.plants.spec import PlantSpec
from gotl_models.bench.cache import remembered
from gotl_models.bench.case import FIRST_TUNING_SEED, Case, Entrant, Group
from gotl_models.network.spec import load_radio
from gotl_models.sim.scenario import Scores, in_parallel

# The options of each rule that are searched.
KNOBS = {
    "all": ("ack_every_ms",),
    "rate": ("every", "ack_every_ms"),
    "deadband": ("level", "gap", "heartbeat", "ack_every_ms"),
    "threshold": ("level", "gap", "ack_every_ms"),
    "zero-wait": ("level", "ack_every_ms"),
    "vou": ("level", "ack_every_ms"),
    "acp": (),
    "acp+": (),
}
_ACK_EVERY_MS = (0, 60, 250, 1000)  # the sender asks once a second in any case
_PER_OCTAVE = 4
_BOUNDS = {"every": (0, 99), "gap": (0, 50), "ack_every_ms": (0, 3), "guard": (0, 1), "hold": (0, 1)}
_ROUGH_STEPS, _FINE_STEPS = 40_000, 200_000
_ROUGH_SHARE = 0.25
_LEAST_GAIN = 0.003
_FINALISTS = 4

Point = dict[str, int]
"""Keys are `guard`, `hold`, `ack_every_ms`, OPTION/GROUP, and `part`/GROUP/COMPONENT. Zero if absent."""


@dataclass(frozen=True)
class Tuning:
    """What is to be tuned, and how."""

    rule: str
    published: bool = False
    """As the paper ran its rivals: an ACK for every packet, its frame sizes, no guard and no holding."""
    given: tuple[tuple[str, str], ...] = ()
    """Options that stay as they are."""
    for_use: bool = False
    """For a real daemon: guard and holding stay on, and every lost loop counts, not just the typical loop."""
    effort: float = 1.0


@dataclass(frozen=True)
class Tuned:
    entrant: Entrant
    error: float
    """The typical MSE on the tuning seeds."""
    points: list[Point] = field(repr=False)
    """The best few, best first."""


def tune(case: Case, tuning: Tuning, *, rough: bool = False) -> Tuned:
    """The best settings found. `rough` stops after the short runs, which is enough to rule a rival out."""
    search = _Search(case, tuning, rough)

    def compute() -> Tuned:
        return search.descend(search.scan() if rough else tune(case, tuning, rough=True).points)

    return remembered(Tuned, case, search.entrant(search.start), (tuning, rough), compute)


def typical_error(case: Case, mse: np.ndarray, trim: float = 0.25) -> float:
    """The geometric mean of the middle half of each group's MSEs: like the median, but smooth."""
    means = []
    for values in case.by_group(mse):
        logs = np.sort(np.log(values[~np.isnan(values)] + 1e-300))
        cut = int(trim * len(logs))
        if len(logs):
            means.append(logs[cut : len(logs) - cut].mean())
    return math.exp(np.mean(means)) if means else 1e300


class _Search:
    def __init__(self, case: Case, tuning: Tuning, rough: bool) -> None:
        self._tuning, self._rough = tuning, rough
        self._case = replace(case, warmup_s=min(case.warmup_s, case.seconds / 10))
        if rough:
            self._case = self._case.shortened(_ROUGH_SHARE)
        steps = (_ROUGH_STEPS if rough else _FINE_STEPS) * tuning.effort
        first = FIRST_TUNING_SEED + (0 if rough else 10_000)
        self._seeds = range(first, first + min(math.ceil(steps / max(self._case.steps, 1)), 10_000))
        fixed = {*dict(tuning.given), *(["ack_every_ms"] if tuning.published else [])}
        self._options = [option for option in KNOBS[tuning.rule] if option not in fixed]
        self._switches = [] if tuning.published or tuning.for_use else ["guard", "hold"]
        self._errors: dict[Entrant, float] = {}
        self._points: dict[Entrant, Point] = {}
        self.start: Point = {"guard": 1, "hold": 1, "ack_every_ms": 3}

    def entrant(self, point: Point) -> Entrant:
        specs = tuple((group.name, self._spec(point, group)) for group in self._case.groups)
        return Entrant(
            self._tuning.rule,
            specs,
            bool(point["guard"]),
            bool(point["hold"]),
            published=self._tuning.published,
        )

    def scan(self) -> list[Point]:
        points = [self.start]
        ranges = {"level": range(-8, 17, 4), "every": range(0, 17, 2), "gap": (0, 2)}
        for option in ranges.keys() & self._options:
            keys = [f"{option}/{group.name}" for group in self._case.groups]
            points = [point | dict.fromkeys(keys, value) for point in points for value in ranges[option]]
        return sorted(points, key=lambda point: sorted(point.items()))

    def descend(self, points: list[Point]) -> Tuned:
        best, error = self._best(points)
        improved = True
        while improved:
            improved = False
            for moves in self._moves():
                while True:
                    point, lower = self._best([best, *(_moved(best, move) for move in moves)])
                    if lower >= error * (1 - _LEAST_GAIN):
                        break
                    best, error, improved = point, lower, True
        ranked = sorted(self._errors, key=self._errors.__getitem__)[:_FINALISTS]
        return Tuned(self.entrant(best), error, [self._points[entrant] for entrant in ranked])

    def _moves(self) -> Iterator[list[Point]]:
        """Sets of steps; each is followed for as long as it helps."""
        stride = 2 if self._rough else 1
        for group in self._case.groups:
            level, gap = f"level/{group.name}", f"gap/{group.name}"
            for option in self._options:
                key = f"{option}/{group.name}"
                if option in ("level", "every"):
                    yield _both_ways({key: stride})
                elif option == "heartbeat":
                    yield _both_ways({key: 2 * stride})
                elif option == "gap":
                    # A longer gap calls for a lower level, so the valley runs aslant.
                    yield _both_ways({gap: 1}) + _both_ways({gap: 1, level: -stride})
            if "level" in self._options and group.plant.states > 1:
                for i in range(group.plant.states):
                    yield _both_ways({f"part/{group.name}/{i}": 3 * stride})
        if "ack_every_ms" in self._options:
            yield _both_ways({"ack_every_ms": 1}) + _both_ways({"ack_every_ms": 3})
        for switch in self._switches:
            yield _both_ways({switch: 1})

    def _best(self, points: list[Point]) -> tuple[Point, float]:
        entrants = [self.entrant(point) for point in points]
        new = {e: point for e, point in zip(entrants, points, strict=True) if e not in self._errors}
        self._points |= new
        self._errors.update(zip(new, in_parallel(self._error, new), strict=True))
        errors = [self._errors[entrant] for entrant in entrants]
        return points[int(np.argmin(errors))], min(errors)

    def _error(self, entrant: Entrant) -> float:
        scenario = entrant.scenario(self._case)
        mse = Scores(np.stack([scenario.tally(seed) for seed in self._seeds])).mse
        return typical_error(self._case, mse, 0.0 if self._tuning.for_use else 0.25)

    def _spec(self, point: Point, group: Group) -> str:
        def at(option: str) -> int:
            return point.get(f"{option}/{group.name}", 0)

        sizes = _sizes(group.plant)[self._tuning.rule == "threshold"]
        notches = [at("level") + point.get(f"part/{group.name}/{i}", 0) for i in range(len(sizes))]
        values: Mapping[str, object] = {
            "level": "/".join(f"{min(s * _power(k), 1e9):.3g}" for s, k in zip(sizes, notches, strict=True)),
            "every": f"{_power(at('every')):.3g}",
            "gap": max(at("gap") + 1, round(2 ** ((at("gap") + 1) / 2))),
            "heartbeat": min(math.ceil(20 * _power(at("heartbeat"))), 10**9),
            "ack_every_ms": _ACK_EVERY_MS[point["ack_every_ms"]],
        }
        options = [*self._tuning.given, *((option, values[option]) for option in self._options)]
        return ",".join([self._tuning.rule, *(f"{key}={value}" for key, value in options)])


def _power(notches: int) -> float:
    return math.pow(2, notches / _PER_OCTAVE)


def _both_ways(move: Point) -> list[Point]:
    return [move, {key: -step for key, step in move.items()}]


def _moved(point: Point, move: Point) -> Point:
    moved = dict(point)
    for key, step in move.items():
        low, high = _BOUNDS.get(key.partition("/")[0], (-400, 400))
        moved[key] = max(low, min(point.get(key, 0) + step, high))
    return moved


@lru_cache(maxsize=64)
def _sizes(plant: PlantSpec) -> tuple[list[float], list[float]]:
    """Each component's usual move in a step, and its usual deviation, when every sample is sent."""
    alone = Case("", load_radio("ieee802154"), (Group("", plant, 1),), 3 * plant.period_ms, 0.0)
    rows = Entrant("all").scenario(alone).log(FIRST_TUNING_SEED)[0]
    x, reference = rows["x"][:, : plant.states], rows["reference"][:, : plant.states]
    moves, deviations = (_usual(values) for values in (np.diff(x, axis=0), x - reference))
    return moves, deviations


def _usual(values: np.ndarray) -> list[float]:
    # The median passes over set-point steps. A signal that mostly rests has none, and gets its RMS.
    median, rms = 1.5 * np.median(abs(values), axis=0), np.sqrt((values**2).mean(axis=0))
    return [float(m if m > r / 100 else r or 1.0) for m, r in zip(median, rms, strict=True)]
