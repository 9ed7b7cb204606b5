"""A network that ranks has two parts: Q-values for a contention radio, and a worth for any other link."""

from dataclasses import replace

import numpy as np

from gotl_models.mlp import Floats, Layer, Mlp
from gotl_protocol.errors import GotlError

Q_VALUES = 3
"""At most. An output beyond them is the worth."""


def deciding_part(mlp: Mlp) -> Mlp:
    return _part(mlp, slice(Q_VALUES))


def worth_part(mlp: Mlp) -> Mlp | None:
    return _part(mlp, slice(Q_VALUES, None)) if mlp.widths[-1] > Q_VALUES else None


def joined(deciding: Mlp, worth: Mlp) -> Mlp:
    """Side by side on the same inputs. Either both are quantised, or neither."""
    if any(layer.norm_scale is not None for layer in deciding.layers):
        raise GotlError("a model that ranks cannot be taken apart if it has a layer norm; train it again")
    layers: list[Layer] = []
    for a, b in zip(deciding.layers, worth.layers, strict=True):
        weight = np.vstack([a.weight, b.weight]) if not layers else _diagonal(a.weight, b.weight)
        step = None if a.step is None or b.step is None else np.concatenate([a.step, b.step])
        layers.append(Layer(weight, np.concatenate([a.bias, b.bias]), step=step))
    return Mlp(tuple(layers))


def _diagonal(a: Floats, b: Floats) -> Floats:
    return np.vstack([np.pad(a, ((0, 0), (0, b.shape[1]))), np.pad(b, ((0, 0), (a.shape[1], 0)))])


def _part(mlp: Mlp, outputs: slice) -> Mlp:
    """These outputs, and the hidden units that feed them."""
    layers = [_rows(mlp.layers[-1], np.arange(mlp.widths[-1])[outputs].tolist())]
    for layer in reversed(mlp.layers[:-1]):
        # Under a layer norm every unit feeds every other.
        if layer.norm_scale is None:
            feeding = np.flatnonzero(layers[0].weight.any(axis=0)).tolist() or [0]
            layer, layers[0] = _rows(layer, feeding), replace(layers[0], weight=layers[0].weight[:, feeding])
        layers.insert(0, layer)
    return Mlp(tuple(layers))


def _rows(layer: Layer, rows: list[int]) -> Layer:
    return Layer(layer.weight[rows], layer.bias[rows], step=None if layer.step is None else layer.step[rows])
