"""The soak's checks can fail: each broken promise is counted under its own name, and only there."""

import pytest

from gotl_models.lab.background import Background
from gotl_models.lab.latency.ledger import ALARM, SPEED, STOP, Ledger, value_of
from support.daemons import wait_for


def sample(loop, step, took_ms=5.0, **changes):
    line = {"loop": loop, "step": step, "value": value_of(step, 100.0), "age_ms": took_ms}
    return line | {"time_ms": 100.0 + took_ms, **changes}


def receipt(loop, step, reason=None):
    return {"loop": loop, "step": step, "confirmed": reason is None, "reason": reason}


SOUND = {
    "alarm 1": [sample(ALARM, 1)],
    "alarm 2": [sample(ALARM, 2)],
    "receipts": [receipt(ALARM, 1), receipt(ALARM, 2)],
    "first state": [sample("visit", 1)],
    "second state": [sample("visit", 2)],
    "newest": [sample("visit", 3)],
    "gone": [{"loop": "visit", "event": "stale"}],
    "stop 1": [sample(STOP, 1), receipt(STOP, 1)],
    "stop 2": [receipt(STOP, 2), sample(STOP, 2)],
    "stop 3": [receipt(STOP, 3, "expired")],
    "speed": [sample(SPEED, 1)],
}


def wrong_with(changes):
    ledger = Ledger(max_delay_ms=1000)
    for loop, steps in {ALARM: (1, 2), "visit": (0, 1, 2, 3), STOP: (1, 2, 3), SPEED: (1,)}.items():
        for step in steps:
            ledger.on_write(loop, step, 100.0)
    ledger.on_leave("visit", 3, 100.0)
    for lines in (SOUND | changes).values():
        for line in lines:
            ledger.on_receipt(line, 100.0) if "confirmed" in line else ledger.on_delivery(line)
    ledger.close_books(100.0)
    return dict(ledger.wrong)


def test_kept_promises_count_as_nothing():
    assert wrong_with({}) == {}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("lost_event", {"alarm 1": []}),
        ("repeated", {"alarm 1": [sample(ALARM, 1)] * 2}),
        ("reordered", {"alarm 1": [sample(ALARM, 2)], "alarm 2": [sample(ALARM, 1)]}),
        ("old", {"alarm 1": [sample(ALARM, 1, 500.0, age_ms=5.0)]}),
        ("corrupt", {"newest": [sample("visit", 3, value=value_of(3, 100.0) | {"mode": "m0"})]}),
        ("no_receipt", {"receipts": [receipt(ALARM, 1)]}),
        ("repeated_receipt", {"stop 3": [receipt(STOP, 3, "expired")] * 2}),
        ("unconfirmed_event", {"receipts": [receipt(ALARM, 1), receipt(ALARM, 2, "unanswered")]}),
        ("lost_state", {"first state": []}),
        ("lost_newest", {"newest": []}),
        ("never_stale", {"gone": [*SOUND["gone"], {"loop": "visit", "event": "live"}]}),
        ("lost_command", {"stop 2": [receipt(STOP, 2)]}),
        ("late_command", {"speed": [sample(SPEED, 1, 1500.0)]}),
        ("expired_but_delivered", {"stop 3": [receipt(STOP, 3, "expired"), sample(STOP, 3)]}),
        ("expired_but_delivered", {"stop 3": [sample(STOP, 3), receipt(STOP, 3, "expired")]}),
        ("no_commands", {"speed": [], **{f"stop {n}": [receipt(STOP, n, "unanswered")] for n in (1, 2)}}),
    ],
)
def test_a_broken_promise_is_named(name, changes):
    assert wrong_with(changes) == {name: 1}


def test_an_observer_that_dies_does_not_pass():
    class Broken(Background):
        turns = 0

        def _turn(self):
            self.turns += 1
            raise KeyError("step")

    with pytest.raises(KeyError), Broken() as broken:
        wait_for(lambda: broken.turns)
