import json
from pathlib import Path

import numpy as np
import pytest

from gotl.policies import SHIPPED, load_model, load_policy
from gotl.policies.inference import open_model
from gotl_models.compiled import kernel, pack
from gotl_models.mlp import from_onnx, to_onnx
from gotl_models.sim.forward import SCRATCH_FLOATS, flatten, forward
from gotl_protocol.admission.loop import Loop
from gotl_protocol.errors import GotlError
from gotl_protocol.policies.card import MAX_MODEL_BYTES
from gotl_protocol.policies.qnetwork import QPolicy
from support.core import Core
from support.golden import GOLDEN, decisions

DEFAULT = load_policy("default")


def changed_card(**values):
    return to_onnx(from_onnx(DEFAULT.model), DEFAULT.card.model_copy(update=values))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a gotl model"),
        (DEFAULT.model[:900], "cut short"),
        (DEFAULT.model[:900] + bytes([DEFAULT.model[900] ^ 1]) + DEFAULT.model[901:], "damaged"),
        (changed_card(format=3), "upgrade gotl"),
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


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_model_opens_and_decides(version):
    policy = load_policy(str(Path(__file__).parents[2] / f"formats/model-{version}.onnx"))
    rule = policy.make()
    assert (policy.card.format, rule.ranks) == (version, version > 1)
    core = Core(Loop(restates=True, ranked=rule.ranks), delay_ms=15.0, contended=True)
    core.delay = lambda seq: 15.0 if seq % 3 else None
    answers = core.stream(np.random.default_rng(0).normal(size=300).tolist(), rule, 10.0)
    assert {(True, "policy"), (False, "policy")} <= set(answers)
    assert (True, "fallback") not in answers


@pytest.mark.parametrize("link", ["radio", "paced"])
def test_the_default_model_sees_and_answers_what_it_did_when_it_was_trained(link):
    """After retraining, or a deliberate change of the inputs, run `python -m support.golden` in tests/."""
    assert np.array(decisions(link)) == pytest.approx(
        np.array(json.loads(GOLDEN.read_text())[link]), abs=2e-4
    )


@pytest.mark.parametrize("contended", [False, True])
def test_outputs_that_are_not_numbers_hand_over_to_the_plain_rule(contended):
    core = Core(Loop(restates=True, ranked=True), contended=contended, price=0.0)
    broken = QPolicy(DEFAULT.card, lambda rows: [[0.0, float("nan"), 0.0, float("nan")]])
    core.loop.guard.enabled = False
    assert core.offer(1.0, broken)[1] == "fallback"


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
        assert q == pytest.approx(infer([inputs.tolist()])[0], rel=1e-3, abs=1e-3)
