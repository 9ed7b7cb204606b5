"""The compiled simulator sends the very frames that real endpoints send over the same channel."""

import copy
import dataclasses
import math

import numpy as np
import pytest

from gotl.plants.spec import PlantSpec
from gotl.policies import load_policy
from gotl_models.compiled import pack
from gotl_models.network.emulator import Air
from gotl_models.network.ip_emulator import Route
from gotl_models.network.spec import load_network
from gotl_models.sim.scenario import LoopSpec, Scenario, Sender
from gotl_protocol.admission.loop import Loop
from gotl_protocol.path.crowd import Crowd
from gotl_protocol.path.pace import Pace
from gotl_protocol.path.packer import Packer
from gotl_protocol.policies.base import NamedPolicy
from gotl_protocol.radio.bridge import FrameEnd
from gotl_protocol.session.session import LinkTraits
from support.endpoints import World

DEFAULT = load_policy("default")
# The controller has no effect, so that both sides can be given the same samples.
PLANT = PlantSpec.model_validate({"A": 0.9, "B": 1.0, "noise": 1.0, "controller": {"kind": "pid", "Kp": 0.0}})
SEED, BEGIN_MS, END_MS = 5, 1000.0, 4000.0
FIRST_STEP = 30


def padded(state, like):
    """A daemon's lists are as long as it needs them, and the simulator's have fixed lengths."""
    if isinstance(like, list):
        return [padded(item, other) for item, other in zip(state, like, strict=False)] + like[len(state) :]
    if dataclasses.is_dataclass(like):
        names = [field.name for field in dataclasses.fields(like)]
        return type(like)(**{name: padded(getattr(state, name), getattr(like, name)) for name in names})
    return state


class Resumed(Scenario):
    """Goes on from the state of real endpoints that have shaken hands and defined their loops."""

    def take_over(self, session, seen):
        self._cores = [pack([padded(loop, Loop())]) for loop in session.dispatch.loops]
        self._gateways[0]["path"] = pack([copy.deepcopy(session.path)])
        assert session.dispatch.packer.ready_count == 0
        self._gateways[0]["packer"] = pack([padded(session.dispatch.packer, Packer())])
        self._gateways[0]["seen"] = pack([seen])

    def _start(self, seed, log):
        self.run = run = super()._start(seed, log)
        for times in (run.members["grid_ms"], run.members["tick_ms"], run.gateways["tick_ms"], run.wake_ms):
            times += BEGIN_MS
        run.members["plant"]["controller"]["step"] = FIRST_STEP - 1
        return run


def carry_over(world, gateway, channel):
    def wake():
        channel.run_until(world.now_ms)
        if channel.next_event_ms < math.inf and channel.next_event_ms not in booked:
            booked.add(channel.next_event_ms)
            world.at(channel.next_event_ms, wake)

    def launch(sender, frame):
        def done(outcome, _):
            gateway.endpoint.on_done(frame.token, outcome == FrameEnd.SENT, gateway.now_ms)
            gateway.poll()

        up = sender is gateway
        reports = [done] if up and isinstance(channel, Air) else []
        channel.send(
            world.now_ms, 0, up, len(frame.data), lambda: world.inject(frame.data, gateway, up), *reports
        )
        world.at(world.now_ms, wake)

    booked, world.launch = set(), launch


@pytest.mark.parametrize(
    ("network", "loops", "link", "model"),
    [
        (load_network("testbed").changed(loss=0.1), 3, LinkTraits(116, 0, contended=True), Air),
        (load_network("narrow").changed(loss=0.03), 30, LinkTraits(), Route),
    ],
    ids=["radio", "ip"],
)
def test_the_simulator_and_real_endpoints_send_the_same_frames(network, loops, link, model):
    world = World(link=link, delay_ms=2.0)
    world.hub.offset_ms = 0.0
    gateway = world.gateway(policy=NamedPolicy(DEFAULT.name, DEFAULT.make), heartbeat_ms=200.0)
    gateway.offset_ms = 0.0
    world.run(BEGIN_MS - 10 * FIRST_STEP - 5)
    for step in range(FIRST_STEP):
        for loop in range(loops):
            gateway.offer(loop, x=[math.sin(step + loop)], step=step, poll=False)
        gateway.poll()
        world.run(10)
    # A probe settles all that is under way.
    gateway.endpoint.session.must_ask = True
    gateway.poll()
    world.run(5)
    session, (far_end,) = (
        gateway.endpoint.session,
        (peer.session for peer in world.hub.endpoint._by_boot.values()),
    )
    path, first = session.path, session.path.flight.next_seq
    path.pace, path.crowd, path.radio.hold = Pace(), Crowd(), model is Air

    scenario = Resumed(network, [LoopSpec(PLANT, Sender(DEFAULT))] * loops, END_MS / 1000, 0, gateways=1)
    scenario.take_over(session, far_end._seen)
    logs = scenario.log(SEED)

    def write(tick):
        for loop, rows in enumerate(logs):
            gateway.offer(loop, x=[float(rows["x"][tick, 0])], step=tick + FIRST_STEP, poll=False)
        gateway.poll()

    carry_over(world, gateway, model(network, SEED))
    world._review_ms = math.inf  # a daemon also polls now and then for no reason, which moves its sweeps
    for tick, at_ms in enumerate(logs[0]["time_ms"].tolist()):
        world.at(at_ms, lambda tick=tick: write(tick))
    world.run(END_MS - BEGIN_MS)

    real, simulated = path.flight, scenario.run.gateways["path"]["flight"][0]
    frames = slice(first, real.next_seq)
    assert 100 < real.next_seq == simulated["next_seq"] < len(real.fate)
    assert real.size_bytes[frames] == simulated["size_bytes"][frames].tolist()
    assert real.asked[frames] == simulated["asked"][frames].tolist()
    assert real.sent_ms[frames] == pytest.approx(simulated["sent_ms"][frames], abs=1e-3)
    for loop, rows in enumerate(logs):
        assert (
            sorted(set(world.hub.steps(loop)) - set(range(FIRST_STEP)))
            == rows["step"][rows["delay_steps"] > 0].tolist()
        )
    assert real.lost > 0 and 0.1 < np.mean([rows["sent"].mean() for rows in logs]) < 0.95
