"""Faults of the path, the peer and the apps, against both daemons as processes."""

import itertools
import json
import random
import resource
import signal
import socket
import statistics
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from gotl.client.status import connect
from gotl_models.lab.latency.relay import BLACKOUT, CLEAN, HOSTILE, FaultyRelay
from gotl_models.lab.latency.witness import Witness, value_at
from gotl_models.lab.process import descriptors, resident_mb
from gotl_protocol.wire import frames
from support.daemons import PATIENCE_S, Rig, wait_for
from support.watching import flows, is_answered, watched

ROLES = pytest.mark.parametrize("role", ["sensor", "receiver"])


@pytest.fixture(scope="module")
def site():
    """Loop 1 sends everything, loop 2 has a policy that admits nothing, and loop 3 is for other apps."""
    with Rig() as rig:
        port = int(rig.link.rpartition(":")[2])
        config = rig.folder / "sensor.toml"
        config.write_text('policy = "all"\nloop = [1, 3]\n[loops.2]\npolicy = "threshold,level=1e9"')
        with FaultyRelay(port) as relay:
            receiver = rig.receiver(wait=False)
            sensor = rig.start("sensor", "--config", config, "--link", relay.url, "--key-file", rig.key_file)
            daemons = {"sensor": sensor, "receiver": receiver.ready()}
            yield SimpleNamespace(rig=rig, relay=relay, port=port, daemons=daemons, **daemons)


@pytest.fixture
def witness(site):
    with watched(site.sensor, site.receiver) as witness:
        flows(witness)
        yield witness


def test_forged_replayed_reordered_and_duplicated_frames_deliver_nothing_wrong(site):
    def all_were_met():
        bad = [daemon.status()["bad_frames"] for daemon in site.daemons.values()]
        overtaken = site.receiver.loop()["dropped"].get("overtaken", 0)
        return (
            min(overtaken, *(each.get(why, 0) for each in bad for why in ("unauthentic", "duplicate"))) > 10
        )

    with watched(site.sensor, site.receiver, rate_hz=400) as witness:
        flows(witness)
        site.relay.faults = HOSTILE
        wait_for(lambda: witness.counts["delivered"] > 200 and all_were_met())
        site.relay.faults = CLEAN


def test_random_datagrams_are_counted_and_ignored(site, witness):
    draw, wanted = random.Random(2), sum(site.receiver.status()["bad_frames"].values())
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as stranger:
        for _ in range(20):
            for _ in range(100):
                head = frames.first_byte(draw.randrange(32)) + draw.choice((b"", b"\0\0\x01"))
                size = draw.choice((0, 10, 14, 22, 24, 72, 113, draw.randrange(2000)))
                frame = draw.choice((head, b"")) + draw.randbytes(size)
                stranger.sendto(frame, ("127.0.0.1", site.port))
                # What looks like a part of a HELLO is held, and judged only with the other parts.
                wanted += not (len(frame) > 3 and frame[0] & 0xE7 == 0x41 and frame[3] % 16 > 1)
            wait_for(lambda n=wanted: sum(site.receiver.status()["bad_frames"].values()) >= n)
    assert [loop["loop"] for loop in site.receiver.status()["loops"]] == [1, 2, 3]


def test_a_sensor_with_a_wrong_key_cannot_take_a_loop(site, witness):
    intruder = site.rig.sensor("--policy", "all", "--key-file", site.rig.new_key("wrong"))
    intruder.app().ask({"step": 10**6, "x": 666})
    wait_for(lambda: site.receiver.status()["bad_frames"].get("unknown_key", 0) > 3)
    assert intruder.loop()["state"] == "connecting"
    intruder.stop()


def test_a_blackout_ends_even_under_a_policy_that_admits_nothing(site, witness):
    with watched(site.sensor, site.receiver, loop=2) as quiet:
        flows(quiet)
        site.relay.faults = BLACKOUT
        site.sensor.wait_state("silent")
        wait_for(lambda: quiet.counts["stale"] and witness.counts["stale"])
        is_answered(witness)
        site.relay.faults = CLEAN
    wait_for(lambda: site.sensor.status()["healthy"] and witness.counts["live"])


@ROLES
def test_a_frozen_daemon_resumes_with_no_burst(site, witness, role):
    daemon = site.daemons[role]
    stalls = len(daemon.events("stalled"))
    daemon.process.send_signal(signal.SIGSTOP)
    time.sleep(2.0)
    controller_had, app_had = witness.counts["delivered"], witness.counts["sent"]
    daemon.process.send_signal(signal.SIGCONT)
    flows(witness)
    # Of the 200 samples that piled up, at most those of the last 0.1 s come through.
    assert witness.counts["delivered"] - controller_had < witness.counts["sent"] - app_had + 25
    assert daemon.wait_event("stalled", stalls + 1)["stalled_ms"] > 1900


def test_a_frozen_app_does_not_lock_out_its_replacement(site):
    frozen = site.sensor.app()
    frozen.ask({"loop": 3, "step": 500, "x": [1, 2]})
    frozen.socket.sendall(b'{"loop": 3, "x": [')
    controller = site.receiver.app()
    replacement, line = site.sensor.app(), {"loop": 3, "step": 0, "x": 7}
    assert "another app is writing" in replacement.ask(line)["error"]
    wait_for(lambda: replacement.ask(line).get("step") == 0, timeout_s=5)
    assert controller.until(loop=3, step=0)[-1]["x"] == [7]
    replacement.close()


def test_a_flooding_app_and_a_deaf_controller_cost_a_third_nothing(site, witness):
    site.receiver.app()
    flooder = site.sensor.app()

    def flood(lines):
        done = site.sensor.loop(3)["samples"] + lines
        flooder.socket.sendall(b'{"loop":3,"x":1.5}\n{}\n{}\n{}\n{}\n' * lines)
        flows(witness)
        wait_for(lambda: site.sensor.loop(3)["samples"] == done)
        return [resident_mb(daemon.process.pid) for daemon in site.daemons.values()]

    # A leak shows in every round. An allocator that takes a new arena does so in one or two.
    rounds = [flood(4000) for _ in range(6)]
    assert site.sensor.status()["apps"]["replies_dropped"] > 80_000
    for sizes_mb in zip(*rounds, strict=True):
        # The replies of one round are over 1 MB, and its deliveries about that as objects.
        assert statistics.median(after - before for before, after in itertools.pairwise(sizes_mb)) < 0.5
    flooder.close()


@ROLES
def test_ten_thousand_connections_lock_nobody_out(site, witness, role):
    daemon = site.daemons[role]
    pid = daemon.process.pid
    files, memory_mb, turned_away = descriptors(pid), resident_mb(pid), daemon.status()["apps"]["turned_away"]
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 16_384), hard))
    with ExitStack() as crowd:
        for number in range(10_000):
            app = crowd.enter_context(socket.socket(socket.AF_UNIX))
            connect(app, daemon.socket, PATIENCE_S)
            if number > hard - 500:
                app.close()
        assert daemon.status()["apps"]["turned_away"] - turned_away > min(hard - 1000, 9700)
        flows(witness)
        assert descriptors(pid) < files + 270
    wait_for(lambda: descriptors(pid) <= files)
    assert resident_mb(pid) < memory_mb + 5


@ROLES
def test_an_endless_line_gets_one_error_and_takes_no_memory(site, witness, role):
    daemon = site.daemons[role]
    app, memory_mb = daemon.app(), resident_mb(daemon.process.pid)
    app.write({"subscribe": []} if role == "receiver" else {"status": True})
    for _ in range(100):
        app.socket.sendall(b"1" * 2**20)
    flows(witness)
    assert resident_mb(daemon.process.pid) < memory_mb + 3
    app.write(b'\n"end"')
    lines = app.until(error="the line must be a JSON object")
    assert sum("over the limit" in line.get("error", "") for line in lines) == 1


def test_either_end_is_killed_and_comes_back_in_either_order(site, witness):
    runs = {site.receiver.loop()["run"]}
    for order in (["receiver"], ["sensor"], ["sensor", "receiver"], ["receiver", "sensor"]):
        for role in order:
            site.daemons[role].kill()
        for role in order:
            site.daemons[role].start()
        flows(witness)
        runs.add(site.receiver.loop()["run"])
    assert len(runs) == 4


def test_the_witness_notices_each_wrong_line(rig):
    def line(step, x, late_ms=0):
        now_ms = time.monotonic() * 1000 + late_ms
        return b'{"loop":1,"step":%d,"x":[%r],"age_ms":1,"time_ms":%r}\n' % (step, x, now_ms)

    with socket.socket(socket.AF_UNIX) as server, ExitStack() as stack:
        server.bind(str(rig.folder / "s"))
        server.listen()
        witness = stack.enter_context(Witness(rig.folder / "s", rig.folder / "s"))
        app, controller = (stack.enter_context(server.accept()[0]) for _ in range(2))
        wait_for(lambda: witness.counts["sent"] > 4)
        k = json.loads(app.recv(4096).splitlines()[0])["step"]
        app.send(b'{"step":2}\n')
        steps = b"".join(line(step, value_at(step)) for step in (k + 1, k + 1, k))
        controller.send(steps + line(k + 2, 0.5) + line(k + 3, value_at(k + 3), 5000))
        wait_for(lambda: witness.wrong.keys() == {"reply", "repeated", "reordered", "corrupt", "old"})
