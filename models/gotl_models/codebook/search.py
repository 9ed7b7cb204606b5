"""Learns a codebook and its belief controller together, and scores them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gotl_models.codebook.belief import Belief, Plan, make_plan
from gotl_models.codebook.book import BeliefWeights, Estimate
from gotl_models.codebook.search_kernels import Job, anneal, exact_return, play
from gotl_models.codebook.tasks import Rendezvous
from gotl_models.compiled import pack
from gotl_models.progress import progress
from gotl_protocol.rng import Rng, reseed


class _Stage(NamedTuple):
    """Chains that cool together. After each round the worst few are replaced by copies of the best."""

    chains: int
    work: float
    hot: float
    cold: float
    cutoff: float = 0.0  # above zero, the stage sees the task's slip and loss


_ROUNDS = 20
_CLEAN = (_Stage(12, 7e8, 0.008, 0.001), _Stage(1, 5e7, 0.001, 0.0001))
# Noise makes a plan some thirty times dearer to value, so the search starts without it.
_NOISY = (
    _Stage(4, 1.5e8, 0.008, 0.001),
    _Stage(1, 4e8, 0.005, 0.001, 3e-3),
    _Stage(1, 3e8, 1e-3, 2e-4, 7e-4),
)
_BATCH = 5000


def search(
    task: Rendezvous, symbols: int, seed: int, effort: float = 1.0, encoder: Sequence[int] | None = None
) -> tuple[list[int], BeliefWeights]:
    """Anneal a codebook and controller weights; or only the weights, for a given `encoder`."""
    random = np.random.default_rng(seed)
    stages = _NOISY if task.slip or task.loss else _CLEAN
    job, space = _job(task, seed), _space(task)
    job.fixed_codebook = encoder is not None
    chains = pack([_first_plan(task, symbols, encoder, random) for _ in range(stages[0].chains)])
    plans = chains[[0, 0, 0]]
    with progress("search", sum(stage.work for stage in stages)) as advance:
        for stage in stages:
            if stage is not stages[0]:
                chains = plans[[1] * stage.chains]
            if stage.cutoff and not job.cutoff:
                chains.confidence = 0.8 if task.slip else 1.0
            job.cutoff, job.loss = stage.cutoff, task.loss if stage.cutoff else 0.0
            chains.slip = task.slip if stage.cutoff else 0.0
            plans[:] = chains[0]
            work = stage.work / _ROUNDS / stage.chains
            for temperature in np.geomspace(stage.hot, stage.cold, _ROUNDS):
                values = np.zeros(stage.chains)
                for i in range(stage.chains):
                    plans[0] = chains[i]
                    values[i] = anneal(plans, job, *space, int(work * effort), temperature)
                    chains[i] = plans[0]
                    advance(work)
                order, few = np.argsort(-values, kind="stable"), stage.chains // 4
                chains[order[stage.chains - few :]] = chains[order[:few]]
    best = plans[1]
    table = [int(best.symbol[cell]) if task.distance[cell] >= 0 else -1 for cell in range(task.cells)]
    return [-1, *table], BeliefWeights(
        curiosity=float(best.curiosity),
        confidence=float(best.confidence),
        cost=best.cost[: 4 * task.cells].tolist(),
    )


def _first_plan(
    task: Rendezvous, symbols: int, encoder: Sequence[int] | None, random: np.random.Generator
) -> Plan:
    plan = make_plan(task, symbols, encoder or random.integers(symbols, size=task.cells + 1).tolist())
    plan.curiosity = 2.0
    for at, after in enumerate(plan.successor[: 4 * task.cells]):
        plan.cost[at] = 15.0 if after == plan.goal else task.distance[after] - task.distance[at // 4]
    return plan


def _job(task: Rendezvous, seed: int, stream: int = 0) -> Any:
    rng = Rng()
    reseed(rng, seed, stream)
    return pack([Job(task.agents, task.discount, task.loss, task.horizon, rng)])[0]


def _beliefs(count: int) -> Any:
    return np.zeros(count, pack([Belief()]).dtype)


def _space(task: Rendezvous) -> tuple[Any, Any, Any]:
    return _beliefs(task.horizon + 1), np.zeros(task.horizon, int), np.zeros((3, task.horizon + 1))


def expected(task: Rendezvous, plan: Plan, episodes: int, seed: int) -> Estimate:
    """The return of `plan`: exact where nothing is left to chance, and otherwise from fresh episodes."""
    if task.slip or task.loss or plan.confidence < 1:
        return Estimate.of(played(task, plan, episodes, seed))
    return Estimate(exact_return(pack([plan])[0], _job(task, seed), *_space(task)), 0.0)


def played(task: Rendezvous, plan: Plan, episodes: int, seed: int) -> Any:
    """The returns of episodes from random starts."""
    random = np.random.default_rng(seed)
    packed, job, returns = pack([plan])[0], _job(task, seed, 1), np.zeros(episodes)
    beliefs, scratch = (_beliefs(task.agents), _beliefs(task.agents)), np.zeros((2, task.agents), int)
    with progress("episodes", episodes) as advance:
        for batch in np.array_split(returns, -(-episodes // _BATCH)):
            play(packed, job, *beliefs, random.choice(task.starts, (len(batch), task.agents)), scratch, batch)
            advance(len(batch))
    return returns
