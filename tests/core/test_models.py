from pathlib import Path

import numpy as np
import pytest

from gotl.policies import SHIPPED, load_model, load_policy
from gotl.sensor.inference import open_model
from gotl_models.compiled import kernel, pack
from gotl_models.mlp import from_onnx, to_onnx
from gotl_models.sim.forward import SCRATCH_FLOATS, flatten, forward
from gotl_protocol.admission import loop as core
from gotl_protocol.decision import FALLBACK
from gotl_protocol.errors import GotlError
from gotl_protocol.policies.card import MAX_MODEL_BYTES
from gotl_protocol.policies.qnetwork import QPolicy

DEFAULT = load_policy("default")


def changed_card(**values):
    return to_onnx(from_onnx(DEFAULT.model), DEFAULT.card.model_copy(update=values))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a gotl model"),
        (DEFAULT.model[:900], "cut short"),
        (DEFAULT.model[:900] + bytes([DEFAULT.model[900] ^ 1]) + DEFAULT.model[901:], "damaged"),
        (changed_card(format=2), "upgrade gotl"),
        (changed_card(observation="paper"), "ONNX Runtime says"),
        (bytes(MAX_MODEL_BYTES + 1), "over the limit"),
    ],
    ids=["empty", "truncated", "flipped bit", "newer", "wrong inputs", "too large"],
)
def test_a_bad_model_is_refused_with_its_name_and_the_cause(data, cause):
    with pytest.raises(GotlError, match=f"mine.onnx: .*{cause}"):
        load_model(data, "mine.onnx")


def test_the_default_model_is_small():
    assert len(DEFAULT.model) < 16_000


def test_a_model_of_format_1_opens():
    policy = load_policy(str(Path(__file__).parents[1] / "formats/model-1.onnx"))
    loop = core.Loop()
    core.take_sample(loop, [1.0], 1, 0.0)
    assert policy.card.format == 1
    assert policy.make().decide(loop, 0.0).reason != FALLBACK


def test_outputs_that_are_not_numbers_hand_over_to_the_plain_rule():
    loop = core.Loop()
    core.take_sample(loop, [1.0], 1, 0.0)
    assert QPolicy(DEFAULT.card, lambda _: [0.0, float("nan"), 0.0]).decide(loop, 0.0).reason == FALLBACK


@kernel
def compiled_forward(shapes, weights, inputs, q, scratch):
    forward(shapes[0], weights, inputs, q, scratch)


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.onnx")), ids=lambda path: path.stem)
def test_the_simulator_computes_what_onnx_runtime_does(path):
    _, infer = open_model(path.read_bytes(), path.name)
    shape, weights = flatten(from_onnx(path.read_bytes()), 0)
    q = np.zeros(shape.widths[shape.layers])
    for inputs in np.random.default_rng(0).normal(size=(50, shape.widths[0])):
        compiled_forward(pack([shape]), weights, inputs, q, np.zeros(SCRATCH_FLOATS, np.float32))
        assert q == pytest.approx(infer(inputs.tolist()), rel=1e-3, abs=1e-3)
