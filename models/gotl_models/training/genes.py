"""A ranking network as two small ones side by side, which are trained apart.

One half serves contention radios, where it must judge the load too: it gives the advantage of admitting over
dropping, and of asking for an ACK over not asking. The other gives a worth where a price stands for the load.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import JsonValue

from gotl_models.mlp import Layer, Mlp, from_onnx, to_onnx
from gotl_protocol.policies.card import ModelCard
from gotl_protocol.policies.observation.extended import EXTENDED_INPUTS
from gotl_protocol.policies.observation.ranked import INPUT_NAMES, PACED_INPUTS, RANKED_INPUTS

Values = NDArray[np.float64]

TRAINED_RANGE = 300.0

_PACED_UNITS = 10
_START = Path(__file__).with_name("start.onnx")


@dataclass(frozen=True)
class Half:
    """A hidden layer and the heads over it. Each row ends in its bias."""

    inputs: tuple[int, ...]
    hidden: Values
    heads: Values

    @property
    def values(self) -> Values:
        return np.concatenate([self.hidden.ravel(), self.heads.ravel()])

    def with_values(self, values: Values) -> "Half":
        hidden, heads = np.split(values, [self.hidden.size])
        return Half(self.inputs, hidden.reshape(self.hidden.shape), heads.reshape(self.heads.shape))


@dataclass(frozen=True)
class Genes:
    radio: Half
    paced: Half

    def half(self, contended: bool) -> Half:
        return self.radio if contended else self.paced

    def with_values(self, contended: bool, values: Values) -> "Genes":
        half = self.half(contended).with_values(values)
        return replace(self, radio=half) if contended else replace(self, paced=half)


def to_mlp(genes: Genes) -> Mlp:
    split = len(genes.radio.hidden)
    units = split + len(genes.paced.hidden)
    hidden, output = np.zeros((units, RANKED_INPUTS + 1), np.float32), np.zeros((4, units + 1), np.float32)
    hidden[:split] = genes.radio.hidden
    hidden[split:, [*PACED_INPUTS, -1]] = genes.paced.hidden
    output[1:3, [*range(split), -1]] = genes.radio.heads.cumsum(axis=0)
    output[3:, split:] = genes.paced.heads
    return Mlp(tuple(Layer(rows[:, :-1], rows[:, -1]) for rows in (hidden, output)))


def to_model(genes: Genes, name: str, notes: dict[str, JsonValue]) -> bytes:
    card = ModelCard(
        name=name,
        observation="ranked",
        trained_range=TRAINED_RANGE,
        method="evolution strategies",
        training={"inputs": " ".join(INPUT_NAMES), **notes},
    )
    return to_onnx(to_mlp(genes), card)


def from_mlp(mlp: Mlp) -> Genes | None:
    """The genes of a network with our inputs and one plain hidden layer; None for any other.

    An `extended` network becomes the radio's half, beside a plain rule.
    """
    first = mlp.layers[0]
    width = first.weight.shape[1]
    if len(mlp.layers) != 2 or width not in (EXTENDED_INPUTS, RANKED_INPUTS) or first.norm_scale is not None:
        return None
    hidden = np.column_stack([first.weight, np.zeros((len(first.bias), RANKED_INPUTS - width)), first.bias])
    output = np.column_stack([mlp.layers[1].weight, mlp.layers[1].bias]).astype(np.float64)
    radio = _half(tuple(range(RANKED_INPUTS)), hidden, np.diff(output[:3], axis=0))
    return Genes(radio, _half(PACED_INPUTS, hidden, output[3:]) if len(output) > 3 else _first_paced())


def first_genes() -> Genes:
    """Where general training starts: the default model of gotl 0.1, which knew only radios, and a plain rule."""
    genes = from_mlp(from_onnx(_START.read_bytes()))
    assert genes is not None
    return genes


def ranking_rule(weights: dict[str, float], units: int = 1) -> Half:
    """A paced half whose worth is this sum of inputs. Any further units do not count yet."""
    hidden = np.random.default_rng(0).normal(0, 0.3, (units, len(PACED_INPUTS) + 1))
    # The inputs for sizes begin at -1.5.
    hidden[0] = [*(weights.get(INPUT_NAMES[i], 0.0) for i in PACED_INPUTS), 1.5 * sum(weights.values())]
    heads = np.zeros((1, units + 1))
    heads[0, :units] = [1.0, *[1e-3] * (units - 1)]
    return Half(PACED_INPUTS, hidden, heads)


def _first_paced() -> Half:
    half = ranking_rule({"surprise": 1.3, "level": 0.7, "surprise_if_lost": 0.5}, _PACED_UNITS)
    # Some units are silent unless the loop is a monitor, so that the two goals learn apart.
    half.hidden[-3:, PACED_INPUTS.index(INPUT_NAMES.index("monitor"))] += 8.0
    half.hidden[-3:, -1] -= 7.5
    return half


def _half(inputs: tuple[int, ...], hidden: NDArray[Any], heads: Values) -> Half:
    used = np.flatnonzero(heads[:, :-1].any(axis=0))
    return Half(inputs, hidden[used][:, [*inputs, -1]], heads[:, [*used, -1]])
