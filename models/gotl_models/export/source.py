"""The files of an export: the runtime as it is in `gotl_c`, and two headers made from the model."""

import re
from collections.abc import Iterable
from importlib.resources import files
from itertools import pairwise
from textwrap import fill
from typing import Any

import numpy as np

from gotl_models.export.parts import deciding_part
from gotl_models.mlp import NORM_EPSILON, Mlp, from_onnx, row_steps
from gotl_protocol import decision, window
from gotl_protocol.admission import guard, loop, response, signal
from gotl_protocol.errors import GotlError
from gotl_protocol.path import budget, flight, packer, path, radio
from gotl_protocol.policies.card import ModelCard, model_id
from gotl_protocol.policies.observation import extended, paper
from gotl_protocol.policies.qnetwork import OBSERVATIONS

FRAME_KINDS = ("NO_FRAME", "SAMPLE", "REPEAT", "KEEPALIVE")

_REASONS = ("policy", "max_rate", "limits", "out_of_range", "max_silence", "replace", "unchanged", "step")
_PORTED = (guard, loop, response, signal, budget, flight, packer, path, radio, extended, paper)
_FRAMES_UNDER_WAY = 6  # beyond those of a bitmap
# With inputs of 30 bits, a row's sum then fits in 64.
_MOST_BITS, _MOST_UNITS = 23, 2048
_LARGEST_INPUT = 1e6
_LARGEST_OUTPUT = 1e30


def c_files(model: bytes, card: ModelCard, components: int) -> dict[str, str]:
    """The text of each file, by name."""
    runtime = {
        file.name: file.read_text() for file in files("gotl_c").iterdir() if file.name.endswith((".c", ".h"))
    }
    network = _network(deciding_part(from_onnx(model)), card)
    banner = f"/* Written by `gotl model export` for the model {model_id(model)}. */\n\n"
    return runtime | {
        "gotl_config.h": banner + _config(model, card, components),
        "gotl_model.h": banner + _constants("".join(runtime.values())) + network,
    }


def keeps_history(card: ModelCard) -> bool:
    """The paper's state looks back over 100 steps, at each frame's age and round trip."""
    return card.observation in ("paper", "published")


def frames_kept(card: ModelCard) -> int:
    return window.RING if keeps_history(card) else flight.BITMAP_BITS + _FRAMES_UNDER_WAY


def scratch_words(mlp: Mlp) -> int:
    return max(a + b for a, b in pairwise(mlp.widths))


def weight_bits(mlp: Mlp, card: ModelCard) -> int:
    """The weights of a quantised model are kept exactly, and for ours 16 bits decide as floats do.

    The authors' networks take x divided by 4,000, and hang on far finer differences.
    """
    if all(layer.step is not None for layer in mlp.layers):
        return 8
    return 32 if card.observation == "published" else 16


def _config(model: bytes, card: ModelCard, components: int) -> str:
    codes = {name.upper(): code for name, (code, _, _) in OBSERVATIONS.items()}
    kinds = {name: code for code, name in enumerate(FRAME_KINDS)}
    reasons = {name.upper(): decision.REASONS.index(name) for name in _REASONS}
    own = {
        "MODEL_ID": f'"{model_id(model)}"',
        "COMPONENTS": components,
        "FRAMES": frames_kept(card),
        "OBSERVATION": f"GOTL_{card.observation.upper()}",
        "KEEPS_HISTORY": int(keeps_history(card)),
        "AGES": response.AGES,
    }
    groups: dict[str, dict[str, Any]] = {
        "This export": own,
        "Observations": codes,
        "Kinds of frame": kinds,
        "Reasons for a verdict": reasons,
    }
    return "\n".join(f"/* {title} */\n{_defines(values, 'GOTL_')}" for title, values in groups.items())


def _constants(runtime: str) -> str:
    """Those of the daemon's constants that the runtime names, each after its module."""
    known = {
        f"{module.__name__.rpartition('.')[2].upper()}_{name.lstrip('_')}": value
        for module in _PORTED
        for name, value in vars(module).items()
    }
    known |= {f"{name}_GROWTH": known[name] - 1 for name in ("SIGNAL_SCALE_UP", "SIGNAL_SCALE_DOWN")}
    known["EXTENDED_INPUTS"] = extended.EXTENDED_INPUTS
    named = set(re.findall(r"\b[A-Z][A-Z_]+\b", runtime))
    return _defines({name: known[name] for name in sorted(named & known.keys())}) + "\n"


def _network(mlp: Mlp, card: ModelCard) -> str:
    _check_range(mlp)
    bits = weight_bits(mlp, card)
    wholes, rows, norms = [], [], []
    for layer in mlp.layers:
        steps = row_steps(layer.weight, min(bits, _MOST_BITS))
        if bits == 8 and layer.step is not None:
            steps = layer.step
        wholes.append(np.rint(layer.weight / steps[:, None]).astype(int).ravel())
        rows += [(float(step), float(bias)) for step, bias in zip(steps, layer.bias, strict=True)]
        if layer.norm_scale is not None and layer.norm_bias is not None:
            norms += list(zip(layer.norm_scale.tolist(), layer.norm_bias.tolist(), strict=True))
    shape = {
        "INPUTS": mlp.widths[0],
        "OUTPUTS": mlp.widths[-1],
        "LAYERS": len(mlp.layers),
        "NORMED_LAYERS": sum(1 << i for i, layer in enumerate(mlp.layers) if layer.norm_scale is not None),
        "NORM_EPSILON": NORM_EPSILON,
        "SCRATCH_WORDS": scratch_words(mlp),
        "TRAINED_RANGE": min(card.trained_range, _LARGEST_OUTPUT),
        "UNIT": card.unit,
    }
    return (
        f"{_defines(shape)}\ntypedef int{bits}_t weight;\n"
        "typedef struct {\n    float step, bias; /* a weight counts in steps */\n} row;\n\n"
        + _array("int32_t WIDTHS", mlp.widths)
        + _array("row ROWS", rows)
        + (_array("row NORMS", norms) if norms else "")
        + _array("weight WEIGHTS", np.concatenate(wholes).tolist())
    )


def _check_range(mlp: Mlp) -> None:
    """The C has no rule to fall back on, so no input may be able to overflow the network."""
    if max(mlp.widths) > _MOST_UNITS:
        raise GotlError(f"cannot export a layer of over {_MOST_UNITS:,} units; train a narrower network")
    bound = np.full(mlp.widths[0], _LARGEST_INPUT)
    for layer in mlp.layers:
        bound = abs(layer.weight) @ bound + abs(layer.bias)
        largest = bound.max()
        if layer.norm_scale is not None and layer.norm_bias is not None:
            largest = bound @ bound
            bound = abs(layer.norm_scale) * np.sqrt(len(bound)) + abs(layer.norm_bias)
        if not largest < _LARGEST_OUTPUT:
            raise GotlError("cannot export the model: its weights could overflow a float; train it again")


def _defines(values: dict[str, Any], prefix: str = "") -> str:
    return "".join(f"#define {prefix}{name} {_literal(value)}\n" for name, value in values.items())


def _array(declaration: str, values: Iterable[Any]) -> str:
    body = fill(", ".join(map(_literal, values)), 110, initial_indent="    ", subsequent_indent="    ")
    return f"static const {declaration}[] = {{\n{body}\n}};\n"


def _literal(value: Any) -> str:
    if isinstance(value, tuple):
        return "{" + ",".join(map(_literal, value)) + "}"
    return f"{np.float32(value)!s}f" if isinstance(value, float) else str(value)
