"""Truncation and quantisation of a dense network. Neither takes a training step or sees a reward."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from gotl_models.export.parts import deciding_part, joined, worth_part
from gotl_models.mlp import Floats, Layer, Mlp, row_steps
from gotl_protocol.policies.observation.ranked import PACED_INPUTS

Doubles = NDArray[np.float64]

# Shares of a unit's mean variance. The ridge holds a weight at its old value where the states say nothing.
_RIDGE = 1e-4
_NOTHING_NEW = 1e-9


def quantise(mlp: Mlp, states: Floats) -> Mlp:
    """Weights of 8 bits, with a step for each unit. Biases and layer norms stay floats."""
    *hidden, last = deciding_part(mlp).layers
    # What all Q-values share decides nothing, and would use up the bits.
    last = Layer(last.weight - last.weight.mean(axis=0), last.bias - last.bias.mean())
    deciding = _quantised(Mlp((*hidden, last)), states)
    if (worth := worth_part(mlp)) is None:
        return deciding
    # Where the worth counts the other inputs are zero, so they cannot make up for any rounding.
    return joined(deciding, _quantised(worth, states * np.isin(range(states.shape[1]), PACED_INPUTS)))


def _quantised(mlp: Mlp, states: Floats) -> Mlp:
    layers: list[Layer] = []
    for layer in mlp.layers:
        layers.append(_rounded(layer, _units(layers, states) if layers else states.astype(np.float64)))
    return Mlp(tuple(layers))


def _rounded(layer: Layer, units: Doubles) -> Layer:
    """Round one column at a time, and let the later ones make up for its error on these inputs."""
    step, top = row_steps(layer.weight, 8), np.iinfo(np.int8).max
    centred = units - units.mean(axis=0)
    gram = centred.T @ centred
    spread = np.linalg.cholesky(np.linalg.inv(gram + _ridge(gram))).T
    weight = layer.weight.astype(np.float64)
    for i in range(weight.shape[1]):
        rounded = np.clip(np.rint(weight[:, i] / step), -top, top) * step
        weight[:, i:] -= np.outer(weight[:, i] - rounded, spread[i, i:] / spread[i, i])
    bias = layer.bias + (layer.weight - weight) @ units.mean(axis=0)
    return replace(layer, weight=weight.astype(np.float32), bias=bias.astype(np.float32), step=step)


def _ridge(gram: Doubles) -> Doubles:
    return np.diag(np.full(len(gram), _RIDGE * gram.diagonal().mean() + 1e-12))


def truncate(mlp: Mlp, share: float, states: Floats) -> Mlp:
    """Keep this share of each hidden layer: the units that tell the next layer most, on these inputs.

    What a dropped unit added to the next layer is taken over by the kept ones, by least squares. The units
    behind a worth all stay: states from a radio say nothing of the links on which they count.
    """
    if (worth := worth_part(mlp)) is not None:
        return joined(truncate(deciding_part(mlp), share, states), worth)
    layers = [replace(layer, step=None) for layer in mlp.layers]
    for i in range(len(layers) - 1):
        wanted = Mlp(mlp.layers[: i + 2])(states).astype(np.float64)
        # Only the differences between Q-values decide.
        useful = wanted - wanted.mean(axis=1, keepdims=True) if i == len(layers) - 2 else wanted
        count = max(1, round(share * len(layers[i].bias)))
        kept = _most_useful(_units(layers[: i + 1], states), useful, count)
        layers[i] = _only(layers[i], kept)
        layers[i + 1] = _refitted(layers[i + 1], kept, _units(layers[: i + 1], states), wanted)
    return Mlp(tuple(layers))


def _units(layers: list[Layer], states: Floats) -> Doubles:
    """What the last of these hidden layers hands on."""
    width = len(layers[-1].bias)
    unchanged = Layer(np.eye(width, dtype=np.float32), np.zeros(width, np.float32))
    return Mlp((*layers, unchanged))(states).astype(np.float64)


def _most_useful(units: Doubles, wanted: Doubles, count: int) -> list[int]:
    """Take, each time, the unit that explains most of what those taken so far leave unexplained."""
    units = units - units.mean(axis=0)
    gram, cross = units.T @ units, units.T @ wanted
    floor = _NOTHING_NEW * gram.diagonal().mean() + 1e-30
    kept: list[int] = []
    for _ in range(count):
        gains = (cross**2).sum(axis=1) / (abs(gram.diagonal()) + floor)
        gains[kept] = -1
        kept.append(best := int(gains.argmax()))
        overlap = gram[:, best] / (abs(gram[best, best]) + floor)
        gram, cross = gram - np.outer(overlap, gram[best]), cross - np.outer(overlap, cross[best])
    return sorted(kept)


def _only(layer: Layer, kept: list[int]) -> Layer:
    norm = [None if part is None else part[kept] for part in (layer.norm_scale, layer.norm_bias)]
    return Layer(layer.weight[kept], layer.bias[kept], *norm)


def _refitted(layer: Layer, kept: list[int], units: Doubles, wanted: Doubles) -> Layer:
    old, centred = layer.weight[:, kept], units - units.mean(axis=0)
    gram = centred.T @ centred
    weight = old + np.linalg.solve(gram + _ridge(gram), centred.T @ (wanted - units @ old.T)).T
    bias = (wanted - units @ weight.T).mean(axis=0)
    return replace(layer, weight=weight.astype(np.float32), bias=bias.astype(np.float32))
