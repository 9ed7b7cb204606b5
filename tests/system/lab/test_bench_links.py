"""`gotl bench links` on real daemons, peers and namespaces. The long runs belong to the command."""

import asyncio
import json
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from gotl_models.lab.links import nat, signals, stops
from gotl_models.lab.links.peers import MqttPeer
from gotl_models.lab.trials import Trials
from support.daemons import GOTL, run_gotl, wait_for
from support.programs import need


def test_every_transport_carries_the_loops_within_the_line(namespaces):
    need("mosquitto", "apt install mosquitto")
    result = run_gotl("bench", "links", "--only", "changing", "--quick", "--seconds", 2, "--json")
    assert result.returncode == 0, result.stderr
    rows = json.loads(result.stdout)["sections"][0]["rows"]
    assert [row["transport"].split(",")[0] for row in rows] == ["gotl", *["Mosquitto"] * 2, *["Zenoh"] * 2]
    # With no samples the error would be in the thousands. The line's mean rate is about 200 kbit/s.
    assert all(1 < row["mse"] < 300 and 5 < row["arrived_kbit_s"][0] < 220 for row in rows)


async def test_tags_stay_within_tolerance_for_fewer_bytes_and_a_wider_deadband_is_caught(namespaces):
    need("mosquitto", "apt install mosquitto")
    walks = np.random.default_rng(1).standard_normal((10, 50)).cumsum(axis=0)
    feed, trials = signals.Feed(walks, np.full(50, 0.1), period_s=0.25, warmup_ticks=4), Trials()
    ours, usual, wide = await asyncio.gather(
        trials.run(0, signals.run_gotl, feed, True),
        trials.run(0, signals.run_mqtt, feed, MqttPeer(tls=True), False),
        trials.run(0, signals.run_mqtt, feed, MqttPeer(), True, band=3),
    )
    assert (ours.outside, usual.outside) == (0, 0)
    assert wide.outside > 0
    assert 1 < wide.worst_error <= 3
    assert ours.bytes_per_s < wide.bytes_per_s < usual.bytes_per_s


async def test_each_stop_comes_once_through_loss_and_a_full_uplink(namespaces):
    trials = Trials()
    scores = await asyncio.gather(
        trials.run(0, stops.run_gotl, 30, 1),
        trials.run(0, stops.run_peer, 30, 1, MqttPeer(small_buffer=True), False),
    )
    for score in scores:
        assert (score.lost, score.repeated) == (0, 0)
        assert score.median_ms >= 20
        # Of 480 offered. So short a run can send the line's 96, and fill its buffer too.
        assert 0 < score.uplink_kbit_s < 192


def test_commands_pass_a_real_nat_and_follow_the_gateway_to_a_new_address(namespaces):
    row = nat.first_commands(silence_s=0.5)
    assert all(20 <= row[key] < 40_000 for key in ("at_first_ms", "after_silence_ms", "after_new_address_ms"))


def descendants(pid):
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [each for child in children for each in (child, *descendants(child))]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_it(namespaces, ending):
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            [*GOTL, "bench", "links", "--only", "nat"],
            env=os.environ | {"TMPDIR": folder},
            stderr=subprocess.PIPE,
            text=True,
        ) as bench,
    ):
        try:
            wait_for(lambda: len(list(Path(folder).glob("*/*.sock"))) == 4)
            started = descendants(bench.pid)
        finally:
            bench.send_signal(ending)
        assert "Traceback" not in bench.communicate()[1]
        assert len(started) == 6
        wait_for(lambda: not any(Path(f"/proc/{pid}/ns/net").exists() for pid in started))
        assert not list(Path(folder).iterdir())


def test_without_root_it_says_so(namespaces):
    command = ["setpriv", "--bounding-set=-all", *GOTL, "bench", "links", "--only", "rest"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "needs root" in result.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--only", "nonesuch"], "no part 'nonesuch'"),
        (["--only", "trace"], "needs --trace"),
        (["--trace", __file__], "line 1"),
        (["--seconds", "nan"], "--seconds"),
    ],
)
def test_a_mistake_gets_one_line(words, message):
    result = run_gotl("bench", "links", *words)
    assert result.returncode and result.stderr.count("\n") == 1
    assert message in result.stderr
