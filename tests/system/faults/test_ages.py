"""Wherever a sample waits, its age is true and `stale` tells the truth. The apps here give no `time_ms`."""

import json
import subprocess
import sys
import time

import pytest

from gotl_models.lab.latency.relay import CLEAN, Faults, FaultyRelay
from support.daemons import App, Rig, now_ms, wait_for

UNDERSTATED_MS = 20.0

# It writes as fast as the socket allows, and so is held up too. At the end it prints when it had first tried
# to write each step: afterwards, since a busy host may pause it at any point.
FLOOD = """
import select, socket, sys, time
app = socket.socket(socket.AF_UNIX)
app.connect(sys.argv[1])
lines = b"".join(b'{"loop":"flood/%d","x":1.5,"reply":false}\\n' % k for k in range(50))
tried_ms = []
while not select.select([sys.stdin], [], [], 0)[0]:
    try:
        sent = app.send(lines, socket.MSG_DONTWAIT)
    except BlockingIOError:
        sent = 0
    tried_ms.append(1000 * time.monotonic())
    app.sendall(lines[sent:])
print(tried_ms)
"""


@pytest.fixture(scope="module")
def site():
    with Rig() as rig, FaultyRelay(int(rig.link.rpartition(":")[2])) as relay:
        receiver = rig.receiver(wait=False)
        sensor = rig.gateway("robot", "--link", relay.url)
        yield receiver.ready(), sensor.wait_up(), relay


def understated_ms(line):
    """For a sample whose x is the time at which it was taken."""
    return line["time_ms"] - line["x"][0] - line["age_ms"]


def test_lines_in_the_listen_backlog_of_a_frozen_sensor_get_their_true_age(site):
    receiver, sensor, _ = site
    listener = receiver.subscriber("backlog")
    with sensor.frozen():
        for step in range(10):
            # As an app does that gives up on a reply and connects again.
            app = App(sensor.socket)
            app.write({"loop": "backlog", "step": step, "x": now_ms()})
            time.sleep(0.08)
            app.close()
    samples = [line for line in listener.until(step=9) if "x" in line]
    assert [line["step"] for line in samples] == [9]
    assert understated_ms(samples[0]) < UNDERSTATED_MS


def test_a_bad_line_or_a_request_behind_a_stall_does_not_cost_the_newest_sample(site):
    receiver, sensor, _ = site
    listener, app = receiver.subscriber("behind"), sensor.app()
    app.ask({"loop": "behind", "value": 0})
    listener.sample()
    with sensor.frozen():
        for line in ({"value": 1}, {"value": 2}, {"value": 3, "step": -1}, {"status": True}):
            app.write({"loop": "behind"} | line)
        time.sleep(0.3)
    assert listener.sample()["value"] == 2


def test_an_overloaded_sensor_sheds_and_says_so_with_true_ages_and_no_false_stale(site):
    receiver, sensor, _ = site
    listener, lines = receiver.subscriber("flood/7"), []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", FLOOD, sensor.socket], **pipes) as flooder:
        lines.append(listener.sample())
        while "event" not in lines[-1] and lines[-1]["time_ms"] < lines[0]["time_ms"] + 1500:
            lines.append(listener.read())
        status = sensor.status()
        tried_ms = json.loads(flooder.communicate(b"\n")[0])
    assert [line for line in lines if "event" in line] == []
    # No daemon can know if the host pauses the app after the socket has room again, which spoils a few lines.
    understated = sorted(understated_ms(line | {"x": [tried_ms[line["step"]]]}) for line in lines)
    assert understated[len(lines) * 9 // 10 - 1] < UNDERSTATED_MS
    assert status["apps"]["lines_shed"]
    assert any("shed" in problem for problem in status["problems"])


def test_a_standing_queue_makes_a_loop_stale_until_it_has_gone(site):
    receiver, sensor, relay = site
    listener, app = receiver.subscriber("queued"), sensor.app()

    def stream_until(condition):
        wait_for(lambda: app.ask({"loop": "queued", "x": now_ms()}) and condition(receiver.loop("queued")))

    stream_until(lambda loop: loop.get("state") == "live")
    relay.faults = Faults(delay_s=1.2)
    stream_until(lambda loop: loop["dropped"].get("too_old", 0) > 2)
    assert receiver.loop("queued")["state"] == "stale"
    relay.faults = CLEAN
    stream_until(lambda loop: loop["state"] == "live")
    lines = listener.until(event="stale") + listener.until(event="live") + [listener.sample()]
    assert max(understated_ms(line) for line in lines if "x" in line) < UNDERSTATED_MS
    assert lines[-1]["age_ms"] < 1000


def test_an_app_that_hangs_or_exits_makes_its_loop_stale_and_the_receiver_unhealthy(site):
    receiver, sensor, _ = site
    listener, app = receiver.subscriber("mortal"), sensor.app()
    for _ in range(10):
        app.ask({"loop": "mortal", "x": 1})
        time.sleep(0.01)
    assert listener.until(event="stale")[-1]["cause"] == "app_silent"
    assert any("mortal" in problem and "silent" in problem for problem in receiver.status()["problems"])
    app.ask({"loop": "mortal", "x": 1})
    assert [listener.read().get("event"), listener.read()["step"]] == ["live", 10]
    app.close()
    assert listener.read()["cause"] == "app_gone"


def test_an_app_that_never_starts_makes_its_loop_stale(rig):
    receiver, _ = rig.pair()
    assert receiver.app().read() == {"loop": 1, "event": "stale", "cause": "never_heard"}
    assert receiver.status()["problems"] == ["loop 1: no app has written a sample yet"]


def test_a_second_writer_is_refused_while_the_first_is_live(site):
    receiver, sensor, _ = site
    listener, first, second = receiver.subscriber("shared"), sensor.app(), sensor.app()
    for _ in range(2):
        assert "error" not in first.ask({"loop": "shared", "x": 20})
        assert "another app" in second.ask({"loop": "shared", "x": 80})["error"]
    first.close()
    assert second.ask({"loop": "shared", "x": 80})["step"] == 2
    assert [line["x"] for line in listener.until(step=2) if "x" in line][-2:] == [[20], [80]]


def test_a_receiver_names_a_link_with_no_way_back(rig):
    port = int(rig.link.rpartition(":")[2])
    with FaultyRelay(port) as relay:
        relay.faults = Faults(one_way=True)
        receiver = rig.receiver(wait=False)
        rig.gateway("robot", "--link", relay.url)
        receiver.ready().wait_event("no_way_back")
        assert "does not hear the answers" in receiver.status()["problems"][0]
        relay.faults = CLEAN
        wait_for(lambda: receiver.status()["gateways"] and receiver.status()["healthy"], timeout_s=5)
