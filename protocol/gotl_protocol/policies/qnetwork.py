"""The policy that asks a Q-network. Inference is handed in: ONNX Runtime live, compiled in the simulator."""

import math
from collections.abc import Callable

from gotl_protocol.admission.guard import fallback
from gotl_protocol.admission.loop import Loop
from gotl_protocol.decision import OUT_OF_RANGE, POLICY, Decision
from gotl_protocol.policies.card import ModelCard
from gotl_protocol.policies.observation.extended import EXTENDED_INPUTS, observe_extended
from gotl_protocol.policies.observation.paper import (
    PAPER_INPUTS,
    PUBLISHED_INPUTS,
    encode_paper,
    encode_published,
    paper_state,
)
from gotl_protocol.policies.observation.ranked import RANKED_INPUTS, observe_ranked

Infer = Callable[[list[list[float]]], list[list[float]]]
"""The outputs for a batch of observations, a row each."""

EXTENDED, PAPER, PUBLISHED, RANKED = range(4)
# A card's observation: its code, and how many inputs and outputs the network has.
OBSERVATIONS = {
    "ranked": (RANKED, RANKED_INPUTS, 4),
    "extended": (EXTENDED, EXTENDED_INPUTS, 3),
    "paper": (PAPER, PAPER_INPUTS, 2),
    "published": (PUBLISHED, PUBLISHED_INPUTS, 2),
}


class QPolicy:
    def __init__(self, card: ModelCard, infer: Infer) -> None:
        self._observation, inputs, _ = OBSERVATIONS[card.observation]
        self._trained_range = card.trained_range
        self._unit = card.unit
        self._infer = infer
        self._inputs = inputs
        self.ranks = self._observation == RANKED
        """Whether its decisions have a worth. Otherwise it says yes or no."""

    def decide(self, loop: Loop, now_ms: float) -> Decision:
        return self.decide_all([loop], now_ms)[0]

    def decide_all(self, loops: list[Loop], now_ms: float) -> list[Decision]:
        """One call of the network. It keeps no state, so one instance can serve every loop."""
        kind, rows = self._observation, [[0.0] * self._inputs for _ in loops]
        sizes = [observe(kind, self._unit, loop, now_ms, row) for loop, row in zip(loops, rows, strict=True)]
        return [
            choose(kind, q, size > self._trained_range, loop)
            for q, size, loop in zip(self._infer(rows), sizes, loops, strict=True)
        ]


def observe(observation: int, unit: float, loop: Loop, now_ms: float, inputs: list[float]) -> float:
    """Fill `inputs`, and return the size to compare with the card's `trained_range`."""
    if observation == RANKED:
        return observe_ranked(loop, now_ms, inputs)
    if observation == EXTENDED:
        return observe_extended(loop, now_ms, inputs)
    tags, throughput, x = paper_state(loop, unit, observation == PAPER)
    if observation == PAPER:
        encode_paper(tags, throughput, x, inputs)
    else:
        encode_published(tags, throughput, x, inputs)
    return abs(x)


def choose(observation: int, q: list[float], out_of_range: bool, loop: Loop) -> Decision:
    reason = OUT_OF_RANGE if out_of_range else POLICY
    if observation == RANKED and not loop.window.contended:
        return Decision(True, False, 0.0, reason, q[3]) if math.isfinite(q[3]) else fallback(loop.signal)
    # The paper's networks have no say in ACKs: every frame asks.
    asking = q[1] if observation in (PAPER, PUBLISHED) else q[2]
    if not math.isfinite(q[0] + q[1] + asking):
        return fallback(loop.signal)
    worth = max(q[1], asking) - q[0]
    return Decision(worth > 0.0, asking >= q[1], 0.0, reason, worth)
