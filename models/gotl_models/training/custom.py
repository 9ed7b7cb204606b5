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
from gotl_models.network.fit import fit_network
from gotl_models.network.spec import AnyNetwork
from gotl_models.progress import progress
from gotl_models.sim.jobs import Mapper
from gotl_models.sim.scenario import in_parallel
from gotl_models.training.deployment import Deployment
from gotl_models.training.evolution import EvolutionSettings, evolve
from gotl_models.training.family import TrainingCase, core_cases, paced_cases, radio_cases
from gotl_models.training.genes import Genes, first_genes, from_mlp, to_model
from gotl_models.training.identify import with_true_delays
from gotl_models.training.verdict import Verdict, likely_cases, measure
from gotl_protocol.errors import GotlError

_RADIO = EvolutionSettings(generations=500, trials=72, sigma=0.07, learning_rate=0.03)
_CORE = EvolutionSettings(generations=200, trials=72, sigma=0.06, learning_rate=0.011)
_PACED = EvolutionSettings(generations=120, trials=72, sigma=0.12, learning_rate=0.02)
_FINE = EvolutionSettings(generations=250, trials=96, sigma=0.06, learning_rate=0.025)
_GENERAL_CASES = 800
_USUAL_LOOPS = 40  # a larger site gets fewer generations, and so takes no longer


@dataclass(frozen=True)
class Trained:
    model: bytes
    verdict: Verdict
    deployment: Deployment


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
    table = with_true_delays(table)
    deployment = Deployment(table, plants, [rival, start])
    if network is None:
        with progress("Fitting the network", 1.0) as advance:
            fit = fit_network(table, effort=min(effort, 1.0), seed=seed, any_load=True, advance=advance)
        network = fit.network
    rng, loops = np.random.default_rng(seed), len(deployment.loops)
    # Drawn apart, so that the verdict meets no network or plant that training has.
    cases, _ = likely_cases(deployment, network, rng)
    fresh, doubt = likely_cases(deployment, network, rng)
    # Loops stop now and then, so a quarter of the cases have fewer.
    cases += [_with_fewer(case, int(rng.integers(1, loops + 1))) for case in cases[::3]]
    genes, notes = _train(genes, cases, _FINE, effort * min(1.0, _USUAL_LOOPS / loops), seed, mapper)

    gains = measure(load_model(to_model(genes, name, {}), name), rival, fresh, rng)
    verdict = Verdict(gains, deployment.doubt or doubt)
    notes |= {"samples": len(table), "most_loops": loops, "from": start.name, "against": rival.name}
    notes |= {"network": network.model_dump(mode="json"), "verdict": verdict.text(rival.name)}
    return Trained(to_model(genes, name, notes), verdict, deployment)


def _with_fewer(case: TrainingCase, loops: int) -> TrainingCase:
    assert isinstance(case.gateways, tuple)
    counts = np.diff(np.cumsum([0, *case.gateways]).clip(max=loops))
    gateways = tuple(counts[counts > 0].tolist())
    return dataclasses.replace(
        case,
        plants=case.plants[:loops],
        settings=case.settings[:loops],
        gateways=gateways,
        clocks=case.clocks[:loops],
    )


def _train(
    genes: Genes,
    cases: list[TrainingCase],
    settings: EvolutionSettings,
    effort: float,
    seed: int,
    mapper: Mapper,
) -> tuple[Genes, dict[str, JsonValue]]:
    settings = dataclasses.replace(settings, generations=math.ceil(settings.generations * effort), seed=seed)
    with progress("Training", settings.generations) as advance:
        return evolve(genes, cases, settings, advance, mapper), dataclasses.asdict(settings)
