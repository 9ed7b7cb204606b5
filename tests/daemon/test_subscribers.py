"""Controllers that fall behind, on virtual time."""

import json
from collections import Counter

from gotl.apps.subscribers import Subscribers
from gotl_protocol.records.trace import Arrival


class Controller:
    """Stands in for a connection. While `unsent` is true its socket is full."""

    def __init__(self):
        self.unsent = False
        self.got = []

    def write(self, data):
        lines = map(json.loads, data.splitlines())
        self.got += [(line["loop"], line.get("event", line.get("step"))) for line in lines]


class Site:
    def __init__(self, loops):
        self.now_ms, self.counts, self.controller = 0.0, Counter(), Controller()
        self.subscribers = Subscribers(self.counts, lambda: self.now_ms)
        self.subscribers.add(self.controller)
        self.subscribers.subscribe(self.controller, loops)

    def run(self, steps):
        for loop in (1, 2):
            self.subscribers.announce(loop, True)
        for step in steps:
            self.now_ms += 10
            for loop in (1, 2):
                self.subscribers.deliver(Arrival(loop, 7, step, self.now_ms, [0.0], 1.0, 25))

    def drain(self):
        self.controller.unsent, self.controller.got = False, []
        self.subscribers.flush(self.controller)
        return self.controller.got


async def test_a_short_pause_loses_nothing():
    site = Site(frozenset([1]))
    site.controller.unsent = True
    site.run(range(50))
    assert site.drain() == [(1, step) for step in range(50)]
    assert not site.counts["samples_skipped"]


async def test_after_a_long_pause_it_goes_on_from_the_newest():
    site = Site(None)
    site.controller.unsent = True
    site.run(range(500))
    assert site.counts["samples_skipped"] == 1000
    site.drain()
    site.run([500])
    assert site.controller.got == [(1, 499), (2, 499), (1, 500), (2, 500)]
    assert site.counts["samples_skipped"] == 1000


async def test_a_loop_that_came_back_and_died_again_meanwhile_ends_as_stale():
    site = Site(frozenset([1]))
    site.run([0])
    site.subscribers.announce(1, False)
    site.controller.unsent = True
    site.run(range(1, 500))
    site.subscribers.announce(1, False)
    assert site.drain() == [(1, "live"), (1, 499), (1, "stale")]
