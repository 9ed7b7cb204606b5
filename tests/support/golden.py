"""What the default model is shown and answers on a fixed run. As a script, it writes that down anew."""

import json
from pathlib import Path

from gotl.policies import SHIPPED
from gotl.policies.inference import open_model
from gotl_protocol.admission.loop import Loop
from gotl_protocol.policies.qnetwork import QPolicy
from gotl_protocol.rng import Rng, normal, reseed
from support.core import Core

GOLDEN = Path(__file__).parents[1] / "protocol/policies/golden.json"


def decisions(link):
    """The inputs and outputs of every fortieth decision."""
    card, infer = open_model((SHIPPED / "default.onnx").read_bytes(), "default")
    rows, rng, x = [], Rng(), 0.0

    def spy(inputs):
        outputs = infer(inputs)
        rows.append([round(value, 5) for value in (*inputs[0], *outputs[0])])
        return outputs

    reseed(rng, 1, 0)
    core = Core(Loop(restates=True, ranked=True), delay_ms=7.0, contended=link == "radio")
    core.delay = lambda seq: None if seq % 7 == 3 else 7.0
    if link == "paced":
        core.path.budget.bytes_per_ms = 2.0
    for _ in range(400):
        x = 0.8 * x + normal(rng)
        core.stream([x], QPolicy(card, spy), 10.0)
    return rows[::40]


if __name__ == "__main__":
    GOLDEN.write_text(json.dumps({link: decisions(link) for link in ("radio", "paced")}) + "\n")
