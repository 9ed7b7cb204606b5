"""Synthetic traffic to an ordinary receiver, sent past all of a sensor's pacing, with the fate of each frame."""

import asyncio
import csv
import math
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path

from gotl.links.base import Link
from gotl.runtime.clock import clock_ms
from gotl_models.lab.probe_caller import PATIENCE_MS, Caller, Sent
from gotl_protocol.records.trace import CAPACITY_PROBE
from gotl_protocol.wire.keys import Key
from gotl_protocol.wire.sizes import FRAME_BYTES

SHARES = (0.03, 0.06, 0.1, 0.15, 0.25, 0.4, 0.65, 1.0)
_BLOCK_STEPS = 300  # long enough for queues to fill
_REST_SHARE = 0.1  # of a block, for them to drain
_LAST_ACKS_MS = 2000.0

_FIRST_KBIT_S, _RAMP, _OVERLOAD = 8.0, 4.0, 1.5
_SEARCH_MS, _FULL_MS, _LIGHT_TIME = 600.0, 2500.0, 0.6
_HURRY = 2.5
_LEAST_FRAMES = 8
_LIGHT_BYTES, _LIGHT_GAP_MS, _LIGHT_SHARE = 40, 50.0, 0.1
_LEAST_LOADED_BYTES, _LOADED_GAP_MS = 128, 20.0
_QUEUE_MS, _MORE_LOSS = 100.0, 0.15

Advance = Callable[[float], None]


@dataclass
class Level:
    """One load, and the frames that made it."""

    radios: int
    frames_per_s: float
    kbit_s: float
    sent: list[Sent] = field(default_factory=list)
    carried_kbit_s: float | None = None
    """If the load filled the line."""

    @property
    def rtt_ms(self) -> float | None:
        rtts_ms = [each.rtt_ms for each in self.sent if each.rtt_ms is not None]
        return statistics.median(rtts_ms) if rtts_ms else None


@dataclass(frozen=True)
class Probe:
    links: dict[int, Link]
    """By loop id."""
    key: Key
    seconds: float
    step_ms: float
    components: int
    max_kbit_s: float

    @property
    def measures_capacity(self) -> bool:
        return len(self.links) == 1 and not any(link.contended for link in self.links.values())

    async def run(self, file: Path, name: str, advance: Advance) -> list[Level]:
        """Write the traces to `file` as CSV, as the run `name`. `advance` is called with seconds."""
        callers = {loop: Caller(link, self.key) for loop, link in self.links.items()}
        async with AsyncExitStack() as stack:
            for caller in callers.values():
                await caller.link.start(caller)
                stack.push_async_callback(caller.close)
            for caller in callers.values():
                await caller.connect()
            plan = self._fill if self.measures_capacity else self._sweep
            levels = await plan(list(callers.values()), advance)
            until_ms = clock_ms() + _LAST_ACKS_MS
            while clock_ms() < until_ms and any(
                each.sent and each.sent[-1].rtt_ms is None for each in callers.values()
            ):
                await asyncio.sleep(0.01)
        self._write(callers, file, name)
        return levels

    async def _sweep(self, callers: list[Caller], advance: Advance) -> list[Level]:
        """One radio alone tells a radio's own queue from the crowding of the channel."""
        size_bytes = FRAME_BYTES + 3 + 8 * self.components
        levels = [
            Level(radios, share * 1000 / self.step_ms, share * 8 * size_bytes / self.step_ms)
            for radios in sorted({1, len(callers)})
            for share in SHARES
        ]
        steps, draw = self.seconds * 1000 / self.step_ms, random.Random(0)
        sweeps = max(1, round(steps / _BLOCK_STEPS / len(levels)))
        blocks = [level for _ in range(sweeps) for level in draw.sample(levels, len(levels))]
        length, began_ms = max(1, round(steps / len(blocks))), clock_ms()
        for number, level in enumerate(blocks):
            chosen = draw.sample(range(len(callers)), level.radios)
            for at, index in sorted(_sends(chosen, level.frames_per_s * self.step_ms / 1000, length, draw)):
                await _sleep_until(began_ms + (number * length + at) * self.step_ms)
                level.sent.append(callers[index].send(size_bytes, number * length + int(at)))
            await _sleep_until(began_ms + (number + 1) * length * self.step_ms)
            advance(self.seconds / len(blocks))
        return levels

    async def _fill(self, callers: list[Caller], advance: Advance) -> list[Level]:
        """In turn a light load, until the queue has gone, and half as much again as the line last carried."""
        (caller,), overhead = callers, callers[0].link.overhead_bytes
        end_ms, kbit_s, length_ms = (
            clock_ms() + 1000 * self.seconds,
            min(_FIRST_KBIT_S, self.max_kbit_s),
            _SEARCH_MS,
        )
        light = Level(1, 1000 / _LIGHT_GAP_MS, 8 * (_LIGHT_BYTES + overhead) / _LIGHT_GAP_MS)
        levels = [light]
        while (began_ms := clock_ms()) < end_ms:
            size_bytes = int(
                min(max(kbit_s * _LOADED_GAP_MS / 8, _LEAST_LOADED_BYTES), caller.max_frame_bytes)
            )
            gap_ms = 8 * (size_bytes + overhead) / kbit_s
            levels.append(level := Level(1, 1000 / gap_ms, kbit_s))
            # A line that speeds up would go unmeasured, so the load rises for as long as no queue stands.
            hurry = min(_HURRY, self.max_kbit_s / kbit_s) if length_ms == _FULL_MS else 1.0
            due_ms = began_ms
            while due_ms < began_ms + length_ms or len(level.sent) < _LEAST_FRAMES:
                await _sleep_until(due_ms)
                level.sent.append(caller.send(size_bytes))
                due_ms += gap_ms / (hurry if caller.queue_ms < _QUEUE_MS else 1.0)
            level.kbit_s *= len(level.sent) * gap_ms / (due_ms - began_ms)
            last, until_ms = len(caller.sent), clock_ms() + PATIENCE_MS
            gap_ms = max(_LIGHT_GAP_MS, 8 * (_LIGHT_BYTES + overhead) / (_LIGHT_SHARE * kbit_s))
            while clock_ms() < until_ms:
                light.sent.append(caller.send(_LIGHT_BYTES))
                await _sleep_until(clock_ms() + gap_ms)
                # The line is first in, first out, so the answer to a later frame shows that the load has left it.
                if any(each.rtt_ms for each in caller.sent[last:]):
                    until_ms = min(until_ms, clock_ms() + _LIGHT_TIME * length_ms)
            level.carried_kbit_s = _carried_kbit_s(level.sent, light.sent, overhead)
            if level.carried_kbit_s is None:
                kbit_s *= _RAMP if length_ms == _SEARCH_MS else _OVERLOAD
            else:
                kbit_s, length_ms = _OVERLOAD * level.carried_kbit_s, _FULL_MS
            kbit_s = min(max(kbit_s, 1.0), self.max_kbit_s)
            advance((min(clock_ms(), end_ms) - began_ms) / 1000)
        return levels

    def _write(self, callers: dict[int, Caller], file: Path, name: str) -> None:
        titles = (
            "run loop step time_ms x admitted frame_bytes ack_requested delivered delay_steps rtt_ms model"
        )
        model = CAPACITY_PROBE if self.measures_capacity else None
        with file.open("w", newline="") as opened:
            writer = csv.writer(opened)
            writer.writerow(titles.split())
            for loop, caller in callers.items():
                for each in caller.sent:
                    steady = each.delay_ms is not None and not self.measures_capacity
                    delay = math.floor((each.delay_ms or 0) / self.step_ms) + 1 if steady else None
                    fate = each.delivered, delay, each.rtt_ms and f"{each.rtt_ms:.4f}", model
                    writer.writerow(
                        (name, loop, each.step, f"{each.time_ms:.4f}", 0, True, each.size_bytes, True, *fate)
                    )


def _carried_kbit_s(sent: Sequence[Sent], light: Sequence[Sent], overhead_bytes: int) -> float | None:
    """None if the line kept up: no queue grew, and little more was lost than at a light load."""
    answered = [(each.time_ms, each.rtt_ms) for each in sent if each.rtt_ms is not None]
    if len(answered) < _LEAST_FRAMES // 2:
        return None
    early_ms, late_ms = answered[0][1], min(rtt_ms for _, rtt_ms in answered[-3:])
    got = statistics.fmean(bool(each.delivered) for each in sent)
    usual = statistics.fmean([each.delivered for each in light if each.delivered is not None] or [got])
    chance = 2 * math.sqrt(got * (1 - got) / len(sent))
    if late_ms - early_ms < _QUEUE_MS and got > usual - _MORE_LOSS - chance:
        return None
    # The first quarter is left out, since a shaper lets a short burst through at any rate.
    first, last = answered[len(answered) // 4], answered[-1]
    arrived = [each for each in sent if each.delivered and first[0] < each.time_ms <= last[0]]
    size_bytes = sum(each.size_bytes + overhead_bytes for each in arrived)
    return 8 * size_bytes / max(sum(last) - sum(first), 1.0) / max(usual, 0.2)


async def _sleep_until(at_ms: float) -> None:
    await asyncio.sleep(max(0.0, at_ms - clock_ms()) / 1000)


def _sends(radios: list[int], share: float, length: int, draw: random.Random) -> Iterator[tuple[float, int]]:
    """When, in steps, and which radio. Each has a phase of its own, as plants on different hosts do."""
    for radio in radios:
        phase = draw.random()
        for step in range(max(1, round(length * (1 - _REST_SHARE)))):
            if draw.random() < share:
                yield step + phase, radio
