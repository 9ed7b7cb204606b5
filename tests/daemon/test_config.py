"""Settings, and what stops a daemon from starting."""

import math
import os
import re
import stat
import tomllib
from pathlib import Path

import pytest

from gotl.sensor.settings import load_files
from gotl.service.config import ReceiverConfig, SensorConfig, load_config
from gotl.service.keyfile import load_key, load_keyring
from gotl_protocol.errors import GotlError, UsageError
from support.daemons import run_gotl
from support.manual import code_blocks

BASE = 'socket = "s"\nlink = "udp://127.0.0.1:9"\nkey_file = "key"\n'


def load(folder, text, table=SensorConfig, **flags):
    (folder / "gotl.toml").write_text(text)
    return load_config(table, folder / "gotl.toml", flags)


def test_flags_win_over_the_file_and_a_loops_table_over_the_top(tmp_path):
    text = f'\ufeff{BASE}Max-Silence = 5\nloop = 1\ngoal = "Monitor"\n'
    text += '[loops.2]\nlimits = [-1, inf]\npolicy = "m.onnx"'
    config = load(tmp_path, text, max_silence=7, guard=None)
    assert config.loop_ids == [1, 2]
    assert (config.key_file, config.for_loop(2).policy) == (tmp_path / "key", str(tmp_path / "m.onnx"))
    assert [config.for_loop(loop).limits for loop in (1, 2)] == [[], [(-1, math.inf)]]
    assert (config.for_loop(2).max_silence, config.for_loop(2).goal) == (7, "monitor")
    assert load(tmp_path, text, limits=":3,-2:2").for_loop(2).limits == [(-math.inf, 3), (-2, 2)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name = ''", "1 to 200 bytes"),
        ("tolerance = '1%'", "own units"),
        ("tolerance = {a = -1}", "zero or more"),
        ("priority = 0", "greater than"),
        ("goal = 'events'", "'event'"),
        ("budget = 500", "64kbit/s"),
        ("budget = '500Mb/month'", "500MB/month"),
        ("budget = '1kB/month'", "heartbeats"),
        ("[loops.'a/*']\nbudget = '1MB/s'", "unknown key 'budget'"),
        ("[loops.70000]", "65535"),
        pytest.param("".join(f"[loops.'{k}*']\n" for k in range(257)), "at most 256", id="patterns"),
        ("loop = 70000", "65535"),
        ("loop = true", "number"),
        ("loop = 1\npolcy = 'all'", "did you mean 'policy'"),
        ("loop = 1\nlimits = [2, 1]", "low limit"),
        ("loop = 1\nlimits = [nan, 1]", "low limit"),
        ("loop = 1\nlimits = [0, 1]\nguard = false", "guard off"),
        ("loop = 1\nmetrics = 'host'", "HOST:PORT"),
        ("loop = ", "not valid TOML"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    with pytest.raises(GotlError, match=message) as caught:
        load(tmp_path, BASE + text)
    assert "gotl.toml" in str(caught.value)


@pytest.mark.parametrize(
    "flags",
    [
        {"link": "tcp://a:1"},
        {"link": "udp://a"},
        {"link": "udp://a:99999"},
        {"link": "udp://a..b:1"},
        {"link": "serial:///dev/x?baud=fast"},
        {"socket": "s" * 108},
        {"limits": "5"},
        {"name": os.fsdecode(b"\xff")},
        {"tolerance": "nan"},
    ],
)
def test_a_bad_flag_is_a_usage_error(tmp_path, flags):
    with pytest.raises(UsageError, match=f"--{next(iter(flags))}: "):
        load(tmp_path, BASE + "loop = 1", **flags)


def test_a_receiver_holds_a_key_per_sensor(rig):
    own = load_key(rig.new_key("own"))
    keys = load_keyring(load(rig.folder, BASE + '[[keys]]\nfile = "own"\nloops = [2, 3]', ReceiverConfig))
    allowed = [[keys.allows(key.id, loop) for key in (load_key(rig.key_file), own)] for loop in (1, 3)]
    assert allowed == [[True, False], [False, True]]
    with pytest.raises(GotlError, match="at most 4"):
        load_keyring(load(rig.folder, BASE + '[[keys]]\nfile = "own"\n' * 4, ReceiverConfig))


EVERYTHING = """
policy = "all"
name = "röbot \\"7\\"\\u007f"
accept = ["cmd/*", "stop"]
budget = "0.5 GB/month"
budget_file = "spent.json"
tolerance = 0.5
[loops.4]
limits = [0, inf]
[loops."arm/*"]
tolerance = {"pose.x" = 0.01, twist = {z = 0.1}}
ignore = "header.stamp"
[loops."*/fast"]
priority = 3
[loops."arm/stop"]
goal = "event"
"""


def test_patterns_apply_in_the_files_order_and_a_loops_own_table_last(tmp_path):
    config = load(tmp_path, BASE + EVERYTHING)
    aims = {
        loop: (own.tolerance != 0.5, own.priority, own.goal)
        for loop in ("odom", "arm/slow", "arm/fast", "leg/fast", "arm/stop")
        for own in [config.for_loop(loop)]
    }
    assert aims == {
        "odom": (False, 1, None),
        "arm/slow": (True, 1, None),
        "arm/fast": (True, 3, None),
        "leg/fast": (False, 3, None),
        "arm/stop": (True, 1, "event"),
    }


@pytest.mark.parametrize(
    ("more", "max_frame_hz"),
    [("", 0.1), ("[loops.arm]\nmax_rate_hz = 5", 5.1), ("[loops.arm]", math.inf)],
)
def test_one_loops_cap_does_not_slow_the_heartbeats_of_a_named_one(rig, more, max_frame_hz):
    (rig.folder / "sensor.toml").write_text(f"[loops.1]\nmax_rate_hz = 0.1\n{more}")
    flags = {"socket": "s", "link": rig.link, "key_file": rig.key_file, "policy": "all"}
    assert (
        load_files(load_config(SensorConfig, rig.folder / "sensor.toml", flags)).max_frame_hz == max_frame_hz
    )


@pytest.mark.parametrize(
    ("text", "size_bytes", "monthly"),
    [
        ("64kbit/s", 8000, False),
        ("64 kbps", 8000, False),
        ("8KiB/s", 8192, False),
        ("500MB/month", 5e8, True),
        ("1.5 GB / Month", 1.5e9, True),
        ("9000000GB/month", 9e15, True),
    ],
)
def test_a_budget_reads_as_people_write_it_and_as_it_is_printed(tmp_path, text, size_bytes, monthly):
    budget = load(tmp_path, BASE, budget=text).budget
    assert budget == (size_bytes, monthly) == load(tmp_path, BASE, budget=str(budget)).budget


def test_config_check_prints_settings_that_load_again(rig):
    config = load(rig.folder, BASE + EVERYTHING)
    result = run_gotl("config", "check", rig.folder / "gotl.toml")
    assert tomllib.loads(result.stdout)["max_apps"] == 256
    assert "heartbeat_ms" in result.stdout.partition("# Not set:")[2]
    again = load(rig.folder, result.stdout)
    for loop in (4, "odom", "arm/fast", "arm/stop"):
        before, after = (each.for_loop(loop).model_dump(exclude={"loops"}) for each in (config, again))
        assert before == after
    tied = load(rig.folder, BASE + '[[keys]]\nfile = "key"\nname = "robot"', ReceiverConfig)
    printed = run_gotl("config", "check", rig.folder / "gotl.toml").stdout
    assert load(rig.folder, printed, ReceiverConfig).model_dump() == tied.model_dump()


def test_the_manual_has_every_key_and_its_examples_load(tmp_path):
    page = (Path(__file__).parents[2] / "docs/reference/configuration.md").read_text()
    keys = {*SensorConfig.model_fields, *ReceiverConfig.model_fields}
    assert [key for key in keys if not re.search(rf"`\[?{key}[`.\]]", page)] == []
    sensor, receiver = code_blocks("reference/configuration.md", "toml")
    assert load(tmp_path, sensor).for_loop("arm/elbow").priority == 4
    assert (
        load(tmp_path, receiver, ReceiverConfig, socket="s", link="udp://127.0.0.1:9").keys[0].name
        == "robot7"
    )


def test_keygen_writes_a_private_key_and_never_overwrites(tmp_path):
    path = tmp_path / "key"
    assert run_gotl("keygen", path).returncode == 0
    key = load_key(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert run_gotl("keygen", path).returncode == 1
    assert load_key(path).id == key.id


@pytest.mark.parametrize(("flag", "code"), [("--key-file", 78), ("--policy", 78), ("--socket", 1)])
def test_a_bad_file_stops_start_up_with_one_line(rig, flag, code):
    bad = rig.folder / "bad.onnx"
    bad.write_bytes(b"\xff\x00 precious")
    good = ["--loop", 1, "--socket", rig.folder / "s", "--link", rig.link, "--key-file", rig.key_file]
    result = run_gotl("sensor", *good, "--policy", "all", flag, bad)
    assert (result.returncode, result.stderr.count("\n")) == (code, 1)
    assert str(bad) in result.stderr
    assert bad.read_bytes() == b"\xff\x00 precious"


def test_a_live_socket_or_port_is_not_taken(rig):
    receiver = rig.receiver()
    words = ["receiver", "--link", rig.link, "--key-file", rig.key_file, "--socket"]
    for path, message in ((receiver.socket, "another daemon"), (rig.folder / "other", "cannot listen")):
        result = run_gotl(*words, path)
        assert (result.returncode, result.stderr.count("\n")) == (1, 1)
        assert message in result.stderr
    assert receiver.status()["healthy"]
    assert stat.S_IMODE(receiver.socket.stat().st_mode) == 0o600
    assert receiver.stop() == 0
    assert {path.name for path in rig.folder.iterdir()} == {"key", receiver.log_file.name}
