"""Random schedules of faults, thrown at real endpoints, with every promise checked against the true times.

`GOTL_SCHEDULES=10000 pytest tests/protocol/session/test_promises.py` runs more of them.
"""

import math
import os
import random

import pytest

from gotl_protocol.records.trace import Arrival
from gotl_protocol.session.clock import MOST_CREDIT_MS, FarClock
from gotl_protocol.session.events import Change
from gotl_protocol.session.samples import SampleError
from support.endpoints import World, default_policy

SCHEDULES = int(os.environ.get("GOTL_SCHEDULES", 240))
BATCH = 40
PERIOD_MS = 100.0
MAX_DELAY_MS = 1000.0
ON_CHANGE = {"tolerance": {"level": 0.1}, "ignore": ["tick"], "periodic": False}
# The last sample may have waited for a second, and been as late again. Then come the 20 periods and a half in
# which the next is promised, and five heartbeats.
STALE_WITHIN_MS = 6500.0
FAULTS = ("loss", "blackout", "one_way", "queue", "slow_line", "route", "freeze", "restart", "hang", "flood")


class Schedule:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.world = world = World(seed)
        self.base_ms = {up: rng.choice([0.3, 5, 20, 150]) for up in (True, False)}
        self.allowed_ms = self.usual_ms = 20 + sum(self.base_ms.values()) / 2
        self.loss, self.extra_ms, self.free_ms = ({True: 0.0, False: 0.0} for _ in range(3))
        self.ms_per_byte = self.jitter_ms = 0.0
        self.hung = self.flooding = False
        self.written_ms, self.numbers, self.trusted, self.fresh_ms = {}, {}, {}, {}
        self.receipts, self.delivered = {}, set()
        self.tags, self.tag_copy = {}, None  # an on-change signal, by the tick of writing
        self.waiting = {True: [], False: []}
        world.delays = self.delays
        self.watch(world.hub)
        self.start_gateway()

    def start_gateway(self):
        drift = self.rng.uniform(-200e-6, 200e-6)
        self.gateway = self.world.gateway(policy=default_policy(), accept=["*"], drift=drift)
        self.watch(self.gateway)

    def watch(self, end):
        end.on_event = self.check
        for loop in ("up", "alarm", "tag") if end is self.world.hub else ("down", "stop"):
            self.trusted[loop] = False

    def delays(self, frame, up):
        now_ms = self.world.now_ms
        if self.rng.random() < self.loss[up]:
            return []
        self.free_ms[up] = max(self.free_ms[up], now_ms) + self.ms_per_byte * (len(frame) + 28) * up
        delay_ms = self.free_ms[up] - now_ms + self.base_ms[up] + self.extra_ms[up]
        return [delay_ms + self.jitter_ms * self.rng.random() for _ in range(1 + (self.rng.random() < 0.02))]

    def check(self, event):
        now_ms = self.world.now_ms
        if type(event) is Change and event.key[1] in self.trusted:
            self.trusted[event.key[1]] = event.cause is None
        if type(event) is not Arrival or event.loop not in self.trusted:
            return
        number = event.value if event.x is None else event.x[0]
        if event.loop == "tag":
            number, self.tag_copy = number["tick"], number
            assert self.is_near(self.tags[number]), "a value is wrong"
        true_age_ms = now_ms - self.written_ms[event.loop, number]
        assert event.age_ms >= true_age_ms - self.allowed_ms, "an age is understated"
        assert number > self.numbers.get(event.loop, -1) or not event.is_event, (
            "an event is repeated or overtaken"
        )
        if event.loop in ("down", "stop"):
            assert true_age_ms <= MAX_DELAY_MS + self.allowed_ms, "an old command is delivered"
        self.numbers[event.loop] = number
        self.fresh_ms[event.loop] = now_ms - true_age_ms
        self.delivered.add((event.loop, number))

    def is_near(self, tag):
        copy = self.tag_copy
        return copy is not None and copy["mode"] == tag["mode"] and abs(copy["level"] - tag["level"]) <= 0.1

    def write(self, tick):
        """The apps. Their lines wait in the socket while a daemon is frozen."""
        world = self.world
        for up, end in ((True, self.gateway), (False, world.hub)):
            lines = [("up" if up else "down", {"x": [tick]})] * (not self.hung)
            if tick % 3 == 0:
                lines.append(("alarm" if up else "stop", {"value": tick, "goal": "event", "confirm": True}))
            if up and (self.rng.random() < 0.1 or self.gateway.endpoint.intake.sources.get("tag") is None):
                self.tags[tick] = {
                    "tick": tick,
                    "level": self.rng.gauss(0, 3),
                    "mode": self.rng.random() < 0.3,
                }
                lines.append(("tag", {"value": self.tags[tick], **ON_CHANGE}))
            for loop, _ in lines:
                self.written_ms[loop, tick] = world.now_ms
            lines += [(f"n{i}", {"x": [self.rng.random()]}) for i in range(30 * (self.flooding and up))]
            self.waiting[up] += [(loop, fields, end.now_ms) for loop, fields in lines]
            if world.now_ms < end.frozen_until_ms:
                continue
            for loop, fields, written_ms in self.waiting[up]:
                try:
                    reply = end.offer(
                        loop, poll=False, written_ms=written_ms, **fields, **({} if up else {"to": "gw"})
                    )
                except SampleError:
                    assert not up
                else:
                    self.receipts[end, loop, reply["step"]] = fields.get("value")
            self.waiting[up].clear()
            end.poll()

    def begin(self, fault):
        rng, world, way = self.rng, self.world, self.rng.random() < 0.5
        if fault == "loss":
            self.loss, self.jitter_ms = dict.fromkeys(self.loss, rng.uniform(0.1, 0.6)), rng.choice([0, 300])
        elif fault in ("blackout", "one_way"):
            self.loss = {up: float(fault == "blackout" or up == way) for up in self.loss}
        elif fault in ("queue", "route"):
            self.extra_ms[way] = (
                rng.choice([1500, 3000, 10_000, 20_000]) if fault == "queue" else rng.uniform(0, 400)
            )
        elif fault == "slow_line":
            self.ms_per_byte = rng.choice([0.3, 1, 5])
        elif fault == "freeze":
            (self.gateway if way else world.hub).frozen_until_ms = world.now_ms + rng.choice([50, 600, 4000])
        elif fault == "restart":
            end = self.gateway if way else world.hub
            end.close() if rng.random() < 0.5 and world.now_ms > end.frozen_until_ms else None
            end.running = False
            self.waiting[way].clear()
            # A daemon that starts behind a queue has yet to meet the path's least round trip.
            self.allowed_ms = max(self.usual_ms, 20 + MOST_CREDIT_MS)
            self.start_gateway() if way else self.watch(world.restart_hub())
        self.hung |= fault == "hang"
        self.flooding |= fault == "flood"

    def mend(self):
        self.loss, self.extra_ms = dict.fromkeys(self.loss, 0.0), dict.fromkeys(self.loss, 0.0)
        self.ms_per_byte = self.jitter_ms = 0.0
        self.hung = self.flooding = False

    def play(self, ticks, tick=0):
        world = self.world
        for number in range(tick, tick + ticks):
            self.write(number)
            world.run(PERIOD_MS)
            for loop, end in (("up", world.hub), ("down", self.gateway)):
                # A frozen daemon can tell nobody. Its clients miss its pulse.
                if self.trusted[loop] and world.now_ms > end.frozen_until_ms + 2 * PERIOD_MS:
                    silent_ms = world.now_ms - self.fresh_ms.get(loop, -math.inf)
                    assert silent_ms < STALE_WITHIN_MS, f"{loop} is live without fresh samples"
            if self.trusted["tag"] and world.now_ms > world.hub.frozen_until_ms + 2 * PERIOD_MS:
                recent = [
                    tag for at, tag in self.tags.items() if at * PERIOD_MS > world.now_ms - STALE_WITHIN_MS
                ]
                older = [
                    tag for at, tag in self.tags.items() if at * PERIOD_MS <= world.now_ms - STALE_WITHIN_MS
                ]
                assert any(map(self.is_near, older[-1:] + recent)), "tag is live with an old value"
        return tick + ticks

    def is_current(self, loop, tick):
        return (
            self.is_near(self.tags[max(self.tags)])
            if loop == "tag"
            else self.numbers.get(loop, -9) >= tick - 6
        )

    def run(self):
        rng, world = self.rng, self.world
        tick = self.play(15)
        for _ in range(3):
            for fault in rng.sample(FAULTS, rng.choice([1, 1, 2, 3])):
                self.begin(fault)
            tick = self.play(rng.choice([3, 15, 50]), tick)
            if rng.random() < 0.7:
                self.mend()
                tick = self.play(rng.choice([2, 10]), tick)
        self.mend()
        calm_ms = max(
            *self.free_ms.values(), world.now_ms, self.gateway.frozen_until_ms, world.hub.frozen_until_ms
        )
        while not all(self.trusted[loop] and self.is_current(loop, tick) for loop in self.trusted):
            assert world.now_ms < calm_ms + 20_000, f"it has not recovered: {self.trusted}"
            tick = self.play(3, tick)
        for end in (self.gateway, world.hub):
            for receipt in end.receipts:
                number = self.receipts[end, receipt.key[1], receipt.step]
                arrived = (receipt.key[1], number) in self.delivered
                assert (
                    number is None or receipt.failure == "unanswered" or arrived == (receipt.failure is None)
                )
        told = {receipt.step for receipt in self.gateway.receipts}
        assert told >= set(range(max(told, default=0))), "an event has no receipt"


@pytest.mark.parametrize("first", range(0, SCHEDULES, BATCH))
def test_ages_staleness_and_receipts_are_true_under_any_faults(first):
    for seed in range(first, first + BATCH):
        try:
            Schedule(seed).run()
        except AssertionError as error:
            raise AssertionError(f"schedule {seed}: {error}") from error


def test_the_schedules_notice_an_understated_age(monkeypatch):
    read = FarClock.read
    monkeypatch.setattr(FarClock, "read", lambda self, now_ms: read(self, now_ms) + 200)
    with pytest.raises(AssertionError, match="understated"):
        for seed in range(BATCH):
            Schedule(seed).run()
