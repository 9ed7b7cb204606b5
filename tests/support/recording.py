"""Closed loops on a lossy channel, run by the daemon's own code, with every call and answer written down.

An event is its type, three bytes a, b and c, the time, two numbers m and n, and two vectors x and y:

    START     monitor, hold, longest silence; heartbeat, rate cap; low and high limits
    TAKE      admitted, reason, whether y is given; the sample and its reference
    POLL      kind of frame, asks for an ACK; its number, and the wait until the next
    ACK       the frame's number, and the bitmap
    DONE      on air
"""

import math
import random
import struct
from collections import Counter

import numpy as np

from gotl_models.network import channel as radio
from gotl_models.plants.dynamics import new_plant, step_plant
from gotl_protocol.admission import loop as core
from gotl_protocol.admission.guard import Guard
from gotl_protocol.admission.signal import set_reference
from gotl_protocol.control import receive
from gotl_protocol.decision import REASONS
from gotl_protocol.rng import reseed
from gotl_protocol.window import Seen, bitmap_before, is_new, mark_seen, on_ack

START, TAKE, POLL, ACK, DONE, NEW_PEER = range(6)
KINDS = ("no frame", "sample", "repeat", "keepalive")
CLOCK_START_US = 2**32 - 3_000_000  # the C's clock wraps three seconds into every run


class Sensor:
    def __init__(self, spec, policy, seed, seen_kinds, *, hold=True, max_rate_hz=math.inf, limits=None):
        self.spec, self.policy, self.seen_kinds = spec, policy.make(), seen_kinds
        self.plant, self.random = new_plant(spec), random.Random(seed)
        reseed(self.plant.rng, seed, 0)
        limits = limits or spec.limits or [(-math.inf, math.inf)] * spec.states
        low, high = np.float32(limits).T.tolist()
        guard = Guard(max_rate_hz=max_rate_hz, limit_count=spec.states, low=low, high=high)
        self.loop = core.Loop(monitor=spec.monitor, hold=hold, guard=guard)
        self.tick_us = self.wake_us = self.random.randrange(int(1000 * spec.period_ms))
        self.seen, self.carried, self.in_radio = Seen(), {}, 0
        self.events, self.format = bytearray(), struct.Struct(f"<4B3I{2 * spec.states}f")
        self.zeros = [0.0] * spec.states
        (rate,) = struct.unpack("I", struct.pack("f", max_rate_hz))
        heartbeat_us = round(1000 * self.loop.heartbeat_ms)
        self.note(START, 0, spec.monitor, hold, guard.max_silence, heartbeat_us, rate, low, high)

    def note(self, kind, now_us, a=0, b=0, c=0, m=0, n=0, x=None, y=None):
        clock = (CLOCK_START_US + now_us) % 2**32
        self.events += self.format.pack(kind, a, b, c, clock, m, n, *(x or self.zeros), *(y or self.zeros))

    def tick(self, now_us):
        spec, loop, now_ms = self.spec, self.loop, now_us / 1000
        step_plant(self.plant)
        self.tick_us += int(1000 * spec.period_ms) + self.random.randrange(-100, 100)
        if self.random.random() < 0.001:
            core.on_new_peer(loop)
            self.note(NEW_PEER, now_us)
        x, reference = np.float32(self.plant.measured[: spec.states]).tolist(), None
        if spec.set_point is not None and spec.set_point.told:
            reference = np.float32(self.plant.controller.reference[: spec.states]).tolist()
            set_reference(loop.signal, reference, spec.states)
        core.take_sample(loop, x, spec.states, now_ms)
        admitted, reason = core.settle(loop, self.policy.decide(loop, now_ms), now_ms)
        self.newest = self.plant.controller.step, x
        self.seen_kinds[REASONS[reason]] += 1
        self.note(TAKE, now_us, admitted, reason, reference is not None, x=x, y=reference)

    def poll(self, channel, index, now_us):
        kind, seq, ask = core.next_frame(self.loop, now_us / 1000)
        if kind != core.NO_FRAME:
            self.carried[seq] = self.newest if kind != core.KEEPALIVE else None
            size = 17 + 4 * self.spec.states
            self.in_radio += radio.submit(channel, now_us / 1000, index, True, size, seq << 32 | ask)
        wait_us = max(0, round(1000 * core.next_deadline_ms(self.loop)) - now_us)
        self.wake_us = min(self.tick_us, now_us + wait_us + 1)
        self.seen_kinds[KINDS[kind]] += 1
        self.note(POLL, now_us, kind, ask, m=seq % 2**16, n=wait_us)

    def hear(self, channel, event, now_us):
        """Return whether the sensor, and not its receiver, heard something."""
        out = channel.out
        seq, payload = divmod(out.token, 2**32)
        if event == radio.DONE and out.uplink:
            self.in_radio -= 1
            if self.in_radio == 0:
                core.on_done(self.loop, out.on_air, now_us / 1000)
                self.note(DONE, now_us, out.on_air)
            return True
        if event == radio.ARRIVED and not out.uplink:
            on_ack(self.loop.window, seq, payload, now_us / 1000)
            self.note(ACK, now_us, m=seq % 2**16, n=payload)
            return True
        if event == radio.ARRIVED and is_new(self.seen, seq):
            mark_seen(self.seen, seq)
            sample = self.carried.pop(seq)
            if sample and sample[0] > self.plant.controller.sample_step:
                receive(self.plant.controller, *sample)
            if payload:
                token = seq << 32 | bitmap_before(self.seen, seq)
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
