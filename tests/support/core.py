"""The flat core of one gateway in plain Python, on virtual time, over a link that a test can bend."""

import heapq
import itertools
import math

from gotl_protocol.admission.loop import Loop, take_sample
from gotl_protocol.decision import REASONS, Decision
from gotl_protocol.path import packer as packing
from gotl_protocol.path import path as paths
from gotl_protocol.path import pricing
from gotl_protocol.path.seen import Seen, is_new, mark_seen
from gotl_protocol.wire.records import Writer, size_bits
from gotl_protocol.wire.sizes import FRAME_BYTES

DROP, ADMIT = Decision(False), Decision(True)


class Core:
    """`delay(seq)` gives a frame's time to the far end, or None for a loss. A report takes `back_ms`."""

    def __init__(self, *loops, delay_ms=1.0, **path):
        self.loops = list(loops) or [Loop(restates=True)]
        self.loop = self.loops[0]
        self.path, self.packer = paths.Path(last_frame_ms=0.0, **path), packing.Packer()
        self.delay, self.back_ms = lambda seq: delay_ms, delay_ms
        self.now_ms = 0.0
        self.frames = []  # time, whether it asked, and the values of each loop in it
        self.arrivals = []  # time, loop, step, values
        self.reports_under_way = 0
        self._writer, self._seen, self._calls, self._order = Writer(), Seen(), [], itertools.count()
        self._due_ms = math.inf

    def offer(self, x, policy=ADMIT, index=0, poll=True):
        """`policy` is a decision, or something that decides. Returns whether `x` is admitted, and why."""
        loop, x = self.loops[index], x if isinstance(x, list) else [x]
        take_sample(loop, x, len(x), loop.signal.step + 1, self.now_ms)
        decision = ADMIT
        if pricing.needs_policy(self.path, loop):
            pricing.brief(self.path, loop)
            decision = policy if isinstance(policy, Decision) else policy.decide(loop, self.now_ms)
        reason = pricing.admit(self.path, self.packer, self.loops, index, decision, self.now_ms)
        admitted = loop.waiting
        if poll:
            self.poll()
        return admitted, REASONS[reason]

    def stream(self, values, policy=ADMIT, period_ms=5.0):
        answers = []
        for x in values:
            answers.append(self.offer(x, policy))
            self.run(period_ms)
        return answers

    def run(self, duration_ms):
        end_ms = self.now_ms + duration_ms
        while (next_ms := min(self._due_ms, self._calls[0][0] if self._calls else math.inf)) <= end_ms:
            self.now_ms = next_ms
            if self._calls and self._calls[0][0] == next_ms:
                heapq.heappop(self._calls)[2]()
            self.poll()
        self.now_ms = end_ms

    def poll(self):
        path, packer, loops, now_ms = self.path, self.packer, self.loops, self.now_ms
        while pricing.next_fate(path, packer, loops, now_ms) >= 0:
            pass
        pricing.review(path, packer, loops, now_ms)
        while packing.choose(path, packer, loops, now_ms) or now_ms >= paths.bare_at_ms(path, now_ms):
            packing.write_chosen(path, packer, loops, self._writer, FRAME_BYTES, now_ms)
            size = FRAME_BYTES + math.ceil(size_bits(self._writer) / 8)
            ask = packing.wants_ack(path, packer, loops, size, now_ms)
            ask = ask or (not packer.chosen and paths.needs_probe(path))
            seq = paths.on_sent(path, size, packer.chosen > 0, ask, now_ms)
            signals = {index: loops[index].signal for index in packer.ready[: packer.chosen]}
            samples = {
                i: (s.step, [part.pending for part in s.components[: s.count]]) for i, s in signals.items()
            }
            packing.commit(packer, loops, seq, ask, now_ms)
            self.frames.append((now_ms, ask, {index: x for index, (_, x) in samples.items()}))
            if (delay_ms := self.delay(seq)) is not None:
                self._after(delay_ms, self._arrive, seq, ask, samples)
        self._due_ms = max(packing.next_due_ms(path, packer, now_ms), now_ms + 0.01)

    def frames_since(self, time_ms):
        return [frame for frame in self.frames if frame[0] >= time_ms]

    def _after(self, delay_ms, call, *arguments):
        heapq.heappush(self._calls, (self.now_ms + delay_ms, next(self._order), lambda: call(*arguments)))

    def _arrive(self, seq, ask, samples):
        seen = self._seen
        if not is_new(seen, seq):
            return
        mark_seen(seen, seq, True, ask, self.now_ms)
        self.arrivals += [(self.now_ms, index, step, x) for index, (step, x) in samples.items()]
        if ask:
            report = seen.newest_seq, seen.taken, seen.newest_ms, self.now_ms - seen.newest_ms
            self.reports_under_way += 1
            self._after(self.back_ms, self._report, *report)

    def _report(self, *report):
        self.reports_under_way -= 1
        paths.on_report(self.path, *report, self.now_ms)
