"""Two real brokers, two bridges and two daemons, as the manual sets them up."""

import json
import socket
import subprocess
import time
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import pytest

import gotl
from gotl_models.lab.broker import Mosquitto
from support.bridges import Peer, Process, walkthrough
from support.daemons import GOTL, Rig, free_port, run_gotl, wait_for
from support.gateways import frozen, hub_and_robots, take
from support.programs import need

LIVE = b'{"state":"live"}'


def broker_in(folder, settings="allow_anonymous true"):
    need("mosquitto", "apt install mosquitto")
    folder.mkdir(exist_ok=True)
    return Mosquitto(folder, settings)


@pytest.fixture(scope="module")
def chain():
    with Rig() as rig, broker_in(rig.folder / "site") as site, broker_in(rig.folder / "hub") as hub:
        with Peer(site) as at_site, Peer(hub) as at_hub:
            at_site.publish("plant/mode", "AUTO", retain=True)
            at_site.publish("plant/alarms/old", "fire", retain=True)
            at_hub.publish("cmd/old", "open", retain=True)
        changes = {"mqtt://SITE_BROKER": site.url, "mqtt://HUB_BROKER": hub.url}
        # Both bridges also send both/#, where an echo would show.
        changes |= {"--topic": "--topic 'both/#' --topic", "--accept": "--accept 'both/*' --accept"}
        with Peer(site) as first, Peer(hub) as second, walkthrough("mqtt", rig, changes) as processes:
            first.reach(second, "plant/ready")
            second.reach(first, "cmd/ready")
            names = dict(zip(("receiver", "hub_bridge", "sensor", "site_bridge"), processes, strict=True))
            yield SimpleNamespace(
                site=site,
                hub=hub,
                folder=rig.folder,
                at_start=(first.messages[:], second.messages[:]),
                **names,
            )


@pytest.fixture
def peers(chain):
    with Peer(chain.site) as site, Peer(chain.hub) as hub:
        site.reach(hub, "plant/ready")
        hub.reach(site, "cmd/ready")
        yield site, hub


def test_what_was_stored_crosses_unless_it_is_a_command_or_an_event(chain, peers):
    peers[1].wait("plant/mode", b"AUTO")
    at_site, at_hub = ({message.topic for message in messages} for messages in chain.at_start)
    assert "cmd/old" not in at_site and "plant/alarms/old" not in at_hub


def test_payloads_cross_and_too_large_a_one_is_named(chain, peers):
    site, hub = peers
    payloads = [b"21.5", b'{"a":[1,2.5,null],"on":true}', b"ON", bytes(range(256)) * 100, b"", b"1" * 25]
    site.publish("plant/image", b"\xff" * 60_000)
    for number, payload in enumerate(payloads):
        site.publish(f"plant/{number}", payload)
        hub.wait(f"plant/{number}", payload)
    assert chain.site_bridge.logged("left_out", "plant/image")


def test_a_loop_that_can_be_no_topic_is_left_out_and_the_others_go_on(chain, peers):
    with gotl.Sensor(chain.folder / "site.sock") as app:
        app.send_many(
            [{"loop": name, "x": 1.5} for name in ("a/#", "a\n", "a\uffff", "gotl/state/a", "ä\u00a0b")]
        )
        peers[1].wait("ä\u00a0b", b"[1.5]")
        wait_for(lambda: len(chain.hub_bridge.logged("left_out", "no topic of this name")) == 4)
    assert not chain.hub_bridge.logged("broker_down")


def test_retained_flags_and_deletions_carry_over(chain, peers):
    site, hub = peers

    def stored():
        with Peer(chain.hub, "plant/kept/#") as late:
            late.reach(late, "plant/kept/end")
            return {message.topic: message.payload for message in late.messages if message.retain}

    for topic, retain in (("plant/kept/a", True), ("plant/kept/b", False)):
        site.publish(topic, "1.5", retain)
        hub.wait(topic, b"1.5")
    assert stored() == {"plant/kept/a": b"1.5"}
    site.publish("plant/kept/a", b"", retain=True)
    hub.wait("plant/kept/a", b"")
    assert stored() == {}


def test_each_event_comes_once_though_two_filters_match(peers):
    site, hub = peers
    payloads = [b"1", b"1", b"0"] * 20 + [b"end"]
    for payload in payloads:
        site.publish("plant/alarms/door", payload, retain=payload == b"0")
    hub.wait("plant/alarms/door", b"end")
    assert hub.got("plant/alarms/door") == payloads


def test_a_repeated_command_is_a_new_one(peers):
    site, hub = peers
    for count in (1, 2, 3):
        hub.publish("cmd/lamp", "ON")
        wait_for(lambda count=count: site.got("cmd/lamp") == [b"ON"] * count)


def test_nothing_echoes_even_after_a_bridge_restarts(chain, peers):
    site, hub = peers
    site.publish("both/up", "1", retain=True)
    hub.publish("both/down", "2", retain=True)
    hub.wait("both/up", b"1")
    site.wait("both/down", b"2")
    chain.site_bridge.close()
    hub.wait("gotl/state/both/up", b'{"state":"stale","cause":"app_gone"}')
    wait_for(lambda: any(b"stale" in each.payload for each in site.messages if "gotl/bridge" in each.topic))
    chain.site_bridge.start()
    site.reach(hub, "plant/ready")
    hub.reach(site, "cmd/ready")
    hub.wait("gotl/state/both/up", LIVE)
    assert (site.got("both/up"), hub.got("both/down")) == ([b"1"], [b"2"])


def test_a_command_that_queued_is_not_sent(chain, peers):
    site, hub = peers
    with frozen(chain.hub_bridge.process):
        hub.publish("cmd/valve", "open")
        time.sleep(1.3)
    hub.reach(site, "cmd/ready")
    wait_for(lambda: chain.hub_bridge.logged("not_delivered", "cmd/valve"))
    assert site.got("cmd/valve") == []


def test_it_outlasts_restarts_of_the_brokers_and_the_daemons(chain):
    with Peer(chain.site) as site:
        chain.hub.kill()
        wait_for(lambda: chain.hub_bridge.logged("broker_down"))
        site.publish("plant/level", "7")
        site.publish("plant/alarms/flood", "yes", retain=True)
        chain.hub.start()
        with Peer(chain.hub) as hub:
            for topic, payload in (("plant/mode", b"AUTO"), ("plant/alarms/flood", b"yes")):
                hub.wait(topic, payload)
            chain.sensor.process.terminate()
            wait_for(lambda: hub.got("gotl/state/plant/mode")[-1:] not in ([LIVE], []))
            chain.sensor.process.wait()
            site.publish("plant/alarms/smoke", "yes")
            chain.sensor.start()
            hub.wait("gotl/state/plant/mode", LIVE)
            hub.wait("plant/alarms/smoke", b"yes")
    with Peer(chain.hub) as hub:
        chain.site.kill()
        hub.wait("gotl/state/plant/mode", b'{"state":"stale","cause":"app_gone"}')
        with Peer(chain.site.start()) as site:
            site.reach(hub, "plant/ready")


def test_more_retained_topics_cross_than_the_broker_queues_for_a_client():
    with Rig() as rig, broker_in(rig.folder, "allow_anonymous true\nmax_queued_messages 50") as broker:
        receiver, sensor = hub_and_robots(rig)
        topics = [f"plant/{number}" for number in range(150)]
        with Peer(broker, "none") as plant:
            for topic in topics:
                plant.publish(topic, "1.5", retain=True)
        command = [*GOTL, "bridge", "mqtt", "--socket", sensor.socket, "--broker", broker.url, "--topic", "#"]
        with closing(Process(command, rig.folder / "bridge.log")), gotl.Receiver(receiver.socket) as hub:
            wait_for(lambda: all(map(hub.latest, topics)))


def test_two_gateways_over_tls_with_a_password_and_a_client_certificate():
    need("openssl", "apt install openssl")
    with Rig() as rig, ExitStack() as stack:
        folder, port = rig.folder, free_port(socket.SOCK_STREAM)
        receiver, one, two = hub_and_robots(rig, "one", "two")
        certificates = Path(__file__).parents[3] / "deploy/mosquitto/make-certificates"
        for command in (
            [certificates, "127.0.0.1"],
            ["mosquitto_passwd", "-c", "-b", "passwords", "ann", "s3"],
        ):
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
        (folder / "right").write_text("s3\n")
        (folder / "wrong").write_text("s4\n")
        broker = broker_in(
            folder,
            f"allow_anonymous true\npassword_file {folder}/passwords\nlistener {port} 127.0.0.1\n"
            f"cafile {folder}/ca.crt\ncertfile {folder}/broker.crt\nkeyfile {folder}/broker.key\n"
            "require_certificate true",
        )
        hub = stack.enter_context(Peer(stack.enter_context(broker)))
        (folder / "bridge.toml").write_text(
            f'socket = "{receiver.socket.name}"\nbroker = "mqtts://127.0.0.1:{port}"\nuser = "ann"\n'
            'ca_file = "ca.crt"\nclient_cert_file = "broker.crt"\nclient_key_file = "broker.key"\n'
        )

        def bridge(name, password, *words):
            command = [
                *GOTL,
                "bridge",
                "mqtt",
                "--config",
                folder / "bridge.toml",
                "--client-id",
                name,
                *words,
            ]
            process = Process([*command, "--password-file", folder / password], folder / f"{name}.log")
            return stack.enter_context(closing(process))

        refused = bridge("refused", "wrong")
        unsure = bridge("unsure", "right", "--topic", "cmd/#")
        apart = bridge("apart", "right", "--by-gateway", "--topic", "+/cmd/#")
        wait_for(lambda: refused.logged("broker_down", "Not authorized"))
        wait_for(lambda: unsure.logged("broker_up") and apart.logged("broker_up"))
        first, second = (
            stack.enter_context(gotl.Sensor(each.socket, subscribe="cmd/*")) for each in (one, two)
        )
        for robot, name in ((first, "one"), (second, "two")):
            robot.send(loop="odom", value={"name": name})
            hub.wait(f"{name}/odom", b'{"name":"%s"}' % name.encode())
        wait_for(lambda: unsure.logged("left_out", "--by-gateway"))
        assert hub.got("odom") == [b'{"name":"one"}']
        hub.publish("cmd/go", "whoever")
        wait_for(lambda: unsure.logged("left_out", "cmd/go"))
        hub.publish("two/cmd/go", "2.5")
        assert (take(second).value, first.latest("cmd/go")) == (2.5, None)


def test_the_benchmark_runs():
    need("mosquitto", "apt install mosquitto")
    result = run_gotl("bench", "bridge", "--tags", 20, "--rate-hz", 50, "--seconds", 1, "--json")
    runs = json.loads(result.stdout)
    assert runs["bridged"]["received"] == runs["direct"]["received"] == 50
    assert len(runs["bridged"]["cores"]) == 4


def test_the_throughput_benchmark_runs():
    need("mosquitto", "apt install mosquitto")
    runs = json.loads(run_gotl("bench", "throughput", "--loops", 10, "--seconds", 0.3, "--json").stdout)
    assert [run["received_per_s"] > 0 for run in runs.values()] == [True, True]
