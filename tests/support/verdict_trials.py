"""Whether the verdict of `gotl train` holds on the network and plant that made the traces.

    PYTHONPATH=tests python -m support.verdict_trials [FIRST_SEED [SITES [EFFORT]]]

Each site is drawn at random and simulated for a minute under `default`. Training sees only those traces. The
result is judged against `default`, as by `gotl train`, and against the default of gotl 0.1, as by a trainer whose
fleet runs that.
"""

import math
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from gotl.plants.spec import PlantSpec, load_plant
from gotl.policies import load_model, load_policy
from gotl_models.network.fit import fit_network
from gotl_models.network.ip_spec import IpNetwork
from gotl_models.network.spec import load_radio
from gotl_models.sim.traces import simulated_traces
from gotl_models.training import genes
from gotl_models.training.custom import train_custom
from gotl_models.training.deployment import Deployment
from gotl_models.training.evolution import team_error
from gotl_models.training.family import TrainingCase
from gotl_models.training.verdict import Verdict, likely_cases, measure
from gotl_protocol.fleet.batch import LoopSettings

_SETTINGS = ({}, {}, {"max_silence": 60}, {"max_rate_hz": 30}, {"codec": "float32"}, {"heartbeat_ms": 1000})
_TEST_SEEDS = range(1000, 1024)


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def drawn_plant(rng, kind):
    if kind == "balancing robot":
        plant = load_plant("cart-pole")
        noise = np.array(plant.noise) * np.exp(rng.normal(0, 0.4, 4))
        return plant.model_copy(update={"noise": tuple(noise.tolist())})
    values = {
        "unstable, predicting": {"A": rng.uniform(1.03, 1.2), "controller": {"kind": "lqg", "R": 1.0}},
        "drifting, holding": {
            "A": rng.uniform(0.97, 1.02),
            "controller": {"kind": "pid", "estimator": "hold", "Kp": rng.uniform(0.1, 0.4)},
        },
        "servo, holding": {
            "A": [[1, 0.1], [0, rng.uniform(0.85, 1.0)]],
            "B": [[0], [0.1]],
            "noise": [0.1, 1],
            "controller": {"kind": "pid", "estimator": "hold", "Kp": [[rng.uniform(0.3, 0.8), 1.2]]},
        },
        "monitored": {"A": rng.uniform(0.9, 0.99), "B": None},
    }[kind]
    return PlantSpec.model_validate({"B": 1.0, "noise": 1.0} | values)


def drawn_site(seed):
    """Its description, and the truth. Even seeds give radios, and the plants come in turn."""
    rng = np.random.default_rng(seed)
    kinds = "balancing robot", "unstable, predicting", "drifting, holding", "servo, holding", "monitored"
    plant, changed = drawn_plant(rng, kind := kinds[seed % len(kinds)]), pick(rng, _SETTINGS)
    if seed % 2 == 0:
        radio = load_radio(pick(rng, ("testbed", "testbed-strict")))
        keys = "data_in_ms", "data_out_ms", "rest_ms", "window_ms", "data_air_ms"
        times = {key: getattr(radio, key) * math.exp(rng.normal(0, 0.2)) for key in keys}
        network = radio.changed(**times, capture=rng.uniform(0, 0.5), loss=pick(rng, (0, 0, 0.1)))
        loops, link = int(rng.integers(3, 7)), "radio"
        gateways = (1,) * loops
    else:
        loops = int(rng.integers(6, 11))
        rate_kbit_s = 0.8 * (45 + 9 * loops * plant.states) * rng.uniform(0.35, 0.6)
        values = {
            "delay_ms": rng.uniform(2, 12),
            "jitter_ms": rng.uniform(0, 3),
            "loss": pick(rng, (0, 0, 0.05)),
        }
        network = IpNetwork(rate_kbit_s=rate_kbit_s, **values)
        link, gateways = f"IP, {rate_kbit_s:.0f} kbit/s", (loops,)
    settings = LoopSettings(limits=plant.limits, **changed)
    case = TrainingCase(network, (plant,) * loops, gateways=gateways, settings=(settings,) * loops)
    return [f"{loops} x {kind}", link, ", ".join(changed) or "-"], case


def recording(case, policy, seconds=60):
    """What the site's daemons would have recorded."""
    return simulated_traces(case.scenario(policy, seconds), [1]).with_columns(
        link=pl.lit("radio" if case.contended else "ip"),
        goal=pl.lit("monitor" if case.plants[0].monitor else "control"),
        settings=pl.lit(case.settings[0].model_dump_json(exclude_defaults=True)),
    )


def gain_on(case, model, rival, seeds=_TEST_SEEDS):
    """The geometric mean over paired runs, and half its 95% interval."""
    ours, theirs = (team_error(case.scenario(each, 50).scores(seeds)) for each in (model, rival))
    mean, margin = (theirs - ours).mean(), 2 * (theirs - ours).std(ddof=1) / math.sqrt(len(seeds))
    return math.exp(mean), math.exp(mean) * margin


def trial(seed, effort):
    default = load_policy("default")
    words, truth = drawn_site(seed)
    table = recording(truth, default)
    # As a user would, it names the plant file only if it is told to.
    plants = truth.plants[:1] if Deployment(table, (), ()).doubt else ()
    network = fit_network(table, effort=max(effort, 0.1), seed=seed, any_load=True).network
    trained = train_custom(table, network=network, plants=plants, effort=effort, seed=seed, name="tuned")
    model, rng = load_model(trained.model, "tuned"), np.random.default_rng([seed, 1])
    older = load_policy(str(Path(genes.__file__).with_name("start.onnx")))
    cases, doubt = likely_cases(trained.deployment, network, rng)
    verdicts = trained.verdict, Verdict(measure(model, older, cases, rng), trained.deployment.doubt or doubt)
    cells = [str(seed), *words, "file" if plants else "identified"]
    for rival, verdict in zip((default, older), verdicts, strict=True):
        print(verdict.text(rival.name), file=sys.stderr)
        said = f"{verdict.gain:.2f} ({min(verdict.gains):.2f} to {max(verdict.gains):.2f})"
        cells.append(
            "none can be shown" if verdict.doubt else f"{'gain' if verdict.better else 'no gain'}: {said}"
        )
        for case in (replace(truth, network=network), truth):
            cells.append("{:.2f} ± {:.2f}".format(*gain_on(case, model, rival)))
    return cells


def main(first=100, sites=10, effort=0.06):
    print(
        "| Seed | Loops | Link | Settings | Plant | Against `default` | Fit | True | Against 0.1 | Fit | True |"
    )
    print("|---" * 11 + "|")
    for seed in range(int(first), int(first + sites)):
        print("| " + " | ".join(trial(seed, effort)) + " |", flush=True)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
