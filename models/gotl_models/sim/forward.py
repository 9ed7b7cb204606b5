"""A dense network's forward pass for the simulator, over one flat array of weights."""

import math
from dataclasses import dataclass

import numpy as np

from gotl_models.mlp import NORM_EPSILON, Floats, Mlp
from gotl_protocol.errors import GotlError
from gotl_protocol.flat import ints

MAX_LAYERS = 6
MAX_WIDTH = 1024
SCRATCH_FLOATS = 2 * MAX_WIDTH


@dataclass(slots=True)
class Shape:
    """Where a network lies in the array: for each layer its rows, its biases and then any layer norm."""

    offset: int = 0
    size: int = 0
    layers: int = 0
    widths: list[int] = ints(MAX_LAYERS + 1)
    normed: list[int] = ints(MAX_LAYERS)


def flatten(mlp: Mlp, offset: int) -> tuple[Shape, Floats]:
    widths = [mlp.layers[0].weight.shape[1], *(len(layer.bias) for layer in mlp.layers)]
    if len(mlp.layers) > MAX_LAYERS or max(widths) > MAX_WIDTH:
        raise GotlError(f"the simulator takes networks of up to {MAX_LAYERS} layers, {MAX_WIDTH} wide")
    parts = (part for x in mlp.layers for part in (_padded(x.weight), x.bias, x.norm_scale, x.norm_bias))
    weights = np.concatenate([part.ravel() for part in parts if part is not None], dtype=np.float32)
    shape = Shape(offset, len(weights), len(mlp.layers))
    shape.widths[: len(widths)] = widths
    shape.normed[: len(mlp.layers)] = [int(layer.norm_scale is not None) for layer in mlp.layers]
    return shape, weights


def _padded(weight: Floats) -> Floats:
    """Rows are filled up with zeros to whole vector registers, which makes the pass a third faster."""
    padded = np.zeros((len(weight), _stride(weight.shape[1])), np.float32)
    padded[:, : weight.shape[1]] = weight
    return padded


def _stride(columns: int) -> int:
    return (columns + 15) // 16 * 16


def forward(shape: Shape, weights: Floats, inputs: list[float], q: list[float], scratch: Floats) -> None:
    source, target = scratch[:MAX_WIDTH], scratch[MAX_WIDTH:]
    for i in range(shape.widths[0]):
        source[i] = inputs[i]
    at = shape.offset
    for layer in range(shape.layers):
        columns, rows = _stride(shape.widths[layer]), shape.widths[layer + 1]
        biases = weights[at + rows * columns :]
        floor = np.float32(0.0 if layer < shape.layers - 1 else -math.inf)
        for row in range(rows):
            target[row] = max(dot(weights[at + row * columns :], source, columns) + biases[row], floor)
        at += rows * columns + rows
        if shape.normed[layer]:
            _normalise(target[:rows], weights[at:], weights[at + rows :])
            at += 2 * rows
        source, target = target, source
    for i in range(shape.widths[shape.layers]):
        q[i] = source[i]


def dot(a: Floats, b: Floats, length: int) -> np.float32:
    total = np.float32(0.0)
    for i in range(length):
        total += a[i] * b[i]
    return total


dot.any_order = True  # type: ignore[attr-defined]  # lets the compiler vectorise the sum


def _normalise(values: Floats, scale: Floats, bias: Floats) -> None:
    mean = 0.0
    for value in values:
        mean += value / len(values)
    gain = 1 / math.sqrt(dot(values, values, len(values)) / len(values) - mean * mean + NORM_EPSILON)
    for i in range(len(values)):
        values[i] = (values[i] - mean) * gain * scale[i] + bias[i]
