"""The app socket's contract, on real daemons."""

import socket
from contextlib import suppress

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from gotl_protocol.session.samples import GOALS
from support.daemons import wait_for


def test_values_arrive_bit_for_bit_and_a_newcomer_gets_the_last(pair):
    receiver, sensor = pair
    early, app = receiver.subscriber(1), sensor.app()
    x = [0.1, -0.0, 5e-324, 1.7976931348623157e308, 3]
    assert app.ask({"loop": 1, "step": 12, "x": x}) == {"step": 12, "admitted": True, "reason": "policy"}
    assert app.ask({"loop": 1, "x": x})["step"] == 13
    app.ask({"loop": 2, "x": 1})
    first, second = early.sample(), early.sample()
    assert repr(first["x"]) == repr(x)
    assert (first["step"], second["step"]) == (12, 13)
    late = receiver.app()
    assert late.until(loop=1, run=first["run"])[-1]["step"] == 13
    for loops in ([2], [1], [1, 2]):
        late.write({"subscribe": loops})
    app.ask({"loop": 1, "step": 0, "x": x})
    assert late.until(loop=1, step=0)[-1]["run"] == first["run"] + 1


BAD_LINES = {
    b"nonsense": "not JSON",
    b"": "not JSON",
    b"\xff\xfe": "not JSON",
    b"[" * 5000: "not JSON",
    b"[1]": "object",
    b'{"loop":3}': "x is missing",
    b'{"x":1}': "loop must be",
    b'{"loop":99,"x":1}': "loop must be",
    b'{"loop":[3],"x":1}': "must be a whole number",
    b'{"loop":3,"x":Infinity}': "finite",
    b'{"loop":3,"x":[NaN,-Infinity]}': "finite",
    b'{"loop":3,"x":18446744073709551616}': "64 bits",
    b'{"loop":"a","value":{"t":-9223372036854775809}}': "64 bits",
    b'{"loop":3,"x":[1e999]}': "finite",
    b'{"loop":3,"x":true}': "x must be",
    b'{"loop":3,"x":"1"}': "x must be",
    b'{"loop":3,"x":[]}': "x must be",
    b'{"loop":3,"x":[[1]]}': "x must be",
    b'{"loop":3,"x":[1,2]}': "2 components",
    b'{"loop":3,"x":1,"value":1}': "not both",
    b'{"loop":"","x":1}': "1 to 200 bytes",
    b'{"loop":"%b","x":1}' % ("é" * 101).encode(): "1 to 200 bytes",
    b'{"loop":"\\ud800","x":1}': "not JSON",
    b'{"loop":"a","value":%b}' % (b"[" * 33 + b"]" * 33): "over 32 levels",
    b'{"loop":3,"x":1,"goal":"win"}': "goal must be",
    b'{"loop":3,"x":1,"tolerance":-1}': "tolerance must be",
    b'{"loop":3,"x":1,"tolerance":[1,2]}': "tolerance is for 2",
    b'{"loop":3,"x":1,"priority":0}': "priority must be",
    b'{"loop":3,"x":1,"ignore":[1]}': "ignore must be",
    b'{"loop":3,"x":1,"time_ms":1.8e12}': "CLOCK_MONOTONIC",
    b'{"loop":3,"x":1,"to":"robot"}': "at the receiver",
    b'{"subscribe":[%b]}' % b",".join(b'"%d*"' % k for k in range(300)): "256 patterns",
    b'{"loop":3,"x":1,"step":-1}': "step must be",
    b'{"loop":3,"x":1,"step":1.5}': "step must be",
    b'{"loop":3,"x":1,"step":true}': "step must be",
    b'{"loop":3,"x":1,"step":18446744073709551615}': "step must be",
    b'{"loop":3,"x":1,"reference":[1,2]}': "reference has",
    b"9" * 5_000_000: "over the limit",
}


def test_a_bad_line_gets_one_error_and_changes_nothing(pair):
    app = pair[1].app()
    for step, (line, message) in enumerate(BAD_LINES.items()):
        assert app.ask({"loop": 3, "x": 1})["step"] == step
        assert message in app.ask(line)["error"]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)
FIELDS = "x value step reference u goal tolerance priority ignore periodic time_ms confirm from"
REQUESTS = st.fixed_dictionaries(
    {"loop": st.sampled_from([4, "fuzz"]) | JSON, "value": JSON}, optional={"goal": st.sampled_from(GOALS)}
) | st.dictionaries(st.sampled_from(FIELDS.split()), JSON, max_size=3).map(
    lambda fields: {"loop": 4, **fields}
)


@settings(derandomize=True, deadline=None, max_examples=40, database=None, phases=[Phase.generate])
@given(
    requests=st.lists(REQUESTS | st.binary().map(lambda line: line.replace(b"\n", b"")), max_size=20),
    wish=JSON,
)
def test_fuzzed_lines_are_answered(pair, requests, wish):
    listener, app = (daemon.app() for daemon in pair)
    for request in requests:
        app.write(request)
        while "confirmed" in (reply := app.read()):
            pass
        assert reply.keys() & {"error", "admitted"}
        listener.write(request if isinstance(request, bytes) else request | {"to": "fuzzed"})
        listener.write(request)
    for each in (listener, app):
        each.write({"subscribe": wish, "from": wish})
        each.write({"status": True})
        each.until(version=1)
        each.close()


def test_an_app_that_writes_and_leaves_is_served(pair):
    receiver, sensor = pair
    listener, app = receiver.subscriber(5), sensor.app()
    listener.socket.shutdown(socket.SHUT_WR)
    app.socket.sendall(b'{"loop":5,"x":1}\r\n' * 99 + b'{"loop":5,"x":2}')
    app.close()
    assert [line["step"] for line in listener.until(x=[2.0]) if "x" in line] == list(range(100))


def test_a_back_to_back_app_loses_nothing(pair):
    receiver, sensor = pair
    listener, app, steps, admitted = receiver.subscriber(6), sensor.app(), [], []
    for first in range(0, 3000, 20):
        app.socket.sendall(b'{"loop":6,"x":1}\n' * 20)
        admitted += [reply["step"] for reply in (app.read() for _ in range(20)) if reply["admitted"]]
        steps += [line["step"] for line in listener.until(step=first + 19) if "x" in line]
    # Only a pause of the whole machine may cost samples, and then the daemon says so.
    replaced = sensor.loop(6)["dropped"].get("replaced", 0)
    assert steps == sorted(set(steps)) and len(steps) + replaced == len(admitted) > 2700


def test_apps_that_never_read_hold_up_nobody_and_catch_up_on_the_newest(pair):
    receiver, sensor = pair
    frozen, deaf, count = receiver.subscriber(7), sensor.app(), 35_000
    deaf.socket.sendall(b'{"loop":7,"x":1}\n' * count)
    wait_for(lambda: receiver.loop(7)["step"] == count - 1)
    healthy = receiver.subscriber(8)
    sensor.app().ask({"loop": 8, "x": 8})
    assert healthy.sample()["x"] == [8.0]
    steps = [line["step"] for line in frozen.until(step=count - 1) if "x" in line]
    assert steps == sorted(set(steps))
    assert len(steps) < count / 2
    replies = 0
    while "error" not in (line := deaf.read()):
        replies += 1
    assert line["error"].startswith(f"{count - replies} replies were dropped")


def test_a_loop_that_was_never_heard_is_stale(pair):
    assert pair[0].subscriber(999).read() == {"loop": 999, "event": "stale", "cause": "never_heard"}


@pytest.mark.parametrize("side", [0, 1])
def test_idle_connections_lock_nobody_out(pair, side):
    daemon = pair[side]
    daemon.status()
    before = daemon.status()["apps"]["connected"]
    idle = []
    for _ in range(600):
        idle.append(socket.socket(socket.AF_UNIX))
        with suppress(ConnectionError):
            idle[-1].connect(str(daemon.socket))
    assert daemon.status()["apps"]["connected"] == 256
    for each in idle:
        each.close()
    wait_for(lambda: daemon.status()["apps"]["connected"] <= before)


def test_past_the_limits_of_a_gateway_an_app_is_refused_and_the_others_are_served(rig):
    sensor = rig.gateway("alone")
    app, event = sensor.app(), {"loop": "log", "goal": "event", "value": "x" * 60_000}
    wide = [app.ask({"loop": f"wide/{k}", "value": [0] * 20_000}) for k in range(14)]
    assert ["error" in reply for reply in wide] == [False] * 13 + [True]
    assert "262,144 fields" in wide[-1]["error"]
    errors = [app.ask(event).get("error") for _ in range(150)]
    assert errors[0] is None
    assert "queue of events is full" in errors[-1]
    assert app.ask({"loop": "narrow", "x": 1})["admitted"]
