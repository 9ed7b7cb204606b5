from dataclasses import replace

import numpy as np
import pytest

from gotl.plants.spec import PlantSpec, load_plant
from gotl.policies import LoadedPolicy, load_policy
from gotl_models.network.spec import load_network
from gotl_models.sim.central import Scheduled
from gotl_models.sim.scenario import LoopSpec, Scenario, Sender
from gotl_protocol.errors import GotlError
from support.manual import code_blocks

IDLE = load_network("ieee802154")
TESTBED = load_network("testbed")
LQG = load_plant("lqg")


def loop(policy="all", plant=LQG, **sender):
    return LoopSpec(plant, Sender(load_policy(policy, plant), **sender))


class Uncompiled:
    """Hides a built-in policy from the compiler."""

    def __init__(self, policy):
        self.decide = policy.decide


def test_a_perfect_link_gives_the_closed_form():
    scores = Scenario(IDLE, [loop()]).scores(range(30))
    assert scores.mse.mean() == pytest.approx(1 / (1 - (1.2 - 0.79352812) ** 2), rel=0.01)


def test_each_step_of_delay_adds_its_share_of_the_noise():
    scores = Scenario(IDLE.changed(delay_ms=10.0), [loop("all,ack_every_ms=1000", guard=False)]).scores(
        range(30)
    )
    pole = 1.2 - 0.79352812
    assert scores.mse.mean() == pytest.approx(1 + 1.2**2 / (1 - pole**2), rel=0.03)


def test_a_monitors_error_grows_with_the_age_of_the_last_value():
    walk = PlantSpec(A=1.0, noise=1.0)
    scores = Scenario(IDLE, [loop("rate,every=5", walk)]).scores(range(30))
    assert scores.mse.mean() == pytest.approx(np.mean([1, 2, 3, 4, 5]), rel=0.03)


def test_a_seed_gives_one_result_and_every_policy_the_same_noise():
    scenario = Scenario(TESTBED, [loop("random")] * 3, 10, 1)
    first, again, other = scenario.scores([7, 7, 8]).mse
    assert (first == again).all()
    assert (first != other).all()
    assert len(set(first)) == 3
    walk = PlantSpec(A=1.0, noise=1.0)
    one, two = (Scenario(TESTBED, [loop(policy, walk)], 2, 0).log(7)[0]["x"] for policy in ("all", "rate"))
    assert (one == two).all()


def test_a_loop_opens_with_a_sample_even_as_the_papers_sender():
    deaf = LoopSpec(LQG, Sender.as_published(load_policy("threshold,level=1e9")), churn_s=(0.2, 0.1))
    (rows,) = Scenario(IDLE, [deaf], 5, 0).log(3)
    assert rows["spell"].max() > 5
    assert (rows["sent"] == (rows["step"] == 1)).all()


def test_a_loop_that_comes_back_starts_afresh():
    deaf = replace(loop("threshold,level=1e9", guard=False, heartbeat_ms=np.inf), churn_s=(2.0, 1.0))
    (rows,) = Scenario(IDLE, [deaf], 300, 0).log(3)
    assert len(rows) / 30_000 == pytest.approx(2 / 3, abs=0.1)
    starts = np.flatnonzero(np.diff(rows["spell"])) + 1
    assert len(starts) > 50
    assert (rows["step"][starts] == 1).all()
    assert abs(rows["x"][starts, 0]).max() < 5 < np.median(abs(rows["x"][starts - 1, 0]))


@pytest.mark.parametrize(
    ("policy", "plant"),
    [
        ("rate,every=2.5", "lqg"),
        ("deadband,level=2,gap=2", "pid"),
        ("threshold,level=0.02/0.1/0.01/0.1", "cart-pole"),
        ("acp", "tank"),
        ("acp+", "tank"),
        ("zero-wait,level=3,ack_every_ms=250", "lqg"),
        ("vou,level=3", "pid"),
    ],
)
def test_a_rule_decides_alike_in_python_and_compiled(policy, plant):
    compiled = replace(loop(policy, load_plant(plant)), churn_s=(8.0, 0.5))
    make = compiled.sender.policy.make
    python = replace(compiled, sender=Sender(LoadedPolicy("python", lambda: Uncompiled(make()))))
    one, two = (
        Scenario(TESTBED, [first, compiled, compiled], 8, 0).log(1)[0] for first in (compiled, python)
    )
    assert 20 < one["admitted"].sum() < len(one)
    assert (one["admitted"] == two["admitted"]).all()
    assert (one["x"] == two["x"]).all()


def test_a_failing_python_policy_stops_the_run():
    class Broken:
        def decide(self, loop, now_ms):
            return 1 / 0

    with pytest.raises(GotlError, match="broken failed: ZeroDivisionError"):
        Scenario(IDLE, [LoopSpec(LQG, Sender(LoadedPolicy("broken", Broken)))]).tally(0)


def test_always_ask_overrides_the_policy():
    sparse, forced = (Scenario(IDLE, [loop("rate", always_ask=ask)]).tally(0)[0] for ask in (False, True))
    assert 10 * sparse["acks"] < forced["acks"] == pytest.approx(forced["sent"], abs=2)


def test_the_states_errors_add_up_to_the_score():
    plant = load_plant("cart-pole")
    (tally,) = Scenario(IDLE, [loop("all", plant)]).tally(0)
    assert tally["state_squared_error"][:4] @ plant.weights == pytest.approx(tally["squared_error"])


def test_the_scheduler_grants_one_slot_a_step_and_is_a_floor():
    alone, five = (Scheduled(TESTBED, [loop()] * n, 50, 10, by_age=False).scores(range(10)) for n in (1, 5))
    assert alone.mse.mean() == pytest.approx(1.198, rel=0.02)
    assert (five.tally["delivered"].sum(axis=1) == 4000).all()
    rival = Scenario(TESTBED, [loop("threshold,level=2.6")] * 5).scores(range(10))
    assert alone.median_mse < five.median_mse < rival.median_mse


@pytest.mark.parametrize(("loops", "seconds"), [(65, 50), (1, 1e6)])
def test_a_run_past_the_limits_is_refused(loops, seconds):
    with pytest.raises(GotlError, match="takes"):
        Scenario(IDLE, [loop()] * loops, seconds)


def test_the_manuals_example_runs(capsys):
    exec(code_blocks("guide/simulation.md#the-simulator", "python")[0])
    assert 1.198 < float(capsys.readouterr().out) < 100
