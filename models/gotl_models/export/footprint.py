"""What an export takes on a Cortex-M3, worked out without a compiler. Tests hold it against real builds."""

from itertools import pairwise
from typing import NamedTuple

from gotl_models.export.parts import deciding_part
from gotl_models.export.source import frames_kept, keeps_history, scratch_words, weight_bits
from gotl_models.mlp import Mlp
from gotl_protocol.admission.response import AGES
from gotl_protocol.policies.card import ModelCard

# From arm-none-eabi-gcc 12 with -Os, rounded up; the float helpers are included.
_CODE_BYTES, _RANKED_CODE_BYTES = 6640, 980
_CALLS_STACK_BYTES = 184
_VECTOR_CODE_BYTES, _VECTOR_STACK_BYTES = 300, 16
# From gotl.h.
_LOOP_BYTES, _COMPONENT_BYTES, _FRAME_BYTES, _PAPER_FRAME_BYTES = 164, 64, 6, 12
_RESPONSE_BYTES = 4 + 8 * AGES
_ROW_BYTES = 8


class Footprint(NamedTuple):
    flash_bytes: int
    ram_bytes: int
    """One loop's state, and the stack."""


def footprint(mlp: Mlp, card: ModelCard, components: int) -> Footprint:
    mlp, ranks = deciding_part(mlp), card.observation == "ranked"
    weights = sum(a * b for a, b in pairwise(mlp.widths)) * weight_bits(mlp, card) // 8
    normed = sum(len(layer.bias) for layer in mlp.layers if layer.norm_scale is not None)
    code = _CODE_BYTES + _RANKED_CODE_BYTES * ranks + _VECTOR_CODE_BYTES * (components > 1)
    frame = _PAPER_FRAME_BYTES if keeps_history(card) else _FRAME_BYTES
    state = _LOOP_BYTES + _COMPONENT_BYTES * components + frame * frames_kept(card)
    stack = _CALLS_STACK_BYTES + _VECTOR_STACK_BYTES * (components > 1) + 4 * scratch_words(mlp)
    return Footprint(
        code + weights + _ROW_BYTES * (sum(mlp.widths[1:]) + normed),
        state + _RESPONSE_BYTES * ranks + stack,
    )
