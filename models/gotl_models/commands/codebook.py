"""`gotl codebook learn` and `gotl codebook eval`."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from gotl.runtime.files import replacing
from gotl_protocol.errors import UsageError

if TYPE_CHECKING:
    from gotl_models.codebook.book import Book


def _effort(value: float) -> float:
    if not 0 < value <= 1000:
        raise typer.BadParameter("it must be above 0 and at most 1000.")
    return value


Seed = Annotated[int, typer.Option(min=0, max=2**31, help="The same seed gives the same result.")]
Effort = Annotated[float, typer.Option(callback=_effort, help="Multiplies the length of the work.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Agents = Annotated[int | None, typer.Option(help="Instead of the task's number of agents.")]
Slip = Annotated[float | None, typer.Option(help="Instead of the task's chance that a move fails.")]
Loss = Annotated[float | None, typer.Option(help="Instead of the task's chance that a message is lost.")]


def learn(
    out: Annotated[Path, typer.Option(help="The codebook file to write (JSON).")],
    task: Annotated[
        str, typer.Argument(help="A TOML file, or a shipped task: rendezvous, rooms.")
    ] = "rendezvous",
    symbols: Annotated[str, typer.Option(metavar="N[,N...]", help="For all agents, or for each.")] = "3",
    method: Annotated[
        Literal["search", "absa1", "absa2", "saic", "random"] | None,
        typer.Option(help="Default: search for a rendezvous with equal budgets, otherwise absa2."),
    ] = None,
    controller: Annotated[
        Literal["belief", "dqn"] | None, typer.Option(help="Default: belief for search, otherwise dqn.")
    ] = None,
    memory: Annotated[
        int, typer.Option(min=1, max=16, help="Messages that the DQN sees: the paper's d.")
    ] = 3,
    solver: Annotated[
        Literal["value-iteration", "q-learning"], typer.Option(help="For the centralised solution.")
    ] = "value-iteration",
    agents: Agents = None,
    slip: Slip = None,
    loss: Loss = None,
    seed: Seed = 0,
    effort: Effort = 1.0,
    as_json: AsJson = False,
) -> None:
    """Learn which symbol each observation sends and a controller to match, and score them."""
    from gotl_models.codebook.tasks import load_task

    if not re.fullmatch(r"\d{1,9}(,\d{1,9})*", symbols.replace(" ", "")):
        raise UsageError(f"--symbols takes a number or a list such as 2,4, not {symbols!r}")
    loaded = load_task(task, agents=agents, slip=slip, loss=loss)
    if out.exists() and Path(task).exists() and out.samefile(task):
        raise UsageError(f"--out would overwrite the task {task}; choose another path")
    with replacing(out) as scratch:
        from gotl_models.codebook import learning

        budgets = tuple(map(int, symbols.replace(" ", "").split(",")))
        recipe = learning.Recipe(budgets, method, controller, memory, solver, seed, effort)
        book = learning.learn(loaded, recipe).book
        scratch.write_text(book.model_dump_json() + "\n")
        report = _report(book, learning.EPISODES, seed, as_json)
    print(report)


def evaluate(
    file: Annotated[Path, typer.Argument(help="A file from `gotl codebook learn`.")],
    agents: Agents = None,
    slip: Slip = None,
    loss: Loss = None,
    episodes: Annotated[
        int, typer.Option(min=100, max=10**7, help="To run, where the return cannot be had exactly.")
    ] = 100_000,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Score a codebook and its controller: their return as a share of the best with full information."""
    from gotl_models.codebook.book import load_book
    from gotl_models.codebook.tasks import changed

    book = load_book(file)
    task = changed(book.task, agents=agents, slip=slip, loss=loss)
    if task.agents != book.task.agents and book.controller.kind != "belief":
        raise UsageError(f"this controller is for {book.task.agents} agents; learn another for {task.agents}")
    print(_report(book.model_copy(update={"task": task}), episodes, seed, as_json))


def _report(book: "Book", episodes: int, seed: int, as_json: bool) -> str:
    from gotl_models.codebook.learning import score
    from gotl_protocol.codecs.symbols import SymbolCodec

    result, name, kind = score(book, episodes, seed), SymbolCodec(book).name, book.controller.kind
    if as_json:
        about = {"codec": name, "method": book.method, "controller": kind, "agents": book.task.agents}
        return json.dumps(about | {"symbols": book.symbols} | result._asdict())
    how = f"± {result.standard_error:.4f}, {episodes:,} episodes" if result.standard_error else "exact"
    share = "none, as the optimum is not positive" if result.score is None else f"{result.score:.4f}"
    return (
        f"{name}: {book.method} with the {kind} controller, {book.task.agents} agents, "
        f"{','.join(map(str, book.symbols))} symbols\n"
        f"return   {result.expected_return:.6f} ({how})\n"
        f"optimum  {result.optimum:.6f}\n"
        f"score    {share}"
    )
