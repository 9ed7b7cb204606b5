"""Named loops, values, aims and events, from app to app through real daemons."""

import json
import math
import time

import pytest

from gotl_models.lab.latency.relay import BLACKOUT, CLEAN, Faults, FaultyRelay
from support.daemons import Rig, now_ms, wait_for

SETTINGS = """
[loops."arm/*"]
tolerance = 0.5
ignore = ["stamp"]
[loops."alarm/*"]
goal = "event"
"""


@pytest.fixture(scope="module")
def site():
    with Rig() as rig, FaultyRelay(int(rig.link.rpartition(":")[2])) as relay:
        (rig.folder / "robot.toml").write_text(SETTINGS)
        receiver = rig.receiver(wait=False)
        sensor = rig.gateway("robot", "--config", rig.folder / "robot.toml", "--link", relay.url)
        yield receiver.ready(), sensor.wait_up(), relay


def cross(site, loop, *samples):
    """The line that arrives for each sample."""
    listener, app = site[0].subscriber(loop), site[1].app()
    return [listener.until(step=app.ask({"loop": loop, **sample})["step"])[-1] for sample in samples]


def test_a_missing_component_arrives_as_null_beside_the_others(site):
    sent = [[1.5, 2.5], [None, 3.5], [math.nan, math.nan], [4.5, None], [5.5, 6.5]]
    got = [line["x"] for line in cross(site, "probe", *({"x": x} for x in sent))]
    assert got == [[1.5, 2.5], [None, 3.5], [None, None], [4.5, None], [5.5, 6.5]]


def test_any_value_arrives_equal_and_whole(site):
    odometry = {"pose": [k / 7 for k in range(85)], "stamp_ns": 1_798_000_000_123_456_789, "frame": "map"}
    values = [
        2**53 + 1,
        2**53 + 2,
        2**64 - 1,
        -(2**63),
        True,
        1,
        "AUTO",
        None,
        -0.0,
        {},
        [[], {"": []}],
        odometry,
    ]
    values += [
        odometry | {"stamp_ns": odometry["stamp_ns"] + 1},
        "é😀\n" * 3000,
        [k / 3 for k in range(3000)],
    ]
    lines = cross(site, "anything", *({"value": value} for value in values))
    assert [json.dumps(line["value"]) for line in lines] == list(map(json.dumps, values))
    assert {line["from"] for line in lines} == {"robot"}


def test_age_counts_from_the_time_that_the_app_gives(site):
    taken_ms = now_ms() - 500
    (line,) = cross(site, "slow driver", {"x": 1, "time_ms": taken_ms})
    assert line["age_ms"] == pytest.approx(line["time_ms"] - taken_ms, abs=20)


def test_a_patterns_tolerance_and_ignored_fields_hold_until_the_app_gives_others(site):
    receiver, sensor, _ = site
    listener, app = receiver.subscriber("arm/*"), sensor.app()

    def reason(angle, stamp, **aims):
        return app.ask({"loop": "arm/elbow", "value": {"angle": angle, "stamp": stamp}, **aims})["reason"]

    reason(9.9, "a")
    listener.sample()
    assert [reason(9.95, "b"), reason(10.1, "c")] == ["unchanged"] * 2
    assert reason(12.0, "d") != "unchanged"
    assert listener.until(step=3)[-1]["value"] == {"angle": pytest.approx(12.0, abs=0.5), "stamp": "d"}
    reason(12.001, "e", tolerance=0)
    reason(12.002, "f")
    assert listener.until(step=5)[-1]["value"] == {"angle": 12.002, "stamp": "f"}


def test_flags_set_the_aims_of_every_loop(rig):
    receiver = rig.receiver(wait=False)
    sensor = rig.gateway("robot", "--tolerance", 0.5, "--priority", 2, "--ignore", "seq", "--ignore", "t.*")
    listener, app = receiver.ready().subscriber("*"), sensor.wait_up().app()
    lines = [
        {"loop": "tank", "value": {"level": 9 + k / 100, "seq": 10 * k, "t": [10 * k]}} for k in range(20)
    ]
    assert [app.ask(line)["admitted"] for line in lines] == [True] + [False] * 19
    assert listener.sample()["step"] == 0
    assert sensor.loop("tank")["error"] == pytest.approx(0.19)


def test_every_pulse_of_a_flag_is_seen_at_heavy_loss(site):
    receiver, sensor, relay = site
    listener, app, flags = receiver.subscriber("stop flag"), sensor.app(), [False, False, True] * 30
    relay.faults = Faults(lose=0.3, reorder=0.3)
    try:
        for flag in flags:
            app.ask({"loop": "stop flag", "value": flag, "periodic": False})
        seen = [line["value"] for line in listener.until(step=len(flags) - 1) if "value" in line]
    finally:
        relay.faults = CLEAN
    assert [flag for flag, before in zip(seen, [None, *seen], strict=False) if flag != before] == [
        False,
        True,
    ] * 30


def test_events_wait_out_a_blackout_and_a_late_subscriber_and_come_once(site):
    receiver, sensor, relay = site
    app = sensor.app()
    relay.faults = BLACKOUT
    replies = [app.ask({"loop": "alarm/door", "value": "open", "confirm": True}) for _ in range(5)]
    assert {reply["reason"] for reply in replies} == {"event"}
    wait_for(lambda: sensor.loop("alarm/door")["last_sample_ms"] > 300)
    relay.faults = CLEAN
    for step in range(5):
        assert app.read() == {"loop": "alarm/door", "step": step, "confirmed": True}
    receiver.status()
    kept = receiver.subscriber("alarm/*").greeting
    assert [(line["step"], line["goal"]) for line in kept] == [(step, "event") for step in range(5)]
    assert min(line["age_ms"] for line in kept) > 300
    assert receiver.subscriber("alarm/*").greeting == []


def test_an_event_is_not_lost_on_a_subscriber_that_has_just_gone(site):
    receiver, sensor, relay = site
    leaving, app = receiver.subscriber("farewell"), sensor.app()
    with receiver.frozen():
        before = relay.counts["bytes"]
        app.ask({"loop": "farewell", "goal": "event", "value": "x" * 500, "confirm": True})
        wait_for(lambda: relay.counts["bytes"] > before + 500)
        time.sleep(0.05)  # the relay counts a frame just before it passes it on
        leaving.close()
    assert app.read()["confirmed"]
    assert [line["step"] for line in receiver.subscriber("farewell").greeting if "value" in line] == [0]


def test_a_line_that_wants_no_reply_gets_only_its_error(site):
    app = site[1].app()
    app.write({"loop": "quiet", "x": 1, "reply": False})
    assert app.ask({"loop": "quiet", "x": "one", "reply": False})["loop"] == "quiet"
    assert app.ask({"loop": "quiet", "x": 2})["step"] == 1
