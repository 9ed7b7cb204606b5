"""Settings, and what stops a daemon from starting."""

import math
import stat
import tomllib

import pytest

from gotl.runtime.config import ReceiverConfig, SensorConfig, load_config
from gotl.runtime.keyfile import load_key, load_keyring
from gotl_protocol.errors import GotlError, UsageError
from support.daemons import run_gotl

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
        ("", "--loop"),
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
    ],
)
def test_a_bad_flag_is_a_usage_error(tmp_path, flags):
    with pytest.raises(UsageError, match=f"--{next(iter(flags))}: "):
        load(tmp_path, BASE + "loop = 1", **flags)


def test_a_receiver_holds_a_key_per_sensor(rig):
    own = load_key(rig.new_key("own"))
    keys = load_keyring(load(rig.folder, BASE + '[[keys]]\nfile = "own"\nloops = [2, 3]', ReceiverConfig))
    assert [keys.for_loop(loop)[0].id for loop in (1, 3)] == [load_key(rig.key_file).id, own.id]
    with pytest.raises(GotlError, match="at most 4"):
        load_keyring(load(rig.folder, BASE + '[[keys]]\nfile = "own"\n' * 4, ReceiverConfig))


def test_config_check_prints_settings_that_load_again(rig):
    text = BASE + 'policy = "all"\n[loops.4]\nlimits = [0, inf]'
    config = load(rig.folder, text)
    result = run_gotl("config", "check", rig.folder / "gotl.toml")
    assert tomllib.loads(result.stdout)["max_silence"] == 20
    assert "heartbeat_ms" in result.stdout.partition("# Not set:")[2]
    assert load(rig.folder, result.stdout).for_loop(4).limits == config.for_loop(4).limits


def test_keygen_writes_a_private_key_and_never_overwrites(tmp_path):
    path = tmp_path / "key"
    assert run_gotl("keygen", path).returncode == 0
    key = load_key(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert run_gotl("keygen", path).returncode == 1
    assert load_key(path).id == key.id


@pytest.mark.parametrize("flag", ["--key-file", "--policy", "--socket"])
def test_a_bad_file_stops_start_up_with_one_line(rig, flag):
    bad = rig.folder / "bad.onnx"
    bad.write_bytes(b"\xff\x00 precious")
    good = ["--loop", 1, "--socket", rig.folder / "s", "--link", rig.link, "--key-file", rig.key_file]
    result = run_gotl("sensor", *good, "--policy", "all", flag, bad)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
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
