"""Whether a model will be better at the site, and not only on the one network and plant that were fitted.

It is tried on many cases, any of which might have given the site's traces. The site is one more such case, so
what counts is the least gain among them. An interval for their mean would shrink to nothing with more runs.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.stats import t as student

from gotl.policies import LoadedPolicy
from gotl_models.network.figures import Judge, recorded
from gotl_models.network.ip_fit import MIN_ROUND_TRIPS
from gotl_models.network.plausible import plausible_networks
from gotl_models.network.sends import sends_of
from gotl_models.network.spec import AnyNetwork
from gotl_models.progress import progress
from gotl_models.sim.traces import simulated_traces
from gotl_models.training.deployment import Deployment
from gotl_models.training.evolution import FIRST_TRAINING_SEED, team_error
from gotl_models.training.family import TrainingCase

CASES = 20
_MOST_TRIED = 3 * CASES
_WORTH_A_SWAP = 1.03
_JUDGED_FRAMES = 20_000
_CASE_STEPS = 120_000  # over the loops and runs of one case, under one policy
_STEPS, _LEAST_STEPS = 5000, 2000  # of one loop in one run
_LEAST_RUNS, _MOST_RUNS = 2, 10
_MOST_REPEATS = 3  # of a case's runs, on average
_SURE = 0.975
_RUNS_TO_REFUSE = 16
_LOST = math.log(100)  # a lost plant counts as this, and not as wherever it happened to be clipped
# How far a simulation of the recorded policy may be below and above the traces, as factors.
_FIGURES = {
    "the share of samples sent": (1.25, 1.25),
    "the share delivered": (1.15, 1.15),
    "the mean delay in steps": (1.3, 1.3),
    "the usual deviation of x": (1.6, 1.6),
    # A site that nearly loses its plants is not one that kept them. A real one also has its host's stalls.
    "the 99th percentile of the deviation of x": (math.inf, 1.6),
}


@dataclass(frozen=True)
class Verdict:
    gains: tuple[float, ...]
    """For each case, the rival's MSE over the model's: the geometric mean over loops and paired runs."""
    doubt: str = ""
    """Why the cases do not speak for the site; empty if they do."""

    @property
    def gain(self) -> float:
        return float(np.median(self.gains))

    @property
    def better(self) -> bool:
        return not self.doubt and min(self.gains) > 1.0 and self.gain >= _WORTH_A_SWAP

    @property
    def undecided(self) -> bool:
        """Whether longer traces, and so a closer fit, might yet show a gain."""
        return not self.better and (bool(self.doubt) or self.gain >= _WORTH_A_SWAP)

    def text(self, rival: str) -> str:
        if self.doubt:
            return f"No gain over {rival} can be shown: {self.doubt}."
        figures = (
            f"{self.gain:.2f}x in MSE, and {min(self.gains):.2f} to {max(self.gains):.2f} "
            f"over {len(self.gains)} simulated sites that match the traces"
        )
        return f"{'Gain' if self.better else 'No gain'} over {rival}: {figures}."


def likely_cases(
    site: Deployment, network: AnyNetwork, rng: np.random.Generator
) -> tuple[list[TrainingCase], str]:
    """Cases that might have given the site's traces; or, if too few do, others and the reason."""
    judge = _judge(site.rows, network, rng)
    cases = (site.case(each, rng) for each in plausible_networks(network, judge, rng))
    with progress("Drawing sites that match the traces", CASES) as advance:
        if judge and site.policy and not site.doubt:
            seen, tried, misses = _figures(site.signals), [], []
            for case in itertools.islice(cases, _MOST_TRIED):
                tried.append(case)
                misses.append(_miss(case, site.policy, seen, rng))
                advance(not misses[-1])
                if misses.count("") == CASES:
                    break
            matching = [case for case, miss in zip(tried, misses, strict=True) if not miss]
            if len(matching) >= CASES / 2:
                return matching, ""
            return tried[
                :CASES
            ], f"the simulation does not behave like the site ({next(filter(None, misses))})"
        drawn = list(itertools.islice(cases, CASES))
    if judge is None:
        return drawn, "the traces hold too few delays or round trips to check the network against"
    # With no policy to run again, only the replay of the frames vouches for the network.
    misfits = judge.match(network).misfits
    return drawn, f"the network does not match the traces ({misfits[0]})" if misfits else ""


def measure(
    model: LoadedPolicy, rival: LoadedPolicy, cases: list[TrainingCase], rng: np.random.Generator
) -> tuple[float, ...]:
    """The gain in each case."""

    def paired_runs(index: int) -> np.ndarray:
        case = cases[index]
        runs = np.clip(_CASE_STEPS // (len(case.plants) * _STEPS), _LEAST_RUNS, _MOST_RUNS)
        seeds = rng.integers(FIRST_TRAINING_SEED, size=runs).tolist()
        seconds = _seconds(case, _CASE_STEPS / runs)
        ours, theirs = (team_error(case.scenario(p, seconds).scores(seeds)) for p in (model, rival))
        return np.asarray(np.clip(theirs - ours, -_LOST, _LOST))

    return settled_gains(paired_runs, len(cases))


def settled_gains(paired_runs: Callable[[int], np.ndarray], cases: int) -> tuple[float, ...]:
    """`paired_runs` gives a few more log gains of a case. The case whose gain is least sure gets more.

    Where plants are nearly lost, one run can differ from the next by a factor of a hundred, and the least of
    twenty short measurements is then chance. A lucky one is repeated just as an unlucky one is.
    """
    logs = []
    with progress("Comparing", cases) as advance:
        for index in range(cases):
            logs.append(paired_runs(index))
            advance(1)
    # A few runs may agree by chance, so the usual scatter counts as one more of each case's own.
    usual = np.median([each.var(ddof=1) for each in logs]) + 1e-12
    with progress("Repeating the doubtful comparisons", _MOST_REPEATS * cases) as advance:
        for _ in range(_MOST_REPEATS * cases):
            means, runs = np.array([(each.mean(), len(each)) for each in logs]).T
            sureness = means * runs / np.sqrt(runs * [each.var() for each in logs] + usual)
            doubtful = np.abs(sureness) < student.ppf(_SURE, runs)
            is_worse = (sureness < 0) & ~doubtful & (runs >= _RUNS_TO_REFUSE)
            doubtful |= sureness < 0
            if np.median(means) < math.log(_WORTH_A_SWAP) or is_worse.any() or not doubtful.any():
                break
            index = int(np.where(doubtful, sureness, np.inf).argmin())
            logs[index] = np.concatenate([logs[index], paired_runs(index)])
            advance(1)
    return tuple(math.exp(each.mean()) for each in logs)


def _seconds(case: TrainingCase, loop_steps: float) -> float:
    steps = min(max(loop_steps / len(case.plants), _LEAST_STEPS), _STEPS)
    return steps * min(plant.period_ms for plant in case.plants) / 1000


def _judge(rows: pl.DataFrame, network: AnyNetwork, rng: np.random.Generator) -> Judge | None:
    """Of the newest frames. None if they tell too little."""
    seed = int(rng.integers(2**31))
    share = min(1.0, _JUDGED_FRAMES / max(1, len(sends_of(rows, network.tick_jitter_ms, seed))))
    rows = rows.filter(pl.col("time_ms") >= pl.col("time_ms").quantile(1 - share))
    sends = sends_of(rows, network.tick_jitter_ms, seed)
    timed = np.isfinite(recorded(sends)[1:]).sum(axis=1).max()
    return Judge(sends, seed) if timed >= MIN_ROUND_TRIPS else None


def _miss(case: TrainingCase, policy: LoadedPolicy, seen: np.ndarray, rng: np.random.Generator) -> str:
    """How a run of `case` under the recorded policy differs from the traces; empty if it does not."""
    scenario = case.scenario(policy, _seconds(case, 0))
    simulated = _figures(simulated_traces(scenario, [int(rng.integers(FIRST_TRAINING_SEED))]))
    for (name, (below, above)), there, here in zip(_FIGURES.items(), seen, simulated, strict=True):
        if not (np.isnan(there) or there / below <= here <= there * above):
            return f"{name} is {there:.3g} in the traces, and {here:.3g} in simulation"
    return ""


def _figures(rows: pl.DataFrame) -> np.ndarray:
    """The `_FIGURES` after the first fifth of the time, with NaN for what is not known."""
    rows = rows.filter(pl.col("time_ms") >= pl.col("time_ms").quantile(0.2))
    sent = pl.col("frame_bytes").is_not_null() if rows["frame_bytes"].count() else pl.col("admitted")
    shares = rows.select(sent.mean(), pl.col("delivered").filter(sent).mean(), pl.col("delay_steps").mean())
    # A monitored signal moves alike under any policy.
    controlled = rows.filter(pl.col("u").is_not_null().any().over("loop"))
    parts = controlled.select("loop", "x", part=pl.int_ranges(pl.col("x").list.len())).explode("x", "part")
    deviation = (pl.col("x") - pl.col("x").median()).abs()
    spreads = parts.group_by("loop", "part").agg(usual=deviation.median(), rare=deviation.quantile(0.99))
    means = spreads.select(
        pl.col(name).filter(pl.col(name) > 0).log().mean().exp() for name in ("usual", "rare")
    )
    return np.array([*shares.row(0), *means.row(0)], float)
