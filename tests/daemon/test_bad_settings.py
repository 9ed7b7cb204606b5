"""Settings, keys and policies that parse but cannot be meant."""

import pytest

from gotl.policies import PolicyError, load_policy
from gotl.runtime.tomlfile import read_toml
from gotl.service.keyfile import load_key
from gotl_protocol.errors import GotlError, UsageError
from gotl_protocol.wire.keys import format_key


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('key_file = "a\\u0000b"', "key_file holds a NUL"),
        ('key_file = "a\0b"', "not valid TOML"),
        ("max_apps = " + "9" * 5000, "too large"),
        ("max_apps = [0x" + "f" * 5000 + "]", "max_apps is a number that is too large"),
        (".".join("a" * 900) + " = 1", "over 32 parts"),
        ("[" + " . ".join(['"a"'] * 200_000) + "]", "over 32 parts"),
        ("a = " + "[" * 100 + "]" * 100, "over 32 levels"),
    ],
    ids=lambda value: value[:20],
)
def test_absurd_toml_gets_one_short_line(tmp_path, text, cause):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(GotlError, match=cause) as raised:
        read_toml(tmp_path / "c.toml")
    assert len(str(raised.value)) < 300


@pytest.mark.parametrize(
    "spec",
    ["random,share=7", "rate,every=0", "rate,every=0.5", "deadband,heartbeat=0", "vou,plant=lqg,in_flight=0"],
)
def test_a_rule_refuses_an_option_out_of_its_range(spec):
    with pytest.raises(UsageError, match="must be"):
        load_policy(spec)
    load_policy(spec.rpartition("=")[0] + "=1")


@pytest.mark.parametrize("byte", [b"\0", b"\xff"])
def test_a_blank_key_is_refused(tmp_path, byte):
    (tmp_path / "key").write_text(format_key(byte * 32))
    with pytest.raises(GotlError, match="is blank"):
        load_key(tmp_path / "key")


@pytest.mark.parametrize(
    ("name", "source", "where"),
    [
        ("unparsed", "\nclass P(:", "2: SyntaxError"),
        ("unimported", "import json\njson.loads('')", "2: JSONDecodeError"),
        ("unmade", "class P:\n  def __init__(self):\n    1 / 0", "3: ZeroDivisionError"),
        (
            "undecided",
            "class P:\n  def decide(self, loop, now_ms):\n\n    return loop.nope",
            "4: AttributeError",
        ),
    ],
)
def test_an_error_in_a_users_policy_has_its_file_and_line(tmp_path, monkeypatch, name, source, where):
    (tmp_path / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises((GotlError, PolicyError), match=f"{tmp_path / name}.py:{where}"):
        load_policy(f"{name}:P").make().decide(None, 0.0)
