"""What an operator sees of a thousand loops, of hostile names, and through programs written for 0.1."""

import json
import os
import pty
import select
import socket
import subprocess
from collections import Counter
from types import SimpleNamespace

import pytest

from gotl.cli.board import Board
from gotl_protocol.errors import GotlError
from support.daemons import GOTL, PATIENCE_S, Rig, free_port, run_gotl, scrape, wait_for

HOSTILE = ["../../etc/x", 'a"}\n{"event":"x', "\x1b[2J\u202e温度", "{peer}%s\\", "nul\0", "é" * 100, "*", "1"]
TAGS = 1000


def write_all(app, loops, **fields):
    lines = ({"loop": loop, "value": 1.5, "periodic": False, "reply": False} | fields for loop in loops)
    app.write("\n".join(map(json.dumps, lines)).encode())


@pytest.fixture(scope="module")
def plant():
    """A thousand tags, of which the last 300 have lost their app."""
    with Rig() as rig:
        port = free_port(socket.SOCK_STREAM)
        receiver = rig.receiver("--metrics", port, "--summary-s", 1, wait=False)
        sensor = rig.gateway("plant").wait_up()
        names, lasting, leaving = [f"tag/{k}" for k in range(TAGS)], sensor.app(), sensor.app()
        write_all(lasting, names[:700])
        lasting.ask({"status": True})
        write_all(leaving, names[700:])
        leaving.close()
        wait_for(lambda: receiver.status()["loop_states"] == {"live": 700, "app_gone": 300})
        yield SimpleNamespace(receiver=receiver, sensor=sensor, port=port, app=lasting)


def test_status_fits_a_screen_with_totals_one_line_for_equal_problems_and_the_worst_loops(plant):
    screen = os.environ | {"COLUMNS": "80", "LINES": "24"}
    result = run_gotl("status", "--socket", plant.receiver.socket, env=screen)
    lines = result.stdout.splitlines()
    assert result.returncode == 1
    assert sum(-(-max(len(line), 1) // 80) for line in lines) < 24
    assert lines[1].split() == ["loops", "live", "700,", "stale:app_gone", "300"]
    (problem,) = (line for line in lines if line.startswith("problem"))
    assert "and 297 more: the app that wrote it has gone" in problem
    assert {line.split()[1] for line in lines if line.startswith("plant:")} == {"stale:app_gone"}
    assert run_gotl("status", "--socket", plant.receiver.socket, "--all").stdout.count("\nplant:tag/") == TAGS


def test_logs_and_metrics_do_not_grow_with_the_loops(plant):
    series = scrape(plant.port)
    assert len({each.labels.get("loop") for each in series} - {None}) == 32
    assert {each.labels["reason"]: each.value for each in series if each.name == "gotl_loops"} == {
        "live": 700,
        "app_gone": 300,
    }
    plant.receiver.wait_event("totals", len(plant.receiver.events("totals")) + 1)
    counts = Counter(event["event"] for event in plant.receiver.events())
    assert counts["loop_live"] + counts["loop_stale"] <= 40
    assert counts["summary"] <= 32 * counts["totals"]
    assert plant.receiver.status()["log_lines_dropped"] == 0


def test_a_long_status_keeps_its_place_among_the_replies(plant):
    app = plant.sensor.app()
    app.write(b'{"status":true}\n{}\n{"status":true}')
    first, error, second = app.read(), app.read(), app.read()
    assert (len(first["loops"]), "error" in error, len(second["loops"])) == (TAGS, True, TAGS)


def test_top_sorts_filters_and_scrolls(plant):
    board = Board("state", "")
    board.take(plant.sensor.status())
    assert board.table(80, 5)[1].split()[:2] == ["tag/700", "app_gone"]
    for value in range(20):
        plant.app.ask({"loop": "tag/42", "value": value / 7})
    board.take(wait_for(lambda: (status := plant.sensor.status())["loops"][42]["samples"] == 21 and status))
    for key in "sssss":
        board.press(key)
    headings, dearest, *_ = board.table(80, 5)
    assert "COST v" in headings
    assert (dearest.split()[0], dearest.split()[-1]) == ("tag/42", "2.71429")
    for key in (*"/g/*9q", "backspace", "enter"):
        assert board.press(key)
    assert len(board.table(80)) - 1 == sum("9" in str(k) for k in range(TAGS))
    board.table(80, 5)
    board.press("page down")
    board.table(80, 5)
    assert board.foot().startswith("6-10 of 271")
    board.take(GotlError("it is frozen"))
    assert "it is frozen" in board.head()[0]
    assert len(board.table(80)) == 1
    assert not board.press("q")


def test_top_runs_on_a_terminal(plant):
    ours, theirs = pty.openpty()
    command, shown = [*GOTL, "top", "--socket", plant.receiver.socket, "--every-s", "0.1"], b""
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, env=os.environ | {"TERM": "xterm"}) as top:
        try:
            for expected, keys in ((b"receiving", b"/g/123\n"), (b"[g/123]", b"q")):
                while expected not in shown:
                    assert select.select([ours], [], [], PATIENCE_S)[0]
                    shown += os.read(ours, 2**16)
                os.write(ours, keys)
            assert top.wait(PATIENCE_S) == 0
        finally:
            top.kill()
            os.close(ours)
            os.close(theirs)


def test_hostile_names_stay_text_everywhere(rig):
    port, folder, gateway = free_port(socket.SOCK_STREAM), rig.folder / "incidents", 'r/../"\x1b[31m\n{0}'
    receiver = rig.receiver("--metrics", port, "--incident-dir", folder, wait=False)
    sensor = rig.gateway(gateway).wait_up()
    listener, app = receiver.subscriber("*"), sensor.app()
    write_all(app, HOSTILE, value="\x1b]0;title\x07")
    assert {(line["from"], line["loop"]) for line in (listener.sample() for _ in HOSTILE)} == {
        (gateway, name) for name in HOSTILE
    }
    app.close()
    wait_for(lambda: len(receiver.events("loop_stale")) == len(HOSTILE))
    assert {event["loop"] for event in receiver.events("loop_stale")} == set(HOSTILE)
    infos = [each.labels for each in scrape(port) if each.name == "gotl_loop_info"]
    assert [(labels["from"], labels["loop"]) for labels in infos] == [(gateway, name) for name in HOSTILE]
    for words in (("status", "--all"), ("top", "--every-s", 0.1)):
        text = run_gotl(
            *words, "--socket", receiver.socket, env=os.environ | {"PYTHONIOENCODING": "ascii"}
        ).stdout
        assert text.replace("\n", "").isprintable()
        assert text.count("stale:app_gone") == len(HOSTILE) + 1
    assert receiver.stop() == 0
    saved = list(rig.folder.rglob("*.json"))
    assert {path.parent for path in saved} == {folder}
    assert sorted(json.loads(path.read_text())["loop"] for path in saved) == sorted(HOSTILE)
    assert all(path.name.isascii() and path.name.isprintable() for path in saved)


# From the manual of 0.1.
LOOP_FIELDS = "loop state healthy problems notes codec key run step rtt_ms loss frames delivered lost dropped"
RELEASED = {
    "sensor": (
        "model last_sample_ms last_ack_ms samples admitted admitted_share rate_cap_hz guard_trips ack_timeouts "
        "repeats handshakes shadow",
        "admitted_total samples_total guard_trips_total ack_timeouts_total handshakes_total "
        "last_ack_age_seconds last_sample_age_seconds",
        {
            "peer_up": "key rtt_ms",
            "peer_silent": "",
            "session_renewed": "key",
            "run_started": "run step",
            "summary": "state period_s model rtt_ms loss longest_gap_ms peak_deviation mean_squared_deviation",
        },
    ),
    "receiver": (
        "last_heard_ms age_ms outages",
        "last_heard_age_seconds sample_age_seconds outages_total",
        {
            "session_started": "key run",
            "loop_live": "silent_ms",
            "loop_stale": "silent_ms",
            "loop_stopped": "",
            "summary": "state period_s longest_gap_ms peak_age_ms frames delivered lost dropped outages",
        },
    ),
}


def test_status_metrics_and_logs_keep_what_was_released(rig):
    ports = {role: free_port(socket.SOCK_STREAM) for role in RELEASED}
    receiver = rig.receiver("--metrics", ports["receiver"], wait=False)
    sensor = rig.sensor("--metrics", ports["sensor"]).wait_state("up")
    daemons, listener, app = {"sensor": sensor, "receiver": receiver}, receiver.subscriber(1), sensor.app()
    for step in (5, 0):
        app.ask({"step": step, "x": step, "periodic": False})
        listener.sample()
    with receiver.frozen():
        sensor.wait_event("peer_silent")
    sensor.wait_event("session_renewed")
    frames = receiver.loop()["frames"]
    for role, (fields, metrics, _) in RELEASED.items():
        assert set(f"{LOOP_FIELDS} {fields}".split()) <= daemons[role].loop().keys()
        metrics += " loop_info loop_healthy loss_ratio rtt_seconds frames_total delivered_total lost_total"
        served = {each.name for each in scrape(ports[role]) if each.labels.get("loop") == "1"}
        assert {f"gotl_{name}" for name in metrics.split()} <= served
    sensor.kill()
    sensor.start().app().ask({"x": 9})
    listener.until(x=[9])
    sensor.stop()
    assert receiver.wait_state("stopped").loop()["frames"] > frames  # counts run from the daemon's start
    receiver.stop()
    for role, (_, _, events) in RELEASED.items():
        for name, fields in events.items():
            assert (event := daemons[role].events(name)[0])["loop"] == 1
            assert set(fields.split()) <= event.keys()
