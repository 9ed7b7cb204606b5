"""Closed loops on IP links. The seeds are neither those of tuning nor those that `gotl bench links` reports."""

from dataclasses import replace

import numpy as np
import pytest

from gotl.plants.spec import PlantSpec, load_plant
from gotl.policies import load_policy
from gotl_models.lab.links import simulated_tables as tables
from gotl_models.lab.links.simulated_runs import (
    BY_HAND,
    Load,
    best_threshold,
    by_scaled_error,
    gotl,
    score,
    sending_all,
)
from gotl_models.network.ip_spec import IpNetwork
from gotl_models.network.spec import load_network
from gotl_models.sim.scenario import LoopSpec, Scenario, Sender
from gotl_protocol.errors import GotlError

SETUP = tables.Setup(seconds=20.0, seed=900, quick=False, traces=(), trace_scale=1.0)
SEEDS = SETUP.seeds(2)


@pytest.mark.parametrize(
    ("load", "most"),
    [
        (SETUP.load(50, rate_kbit_s=56), 1.25),
        (SETUP.load(40, schedule=[[6, 384], [6, 48], [8, 160]]), 1.25),
        (SETUP.load(48, 4, rate_kbit_s=80), 1.2),
        (SETUP.load(6, 6, rate_kbit_s=32), 1.4),
        (SETUP.load(50, rate_kbit_s=56, bucket_bytes=1600, delay_ms=0.1, jitter_ms=0.2), 1.3),
    ],
    ids=["narrow", "changing", "four gateways", "lone loops", "shaper"],
)
def test_told_nothing_it_comes_near_a_threshold_tuned_with_hindsight(load, most):
    ours = score(load, gotl(), SEEDS)
    assert ours.lost == 0 and ours.queue_ms <= 100
    assert ours.mse < most * best_threshold(load, BY_HAND, SEEDS).mse
    assert score(load, sending_all(), SEEDS[:1]).mse > 2 * ours.mse


def test_the_network_ranks_better_than_the_scaled_error():
    load = SETUP.load(50, rate_kbit_s=56)
    assert score(load, gotl(), SEEDS).mse < 0.95 * score(load, by_scaled_error(), SEEDS).mse


@pytest.mark.parametrize(
    ("changes", "most"),
    [({}, 1.01), ({"loss": 0.3}, 1.1), ({"jitter_ms": 30, "reorder": True}, 1.03), ({"delay_ms": 300}, 1.03)],
)
def test_where_the_link_has_room_it_is_as_good_as_sending_everything(changes, most):
    load = SETUP.load(10, growth=1.02, rate_kbit_s=5000, **changes)
    assert score(load, gotl(), SEEDS).mse < most * score(load, sending_all(), SEEDS).mse


def test_it_holds_its_own_beside_tcp_and_empties_the_buffer_when_that_has_gone():
    load = replace(SETUP.load(80, 2, 1.0, rate_kbit_s=160, bulk_flows=1, bulk_at_s=2, bulk_s=30), seconds=32)
    (run,) = score(load, gotl(), SEEDS[:1]).runs
    assert run.traffic["sent_bytes"].sum() > 0.25 * 20_000 * 32 * 6 / 7
    assert run.bulk_bytes > 0.25 * 20_000 * 30
    assert score(replace(load, seconds=50), gotl(), SEEDS, warmup_s=40).queue_ms <= 50


@pytest.mark.parametrize("bulk_at_s", [0, 3])
@pytest.mark.parametrize(("kbit_s", "buffer_bytes"), [(128, 16_000), (500, 8000), (1000, 100_000)])
def test_it_has_half_of_an_equal_share_within_seconds_of_meeting_tcp(kbit_s, buffer_bytes, bulk_at_s):
    line = {"rate_kbit_s": kbit_s, "buffer_bytes": buffer_bytes, "bulk_flows": 1, "bulk_at_s": bulk_at_s}
    (run,) = score(SETUP.load(kbit_s // 5, 1, 1.0, **line), gotl(), SEEDS[:1], warmup_s=8).runs
    assert run.traffic["sent_bytes"].sum() / 12 > 0.5 * 125 * kbit_s / 2


@pytest.mark.parametrize("gateways", [1, 3, 6])
def test_gateways_do_not_take_each_other_for_the_upload_that_has_gone(gateways):
    load = SETUP.load(60, gateways, 1.0, rate_kbit_s=128, bulk_flows=1, bulk_at_s=1, bulk_s=11)
    assert score(replace(load, seconds=36), gotl(), SEEDS, warmup_s=30).queue_ms <= 60


def test_a_policer_costs_little_more_than_a_line_of_its_rate():
    policed = SETUP.load(40, rate_kbit_s=96, buffer_bytes=100, bucket_bytes=3000)
    assert score(policed, gotl(), SEEDS).mse < 1.1 * score(SETUP.load(40), gotl(), SEEDS).mse


@pytest.mark.parametrize(("loops", "kbit_s"), [(200, 500), (400, 1000)])
def test_on_a_fast_line_two_gateways_share_evenly_at_most_phases_of_their_ticks(loops, kbit_s):
    runs = score(SETUP.load(loops, 2, rate_kbit_s=kbit_s), gotl(), SETUP.seeds(7), warmup_s=10).runs
    assert (
        np.median([run.traffic["sent_bytes"].max() / run.traffic["sent_bytes"].min() for run in runs]) < 1.5
    )


def test_two_gateways_share_evenly():
    for run in score(SETUP.load(80, 2), gotl(), SEEDS).runs:
        assert run.traffic["sent_bytes"].max() < 1.5 * run.traffic["sent_bytes"].min()


def test_blackouts_drift_and_a_longer_route_leave_no_mark():
    for row in tables.upsets(replace(SETUP, seconds=14.0, quick=True)).rows:
        assert row["blackout_ms"] < 1000 and row["drift"] < 1.05 and row["route"] < 1.1, row


def test_a_contention_radio_is_recognised_under_udp():
    def mse(**options):
        loops = [LoopSpec(load_plant("lqg"), Sender(load_policy("default"), **options))] * 3
        return Scenario(load_network("testbed"), loops, 30, 6).scores(SETUP.seeds(6)).median_mse

    assert mse(udp=True) < 1.4 * mse(hold=False)


def test_ten_loops_share_one_radio():
    loops = [LoopSpec(load_plant("lqg"), Sender(load_policy("default")))] * 10
    assert Scenario(load_network("testbed"), loops, 20, 4, gateways=1).scores(SEEDS).median_mse < 5


def test_a_controller_that_holds_its_last_sample_is_served_as_by_a_tuned_deadband():
    controller = {"kind": "pid", "estimator": "hold", "Kp": 0.4}
    plant = PlantSpec.model_validate({"A": 1.0, "B": 1.0, "noise": 1.0, "controller": controller})

    def mse(policy):
        loops = [LoopSpec(plant, Sender(load_policy(policy)))] * 3
        return Scenario(load_network("testbed"), loops, 30, 6).scores(SETUP.seeds(4)).median_mse

    rivals = [f"deadband,level={level:.2f},gap={gap}" for level in np.arange(0.8, 2.3, 0.3) for gap in (1, 2)]
    assert mse("default") < 1.2 * min(map(mse, rivals))


def test_more_samples_under_way_than_the_simulator_can_follow_is_an_error():
    load = Load(IpNetwork(rate_kbit_s=100_000, buffer_bytes=10**6, delay_ms=400), 300, growth=1.0, seconds=4)
    with pytest.raises(GotlError, match="4,096 samples under way"):
        score(load, sending_all(), range(1))
