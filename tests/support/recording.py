"""Closed loops on a lossy channel, run by the daemon's own code, with every call and answer written down.

An event is its type, three bytes a, b and c, the time, two numbers m and n, and two vectors x and y:

    START     monitor, hold, may stretch; heartbeat, rate cap; low and high limits
    TAKE      admitted, reason, whether y is given; the sample and its reference
    POLL      kind of frame, asks for an ACK; its number, and the wait until the next
    ACK       the frame's number, and the bitmap
    DONE      on air
    NEW_PEER
"""

import math
import random
import struct
from collections import Counter

import numpy as np

from gotl_models.export.source import FRAME_KINDS
from gotl_models.network import channel as radio
from gotl_models.plants.dynamics import new_plant, step_plant
from gotl_protocol.admission.guard import DEFAULT_MAX_SILENCE, NEVER, Guard
from gotl_protocol.admission.loop import Loop, take_sample
from gotl_protocol.admission.signal import set_reference
from gotl_protocol.control import receive
from gotl_protocol.decision import REASONS, Decision
from gotl_protocol.path import packer as packing
from gotl_protocol.path import path as paths
from gotl_protocol.path import pricing
from gotl_protocol.path.seen import Seen, is_new, mark_seen
from gotl_protocol.policies.base import ranks
from gotl_protocol.rng import reseed
from gotl_protocol.wire.records import Writer
from gotl_protocol.wire.sizes import FRAME_BYTES

START, TAKE, POLL, ACK, DONE, NEW_PEER = range(6)
NO_FRAME, SAMPLE, REPEAT, KEEPALIVE = map(FRAME_KINDS.index, ("NO_FRAME", "SAMPLE", "REPEAT", "KEEPALIVE"))
CLOCK_START_US = 2**32 - 3_000_000  # the C's clock wraps three seconds into every run
TIMER_LATE_US = 100
# A hair fast. Otherwise the rounding of milliseconds would decide whether a timer that is due exactly fires.
MS_PER_US = 1e-3 * (1 + 1e-10)
MOST_STRETCH = 3


class Sensor:
    """A gateway with one loop on a contention radio."""

    def __init__(
        self,
        spec,
        policy,
        seed,
        seen_kinds,
        *,
        hold=True,
        max_rate_hz=math.inf,
        limits=None,
        heartbeat_ms=paths.DEFAULT_HEARTBEAT_MS,
        may_stretch=True,
        mishaps=0.0,
    ):
        """`mishaps`: the chance for each sample of a wild reading, and of a pause in the samples."""
        self.spec, self.policy, self.seen_kinds, self.mishaps = spec, policy.make(), seen_kinds, mishaps
        self.plant, self.random = new_plant(spec), random.Random(seed)
        reseed(self.plant.rng, seed, 0)
        limits = limits or spec.limits or [(-math.inf, math.inf)] * spec.states
        low, high = np.float32(limits).T.tolist()
        guard = Guard(
            True, max_rate_hz, NEVER if spec.monitor else DEFAULT_MAX_SILENCE, spec.states, low, high
        )
        self.loop = Loop(
            monitor=spec.monitor, ranked=ranks(self.policy), restates=not spec.monitor, guard=guard
        )
        self.path, self.writer = paths.Path(contended=True), Writer()
        self.path.radio.hold, self.path.budget.frames_per_ms = hold, max_rate_hz / 1000
        self.core = self.path, packing.Packer(), [self.loop]
        self.heartbeats_ms = heartbeat_ms, heartbeat_ms * (MOST_STRETCH if may_stretch else 1)
        self.tick_us = self.wake_us = self.random.randrange(int(1000 * spec.period_ms))
        self.seen, self.carried, self.in_radio = Seen(), {}, 0
        self.events, self.format = bytearray(), struct.Struct(f"<4B3I{2 * spec.states}f")
        self.zeros = [0.0] * spec.states
        (rate,) = struct.unpack("I", struct.pack("f", max_rate_hz))
        self.note(START, 0, spec.monitor, hold, may_stretch, round(1000 * heartbeat_ms), rate, low, high)

    def note(self, kind, now_us, a=0, b=0, c=0, m=0, n=0, x=None, y=None):
        clock = (CLOCK_START_US + now_us) % 2**32
        self.events += self.format.pack(kind, a, b, c, clock, m, n, *(x or self.zeros), *(y or self.zeros))

    def tick(self, now_us):
        spec, loop, path, now_ms = self.spec, self.loop, self.path, now_us * MS_PER_US
        step_plant(self.plant)
        self.tick_us += int(1000 * spec.period_ms) + self.random.randrange(-100, 100)
        measured, reference = list(self.plant.measured[: spec.states]), None
        if self.random.random() < self.mishaps:
            self.tick_us += self.random.randrange(1_000_000)
        if self.random.random() < self.mishaps:
            measured[0] = 65535.0
        x = np.float32(measured).tolist()
        if spec.set_point is not None and spec.set_point.told:
            reference = np.float32(self.plant.controller.reference[: spec.states]).tolist()
            set_reference(loop.signal, reference, spec.states)
        take_sample(loop, x, spec.states, self.plant.controller.step, now_ms)
        shortest_ms, longest_ms = self.heartbeats_ms
        path.heartbeat_ms = max(
            shortest_ms, min(loop.signal.period_ms, longest_ms), paths.least_heartbeat_ms(path)
        )
        decision = Decision(True)
        if pricing.needs_policy(path, loop):
            pricing.brief(path, loop)
            decision = self.policy.decide(loop, now_ms)
        reason = pricing.admit(*self.core, 0, decision, now_ms)
        self.newest = self.plant.controller.step, x
        self.seen_kinds[REASONS[reason]] += 1
        self.note(TAKE, now_us, loop.waiting, reason, reference is not None, x=x, y=reference)

    def poll(self, channel, index, now_us):
        (path, packer, loops), now_ms = self.core, now_us * MS_PER_US
        while pricing.next_fate(*self.core, now_ms) >= 0:
            pass
        pricing.review(*self.core, now_ms)
        packing.choose(*self.core, now_ms)
        packing.write_chosen(*self.core, self.writer, FRAME_BYTES, now_ms)
        kind, seq, ask, has_news = NO_FRAME, 0, False, packer.chosen > 0
        if has_news or now_ms >= paths.bare_at_ms(path, now_ms):
            is_fresh = self.loop.sent_tick < self.loop.admitted_tick == self.loop.signal.tick
            kind, size = (
                KEEPALIVE if not has_news else SAMPLE if is_fresh else REPEAT,
                17 + 4 * self.spec.states,
            )
            ask = packing.wants_ack(*self.core, size, now_ms) or (not has_news and paths.needs_probe(path))
            seq = paths.on_sent(path, size, has_news, ask, now_ms)
            packing.commit(packer, loops, seq, ask, now_ms)
            self.carried[seq] = self.newest if has_news else None
            self.in_radio += radio.submit(channel, now_ms, index, True, size, seq << 32 | ask)
        wait_us = max(0, round(1000 * (packing.next_due_ms(path, packer, now_ms) - now_ms)))
        self.wake_us = min(self.tick_us, now_us + wait_us + TIMER_LATE_US)
        self.seen_kinds[FRAME_KINDS[kind].lower()] += 1
        self.note(POLL, now_us, kind, ask, m=seq % 2**16, n=wait_us)
        if self.random.random() < 0.0005:
            pricing.resend(packer, loops, 0, now_ms)
            self.note(NEW_PEER, now_us)
            self.poll(channel, index, now_us)

    def hear(self, channel, event, now_us):
        """Return whether the sensor, and not its receiver, heard something."""
        out = channel.out
        seq, payload = divmod(out.token, 2**32)
        if event == radio.DONE and out.uplink:
            self.in_radio -= 1
            if self.in_radio == 0:
                paths.on_done(self.path, self.path.flight.next_seq - 1, out.on_air, now_us * MS_PER_US)
                self.note(DONE, now_us, out.on_air)
            return True
        if event == radio.ARRIVED and not out.uplink:
            paths.on_report(self.path, seq, payload, 0.0, 0.0, now_us * MS_PER_US)
            self.note(ACK, now_us, m=seq % 2**16, n=payload >> 1)
            return True
        if event == radio.ARRIVED and is_new(self.seen, seq):
            mark_seen(self.seen, seq, True, bool(payload), now_us * MS_PER_US)
            sample = self.carried.pop(seq)
            if sample and sample[0] > self.plant.controller.sample_step:
                receive(self.plant.controller, *sample)
            if payload:
                token = seq << 32 | self.seen.taken >> (self.seen.newest_seq - seq)
                radio.submit(channel, out.time_ms, out.loop, False, 17, token)
        return False


def record(spec, network, policy, loops, steps, seed, seen_kinds=None, **settings):
    """The events of `steps` samples or a few more, one loop's after another's."""
    seen_kinds = Counter() if seen_kinds is None else seen_kinds
    sensors = [Sensor(spec, policy, 100 * seed + i, seen_kinds, **settings) for i in range(loops)]
    channel = radio.new_channel(network, seed)
    while steps > 0:
        wakes = [sensor.wake_us for sensor in sensors]
        now_us = min(wakes)
        if 1000 * radio.next_event_ms(channel) < now_us:
            if (event := radio.advance(channel)) == radio.NOTHING:
                continue
            index, now_us = channel.out.loop, min(math.ceil(1000 * channel.out.time_ms), now_us)
            if not sensors[index].hear(channel, event, now_us):
                continue
        elif now_us >= sensors[index := wakes.index(now_us)].tick_us:
            sensors[index].tick(now_us)
            steps -= 1
        sensors[index].poll(channel, index, now_us)
    return b"".join(sensor.events for sensor in sensors)
