"""Real gateways and a hub, joined by a path that a test can bend, on virtual time."""

import functools
import heapq
import itertools
import math
import random
from collections import Counter

import orjson

from gotl.policies import load_policy
from gotl_protocol.policies.base import NamedPolicy
from gotl_protocol.policies.rules import SendAll
from gotl_protocol.records.trace import Arrival, Tap
from gotl_protocol.session.events import Change, Notice, Receipt
from gotl_protocol.session.gateway import Gateway, Profile
from gotl_protocol.session.hub import Hub
from gotl_protocol.session.samples import Settings
from gotl_protocol.session.session import LinkTraits
from gotl_protocol.wire.frames import BadFrame
from gotl_protocol.wire.keys import Key, Keyring

KEY = Key(bytes(range(32)))
OTHER_KEY = Key(bytes(range(1, 33)))
ALL = NamedPolicy("all", SendAll)
REVIEW_MS = 20.0


@functools.cache
def default_policy():
    policy = load_policy("default")
    return NamedPolicy(policy.name, policy.make)


class End:
    """An endpoint, its clock, and all that it has given its host. Times are the world's."""

    def __init__(self, world, endpoint, offset_ms, drift):
        self.world, self.endpoint = world, endpoint
        self.offset_ms, self.drift = offset_ms, drift
        self.due_ms = world.now_ms
        self.frozen_until_ms = -math.inf
        self.running = True
        self.sent, self.arrivals, self.changes, self.receipts, self.notices, self.rows = (
            [],
            [],
            [],
            [],
            [],
            [],
        )
        self.on_event = lambda event: None
        self.bad = Counter()

    @property
    def now_ms(self):
        return self.offset_ms + self.world.now_ms * (1 + self.drift)

    def poll(self):
        due_ms = self.endpoint.poll(self.now_ms)
        self.due_ms = self.world.now_ms + max(due_ms - self.now_ms, 0.05)
        self.flush()

    def flush(self):
        out = self.endpoint.out
        frames, events, out.frames, out.events = out.frames, out.events, [], []
        lists = {Arrival: self.arrivals, Receipt: self.receipts, Notice: self.notices}
        for event in events:
            if type(event) is Change:
                self.changes.append((self.world.now_ms, *event))
            else:
                lists[type(event)].append(event)
            self.on_event(event)
        for frame in frames:
            self.sent.append((self.world.now_ms, frame.data))
            self.world.launch(self, frame)

    def offer(self, loop=1, app="app", poll=True, written_ms=None, **fields):
        """One line from an app. Its reply is complete after the next poll."""
        line = orjson.dumps(fields)
        intake = (
            self.endpoint.intake_for(fields["to"], loop, self.now_ms)
            if "to" in fields
            else self.endpoint.intake
        )
        written_ms = self.now_ms if written_ms is None else written_ms
        reply = intake.offer(
            intake.source_for(loop), orjson.loads(line), app, len(line), written_ms, self.now_ms
        )
        if poll:
            self.poll()
        return reply

    def hang_up(self, app="app"):
        self.endpoint.on_app_gone(app, self.now_ms)

    def close(self):
        self.endpoint.close(self.now_ms)
        self.flush()
        self.running = False

    def noticed(self, event):
        return [fields for name, fields in self.notices if name == event]

    def steps(self, loop=1):
        return [arrival.step for arrival in self.arrivals if arrival.loop == loop]

    def values(self, loop=1):
        return [a.value if a.x is None else a.x for a in self.arrivals if a.loop == loop]

    def cause(self, loop=1, gateway=None):
        return self.endpoint.slots[gateway, loop].cause


class World:
    """`delays(frame, up)` gives the delay of each copy of a frame that arrives: none for a loss.

    For a modelled channel, replace `launch`, and use `at` and `inject`.
    """

    def __init__(self, seed=0, delay_ms=4.0, link=None, keys=None):
        self.random = random.Random(seed)
        self.now_ms = 0.0
        self.link = link or LinkTraits()
        self.delays = lambda frame, up: [delay_ms]
        self.gateways = []
        self._calls = []
        self._order = itertools.count()
        self._review_ms = 0.0
        self.restart_hub(keys)

    def restart_hub(self, keys=None, **options):
        hub = Hub(keys or Keyring([KEY]), self.link, self.random.randbytes, **options)
        self.hub = End(self, hub, self.random.uniform(0, 1e9), 0.0)
        return self.hub

    def gateway(self, name="gw", loops=(), key=KEY, policy=ALL, drift=0.0, settings=None, **profile):
        """`policy` is a `NamedPolicy`, and `settings` are the other fields of each loop's `Settings`."""
        tap, own = Tap(), Settings(policy, **(settings or {}))
        profile = Profile(name, **{"claims_name": not loops} | profile)
        endpoint = Gateway(profile, key, self.link, lambda _: own, self.random.randbytes, tap)
        end = End(self, endpoint, self.random.uniform(0, 1e9), drift)
        tap.append(end.rows.append)
        for loop in loops:
            endpoint.intake.declare(loop, end.now_ms)
        self.gateways.append(end)
        return end

    def connected(self, **options):
        end = self.gateway(**options)
        self.run_until(lambda: end.endpoint.state == "up")
        return end

    def stream(self, end, count, period_ms=10, loop=1, **fields):
        """Each sample's x is its step."""
        for _ in range(count):
            source = end.endpoint.intake.sources.get(loop)
            end.offer(loop, x=[float(source.step + 1 if source else 0)], **fields)
            self.run(period_ms)

    def lose(self, share, delay_ms=4.0, jitter_ms=0.0):
        self.delays = lambda frame, up: (
            [delay_ms + jitter_ms * self.random.random()] * (self.random.random() >= share)
        )

    def line(self, kbit_s, delay_ms, jitter_ms=0.0, loss=0.0):
        """A queue of a second before a line of this rate on the way up, and loss and jitter both ways."""
        free_ms = 0.0

        def delays(frame, up):
            nonlocal free_ms
            if up and free_ms - self.now_ms < 1000:
                free_ms = max(free_ms, self.now_ms) + (len(frame) + 28) * 8 / kbit_s
            elif up:
                return []
            queue_ms = free_ms - self.now_ms if up else 0.0
            return [queue_ms + delay_ms + jitter_ms * self.random.random()] * (self.random.random() >= loss)

        self.delays = delays

    def run_until(self, condition, most_ms=10_000):
        began_ms = self.now_ms
        while not condition():
            assert self.now_ms - began_ms < most_ms, "it never happened"
            self.run(1)
        return self.now_ms - began_ms

    def run(self, duration_ms):
        end_ms = self.now_ms + duration_ms
        while True:
            ends = [end for end in (*self.gateways, self.hub) if end.running]
            first = min(ends, key=lambda end: max(end.due_ms, end.frozen_until_ms), default=None)
            due_ms = max(first.due_ms, first.frozen_until_ms) if first else math.inf
            call_ms = self._calls[0][0] if self._calls else math.inf
            next_ms = min(due_ms, call_ms, self._review_ms)
            if next_ms > end_ms:
                self.now_ms = end_ms
                return
            self.now_ms = max(self.now_ms, next_ms)
            if call_ms == next_ms:
                heapq.heappop(self._calls)[2]()
            elif due_ms == next_ms:
                first.poll()
            else:
                self._review_ms += REVIEW_MS
                for end in ends:
                    if self.now_ms > end.frozen_until_ms:
                        end.endpoint.review(end.now_ms, end.now_ms)
                        end.poll()

    def at(self, time_ms, call):
        heapq.heappush(self._calls, (time_ms, next(self._order), call))

    def launch(self, sender, frame):
        up = isinstance(sender.endpoint, Gateway)
        for delay_ms in self.delays(frame.data, up):
            self.at(self.now_ms + delay_ms, lambda: self.inject(frame.data, sender if up else frame.peer, up))

    def inject(self, data, gateway, up, waited_ms=0.0):
        """A frame from that gateway to the hub, or the other way."""
        end = self.hub if up else gateway
        if not (isinstance(end, End) and end.running):
            return
        if self.now_ms < end.frozen_until_ms:
            waited_ms += end.frozen_until_ms - self.now_ms
            self.at(end.frozen_until_ms, lambda: self.inject(data, gateway, up, waited_ms))
            return
        try:
            end.endpoint.on_frame(data, *([gateway] if up else []), end.now_ms, waited_ms)
        except BadFrame as error:
            end.bad[str(error)] += 1
        end.poll()
