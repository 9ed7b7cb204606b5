"""Deep Q-learning with replay, a target network and n-step returns, for discrete actions."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import NDArray

from gotl_models.mlp import NORM_EPSILON, Layer, Mlp
from gotl_models.progress import Advance

# Acting and learning take turns, this many steps at a time: one call into jax costs more than one update.
_TURN_STEPS = 64

_Weights = list[dict[str, Any]]


@dataclass(frozen=True)
class DqnSettings:
    hidden: tuple[int, ...] = (64, 64)
    layer_norm: bool = False
    steps: int = 50_000  # in the environment
    steps_per_update: int = 2
    warmup_steps: int = 1_000  # before the first update
    replay: int = 100_000
    batch: int = 128
    learning_rate: float = 1e-3  # of AdamW, falling to a twentieth along a cosine
    discount: float = 0.9
    n_step: int = 1
    target_rate: float = 0.01  # how far the target network follows after each update
    epsilon_start: float = 0.9
    epsilon_end: float = 0.05
    epsilon_share: float = 0.5  # of the steps, over which epsilon falls
    checkpoints: int = 10
    seed: int = 0


def train_dqn(
    env: gymnasium.Env[Any, Any],
    settings: DqnSettings,
    score: Callable[[Mlp], float] | None = None,
    advance: Advance | None = None,
) -> Mlp:
    """Learn Q for `env`, whose observations are vectors.

    The result is the checkpoint with the highest `score`, or without one the last. `advance` is told of
    `settings.steps` steps in all.
    """
    assert isinstance(env.action_space, gymnasium.spaces.Discrete)
    actions = int(env.action_space.n)
    random = np.random.default_rng(settings.seed)
    observation, _ = env.reset(seed=settings.seed)
    weights = _initial_weights((len(observation), *settings.hidden, actions), settings.layer_norm, random)
    learner = (weights, weights, _optimiser(settings.learning_rate).init(weights))
    replay = _Replay(settings, len(observation))
    best = network = _mlp(weights)
    best_score, offered = -np.inf, 0
    for start in range(0, settings.steps, _TURN_STEPS):
        steps = min(_TURN_STEPS, settings.steps - start)
        share = (start + steps) / settings.steps
        epsilon = np.interp(
            share, (0, settings.epsilon_share), (settings.epsilon_start, settings.epsilon_end)
        )
        for explore, action in zip(
            random.random(steps) < epsilon, random.integers(actions, size=steps), strict=True
        ):
            action = int(action if explore else network(observation).argmax())
            following, reward, terminated, truncated, _ = env.step(action)
            replay.add(observation, action, float(reward), following, terminated, truncated)
            observation = env.reset()[0] if terminated or truncated else following
        if start >= settings.warmup_steps:
            batches = replay.sample(max(_TURN_STEPS // settings.steps_per_update, 1), random)
            rate = settings.learning_rate * (0.525 + 0.475 * np.cos(np.pi * share))
            learner = _learn(learner, batches, rate, settings.target_rate)
            network = _mlp(learner[0])
        if score and int(share * settings.checkpoints) > offered:
            offered = int(share * settings.checkpoints)
            if (result := score(network)) >= best_score:
                best, best_score = network, result
        if advance:
            advance(steps)
    return best if score else network


class _Replay:
    """A ring of n-step transitions: observation, action, return, later observation and that one's discount."""

    def __init__(self, settings: DqnSettings, width: int) -> None:
        size = settings.replay
        self._settings = settings
        self._columns: tuple[NDArray[Any], ...] = (
            np.zeros((size, width), np.float32),
            np.zeros(size, np.int32),
            np.zeros(size, np.float32),
            np.zeros((size, width), np.float32),
            np.zeros(size, np.float32),
        )
        self._added = 0
        self._open: deque[tuple[Any, int, float]] = deque()

    def add(
        self, observation: Any, action: int, reward: float, following: Any, terminated: bool, truncated: bool
    ) -> None:
        discount = self._settings.discount
        self._open.append((np.array(observation), action, reward))
        while len(self._open) >= (1 if terminated or truncated else self._settings.n_step):
            total = sum(step[2] * discount**age for age, step in enumerate(self._open))
            # An episode that was only cut short still has a future.
            future = 0.0 if terminated else discount ** len(self._open)
            row = (*self._open.popleft()[:2], total, following, future)
            for column, value in zip(self._columns, row, strict=True):
                column[self._added % self._settings.replay] = value
            self._added += 1

    def sample(self, batches: int, random: np.random.Generator) -> tuple[NDArray[Any], ...]:
        rows = random.integers(min(self._added, self._settings.replay), size=(batches, self._settings.batch))
        return tuple(column[rows] for column in self._columns)


def _initial_weights(widths: tuple[int, ...], layer_norm: bool, random: np.random.Generator) -> _Weights:
    weights = [
        {"weight": random.uniform(-1, 1, (outputs, inputs)) / np.sqrt(inputs), "bias": np.zeros(outputs)}
        for inputs, outputs in pairwise(widths)
    ]
    for layer in weights[:-1] if layer_norm else ():
        layer.update(norm_scale=np.ones_like(layer["bias"]), norm_bias=np.zeros_like(layer["bias"]))
    return [{name: jnp.asarray(array, jnp.float32) for name, array in layer.items()} for layer in weights]


def _mlp(weights: _Weights) -> Mlp:
    return Mlp(tuple(Layer(**{name: np.array(array) for name, array in layer.items()}) for layer in weights))


def _q(weights: _Weights, values: jax.Array) -> jax.Array:
    for layer in weights[:-1]:
        values = jax.nn.relu(values @ layer["weight"].T + layer["bias"])
        if "norm_scale" in layer:
            values = (
                jax.nn.standardize(values, epsilon=NORM_EPSILON) * layer["norm_scale"] + layer["norm_bias"]
            )
    return jnp.asarray(values @ weights[-1]["weight"].T + weights[-1]["bias"])


def _optimiser(rate: float) -> Any:
    return optax.chain(optax.clip_by_global_norm(10.0), optax.adamw(rate))


@jax.jit
def _learn(learner: Any, batches: Any, rate: float, target_rate: float) -> Any:
    def update(learner: Any, batch: Any) -> Any:
        weights, target, moments = learner
        observation, action, total, following, future = batch
        rows = jnp.arange(len(action))
        # Double Q-learning: one network picks the next action and the other values it.
        goal = total + future * _q(target, following)[rows, _q(weights, following).argmax(axis=1)]
        gradient = jax.grad(lambda w: optax.huber_loss(_q(w, observation)[rows, action], goal).mean())(
            weights
        )
        change, moments = _optimiser(rate).update(gradient, moments, weights)
        weights = optax.apply_updates(weights, change)
        return (weights, optax.incremental_update(weights, target, target_rate), moments), None

    return jax.lax.scan(update, learner, batches)[0]
