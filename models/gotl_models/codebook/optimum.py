"""The return with full information, and that of the paper's two hand-made rendezvous schemes."""

import math
from itertools import combinations_with_replacement

import numpy as np
from scipy import sparse
from scipy.special import comb, factorial

from gotl_models.codebook.mdp import Array, build, value_iteration
from gotl_models.codebook.tasks import REWARD_ALL, REWARD_SOME, Rendezvous, Tables, Task, payoff
from gotl_protocol.errors import GotlError

# States times distances.
MAX_SETTLING = 4_000_000


def optimum(task: Task) -> float:
    """The best expected return of a controller that sees everything. No message is lost to it."""
    if isinstance(task, Tables):
        mdp = build(task)
        return float(mdp.start @ value_iteration(mdp)[0])
    share = _by_distance(task)
    if not task.slip:
        # From each start, either wait for the farthest agent or take the small reward with the nearest.
        below = share.cumsum()
        within = np.maximum(below[None, :] - below[:-1, None], 0) ** task.agents
        extremes = np.diff(within - np.vstack([within[1:], np.zeros(len(below))]), axis=1)
        weights = task.discount ** np.arange(len(extremes))
        return float((extremes * np.maximum(REWARD_SOME * weights[:, None], REWARD_ALL * weights)).sum())
    if _wait_then_enter(task, np.eye(len(share))[-1]) >= REWARD_SOME:
        return hoc(task)
    return _wait_or_settle(task, share[1:])


def _wait_or_settle(task: Rendezvous, share: Array) -> float:
    """Value iteration for when waiting does not always pay. Only how many agents are how far off matters."""
    agents, levels = task.agents, len(share)
    count = math.comb(agents + levels - 1, agents)
    if count * levels > MAX_SETTLING:
        raise GotlError(
            f"the task is too large to solve: {agents} agents that slip, at {levels} distances, make {count:,} "
            f"states, against a limit of {MAX_SETTLING // levels:,}; use fewer agents, less slip or a smaller map"
        )

    def rank(states: Array) -> Array:
        """The combinatorial number system, for sorted rows."""
        return np.asarray(comb(states + np.arange(agents), np.arange(1, agents + 1)).sum(1).round(), int)

    states = np.array(list(combinations_with_replacement(range(levels), agents)))
    states = states[rank(states).argsort()]
    chance, closer = np.full(count, float(math.factorial(agents))), []
    for level in range(levels):
        here = states == level
        present, order = here.sum(1), here.cumsum(1)
        chance *= share[level] ** present / factorial(present)
        # One entry for each number of the agents here that get a step closer.
        row, moved = np.nonzero(np.arange(agents + 1) <= present[:, None] * (level > 0))
        column = row.copy()
        some = moved > 0
        column[some] = rank(states[row[some]] - here[row[some]] * (order[row[some]] <= moved[some, None]))
        tried = present[row] * (level > 0)
        odds = comb(tried, moved) * (1 - task.slip) ** moved * task.slip ** (tried - moved)
        closer.append(sparse.csr_array((odds, (row, column)), shape=(count, count)))
    ready = (states == 0).sum(1)
    nobody = task.slip**ready
    entry = REWARD_SOME * (1 - nobody)
    entry[0] = payoff((1 - task.slip) ** agents, 1 - nobody[0])
    values = np.zeros(count)
    while True:
        later = task.discount * values
        for step in reversed(closer):
            later = step @ later
        before, values = values, np.maximum(later, entry + nobody * later)
        if (values - before).max() < 1e-11:
            return float(chance @ values)


def hoc(task: Rendezvous) -> float:
    """Agents steer themselves next to the goal, say so with one bit, and enter once all have."""
    return _wait_then_enter(task, _by_distance(task))


def hnc(task: Rendezvous) -> float:
    """Agents steer themselves next to the goal and, with no messages, enter from the best agreed move on."""
    ready = _ready_by(task, _by_distance(task))
    returns = []
    for first in range(task.horizon):
        entered, value = 0.0, 0.0
        for step in range(first, len(ready)):
            enters = (ready[step] - entered) * (1 - task.slip)
            anyone = (1 - entered) ** task.agents - (1 - entered - enters) ** task.agents
            value += task.discount**step * payoff(enters**task.agents, anyone)
            entered += enters
        returns.append(value)
    return float(max(returns))


def _by_distance(task: Rendezvous) -> Array:
    return np.bincount([task.distance[cell] for cell in task.starts]) / len(task.starts)


def _ready_by(task: Rendezvous, share: Array) -> Array:
    """For each number of moves, the chance that an agent has got next to the goal."""
    away, ready = share[2:], []
    for _ in range(4 * task.horizon):
        ready.append(1 - away.sum())
        away = task.slip * away + (1 - task.slip) * np.append(away, 0)[1:]
    return np.array(ready)


def _wait_then_enter(task: Rendezvous, share: Array) -> float:
    together = np.diff(_ready_by(task, share) ** task.agents, prepend=0)
    nobody = task.slip**task.agents
    entry = payoff((1 - task.slip) ** task.agents, 1 - nobody) / (1 - task.discount * nobody)
    return float(entry * together @ task.discount ** np.arange(len(together)))
