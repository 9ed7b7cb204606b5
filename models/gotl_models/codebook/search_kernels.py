"""The compiled parts of the search: a plan's expected return, annealing on it, and whole episodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gotl_models.codebook.belief import (
    LOST,
    READY,
    Belief,
    Plan,
    begin,
    choose,
    command,
    entering,
    predict,
    select,
)
from gotl_models.codebook.tasks import STAY, payoff
from gotl_models.compiled import kernel
from gotl_protocol.rng import Rng, normal, uniform

# Rows of the `ends` table: by step, the mass that became ready, was rightly so, and entered unbidden.
_READY, _RIGHT, _EARLY = 0, 1, 2
# A move's cost stays this close to the change in distance, so that no rule prefers walking away.
_LEEWAY = 0.9


@dataclass(slots=True)
class Job:
    """What to optimise, and how far the annealing has got."""

    agents: int
    discount: float
    loss: float
    horizon: int
    rng: Rng
    # Histories less likely than this are estimated, not followed.
    cutoff: float = 0.0
    fixed_codebook: bool = False
    # Belief entries visited so far: a measure of time that is the same on every machine.
    work: int = 0


def expected_return(plan: Plan, job: Job, stack: Sequence[Belief], cursor: Any, ends: Any) -> float:
    """The return for any number of agents, from the tree of one agent's symbol histories.

    Agents are independent until all are ready, so the time at which each becomes so decides everything.
    The value is exact without slip and loss.
    """
    ends[:] = 0.0
    belief = stack[job.horizon]
    first = LOST if job.loss > 0.0 else 0
    begin(plan, stack[0])
    step, cursor[0] = 0, first
    while step >= 0:
        symbol = cursor[step]
        if symbol == plan.symbols:
            step -= 1
            continue
        cursor[step] += 1
        select(plan, stack[step], symbol, job.loss if symbol == LOST else 1.0 - job.loss, belief)
        if belief.count == 0:
            continue
        job.work += belief.count + 3
        if belief.count == 1 and plan.slip == 0.0:
            due = min(step + plan.distance[belief.cell[0]] - 1, job.horizon)
            ends[_READY, due] += belief.total
            ends[_RIGHT, due] += belief.total
            continue
        move = choose(plan, belief, symbol != LOST, step)
        if move >= READY:
            ends[_READY, step] += belief.total
            ends[_RIGHT, step] += entering(plan, belief, move - READY)
        elif belief.total < job.cutoff:
            _estimate(plan, job, belief, step, ends)
        else:
            ends[_EARLY, step] += predict(plan, belief, move, stack[step + 1])
            if step + 1 < job.horizon:
                step += 1
                cursor[step] = first
    return _joint_return(plan, job, ends)


def _estimate(plan: Plan, job: Job, belief: Belief, step: int, ends: Any) -> None:
    """Close a rare history with a detour and some doubt, or the search would hide mass in such histories."""
    for i in range(belief.count):
        due = min(step + int(plan.distance[belief.cell[i]] / (1.0 - plan.slip)) + 1, job.horizon)
        ends[_READY, due] += belief.mass[i]
        ends[_RIGHT, due] += 0.93 * belief.mass[i]


def _joint_return(plan: Plan, job: Job, ends: Any) -> float:
    agents, value, weight = job.agents, 0.0, 1.0
    ready, enters, alive, paid, running = 0.0, 0.0, 1.0, 0.0, 1.0
    for step in range(job.horizon):
        early = ends[_EARLY, step]
        if early > 0.0 or ends[_READY, step] > 0.0:
            ready += ends[_READY, step]
            enters += ends[_RIGHT, step] * (1.0 - plan.slip)
            alive -= early
            # If nobody gets in, they try again; that is counted as nothing, which errs low.
            payable = payoff(enters**agents, ready**agents - (ready - enters) ** agents)
            value += weight * (payable - paid + payoff(early**agents, running - alive**agents))
            paid, running = payable, alive**agents
        weight *= job.discount
    return value


def _pick(rng: Rng, count: int) -> int:
    return int(uniform(rng) * count)


def _mutate(plan: Plan, job: Job) -> None:
    rng = job.rng
    kind = uniform(rng)
    cell = _pick(rng, plan.cells)
    while plan.distance[cell] < 0:
        cell = _pick(rng, plan.cells)
    if kind < 0.6 and not job.fixed_codebook:
        plan.symbol[cell] = (plan.symbol[cell] + 1 + _pick(rng, plan.symbols - 1)) % plan.symbols
        if kind < 0.25:
            plan.symbol[plan.successor[4 * cell + _pick(rng, 4)]] = _pick(rng, plan.symbols)
    elif uniform(rng) < 0.08:
        plan.curiosity = min(plan.curiosity * math.exp(0.3 * normal(rng)), 50.0)
    elif uniform(rng) < 0.08 and job.cutoff > 0.0:
        plan.confidence = min(max(plan.confidence + 0.04 * normal(rng), 0.51), 1.0)
    elif uniform(rng) < 0.08:
        factor = math.exp(0.4 * normal(rng))
        for at in range(4 * plan.cells):
            if plan.successor[at] == plan.goal:
                plan.cost[at] = min(plan.cost[at] * factor, 1000.0)
    else:
        at = 4 * cell + _pick(rng, 4)
        after = plan.successor[at]
        if after == plan.goal:
            plan.cost[at] = min(plan.cost[at] * math.exp(0.5 * normal(rng)), 1000.0)
        else:
            plan.cost[at] = plan.distance[after] - plan.distance[cell] + _LEEWAY * (2.0 * uniform(rng) - 1.0)


def _copy(source: Plan, target: Plan) -> None:
    target.curiosity, target.confidence = source.curiosity, source.confidence
    for cell in range(source.cells):
        target.symbol[cell] = source.symbol[cell]
    for at in range(4 * source.cells):
        target.cost[at] = source.cost[at]


@kernel
def anneal(
    plans: Sequence[Plan],
    job: Job,
    stack: Sequence[Belief],
    cursor: Any,
    ends: Any,
    work: int,
    temperature: float,
) -> float:
    """Anneal plans[0] on the logarithm of its return and return where it ends. The best goes to plans[1].

    plans[2] is scratch space.
    """
    current, best, trial = plans[0], plans[1], plans[2]
    value = expected_return(current, job, stack, cursor, ends)
    record = expected_return(best, job, stack, cursor, ends)
    job.work = 0
    while job.work < work:
        _copy(current, trial)
        _mutate(trial, job)
        tried = expected_return(trial, job, stack, cursor, ends)
        job.work += job.horizon
        if tried >= value * uniform(job.rng) ** temperature:
            _copy(trial, current)
            value = tried
            if value > record:
                _copy(trial, best)
                record = value
    return value


exact_return = kernel(expected_return)


@kernel
def play(plan: Plan, job: Job, priors: Any, beliefs: Any, starts: Any, scratch: Any, returns: Any) -> None:
    """Run the whole team under the real controller, one episode from each row of `starts`."""
    symbols, moves = scratch[0], scratch[1]
    for episode in range(len(starts)):
        cells = starts[episode]
        for agent in range(job.agents):
            begin(plan, priors[agent])
        for step in range(job.horizon):
            for agent in range(job.agents):
                symbols[agent] = LOST if uniform(job.rng) < job.loss else plan.symbol[cells[agent]]
            command(plan, priors, beliefs, symbols, step, moves)
            arrived = 0
            for agent in range(job.agents):
                if moves[agent] != STAY and uniform(job.rng) >= plan.slip:
                    cells[agent] = plan.successor[4 * cells[agent] + moves[agent]]
                arrived += cells[agent] == plan.goal
            if arrived:
                returns[episode] = job.discount**step * payoff(arrived == job.agents, 1.0)
                break
