"""Evolution strategies on the team's error: every loop on a channel runs the same candidate network.

A loop that sends more does better at the others' cost, so the error of one loop is the wrong thing to
learn from. Each trial runs a random change of the weights and its opposite on one case and one seed.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from pydantic import JsonValue

from gotl.policies import LoadedPolicy, load_model
from gotl_models.jobs import Mapper
from gotl_models.mlp import Layer, Mlp, to_onnx
from gotl_models.progress import Advance
from gotl_models.sim.forward import flatten
from gotl_models.sim.scenario import LoopSpec, Scenario, Scores, Sender, in_parallel
from gotl_models.training.family import CHURN_S, WARMUP_S, Case
from gotl_protocol.card import ModelCard
from gotl_protocol.observation.extended import EXTENDED_INPUTS, INPUT_NAMES

Genes = NDArray[np.float64]

HIDDEN = 24
TRAINED_RANGE = 300.0
FIRST_TRAINING_SEED = 2**32  # benchmarks report on seeds below this

_TRIALS_PER_JOB = 8
# A difference counts against the usual size for its case, and only up to a few times that. Otherwise noisy
# cases, or one lost plant, would drown out the rest.
_LOUDEST, _QUIETEST = 3.0, 0.08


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
    momentum, power = np.zeros_like(genes), 0.0
    usual = np.full(len(cases), 0.1)  # size of a case's differences
    for generation in range(settings.generations):
        changes = rng.standard_normal((settings.trials, len(genes)))
        chosen = rng.integers(len(cases), size=settings.trials)
        seeds = rng.integers(FIRST_TRAINING_SEED, 2**62, settings.trials).tolist()
        trials = list(zip((cases[i] for i in chosen), seeds, settings.sigma * changes, strict=True))
        jobs = [(genes, trials[i : i + _TRIALS_PER_JOB]) for i in range(0, len(trials), _TRIALS_PER_JOB)]
        differences = np.concatenate(mapper(_differences, jobs))
        says = np.tanh(differences / (_LOUDEST * usual[chosen] + _QUIETEST))
        usual[chosen] += 0.1 * (np.minimum(np.abs(differences), _LOUDEST * usual[chosen]) - usual[chosen])
        gradient = says @ changes
        momentum += 0.2 * (gradient - momentum)
        power += (np.mean(gradient**2) - power) / min(generation + 1, 50)
        rate = settings.learning_rate * min(1.0, 1.5 * (1 - generation / settings.generations))
        genes = genes - rate * momentum / (np.sqrt(power) + 1e-12)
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


def _differences(job: tuple[Genes, list[tuple[Case, int, Genes]]]) -> list[float]:
    genes, trials = job
    differences = []
    for case, seed, change in trials:
        scenario = _template(case, len(genes))
        tallies = [scenario.tally(seed, flatten(to_mlp(genes + d), 0)[1]) for d in (change, -change)]
        more, less = team_error(Scores(np.stack(tallies)))
        differences.append(more - less)
    return differences


@functools.lru_cache(512)
def _template(case: Case, gene_count: int) -> Scenario:
    return scenario_of(case, load_model(to_model(np.zeros(gene_count), "candidate", {}), "candidate"))


def to_mlp(genes: Genes) -> Mlp:
    """The genes are the hidden layer and two rows over it, each row with its bias.

    The two are the advantage of admitting over dropping, and of asking for an ACK over not asking: only
    such differences between Q values matter.
    """
    split = (len(genes) - 2) // (EXTENDED_INPUTS + 3) * (EXTENDED_INPUTS + 1)
    hidden = genes[:split].reshape(-1, EXTENDED_INPUTS + 1).astype(np.float32)
    admit, ask = genes[split:].reshape(2, -1)
    output = np.array([0 * admit, admit, admit + ask], np.float32)
    return Mlp(tuple(Layer(rows[:, :-1], rows[:, -1]) for rows in (hidden, output)))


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
    return np.concatenate([hidden.ravel(), output.ravel()])
