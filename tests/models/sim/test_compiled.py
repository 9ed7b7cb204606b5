import os
import time

import numba
import numpy as np

from gotl_models import compiled
from gotl_models.compiled import kernel
from gotl_models.mlp import Layer, Mlp
from gotl_models.sim.brains import NETWORK, Brain, _infer, new_workspace
from gotl_models.sim.forward import flatten


def double(x):
    return 2 * x


def test_compiled_code_that_was_not_used_for_a_month_is_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    for name, days in {"a" * 16: 31, "b" * 16: 29, "bench": 100}.items():
        folder = tmp_path / "gotl" / name
        (folder / "kernel").mkdir(parents=True)
        os.utime(folder, (time.time() - days * 86_400,) * 2)
    kernel(double)
    left = {folder.name for folder in (tmp_path / "gotl").iterdir()}
    assert "a" * 16 not in left and {"b" * 16, "bench"} <= left


def test_an_edit_of_the_overloads_compiles_anew(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    kernel(double)
    before = numba.config.CACHE_DIR
    (edited := tmp_path / "compiled.py").write_text("# other overloads")
    monkeypatch.setattr(compiled, "__file__", str(edited))
    kernel(double)
    assert before != numba.config.CACHE_DIR


def test_a_remembered_answer_is_given_only_for_the_same_inputs():
    rng = np.random.default_rng(1)
    sizes = [(64, 2), (2, 64)]
    layers = tuple(Layer(rng.normal(size=size).astype("f"), np.zeros(size[0], "f")) for size in sizes)
    shape, weights = flatten(Mlp(layers), 0)
    work = new_workspace(weights)
    assert len(work.memo) > 1

    def answer(work, *inputs):
        brain = Brain(NETWORK, shape=shape)
        brain.inputs[:2] = inputs
        _infer(brain, work)
        return brain.q[:2]

    # With one row, all inputs meet in it.
    for inputs in [(1.0, 0.5), (0.5, 1.0), (1.0, 0.5)]:
        assert answer(work._replace(memo=work.memo[:1]), *inputs) == answer(new_workspace(weights), *inputs)
