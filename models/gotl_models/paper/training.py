"""Training by the method of GO RL TL: a DQN in an environment drawn from traces. See docs/research/methods.md."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import product

import numpy as np
import polars as pl

from gotl.plants.spec import PlantSpec, load_plant
from gotl.policies import load_model
from gotl_models.mlp import Mlp, to_onnx
from gotl_models.network.spec import Network, load_radio
from gotl_models.paper.data import prepare
from gotl_models.paper.environment import CLIP, TraceEnv
from gotl_models.progress import progress
from gotl_models.sim.scenario import LoopSpec, Scenario, Sender
from gotl_models.training.dqn import DqnSettings, train_dqn
from gotl_protocol.policies.card import ModelCard

_SETTINGS = DqnSettings(
    hidden=(32, 32),
    steps=100_000,
    steps_per_update=8,
    batch=256,
    learning_rate=3e-3,
    target_rate=0.02,
    epsilon_end=0.2,
    checkpoints=5,
)
_CANDIDATES = 12
_COSTS = (20.0, 24.0, 16.0)
_LOADS = (1, 2, 3, 4, 5)
_RUN_STEPS = 5000
_CHECKPOINT_RUNS = 2
_FINAL_RUNS = 16
_FIRST_SEED = 7_000_000  # far from the seeds that benchmarks report on


def train_paper(
    table: pl.DataFrame,
    *,
    name: str = "paper",
    seed: int = 0,
    network: Network | None = None,
    plants: Sequence[PlantSpec] = (),
    effort: float = 1.0,
) -> bytes:
    """Return a model file. The weights are learnt from `table` alone.

    Its loss says little about how well a network controls, so several are trained and the simulator picks
    one, with `plants` on `network`: by default the paper's two, on `testbed`. Time grows with `effort`.
    """
    transitions, unit = prepare(table)
    judge = _Judge(network or load_radio("testbed"), plants or [load_plant("lqg"), load_plant("pid")], unit)
    # Less effort means fewer candidates first, and shorter training only when one is left.
    count = max(1, round(_CANDIDATES * effort))
    steps = max(2 * _SETTINGS.warmup_steps, round(_SETTINGS.steps * min(1.0, _CANDIDATES * effort)))
    candidates = []
    with progress("Training", count * steps) as advance:
        for i in range(count):
            cost, settings = _COSTS[i % len(_COSTS)], replace(_SETTINGS, steps=steps, seed=count * seed + i)
            env = TraceEnv(transitions, cost)
            mlp = train_dqn(
                env, settings, lambda mlp: -judge.typical_mse(mlp, range(_CHECKPOINT_RUNS)), advance
            )
            # New seeds, since the best checkpoint was partly the luckiest.
            mse = judge.typical_mse(mlp, range(_CHECKPOINT_RUNS, _CHECKPOINT_RUNS + _FINAL_RUNS))
            candidates.append((mse, cost, settings, mlp))
    mse, cost, settings, mlp = min(candidates, key=lambda candidate: candidate[0])
    card = ModelCard(
        name=name,
        observation="paper",
        unit=unit,
        trained_range=CLIP,
        method="paper",
        training={
            "runs": table["run"].n_unique(),
            "samples": len(table),
            "seed": seed,
            "effort": effort,
            "sending_cost": cost,
            "dqn": asdict(settings) | {"hidden": list(settings.hidden)},
            "simulated_geometric_mean_mse": round(mse, 3),
        },
    )
    return to_onnx(mlp, card)


class _Judge:
    def __init__(self, network: Network, plants: Sequence[PlantSpec], traces_unit: float) -> None:
        self._network = network
        self._plants = plants
        self._traces_unit = traces_unit

    def typical_mse(self, mlp: Mlp, runs: range) -> float:
        """The geometric mean over every loop of every run and load. Unlike a median, it counts runaways.

        Half the runs have no guard and no holding, so that the network must spare the channel by itself.
        """
        policies = []
        for plant in self._plants:
            # The network sees deviations in multiples of the noise, so a plant's units do not matter.
            unit = math.hypot(*np.broadcast_to(plant.noise, plant.states)) or self._traces_unit
            card = ModelCard(name="trial", observation="paper", unit=unit, trained_range=CLIP, method="paper")
            policies.append((plant, load_model(to_onnx(mlp, card), "in training")))
        seconds = _RUN_STEPS * min(plant.period_ms for plant in self._plants) / 1000
        logs = []
        for load, sender in product(_LOADS, (Sender, Sender.as_published)):
            loops = [LoopSpec(plant, sender(policy)) for plant, policy in policies]
            scenario = Scenario(self._network, (loops * load)[:load], seconds, warmup_s=seconds / 5)
            mse = scenario.scores(_FIRST_SEED + run for run in runs).mse
            logs.extend(np.log(mse + np.finfo(float).tiny).ravel())
        return math.exp(np.nanmean(logs))
