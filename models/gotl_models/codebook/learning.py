"""From a task and a method to a codebook, and from a codebook to its score."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gotl_models.codebook import absa, mdp, search, window
from gotl_models.codebook.belief import MAX_SYMBOLS
from gotl_models.codebook.book import (
    BeliefWeights,
    Book,
    Controller,
    Estimate,
    Method,
    Relay,
    Solver,
    SymbolNetwork,
)
from gotl_models.codebook.optimum import optimum
from gotl_models.codebook.tasks import Rendezvous, Task
from gotl_protocol.codecs.symbols import FORMAT
from gotl_protocol.errors import UsageError

EPISODES = 100_000
MAX_DQN_SYMBOLS = 256


@dataclass(frozen=True)
class Recipe:
    """How to learn. `symbols` is one budget for all agents, or one for each."""

    symbols: tuple[int, ...] = (3,)
    method: Method | None = None
    controller: Controller | None = None
    memory: int = 3
    solver: Solver = "value-iteration"
    seed: int = 0
    effort: float = 1.0


@dataclass(frozen=True)
class Learned:
    book: Book
    curve: list[float] = field(default_factory=list)  # a DQN's return at evenly spaced checkpoints


class ReturnScore(NamedTuple):
    """`score` is `expected_return` as a share of `optimum`, where that is positive."""

    score: float | None
    expected_return: float
    standard_error: float
    optimum: float


def learn(task: Task, recipe: Recipe) -> Learned:
    budgets = list(recipe.symbols)
    if len(budgets) not in (1, task.agents):
        raise UsageError(
            f"--symbols gives {len(budgets)} budgets for {task.agents} agents; give one, or one each"
        )
    if not all(2 <= symbols <= MAX_DQN_SYMBOLS for symbols in budgets):
        raise UsageError(f"--symbols must be from 2 to {MAX_DQN_SYMBOLS}")
    # Agents on a grid are interchangeable, so with equal budgets they share one table.
    shared = isinstance(task, Rendezvous) and len(set(budgets)) == 1
    budgets = budgets[:1] if shared else (budgets * task.agents)[: task.agents]
    trackable = shared and budgets[0] <= MAX_SYMBOLS
    method = recipe.method or ("search" if trackable and recipe.controller != "dqn" else "absa2")
    kind = recipe.controller or ("belief" if method == "search" else "dqn")
    if (method, recipe.controller) in (("search", "dqn"), ("absa1", "dqn"), ("absa1", "belief")):
        raise UsageError(f"{method} has a controller of its own; leave out --controller")
    if kind == "belief" and not trackable:
        raise UsageError(
            f"the search and its belief controller need a rendezvous task and one budget of at most "
            f"{MAX_SYMBOLS} symbols; use --method absa2 with the DQN controller"
        )
    # A task whose optimum is out of reach could not be scored, so refuse it before the long work.
    _optimum(task)
    controller: BeliefWeights | SymbolNetwork | Relay
    curve: list[float] = []
    if method == "absa1":
        table, actions = absa.absa1(_model(task), _solve(task, recipe.solver, recipe.seed)[1])
        budgets, encoders, controller = [len(actions)], [table], Relay(actions=actions)
    elif kind == "belief":
        assert isinstance(task, Rendezvous)
        given = None if method == "search" else _encoders(task, method, budgets, recipe)[0]
        table, controller = search.search(task, budgets[0], recipe.seed, recipe.effort, given)
        encoders = [table]
    else:
        encoders = _encoders(task, method, budgets, recipe)
        each = (budgets * task.agents)[: task.agents]
        seen = window.SymbolWindow(_model(task), encoders, each, recipe.memory, task.loss)
        controller, curve = window.train(seen, recipe.seed, recipe.effort)
    book = Book(
        format=FORMAT, symbols=budgets, encoders=encoders, method=method, task=task, controller=controller
    )
    return Learned(book, curve)


def _encoders(task: Task, method: Method, budgets: list[int], recipe: Recipe) -> list[list[int]]:
    model, everyone = _model(task), list(range(task.agents))
    groups = list(zip([everyone] if len(budgets) == 1 else [[i] for i in everyone], budgets, strict=True))
    if method == "random":
        random = np.random.default_rng(recipe.seed)
        return [absa.random_table(model, *group, random) for group in groups]
    values, policy = _solve(task, recipe.solver, recipe.seed)
    visits = mdp.follow(model, policy)[1]
    if method == "saic":
        return [absa.saic(model, values, visits, *group) for group in groups]
    return [absa.absa2(model, policy, visits, *group) for group in groups]


_model = lru_cache(1)(mdp.build)
_optimum = lru_cache(1)(optimum)


@lru_cache(1)
def _solve(task: Task, solver: Solver, seed: int) -> tuple[mdp.Array, mdp.Array]:
    return mdp.q_learning(_model(task), seed) if solver == "q-learning" else mdp.value_iteration(_model(task))


def score(book: Book, episodes: int = EPISODES, seed: int = 0) -> ReturnScore:
    """Run `book` on its task. The standard error is 0 where the return is exact."""
    task, controller, best = book.task, book.controller, _optimum(book.task)
    if isinstance(controller, Relay):
        if task.loss:
            raise UsageError("absa1 assumes a relay that loses nothing; set the loss to 0")
        estimate = Estimate(mdp.follow(_model(task), np.array(controller.actions)[book.encoders[0]])[0], 0.0)
    elif isinstance(controller, SymbolNetwork):
        seen = window.SymbolWindow(_model(task), book.encoders, book.budgets, controller.memory, task.loss)
        estimate = seen.expected(window.as_mlp(controller), episodes, seed)
    else:
        assert isinstance(task, Rendezvous)
        estimate = search.expected(task, book.plan(), episodes, seed)
    return ReturnScore(estimate.mean / best if best > 0 else None, *estimate, best)
