from pathlib import Path

import numpy as np
import pytest
from scipy.linalg import solve_discrete_are

from gotl.plants.controller import new_controller
from gotl.plants.spec import load_plant
from gotl_models.plants.dynamics import new_plant, step_plant
from gotl_protocol.control import receive
from gotl_protocol.errors import GotlError
from gotl_protocol.rng import reseed
from support.manual import code_blocks

SAMPLE = Path(__file__).parents[2] / "formats" / "plant-1.toml"


def written(tmp_path, text):
    (tmp_path / "plant.toml").write_text(text)
    return load_plant(str(tmp_path / "plant.toml"))


def on_a_wire(spec, steps):
    plant = new_plant(spec)
    reseed(plant.rng, 1, 0)
    xs, us = [], []
    for _ in range(steps):
        step_plant(plant)
        receive(plant.controller, plant.controller.step, plant.measured)
        xs.append(plant.x[: spec.states])
        us.append(plant.controller.u[0])
    return np.array(xs), np.array(us)


def test_the_papers_lqg_gain():
    assert new_controller(load_plant("lqg")).kp[0] == pytest.approx(0.79352812)


def test_a_vector_gain_agrees_with_scipy():
    spec = load_plant("cart-pole")
    a, b, r = np.array(spec.A), np.array(spec.B), np.diag(spec.controller.R)
    p = solve_discrete_are(a, b, np.diag(spec.controller.Q), r)
    assert new_controller(spec).kp[:4] == pytest.approx(np.linalg.solve(r + b.T @ p @ b, b.T @ p @ a)[0])


def test_the_tank_holds_its_level_within_its_pumps_range():
    x, u = on_a_wire(load_plant("tank"), 3000)
    assert abs(x[500:] - 2.4).max() < 0.05
    assert 0 <= u.min() < u.max() <= 1


def test_the_stored_sample_follows_its_set_points():
    x, _ = on_a_wire(load_plant(str(SAMPLE)), 499)
    assert (x[245, 0], x[495, 0]) == pytest.approx((1.0, 2.0), abs=0.1)


def test_the_manuals_example_loads(tmp_path):
    assert (
        written(tmp_path, code_blocks("guide/simulation.md#the-simulator", "toml")[0]).controller.estimator
        == "hold"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("A = [[1, 0], [0]]", "each must have 2 numbers"),
        ("A = 1\n[controller]\nkind = 'lqg'", "needs B"),
        ("A = 2\nB = 0\n[controller]\nkind = 'lqg'", "no LQG gain"),
        ("A = 1\nB = 1\n[controller]\nkind = 'pid'", "needs Kp"),
        ("A = 1\nnoise = [1, 2]", "noise has 2 numbers"),
        ("A = 1\nnoize = 1", "did you mean 'noise'"),
        ("A = 1\nlimits = [[2, 1]]", "limits must be"),
        ("format = 2\nA = 1", "upgrade gotl"),
        ("format = 2\nA = 1\nfriction = 3", "upgrade gotl"),
        (f"A = {[[0] * 17] * 17}", "at most 16"),
    ],
)
def test_a_bad_file_names_its_fault(tmp_path, text, message):
    with pytest.raises(GotlError, match=message):
        written(tmp_path, text)
