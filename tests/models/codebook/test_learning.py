import json
from itertools import islice, product
from pathlib import Path

import numpy as np
import pytest

from gotl_models.codebook import figures, search
from gotl_models.codebook.belief import LOST, Team
from gotl_models.codebook.book import load_book
from gotl_models.codebook.learning import Recipe, learn, score
from gotl_models.codebook.tasks import Rendezvous, load_task, parse_task, payoff
from gotl_models.commands import bench_codebook
from gotl_models.commands import codebook as commands
from gotl_models.lab.demo.rendezvous import CODEBOOK
from gotl_protocol.errors import GotlError, UsageError
from support.daemons import run_gotl
from support.finite_tasks import guessing_game

SAMPLE = Path(__file__).parents[2] / "formats" / "codebook-1.json"
QUICK = Recipe(effort=0.05)


def test_the_search_is_the_default_and_beats_the_papers_codebook_under_the_same_controller():
    ours = learn(Rendezvous(), QUICK).book
    theirs = learn(Rendezvous(), Recipe(method="absa2", controller="belief", effort=0.05)).book
    assert ours.method == "search"
    assert score(ours).score > 0.93 > 0.85 > score(theirs).score > 0.5
    assert learn(Rendezvous(), QUICK).book == ours


def test_the_exact_return_is_what_the_uncompiled_controller_earns_from_every_start():
    task = Rendezvous(width=5, height=4, goal=8, walls=(7, 14))
    book = learn(task, Recipe((2,), effort=0.002)).book
    plan, returns = book.plan(), []
    for cells in product(task.starts, repeat=2):
        team = Team(plan, 2)
        for step in range(task.horizon):
            moves = team.moves([book.encoders[0][cell + 1] for cell in cells])
            cells = [task.successor[cell][move] for cell, move in zip(cells, moves, strict=True)]
            if plan.goal in cells:
                returns.append(0.9**step * payoff(set(cells) == {plan.goal}, 1))
                break
    assert score(book).expected_return == pytest.approx(sum(returns) / len(task.starts) ** 2)


def test_the_exact_return_holds_for_eight_agents():
    task = Rendezvous(agents=8)
    book = learn(task, Recipe((2,), effort=0.01)).book
    assert search.played(task, book.plan(), 20_000, 1).mean() == pytest.approx(score(book)[1], abs=0.04)


@pytest.mark.parametrize(
    ("task", "least"),
    [(Rendezvous(slip=0.1), 0.85), (Rendezvous(loss=0.1), 0.85), (load_task("rooms"), 0.9)],
)
def test_the_search_copes_with_slip_loss_and_walls(task, least):
    assert least < score(learn(task, QUICK).book, 10_000).score < 1


def test_the_controller_recovers_from_a_symbol_that_it_thought_impossible():
    book = load_book(CODEBOOK)
    team, cell = Team(book.plan(), 1), 56
    for step in range(60):
        cell = 0 if step == 5 else cell  # someone moves the agent
        (move,) = team.moves([LOST if step == 2 else book.encoders[0][cell + 1]])
        cell = book.task.successor[cell][move]
        if cell + 1 == book.task.goal:
            return
    pytest.fail("the agent never arrived")


def test_a_table_task_gets_absa2_with_a_budget_for_each_agent_and_a_dqn_that_uses_the_symbols():
    book = learn(parse_task(guessing_game(), "test"), Recipe((3, 2), memory=1, effort=0.01)).book
    assert (book.method, book.encoders) == ("absa2", [[0, 1, 2], [0, 1]])
    assert score(type(book).model_validate_json(book.model_dump_json()), 1000).expected_return == 1
    deaf = book.model_copy(update={"task": book.task.model_copy(update={"loss": 0.9})})
    assert score(deaf, 1000).score < 0.4


@pytest.mark.parametrize(
    ("task", "recipe", "message"),
    [
        (Rendezvous(), Recipe((2, 3, 4)), "3 budgets for 2 agents"),
        (Rendezvous(), Recipe((1,)), "from 2 to"),
        (Rendezvous(), Recipe((2, 3), "search"), "one budget"),
        (Rendezvous(), Recipe(method="search", controller="dqn"), "of its own"),
        (parse_task(guessing_game(), "test"), Recipe(method="search"), "need a rendezvous"),
    ],
)
def test_a_recipe_that_does_not_fit_is_refused(task, recipe, message):
    with pytest.raises(UsageError, match=message):
        learn(task, recipe)


def test_eval_gives_the_score_that_learn_printed(tmp_path, capsys):
    for method in ("search", "absa1"):
        commands.learn(tmp_path / "book.json", method=method, effort=0.01, as_json=True)
        commands.evaluate(tmp_path / "book.json", as_json=True)
        learned, scored = map(json.loads, capsys.readouterr().out.splitlines())
        assert learned == scored and scored["optimum"] == pytest.approx(6.162085)
    assert scored["score"] == pytest.approx(1)


def test_a_refusal_is_one_line_and_leaves_no_file(tmp_path):
    done = run_gotl("codebook", "learn", "--agents", 5, "--method", "absa2", "--out", tmp_path / "book.json")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and "1,073,741,824 states" in done.stderr
    assert not list(tmp_path.iterdir())


def test_the_stored_sample_opens_and_keeps_its_score():
    assert score(load_book(SAMPLE)).score == pytest.approx(0.8714, abs=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "newer"),
        ({"format": None}, "not a codebook"),
        ({"symbols": [1]}, "may hold only"),
        ({"encoders": [[-1, 0, 1]]}, "do not fit"),
        ({"task": {"size": 9, "goal": 7}}, "do not fit"),
        ({"controller": {"kind": "relay", "actions": [0, 1]}}, "do not fit"),
        ({"controller": {"kind": "dqn", "memory": 1, "weights": [[[1]]], "biases": [[0]]}}, "do not fit"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, change, message):
    (tmp_path / "book.json").write_text(json.dumps(json.loads(SAMPLE.read_text()) | change))
    with pytest.raises(GotlError, match=message):
        load_book(tmp_path / "book.json")


def test_the_search_benchmark_prints_only_its_rows(capsys, monkeypatch):
    monkeypatch.setattr("gotl_models.codebook.bench.score", lambda book, seed: score(book, 1000, seed))
    bench_codebook.codebook("search", effort=0.002, as_json=True)
    rows = json.loads(capsys.readouterr().out)
    settings = [(2, 0), (3, 0), (8, 0), (2, 0.1)]
    assert [(r["symbols"], (r["agents"], r["slip"])) for r in rows] == list(product((2, 3, 4), settings))
    assert np.all(np.diff([row["score"] for row in rows[::4]]) > 0)


def test_the_figures_name_every_series(tmp_path, monkeypatch):
    import matplotlib

    monkeypatch.setitem(matplotlib.rcParams, "svg.fonttype", "none")
    common = {"symbols": 3, "score": 0.5, "optimum": 6.0}
    kinds = [("hoc", "own", []), ("absa2", "dqn, d = 2", [1, 2]), ("search", "belief", [])]
    rows = [
        common | {"agents": n, "method": m, "controller": c, "curve": y} for n in (2, 3) for m, c, y in kinds
    ]
    figures.draw(rows, tmp_path / "figures.svg")
    drawn = (tmp_path / "figures.svg").read_text()
    assert all(name in drawn for name in ("HOC", "ABSA-2 (DQN, d = 2)", "search (belief)", "Figure 4"))


def test_the_few_bit_code_cuts_the_payload_and_the_error_of_congested_loops():
    from gotl_models.codebook.continuous import compare

    rows = {
        row["codec"]: row
        for row in islice(compare(0, 0.1), 10)
        if (row["policy"], row["loops"]) == ("all", 3)
    }
    assert rows["float64"]["payload_bytes"] >= 4 * rows["log12"]["payload_bytes"]
    assert rows["log12"]["mse"] < rows["float64"]["mse"] < 200
    assert rows["float64"]["delivered"] > 0
