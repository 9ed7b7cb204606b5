"""Running the daemons: systemd's messages, reload, status, metrics, logs and incidents."""

import asyncio
import json
import os
import signal
import socket
import stat
import subprocess
import time
from pathlib import Path

from gotl.monitoring import incidents
from gotl.monitoring.events import EVENTS
from gotl.monitoring.metrics import DAEMON_METRICS, LOOP_METRICS
from gotl_protocol.records.trace import Arrival
from support.daemons import PATIENCE_S, free_port, run_gotl, scrape, wait_for
from support.ptys import PtyRadio

ROOT = Path(__file__).parents[2]


def test_systemd_hears_of_readiness_life_reload_and_stop(rig):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(rig.folder / "notify"))
        manager.settimeout(PATIENCE_S)

        def expect(word):
            while not manager.recv(4096).startswith(word):
                pass

        env = os.environ | {"NOTIFY_SOCKET": manager.getsockname(), "WATCHDOG_USEC": "600000"}
        link = f"serial://{rig.folder}/absent"
        words = ("--policy", "all", "--link", link, "--socket-group", os.getgid())
        sensor = rig.sensor(*words, env=env, wait=False)
        expect(b"READY=1")
        assert sensor.app().ask({"x": 1})["admitted"]
        assert stat.S_IMODE(sensor.socket.stat().st_mode) == 0o660
        expect(b"WATCHDOG=1")
        expect(b"WATCHDOG=1")
        sensor.process.send_signal(signal.SIGHUP)
        expect(b"RELOADING=1\nMONOTONIC_USEC=")
        expect(b"READY=1")
        result = run_gotl("status", "--socket", sensor.socket)
        assert result.returncode == 1
        assert "absent" in result.stdout
        expect(b"WATCHDOG=1")
        sensor.process.terminate()
        expect(b"STOPPING=1")
        assert sensor.process.wait(PATIENCE_S) == 0


def test_reload_changes_policy_and_keys_and_keeps_the_old_if_the_new_are_bad(rig):
    ours, theirs, new_key = rig.folder / "sensor.toml", rig.folder / "receiver.toml", rig.new_key("new")
    base = f'link = "{rig.link}"\n'
    ours.write_text(base + 'loop = 1\nkey_file = "key"\npolicy = "all"')
    theirs.write_text(base + 'key_file = "key"')
    receiver, sensor = rig.start("receiver", "--config", theirs), rig.start("sensor", "--config", ours)
    listener, app = receiver.app(), sensor.wait_state("up").app()

    def flows():
        for _ in range(5):
            step = app.ask({"x": 1})["step"]
            assert listener.sample()["step"] == step

    flows()
    for text in ('key_file = "gone"', 'key_file = "new"\npolicy = "gone.onnx"', 'key_file = "new"\nnonsense'):
        ours.write_text(f"{base}loop = 1\n{text}")
        assert sensor.reload()["event"] == "reload_failed"
        flows()
    assert "reload failed" in sensor.status()["notes"][-1]
    old_id = sensor.loop()["key"]
    ours.write_text(base + f'loop = 1\nkey_file = "{new_key}"\npolicy = "rate,every=1"\nmax_apps = 9')
    assert sensor.reload()["restart_needed"] == ["max_apps"]
    flows()
    assert (sensor.loop()["model"], sensor.loop()["key"]) == ("rate,every=1", old_id)
    theirs.write_text(base + 'key_file = "key"\n[[keys]]\nfile = "new"')
    receiver.reload()
    wait_for(lambda: flows() or receiver.loop()["key"] != old_id)
    theirs.write_text(base + 'key_file = "new"')
    receiver.reload()
    flows()


def test_a_reload_adds_a_loop_and_changes_a_pattern_but_removes_none(rig):
    config = rig.folder / "sensor.toml"
    config.write_text("loop = 1")
    receiver = rig.receiver(wait=False)
    sensor = rig.start("sensor", "--config", config, "--link", rig.link, "--key-file", rig.key_file)
    listener, app = receiver.ready().app(), sensor.wait_up().app()
    assert "error" in app.ask({"loop": 2, "x": 1})
    assert [app.ask({"loop": "a/b", "value": value})["admitted"] for value in (1.0, 1.2)] == [True, True]
    config.write_text('loop = [1, 2]\n[loops."a/*"]\ntolerance = 5')
    assert sensor.reload()["restart_needed"] == []
    app.ask({"loop": 2, "x": 7})
    assert listener.until(loop=2, step=0)[-1]["x"] == [7]
    assert app.ask({"loop": "a/b", "value": 1.4})["reason"] == "unchanged"
    config.write_text("loop = 2")
    assert "loop 1 is no longer" in sensor.reload()["error"]


def test_a_huge_excursion_spoils_only_its_own_summary(rig):
    sensor = rig.sensor("--policy", "all", "--summary-s", 0.2)
    app = sensor.app()
    app.ask({"x": 1e12, "reference": 0})
    wait_for(lambda: [each for each in sensor.events("summary") if each["samples"]])
    app.ask({"x": 0.5})
    sensor.stop()
    summaries = [each for each in sensor.events("summary") if each["samples"]]
    assert [each["mean_squared_deviation"] for each in summaries] == [1e24, 0.25]


def test_a_wrong_key_is_explained_at_both_ends(rig):
    receiver = rig.receiver(wait=False)
    sensor = rig.sensor("--policy", "all", "--key-file", rig.new_key("wrong"))
    key = sensor.loop()["key"]
    assert receiver.ready().wait_event("unknown_key")["key"] == key
    for daemon in (receiver, sensor):
        assert key in daemon.status()["problems"][0]


def test_a_guard_trip_shows_in_status_metrics_log_and_an_incident(rig):
    port, folder = free_port(socket.SOCK_STREAM), rig.folder / "incidents"
    words = (
        "--policy",
        "threshold,level=100",
        "--limits",
        "-5:5",
        "--shadow",
        "all",
        "--heartbeat-ms",
        60_000,
    )
    _, sensor = rig.pair(*words, "--metrics", port, "--incident-dir", folder)
    app = sensor.app()
    reasons = [app.ask({"x": x, "reference": 1})["reason"] for x in (0, 1, 2, 9, 2)]
    assert reasons == ["max_silence", "policy", "policy", "limits", "policy"]
    assert sensor.status()["problems"] == ["loop 1: the signal is outside its limits"]
    values = {(each.name, each.labels.get("reason")): each.value for each in scrape(port)}
    assert values["gotl_dropped_total", "policy"] == values["gotl_shadow_disagreed_total", None] == 3
    assert values["gotl_admitted_total", "limits"] == values["gotl_guard_trips_total", None] == 1
    assert sensor.stop() == 0
    (summary,) = sensor.events("summary")
    assert (summary["peak_deviation"], summary["guard_trips"], summary["dropped"]) == (8, 1, {"policy": 3})
    incident = json.loads(Path(sensor.wait_event("incident_saved")["file"]).read_text())
    assert [(row["x"], row["shadow_admitted"]) for row in incident["rows"]] == [
        ([x], True) for x in (0, 1, 2, 9, 2)
    ]
    kept = json.loads((ROOT / "tests/formats/incident-1.json").read_text())
    assert incident.keys() == kept.keys()
    assert incident["rows"][0].keys() >= kept["rows"][0].keys()


def test_a_policy_that_fails_is_replaced_by_the_plain_rule(rig):
    (rig.folder / "mine.py").write_text("class Mine:\n def decide(self, *_): raise OSError('\\x1b[2J')")
    rig.receiver(wait=False)
    sensor = rig.sensor("--policy", "mine:Mine", cwd=rig.folder).wait_state("up")
    app = sensor.app()
    assert "fallback" in {app.ask({"x": x})["reason"] for x in (1, 1, 1, 90)}
    result = run_gotl("status", "--socket", sensor.socket)
    assert result.returncode == 1
    assert "OSError: \\x1b[2J" in result.stdout


def test_a_stalled_sensor_sends_only_the_newest_with_its_true_age(rig):
    receiver, sensor = rig.pair("--policy", "all", "--heartbeat-ms", 50)
    listener, app = receiver.app(), sensor.app()
    app.ask({"x": 0})
    listener.sample()
    sensor.process.send_signal(signal.SIGSTOP)
    listener.until(event="stale")
    app.socket.sendall(b'{"x":1}\n' * 100)
    time.sleep(0.6)
    sensor.process.send_signal(signal.SIGCONT)
    live, sample = listener.until(step=100)
    assert live == {"loop": 1, "event": "live"}
    assert sample["age_ms"] > 600
    assert sensor.wait_event("stalled")["stalled_ms"] > 600


def test_an_unread_log_holds_up_nothing(rig):
    sensor = rig.sensor(
        "--policy",
        "all",
        "--summary-s",
        0.1,
        "--loop",
        ",".join(map(str, range(600))),
        stderr=subprocess.PIPE,
    )
    wait_for(lambda: sensor.status()["log_lines_dropped"])
    assert sensor.app().ask({"loop": 5, "x": 1})["admitted"]
    assert sensor.stop() == 0
    sensor.process.stderr.close()


async def test_two_loops_share_one_serial_radio(rig):
    air = []
    near, far = (PtyRadio(rig.folder / name, air).plug() for name in ("near", "far"))

    def exchange():
        receiver = rig.receiver("--link", far.url, wait=False)
        sensor = rig.sensor("--policy", "all", "--loop", 2, "--link", near.url)
        listener, app = receiver.ready().app(), sensor.app()
        for loop in (1, 2):
            app.ask({"loop": loop, "x": loop})
            assert listener.until(loop=loop)[-1]["x"] == [loop]
        assert "gotl radio" in run_gotl("status", "--socket", sensor.socket).stdout
        sensor.stop()
        receiver.wait_state("stopped", 2)

    try:
        await asyncio.to_thread(exchange)
    finally:
        near.unplug()
        far.unplug()


async def test_the_incident_folder_is_bounded_and_its_loss_is_survived(tmp_path, monkeypatch):
    monkeypatch.setattr(incidents, "MAX_FILES", 3)
    events = []
    keeper = incidents.Incidents(tmp_path / "in", "receiver", lambda event, **_: events.append(event))
    for loop in range(5):
        for step in range(2000):
            keeper.take(Arrival(loop, 1, step, step, [0.0], 1.0, 25))
            if step == 1000:
                keeper.begin("loop_stale", {"loop": loop}, 1000.5)
    await keeper.close()
    files = sorted((tmp_path / "in").iterdir())
    assert len(files) == 3
    assert [row["step"] for row in json.loads(files[0].read_text())["rows"]] == list(range(501, 1501))
    (tmp_path / "in").rename(tmp_path / "moved")
    (tmp_path / "in").touch()
    keeper.begin("loop_stale", {"loop": 1}, 0)
    await keeper.close()
    assert events[-1] == "incident_failed"


def test_every_event_and_metric_is_documented():
    page = "".join(path.read_text() for path in ROOT.glob("docs/*/*.md"))
    names = [*EVENTS, *(f"gotl_{name}" for name, _ in (*DAEMON_METRICS.values(), *LOOP_METRICS.values()))]
    assert [name for name in names if f"`{name}`" not in page] == []
