"""The MQTT bridge's logic, without a broker, and the bridges' units."""

import itertools
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
from paho.mqtt.client import topic_matches_sub

from gotl.bridges.config import BridgeConfig, load_bridge_config
from gotl.bridges.mqtt import MqttConfig, overlap
from gotl.bridges.mqtt_broker import WaitLimit
from gotl.bridges.mqtt_payloads import to_message, to_value
from support.daemons import run_gotl
from support.programs import need

DEPLOY = Path(__file__).parents[3] / "deploy"
EXACT = [
    *(b"", b"ON", b'"ON"', b"007", b"12e3", b"1e999", b"NaN", b"{}", b"[]", b"null", b"true", b"-7", b"21.5"),
    *(b"89014103211118510720", b'{"id": 89014103211118510720}', b"1700000000123456789", b"9" * 5000),
    *(b"18446744073709551615", b"18446744073709551616", b"-9223372036854775809"),
    *(b'{"$retain": true}', b'{"$bytes": "AA=="}', b'{"$value":1}', b"[" * 40 + b" " + b"]" * 40),
    *(b"\xff\x00\x01", b"\x00", "grüß\n".encode(), b"\xef\xbb\xbf1", b'"\\ud800"'),
]


@pytest.mark.parametrize("retain", [False, True])
def test_a_payload_comes_back_byte_for_byte(retain):
    rng = random.Random(0)
    for payload in EXACT + [rng.randbytes(rng.randrange(4, 30)) for _ in range(500)]:
        assert to_message(json.loads(json.dumps(to_value(payload, retain)))) == (payload, retain)


def test_json_and_numbers_are_values():
    assert to_value(b" 21.50", False) == 21.5
    assert to_value(b'{"t": 1e-05, "ns": 1700000000123456789}', True) == {
        "t": 1e-5,
        "ns": 1700000000123456789,
        "$retain": True,
    }


def test_two_filters_overlap_if_some_topic_fits_both():
    def joined(words):
        return ["/".join(each) for count in (1, 2, 3) for each in itertools.product(words, repeat=count)]

    filters = [each for each in joined("ab+#") if "#/" not in each]
    fitting = {each: {topic for topic in joined("abc") if topic_matches_sub(each, topic)} for each in filters}
    for one, other in itertools.product(filters, repeat=2):
        assert overlap(one, other) == bool(fitting[one] & fitting[other]), (one, other)


def test_a_message_is_as_old_as_the_broker_has_been_silent():
    backlog = WaitLimit(0)

    def ask(now_ms):
        backlog.asked_ms = now_ms
        backlog.on_answer()

    for now_ms in range(0, 1001, 100):
        ask(now_ms)
    assert backlog.published_ms(1050) == 1050
    assert backlog.published_ms(9000) == 900
    ask(9000)
    assert backlog.published_ms(9001) == 1000
    ask(9100)
    assert backlog.published_ms(9101) == 9101


@pytest.mark.parametrize(
    ("words", "why"),
    [
        ("mqtt --socket s --broker mqtt://127.0.0.1 --topic a/#/b", "no topic filter"),
        ("mqtt --socket s --broker tcp://127.0.0.1", "mqtts://HOST"),
        ("mqtt --socket s --broker mqtt://127.0.0.1 --password-file missing", "cannot read password_file"),
        ("ros2 --socket s", "cannot load ROS 2"),
    ],
)
def test_wrong_settings_get_one_line(words, why):
    result = run_gotl("bridge", *words.split())
    assert (result.returncode, result.stderr.count("\n")) == (78, 1)
    assert why in result.stderr


@pytest.mark.parametrize(("kind", "table"), [("mqtt", MqttConfig), ("ros2", BridgeConfig)])
def test_the_unit_verifies_and_its_example_loads(kind, table, tmp_path):
    assert load_bridge_config(table, DEPLOY / f"examples/bridge-{kind}.toml", {}).topics
    text = (DEPLOY / f"systemd/gotl-bridge-{kind}@.service").read_text()
    unit = tmp_path / f"gotl-bridge-{kind}@tank.service"
    unit.write_text(text.replace("/opt/gotl/bin/gotl", sys.executable))
    analyze = need("systemd-analyze", "apt install systemd")
    result = subprocess.run(
        [analyze, "verify", "--recursive-errors=no", unit], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout + result.stderr) == (0, "")
