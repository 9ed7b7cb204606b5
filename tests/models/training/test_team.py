"""Training by evolution strategies, and recovering plants from traces."""

import re
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

from gotl.plants.spec import load_plant
from gotl.policies import load_policy
from gotl_models.network.spec import load_network
from gotl_models.sim.scenario import LoopSpec, Scenario, Sender
from gotl_models.sim.traces import simulated_traces
from gotl_models.traces.table import write_table
from gotl_models.training.custom import train_general
from gotl_models.training.identify import identify_plants
from support.manual import DOCS

TESTBED = load_network("testbed")


def traces(*plants, policy="threshold,level=2"):
    loops = [LoopSpec(load_plant(name), Sender(load_policy(policy))) for name in plants]
    return simulated_traces(Scenario(TESTBED, loops), [1])


def gotl(*words):
    return subprocess.run([sys.executable, "-m", "gotl", *map(str, words)], capture_output=True, text=True)


def test_plants_and_controllers_are_recovered_from_x_and_u():
    first, second = identify_plants(traces("lqg", "pid", "lqg"))
    lqg, pid = first.plant, second.plant
    assert (first.loops, second.loops) == ((1, 3), (2,))
    assert np.ravel([lqg.A, lqg.B, lqg.controller.Kp]) == pytest.approx([1.2, 1.0, 0.7935], rel=0.05)
    law = pid.controller
    assert np.ravel([pid.B, law.Kp, law.Ki]) == pytest.approx([0.5, 2.3, 1.2], rel=0.05)
    assert (lqg.controller.Ki, law.estimator) == (None, "predict")


def test_copies_of_a_four_state_plant_are_one_plant():
    beam = str(DOCS / "examples/beam.toml")
    [found] = identify_plants(traces(beam, beam, beam, policy="default").filter(pl.col("step") < 2000))
    assert np.ravel(found.plant.A) == pytest.approx(np.ravel(load_plant(beam).A), abs=0.25)
    assert found.plant.controller.Kp[0] == pytest.approx(load_plant(beam).controller.Kp[0], rel=0.25)


def test_no_plant_is_claimed_without_inputs_or_under_lasting_disturbances():
    assert identify_plants(traces("lqg").with_columns(pl.lit(None, pl.List(pl.Float64)).alias("u"))) == []
    assert identify_plants(traces("tank", policy="rate")) == []


def test_the_model_depends_on_the_seed_and_not_on_how_work_is_spread():
    def serially(function, items):
        return [function(item) for item in items]

    assert train_general(effort=0.001, name="m") == train_general(effort=0.001, name="m", mapper=serially)


def test_the_command_says_when_there_is_no_gain(tmp_path):
    write_table(traces("lqg", "lqg"), tmp_path / "t.parquet")
    options = ("--out", tmp_path / "m.onnx", "--network", "testbed", "--effort", 0.001)
    result = gotl("train", tmp_path / "t.parquet", *options)
    found = re.search(r"Identified a plant: A = ([\d.]+),", result.stdout)
    assert found and float(found[1]) == pytest.approx(1.2, abs=0.015), result.stderr
    assert "No gain over the default: 1.0" in result.stdout
    assert load_policy(str(tmp_path / "m.onnx")).card.name == "m"


@pytest.mark.parametrize(
    ("words", "code", "cause"),
    [
        (["--out", "m.onnx"], 2, "name the traces"),
        (["absent.parquet", "--out", "m.onnx"], 1, "does not exist"),
    ],
)
def test_bad_input_is_one_line_and_leaves_no_file(tmp_path, monkeypatch, words, code, cause):
    monkeypatch.chdir(tmp_path)
    result = gotl("train", *words)
    assert (result.returncode, result.stderr.count("\n")) == (code, 1)
    assert cause in result.stderr
    assert not list(tmp_path.iterdir())
