"""A site as its traces show it: its gateways and loops, their settings, their plants, and the policy that ran."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from gotl.plants.spec import PlantSpec
from gotl.policies import RULES, SHIPPED, LoadedPolicy, load_policy
from gotl_models.network.ip_spec import IpNetwork
from gotl_models.network.spec import AnyNetwork
from gotl_models.sim.scenario import MAX_GATEWAYS, MAX_LOOPS
from gotl_models.traces.table import STEP_MS, signals_of
from gotl_models.training.family import TrainingCase, any_plant
from gotl_models.training.identify import identify_plants
from gotl_protocol.errors import GotlError
from gotl_protocol.fleet.batch import LoopSettings
from gotl_protocol.fleet.messages import BadMessage, parse

_LONG_RUN_SHARE = 0.2  # of the rows of the longest
_IN_STEP = 0.15  # of a period


@dataclass(frozen=True)
class RecordedLoop:
    number: int
    label: str
    sender: int | None
    width: int
    period_ms: float
    goal: str | None
    settings: LoopSettings | None

    def could_be(self, plant: PlantSpec) -> bool:
        same_goal = self.goal is None or plant.monitor == (self.goal == "monitor")
        same_period = math.isclose(plant.period_ms, self.period_ms, rel_tol=0.15)
        return same_goal and same_period and plant.states == self.width


class Deployment:
    """Of the run with most loops, from when its settings and its policy were last changed."""

    def __init__(
        self, table: pl.DataFrame, plants: Sequence[PlantSpec], known: Iterable[LoadedPolicy]
    ) -> None:
        self.rows = _latest_rows(table)
        self.signals = signals_of(self.rows)
        loops = _loops(self.signals)
        if not loops:
            raise GotlError("the traces hold no signal to train on: only events, text or missing values")
        if any(loop.settings and loop.settings.codec == "codebook" for loop in loops):
            raise GotlError(
                "the sensors use a codebook, whose labels no model can judge; there is nothing to train"
            )
        self.loops = loops[:MAX_LOOPS]
        self.link: str | None = self.rows["link"][-1]
        names = self.signals.group_by("loop").agg(pl.col("model").last())["model"].unique()
        self.policy = policy_named(names[0], known) if len(names) == 1 and names[0] else None
        """The one that made the traces, if it is known."""
        self.identified = [] if plants else identify_plants(self.signals)
        self._given = tuple(plants)
        self._clocks = _clocks(self.signals, self.loops)
        self.doubt = self._doubt(len(loops))
        """Why no simulation can speak for this site; empty if one can."""

    def __str__(self) -> str:
        senders = len({loop.sender for loop in self.loops} - {None})
        text = f"{len(self.loops)} loop(s)" + (f" on {senders} gateway(s)" if senders else "")
        if all(loop.settings is None for loop in self.loops):
            return f"{text}, with the default settings, as the traces record none"
        changed = (loop.settings.model_dump(exclude_defaults=True) for loop in self.loops if loop.settings)
        names = sorted({name for each in changed for name in each} - {"max_frame_bytes"})
        return f"{text}, with " + (f"their own {', '.join(names)}" if names else "their default settings")

    def case(self, network: AnyNetwork, rng: np.random.Generator) -> TrainingCase:
        """The site on `network`. What the traces leave open is drawn afresh."""
        drawn = [found.draw(rng) for found in self.identified]
        own = {
            loop: plant for found, plant in zip(self.identified, drawn, strict=True) for loop in found.loops
        }
        kinds, unknown = drawn or self._given, any_plant(rng)
        plants, settings = [], [loop.settings or LoopSettings() for loop in self.loops]
        for i, loop in enumerate(self.loops):
            like = list(filter(loop.could_be, kinds)) or self._given
            like = like or [unknown.model_copy(update={"period_ms": loop.period_ms})]
            plants.append(_guarded(own.get(loop.number) or like[i % len(like)], loop.settings))
        # Without a record of the gateways: one on an IP link, and one for each loop on a radio.
        shared = isinstance(network, IpNetwork)
        senders = (
            loop.sender if shared or loop.sender is not None else -1 - i for i, loop in enumerate(self.loops)
        )
        counts = tuple(Counter(senders).values())
        if len(counts) > MAX_GATEWAYS:
            counts = (*counts[: MAX_GATEWAYS - 1], sum(counts[MAX_GATEWAYS - 1 :]))
        # Gateways that tick together may not after a restart.
        keys = list(zip(self._clocks, np.repeat(range(len(counts)), counts).tolist(), strict=False))
        together = rng.random() < 0.5
        return TrainingCase(
            network,
            tuple(plants),
            gateways=counts,
            settings=tuple(settings),
            udp=self.link in ("ip", "modem"),
            clocks=self._clocks if together else tuple(map(keys.index, keys)),
        )

    def _doubt(self, count: int) -> str:
        if count > MAX_LOOPS or len({loop.sender for loop in self.loops}) > MAX_GATEWAYS:
            return f"the simulator takes only {MAX_LOOPS} loops on {MAX_GATEWAYS} gateways"
        if (
            self.link == "ip"
            and self.signals.select(pl.col("frame_bytes").is_not_null().mean() > 0.99).item()
        ):
            return "the link had room for every sample, which leaves a model nothing to decide"
        kinds = self._given or [found.plant for found in self.identified]
        for loop in self.loops:
            if any(map(loop.could_be, kinds)):
                continue
            if not self._given:
                return f"no plant could be identified for loop {loop.label}; name a plant file"
            goal = f" and the goal {loop.goal}" if loop.goal else ""
            return (
                f"loop {loop.label} has {loop.width} component(s), a period of {loop.period_ms:.3g} ms{goal}, "
                "and no plant file is like that"
            )
        return ""


def policy_named(name: str, known: Iterable[LoadedPolicy]) -> LoadedPolicy | None:
    """The name comes from a gateway, so it is never taken for a file to read or a class to import."""
    if name.partition(",")[0].strip().lower() in RULES and not name.lower().endswith(".onnx"):
        try:
            return load_policy(name)
        except GotlError:  # options that this version does not take
            return None
    shipped = (load_policy(path.stem) for path in SHIPPED.glob("*.onnx"))
    return next((policy for policy in itertools.chain(known, shipped) if policy.name == name), None)


def _latest_rows(table: pl.DataFrame) -> pl.DataFrame:
    runs = table.group_by("run").agg(pl.len(), loops=pl.col("loop").n_unique())
    runs = runs.filter(pl.col("len") >= _LONG_RUN_SHARE * pl.col("len").max())
    rows = table.filter(run=runs.sort("loops", "len", "run")["run"][-1])
    # A month's budget moves by itself.
    settings = pl.col("settings").str.replace(r'"budget_kbit_s":[^,}]*', "")
    same = (each.eq_missing(each.last()).over("loop") for each in (settings, pl.col("model")))
    changed_ms = rows.filter(~pl.all_horizontal(same))["time_ms"].max()
    later = rows if changed_ms is None else rows.filter(pl.col("time_ms") > changed_ms)
    return later if later["loop"].n_unique() == rows["loop"].n_unique() else rows


def _loops(signals: pl.DataFrame) -> list[RecordedLoop]:
    """Those of one gateway follow each other. One with a single sample has no period, and is left out."""
    loops = signals.group_by("loop").agg(
        label=pl.coalesce("name", pl.col("loop").cast(pl.String)).last(),
        sender=pl.col("sender").last(),
        width=pl.col("x").list.len().last(),
        period_ms=STEP_MS,
        goal=pl.col("goal").last(),
        settings=pl.col("settings").last(),
    )
    rows = loops.filter(pl.col("period_ms") > 0).sort("sender", "loop").rows()
    try:
        return [RecordedLoop(*row[:-1], row[-1] and parse(LoopSettings, row[-1].encode())) for row in rows]  # type: ignore[call-arg]
    except BadMessage as error:
        raise GotlError(
            "the traces' column `settings` is not as a sensor records it; leave it empty"
        ) from error


def _guarded(plant: PlantSpec, settings: LoopSettings | None) -> PlantSpec:
    """The simulator gives the guard the plant's limits, but a sensor has those of its own settings."""
    if settings is None:
        return plant
    limits = tuple(
        (-math.inf if low is None else low, math.inf if high is None else high)
        for low, high in settings.limits[: plant.states]
    )
    return plant.model_copy(update={"limits": limits})


def _clocks(signals: pl.DataFrame, loops: Sequence[RecordedLoop]) -> tuple[int, ...]:
    """For each loop, the first that it ticks with: such loops share frames on one gateway, and collide on two.

    Empty unless daemons made the traces, as other times may be step numbers in disguise.
    """
    if any(loop.sender is None for loop in loops):
        return ()
    times = dict(signals.group_by("loop").agg(pl.col("time_ms").sort()).rows())
    times_ms = [np.array(times[loop.number]) for loop in loops]
    clocks: list[int] = []

    def in_step(own: int, other: int) -> bool:
        some_ms = times_ms[own][:: 1 + len(times_ms[own]) // 200]
        phase = np.interp(some_ms, times_ms[other], np.arange(len(times_ms[other])))
        return bool(np.median(np.abs(phase - phase.round())) <= _IN_STEP)

    for own in range(len(loops)):
        clocks.append(next((other for other in sorted(set(clocks)) if in_step(own, other)), own))
    return tuple(clocks)
