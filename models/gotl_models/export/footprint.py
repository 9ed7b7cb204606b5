"""What an export takes on a Cortex-M3, worked out without a compiler. Tests hold it against real builds."""

from itertools import pairwise
from typing import NamedTuple

from gotl_models.export.source import frames_kept, scratch_words, weight_bits
from gotl_models.mlp import Mlp
from gotl_protocol.policies.card import ModelCard

# From arm-none-eabi-gcc 12 with -Os, rounded up; the float helpers are included.
_CODE_BYTES = 6000
_VECTOR_CODE_BYTES = 250
_CALLS_STACK_BYTES = 216
# From gotl.h.
_LOOP_BYTES, _COMPONENT_BYTES, _FRAME_BYTES, _PAPER_FRAME_BYTES = 140, 56, 6, 12
_ROW_BYTES = 8


class Footprint(NamedTuple):
    flash_bytes: int
    ram_bytes: int
    """One loop's state, and the stack."""


def footprint(mlp: Mlp, card: ModelCard, components: int) -> Footprint:
    weights = sum(a * b for a, b in pairwise(mlp.widths)) * weight_bits(mlp, card) // 8
    normed = sum(len(layer.bias) for layer in mlp.layers if layer.norm_scale is not None)
    code = _CODE_BYTES + _VECTOR_CODE_BYTES * (components > 1)
    frame = _FRAME_BYTES if card.observation == "extended" else _PAPER_FRAME_BYTES
    state = _LOOP_BYTES + _COMPONENT_BYTES * components + frame * frames_kept(card)
    return Footprint(
        code + weights + _ROW_BYTES * (sum(mlp.widths[1:]) + normed),
        state + _CALLS_STACK_BYTES + 4 * scratch_words(mlp),
    )
