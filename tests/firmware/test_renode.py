"""The real image on three emulated nodes, between real daemons.

Renode is slow to start and runs well below real time, so the tests share one network and only wait.
"""

import asyncio
import itertools
import json
import re
from types import SimpleNamespace

import pytest

from gotl.links.dispatch import open_link
from support.daemons import Rig, run_gotl, wait_for
from support.link_listener import Recorder, until
from support.renode import Renode

RADIO = "?channel=15&pan=0xBEEF&power=-7"
PATIENT = "&baud=115200"  # at a faster rate the link takes a pause of 0.4 s, as Renode makes, for a reset
PATIENCE_S = 120
_values = itertools.count(0.25)


@pytest.fixture(scope="module")
def net(image):
    with Rig() as rig:
        renode = Renode(image, rig.folder, {"rx": 0, "s1": 1, "s2": 9, "spare": 2})
        try:
            receiver = rig.receiver("--link", renode.url("rx") + RADIO + PATIENT, wait=False)
            options = (
                "--policy",
                "all",
                "--heartbeat-ms",
                1000,
                "--accept",
                "stop",
                "--max-delay-ms",
                10_000,
            )
            links = {1: renode.url("s1") + RADIO + PATIENT, 2: renode.url("s2") + RADIO + "&retries=3"}
            sensors = {
                loop: rig.sensor("--link", url, "--name", f"s{loop}", *options, loop=loop, wait=False)
                for loop, url in links.items()
            }
            renode.command("rx", "version")  # returns once the nodes run
            apps = {loop: sensor.ready().app() for loop, sensor in sensors.items()}
            controller = receiver.ready().app()
            controller.socket.settimeout(PATIENCE_S)
            yield SimpleNamespace(
                renode=renode, receiver=receiver, sensors=sensors, apps=apps, controller=controller, steps={}
            )
        finally:
            renode.close()


def offer(net):
    """Give each sensor a new value."""
    offered = {loop: [next(_values), -1 / 3] for loop in net.apps}
    for loop, x in offered.items():
        assert "error" not in net.apps[loop].ask({"x": x})
    return offered


def collect(net, offered):
    """Each value arrives exactly, and no loop's steps repeat or go back."""
    while offered:
        sample = net.controller.sample()
        run = sample["loop"], sample["run"]
        assert sample["step"] > net.steps.get(run, -1)
        net.steps[run] = sample["step"]
        if sample["x"] == offered.get(sample["loop"]):
            del offered[sample["loop"]]


def link(daemon):
    return daemon.status()["link"]


def count(daemon, counter):
    return link(daemon)["radio"]["counters"].get(counter, 0)


def register(net, node, address):
    printed = net.renode.command(node, f"sysbus ReadDoubleWord {address}")
    return int(re.search(r"^0x\w{8}", printed, re.MULTILINE)[0], 16)


def test_samples_and_acks_cross_the_air(net):
    for _ in range(5):
        collect(net, offer(net))
    for loop, sensor in net.sensors.items():
        wait_for(lambda loop=loop, sensor=sensor: sensor.loop(loop)["rtt_ms"], PATIENCE_S)
    wait_for(lambda: count(net.receiver, "received") >= 10, PATIENCE_S)
    assert link(net.sensors[1])["radio"]["eui64"] == "00124b0000000002"
    shown = run_gotl("status", "--socket", net.receiver.socket).stdout
    assert re.search(r"gotl bridge \d.*received", shown, re.DOTALL)


def test_samples_written_together_share_frames(net):
    collect(net, offer(net))
    sensor, app = net.sensors[1], net.apps[1]

    def frames_for(count):
        before = link(sensor)["sent"]
        lines = [{"loop": f"tag{n}", "x": [next(_values) / 7], "reply": False} for n in range(count)]
        app.socket.sendall("".join(json.dumps(line) + "\n" for line in lines).encode())
        wanted = {line["loop"]: line["x"] for line in lines}
        while wanted:
            sample = net.controller.sample()
            if sample["x"] == wanted.get(sample["loop"]):
                del wanted[sample["loop"]]
        return link(sensor)["sent"] - before

    # The count includes names at first, and heartbeats and probes whenever Renode is slow.
    wait_for(lambda: frames_for(10) < 8, PATIENCE_S)


def test_a_command_reaches_its_own_gateway(net):
    collect(net, offer(net))
    robots = {loop: sensor.subscriber("stop") for loop, sensor in net.sensors.items()}
    operator = net.receiver.subscriber("nothing")
    for loop, robot in robots.items():
        robot.socket.settimeout(PATIENCE_S)
        command = {"loop": "stop", "to": f"s{loop}", "value": f"now, {loop}", "goal": "event"}
        wait_for(lambda command=command: "error" not in operator.ask(command), PATIENCE_S)
        assert robot.sample()["value"] == command["value"]


@pytest.mark.parametrize("node", ["s1", "rx"])
def test_traffic_resumes_after_a_node_resets(net, node):
    daemon = net.receiver if node == "rx" else net.sensors[1]
    collect(net, offer(net))
    before = link(daemon)
    net.renode.command(node, "machine Reset")
    collect(net, offer(net))
    assert link(daemon)["handshakes"] > before["handshakes"]
    assert link(daemon)["opens"] == before["opens"]


def test_lost_frames_are_retried_and_repeats_filtered(net):
    far = net.sensors[2]
    retries, duplicates = count(far, "retries"), count(net.receiver, "duplicates")
    net.renode.command("rx", "air SetRangeLossWirelessFunction 10 1.0 0.5")

    def both_happened():
        collect(net, offer(net))
        return count(far, "retries") > retries and count(net.receiver, "duplicates") > duplicates

    wait_for(both_happened, PATIENCE_S)
    net.renode.command("rx", "air SetSimpleWirelessFunction")


def test_the_newest_value_arrives_after_a_blackout(net):
    collect(net, offer(net))
    unanswered = count(net.sensors[2], "no_ack")
    net.renode.command("rx", "connector Disconnect sysbus.radio air")
    offered = offer(net)
    wait_for(lambda: count(net.sensors[2], "no_ack") > unanswered, PATIENCE_S)
    net.renode.command("rx", "connector Connect sysbus.radio air")
    collect(net, offered)
    assert count(net.sensors[1], "no_ack") == count(net.sensors[1], "retries") == 0


def test_the_links_settings_reach_the_registers(net):
    async def is_acknowledged(query):
        spare, heard = open_link(f"{net.renode.url('spare')}?retries=1&{query}", 0x0567), Recorder()
        await spare.start(heard)

        def finished():
            state = spare.describe()
            if not state["pending"]:
                spare.send(b"not a gotl frame", 1)
            return (1, True) in heard.done or (state["radio"] and state["radio"]["counters"].get("no_ack"))

        await until(finished, PATIENCE_S)
        await spare.close()
        return (1, True) in heard.done

    def divisor():
        return register(net, "spare", 0x4000C024), register(net, "spare", 0x4000C028)

    assert asyncio.run(is_acknowledged("channel=15&pan=0xBEEF&baud=115200"))
    assert divisor() == (17, 23)
    assert not asyncio.run(is_acknowledged("channel=15&pan=0x1234&power=6"))
    assert divisor() == (4, 22)
    assert register(net, "spare", 0x4008863C) == 11 + 5 * (15 - 11)
    assert (register(net, "spare", 0x400885D0), register(net, "spare", 0x400885D4)) == (0x67, 0x05)

    # Renode has no model of these, but logs what is written to them.
    lines = "\n".join(line for line in net.renode.log().splitlines() if " spare/" in line)
    written = dict(re.findall(r"(?i)write.* (?:at|offset) (0x\w+), value (0x\w+)", lines))
    clock_and_pins = {
        "0x400D2000": "0x1020000",
        "0x400D4100": "0x0",
        "0x400D4004": "0x0",
        "0x400D4084": "0x8",
    }
    analogue = {"0x7E8": "0x9", "0x6C8": "0x15", "0x400D6004": "0xB", "0x6B8": "0x1", "0x658": "0xF8"}
    five_dbm = {"0x640": "0xED"}
    assert written.items() >= (clock_and_pins | analogue | five_dbm).items()
