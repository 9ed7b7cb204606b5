"""Policies side by side on one plant, in the figures that an engineer signs off."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

from gotl.plants.spec import PlantSpec
from gotl.policies import TWIN_RULES, load_policy, parse_spec
from gotl_models.bench.case import FIRST_REPORTED_SEED, Case, Entrant
from gotl_models.bench.report import ResultTable, number
from gotl_models.bench.tuning import KNOBS, Tuning, tune
from gotl_models.progress import progress
from gotl_models.sim.scenario import MAX_GATEWAYS, MAX_LOOPS, Scores
from gotl_protocol.errors import GotlError, UsageError
from gotl_protocol.policies.vou import Vou

_MAX_RUNS = 1000
_TUNING_STEPS = 20_000  # of one loop in one run; a longer run is cut to this for tuning


@dataclass(frozen=True)
class StateOutcome:
    rms: float
    peak: float


@dataclass(frozen=True)
class Standing:
    policy: str
    """As `gotl sensor --policy` takes it."""
    tuned: bool
    median_mse: float
    p95_mse: float
    peak_deviation: float
    longest_gap_ms: float
    limit_violations: int | None
    """Steps with a state outside its limits; None if the plant has none."""
    lost_loops: int
    admitted_share: float
    delivered_share: float
    states: list[StateOutcome]
    against_first: tuple[float, float, float] | None = None
    """Its MSE over the first policy's on the same runs, as a geometric mean, and the ends of the 95% interval."""


def usual_policies(plant: PlantSpec) -> list[str]:
    untold = plant.set_point is not None and not plant.set_point.told
    return ["default", "all", "rate", "deadband", *([] if plant.monitor or untold else ["threshold"])]


def compare(case: Case, specs: Sequence[str], runs: int, seed: int) -> list[Standing]:
    """Every policy meets the same noise. `case` has one group."""
    (group,) = case.groups
    if group.loops > MAX_LOOPS:
        raise UsageError(f"the simulator takes up to {MAX_LOOPS} loops, not {group.loops}")
    if (case.gateways or group.loops) > min(MAX_GATEWAYS, group.loops):
        raise UsageError(
            f"give --gateways of at most {min(MAX_GATEWAYS, group.loops)} for {group.loops} loops"
        )
    for spec in specs:  # any fault shows before the long work
        rule = load_policy(spec, group.plant).make()
        if isinstance(rule, Vou) and rule.twin.controller.states != group.plant.states:
            raise UsageError(f"policy {spec}: its plant file has another number of states than {group.name}")
        Entrant(spec).scenario(case)
    first = FIRST_REPORTED_SEED + seed * _MAX_RUNS
    outcomes, logs = [], []
    with progress("simulating", len(specs) * runs) as advance:
        for spec in specs:
            tuned = _tuned(case, spec)
            scores = Entrant(tuned or spec).scenario(case).scores(range(first, first + runs), advance)
            outcomes.append(
                _outcome(_for_daemon(tuned or spec, group.name), bool(tuned), group.plant, scores)
            )
            logs.append(np.log(scores.mse + 1e-300).mean(axis=1))
    paired = [replace(o, against_first=_ratio(log - logs[0])) for o, log in zip(outcomes, logs, strict=True)]
    return outcomes[:1] + paired[1:]


def _ratio(differences: np.ndarray) -> tuple[float, float, float] | None:
    """The loops of a run share its luck, so each run counts once."""
    if len(differences) < 2:
        return None
    mean = differences.mean()
    margin = stats.t.ppf(0.975, len(differences) - 1) * stats.sem(differences)
    ratio, low, high = np.exp(np.clip([mean, mean - margin, mean + margin], -700, 700))
    return float(ratio), float(low), float(high)


def _tuned(case: Case, spec: str) -> str | None:
    plant = case.groups[0].plant
    if load_policy(spec, plant).model is not None:
        return None
    name, options = parse_spec(spec)
    if not {"level", "every"} & (set(KNOBS.get(name, ())) - set(options)):
        return None
    short = case.shortened(min(1.0, _TUNING_STEPS * case.loops / case.steps))
    return str(
        tune(short, Tuning(name, given=tuple(options.items()), for_use=True)).entrant.source(case.groups[0])
    )


def _for_daemon(spec: str, plant: str) -> str:
    twin = spec.partition(",")[0].strip().lower() in TWIN_RULES
    return f"{spec},plant={plant}" if twin and "plant" not in parse_spec(spec)[1] else spec


def count_lost(scores: Scores, plant: PlantSpec) -> int:
    """Loops that left their limits, or came near the clip. Raises if the scores are of no use."""
    if not np.isfinite(scores.mse).all():
        raise GotlError("the plant's error overflowed; lower `clip` or `weights` in its file")
    peaks = scores.tally["state_peak"][..., : plant.states].max(axis=-1)
    return int(((peaks >= plant.clip / 2) | (scores.tally["violations"] > 0)).sum())


def _outcome(spec: str, tuned: bool, plant: PlantSpec, scores: Scores) -> Standing:
    tally = scores.tally
    lost_loops = count_lost(scores, plant)
    peaks = tally["state_peak"][..., : plant.states]
    rms = np.sqrt(tally["state_squared_error"][..., : plant.states] / tally["steps"][..., None])
    return Standing(
        policy=spec,
        tuned=tuned,
        median_mse=scores.median_mse,
        p95_mse=float(np.percentile(scores.mse, 95)),
        peak_deviation=float(np.sqrt(tally["peak_squared_error"].max())),
        longest_gap_ms=float(tally["longest_gap_ms"].max()),
        limit_violations=int(tally["violations"].sum()) if plant.limits else None,
        lost_loops=lost_loops,
        admitted_share=float(scores.admitted_share.mean()),
        delivered_share=float(tally["delivered"].sum() / max(tally["sent"].sum(), 1)),
        states=[
            StateOutcome(float(np.median(rms[..., i])), float(peaks[..., i].max()))
            for i in range(plant.states)
        ],
    )


def tables(title: str, outcomes: Sequence[Standing]) -> list[ResultTable]:
    names = [outcome.policy.partition(",")[0] if outcome.tuned else outcome.policy for outcome in outcomes]
    columns = [
        "Policy",
        "Median MSE",
        "95% below",
        "Peak",
        "Max gap, ms",
        "Steps off limits",
        "Lost loops",
        "Admitted",
        "Delivered",
    ]
    rows = [
        [
            name,
            *map(number, (o.median_mse, o.p95_mse, o.peak_deviation)),
            f"{o.longest_gap_ms:,.0f}",
            "-" if o.limit_violations is None else f"{o.limit_violations:,}",
            str(o.lost_loops),
            f"{o.admitted_share:.0%}",
            f"{o.delivered_share:.0%}",
        ]
        for name, o in zip(names, outcomes, strict=True)
    ]
    found = [ResultTable(title, columns, rows, "Peak, gap and counts are over all loops and runs.")]
    if paired := [
        (name, o.against_first) for name, o in zip(names, outcomes, strict=True) if o.against_first
    ]:
        rows = [
            [
                name,
                number(ratio),
                f"{number(low)} to {number(high)}",
                "better" if high < 1 else "worse" if low > 1 else "no clear difference",
            ]
            for name, (ratio, low, high) in paired
        ]
        found.append(
            ResultTable(
                f"MSE over that of {names[0]}, on the same runs",
                ["Policy", "Ratio", "95% interval", "Verdict"],
                rows,
            )
        )
    if len(outcomes[0].states) > 1:
        columns = ["Policy", *(f"x[{i}]" for i in range(len(outcomes[0].states)))]
        rows = [
            [name, *(f"{number(state.rms)} / {number(state.peak)}" for state in o.states)]
            for name, o in zip(names, outcomes, strict=True)
        ]
        found.append(ResultTable("Error of each state in its own units: median RMS / peak", columns, rows))
    if tuned := [[outcome.policy] for outcome in outcomes if outcome.tuned]:
        found.append(ResultTable("Tuned for this load, on other seeds", ["--policy"], tuned))
    return found
