"""Reads the weights that the GO RL TL authors published, with no torch and without running their code.

A `.pth` file is a zip of raw arrays and a pickle that says what they are.
"""

import hashlib
import io
import math
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from gotl_models.mlp import Floats, Layer, Mlp, to_onnx
from gotl_protocol.errors import GotlError
from gotl_protocol.policies.card import MAX_MODEL_BYTES, ModelCard
from gotl_protocol.policies.observation.paper import PUBLISHED_INPUTS

_THEIR_CLIP = 2000.0
_MAX_PICKLE_BYTES = 2**16


def import_weights(path: Path) -> bytes:
    """The model file for the authors' network in `path`."""
    with path.open("rb") as file:
        data = file.read(MAX_MODEL_BYTES + 1)
    try:
        mlp = _network(_read_arrays(data))
    except Exception as error:  # a damaged zip or pickle can raise nearly anything
        raise GotlError(
            f"cannot import {path}: {error}; it should be a .pth file of the GO RL TL authors"
        ) from error
    card = ModelCard(
        name=path.stem,
        observation="published",
        trained_range=_THEIR_CLIP,
        method="import",
        training={"source": path.name, "source_sha256": hashlib.sha256(data).hexdigest()},
    )
    return to_onnx(mlp, card)


def _read_arrays(data: bytes) -> dict[str, Floats]:
    too_large = ValueError(f"it is over the limit of {MAX_MODEL_BYTES // 2**20} MiB")
    if len(data) > MAX_MODEL_BYTES:
        raise too_large
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_MODEL_BYTES:
            raise too_large
        members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    if not 0 < len(members.get("data.pkl", b"")) <= _MAX_PICKLE_BYTES:
        raise ValueError("it has no list of weights")
    return dict(_Unpickler(members).load())


class _Weights(dict[str, Floats]):
    """Stands in for the OrderedDict, on which torch also sets an attribute."""


class _Unpickler(pickle.Unpickler):
    """Knows three names, and gives a harmless stand-in for each."""

    def __init__(self, members: dict[str, bytes]) -> None:
        super().__init__(io.BytesIO(members["data.pkl"]))
        self._members = members

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return lambda: _Weights()
            case "torch", "FloatStorage":
                return "float32"
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *arguments: _tensor(*arguments[:4])
        raise ValueError(f"it asks for {f'{module}.{name}'[:80]!r}, and only float32 weights are read")

    def persistent_load(self, storage: Any) -> Floats:
        return np.frombuffer(self._members[f"data/{storage[2]}"], "<f4")


def _tensor(storage: Floats, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Floats:
    array = storage[offset : offset + math.prod(shape)].reshape(shape)
    if array.strides != tuple(stride * array.itemsize for stride in strides):
        raise ValueError("its weights are not stored row by row")
    return array


def _network(arrays: dict[str, Floats]) -> Mlp:
    parts = (("layer1", "ln1"), ("layer2", "ln2"), ("layer3",))
    names = [[f"{part}.{kind}" for part in layer for kind in ("weight", "bias")] for layer in parts]
    if set(arrays) != set().union(*names):
        raise ValueError("its layers are not layer1, ln1, layer2, ln2 and layer3")
    width = PUBLISHED_INPUTS
    for weight, *vectors in names:
        outputs = 2 if weight == "layer3.weight" else len(arrays[weight])
        for name, shape in {weight: (outputs, width), **dict.fromkeys(vectors, (outputs,))}.items():
            if arrays[name].shape != shape:
                raise ValueError(f"{name} has the shape {arrays[name].shape}, not {shape}")
            if not np.isfinite(arrays[name]).all():
                raise ValueError(f"{name} is not finite")
        width = outputs
    return Mlp(tuple(Layer(*(arrays[name] for name in layer)) for layer in names))
