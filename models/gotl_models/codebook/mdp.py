"""A task with every observation in one place: its exact solution, and Q-learning on it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from gotl_models.codebook.tasks import REWARD_ALL, REWARD_SOME, STAY, Rendezvous, Tables, Task
from gotl_models.progress import progress
from gotl_protocol.errors import GotlError

Array = NDArray[Any]

MAX_PAIRS = 40_000_000
MAX_JOINT_ACTIONS = 1024
MAX_Q_LEARNING_PAIRS = 500_000
# Values closer than this share of the largest reward are ties.
_TIE = 1e-7


@dataclass(frozen=True)
class Mdp:
    """`parts` copies of one small system that move independently and are rewarded together.

    On the grid a part is an agent, so nothing of size states x actions is ever stored. A task given as tables
    is a single part. In the number of a joint state or action, the first part is the first digit.
    """

    discount: float
    parts: int
    successor: Array  # by part state, part action and outcome
    chance: Array  # likewise
    reward: Array  # by part state and part action
    reluctance: Array  # likewise: of equally good joint actions, the one with the least in sum is taken
    arrival: Array  # by joint state: the reward for getting there
    ended: Array  # by joint state
    start: Array  # by joint state
    observations: Array  # by agent and joint state
    agent_actions: tuple[int, ...]

    @property
    def states(self) -> int:
        return len(self.start)

    @property
    def actions(self) -> int:
        return math.prod(self.agent_actions)

    @cached_property
    def scale(self) -> float:
        return float(np.abs(self.reward).max() + np.abs(self.arrival).max()) or 1.0

    @cached_property
    def horizon(self) -> int:
        """Steps after which what is left to earn no longer shows in a score."""
        return math.ceil(math.log(1e-4) / math.log(self.discount))

    def digits(self, states: Any, actions: Any) -> Iterator[tuple[Any, Any]]:
        """Each part's share of joint states and actions, which may be numbers or arrays."""
        size, choices = self.reward.shape
        for power in reversed(range(self.parts)):
            yield states // size**power % size, actions // choices**power % choices

    def step(self, states: Any, actions: Any, random: np.random.Generator) -> tuple[Any, Any]:
        """Draw the next states, and give the rewards."""
        after, reward = 0, 0.0
        for at in self.digits(states, actions):
            outcome = 0
            if self.chance.shape[2] > 1:
                drawn = random.random((*np.shape(states), 1))
                outcome = (self.chance[at].cumsum(-1)[..., :-1] <= drawn).sum(-1)
            after = after * len(self.reward) + self.successor[(*at, outcome)]
            reward = reward + self.reward[at]
        return after, reward + self.arrival[after]


def build(task: Task) -> Mdp:
    """The joint model of `task`, or at once a refusal that gives its size."""
    return _tables(task) if isinstance(task, Tables) else _grid(task)


def _grid(task: Rendezvous) -> Mdp:
    target, distance = np.array(task.successor), np.array(task.distance)
    cells, moves = target.shape
    _check_size(cells**task.agents, moves**task.agents, 1)
    outcomes = 2 if task.slip else 1
    here = np.broadcast_to(np.arange(cells)[:, None], target.shape)
    positions = np.indices((cells,) * task.agents, np.int32).reshape(task.agents, -1)
    arrived = (distance[positions] == 0).sum(0)
    return Mdp(
        discount=task.discount,
        parts=task.agents,
        successor=np.stack([target, here][:outcomes], axis=2),
        chance=np.tile([1 - task.slip, task.slip][:outcomes], (cells, moves, 1)),
        reward=np.zeros(target.shape),
        # Approach, and then stay rather than push against a wall.
        reluctance=distance[target] + 0.01 * (np.arange(moves) != STAY),
        arrival=np.where(arrived == task.agents, REWARD_ALL, REWARD_SOME * (arrived > 0)),
        ended=arrived > 0,
        start=reduce(np.multiply.outer, [(distance > 0) / len(task.starts)] * task.agents).ravel(),
        observations=positions + 1,
        agent_actions=(moves,) * task.agents,
    )


def _tables(task: Tables) -> Mdp:
    reward = np.array(task.rewards)
    states, actions = reward.shape
    rows = np.array(task.transitions)
    state, action, after = rows[:, :3].astype(int).T
    table = sparse.csr_array((rows[:, 3], (state * actions + action, after)), shape=(reward.size, states))
    counts = np.diff(table.indptr)
    _check_size(states, actions, int(counts.max()))
    used = (np.arange(counts.max()) < counts[:, None]).reshape(states, actions, -1)
    successor, chance = np.zeros(used.shape, int), np.zeros(used.shape)
    successor[used], chance[used] = table.indices, table.data
    ended = np.isin(np.arange(states), task.terminal)
    start = np.array(task.start) if task.start else 1.0 * ~ended
    return Mdp(
        discount=task.discount,
        parts=1,
        successor=successor,
        chance=chance / np.maximum(chance.sum(2, keepdims=True), 1e-300),
        reward=reward,
        reluctance=np.zeros(reward.shape),
        arrival=np.zeros(states),
        ended=ended,
        start=start / start.sum(),
        observations=np.array(task.observations),
        agent_actions=task.actions,
    )


def _check_size(states: int, actions: int, outcomes: int) -> None:
    if states * actions * outcomes > MAX_PAIRS or actions > MAX_JOINT_ACTIONS:
        raise GotlError(
            f"the task is too large to solve centrally: {states:,} states x {actions:,} joint actions"
            f"{f' x {outcomes:,} outcomes' if outcomes > 1 else ''}, against limits of {MAX_PAIRS:,} in all "
            f"and {MAX_JOINT_ACTIONS:,} joint actions; use fewer agents or states"
        )


def _action_values(mdp: Mdp, values: Array) -> Iterator[tuple[Array, Array]]:
    """Q and the reluctance, over all states, for each joint action in turn."""
    size, choices = mdp.reward.shape

    def expand(part: int, ahead: Array, reluctance: Array) -> Iterator[tuple[Array, Array]]:
        if part == mdp.parts:
            yield ahead, reluctance
            return
        shape = [size if axis == part else 1 for axis in range(mdp.parts)]
        for action in range(choices):
            total = mdp.reward[:, action].reshape(shape)
            for successor, chance in zip(mdp.successor[:, action].T, mdp.chance[:, action].T, strict=True):
                term = ahead.take(successor, part)
                term *= chance.reshape(shape)
                total = np.add(term, total, out=term)
            yield from expand(part + 1, total, reluctance + mdp.reluctance[:, action].reshape(shape))

    ahead = mdp.arrival + mdp.discount * values * ~mdp.ended
    return expand(0, ahead.reshape((size,) * mdp.parts), np.zeros(()))


def value_iteration(mdp: Mdp) -> tuple[Array, Array]:
    """The optimal value and joint action of every state.

    Ties go to the action of least reluctance, and then to the lowest number.
    """
    values = np.zeros(mdp.states)
    enough = 0.1 * _TIE * mdp.scale * (1 - mdp.discount)
    sweeps = math.ceil(math.log(enough / mdp.scale) / math.log(mdp.discount)) + 1
    with progress("value iteration", sweeps) as advance:
        for _ in range(sweeps):
            before, values = values, reduce(np.maximum, (q.ravel() for q, _ in _action_values(mdp, values)))
            advance(1)
            if np.abs(values - before).max() < enough:
                break
    policy, least = np.zeros(mdp.states, int), np.full(mdp.states, np.inf)
    for action, (q, reluctance) in enumerate(_action_values(mdp, values)):
        better = (q.ravel() >= values - _TIE * mdp.scale) & (reluctance.ravel() < least - 1e-6)
        policy[better], least[better] = action, reluctance.ravel()[better]
    return values, policy


def q_learning(mdp: Mdp, seed: int) -> tuple[Array, Array]:
    """The same from sampled episodes, with the paper's step size and upper confidence bound.

    Many episodes run side by side. Values start high, or the learner settles for the first reward it finds.
    """
    pairs = mdp.states * mdp.actions
    if pairs > MAX_Q_LEARNING_PAIRS:
        raise GotlError(
            f"Q-learning would need {mdp.states:,} states x {mdp.actions:,} joint actions, against a limit "
            f"of {MAX_Q_LEARNING_PAIRS:,} in all; use --solver value-iteration"
        )
    random = np.random.default_rng(seed)
    width = min(1024, mdp.states)
    rounds = max(200 * pairs // width, 5000)
    high = mdp.arrival.max() + max(mdp.reward.max(), 0) / (1 - mdp.discount)
    q, tries = np.full((mdp.states, mdp.actions), high), np.zeros((mdp.states, mdp.actions))
    values, visits, doubt = q.max(1), np.ones(mdp.states), np.full(q.shape, 1e9)
    starts = random.choice(mdp.states, 2**16, p=mdp.start)
    states = random.choice(starts, width)
    with progress("Q-learning", rounds) as advance:
        for _ in range(rounds):
            bonus = 0.125 * mdp.scale * np.sqrt(np.log(visits[states] + 1))[:, None] * doubt[states]
            at = states, (q[states] + bonus).argmax(1)
            after, reward = mdp.step(*at, random)
            q[at] += 0.07 * (reward + mdp.discount * values[after] * ~mdp.ended[after] - q[at])
            tries[at] += 1
            visits[states] += 1
            doubt[at], values[states] = tries[at] ** -0.5, q[states].max(1)
            over = mdp.ended[after] | (random.random(width) < 1 / mdp.horizon)
            states = np.where(over, random.choice(starts, width), after)
            advance(1)
    return values, q.argmax(1)


def follow(mdp: Mdp, policy: Array) -> tuple[float, Array]:
    """The exact return of a joint action for each state, and the discounted visits to each state."""
    states = np.arange(mdp.states)
    parts = list(mdp.digits(states, policy))
    reward = sum(mdp.reward[at] for at in parts)
    targets, chances = [], []
    for outcomes in product(range(mdp.chance.shape[2]), repeat=mdp.parts):
        after, chance = np.zeros(mdp.states, int), np.ones(mdp.states)
        for at, outcome in zip(parts, outcomes, strict=True):
            after = after * len(mdp.reward) + mdp.successor[(*at, outcome)]
            chance *= mdp.chance[(*at, outcome)]
        reward = reward + chance * mdp.arrival[after]
        targets.append(after)
        chances.append(mdp.discount * chance * ~mdp.ended[after])
    where = np.concatenate(targets), np.tile(states, len(targets))
    flow = sparse.csr_array((np.concatenate(chances), where), shape=(mdp.states,) * 2)
    visits, present = np.zeros(mdp.states), mdp.start
    while present.sum() > 1e-12:
        visits += present
        present = flow @ present
    return float(visits @ reward), visits
