"""Events, changes of state and commands."""

import statistics
from contextlib import suppress

import pytest

from gotl_protocol.session.mail import MAX_QUEUED
from gotl_protocol.session.samples import SampleError
from gotl_protocol.wire.keys import Keyring
from support.endpoints import KEY, OTHER_KEY, World, default_policy


def test_no_event_or_pulse_is_lost_repeated_or_overtaken_on_a_full_lossy_link():
    world, count = World(), 1000
    world.line(kbit_s=128, delay_ms=20, jitter_ms=15, loss=0.3)
    gateway = world.connected(policy=default_policy())
    for tick in range(2 * count):
        for loop in range(30):
            gateway.offer(loop, poll=False, x=[world.random.gauss(0, 1)])
        gateway.offer("flag", poll=False, value={"stop": tick % 4 == 1, "speed": world.random.random()})
        if tick % 2:
            gateway.offer("alarm", poll=False, value=tick // 2, goal="event")
        gateway.poll()
        world.run(20)
    world.run(3000)
    assert world.hub.values("alarm") == list(range(count))
    pulses = [a for a in world.hub.arrivals if a.loop == "flag" and a.value["stop"]]
    assert [pulse.step for pulse in pulses] == list(range(1, 2 * count, 4))
    assert world.hub.steps("flag") == sorted(set(world.hub.steps("flag")))
    assert statistics.median(a.age_ms for a in world.hub.arrivals if a.is_event) < 2 * 27.5
    assert statistics.median(pulse.age_ms for pulse in pulses) < 2 * 27.5
    assert len(world.hub.steps(7)) > 30


def test_a_field_that_changes_all_the_time_starves_no_other_loop():
    world = World()
    world.line(kbit_s=48, delay_ms=10)
    gateway = world.connected(policy=default_policy())
    for tick in range(500):
        gateway.offer("chatty", poll=False, value={"text": f"{tick:0200}"})
        gateway.offer("signal", x=[world.random.gauss(0, 1)])
        world.run(20)
    assert len(world.hub.steps("signal")) > 100
    assert world.hub.steps("chatty") == list(range(len(world.hub.steps("chatty"))))


def test_a_full_queue_refuses_the_app_and_loses_nothing():
    world = World()
    gateway = world.connected()
    world.lose(1.0)
    for number in range(MAX_QUEUED):
        gateway.offer("e", poll=False, value=number, goal="event")
    with pytest.raises(SampleError, match="queue of events is full"):
        gateway.offer("e", value=-1)
    world.run(5000)
    world.lose(0.0)
    world.run_until(lambda: len(world.hub.arrivals) == MAX_QUEUED, 60_000)
    assert world.hub.values("e") == list(range(MAX_QUEUED))
    assert world.hub.arrivals[0].age_ms > 5000


def test_a_restart_of_the_receiver_leaves_a_sent_event_in_doubt_and_keeps_an_unsent_one():
    world = World()
    gateway = world.connected()
    gateway.offer("e", value="confirmed", goal="event", confirm=True)
    world.run(20)
    world.delays = lambda frame, up: [4] if up else []
    gateway.offer("e", value="delivered, but not confirmed", confirm=True)
    world.run(20)
    world.lose(0.0)
    first = world.hub
    first.close()
    world.run(10)
    gateway.offer("e", value="not sent", confirm=True)
    world.restart_hub()
    world.run(2000)
    assert first.values("e") == ["confirmed", "delivered, but not confirmed"]
    assert world.hub.values("e") == ["not sent"]
    assert [(r.step, r.failure) for r in gateway.receipts] == [(0, None), (1, "unanswered"), (2, None)]
    assert world.hub.cause("e", "gw") is None


def test_a_restarted_receiver_does_not_get_an_old_event_again():
    world = World()
    gateway = world.connected()
    gateway.offer("e", value="stop", goal="event")
    world.run(100)
    world.restart_hub()
    world.run(2000)
    assert world.hub.arrivals == [] and world.hub.cause("e", "gw") is None


def test_a_cap_binds_events_and_their_repeats():
    world = World()
    gateway = world.connected(settings={"max_rate_hz": 5})
    world.lose(0.3)
    for number in range(30):
        gateway.offer("e", value=number, goal="event")
    world.run(2000)
    assert 3 <= len(world.hub.arrivals) <= 13
    world.run(20_000)
    assert world.hub.values("e") == list(range(30))


@pytest.fixture
def robot():
    world = World(delay_ms=20)
    return world, world.connected(name="robot", accept=["cmd/*"])


def test_a_gateway_takes_only_the_commands_that_it_names(robot):
    world, gateway = robot
    world.connected(name="plain")
    for to, loop, message in [
        ("robot", "other", "--accept"),
        ("plain", "cmd/v", "--accept"),
        ("x", "cmd/v", "not conn"),
    ]:
        with pytest.raises(SampleError, match=message):
            world.hub.offer(loop, to=to, value=1)
    world.hub.offer("cmd/v", to="robot", value=0.5)
    world.hub.offer("cmd/stop", to="robot", value=True, goal="event", confirm=True)
    world.run(100)
    assert (gateway.values("cmd/v"), gateway.values("cmd/stop")) == ([0.5], [True])
    assert [(r.key, r.failure) for r in world.hub.receipts] == [(("robot", "cmd/stop"), None)]
    # A receiver that ignores the list gets nowhere.
    world.hub.endpoint.holders["robot"].accepts = lambda loop: True
    world.hub.offer("other", to="robot", value=1)
    world.run(100)
    assert gateway.values("other") == []


@pytest.mark.parametrize("goal", ["event", "monitor"])
@pytest.mark.parametrize("fault", ["outage", "queue", "frozen", "restart"])
def test_an_old_command_is_never_delivered_and_its_sender_is_told(robot, fault, goal):
    world, gateway = robot
    world.hub.offer("cmd/v", to="robot", value=0.0, goal=goal, periodic=False)
    world.run(200)
    if fault == "frozen":
        gateway.frozen_until_ms = world.now_ms + 1100
    else:
        world.delays = lambda frame, up: [20 if up else 1100] if fault == "queue" else []
    world.hub.offer("cmd/v", to="robot", value=1.0)
    world.run(400 if fault == "restart" else 1050)
    if fault == "restart":
        gateway.running = False
        gateway = world.gateway(name="robot", accept=["cmd/*"])
    world.lose(0.0, 20)
    world.run(3000)
    assert 1.0 not in gateway.values("cmd/v")
    assert [(r.step, r.failure) for r in world.hub.receipts] == [(1, "unanswered")]
    world.hub.offer("cmd/v", to="robot", value=2.0)
    world.run(100)
    assert gateway.values("cmd/v")[-1] == 2.0 and gateway.cause("cmd/v") is None
    assert gateway.arrivals[-1].is_event == (goal == "event")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("link", "link"), ("crash", "link"), ("stop", "stopped"), ("exit", "app_gone"), ("hang", "app_silent")],
)
def test_the_actuator_hears_stale(robot, fault, cause):
    world, gateway = robot
    for _ in range(50):
        world.hub.offer("cmd/v", to="robot", value=0.5)
        world.run(20)
    assert len(gateway.values("cmd/v")) > 45 and gateway.cause("cmd/v") is None
    world.hub.running = fault != "crash"
    {"link": lambda: world.lose(1.0), "stop": world.hub.close, "exit": world.hub.hang_up}.get(fault, list)()
    world.run_until(lambda: gateway.cause("cmd/v"), 1100)
    assert gateway.cause("cmd/v") == cause


def test_a_stolen_key_can_neither_pose_as_another_robot_nor_read_its_commands():
    world = World(keys=Keyring([], {"a": [KEY], "b": [OTHER_KEY]}))
    thief = world.connected(name="a", key=OTHER_KEY, accept=["*"])
    thief.offer("odom", value=666)
    world.run(500)
    assert thief.endpoint.refusal_of("odom") == "key_not_allowed" and world.hub.arrivals == []
    with pytest.raises(SampleError, match="not connected"):
        world.hub.offer("cmd", to="a", value=1)
    rightful = world.connected(name="a", accept=["*"])
    world.hub.offer("cmd", to="a", value=1)
    world.run(100)
    assert (rightful.values("cmd"), thief.values("cmd")) == ([1], [])


@pytest.mark.parametrize("goal", ["event", "monitor"])
def test_a_command_that_is_too_old_from_the_start_is_not_sent(robot, goal):
    world, gateway = robot
    world.hub.offer("cmd/v", to="robot", value=1.0, goal=goal, time_ms=world.hub.now_ms - 5000)
    world.run(200)
    assert gateway.arrivals == [] and [receipt.failure for receipt in world.hub.receipts] == ["expired"]


def test_commands_flow_soon_after_a_long_queue_on_the_way_up(robot):
    world, gateway = robot
    began_ms = world.now_ms

    def delays(frame, up):
        """The queue grows to 14 s, and then all that is sent is lost until it has gone."""
        passed_ms = world.now_ms - began_ms
        if not up or passed_ms > 30_000:
            return [5]
        return [7 * passed_ms] if passed_ms < 2000 else []

    world.delays = delays
    for tick in range(350):
        gateway.offer("odom", x=[tick])
        with suppress(SampleError):
            world.hub.offer("cmd/stop", to="robot", value=tick, goal="event")
        world.run(100)
    assert gateway.values("cmd/stop")[-1] == 349
