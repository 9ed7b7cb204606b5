"""The belief controller for the rendezvous: one Bayes filter an agent, and a learned rule on top.

Each agent is steered alone until one move is sure enough to take it onto the goal. It then waits, and all
enter together. These are plain functions over flat state: the search compiles them, and a live controller
calls them as they are.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from gotl_models.codebook.tasks import MAX_CELLS, STAY, Rendezvous
from gotl_protocol.flat import floats, ints

MAX_SYMBOLS = 16
LOST = -1
# choose() adds this to the move of an agent that is ready to enter with it.
READY = 8
# A cell this much less likely than the rest is forgotten; hear() recovers if the agent was there after all.
_NEGLIGIBLE = 1e-3


@dataclass(slots=True)
class Plan:
    """A task, a codebook and a controller's weights. Tables by move are indexed 4 * cell + move."""

    cells: int = 0
    goal: int = 0
    symbols: int = 0
    patience: int = 0
    slip: float = 0.0
    curiosity: float = 0.0
    confidence: float = 1.0
    distance: list[int] = ints(MAX_CELLS)
    symbol: list[int] = ints(MAX_CELLS)
    successor: list[int] = ints(4 * MAX_CELLS)
    cost: list[float] = floats(4 * MAX_CELLS)
    # Scratch space, all zero between calls.
    tally: list[float] = floats(MAX_SYMBOLS)
    landed: list[float] = floats(MAX_CELLS)


@dataclass(slots=True)
class Belief:
    """The cells where an agent may be, with probabilities that need not sum to 1."""

    count: int = 0
    total: float = 0.0
    cell: list[int] = ints(MAX_CELLS)
    mass: list[float] = floats(MAX_CELLS)


def make_plan(task: Rendezvous, symbols: int, encoder: Sequence[int]) -> Plan:
    """A plan with no weights yet. `encoder` is indexed by cell number, from 1."""
    plan = Plan(task.cells, task.goal - 1, symbols, 6 + 2 * max(task.distance), task.slip)
    plan.distance[: task.cells] = task.distance
    plan.symbol[: task.cells] = [max(symbol, 0) for symbol in encoder[1:]]
    plan.successor[: 4 * task.cells] = [cell for row in task.successor for cell in row[:STAY]]
    return plan


def begin(plan: Plan, belief: Belief) -> None:
    belief.count = 0
    for cell in range(plan.cells):
        if plan.distance[cell] > 0:
            belief.cell[belief.count] = cell
            belief.count += 1
    for i in range(belief.count):
        belief.mass[i] = 1.0 / belief.count
    belief.total = 1.0


def select(plan: Plan, prior: Belief, symbol: int, weight: float, out: Belief) -> None:
    """Keep the cells that send `symbol` (all, if it was lost), with their mass times `weight`."""
    count, total = 0, 0.0
    for i in range(prior.count):
        cell, mass = prior.cell[i], prior.mass[i] * weight
        # Written without a branch: this is the search's inner loop, and the outcome is unpredictable.
        kept = (plan.symbol[cell] == symbol) | (symbol == LOST)
        out.cell[count], out.mass[count] = cell, mass
        count += kept
        total += mass * kept
    out.count, out.total = count, total


def hear(plan: Plan, prior: Belief, symbol: int, out: Belief) -> None:
    """Bayes' rule. A symbol that no believed cell sends starts the filter afresh."""
    if prior.count > 0:
        select(plan, prior, symbol, 1.0 / prior.total, out)
    if prior.count == 0 or out.count == 0:
        begin(plan, prior)
        select(plan, prior, symbol, 1.0, out)
        if out.count == 0:
            begin(plan, out)


def predict(plan: Plan, belief: Belief, move: int, out: Belief) -> float:
    """Where the agent is after `move` if the episode goes on. Returns the mass that entered the goal."""
    count, entered = 0, 0.0
    for i in range(belief.count):
        cell, mass = belief.cell[i], belief.mass[i]
        after = cell if move == STAY else plan.successor[4 * cell + move]
        slipped = mass * plan.slip
        if slipped > _NEGLIGIBLE * belief.total:
            count = _land(plan, cell, slipped, out, count)
            mass -= slipped
        if after == plan.goal:
            entered += mass
        else:
            count = _land(plan, after, mass, out, count)
    for i in range(count):
        out.mass[i] = plan.landed[out.cell[i]]
        plan.landed[out.cell[i]] = 0.0
    out.count, out.total = count, max(belief.total - entered, 1e-300)
    return entered


def _land(plan: Plan, cell: int, mass: float, out: Belief, count: int) -> int:
    if plan.landed[cell] == 0.0:
        out.cell[count] = cell
        count += 1
    plan.landed[cell] += mass
    return count


def entering(plan: Plan, belief: Belief, move: int) -> float:
    """The mass from which `move` leads onto the goal."""
    mass = 0.0
    for i in range(belief.count):
        mass += belief.mass[i] * (plan.successor[4 * belief.cell[i] + move] == plan.goal)
    return mass


def choose(plan: Plan, belief: Belief, heard: bool, step: int) -> int:
    """The move of least expected cost, plus a charge for a predictable next symbol; or READY + a move."""
    if belief.count == 1:
        return _known(plan, belief.cell[0])
    best, least = STAY, 1e300
    for move in range(4):
        cost, entered = 0.0, 0.0
        for i in range(belief.count):
            at, mass = 4 * belief.cell[i] + move, belief.mass[i]
            after = plan.successor[at]
            cost += mass * plan.cost[at]
            entered += mass * (after == plan.goal)
            plan.tally[plan.symbol[after]] += mass
        cost = cost / belief.total + _predictability(plan, belief.total)
        if entered >= (plan.confidence - 1e-9) * belief.total:
            return READY + move
        if step > plan.patience:
            # A greedy rule can pace to and fro for ever, so an overdue agent is shaken out of its rut.
            cost += (((4 * step + move) ** 3 * 2654435761 >> 12) & 255) / 128.0
        # The margin keeps ties from turning on rounding, which differs with the scale of the masses.
        if cost < least - 1e-9:
            best, least = move, cost
    if not heard:
        # Staying put gets the lost symbol sent again.
        for i in range(belief.count):
            plan.tally[plan.symbol[belief.cell[i]]] += belief.mass[i]
        if _predictability(plan, belief.total) < min(least, plan.curiosity) - 1e-9:
            return STAY
    return best


def _known(plan: Plan, cell: int) -> int:
    """The cheapest of the moves that bring a located agent closer."""
    best, least = 0, 1e300
    for move in range(4):
        at = 4 * cell + move
        if plan.distance[plan.successor[at]] < plan.distance[cell] and plan.cost[at] < least:
            best, least = move, plan.cost[at]
    return best + READY * (plan.distance[cell] == 1)


def _predictability(plan: Plan, total: float) -> float:
    square = 0.0
    for symbol in range(plan.symbols):
        square += plan.tally[symbol] * plan.tally[symbol]
        plan.tally[symbol] = 0.0
    return plan.curiosity * square / (total * total)


def command(
    plan: Plan,
    priors: Sequence[Belief],
    beliefs: Sequence[Belief],
    symbols: Sequence[int],
    step: int,
    moves: list[int],
) -> None:
    """One step of the central controller: take each agent's symbol (or LOST) and fill in `moves`."""
    together = True
    for agent in range(len(moves)):
        hear(plan, priors[agent], symbols[agent], beliefs[agent])
        moves[agent] = choose(plan, beliefs[agent], symbols[agent] != LOST, step)
        together = together and moves[agent] >= READY
    for agent in range(len(moves)):
        if moves[agent] >= READY:
            moves[agent] = moves[agent] - READY if together else STAY
        predict(plan, beliefs[agent], moves[agent], priors[agent])


class Team:
    """The central controller for one episode."""

    def __init__(self, plan: Plan, agents: int) -> None:
        self._plan, self._step = plan, 0
        self._priors = [Belief() for _ in range(agents)]
        self.beliefs = [Belief() for _ in range(agents)]
        """Where each agent may have been when it sent its last symbol."""

    def moves(self, symbols: Sequence[int]) -> list[int]:
        """An index into `MOVES` for each agent, given its symbol or LOST."""
        moves = [STAY] * len(self.beliefs)
        command(self._plan, self._priors, self.beliefs, symbols, self._step, moves)
        self._step += 1
        return moves
