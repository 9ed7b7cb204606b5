"""Evolution strategies on the team's error: every loop on a channel runs the same candidate network.

A loop that sends more does better at the others' cost, so the error of one loop is the wrong thing to
learn from. Each trial runs a random change of the weights and its opposite on one case and one seed.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import JsonValue

from gotl.policies import LoadedPolicy, load_model
from gotl_models.jobs import Mapper
from gotl_models.mlp import Floats, Layer, Mlp, to_onnx
from gotl_models.progress import Advance
from gotl_models.sim.brains import new_workspace
from gotl_models.sim.forward import flatten
from gotl_models.sim.scenario import LoopSpec, Scenario, Scores, Sender, in_parallel
from gotl_models.training.family import CHURN_S, WARMUP_S, Case
from gotl_protocol.policies.card import ModelCard
from gotl_protocol.policies.observation.extended import EXTENDED_INPUTS, INPUT_NAMES

Genes = NDArray[np.float64]

HIDDEN = 24
TRAINED_RANGE = 300.0
FIRST_TRAINING_SEED = 2**32  # benchmarks report on seeds below this

_TRIALS_PER_JOB = 6
# A difference counts against the usual size for its case, and only up to a few times that. Otherwise noisy
# cases, or one lost plant, would drown out the rest.
_LOUDEST, _QUIETEST = 3.0, 0.08
_GLIMPSES = 384
_CLOSE_CALLS = 64, 12  # on admitting, and on asking
_RIDGE = 0.01
_DAMPING = 1.0
_WHITEN_EVERY = 10


@dataclass(frozen=True)
class Settings:
    generations: int
    trials: int  # in a generation
    sigma: float
    learning_rate: float
    seed: int = 0


def evolve(
    genes: Genes, cases: Sequence[Case], settings: Settings, advance: Advance, mapper: Mapper = in_parallel
) -> Genes:
    """Improve `genes` on `cases`. The result depends on the seed, but not on how the work is spread."""
    rng = np.random.default_rng(settings.seed)
    momentum, spread = np.zeros_like(genes), np.zeros((len(genes), len(genes)))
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
        genes = genes - rate * settings.learning_rate * (whiten @ momentum)
        advance(1)
    return genes


def team_error(scores: Scores) -> NDArray[np.float64]:
    """For each run, the mean over its loops of log MSE, which weighs plants in any units alike."""
    logs = np.ma.masked_invalid(np.log(scores.mse + 1e-300))
    return np.asarray(logs.mean(axis=-1).filled(0.0))


def scenario_of(case: Case, policy: LoadedPolicy) -> Scenario:
    sender, churn_s = Sender(policy, hold=case.hold), CHURN_S if case.churn else None
    specs = {plant: LoopSpec(plant, sender, churn_s) for plant in case.plants}
    return Scenario(case.network, [specs[plant] for plant in case.plants], case.seconds, WARMUP_S)


def _try(job: tuple[Genes, float, list[tuple[Case, int]]]) -> tuple[list[float], list[Genes]]:
    """For each trial, how much worse its change did than the opposite, and the part of it that mattered."""
    genes, sigma, trials = job
    differences, changes = [], []
    for case, seed in trials:
        change = np.random.default_rng(seed).standard_normal(len(genes))
        works = [new_workspace(flatten(to_mlp(genes + s * change), 0)[1], _GLIMPSES) for s in (sigma, -sigma)]
        more, less = team_error(Scores(np.stack([_template(case, len(genes)).tally(seed, w) for w in works])))
        seen = np.concatenate([work.glimpses[:, :EXTENDED_INPUTS] for work in works])
        differences.append(more - less)
        changes.append(_felt_part(genes, change, seen[np.isfinite(seen[:, 0])]))
    return differences, changes


def _felt_part(genes: Genes, change: Genes, seen: Floats) -> Genes:
    """Project `change` on the directions that move a close decision among the inputs `seen`.

    The rest of it cannot have affected this case. Left in, it would be noise to all the other cases.
    """
    hidden, heads = _layers(genes)
    inputs = np.column_stack([seen, np.ones(len(seen))])
    units = np.column_stack([np.maximum(inputs @ hidden.T, 0), np.ones(len(seen))])
    admit, ask = heads @ units.T
    slopes = []
    for head, margins in enumerate((np.abs(admit), np.abs(ask) + 1e3 * (admit < 0))):
        close = np.argsort(margins)[: _CLOSE_CALLS[head]]
        by_hidden = ((units[close, :-1] > 0) * heads[head, :-1])[:, :, None] * inputs[close, None, :]
        by_heads = np.zeros((len(close), *heads.shape))
        by_heads[:, head] = units[close]
        slopes.append(np.hstack([part.reshape(len(close), -1) for part in (by_hidden, by_heads)]))
    jacobian = np.vstack(slopes)
    gram = jacobian @ jacobian.T
    gram += _RIDGE * np.trace(gram) * np.eye(len(gram))
    return np.asarray(np.linalg.solve(gram, jacobian @ change) @ jacobian)


@functools.lru_cache(1024)
def _template(case: Case, gene_count: int) -> Scenario:
    return scenario_of(case, load_model(to_model(np.zeros(gene_count), "candidate", {}), "candidate"))


def to_mlp(genes: Genes) -> Mlp:
    """The genes are the hidden layer and two rows over it, each row with its bias.

    The two are the advantage of admitting over dropping, and of asking for an ACK over not asking: only
    such differences between Q values matter.
    """
    hidden, (admit, ask) = _layers(genes.astype(np.float32))
    output = np.array([0 * admit, admit, admit + ask], np.float32)
    return Mlp(tuple(Layer(rows[:, :-1], rows[:, -1]) for rows in (hidden, output)))


def _layers(genes: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    split = (len(genes) - 2) // (EXTENDED_INPUTS + 3) * (EXTENDED_INPUTS + 1)
    return genes[:split].reshape(-1, EXTENDED_INPUTS + 1), genes[split:].reshape(2, -1)


def to_model(genes: Genes, name: str, notes: dict[str, JsonValue]) -> bytes:
    card = ModelCard(
        name=name,
        observation="extended",
        trained_range=TRAINED_RANGE,
        method="evolution strategies",
        training={"inputs": " ".join(INPUT_NAMES), **notes},
    )
    return to_onnx(to_mlp(genes), card)


def from_mlp(mlp: Mlp) -> Genes | None:
    """The genes of a network with our inputs and one plain hidden layer; None for any other."""
    first = mlp.layers[0]
    if len(mlp.layers) != 2 or first.weight.shape[1] != EXTENDED_INPUTS or first.norm_scale is not None:
        return None
    hidden, output = (np.column_stack([layer.weight, layer.bias]) for layer in mlp.layers)
    return np.concatenate([hidden.ravel(), np.diff(output, axis=0).ravel()], dtype=np.float64)


def first_genes(seed: int) -> Genes:
    """A threshold that rises with loss and after a send. From random weights every plant would be lost."""
    rng = np.random.default_rng(seed)
    hidden = rng.normal(0, 0.25, (HIDDEN, EXTENDED_INPUTS + 1))
    output = np.zeros((2, HIDDEN + 1))
    rule = {"level": 1.0, "change_since_sent": 0.5, "sent_1_step_ago": -1.0, "loss": -0.5, "spread": -0.3}
    rule |= {"steps_since_sent": 0.2, "periods_per_round_trip": -0.3, "contention": -0.3}
    for unit, (row, weights) in enumerate([(0, rule), (1, {"time_since_asked": 1.0})]):
        # Two opposite units pass a linear function through the ReLU.
        line = np.array([weights.get(name, 0.0) for name in INPUT_NAMES] + [0.0 if row == 0 else -1.0])
        hidden[2 * unit : 2 * unit + 2] = line, -line
        output[row, 2 * unit : 2 * unit + 2] = 1.0, -1.0
    # Some units are silent unless the loop is a monitor, so that the two goals learn apart.
    for unit in range(HIDDEN - 6, HIDDEN):
        hidden[unit, INPUT_NAMES.index("monitor")] += 8.0
        hidden[unit, -1] -= 7.5
    # One unit leans towards sending a large change twice. Chance alone would never try that.
    repeat = {"change_if_lost": 1.0, "change_since_sent": -1.0, "loss": 0.3, "monitor": 2.0}
    hidden[4], output[0, 4] = [repeat.get(name, 0.0) for name in INPUT_NAMES] + [-3.5], 1.8
    return np.concatenate([hidden.ravel(), output.ravel()])
