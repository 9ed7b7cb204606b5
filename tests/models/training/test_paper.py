from functools import cache

import numpy as np
import polars as pl
import pytest
from gymnasium.utils.env_checker import check_env

from gotl.plants.spec import load_plant
from gotl.policies import load_model, load_policy
from gotl_models.network.spec import load_network
from gotl_models.paper.data import prepare
from gotl_models.paper.environment import TraceEnv, Transitions
from gotl_models.paper.states import replay_states
from gotl_models.paper.training import train_paper
from gotl_models.sim.scenario import LoopSpec, Scenario, Sender
from gotl_models.sim.traces import simulated_traces
from gotl_models.traces.table import conform
from gotl_protocol.errors import GotlError


def scenario(policy, plants, **sender):
    loops = [LoopSpec(load_plant(plant), Sender(policy, **sender)) for plant in plants]
    return Scenario(load_network("testbed"), loops)


@cache
def recorded():
    """As a user might record: one load, both controllers."""
    return simulated_traces(scenario(load_policy("random"), ["lqg", "pid"], hold=False), range(12))


def table_of(x, admitted, rtt_ms, step=None):
    step = step or list(range(len(x)))
    columns = {"step": step, "time_ms": np.multiply(step, 10), "x": x, "admitted": admitted, "rtt_ms": rtt_ms}
    return conform(pl.DataFrame({"run": "a", "loop": 1} | columns), "test")


def test_a_state_holds_only_what_was_known_at_the_time():
    states = replay_states(table_of([0.26, -8.1, 14.0, 3.0], [1, 1, 0, 0], [25.0, None, None, None]))
    assert states.tags.tolist() == [0, 0b10, 0b10_10, 0b01_10_00]
    assert states.throughput.tolist() == [0, 0, 0, 4]
    assert states.x.tolist() == [0.3, -8.0, 15.0, 3.0]


def test_no_transition_crosses_missing_rows():
    states = replay_states(table_of([1.0] * 4, [1] * 4, [None] * 4, step=[0, 5, 50, 55]))
    assert states.continues.tolist() == [True, False, True, False]
    assert states.tags.tolist() == [0, 2, 0, 2]


@pytest.mark.filterwarnings("ignore:.*render modes")
def test_the_environment_follows_the_action_and_charges_for_sending():
    admitted = np.random.default_rng(0).random(3000) < 0.5
    x = np.where(np.roll(admitted, 1), 1.0, 8.0)
    env = TraceEnv(Transitions(replay_states(table_of(x, admitted, [None] * 3000))), cost=2.0)
    check_env(env)
    env.reset(seed=0)
    for action in admitted[:150].astype(int):
        observation, reward, terminated, *_ = env.step(action)
        size, sent = (1.0 if action else 8.0), observation[:20].sum()
        assert (observation[1], observation[-1]) == pytest.approx((action, np.log1p(size)))
        assert reward == pytest.approx(-0.375 * (size + 2.0 * action * sent))
        assert not terminated


def test_it_learns_to_hold_loops_from_a_users_table_in_other_units():
    in_metres = recorded().with_columns(pl.col("x") / 1000, pl.col("u") / 1000)
    policy = load_model(train_paper(in_metres, name="mine", effort=0.08), "test")
    assert (policy.card.name, policy.card.unit, policy.card.training["runs"]) == ("mine", 0.001, 12)
    plant = load_plant("lqg").model_copy(update={"noise": (0.001,), "clip": 100.0})
    scores = Scenario(load_network("testbed"), [LoopSpec(plant, Sender(policy))] * 3).scores(range(5))
    at_random = scenario(load_policy("random"), ["lqg"] * 3).scores(range(5))
    assert scores.median_mse * 1e6 < min(15, at_random.median_mse / 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.head(3000), "record for longer"),
        (lambda table: table.with_columns(admitted=True), "only one decision"),
        (lambda table: table.with_columns(rtt_ms=pl.lit(None, pl.Float64)), "an ACK for each frame"),
        (lambda table: table.with_columns(ack_requested=pl.col("step") % 9 == 0), "an ACK for each frame"),
        (lambda table: table.with_columns(pl.col("x") * 0), "hardly moves"),
        (lambda table: table.with_columns(pl.col("x") + 1e6), "add the set point"),
        (lambda table: table.with_columns(pl.col("x") * 1000 ** pl.col("loop")), "one scale"),
        (lambda table: table.with_columns(admitted=pl.col("x").list.first().abs() > 3), "both decisions"),
    ],
)
def test_a_table_that_cannot_teach_it_is_refused(change, message):
    with pytest.raises(GotlError, match=message):
        prepare(change(recorded().head(30_000)))


@pytest.mark.parametrize("plant", ["lqg", "pid"])
def test_the_shipped_models_hold_three_loops(plant):
    scores = scenario(load_policy(f"paper-{plant}"), [plant] * 3).scores(range(10))
    assert scores.median_mse < 10
    assert scores.runaways == 0
