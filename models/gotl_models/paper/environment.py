"""The paper's offline environment: each step is drawn from what followed the same state and action in traces."""

from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from gotl_models.mlp import Floats
from gotl_models.paper.states import States
from gotl_protocol.policies.observation.paper import PAPER_INPUTS, TAG_STEPS, encode_paper

CLIP = 200.0
"""The largest deviation that training tells apart. Beyond it the guard admits."""

_LEAST_MATCHES = 10  # with fewer, a step replays one recording's luck
_LOOSE_LEVELS = 2
_EPISODE_STEPS = 200
_REWARD_SCALE = 0.375  # brings the errors of learning near 1, where its loss turns from square to linear
_LOW_TAG_BITS = (4**TAG_STEPS - 1) // 3

Integers = NDArray[np.int64]


class Transitions:
    """The recorded steps, grouped by state and action. A state is named by a row at which it was recorded."""

    def __init__(self, states: States) -> None:
        self.states = states
        self.size = np.minimum(np.abs(states.x), CLIP)  # the sign makes no difference to a linear plant
        sent = (states.tags | states.tags >> 1) & _LOW_TAG_BITS
        self.sent_count = np.bitwise_count(sent).astype(np.int64)
        usable = np.flatnonzero(states.continues)
        self.starts = usable[self.size[usable] <= np.median(self.size[usable])]
        # For each row and action, the span of `_rows` that holds the matching steps.
        self._first = np.zeros((len(sent), 2), np.int64)
        self._count = np.zeros((len(sent), 2), np.int64)
        levels: list[NDArray[np.int32]] = []
        for key in self._likenesses(sent):
            group = np.unique(key, return_inverse=True)[1]
            recorded = 2 * group[usable] + states.admitted[usable]
            counts = np.bincount(recorded, minlength=2 * group.max() + 2)
            firsts = np.cumsum(counts) - counts + len(levels) * len(usable)
            unmatched = self._count < _LEAST_MATCHES
            np.copyto(self._first, firsts.reshape(-1, 2)[group], where=unmatched)
            np.copyto(self._count, counts.reshape(-1, 2)[group], where=unmatched)
            levels.append(usable[np.argsort(recorded, kind="stable")].astype(np.int32))
        self._rows = np.concatenate(levels)
        close = self._first[self.starts] < (len(levels) - _LOOSE_LEVELS) * len(usable)
        self.coverage = float(close.all(axis=1).mean())
        """The share of ordinary states for which the traces show both actions in a like state."""

    def _likenesses(self, sent: Integers) -> list[Integers]:
        """Keys that are equal for like states, from the exact state to ever looser matches."""
        tags, throughput = self.states.tags, self.states.throughput
        x = np.unique(self.size, return_inverse=True)[1]
        coarse_x = (2 * np.log2(1 + self.size)).astype(np.int64)
        keys = (
            (x, throughput, tags),
            (coarse_x, throughput, tags),
            (coarse_x, throughput, tags % 4**9),
            (coarse_x, throughput, sent),
            (coarse_x, throughput, self.sent_count * 4**3 + sent % 4**3),
            (coarse_x, throughput, self.sent_count),
            (coarse_x, 0, 0),
            (0 * x, 0, 0),
        )
        return [(x * 8 + throughput) * 4**TAG_STEPS + tags for x, throughput, tags in keys]

    def draw(self, row: int, action: int, chance: float) -> int:
        """A successor, picked by a number from 0 up to 1."""
        return int(self._rows[self._first[row, action] + int(chance * self._count[row, action])]) + 1


class TraceEnv(gymnasium.Env[Floats, np.int64]):
    """Action 0 drops the sample and 1 admits it. `cost` weighs the price of sending against the deviation."""

    def __init__(self, transitions: Transitions, cost: float) -> None:
        self.observation_space = gymnasium.spaces.Box(0.0, np.log1p(CLIP + 1), (PAPER_INPUTS,))
        self.action_space = gymnasium.spaces.Discrete(2)
        self._transitions = transitions
        self._cost = cost
        self._row = self._steps = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Floats, dict[str, Any]]:
        super().reset(seed=seed)
        self._row, self._steps = int(self.np_random.choice(self._transitions.starts)), 0
        return self._observation(), {}

    def step(self, action: np.int64) -> tuple[Floats, float, bool, bool, dict[str, Any]]:
        known = self._transitions
        row = self._row = known.draw(self._row, int(action), self.np_random.random())
        self._steps += 1
        # Equations 5 and 9. T is zero without an ACK, hence the 1.
        price = action * known.sent_count[row] / (known.states.throughput[row] + 1)
        reward = -_REWARD_SCALE * float(known.size[row] + self._cost * price)
        # A recorded loop that ran away teaches nothing more.
        cut = self._steps >= _EPISODE_STEPS or bool(known.size[row] >= CLIP)
        return self._observation(), reward, False, cut, {}

    def _observation(self) -> Floats:
        known, row = self._transitions, self._row
        inputs = [0.0] * PAPER_INPUTS
        encode_paper(int(known.states.tags[row]), int(known.states.throughput[row]), known.size[row], inputs)
        return np.array(inputs, np.float32)
