"""Apps that fall behind or come late, on virtual time."""

import json
from collections import Counter

import pytest

from gotl.apps import subscribers
from gotl.apps.subscribers import Subscribers
from gotl_protocol.records.trace import Arrival
from gotl_protocol.session.events import Notice, Output
from gotl_protocol.session.slots import Slots


class Controller:
    """Stands in for a connection. While `unsent` is true its socket is full."""

    def __init__(self):
        self.unsent = self.listens = self.has_spoken = self.deaf = False
        self.got = []

    def write(self, data):
        lines = map(json.loads, data.splitlines())
        self.got += [(line["loop"], line.get("event", line.get("step", line.get("error")))) for line in lines]


class Site:
    def __init__(self):
        self.now_ms, self.counts, self.out = 0.0, Counter(), Output()
        self.slots = Slots(self.out)
        self.subscribers = Subscribers(self.counts, self.slots)

    def join(self, loops, full=False):
        controller = Controller()
        controller.unsent = full
        self.subscribers.subscribe(controller, {"subscribe": loops})
        return controller

    def mark(self, loop, cause):
        self.slots.mark(self.slots.open((None, loop)), cause)
        self.wait(0)

    def run(self, steps, loops=(1, 2), **fields):
        for step in steps:
            for loop in loops:
                self.mark(loop, None)
                self.slots.deliver(
                    self.slots[None, loop], Arrival(loop, 7, step, self.now_ms, None, 1.0, 25, **fields)
                )
            self.wait(10)

    def wait(self, duration_ms):
        events, self.out.events = self.out.events, []
        self.subscribers.take(event for event in events if not isinstance(event, Notice))
        self.now_ms += duration_ms
        self.subscribers.review(self.now_ms)

    def drain(self, controller):
        controller.unsent, controller.got = False, []
        self.subscribers.on_drained(controller)
        return controller.got


@pytest.fixture
def site(monkeypatch):
    site = Site()
    monkeypatch.setattr(subscribers, "clock_ms", lambda: site.now_ms)
    return site


async def test_a_short_pause_loses_nothing(site):
    controller = site.join([1], full=True)
    site.run(range(50))
    assert site.drain(controller) == [(1, step) for step in range(50)]
    assert not site.counts["samples_skipped"]


async def test_after_a_long_pause_it_goes_on_from_the_newest(site):
    controller = site.join(None, full=True)
    site.run(range(500))
    assert site.counts["samples_skipped"] == 1000
    site.drain(controller)
    site.run([500])
    assert controller.got == [(1, 499), (2, 499), (1, 500), (2, 500)]
    assert site.counts["samples_skipped"] == 1000


async def test_a_loop_that_came_back_and_died_again_meanwhile_ends_as_stale(site):
    controller = site.join([1])
    site.run([0])
    site.mark(1, "link")
    controller.unsent = True
    site.run(range(1, 500))
    site.mark(1, "app_gone")
    *_, newest, state = site.drain(controller)
    assert (newest, state) == ((1, 499), (1, "stale"))
    assert (1, "live") not in controller.got


async def test_a_long_pause_loses_no_event(site):
    controller = site.join(None, full=True)
    site.run(range(500), [1], is_event=True)
    assert site.drain(controller) == [(1, step) for step in range(500)]


async def test_events_are_kept_for_the_first_app_that_wants_them_and_never_replayed(site):
    passer_by = Controller()
    site.subscribers.add(passer_by)
    site.run(range(3), is_event=True)
    site.subscribers.subscribe(passer_by, {"subscribe": []})
    site.subscribers.remove(passer_by)
    assert site.join([2]).got == [(2, 0), (2, 1), (2, 2)]
    assert site.join(None).got == [(1, 0), (1, 1), (1, 2)]
    assert site.join(None).got == passer_by.got == []


async def test_the_events_of_a_frozen_app_go_to_its_replacement(site):
    frozen = site.join([1], full=True)
    site.run(range(3), [1], is_event=True)
    assert site.join([1]).got == [(1, 0), (1, 1), (1, 2)]
    site.subscribers.remove(frozen)
    assert site.join([1]).got == []


async def test_kept_events_are_bounded_in_bytes_and_a_slow_app_hears_of_those_dropped(site):
    slow = site.join([1], full=True)
    site.run(range(400), [1], is_event=True, value="x" * 60_000)
    site.wait(2000)
    (_, error), *events = site.drain(slow)
    assert 250 < len(events) < 280
    assert events[-1] == (1, 399)
    assert error.startswith(f"{400 - len(events)} events were dropped")
    assert site.counts["events_dropped"] == 400 - len(events)


@pytest.mark.parametrize("is_event", [False, True])
async def test_an_old_command_comes_neither_from_a_backlog_nor_in_a_greeting(site, is_event):
    site.subscribers.max_age_ms = 300
    slow = site.join([1], full=True)
    site.run([0], [1], is_event=is_event)
    site.wait(200)
    site.run([1], [1], is_event=is_event)
    site.wait(200)
    assert site.drain(slow) == [(1, 1)]
    site.wait(200)
    assert site.join([1]).got == []
    assert site.counts["events_dropped"] == is_event


async def test_a_named_loop_that_was_never_heard_is_told_live(site):
    controller = site.join(["odom"])
    site.mark("odom", "never_heard")
    site.slots.mark(site.slots.open(("robot7", "odom")), None)
    site.wait(0)
    assert controller.got == [("odom", "stale"), ("odom", "live")]


async def test_a_sample_that_a_greeting_overtakes_comes_once(site):
    site.mark(1, None)
    site.slots.deliver(site.slots[None, 1], Arrival(1, 7, 3, site.now_ms, None, 1.0, 25))
    controller = site.join([1])
    site.wait(10)
    assert controller.got == [(1, 3)]
