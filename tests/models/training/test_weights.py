import pickle
import sys
import types
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import onnx
import pytest

from gotl.policies.inference import open_model
from gotl_models.mlp import Layer, Mlp, from_onnx, to_onnx
from gotl_models.paper.weights import import_weights
from gotl_protocol.errors import GotlError
from gotl_protocol.policies.card import MAX_MODEL_BYTES, ModelCard
from support.daemons import run_gotl

SHAPES = {"layer1": (8, 52), "ln1": (8,), "layer2": (8, 8), "ln2": (8,), "layer3": (2, 8)}
CARD = ModelCard(name="test", observation="paper", trained_range=1, method="test")


def random_weights():
    random = np.random.default_rng(0)
    return {
        f"{part}.{kind}": random.normal(size=size).astype("<f4")
        for part, shape in SHAPES.items()
        for kind, size in (("weight", shape), ("bias", shape[0]))
    }


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Writes arrays as `torch.save` writes a state dict."""
    for module, name in (("torch", "FloatStorage"), ("torch._utils", "_rebuild_tensor_v2")):
        monkeypatch.setitem(sys.modules, module, types.ModuleType(module))
        setattr(sys.modules[module], name, type(name, (), {"__module__": module}))

    class Pickler(pickle.Pickler):
        def reducer_override(self, array):
            if not isinstance(array, np.ndarray):
                return NotImplemented
            layout = (0, array.shape, tuple(stride // 4 for stride in array.strides), False, OrderedDict())
            return sys.modules["torch._utils"]._rebuild_tensor_v2, (array.tobytes("A"), *layout)

        def persistent_id(self, value):
            if isinstance(value, bytes):
                self.storages.append(value)
                key = str(len(self.storages) - 1)
                return "storage", sys.modules["torch"].FloatStorage, key, "cuda:0", len(value) // 4

    def save(arrays):
        state = OrderedDict(arrays)
        state._metadata = OrderedDict()
        with zipfile.ZipFile(tmp_path / "net.pth", "w", zipfile.ZIP_DEFLATED) as archive:
            with archive.open("net/data.pkl", "w") as file:
                pickler = Pickler(file, 2)
                pickler.storages = []
                pickler.dump(state)
            for key, storage in enumerate(pickler.storages):
                archive.writestr(f"net/data/{key}", storage)
        return tmp_path / "net.pth"

    return save


def test_an_imported_network_computes_what_torch_would(save, tmp_path):
    w, out = random_weights(), tmp_path / "net.onnx"
    path = save(w)
    assert run_gotl("model", "import", path, "--out", path).returncode == 2
    assert run_gotl("model", "import", path, "--out", out).returncode == 0
    values = inputs = np.linspace(-1, 1, 52)
    for i in "12":
        values = np.maximum(w[f"layer{i}.weight"] @ values + w[f"layer{i}.bias"], 0)
        values = (values - values.mean()) / np.sqrt(values.var() + 1e-5) * w[f"ln{i}.weight"] + w[
            f"ln{i}.bias"
        ]
    expected = pytest.approx(w["layer3.weight"] @ values + w["layer3.bias"], abs=1e-4)
    card, infer = open_model(out.read_bytes(), "test")
    assert card.observation == "published"
    assert infer([inputs.tolist()])[0] == expected
    assert from_onnx(out.read_bytes())(inputs) == expected


def test_code_in_the_file_is_not_run(save, tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    with pytest.raises(GotlError, match="only float32 weights"):
        import_weights(save({"layer1.weight": Touch()}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("layer1.weight", np.zeros((8, 32), "<f4"), r"layer1.weight has the shape \(8, 32\)"),
        ("layer2.weight", np.zeros((8, 8), "<f4").T, "row by row"),
        ("ln1.bias", np.full(8, np.nan, "<f4"), "not finite"),
        ("layer4.bias", np.zeros(2, "<f4"), "its layers are not"),
        ("layer3.bias", np.zeros(MAX_MODEL_BYTES // 4, "<f4"), "over the limit"),
    ],
)
def test_another_network_is_refused(save, name, array, message):
    with pytest.raises(GotlError, match=message):
        import_weights(save(random_weights() | {name: array}))


def test_a_cut_file_is_refused(save):
    path = save(random_weights())
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(GotlError, match=r"cannot import .*net\.pth"):
        import_weights(path)


def test_a_graph_with_other_operations_is_not_taken_for_a_dense_network():
    layer = Layer(np.eye(2, dtype=np.float32), np.ones(2, np.float32))
    model = onnx.load_from_string(to_onnx(Mlp((layer, layer)), CARD))
    assert from_onnx(model.SerializeToString())([-3, 1]).tolist() == [1, 3]
    model.graph.node[1].op_type = "Tanh"
    for data in (model.SerializeToString(), b"not a model"):
        with pytest.raises(GotlError, match="not a dense float network"):
            from_onnx(data)
