"""The app socket's contract, on real daemons."""

import json
import socket
import threading
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.daemons import wait_for


def controller(receiver, *loops):
    app = receiver.app()
    app.write({"subscribe": loops, "status": True})
    app.until(role="receiver")
    return app


def test_values_arrive_bit_for_bit_and_a_newcomer_gets_the_last(pair):
    receiver, sensor = pair
    early, app = controller(receiver, 1), sensor.app()
    x = [0.1, -0.0, 5e-324, 1.7976931348623157e308, 3]
    assert app.ask({"loop": 1, "step": 12, "x": x}) == {"step": 12, "admitted": True, "reason": "policy"}
    assert app.ask({"loop": 1, "x": x})["step"] == 13
    app.ask({"loop": 2, "x": 1})
    first, second = early.sample(), early.sample()
    assert repr(first["x"]) == repr([float(each) for each in x])
    assert (first["step"], second["step"]) == (12, 13)
    late = receiver.app()
    assert late.until(loop=1)[-1]["step"] == 13
    for loops in ([2], [1], [1, 2]):
        late.write({"subscribe": loops})
    app.ask({"loop": 1, "step": 0, "x": x})
    assert [(line["run"], line["step"]) for line in late.until(loop=1)][-1] == (first["run"] + 1, 0)


BAD_LINES = {
    b"nonsense": "not JSON",
    b"": "not JSON",
    b"\xff\xfe": "not JSON",
    b"[" * 5000: "not JSON",
    b"[1]": "object",
    b'{"loop":3}': "x is missing",
    b'{"x":1}': "loop must be",
    b'{"loop":99,"x":1}': "loop must be",
    b'{"loop":[3],"x":1}': "loop must be",
    b'{"loop":3,"x":NaN}': "finite",
    b'{"loop":3,"x":[1e999]}': "finite",
    b'{"loop":3,"x":true}': "x must be",
    b'{"loop":3,"x":"1"}': "x must be",
    b'{"loop":3,"x":[]}': "x must be",
    b'{"loop":3,"x":[[1]]}': "x must be",
    b'{"loop":3,"x":[1,2]}': "2 components",
    b'{"loop":3,"x":%b}' % json.dumps([1] * 40).encode(): "1 to 12",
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
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3), st.lists, max_leaves=4
)
REQUESTS = st.dictionaries(st.sampled_from(["x", "step", "reference", "u", "subscribe"]), JSON)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(requests=st.lists(REQUESTS | st.binary().map(lambda line: line.replace(b"\n", b"")), max_size=20))
def test_fuzzed_lines_are_answered(pair, requests):
    listener, app = (daemon.app() for daemon in pair)
    for request in requests:
        line = request if isinstance(request, bytes) else {"loop": 4, **request}
        assert app.ask(line).keys() & {"error", "admitted", "role"}
        listener.write(line)
    listener.write({"status": True})
    listener.until(role="receiver")
    listener.close()
    app.close()


def test_an_app_that_writes_and_leaves_is_served(pair):
    receiver, sensor = pair
    listener, app = controller(receiver, 5), sensor.app()
    listener.socket.shutdown(socket.SHUT_WR)
    app.socket.sendall(b'{"loop":5,"x":1}\r\n' * 99 + b'{"loop":5,"x":2}')
    app.close()
    assert [line["step"] for line in listener.until(x=[2.0])] == list(range(100))


def test_a_back_to_back_app_loses_nothing(pair):
    receiver, sensor = pair
    listener, app, count = controller(receiver, 6), sensor.app(), 10_000
    writer = threading.Thread(target=app.socket.sendall, args=(b'{"loop":6,"x":1}\n' * count,))
    writer.start()
    steps = [line["step"] for line in listener.until(step=count - 1) if "x" in line]
    writer.join()
    assert [app.read()["step"] for _ in range(count)] == list(range(count))
    # A pause of the whole machine may cost samples, but then the daemons say so.
    paused = sensor.loop(6)["ack_timeouts"] or sensor.status()["stalls"] or receiver.status()["stalls"]
    assert steps == list(range(count)) or paused


def test_apps_that_never_read_hold_up_nobody_and_catch_up_on_the_newest(pair):
    receiver, sensor = pair
    frozen, deaf, count = controller(receiver, 7), sensor.app(), 35_000
    deaf.socket.sendall(b'{"loop":7,"x":1}\n' * count)
    wait_for(lambda: receiver.loop(7)["step"] == count - 1)
    healthy = controller(receiver, 8)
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
    assert controller(pair[0], 999).read() == {"loop": 999, "event": "stale"}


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
