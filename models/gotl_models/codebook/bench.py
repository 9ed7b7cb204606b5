"""The experiments behind `gotl bench codebook`. Every row is learned afresh."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gotl_models.codebook.book import Book, Method, SymbolNetwork
from gotl_models.codebook.learning import Recipe, learn, score
from gotl_models.codebook.optimum import hnc, hoc, optimum
from gotl_models.codebook.tasks import Rendezvous, Task, load_task

Row = dict[str, Any]

_RIVALS: tuple[Method, ...] = ("absa2", "saic", "random")
_LOSS = 0.1


def search_table(base: Recipe) -> Iterator[Row]:
    for symbols in (2, 3, 4):
        for task in (Rendezvous(), Rendezvous(agents=3), Rendezvous(agents=8), Rendezvous(slip=0.1)):
            yield _learned(task, replace(base, symbols=(symbols,)))[1]


def paper(base: Recipe) -> Iterator[Row]:
    """Figure 4 is three agents with three symbols; figure 5 is two agents with two to five."""
    for task, budgets in ((Rendezvous(agents=3), (3,)), (Rendezvous(), (2, 3, 4, 5))):
        for method, symbols, value in (("hoc", 2, hoc(task)), ("hnc", 1, hnc(task))):
            yield _row(task, method, "own", symbols) | {
                "score": value / optimum(task),
                "optimum": optimum(task),
            }
        yield _learned(task, replace(base, method="absa1"))[1]
        for symbols in budgets:
            sized = replace(base, symbols=(symbols,))
            recipes = [replace(sized, method="absa2", memory=memory) for memory in (1, 2)]
            recipes += [replace(sized, method=method) for method in _RIVALS]
            recipes += [replace(sized, method=method, controller="belief") for method in _RIVALS]
            for recipe in (*recipes, sized):
                yield _learned(task, recipe)[1]


def stress(base: Recipe) -> Iterator[Row]:
    """A map with walls, and lost messages: both unforeseen and known while learning."""
    for symbols in (2, 3, 4):
        sized = replace(base, symbols=(symbols,))
        for name in ("rendezvous", "rooms"):
            book, row = _learned(load_task(name), sized)
            yield row | {"task": name, "learned_with_loss": 0.0}
            lossy = load_task(name, loss=_LOSS)
            surprised = _scored(book.model_copy(update={"task": lossy}), base.seed)
            yield surprised | {"task": name, "learned_with_loss": 0.0}
            yield _learned(lossy, sized)[1] | {"task": name, "learned_with_loss": _LOSS}


def _learned(task: Task, recipe: Recipe) -> tuple[Book, Row]:
    started_s = time.process_time()
    learned = learn(task, recipe)
    row = {"cpu_s": round(time.process_time() - started_s, 1)}
    return learned.book, _scored(learned.book, recipe.seed) | row | (
        {"curve": learned.curve} if learned.curve else {}
    )


def _scored(book: Book, seed: int) -> Row:
    controller = book.controller
    kind = f"dqn, d = {controller.memory}" if isinstance(controller, SymbolNetwork) else controller.kind
    return _row(book.task, book.method, kind, book.symbols[0]) | score(book, seed=seed)._asdict()


def _row(task: Task, method: str, controller: str, symbols: int) -> Row:
    assert isinstance(task, Rendezvous)
    setting = {"agents": task.agents, "symbols": symbols, "slip": task.slip, "loss": task.loss}
    return {"method": method, "controller": controller, **setting}
