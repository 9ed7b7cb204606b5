import json

from support.daemons import run_gotl


def test_gotl_keeps_the_loops_that_a_plain_relay_loses_when_the_line_slows():
    result = run_gotl("demo", "link", "--seconds", 6, "--json")
    assert result.returncode == 0, result.stderr
    ours, relay = map(json.loads(result.stdout).get, ("gotl", "relay"))
    assert ours["lost"] == 0
    assert relay["lost"] > 10
    assert relay["median_mse"][0] < 100 < relay["median_mse"][1]


def test_the_robot_is_seen_and_stopped():
    result = run_gotl("demo", "robot", "--seconds", 4, "--json")
    assert result.returncode == 0, result.stderr
    ours, relay = map(json.loads(result.stdout).get, ("gotl", "relay"))
    # The link takes 25 ms each way.
    assert 25 < ours["stop_ms"] < ours["seen_ms"]
    assert ours["speed_ms"] > 25
    assert all(ours[name] < 0.5 for name in ("joints", "odometry", "battery"))
    # A stop jolts the IMU, so the delay alone costs any transport about 0.45. The link has room for the relay.
    assert ours["imu"] < 1.5 * relay["imu"]
