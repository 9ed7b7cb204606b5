from itertools import combinations

import numpy as np
import pytest

from gotl_models.codebook import absa, mdp
from gotl_models.codebook.optimum import hnc, hoc, optimum
from gotl_models.codebook.tasks import Rendezvous, load_task, parse_task
from gotl_protocol.errors import GotlError
from support.finite_tasks import guessing_game, write_toml


@pytest.mark.parametrize(
    ("agents", "slip", "exact"),
    [(2, 0, 6.162085), (3, 0, 5.735430), (8, 0, 4.953231), (2, 0.1, 4.880912), (8, 0.1, 2.194208)],
)
def test_the_optimum_and_hoc_have_the_known_values(agents, slip, exact):
    task = Rendezvous(agents=agents, slip=slip)
    assert (optimum(task), hoc(task)) == pytest.approx((exact, exact), abs=1e-6)


@pytest.mark.parametrize(("agents", "exact"), [(2, 4.460694), (3, 4.196967), (8, 3.874205)])
def test_hnc_picks_its_best_move(agents, exact):
    assert hnc(Rendezvous(agents=agents)) == pytest.approx(exact, abs=1e-6)


@pytest.mark.parametrize(
    "task",
    [
        Rendezvous(),
        Rendezvous(agents=3),
        Rendezvous(agents=1, slip=0.5),
        load_task("rooms", slip=0.2),
        # So long that the small reward now can beat the large one later.
        Rendezvous(width=40, height=1, goal=2),
        Rendezvous(width=30, height=2, goal=2, slip=0.3),
        Rendezvous(width=12, height=1, goal=2, agents=3, slip=0.7),
    ],
)
def test_value_iteration_finds_the_optimum_and_absa1_loses_none_of_it(task):
    model = mdp.build(task)
    values, policy = mdp.value_iteration(model)
    table, actions = absa.absa1(model, policy)
    assert model.start @ values == pytest.approx(optimum(task))
    assert mdp.follow(model, np.array(actions)[table])[0] == pytest.approx(optimum(task))
    assert len(actions) <= 5**task.agents


def test_q_learning_comes_close_to_value_iteration():
    task = Rendezvous(size=4, goal=6)
    model = mdp.build(task)
    assert mdp.follow(model, mdp.q_learning(model, 0)[1])[0] > 0.99 * optimum(task)


def test_a_table_task_with_chance_and_no_end():
    # State 1 pays 1 for ever; action 1 gets there half the time. V0 = 0.9 * (10 + V0) / 2.
    values = {
        "actions": [2],
        "observations": [[0, 1]],
        "rewards": [[0, 0], [1, 1]],
        "transitions": [[0, 0, 0, 1], [0, 1, 0, 0.5], [0, 1, 1, 0.5], [1, 0, 1, 1], [1, 1, 1, 1]],
        "start": [1, 0],
    }
    task = parse_task(values, "test")
    assert optimum(task) == pytest.approx(4.5 / 0.55)
    assert mdp.q_learning(mdp.build(task), 0)[1][0] == 1


def test_ties_go_to_approaching_and_then_waiting():
    model = mdp.build(Rendezvous())
    policy = mdp.value_iteration(model)[1]
    # Agent 2 is far off in cell 57 and goes +x. Agent 1 could do anything; it closes in, or waits.
    assert [divmod(policy[64 * (cell - 1) + 56], 5) for cell in (13, 6, 21)] == [(0, 0), (2, 0), (4, 0)]


def test_absa2_groups_by_action_and_saic_by_value():
    task = Rendezvous()
    model = mdp.build(task)
    values, policy = mdp.value_iteration(model)
    visits = mdp.follow(model, policy)[1]
    by_action = absa.absa2(model, policy, visits, [0, 1], 5)
    assert [by_action[cell] for cell in (1, 64, 6, 62, 21)] == [0, 1, 2, 3, 4]
    by_value = absa.saic(model, values, visits, [0, 1], 3)
    outwards = [by_value[cell + 1] for cell in sorted(task.starts, key=task.distance.__getitem__)]
    assert outwards == sorted(outwards, reverse=True) and set(outwards) == {0, 1, 2}


@pytest.mark.parametrize("seed", range(10))
def test_k_median_matches_brute_force(seed):
    random = np.random.default_rng(seed)
    points, weights = np.sort(random.normal(size=8)), random.random(8)

    def cost(groups):
        return sum(min(weights[g] @ np.abs(points[g] - centre) for centre in points[g]) for g in groups)

    best = min(cost(np.split(np.arange(8), cuts)) for cuts in combinations(range(1, 8), 2))
    found = absa.k_median(points, weights, 3)
    assert cost(np.flatnonzero(found == cluster) for cluster in range(3)) == pytest.approx(best)


def test_a_task_too_large_is_refused_with_its_size():
    with pytest.raises(GotlError, match="16,777,216 states x 625 joint actions"):
        mdp.build(Rendezvous(agents=4))
    with pytest.raises(GotlError, match="350,343,565 states"):
        optimum(Rendezvous(agents=32, slip=0.2))
    with pytest.raises(GotlError, match="262,144 states x 125 joint actions"):
        mdp.q_learning(mdp.build(Rendezvous(agents=3)), 0)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"size": 100_000}, "10,000,000,000 cells"),
        ({}, "give the 'goal'"),
        ({"size": 4}, "goal 22 is off the grid"),
        ({"size": 8, "width": 8}, "either size"),
        ({"walls": [22]}, "both the goal and a wall"),
        ({"walls": [2, 9]}, "cell 1 is walled off"),
        ({"size": 1, "goal": 1}, "no free cell"),
        ({"agnets": 2}, "did you mean 'agents'"),
        ({"slip": 1.0}, "slip"),
        (guessing_game() | {"terminal": []}, "state 6, action 0 sum to 0"),
        (guessing_game() | {"actions": [3, 3]}, "6 entries for 9 joint actions"),
        (guessing_game() | {"observations": [[0] * 7]}, "2 rows"),
        (guessing_game() | {"transitions": [[0, 0, 7, 1]]}, "out of range"),
        (guessing_game() | {"start": [0, 0, 0, 0, 0, 0, 1]}, "terminal state"),
    ],
)
def test_a_bad_task_names_its_fault(tmp_path, values, message):
    with pytest.raises(GotlError, match=message):
        load_task(str(write_toml(tmp_path / "task.toml", values)))
