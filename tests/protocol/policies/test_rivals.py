import numpy as np
import pytest

from gotl.plants.spec import PlantSpec, load_plant
from gotl.policies import load_policy
from gotl_models.plants.dynamics import new_plant, step_plant
from gotl_protocol.admission.guard import Guard
from gotl_protocol.admission.loop import Loop, take_sample
from gotl_protocol.control import receive
from gotl_protocol.decision import FALLBACK
from gotl_protocol.errors import GotlError
from gotl_protocol.policies.base import decide_safely
from gotl_protocol.rng import reseed
from support.core import Core

LQG = load_plant("lqg")
WALK = PlantSpec(A=1.0, noise=1.0)


class Link:
    """A policy and a plant over a link with a fixed round trip, which serves one frame each `service_ms`."""

    def __init__(self, policy, plant=LQG, rtt_ms=15.0, service_ms=0.0, lost=lambda seq: False):
        self.policy, self.plant = load_policy(policy, plant).make(), new_plant(plant)
        reseed(self.plant.rng, 5, 0)
        self.loop = Loop(restates=True, guard=Guard(enabled=False))
        self.core = Core(self.loop, delay_ms=rtt_ms / 2, heartbeat_ms=np.inf, guarded=False, contended=True)
        self.core.delay = self._delay_ms
        self.rtt_ms, self.service_ms, self.lost = rtt_ms, service_ms, lost
        self.free_ms = 0.0

    def _delay_ms(self, seq):
        if self.lost(seq):
            return None
        self.free_ms = max(self.free_ms, self.core.now_ms) + self.service_ms
        return self.free_ms - self.core.now_ms + self.rtt_ms / 2

    def step(self):
        self.core.run(10.0)
        while self.core.arrivals:
            _, _, step, x = self.core.arrivals.pop(0)
            receive(self.plant.controller, step + 1, x)
        step_plant(self.plant)
        return self.core.offer(self.plant.measured[: self.plant.controller.states], self.policy)[0]

    def run(self, steps):
        return np.array([self.step() for _ in range(steps)])


@pytest.mark.parametrize("plant", ["lqg", "pid", "cart-pole"])
@pytest.mark.parametrize("rule", ["zero-wait", "vou"])
def test_the_twin_knows_what_the_controller_believes_once_the_acks_are_in(rule, plant):
    spec = load_plant(plant)
    link = Link(
        f"{rule},level={0.1 if spec.states > 1 else 4}", spec, rtt_ms=27.0, lost=lambda seq: seq % 5 == 4
    )
    compared = 0
    for _ in range(600):
        link.step()
        if not link.core.reports_under_way:
            compared += 1
            assert link.policy.twin.controller.estimate == pytest.approx(link.plant.controller.estimate)
    assert compared > 200
    assert link.loop.window.delivered > 10


def test_the_twin_keeps_up_through_a_long_silence():
    tank = load_plant("tank")
    link = Link("zero-wait,level=1e6", tank)
    assert not link.run(700).any()
    link.policy.level[0] = 0.0
    link.run(1)
    link.policy.level[0] = 1e6
    link.run(3)
    assert link.policy.twin.controller.estimate[0] == link.plant.controller.estimate[0] != 2.4


def test_zero_wait_sends_nothing_while_a_frame_is_under_way():
    sent = np.flatnonzero(Link("zero-wait,level=0", rtt_ms=35.0).run(200))
    assert set(np.diff(sent)) == {4}


def test_zero_wait_sends_again_when_a_lost_frame_times_out():
    sent = np.flatnonzero(Link("zero-wait,level=0", WALK, lost=lambda seq: True).run(100))
    assert set(np.diff(sent)) == {10}


def test_vou_counts_on_the_frames_under_way():
    blind, weighing = (
        Link(policy, rtt_ms=45.0).run(2000).mean()
        for policy in ("zero-wait,level=3,in_flight=5", "vou,level=3")
    )
    assert 0.03 < weighing < 0.7 * blind


@pytest.mark.parametrize("rule", ["acp", "acp+"])
def test_acp_finds_a_rate_that_the_bottleneck_carries(rule):
    fast, slow = (Link(rule, WALK, service_ms=ms).run(8000)[6000:].mean() for ms in (1.0, 50.0))
    assert 0.08 < slow < 0.23 < fast


def test_acp_starts_at_ten_a_second():
    assert Link("acp", WALK).run(500).sum() == 50


def test_a_signal_that_does_not_fit_the_plant_file_falls_back():
    loop = Loop()
    take_sample(loop, [1.0, 2.0], 2, 0, 0.0)
    decision, error = decide_safely(load_policy("vou,plant=lqg").make(), loop, 0.0)
    assert decision.reason == FALLBACK
    assert "plant file" in str(error)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("zero-wait,level=3", "needs a plant file"),
        ("vou,plant=nowhere.toml", "no plant 'nowhere.toml'"),
        ("acp,level=3", "takes no options"),
        ("threshold,levl=3", "did you mean 'level'"),
        ("threshold,level=-1", "zero or more"),
        ("threshold,3", "key=value"),
        ("tcp", "unknown policy"),
    ],
)
def test_a_bad_policy_names_its_fault(spec, message):
    with pytest.raises(GotlError, match=message):
        load_policy(spec)
