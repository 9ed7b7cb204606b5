"""Both endpoints over a pair of emulated modems: on virtual time, and then as real daemons."""

import json
import subprocess
import sys

import pytest

from gotl_models.network.modem import Modem
from support.daemons import Rig, wait_for
from support.radio_worlds import ModemWorld, overload_modem


@pytest.mark.parametrize(
    ("air_bps", "loops", "max_frame", "seconds"),
    [(2400, 1, 116, 30), (2400, 10, 50, 30), (9600, 10, 116, 20), (64000, 10, 116, 14)],
)
def test_five_times_too_much_overflows_nothing_stays_fresh_and_lets_stops_through(
    air_bps, loops, max_frame, seconds
):
    run = overload_modem(air_bps, loops, max_frame, seconds)
    assert run.overflowed_bytes == run.stale == 0
    assert run.age_ms < 3 * run.frame_ms + Modem.turnaround_ms
    assert len(run.stop_delays_ms) == run.stops > 0
    assert run.used > 0.1


@pytest.mark.parametrize(
    ("air_bps", "given", "expected"), [(19200, None, 1000), (2400, None, 3200), (2400, 500, 500)]
)
def test_only_a_slow_modem_lengthens_the_default_life_of_a_command(air_bps, given, expected):
    world = ModemWorld(Modem(air_bps))
    gateway = world.connected(accept=["stop"], max_delay_ms=given)
    world.stream(gateway, 20, period_ms=500, loop="speed")
    (peer,) = world.hub.endpoint.peers.values()
    assert gateway.endpoint.max_delay_ms == peer.session.dispatch.lifetime_ms == expected


def test_a_modem_with_room_carries_every_sample():
    world = ModemWorld(Modem(19200))
    gateway = world.connected(loops=[1])
    world.run(1000)
    world.stream(gateway, 200, period_ms=100)
    assert world.hub.steps() == list(range(200))


def test_samples_flow_again_soon_after_a_blackout():
    world = ModemWorld(Modem(9600))
    gateway = world.connected(loops=[1])
    for byte_errors, count in ((0.0, 100), (1.0, 1000), (0.0, 100)):
        world.medium.modem = Modem(9600, byte_errors=byte_errors)
        world.stream(gateway, count, period_ms=20)
    assert world.medium.counts["overflowed"] == 0
    assert sum(step >= 1150 for step in world.hub.steps()) > 15


def test_real_daemons_shake_hands_in_50_byte_frames_and_pass_samples_and_a_stop():
    words = ["radio", "--json", "--modem", "19200", "--byte-errors", "0.001"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with Rig() as rig, subprocess.Popen([sys.executable, "-m", "gotl", *words], **pipes) as radio:
        try:
            links = json.loads(radio.stdout.readline())
            receiver = rig.receiver("--link", links["receiver"])
            options = ("--name", "drone", "--accept", "stop", "--max-delay-ms", 5000)
            sensor = rig.sensor("--link", links["sensors"]["1"] + "&max_frame=50", *options)
            app, robot, operator = sensor.app(), sensor.subscriber("stop"), receiver.subscriber("none")
            wait_for(lambda: app.ask({"x": [0.1, 0.2]}) and (receiver.loop().get("step") or 0) > 100)
            assert "error" not in operator.ask({"loop": "stop", "to": "drone", "value": 1, "goal": "event"})
            assert robot.sample()["value"] == 1
            assert receiver.status()["link"]["received"] > 10
            assert sensor.status()["link"]["drops"]["bad_length"] == 0
        finally:
            radio.terminate()
        assert " 0 found a buffer full" in radio.stderr.read()
