"""The paper's controller: a DQN that sees the last few messages of every agent and nothing else."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from gotl_models.codebook.book import Estimate, SymbolNetwork
from gotl_models.codebook.mdp import Array, Mdp
from gotl_models.mlp import Layer, Mlp
from gotl_models.progress import progress

STEPS = 500_000
_BATCH = 5000


class SymbolWindow(gymnasium.Env[Array, Any]):
    """The task as the controller has it: one-hot symbols, newest first. A missing message is all zeros."""

    def __init__(
        self, mdp: Mdp, encoders: list[list[int]], budgets: list[int], memory: int, loss: float
    ) -> None:
        self.mdp, self.memory, self._loss, self._width = mdp, memory, loss, sum(budgets)
        offsets = np.cumsum([0, *budgets])
        tables = [np.maximum(table, 0) for table in encoders] * len(budgets)
        self._lit = np.stack(
            [tables[i].take(seen, mode="clip") + offsets[i] for i, seen in enumerate(mdp.observations)], 1
        )
        self._start = mdp.start.cumsum()
        self.observation_space = gymnasium.spaces.Box(0, 1, (memory * self._width,))
        self.action_space = gymnasium.spaces.Discrete(mdp.actions)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._states, self._seen = self._begin(1, self.np_random)
        self._steps = 0
        return self._seen[0], {}

    def step(self, action: int) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        state, reward = self.mdp.step(int(self._states[0]), action, self.np_random)
        self._states[0] = state
        self._seen = self._hear(self._seen, self._states, self.np_random)
        self._steps += 1
        # Scaled to 1: the Huber loss would treat a rare large reward as an outlier.
        return (
            self._seen[0],
            reward / self.mdp.scale,
            self.mdp.ended[state],
            self._steps >= self.mdp.horizon,
            {},
        )

    def _begin(self, episodes: int, random: np.random.Generator) -> tuple[Array, Array]:
        states = self._start.searchsorted(random.random(episodes) * self._start[-1], "right")
        return states, self._hear(np.zeros((episodes, self.memory * self._width), np.float32), states, random)

    def _hear(self, before: Array, states: Array, random: np.random.Generator) -> Array:
        seen, lit = np.zeros(before.shape, np.float32), self._lit[states]
        seen[:, self._width :] = before[:, : -self._width]
        seen[np.arange(len(states))[:, None], lit] = (
            random.random(lit.shape) >= self._loss if self._loss else 1
        )
        return seen

    def expected(self, network: Callable[[Array], Array], episodes: int, seed: int) -> Estimate:
        """The return of acting greedily, from fresh episodes."""
        random, returns = np.random.default_rng([seed, 1]), np.zeros(episodes)
        for running in np.array_split(np.arange(episodes), -(-episodes // _BATCH)):
            states, seen = self._begin(len(running), random)
            for step in range(self.mdp.horizon):
                states, reward = self.mdp.step(states, network(seen).argmax(1), random)
                returns[running] += self.mdp.discount**step * reward
                going = ~self.mdp.ended[states]
                running, states = running[going], states[going]
                seen = self._hear(seen[going], states, random)
        return Estimate.of(returns)


def train(window: SymbolWindow, seed: int, effort: float) -> tuple[SymbolNetwork, list[float]]:
    """The best of 20 checkpoints, and the return of each."""
    from gotl_models.training.dqn import DqnSettings, train_dqn

    curve: list[float] = []

    def score(network: Mlp) -> float:
        curve.append(window.expected(network, 2000, seed + 1).mean)
        return curve[-1]

    settings = DqnSettings(
        steps=max(int(STEPS * effort), 2000),
        steps_per_update=8,
        learning_rate=2e-3,
        discount=window.mdp.discount,
        n_step=10,
        epsilon_start=0.2,
        epsilon_end=0.005,
        checkpoints=20,
        seed=seed,
    )
    with progress("DQN", settings.steps) as advance:
        layers = train_dqn(window, settings, score, advance).layers
    weights, biases = [layer.weight.tolist() for layer in layers], [layer.bias.tolist() for layer in layers]
    return SymbolNetwork(memory=window.memory, weights=weights, biases=biases), curve


def as_mlp(network: SymbolNetwork) -> Mlp:
    pairs = zip(network.weights, network.biases, strict=True)
    return Mlp(
        tuple(Layer(np.array(weight, np.float32), np.array(bias, np.float32)) for weight, bias in pairs)
    )
