"""What the codecs do to control error, on a 12-state plant that congests the channel. All simulated."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from gotl.plants.spec import load_plant
from gotl.policies import load_policy
from gotl_models.network.spec import load_radio
from gotl_models.sim.scenario import LoopSpec, Scenario, Sender
from gotl_protocol.codecs.log import payload_bytes

_BITS = {"float64": 64, "float32": 32, "log16": 16, "log12": 12, "log8": 8}
_RUNS = 30


def compare(seed: int, effort: float) -> Iterator[dict[str, Any]]:
    """Each codec when every sample is sent, and under the shipped model."""
    plant, network = load_plant("quadrotor"), load_radio("testbed")
    seeds = range(seed, seed + max(round(_RUNS * effort), 1))
    for name, loops in product(("all", "default"), (1, 3, 5)):
        policy = load_policy(name)
        for codec, bits in _BITS.items():
            scores = Scenario(network, [LoopSpec(plant, Sender(policy, bits=bits))] * loops).scores(seeds)
            yield {
                "policy": name,
                "loops": loops,
                "codec": codec,
                "payload_bytes": payload_bytes(plant.states, bits),
                "mse": scores.median_mse,
                "delivered": float(np.nanmean(scores.delivered_share)),
                "rtt_ms": float(np.nanmedian(scores.rtt_ms)),
            }
