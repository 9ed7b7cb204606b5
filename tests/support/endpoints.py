"""Senders and a receiver joined by a path that a test can bend, on virtual time."""

import heapq
import itertools
import random
from collections import Counter

from gotl_protocol.admission.loop import Loop
from gotl_protocol.codecs.floats import FLOAT64
from gotl_protocol.policies.rules import SendAll
from gotl_protocol.records.trace import Tap
from gotl_protocol.wire.frames import BadFrame, parse_header
from gotl_protocol.wire.keys import Key, Keyring
from gotl_protocol.wire.receiver import ReceiverEndpoint
from gotl_protocol.wire.sender import SenderEndpoint

KEY = Key(bytes(range(32)))
OTHER_KEY = Key(bytes(32))


class World:
    """`delays(frame, up)` gives the delay of each copy of a frame that arrives: none for a loss."""

    def __init__(self, seed=0, delay_ms=4.0):
        self.random = random.Random(seed)
        self.now_ms = 0.0
        self.delays = lambda frame, up: [delay_ms]
        self.sensor_clock = lambda now_ms: now_ms + 7e8
        self.senders = []
        self.up, self.down, self.arrivals, self.announced, self.events, self.rows = [], [], [], [], [], []
        self.bad = Counter()
        self._flying = []
        self._order = itertools.count()
        self.restart_receiver()

    def restart_receiver(self, keys=None):
        self.receiver = ReceiverEndpoint(
            keys or Keyring([KEY]),
            [FLOAT64],
            send=lambda frame, loop, peer: self._launch(frame, peer, False),
            deliver=self.arrivals.append,
            announce=lambda loop, live: self.announced.append((self.now_ms, live)),
            report=lambda event, **fields: self.events.append(("receiver", event, fields)),
            random_bytes=self.random.randbytes,
        )

    def sensor(self, loop=1, key=KEY, codec=FLOAT64, policy=None, **settings):
        sender = SenderEndpoint(
            loop,
            Loop(**settings),
            key=key,
            codec=codec,
            policy=policy or SendAll(),
            policy_name="test",
            send=lambda frame, replaceable: self._launch(frame, sender, True),
            report=lambda event, **fields: self.events.append(("sensor", event, fields)),
            tap=Tap([self.rows.append]),
            random_bytes=self.random.randbytes,
        )
        self.senders.append(sender)
        return sender

    def connected(self, **settings):
        sender = self.sensor(**settings)
        self.run(60)
        assert sender.state == "up"
        return sender

    def offer(self, sender, x, step=None):
        now_ms = self.sensor_clock(self.now_ms)
        answer = sender.offer(x if isinstance(x, list) else [float(x)], step, None, now_ms)
        sender.poll(now_ms)
        sender.account(now_ms)
        return answer

    def close(self, sender):
        sender.close(self.sensor_clock(self.now_ms))

    def stream(self, sender, count, period_ms=10):
        """Each sample's value is its step."""
        for _ in range(count):
            self.offer(sender, sender.step + 1)
            self.run(period_ms)

    def run(self, duration_ms):
        for _ in range(duration_ms):
            self.now_ms += 1
            while self._flying and self._flying[0][0] <= self.now_ms:
                self.inject(*heapq.heappop(self._flying)[2:])
            for sender in self.senders:
                sender.poll(self.sensor_clock(self.now_ms))
                if self.now_ms % 50 == 0:
                    sender.review(self.sensor_clock(self.now_ms))
            if self.now_ms % 50 == 0:
                self.receiver.review(self.now_ms)

    def inject(self, frame, sender, up):
        try:
            if up:
                self.receiver.on_frame(frame, sender, self.now_ms)
            elif sender in self.senders:
                kind, _, counter = parse_header(frame)
                sender.on_frame(frame, kind, counter, self.sensor_clock(self.now_ms))
        except BadFrame as error:
            self.bad[str(error)] += 1

    def steps(self):
        return [arrival.step for arrival in self.arrivals]

    def reported(self, event):
        return [(side, fields) for side, name, fields in self.events if name == event]

    def _launch(self, frame, sender, up):
        (self.up if up else self.down).append(frame)
        for delay_ms in self.delays(frame, up):
            heapq.heappush(self._flying, (self.now_ms + delay_ms, next(self._order), frame, sender, up))
        return True
