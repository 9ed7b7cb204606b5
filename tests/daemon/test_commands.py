"""Commands from the receiver to a gateway, and who may be which gateway, on real daemons."""

import time

import pytest

from gotl_models.lab.latency.relay import BLACKOUT, CLEAN, FaultyRelay
from support.daemons import Rig, now_ms, wait_for


@pytest.fixture(scope="module")
def site():
    with Rig() as rig, FaultyRelay(int(rig.link.rpartition(":")[2])) as relay:
        receiver = rig.receiver(wait=False)
        words = ("--accept", "cmd/*", "--accept", "stop", "--max-delay-ms", 400, "--link", relay.url)
        robot = rig.gateway("robot", *words)
        yield receiver.ready(), robot.wait_up(), relay


def test_commands_arrive_and_the_actuator_hears_when_their_app_goes(site):
    receiver, robot, _ = site
    actuator, operator = robot.subscriber("cmd/speed", "stop"), receiver.subscriber()
    for step in range(3):
        assert operator.ask({"to": "robot", "loop": "cmd/speed", "value": {"x": 0.5}})["admitted"]
        line = actuator.until(loop="cmd/speed", step=step)[-1]
        assert (line["value"], line["max_age_ms"]) == ({"x": 0.5}, 400)
    operator.ask({"to": "robot", "loop": "stop", "value": True, "goal": "event", "confirm": True})
    assert operator.read() == {"loop": "stop", "step": 0, "confirmed": True, "to": "robot"}
    assert actuator.until(loop="stop", step=0)[-1]["goal"] == "event"
    operator.close()
    actuator.until(loop="cmd/speed", event="stale", cause="app_gone")


def test_a_command_that_cannot_arrive_is_refused_at_once(site):
    operator = site[0].subscriber()
    assert "--accept" in operator.ask({"to": "robot", "loop": "fire", "value": 1})["error"]
    assert "not connected" in operator.ask({"to": "nobody", "loop": "stop", "value": 1})["error"]
    assert "needs the gateway" in operator.ask({"loop": "stop", "value": 1})["error"]


@pytest.mark.parametrize("goal", ["control", "event"])
@pytest.mark.parametrize("fault", ["blackout", "frozen gateway", "frozen receiver"])
def test_an_old_command_is_never_delivered_and_its_sender_is_told(site, fault, goal):
    receiver, robot, relay = site
    loop = f"cmd/{fault}/{goal}"
    wait_for(lambda: receiver.status()["gateways"][0]["state"] == "live")
    actuator, operator = robot.subscriber(loop), receiver.subscriber()
    command = {"to": "robot", "loop": loop, "goal": goal}
    if fault == "blackout":
        relay.faults = BLACKOUT
        operator.write(command | {"value": "old"})
        time.sleep(0.5)
        relay.faults = CLEAN
    else:
        with (robot if fault == "frozen gateway" else receiver).frozen():
            operator.write(command | {"value": "old"})
            time.sleep(0.5)
    assert "error" in operator.read() or operator.read()["confirmed"] is False
    wait_for(lambda: "admitted" in operator.answer(command | {"value": "new"}))
    assert actuator.sample()["value"] == "new"


def test_a_late_actuator_gets_a_command_only_while_it_is_fresh(site):
    receiver, robot, _ = site
    operator, sent_ms = receiver.subscriber(), now_ms()
    for loop, goal in (("cmd/late/speed", "control"), ("cmd/late/go", "event")):
        operator.answer({"to": "robot", "loop": loop, "value": 1, "goal": goal})
    wait_for(lambda: now_ms() > sent_ms + 500)
    assert [line for line in robot.subscriber("cmd/late/*").greeting if "value" in line] == []
    wait_for(lambda: robot.status()["apps"]["events_dropped"] == 1)


def test_a_second_gateway_of_one_name_is_refused_until_the_first_has_gone(rig):
    receiver = rig.receiver(wait=False)
    first = rig.gateway("robot").wait_up()
    second = rig.gateway("robot")
    listener = receiver.subscriber("odom")
    second.app().ask({"loop": "odom", "value": 2, "periodic": False})
    first.app().ask({"loop": "odom", "value": 1})
    assert listener.sample()["value"] == 1
    for daemon in (second, receiver):
        assert daemon.wait_event("refused")["reason"] == "name_in_use"
        assert "--name" in daemon.status()["problems"][0]
    first.stop()
    assert listener.sample()["value"] == 2
    wait_for(lambda: second.status()["healthy"] and receiver.status()["healthy"])


def test_a_key_tied_to_a_name_speaks_for_no_other_and_no_other_for_it(rig):
    own, config = rig.new_key("own"), rig.folder / "receiver.toml"
    config.write_text('[[keys]]\nfile = "own"\nname = "robot1"')
    receiver = rig.receiver("--config", config, wait=False)
    with_shared_key = rig.gateway("robot1", "--accept", "*", wait=False)
    as_another = rig.gateway("robot2", "--key-file", own, "--accept", "*", wait=False)
    for gateway in (with_shared_key, as_another):
        assert gateway.ready().wait_event("refused")["reason"] == "key_not_allowed"
        gateway.app().ask({"loop": "odom", "value": 0})
        assert "[[keys]]" in gateway.status()["problems"][0]
    operator = receiver.subscriber()
    for name in ("robot1", "robot2"):
        assert "not connected" in operator.ask({"to": name, "loop": "stop", "value": 1})["error"]
    assert receiver.status()["loops"] == []
    rig.gateway("robot1", "--key-file", own).app().ask({"loop": "odom", "value": 1})
    wait_for(lambda: receiver.loop("odom"))
    assert (receiver.loop("odom")["from"], receiver.loop("odom")["newest"]) == ("robot1", [1])
