"""A model in its three forms: file, card and weights."""

from dataclasses import dataclass

from gotl.policies import load_policy
from gotl_models.export.parts import deciding_part
from gotl_models.mlp import Mlp, from_onnx
from gotl_protocol.errors import UsageError
from gotl_protocol.policies.card import ModelCard


@dataclass(frozen=True)
class Model:
    data: bytes
    card: ModelCard
    mlp: Mlp

    @property
    def hidden(self) -> str:
        """The units that count on a radio."""
        return "+".join(map(str, deciding_part(self.mlp).widths[1:-1])) or "0"

    @property
    def bits(self) -> int:
        return 32 if self.mlp.layers[0].step is None else 8


def load_network_model(spec: str) -> Model:
    try:
        policy = load_policy(spec)
        if policy.model is not None and policy.card is not None:
            return Model(policy.model, policy.card, from_onnx(policy.model))
    except UsageError:
        pass  # its advice lists the rules too
    raise UsageError(f"{spec!r} is not a model; give FILE.onnx, default, paper-lqg or paper-pid")
