"""Models on their way down, through a real broker to real sensors."""

import hashlib
import time

import numpy as np
import onnx

from gotl.policies import SHIPPED
from gotl_models.fleet.registry import trainer_key
from gotl_models.lab.demo.fleet import constant_model
from gotl_protocol.fleet.messages import Order, Release, sign
from gotl_protocol.fleet.topics import model_topic, order_topic
from gotl_protocol.policies.card import MAX_MODEL_BYTES, seal
from support.broker import Fleet, plants
from support.daemons import wait_for

ORDERS = order_topic("default")


def runs(sensor):
    return sensor.status()["loops"][0]["model"].partition("@")[0]


def standing(sensor):
    fleet = sensor.status()["fleet"]
    return fleet["version"], fleet["stage"]


def offer(fleet, model, number, probation_samples=250):
    """Do as the trainer does, and return the signed order."""
    sha256 = hashlib.sha256(model).hexdigest()
    release = Release(version=number, sha256=sha256, rollout=number, probation_samples=probation_samples)
    order = sign(fleet.key, ORDERS, Order(serial=number, fleet=release))
    fleet.publish((model_topic("default", sha256), model), (ORDERS, order), retain=True)
    return order


def lone_sensor(fleet):
    fleet.receiver(wait=False)
    return fleet.sensor(*fleet.config(policy="all")).wait_state("up")


def test_a_model_goes_to_the_canary_then_the_fleet_and_a_harmful_one_no_further():
    with Fleet() as fleet:
        trainer = fleet.trainer(wait=False, canaries=["b"])
        fleet.receiver(wait=False)
        other = fleet.sensor(*fleet.config("a", "all"), wait=False)
        canary = fleet.sensor(*fleet.config("b", "all"), loop=2).wait_state("up", 2)
        trainer.ready()
        with plants(other.ready(), canary):
            fleet.wait_sampling("a/sensor-1", "b/sensor-2")
            promoted = fleet.model("promote", fleet.model_file("good"), "--wait")
            assert promoted.returncode == 0, promoted.stderr
            assert (runs(other), runs(canary)) == ("good", "good")
            assert (
                canary.events("model_kept")[0]["timestamp"] < other.events("policy_changed")[0]["timestamp"]
            )

            promoted = fleet.model("promote", fleet.model_file("[bold]bad", admit=False), "--wait")
            assert promoted.returncode == 1 and "rolled back: b/sensor-2: loop 2: its" in promoted.stderr
            assert runs(canary) == "good" and len(other.events("policy_changed")) == 1
            wait_for(lambda: fleet.seen("b/sensor-2")["stage"] == "steady")
            listed = fleet.model("list").stdout.splitlines()
            assert any(line.split()[:2] == ["2", "rolled_back"] and "[bold]bad@" in line for line in listed)
            assert sum("steady  good@" in line for line in listed) == 2
            assert "constant" in fleet.model("show", "1").stdout

            # The trainer remembers its versions, and a broker that has forgotten everything is told again.
            assert trainer.stop() == 0
            fleet.broker.kill()
            fleet.broker.start()
            trainer.start()
            assert "configured policies" in fleet.model("rollback").stdout
            wait_for(lambda: (runs(other), runs(canary)) == ("all", "all"))
            assert "nothing to roll back" in fleet.model("rollback").stderr
        other.kill()
        assert canary.stop() == 0
        wait_for(
            lambda: [fleet.seen(name).get("online") for name in ("a/sensor-1", "b/sensor-2")] == [False] * 2
        )


def test_a_sensor_goes_back_by_itself_without_a_broker_and_remembers_why():
    with Fleet() as fleet:
        sensor = lone_sensor(fleet)
        order = offer(fleet, constant_model("bad", admit=False), 1)
        wait_for(lambda: standing(sensor) == (None, "baseline"))
        fleet.broker.kill()
        with plants(sensor):
            assert "loop 1: its" in sensor.wait_event("model_rolled_back")["reason"]
        assert runs(sensor) == "all"
        assert sensor.stop() == 0
        fleet.broker.start()
        fleet.publish((ORDERS, order), retain=True)
        sensor.start()
        wait_for(lambda: standing(sensor) == (None, "rolled_back"))


def test_bad_messages_are_counted_and_change_nothing(tmp_path):
    with Fleet() as fleet, plants(sensor := lone_sensor(fleet)):
        old = sign(fleet.key, ORDERS, Order(serial=1))
        offer(fleet, constant_model("good", admit=True), 2)
        wait_for(lambda: standing(sensor) == (2, "steady"))
        fleet.publish(
            (ORDERS, old),
            (ORDERS, Order(serial=9).model_dump_json()),
            (ORDERS, sign(trainer_key(tmp_path), ORDERS, Order(serial=9))),
            (ORDERS, sign(fleet.key, order_topic("elsewhere"), Order(serial=9))),
            (ORDERS, sign(fleet.key, ORDERS, Order(format=2, serial=9))),
            (ORDERS, bytes(100_000)),
        )
        expected = {"replayed": 1, "unsigned": 3, "newer": 1, "oversized": 1}
        wait_for(lambda: sensor.status()["fleet"]["refused"] == expected)

        for number, (payload, why) in enumerate(
            [(b"other bytes", "unsigned"), (bytes(MAX_MODEL_BYTES + 1), "oversized")], 3
        ):
            release = Release(version=3, sha256=str(number) * 64, rollout=number, probation_samples=250)
            order = sign(fleet.key, ORDERS, Order(serial=number, fleet=release))
            fleet.publish((model_topic("default", release.sha256), payload), (ORDERS, order), retain=True)
            expected[why] += 1
            wait_for(lambda: sensor.status()["fleet"]["refused"] == expected)
        offer(fleet, b"signed for, but no model", 5)
        assert "not a gotl model" in sensor.wait_event("model_rolled_back")["reason"]

        assert sensor.stop() == 0
        fleet.publish((ORDERS, old), retain=True)
        sensor.start()
        wait_for(lambda: sensor.status()["fleet"]["refused"] == {"replayed": 1})
        assert runs(sensor) == "good"


def test_the_last_good_model_survives_a_kill_and_damage_to_the_disk():
    with Fleet() as fleet:
        sensor = lone_sensor(fleet)
        second = constant_model("second", admit=True)
        folder = fleet.folder / "gw/default.sensor-1"
        with plants(sensor):
            offer(fleet, constant_model("first", admit=True), 1)
            wait_for(
                lambda: (
                    (folder / "state.copy").exists() and b'"good":{' in (folder / "state.copy").read_bytes()
                )
            )
            # A record that cannot be written at first is written once it can be.
            (folder / "state").unlink()
            (folder / "state").mkdir()
            offer(fleet, second, 2)
            sensor.wait_event("model_kept", 2)
            assert "a restart would forget" in " ".join(sensor.status()["notes"])
            (folder / "state").rmdir()
            wait_for((folder / "state").exists)
            offer(fleet, constant_model("third", admit=True), 3, probation_samples=10**9)
            wait_for(lambda: runs(sensor) == "third")
        sensor.kill()
        assert runs(sensor.start()) == "second"
        wait_for(lambda: "died during its probation" in " ".join(sensor.status()["notes"]))

        fleet.broker.kill()
        sensor.kill()
        (folder / f"{hashlib.sha256(second).hexdigest()}.onnx").write_bytes(bytes(len(second)))
        (folder / "state").write_bytes(b"")
        assert runs(sensor.start()) == "first"
        assert "version 2 is missing or damaged" in " ".join(sensor.status()["notes"])

        sensor.kill()
        for name in ("state", "state.copy"):
            (folder / name).write_bytes(b"\xff" * 100)
        assert runs(sensor.start()) == "all"
        assert "record of stored models is damaged" in " ".join(sensor.status()["notes"])


def test_on_an_idle_link_a_model_that_gives_nan_still_goes_back_and_named_loops_take_a_good_one():
    good = (SHIPPED / "default.onnx").read_bytes()
    broken = onnx.load_from_string(good)
    # The root of minus each input's size: finite at the zeros that loading tries, and only there.
    graph, name = broken.graph, broken.graph.input[0].name
    graph.initializer.append(onnx.numpy_helper.from_array(np.float32(1e-30), "tiny"))
    for node in graph.node:
        node.input[:] = ["spoilt" if each == name else each for each in node.input]
    spoil = [("Abs", [name], ["size"]), ("Sub", ["tiny", "size"], ["rest"]), ("Sqrt", ["rest"], ["spoilt"])]
    for index, node in enumerate(spoil):
        graph.node.insert(index, onnx.helper.make_node(*node))
    with Fleet() as fleet:
        fleet.receiver(wait=False)
        sensor = fleet.gateway("robot", *fleet.config()).wait_up()
        slow = sensor.app()
        slow.ask({"loop": "battery", "value": 0.9})
        with plants(sensor, loop="arm"):
            offer(fleet, seal(broken.SerializeToString()), 1)
            assert "loop arm: inference failed" in sensor.wait_event("model_rolled_back")["reason"]
            offer(fleet, constant_model("good", admit=True), 2)
            wait_for(lambda: standing(sensor) == (2, "steady"))
            slow.ask({"loop": "late", "x": 1.0})
            assert {loop["model"].partition("@")[0] for loop in sensor.status()["loops"]} == {"good"}
            offer(fleet, good, 3)
            wait_for(lambda: standing(sensor) == (3, "steady"))


def test_a_model_goes_back_when_every_loop_that_was_trying_it_has_stopped():
    with Fleet() as fleet:
        fleet.receiver(wait=False)
        sensor = fleet.gateway("robot", *fleet.config(policy="all")).wait_up()
        with plants(sensor, loop="arm"):
            offer(fleet, constant_model("new", admit=True), 1, probation_samples=10**6)
            sensor.wait_event("model_on_probation")
        sensor.app().ask({"loop": "late", "x": 1.0})
        assert "has stopped" in sensor.wait_event("model_rolled_back")["reason"]
        assert {loop["model"] for loop in sensor.status()["loops"]} == {"all"}


def test_a_model_that_cannot_be_stored_runs_and_is_stored_later():
    with Fleet() as fleet, plants(sensor := lone_sensor(fleet)):
        model = constant_model("good", admit=True)
        (stored,) = (each / f"{hashlib.sha256(model).hexdigest()}.onnx" for each in fleet.folder.glob("gw/*"))
        stored.mkdir()
        offer(fleet, model, 1)
        wait_for(lambda: standing(sensor) == (1, "steady"))
        assert "a restart would forget" in " ".join(sensor.status()["notes"])
        stored.rmdir()
        wait_for(stored.is_file)
        assert stored.read_bytes() == model and not sensor.events("model_rolled_back")


def test_a_policy_that_is_set_on_the_gateway_wins_until_the_next_rollout():
    with Fleet() as fleet:
        fleet.receiver(wait=False)
        option, config = fleet.config(policy="all")
        sensor = fleet.sensor(option, config).wait_state("up")
        with plants(sensor):
            offer(fleet, constant_model("first", admit=True), 1)
            sensor.wait_event("model_kept")
            config.write_text(config.read_text().replace('"all"', '"rate,every=2"'))
            sensor.reload()
            wait_for(lambda: standing(sensor) == (None, "overridden"))
            time.sleep(0.3)
            assert runs(sensor) == "rate,every=2"
            offer(fleet, constant_model("second", admit=True), 2)
            wait_for(lambda: standing(sensor) == (2, "steady"))


def test_a_model_too_large_for_the_broker_is_reported_and_not_tried_for_ever():
    with Fleet("allow_anonymous true\nmax_packet_size 100000") as fleet:
        trainer = fleet.trainer(wait=False)
        with plants(sensor := lone_sensor(fleet)):
            trainer.ready()
            fleet.wait_sampling("gw/sensor-1")
            promoted = fleet.model("promote", fleet.model_file("wide", hidden=2000), "--wait")
            assert promoted.returncode == 1 and "max_packet_size" in promoted.stderr
            assert runs(sensor) == "all"
            assert fleet.model("promote", fleet.model_file("small"), "--wait").returncode == 0
        assert len(trainer.events("broker_up")) <= 3
