import json

import numpy as np
import pytest

from gotl.plants.spec import load_plant
from gotl.policies import load_policy
from gotl.policies.inference import open_model
from gotl_models.bench.case import Case, Entrant, Group
from gotl_models.commands.compress import advise, compress
from gotl_models.compress import ladder
from gotl_models.compress.shrink import quantise, truncate
from gotl_models.mlp import Layer, Mlp, from_onnx, to_onnx
from gotl_models.network.spec import load_radio
from gotl_protocol.errors import GotlError, UsageError
from gotl_protocol.policies.observation.ranked import PACED_INPUTS

DEFAULT = load_policy("default")
WEIGHTS = from_onnx(DEFAULT.model)
STATES = np.random.default_rng(0).normal(size=(2000, WEIGHTS.widths[0])).astype(np.float32)


@pytest.fixture(autouse=True)
def short_and_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(ladder, "_STATES_PER_LOAD", 400)


@pytest.fixture
def answer(capsys):
    def run(command, *arguments, **options):
        command(*arguments, **{"runs": 3} | options, as_json=True)
        return json.loads(capsys.readouterr().out)

    return run


def test_a_loop_that_leaves_its_limits_is_lost_here_too(tmp_path):
    path = tmp_path / "tight.toml"
    path.write_text("A = 0.9\nB = 1\nnoise = 1\nlimits = [[-0.5, 0.5]]\n[controller]\nkind = 'lqg'\n")
    case = Case("tight", load_radio("ieee802154"), (Group("tight", load_plant(str(path)), 2),), 10, 2)
    assert ladder.score(Entrant("all"), case, runs=2).lost_loops == 4


def test_truncation_drops_dead_and_repeated_units_at_no_cost():
    rng = np.random.default_rng(1)
    rows = rng.normal(size=(4, STATES.shape[1])).astype(np.float32)
    hidden = Layer(np.vstack([0 * rows, rows, 3 * rows, 0 * rows]), np.zeros(16, np.float32))
    wide = Mlp((hidden, Layer(rng.normal(size=(3, 16)).astype(np.float32), np.ones(3, np.float32))))
    narrow = truncate(wide, 0.25, STATES[:1000])
    assert narrow.widths[1] == 4
    assert narrow(STATES[1000:]) == pytest.approx(wide(STATES[1000:]), abs=0.1)


def test_a_quantised_file_is_smaller_and_reads_the_same_in_daemon_and_simulator():
    data = to_onnx(quantise(WEIGHTS, STATES), DEFAULT.card)
    assert len(data) < len(to_onnx(WEIGHTS, DEFAULT.card)) / 2
    _, infer = open_model(data, "quantised")
    live = np.array(infer(STATES.tolist()))
    assert live == pytest.approx(from_onnx(data)(STATES), abs=1e-3)
    assert (live[:, :3].argmax(axis=1) == WEIGHTS(STATES)[:, :3].argmax(axis=1)).mean() > 0.97


def test_a_smaller_model_gives_the_same_worth_on_links_that_have_a_price():
    paced = STATES * np.isin(range(STATES.shape[1]), PACED_INPUTS)
    worth, narrow = WEIGHTS(paced)[:, 3], truncate(WEIGHTS, 0.25, STATES)
    assert narrow.widths[1] < WEIGHTS.widths[1]
    assert narrow(paced)[:, 3] == pytest.approx(worth, abs=1e-4)
    assert abs(quantise(narrow, STATES)(paced)[:, 3] - worth).mean() < 0.02 * worth.std()


def test_compress_writes_a_model_within_the_size_that_the_daemon_loads(answer, tmp_path):
    out = tmp_path / "small.onnx"
    found = answer(compress, out=out, max_size="1.5 kB")
    assert found["sizes"][0]["bytes"] == len(DEFAULT.model) > 1500 >= out.stat().st_size
    assert load_policy(str(out)).card.name == found["chosen"]
    assert len({size["median_mse"] for size in found["sizes"]}) > 2
    assert (
        found["on_other_seeds"]["chosen"]["median_mse"]
        < 2 * found["on_other_seeds"]["original"]["median_mse"]
    )
    assert {size["bits"] for size in answer(compress, str(out), runs=1)["sizes"]} <= {8, 32}


def test_compress_keeps_the_old_file_when_nothing_is_small_enough(tmp_path):
    out = tmp_path / "old.onnx"
    out.write_bytes(DEFAULT.model)
    with pytest.raises(GotlError, match="raise --max-size"):
        compress(out=out, max_size="100", runs=1)
    with pytest.raises(UsageError, match="would replace the original"):
        compress(str(out), out=out)
    assert [path.read_bytes() for path in tmp_path.glob("*onnx")] == [DEFAULT.model]


def test_advice_follows_the_budget_and_the_load(answer, tmp_path):
    out, crowded = tmp_path / "advised.onnx", {"network": "testbed", "loops": 8}
    roomy = answer(advise, chip="NRF52840", out=out, **crowded)
    assert roomy["advised"] == load_policy(str(out)).card.name == DEFAULT.card.name
    tiny = answer(advise, ram="500", **crowded)
    assert load_policy(tiny["advised"]).model is None
    assert tiny["on_other_seeds"]["median_mse"] > roomy["on_other_seeds"]["median_mse"]
    whole = roomy["options"][0]
    assert whole["ram_bytes"] <= 1024 and whole["flash_bytes"] <= 10_000
    assert answer(advise, ram="1KiB", flash="8KiB", **crowded)["advised"].endswith("8bit")
    # Alone on the channel there is nothing for a model to gain.
    assert load_policy(answer(advise, chip="RW612", loops=1)["advised"]).model is None


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({}, "either --ram"),
        ({"chip": "RW612", "ram": "1kB"}, "either --ram"),
        ({"chip": "Z80"}, "unknown chip"),
        ({"ram": "1,5 kB"}, "not a size"),
        ({"ram": "1kB", "loops": 1000}, "up to 64 loops"),
    ],
)
def test_advise_refuses_what_is_unclear(options, complaint):
    with pytest.raises(UsageError, match=complaint):
        advise(**options)
