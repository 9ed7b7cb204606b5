"""What a client hands over and which loops it trusts, on virtual time; and how it writes samples."""

import datetime
import json
import math
import pickle

import numpy as np
import pytest

import gotl
from gotl.client.inbox import MAX_UNREAD, Mailbox
from gotl.client.lines import encode, fill


def inbox_with(*lines):
    inbox = Mailbox()
    inbox.begin(0)
    for line in ({"pulse": 0}, *lines):
        inbox.take([line], 100, line.get("time_ms", line.get("pulse", 0)))
    return inbox


def sample(step, time_ms=0, loop="a", **more):
    return {"loop": loop, "run": 1, "step": step, "value": step, "age_ms": 5, "time_ms": time_ms, **more}


def command(step, time_ms=0, **more):
    return sample(step, time_ms, max_age_ms=300, **more)


def unread(inbox, now_ms):
    return list(iter(lambda: inbox.next(now_ms), None))


STALE, LIVE = {"loop": "a", "event": "stale", "cause": "link"}, {"loop": "a", "event": "live"}


def test_samples_and_events_are_the_tuples_that_they_were():
    got, event = unread(inbox_with(sample(3, **{"from": "r7"}), STALE), 10)
    loop, run, step, x, age_ms = got
    assert (loop, run, step, x, age_ms, got.value, got.gateway) == ("a", 1, 3, None, 15, 3, "r7")
    assert (event, event.cause) == (gotl.Event("a", "stale"), "link")
    assert pickle.loads(pickle.dumps(got)).gateway == "r7"
    made = gotl.Sample(loop=1, run=2, step=3, x=[4.0], age_ms=5.0)
    assert (made.value, made.gateway, made._replace(step=9).step) == ([4.0], None, 9)
    assert repr(made) == "Sample(loop=1, run=2, step=3, x=[4.0], age_ms=5.0)"


def test_only_live_ends_stale():
    assert inbox_with(sample(0), STALE, sample(1)).is_stale("a", None, 0)
    assert inbox_with(STALE, sample(1)).current("a", None, 0) is None
    assert inbox_with(STALE, LIVE).is_stale("a", None, 0)
    assert inbox_with(sample(0), STALE, LIVE).current("a", None, 0).step == 0


def test_nothing_is_trusted_before_the_pulse_that_ends_a_greeting():
    inbox = Mailbox()
    inbox.begin(0)
    for now_ms in (0, 9000):  # on connecting, and after the socket has lain full
        inbox.take([sample(1, now_ms)], 100, now_ms)
        assert inbox.is_stale("a", None, now_ms)
        inbox.take([{"pulse": now_ms}], 20, now_ms)
        assert not inbox.is_stale("a", None, now_ms)


def test_is_stale_speaks_of_the_sample_that_latest_has_just_given():
    inbox = inbox_with(sample(0), STALE)
    assert inbox.latest("a", None, 500).step == 0
    for line in (LIVE, sample(1, 500)):
        inbox.take([line], 100, 500)
    assert [inbox.is_stale("a", None, 501), inbox.is_stale("a", None, 501)] == [True, False]


def test_a_daemon_without_a_pulse_makes_its_loops_stale():
    inbox = inbox_with(sample(0), {"pulse": 4000})
    unread(inbox, 4000)
    inbox.on_silence(4999)
    assert (inbox.is_stale("a", None, 4999), unread(inbox, 4999)) == (False, [])
    inbox.on_silence(5001)
    assert inbox.is_stale("a", None, 5001)
    assert [(each.event, each.cause) for each in unread(inbox, 5001)] == [("stale", "daemon")]
    inbox.take([{"pulse": 4200}], 20, 9000)  # written before it froze
    assert (inbox.is_stale("a", None, 9000), unread(inbox, 9000)) == (True, [])
    inbox.take([{"pulse": 9000}], 20, 9000)
    assert (inbox.is_stale("a", None, 9000), unread(inbox, 9000)) == (False, [("a", "live")])


def test_a_command_that_grew_old_unread_is_never_handed_over():
    inbox = inbox_with(command(0), command(0, loop="stop", goal="event"))
    assert (inbox.latest("a", None, 400), inbox.is_stale("a", None, 400)) == (None, True)
    assert (unread(inbox, 400), inbox.skipped) == ([("stop", "expired")], 2)


def test_a_command_is_current_while_fresh_the_latest_until_an_outage_and_a_stop_beyond_it():
    inbox = inbox_with(command(0), command(0, loop="stop", goal="event"), {"pulse": 800})
    assert (inbox.current("a", None, 100).step, inbox.current("a", None, 900)) == (0, None)
    assert inbox.latest("a", None, 900).step == inbox.current("a", None, 900, math.inf).step == 0
    assert inbox.latest("stop", None, 100).is_event
    for line in (STALE, LIVE, STALE | {"loop": "stop"}):
        inbox.take([line], 100, 900)
    assert (inbox.latest("a", None, 900), inbox.latest("stop", None, 900).step) == (None, 0)


def test_events_outlast_the_samples_around_them_and_a_loss_is_reported():
    inbox = inbox_with(sample(0, loop="stop", goal="event"), STALE, *map(sample, range(MAX_UNREAD + 5)))
    got = unread(inbox, 0)
    assert (got[0].loop, got[1], got[2].step, len(got)) == ("stop", ("a", "stale"), 5, MAX_UNREAD + 2)
    for step in range(2000):
        inbox.take([sample(step, goal="event")], 2**16, 0)
    with pytest.raises(gotl.Refused, match="976 events were dropped"):
        inbox.next(0)
    assert [each.step for each in unread(inbox, 0)] == list(range(976, 2000))


def test_two_gateways_loops_are_never_mixed():
    inbox = inbox_with(sample(1, **{"from": "r1"}), sample(2, **{"from": "r2"}), STALE | {"from": "r1"})
    assert (inbox.current("a", "r1", 0), inbox.current("a", "r2", 0).step) == (None, 2)
    with pytest.raises(gotl.Refused, match="say which"):
        inbox.latest("a", None, 0)


@pytest.mark.parametrize(
    ("given", "written"),
    [
        ({"x": (1, True, math.nan, None, 2**53 + 1)}, {"x": [1.0, 1.0, None, None, 2**53 + 1]}),
        ({"x": np.array([[2**62 + 1]]), "step": None}, {"x": [2**62 + 1]}),
        ({"x": None}, {"x": [None]}),
        ({"value": None, "ignore": "stamp"}, {"value": None, "ignore": ["stamp"]}),
        ({"value": {"a": np.float32([0.1, np.nan])}}, {"value": {"a": [float(np.float32(0.1)), None]}}),
    ],
)
def test_a_sample_is_written_exactly(given, written):
    assert repr(json.loads(encode([fill({}, given)]))) == repr(written)


@pytest.mark.parametrize(
    ("given", "why"),
    [
        ({"x": "15"}, "x takes numbers, not the str '15'; send anything else as value="),
        ({"x": [[1, 2]]}, "not the list"),
        ({"x": {"a": 1}}, "not the dict"),
        ({"x": [math.inf]}, "x must be finite"),
        ({"value": {"a": [np.array([-np.inf])]}}, "value must be finite"),
        ({"value": 1, "tolerance": math.inf}, "tolerance must be finite"),
        ({"value": 2**64}, "64-bit"),
        ({"value": b"raw"}, "holds a bytes"),
        ({"value": datetime.date(2020, 1, 1)}, "holds a date"),
        ({"value": "a" * 2**16}, "the limit is 65536"),
    ],
)
def test_what_would_not_arrive_as_given_is_refused(given, why):
    with pytest.raises(gotl.Refused, match=why):
        encode([fill({}, given)])


def test_a_misspelt_field_is_an_error():
    with pytest.raises(TypeError, match="tolerence"):
        fill({}, {"x": 1, "tolerence": 0.1})
