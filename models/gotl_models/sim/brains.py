"""Every built-in policy in one record, so that one compiled simulator runs them all."""

from dataclasses import dataclass, field, fields
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gotl_models.mlp import Floats
from gotl_models.sim.forward import SCRATCH_FLOATS, Shape, forward
from gotl_protocol.admission.loop import Loop
from gotl_protocol.decision import Decision
from gotl_protocol.flat import floats
from gotl_protocol.policies.acp import Acp
from gotl_protocol.policies.base import Policy
from gotl_protocol.policies.qnetwork import OBSERVATIONS, choose, observe
from gotl_protocol.policies.rules import Deadband, FixedRate, Random, SendAll, Threshold
from gotl_protocol.policies.vou import Vou

# A rule's kind is the position of its field in `Rules`.
PYTHON, NETWORK = -2, -1
_SEND_ALL, _RANDOM, _FIXED_RATE, _DEADBAND, _THRESHOLD, _ACP, _VOU = range(7)

_MAX_INPUTS = max(inputs for _, inputs, _ in OBSERVATIONS.values())
_MEMO_FROM_WEIGHTS = 1000
_MEMO_ROWS = 1 << 17
GLIMPSE_EVERY = 31  # a prime, so that the loops take turns


@dataclass(slots=True)
class Rules:
    send_all: SendAll = field(default_factory=SendAll)
    random: Random = field(default_factory=Random)
    fixed_rate: FixedRate = field(default_factory=FixedRate)
    deadband: Deadband = field(default_factory=Deadband)
    threshold: Threshold = field(default_factory=Threshold)
    acp: Acp = field(default_factory=Acp)
    vou: Vou = field(default_factory=Vou)


@dataclass(slots=True)
class Brain:
    kind: int = PYTHON
    observation: int = 0
    unit: float = 1.0
    trained_range: float = 0.0
    shape: Shape = field(default_factory=Shape)
    q: list[float] = floats(4)
    inputs: list[float] = floats(_MAX_INPUTS)
    rules: Rules = field(default_factory=Rules)


class Workspace(NamedTuple):
    """What the networks of one run share."""

    weights: Floats
    scratch: Floats
    memo: Floats  # rows of where a network ends in `weights`, its two outputs, and its inputs
    glimpses: Floats  # some of the inputs seen, for training; a row that is still unused starts with NaN
    decisions: NDArray[np.int64]  # just their count


def new_workspace(weights: Floats, glimpses: int = 0) -> Workspace:
    rows = _MEMO_ROWS if len(weights) >= _MEMO_FROM_WEIGHTS else 1
    scratch, unused = (
        np.zeros(SCRATCH_FLOATS, np.float32),
        np.full((glimpses, _MAX_INPUTS), np.nan, np.float32),
    )
    return Workspace(
        weights, scratch, np.zeros((rows, 3 + _MAX_INPUTS), np.float32), unused, np.zeros(1, np.int64)
    )


def rule_brain(policy: Policy) -> Brain:
    """The compiled form of a built-in rule; for any other policy, a brain that hands back to Python."""
    for kind, slot in enumerate(fields(Rules)):
        if type(policy) is slot.type:
            brain = Brain(kind)
            setattr(brain.rules, slot.name, policy)
            return brain
    return Brain(PYTHON)


# numba compiles functions, not methods.
_send_all = SendAll.decide
_random = Random.decide
_fixed_rate = FixedRate.decide
_deadband = Deadband.decide
_threshold = Threshold.decide
_acp = Acp.decide
_vou = Vou.decide


def decide(brain: Brain, loop: Loop, now_ms: float, work: Workspace) -> Decision:
    rules = brain.rules
    if brain.kind == NETWORK:
        for i in range(brain.shape.widths[0]):
            brain.inputs[i] = 0.0
        size = observe(brain.observation, brain.unit, loop, now_ms, brain.inputs)
        _infer(brain, work)
        work.decisions[0] += 1
        if len(work.glimpses) > 0 and work.decisions[0] % GLIMPSE_EVERY == 0:
            row = work.glimpses[work.decisions[0] // GLIMPSE_EVERY % len(work.glimpses)]
            for i in range(brain.shape.widths[0]):
                row[i] = brain.inputs[i]
        return choose(brain.observation, brain.q, size > brain.trained_range, loop)
    if brain.kind == _SEND_ALL:
        return _send_all(rules.send_all, loop, now_ms)
    if brain.kind == _RANDOM:
        return _random(rules.random, loop, now_ms)
    if brain.kind == _FIXED_RATE:
        return _fixed_rate(rules.fixed_rate, loop, now_ms)
    if brain.kind == _DEADBAND:
        return _deadband(rules.deadband, loop, now_ms)
    if brain.kind == _THRESHOLD:
        return _threshold(rules.threshold, loop, now_ms)
    if brain.kind == _ACP:
        return _acp(rules.acp, loop, now_ms)
    return _vou(rules.vou, loop, now_ms)


def _infer(brain: Brain, work: Workspace) -> None:
    shape = brain.shape
    if shape.size < _MEMO_FROM_WEIGHTS or shape.widths[shape.layers] != 2:
        forward(shape, work.weights, brain.inputs, brain.q, work.scratch)
        return
    # The paper's states are discrete and recur, and its networks are wide, so answers are remembered.
    key = 1.0 + shape.offset
    for i in range(shape.widths[0]):
        key = key * 0.9183 + brain.inputs[i] * (1.0 + 0.3719 * i)
    row = work.memo[int(abs(key) * 1e9) % len(work.memo)]
    known = row[0] == np.float32(shape.offset + shape.size)
    for i in range(shape.widths[0]):
        known &= row[3 + i] == np.float32(brain.inputs[i])
        row[3 + i] = brain.inputs[i]
    if not known:
        forward(shape, work.weights, brain.inputs, brain.q, work.scratch)
        row[0], row[1], row[2] = shape.offset + shape.size, brain.q[0], brain.q[1]
    brain.q[0], brain.q[1] = row[1], row[2]
