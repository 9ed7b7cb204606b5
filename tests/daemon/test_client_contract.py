"""The clients on the whole of the socket's contract, with real daemons."""

import asyncio
import math
import socket
import subprocess
import sys
import time

import pytest

import gotl
from support.daemons import PATIENCE_S, Rig, wait_for
from support.gateways import frozen, hub_and_robots, take
from support.manual import code_blocks

PATIENT = {"timeout_s": PATIENCE_S}


@pytest.fixture(scope="module")
def daemons():
    with Rig() as rig:
        yield hub_and_robots(rig)


@pytest.fixture
def ends(daemons):
    """A client at each daemon. Each test takes loops of its own."""
    receiver, sensor = daemons
    with (
        gotl.Receiver(receiver.socket, **PATIENT) as hub,
        gotl.Sensor(sensor.socket, subscribe="cmd/*", **PATIENT) as robot,
    ):
        yield hub, robot


def test_any_value_arrives_whole_and_exact(ends):
    hub, robot = ends
    value = {"mode": "AUTO", "ok": True, "ns": 2**62 + 1, "pose": [0.1, math.nan]}
    robot.send(loop="arm/state", value=value)
    got = take(hub, loop="arm/state")
    assert (got.value, got.x, got.gateway) == (value | {"pose": [0.1, None]}, None, "robot7")
    robot.send([2**53 + 1, math.nan, 0.1], loop="arm/x")
    assert take(hub, loop="arm/x").x == [2**53 + 1, None, 0.1]


def test_a_tolerance_does_not_round_a_stamp(ends):
    hub, robot = ends
    stamp = {"sec": 1_700_000_003, "t": 0.123456}
    robot.send(loop="stamped", value={"stamp": stamp, "x": 1.0}, ignore=["stamp"], tolerance=5)
    assert take(hub, loop="stamped").value["stamp"] == stamp


def test_a_sample_is_as_old_as_its_time(ends):
    hub, robot = ends
    robot.send(1.0, loop="late", time_ms=1000 * time.monotonic() - 300)
    assert 300 <= take(hub, loop="late").age_ms < 300 + 1000 * PATIENCE_S


def test_a_batch_has_a_reply_for_each_sample_and_names_what_was_refused(ends):
    hub, robot = ends
    tags = [{"loop": f"tag/{n}", "value": n} for n in range(3000)]
    assert [reply.step for reply in robot.send_many(tags, periodic=False)] == [0] * 3000
    wait_for(lambda: all(hub.latest(tag["loop"]) for tag in tags))
    bad = {"loop": "tag/1", "value": 1, "goal": "none"}
    with pytest.raises(gotl.Refused, match=r"'tag/1'.*goal.*1 of 3") as caught:
        robot.send_many([tags[0], bad, tags[2]])
    assert [type(each) for each in caught.value.replies] == [gotl.Reply, gotl.Refused, gotl.Reply]
    assert robot.send(**tags[1]).step == 1


def test_a_refusal_without_a_reply_is_raised_later_and_once(ends):
    hub, robot = ends
    assert robot.send_many([{"loop": "quick/bad", "x": 1, "step": -1}], wait=False) == []
    assert robot.send(1, loop="quick/good").step == 0
    with pytest.raises(gotl.Refused, match=r"quick/bad.*step"):
        robot.send_many([{"loop": "quick/good", "x": 2}], wait=False)
    take(hub, loop="quick/good", x=[2])
    list(iter(lambda: robot.receive(0), None))


def test_a_refused_setting_does_not_spoil_later_samples(ends):
    hub, robot = ends
    robot.send_many([{"loop": "quick/set", "value": 1, "tolerance": -1}], wait=False)
    robot.send(1, loop="quick/other")
    with pytest.raises(gotl.Refused, match="tolerance"):
        robot.send_many([], wait=False)
    robot.send(value=2, loop="quick/set")
    take(hub, loop="quick/set", value=2)


def test_events_are_confirmed_both_ways(ends):
    hub, robot = ends
    assert robot.send_event(loop="alarm", value="fire") == ("alarm", 0, True, None, None)
    assert take(hub, loop="alarm").is_event
    assert hub.send_event(loop="cmd/stop", value=True, to="robot7")
    assert take(robot, loop="cmd/stop").value is True
    reply = hub.send(loop="cmd/stop", value=False, to="robot7", confirm=True)
    assert take(hub, gotl.Receipt) == ("cmd/stop", reply.step, True, None, "robot7")


def test_the_sender_hears_of_a_command_that_does_not_go(ends):
    hub, robot = ends
    with pytest.raises(gotl.Refused, match="accept"):
        hub.send(loop="firmware", value=1, to="robot7")
    with pytest.raises(gotl.Refused, match="robot8"):
        hub.send(loop="cmd/speed", value=1, to="robot8")
    receipt = hub.send_event(loop="cmd/old", value=1, to="robot7", time_ms=1000 * time.monotonic() - 5000)
    assert not receipt and receipt.reason in ("expired", "unanswered")
    assert robot.latest("cmd/old") is None


def test_a_command_is_current_until_its_app_goes(ends):
    hub, robot = ends
    hub.send(loop="cmd/turn", value=0.5, to="robot7")
    assert wait_for(lambda: robot.current("cmd/turn")).value == 0.5
    hub.close()
    assert take(robot, gotl.Event, loop="cmd/turn", event="stale").cause == "app_gone"
    assert (robot.current("cmd/turn"), robot.latest("cmd/turn")) == (None, None)
    hub.send(loop="cmd/turn", value=0.5, to="robot7")
    assert wait_for(lambda: robot.current("cmd/turn")).value == 0.5


async def test_tasks_share_an_asyncio_client_and_may_be_cancelled(daemons):
    receiver, sensor = daemons
    async with (
        asyncio.timeout(PATIENCE_S),
        gotl.AsyncReceiver(receiver.socket, "task/*", gateways="robot*", **PATIENT) as hub,
        gotl.AsyncSensor(sensor.socket, subscribe=["cmd/task"], **PATIENT) as robot,
    ):
        command = asyncio.create_task(robot.receive())
        cancelled = asyncio.create_task(robot.send(0, 100, loop="task/cancelled"))
        await asyncio.sleep(0)
        cancelled.cancel()
        sent = [robot.send_event(loop="task/event", value=n) for n in range(50)]
        *receipts, replies = await asyncio.gather(
            *sent, robot.send_many([{"loop": "task/x", "x": 1, "step": 7}])
        )
        assert [(each.step, each.confirmed) for each in receipts] == [(n, True) for n in range(50)]
        assert replies[0].step == 7
        events = []
        async for item in hub:
            events += [item.value] if isinstance(item, gotl.Sample) and item.is_event else []
            if len(events) == 50:
                break
        assert events == list(range(50))
        assert await hub.send_event(loop="cmd/task", value="go", to="robot7")
        while not isinstance(item := await command, gotl.Sample):
            assert item.event != "expired", "the host stalled for longer than a command lives"
            command = robot.receive()
        assert item.value == "go"


def test_a_frozen_daemon_is_stale_and_what_waited_for_it_has_its_true_age(daemons, ends):
    hub, robot = ends
    robot.send(loop="rest", value=1, periodic=False)
    take(hub, loop="rest")
    with frozen(daemons[0].process):
        assert take(hub, gotl.Event, loop="rest").cause == "daemon"
        assert hub.current("rest") is None
    wait_for(lambda: hub.current("rest"))
    with gotl.Sensor(daemons[1].socket, "waited", timeout_s=0.3) as hasty:
        with frozen(daemons[1].process), pytest.raises(gotl.DaemonError, match="does not answer"):
            hasty.send(1.0, 5)
        assert take(hub, loop="waited").age_ms >= 300
        assert wait_for(lambda: hasty.send(2.0, 6)).step == 6


def test_the_first_call_after_a_long_while_is_up_to_date(daemons):
    """The socket is full of old lines, and the news is still with the daemon."""
    receiver, sensor = daemons
    with gotl.Receiver(receiver.socket, "deaf/*") as hub, gotl.Sensor(sensor.socket, **PATIENT) as stays:
        with gotl.Sensor(sensor.socket, **PATIENT) as goes:
            for n in range(700):
                goes.send(loop="deaf/gone", value=[n + 0.5] * 100)
                stays.send(loop="deaf/stays", value=n, periodic=False)
                time.sleep(0.001)
        time.sleep(1.5)
        assert hub.is_stale("deaf/gone")
        wait_for(lambda: hub.current("deaf/stays") and hub.current("deaf/stays").value == 699)


def test_settings_outlast_the_daemon(rig):
    receiver, sensor = hub_and_robots(rig)
    with gotl.Receiver(receiver.socket) as hub, gotl.Sensor(sensor.socket, "door", **PATIENT) as robot:
        robot.send(value=1, goal="event")
        sensor.stop()
        with pytest.raises(gotl.DaemonError):
            robot.send(value=2)
        sensor.start()
        robot.send(value=3)
        assert take(hub, value=3).is_event


async def test_a_full_backlog_holds_up_neither_is_stale_nor_the_event_loop(rig):
    path = str(rig.folder / "busy.sock")
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as first:
        listener.bind(path)
        listener.listen(0)
        first.connect(path)
        async with gotl.AsyncSensor(path, 1, **PATIENT) as client:
            assert client.is_stale(1)
            sending = asyncio.create_task(client.send(1.5))
            await asyncio.sleep(0.05)
            listener.accept()[0].close()
            await asyncio.sleep(0.05)
            with listener.accept()[0] as accepted:
                assert b'"x":[1.5]' in accepted.recv(1000)
            with pytest.raises(gotl.DaemonError):
                await sending


def test_the_manuals_robot(rig):
    [daemons] = [
        block for block in code_blocks("guide/signals.md#a-robot-in-python", "sh") if "--accept" in block
    ]
    robot, desk = (
        block for block in code_blocks("guide/signals.md#a-robot-in-python", "python") if "cmd_vel" in block
    )
    assert sum(bool(line) for line in (robot + desk).splitlines()) < 10
    lines = daemons.replace("0.0.0.0:7600", "HUB:7600").replace("udp://HUB:7600", rig.link)
    started = {}
    for line in lines.replace("link.key", str(rig.key_file)).splitlines():
        _, role, _, name, *words = line.partition("#")[0].split()
        started[role] = rig.start(role, *words)
        (rig.folder / name).symlink_to(started[role].socket)
    wait_for(lambda: started["receiver"].status()["gateways"])
    machine = (
        "import time, gotl\n"
        "def odometry():\n"
        "    while True: time.sleep(0.01); yield {'x': 0.0}\n"
        "joystick = odometry\n"
        "def drive(speed): print(speed, flush=True)\n"
        "def steer(stick, odom): return 0.5\n"
    )

    def run(program):
        command = [sys.executable, "-c", machine + program]
        return subprocess.Popen(command, cwd=rig.folder, stdout=subprocess.PIPE, text=True)

    with run(robot) as wheels:
        try:
            assert float(wheels.stdout.readline()) == 0
            with run(desk) as driver:
                try:
                    wait_for(lambda: float(wheels.stdout.readline()) == 0.5)
                finally:
                    driver.kill()
            wait_for(lambda: float(wheels.stdout.readline()) == 0)
        finally:
            wheels.kill()
