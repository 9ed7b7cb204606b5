"""`gotl doctor`, `gotl probe`, `gotl bench latency` and the example clients, as their users run them."""

import json
import math
import os
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from gotl.doctor import host, remote
from gotl.service.config import SensorConfig, load_config
from gotl_models.network.capacity import capacity_of, mean_kbit_s
from gotl_models.network.fit import fit_network
from gotl_models.network.sends import sends_of
from gotl_models.traces.sources import read_sources
from support.daemons import GOTL, PATIENCE_S, Rig, free_port, run_gotl, wait_for
from support.programs import need

FORMATS = Path(__file__).parents[1] / "formats"
EXAMPLES = Path(__file__).parents[2] / "docs/examples"


@pytest.fixture(scope="module")
def site():
    with Rig() as rig:
        rig.receiver_daemon, rig.sensor_daemon = rig.pair()
        yield rig


@contextmanager
def running(*command, **options):
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def doctor(*words):
    result = run_gotl("doctor", "--json", *words)
    answer = json.loads(result.stdout)
    assert result.returncode == (not answer["healthy"])
    return {(each["level"], each["subject"]): each["text"] for each in answer["findings"]}


def greet(site, **flags):
    given = {"loop": 2, "socket": "s", "link": site.link, "key_file": site.key_file} | flags
    return remote.try_link(load_config(SensorConfig, None, given), greet=True)[-1]


def test_the_doctor_greets_a_receiver_without_disturbing_it(site):
    found = doctor("--loop", 2, "--link", site.link, "--key-file", site.key_file)
    assert {level for level, _ in found} == {"ok"}
    assert "accepts the key" in found["ok", "peer"]
    assert "two sensors use this loop id" in greet(site, loop=1).text
    assert "different codebooks" in greet(site, codec=str(FORMATS / "codebook-1.json")).text
    assert greet(site, loop=None, name="robot").level == "ok"
    status = site.receiver_daemon.status()
    assert status["healthy"]
    assert [loop["loop"] for loop in status["loops"]] == [1]


def test_the_doctor_tells_a_wrong_key_from_no_receiver(site, monkeypatch):
    monkeypatch.setattr(remote, "_PEER_S", 0.2)
    assert "does not take the key" in greet(site, key_file=site.new_key("wrong")).text
    assert "no receiver answers" in greet(site, link=f"udp://127.0.0.1:{free_port()}").text


def test_the_doctor_names_a_receiver_of_the_first_wire_version(site, monkeypatch):
    monkeypatch.setattr(remote, "_PEER_S", 0.2)

    class Old(socketserver.BaseRequestHandler):
        def handle(self):
            frame, opened = self.request
            if frame[:3] == b"\x22\x02\x00" and len(frame) >= 13:  # a SYNC of loop 2 draws a NUDGE
                opened.sendto(b"\x27" + frame[1:13], self.client_address)

    with socketserver.UDPServer(("127.0.0.1", 0), Old) as old:
        threading.Thread(target=old.serve_forever, args=(0.01,)).start()
        try:
            assert "wire version 1" in greet(site, link=f"udp://127.0.0.1:{old.server_address[1]}").text
        finally:
            old.shutdown()


def test_the_doctor_asks_a_running_daemon(site):
    result = run_gotl("doctor", "--socket", site.sensor_daemon.socket)
    assert result.returncode == 0
    assert "1 of 1 loops are healthy" in result.stdout


def test_the_doctor_reports_every_fault_at_once(site):
    config, key = site.folder / "bad.toml", site.new_key("open")
    key.chmod(0o644)
    config.write_text(
        f'loop = 1\nsocket = "gone/s"\nlink = "serial://{site.folder}/radio"\nkey_file = "open"\npolicy = "alll"\n'
        f'[fleet]\nbroker = "mqtt://127.0.0.1:{free_port(socket.SOCK_STREAM)}"\ntrainer_key_file = "gone.pub"'
    )
    found = doctor(config)
    assert "chmod 600" in found["warning", "key"]
    assert "plug the radio in" in found["FAIL", "port"]
    assert {subject for level, subject in found if level == "FAIL"} == {
        "settings",
        "socket",
        "port",
        "broker",
    }


def test_the_doctor_names_port_thieves_and_missing_permission(site, monkeypatch):
    master, slave = os.openpty()
    link, thief = f"serial://{os.ttyname(slave)}", site.folder / "brltty"
    thief.symlink_to(shutil.which("sleep"))
    assert list(host.check_port(link, None))[-1].level == "ok"
    with running(thief, 600, stdin=slave) as process:
        texts = [finding.text for finding in host.check_port(link, None)]
    assert any("apt remove brltty" in text for text in texts)
    assert texts[-1].startswith(f"brltty (pid {process.pid}) has")
    monkeypatch.setattr(host.os, "access", lambda *_: False)  # root may open any port
    assert "adduser" in list(host.check_port(link, None))[-1].text
    os.close(master)
    os.close(slave)


def test_a_probe_without_the_train_extra_gives_traces_of_several_loads(rig):
    for name in ("polars", "numba", "scipy"):
        (rig.folder / f"{name}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    with running(*GOTL, "radio", "--loops", 2, "--json") as radio:
        links = json.loads(radio.stdout.readline())
        rig.receiver("--link", links["receiver"])
        radios = [word for url in links["sensors"].values() for word in ("--link", url)]
        words = ("probe", *radios, "--key-file", rig.key_file, "--seconds", 4, "--out", rig.folder / "out")
        result = run_gotl(*words, env=os.environ | {"PYTHONPATH": str(rig.folder)})
    assert result.returncode == 0, result.stderr
    assert {line.split()[0] for line in result.stdout.splitlines()} == {"RADIOS", "1", "2"}
    table = read_sources([rig.folder / "out"])
    assert (table["run"].n_unique(), set(table["loop"])) == (1, {65000, 65001})
    assert table["rtt_ms"].count() > 20
    sends = sends_of(table, 0.1, 0)
    assert len(sends) == len(table)
    assert 5 < sends.step_ms < 20


def test_a_probe_finds_the_capacity_of_an_ip_link_and_the_fit_keeps_it(rig):
    (rig.folder / "line.toml").write_text('base = "narrow"\nrate_kbit_s = 200')
    with running(*GOTL, "radio", "--network", rig.folder / "line.toml", "--loops", 1, "--json") as radio:
        links = json.loads(radio.stdout.readline())
        receiver = rig.receiver("--link", links["receiver"])
        words = ("--key-file", rig.key_file, "--seconds", 10, "--out", rig.folder / "out")
        result = run_gotl("probe", "--link", links["sensors"]["1"], *words)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.partition("Capacity: ")[2].split()[0]) == pytest.approx(200, rel=0.1)
    assert receiver.status()["loops"] == []
    network = fit_network(read_sources([rig.folder / "out"])).network
    assert mean_kbit_s(capacity_of(network)) == pytest.approx(200, rel=0.1)


def test_the_latency_bench_times_every_peer():
    need("socat", "apt install socat")
    need("mosquitto", "apt install mosquitto")
    result = run_gotl("bench", "latency", "--only", "latency", "--seconds", 0.5)
    assert result.returncode == 0, result.stderr
    for name in ("gotl, `default`", "socat echo", "socat relay pair", "Mosquitto with aiomqtt", "Zenoh"):
        row = next(line for line in result.stdout.splitlines() if f"| {name} |" in line)
        assert float(row.split("|")[3].split("/")[0]) > 0


def test_the_load_and_the_soak_count_what_arrives():
    words = ("bench", "latency", "--json")
    with running(*GOTL, *words, "--soak", 0) as soak:
        load = json.loads(run_gotl(*words, "--only", "load", "--loops", 20, "--seconds", 0.5).stdout)["load"]
        soaked = json.loads(soak.stdout.read())["soak"]
    assert 0 < load["received"] <= load["sent"] == 200
    assert (soaked["faults"], soaked["wrong"]) == (1, {})
    assert all(soaked["counts"][each] for each in ("delivered", "named_loops", "events", "commands"))


@pytest.mark.parametrize("language", ["py", "c"])
def test_the_example_clients(site, language):
    def command(name):
        source = EXAMPLES / f"{name}.{language}"
        if language == "py":
            return [sys.executable, source]
        flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", "-lm"]
        subprocess.run([need("cc", "apt install gcc"), source, "-o", site.folder / name, *flags], check=True)
        return [site.folder / name]

    steps, sensor = {"py": 30, "c": 40}[language], command("sensor")
    with running(*command("controller"), site.receiver_daemon.socket, 1) as controller:
        assert controller.stdout.readline()
        replies = subprocess.check_output(
            [*sensor, site.sensor_daemon.socket, str(steps)], timeout=PATIENCE_S
        )
        assert [int(line.split()[0]) for line in replies.splitlines()] == list(range(steps))
        last = wait_for(
            lambda: (words := controller.stdout.readline().split())[0] == str(steps - 1) and words
        )
        assert float(last[1]) == pytest.approx(-0.8 * math.sin((steps - 1) / 20), abs=1e-15)
        assert "safe\n" in controller.stdout
