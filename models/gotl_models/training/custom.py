"""Training the default model, and training one for a user's own network and plants."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from pydantic import JsonValue

from gotl.plants.spec import PlantSpec
from gotl.policies import LoadedPolicy, load_model, load_policy
from gotl_models.mlp import from_onnx
from gotl_models.network.channel import MAX_LOOPS
from gotl_models.network.fit import fit_network
from gotl_models.network.spec import AnyNetwork
from gotl_models.progress import progress
from gotl_models.sim.jobs import Mapper
from gotl_models.sim.scenario import in_parallel
from gotl_models.traces.table import signals_of
from gotl_models.training.evolution import (
    FIRST_TRAINING_SEED,
    Settings,
    evolve,
    scenario_of,
    team_error,
)
from gotl_models.training.family import Case, cases_for, core_cases, paced_cases, radio_cases
from gotl_models.training.genes import Genes, first_genes, from_mlp, to_model
from gotl_models.training.identify import identify_plants
from gotl_protocol.errors import GotlError

_RADIO = Settings(generations=500, trials=72, sigma=0.07, learning_rate=0.03)
_CORE = Settings(generations=200, trials=72, sigma=0.06, learning_rate=0.011)
_PACED = Settings(generations=120, trials=72, sigma=0.12, learning_rate=0.02)
_FINE = Settings(generations=250, trials=96, sigma=0.06, learning_rate=0.025)
_GENERAL_CASES, _OWN_CASES = 800, 48
_TEST_RUNS = 200
_WORTH_A_SWAP = 1.03


@dataclass(frozen=True)
class Trained:
    model: bytes
    gain: float
    """The rival's MSE over this model's: the geometric mean over loops, on paired seeds not used in training."""
    gain_interval: tuple[float, float]
    """95% confidence."""
    plants: tuple[PlantSpec, ...]
    """Empty if it was trained on the general family."""
    most_loops: int
    network_matches: bool
    """False if the network was fitted here and is far from the held-out traces."""

    @property
    def better(self) -> bool:
        """The gain is beyond chance, and large enough to be worth changing a running system."""
        return self.gain_interval[0] > 1.0 and self.gain >= _WORTH_A_SWAP


def train_general(*, effort: float = 1.0, seed: int = 0, name: str, mapper: Mapper = in_parallel) -> bytes:
    """The default model: each half on its own family of plants and networks."""
    genes, notes = first_genes(), dict[str, JsonValue]()
    for stage, family, settings in (
        ("radio", radio_cases, _RADIO),
        ("core", core_cases, _CORE),
        ("paced", paced_cases, _PACED),
    ):
        cases = family(_GENERAL_CASES, np.random.default_rng(seed))
        genes, notes[stage] = _train(genes, cases, settings, effort, seed, mapper)
    return to_model(genes, name, {"cases": "general families of radios and IP links", **notes})


def train_custom(
    table: pl.DataFrame,
    *,
    network: AnyNetwork | None = None,
    plants: Sequence[PlantSpec] = (),
    start: LoadedPolicy | None = None,
    rival: LoadedPolicy | None = None,
    effort: float = 1.0,
    seed: int = 0,
    name: str,
    mapper: Mapper = in_parallel,
) -> Trained:
    """Tune `start` to the deployment in `table`, and measure it against `rival`. Both default to `default`."""
    start, rival = start or load_policy("default"), rival or load_policy("default")
    genes = from_mlp(from_onnx(start.model)) if start.model else None
    if genes is None:
        raise GotlError(f"cannot train on from {start.name}; start from default or a model trained from it")
    matches = True
    if network is None:
        with progress("Fitting the network", 1.0) as advance:
            fit = fit_network(table, effort=min(effort, 1.0), seed=seed, any_load=True, advance=advance)
        network, matches = fit.network, fit.close
    table = signals_of(table)
    plants = tuple(plants or identify_plants(table))
    loops_by_run = table.group_by("run").agg(pl.col("loop").n_unique())["loop"].to_list()
    most_loops = min(max(loops_by_run), MAX_LOOPS)
    rng = np.random.default_rng(seed)
    genes, notes = _train(
        genes, cases_for(network, plants, most_loops, _OWN_CASES, rng), _FINE, effort, seed, mapper
    )

    candidate = load_model(to_model(genes, name, {}), name)
    fresh = cases_for(network, plants, most_loops, _OWN_CASES, rng)
    gain, interval = _gain(candidate, rival, fresh, rng)
    notes |= {"samples": len(table), "most_loops": most_loops, "from": start.name, "against": rival.name}
    notes |= {"network": network.model_dump(mode="json"), "plants": len(plants), "gain": round(gain, 3)}
    return Trained(to_model(genes, name, notes), gain, interval, plants, most_loops, matches)


def _train(
    genes: Genes, cases: list[Case], settings: Settings, effort: float, seed: int, mapper: Mapper
) -> tuple[Genes, dict[str, JsonValue]]:
    settings = dataclasses.replace(settings, generations=math.ceil(settings.generations * effort), seed=seed)
    with progress("Training", settings.generations) as advance:
        return evolve(genes, cases, settings, advance, mapper), dataclasses.asdict(settings)


def _gain(
    candidate: LoadedPolicy, rival: LoadedPolicy, cases: list[Case], rng: np.random.Generator
) -> tuple[float, tuple[float, float]]:
    differences = []
    with progress("Comparing", len(cases)) as advance:
        for case in cases:
            seeds = rng.integers(FIRST_TRAINING_SEED, size=math.ceil(_TEST_RUNS / len(cases))).tolist()
            ours, theirs = (team_error(scenario_of(case, p).scores(seeds)) for p in (candidate, rival))
            # A lost plant counts as a hundredfold error, and not as wherever it happened to be clipped.
            differences += np.clip(theirs - ours, -math.log(100), math.log(100)).tolist()
            advance(1)
    mean, margin = np.mean(differences), 1.96 * np.std(differences) / math.sqrt(len(differences))
    return math.exp(mean), (math.exp(mean - margin), math.exp(mean + margin))
