"""Evolution strategies on the team's error: every loop on a channel runs the same candidate network.

A loop that sends more does better at the others' cost, so the error of one loop is the wrong thing to
learn from. Each trial runs a random change of the weights and its opposite on one case and one seed.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gotl.policies import LoadedPolicy, load_model
from gotl_models.mlp import Floats
from gotl_models.progress import Advance
from gotl_models.sim.brains import new_workspace
from gotl_models.sim.forward import flatten
from gotl_models.sim.jobs import Mapper
from gotl_models.sim.scenario import Scenario, Scores, in_parallel
from gotl_models.training.family import TrainingCase
from gotl_models.training.genes import Genes, Half, Values, first_genes, to_mlp, to_model

FIRST_TRAINING_SEED = 2**32  # benchmarks report on seeds below this

_TRIALS_PER_JOB = 6
# A difference counts against the usual size for its case, and only up to a few times that. Otherwise noisy
# cases, or one lost plant, would drown out the rest.
_LOUDEST, _QUIETEST = 3.0, 0.08
_GLIMPSES = 384
_CLOSE_CALLS = 64, 12  # on admitting, and on asking
_ADMITTED_SHARE = 0.25  # a usual one, which says about where a price lies
_RIDGE = 0.01
_DAMPING = 1.0
_WHITEN_EVERY = 10


@dataclass(frozen=True)
class EvolutionSettings:
    generations: int
    trials: int  # in a generation
    sigma: float
    learning_rate: float
    seed: int = 0


def evolve(
    genes: Genes,
    cases: Sequence[TrainingCase],
    settings: EvolutionSettings,
    advance: Advance,
    mapper: Mapper = in_parallel,
) -> Genes:
    """Improve the half of `genes` that serves `cases`, which are all on contention radios or all on other links.

    The result depends on the seed, but not on how the work is spread.
    """
    contended = cases[0].contended
    values = genes.half(contended).values
    rng = np.random.default_rng(settings.seed)
    momentum, spread = np.zeros_like(values), np.zeros((len(values), len(values)))
    usual = np.full(len(cases), 0.1)  # size of a case's differences
    for generation in range(settings.generations):
        chosen = rng.integers(len(cases), size=settings.trials)
        seeds = rng.integers(FIRST_TRAINING_SEED, 2**62, settings.trials).tolist()
        trials = [(cases[i], seed) for i, seed in zip(chosen, seeds, strict=True)]
        starts = range(0, len(trials), _TRIALS_PER_JOB)
        jobs = [(genes, settings.sigma, trials[i : i + _TRIALS_PER_JOB]) for i in starts]
        differences, changes = map(np.concatenate, zip(*mapper(_try, jobs), strict=True))
        says = np.tanh(differences / (_LOUDEST * usual[chosen] + _QUIETEST))
        usual[chosen] += 0.1 * (np.minimum(np.abs(differences), _LOUDEST * usual[chosen]) - usual[chosen])
        votes = says[:, None] * changes
        momentum += 0.3 * (votes.sum(axis=0) - momentum)
        # Steps are equally long in each direction that matters to some case, be that case common or rare.
        spread += (votes.T @ votes - spread) / min(generation + 1, 60)
        if generation % _WHITEN_EVERY == 0:
            sizes, axes = np.linalg.eigh(spread)
            whiten = axes / np.sqrt(np.abs(sizes) + _DAMPING * sizes.mean() + 1e-12) @ axes.T
        rate = min(1.0, 1.5 * (1 - generation / settings.generations), (generation + 1) / _WHITEN_EVERY)
        values = values - rate * settings.learning_rate * (whiten @ momentum)
        genes = genes.with_values(contended, values)
        advance(1)
    return genes


def team_error(scores: Scores) -> NDArray[np.float64]:
    """For each run, the mean over its loops of log MSE, which weighs plants in any units alike."""
    # NaN is a loop that was never scored. One that overflowed must still count.
    logs = np.ma.masked_invalid(np.log(scores.mse.clip(1e-300, 1e300)))
    return np.asarray(logs.mean(axis=-1).filled(0.0))


def _try(job: tuple[Genes, float, list[tuple[TrainingCase, int]]]) -> tuple[list[float], list[Values]]:
    """For each trial, how much worse its change did than the opposite, and the part of it that mattered."""
    genes, sigma, trials = job
    differences, changes = [], []
    for case, seed in trials:
        half = genes.half(case.contended)
        change = np.random.default_rng(seed).standard_normal(len(half.values))
        pair = [genes.with_values(case.contended, half.values + step * change) for step in (sigma, -sigma)]
        works = [new_workspace(flatten(to_mlp(each), 0)[1], _GLIMPSES) for each in pair]
        scenario = _template(case, len(genes.radio.hidden) + len(genes.paced.hidden))
        more, less = team_error(Scores(np.stack([scenario.tally(seed, work) for work in works])))
        seen = np.concatenate([work.glimpses[:, half.inputs] for work in works])
        differences.append(more - less)
        changes.append(_felt_part(half, change, seen[np.isfinite(seen[:, 0])]))
    return differences, changes


def _felt_part(half: Half, change: Values, seen: Floats) -> Values:
    """Project `change` on the directions that move a close decision among the inputs `seen`.

    The rest of it cannot have affected this case. Left in, it would be noise to all the other cases.
    """
    if len(seen) == 0:  # the link had room throughout, and the network was never asked
        return np.zeros_like(change)
    inputs = np.column_stack([seen, np.ones(len(seen))])
    units = np.column_stack([np.maximum(inputs @ half.hidden.T, 0), np.ones(len(seen))])
    first, *ask = half.heads @ units.T
    if ask:
        all_margins = [np.abs(first), np.abs(ask[0]) + 1e3 * (first < 0)]
    else:
        all_margins = [np.abs(first - np.quantile(first, 1 - _ADMITTED_SHARE))]
    slopes = []
    for head, margins in enumerate(all_margins):
        close = np.argsort(margins)[: _CLOSE_CALLS[head]]
        by_hidden = ((units[close, :-1] > 0) * half.heads[head, :-1])[:, :, None] * inputs[close, None, :]
        by_heads = np.zeros((len(close), *half.heads.shape))
        by_heads[:, head] = units[close]
        slopes.append(np.hstack([part.reshape(len(close), -1) for part in (by_hidden, by_heads)]))
    jacobian = np.vstack(slopes)
    gram = jacobian @ jacobian.T
    gram += _RIDGE * np.trace(gram) * np.eye(len(gram))
    return np.asarray(np.linalg.solve(gram, jacobian @ change) @ jacobian)


@functools.lru_cache(1024)
def _template(case: TrainingCase, units: int) -> Scenario:
    return case.scenario(_blank(units))


@functools.lru_cache(4)
def _blank(units: int) -> LoadedPolicy:
    """A model of this size, whose weights each trial replaces."""
    genes = first_genes()
    radio = genes.radio
    rows = units - len(genes.paced.hidden)
    blank = Half(radio.inputs, np.zeros((rows, radio.hidden.shape[1])), np.zeros((2, rows + 1)))
    return load_model(to_model(Genes(blank, genes.paced), "candidate", {}), "candidate")
