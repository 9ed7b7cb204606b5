"""Measuring one entrant on one case, on the reported seeds."""

from dataclasses import dataclass, replace

import numpy as np

from gotl_models.bench.cache import remembered
from gotl_models.bench.case import FIRST_REPORTED_SEED, Case, Entrant
from gotl_models.bench.tuning import KNOBS, Tuning, tune
from gotl_models.sim.scenario import Scores

_RESAMPLES = 200
# Rivals this close to the best on the short tuning runs are tuned in full, and this close then are scored.
_ROUGHLY_CLOSE, _CLOSE = 1.25, 1.08


@dataclass(frozen=True)
class Result:
    median_mse: float
    """Over runs and loops. With several plants, the geometric mean of their medians."""
    interval: tuple[float, float]
    """95%, by resampling runs."""
    group_medians: list[float]
    p95_mse: float
    runaways: int
    loop_runs: int
    admitted_share: float
    throughput_hz: float | None
    """The paper's T: ACKed packets over the sum of their round trips."""
    settings: str = ""
    """What tuning chose."""


@dataclass(frozen=True)
class BestOf:
    """The best of some rules, each tuned for the case."""

    rules: tuple[str, ...] = tuple(KNOBS)
    published: bool = False


@dataclass(frozen=True)
class Trial:
    case: Case
    who: Entrant | BestOf
    runs: int = 50
    effort: float = 1.0
    keep: bool = True
    """Whether the result may come from the cache, and go into it."""


def measure(trial: Trial) -> Result:
    case, who = trial.case, trial.who
    if isinstance(who, BestOf):
        # A close call is settled on the reported seeds, which can only favour the rival.
        results = [
            replace(measure(replace(trial, who=entrant)), settings=_describe(entrant))
            for entrant in _contenders(case, who, trial.effort)
        ]
        return min(results, key=lambda result: result.median_mse)

    def compute() -> Result:
        return summarise(case, who.scenario(case).scores(reported_seeds(trial.runs)))

    return remembered(Result, case, who, (who, trial.runs), compute) if trial.keep else compute()


def reported_seeds(runs: int) -> range:
    return range(FIRST_REPORTED_SEED, FIRST_REPORTED_SEED + runs)


def summarise(case: Case, scores: Scores) -> Result:
    mse, tally = scores.mse, scores.tally
    draws = np.random.default_rng(0).integers(len(mse), size=(_RESAMPLES, len(mse)))
    medians = [float(np.nanmedian(values)) for values in case.by_group(mse)]
    resampled = [np.nanmedian(values.reshape(_RESAMPLES, -1), axis=1) for values in case.by_group(mse[draws])]
    low, high = np.percentile(np.prod(resampled, axis=0) ** (1 / len(medians)), [2.5, 97.5])
    rtt_ms = tally["rtt_ms"].sum()
    return Result(
        median_mse=float(np.prod(medians) ** (1 / len(medians))),
        interval=(float(low), float(high)),
        group_medians=medians,
        p95_mse=float(np.nanpercentile(mse, 95)),
        runaways=scores.runaways,
        loop_runs=int((~np.isnan(mse)).sum()),
        admitted_share=float(np.nanmedian(scores.admitted_share)),
        throughput_hz=float(1000 * tally["acks"].sum() / rtt_ms) if rtt_ms else None,
    )


def _contenders(case: Case, who: BestOf, effort: float) -> list[Entrant]:
    tunings = [Tuning(rule, who.published, effort=effort) for rule in who.rules]
    for rough, margin in ((True, _ROUGHLY_CLOSE), (False, _CLOSE)):
        tuned = {tuning: tune(case, tuning, rough=rough) for tuning in tunings}
        least = min(each.error for each in tuned.values())
        tunings = [tuning for tuning in tunings if tuned[tuning].error <= margin * least]
    return [tuned[tuning].entrant for tuning in tunings]


def _describe(entrant: Entrant) -> str:
    off = [text for text, on in (("no guard", entrant.guard), ("no holding", entrant.hold)) if not on]
    return "; ".join([*dict.fromkeys(str(spec) for _, spec in entrant.by_group), *off])
