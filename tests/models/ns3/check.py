"""Compare the `re-mote` network with ns-3 in closed loop. Needs g++ and Debian's libns3-dev, so CI leaves it out.

Both sides run the same small sender, so that only the channel differs: the paper's LQG plant, a sample whenever
the state is beyond a level, one frame in the radio at a time, and a report from the receiver every 250 ms.
The level, and the least gap between samples, are the best for each case in ns-3, on a seed of its own.
It fails if the shipped settings are over 15% off; the other settings are printed beside them.
"""

import heapq
import itertools
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from gotl_models.network.emulator import Air
from gotl_models.network.spec import load_network

A, GAIN, PERIOD_MS, CLIP = 1.2, 0.79352812, 10.0, 1e5
WARMUP_MS, REPORT_EVERY_MS = 2000.0, 250.0
SAMPLE_BYTES, REPORT_BYTES = 28, 26
SECONDS, SEEDS = 20, range(1, 9)
ALLOWED = 0.15
RULES = list(itertools.product((1, 1.5, 2, 3, 4, 5), (1, 2, 3)))  # level, and least gap in ticks
TUNING_SECONDS, TUNING_SEEDS = 10, (101,)
SETUPS = [(0, 460800), (0, 115200), (3, 460800), (3, 115200)]  # retries and baud


class Loop:
    def __init__(self, air, index, level, gap):
        self.air, self.index, self.level, self.gap = air, index, level, gap
        self.sent = -gap
        self.states, self.inputs, self.squares = [0.0], [], []
        self.estimate, self.newest, self.reported_ms = 0.0, -1, -REPORT_EVERY_MS
        self.in_radio = self.waiting = False

    def tick(self, now_ms, noise):
        u = -GAIN * self.estimate
        x = max(-CLIP, min(CLIP, A * self.states[-1] + u + noise))
        self.estimate = A * self.estimate + u
        self.inputs.append(u)
        self.states.append(x)
        if now_ms > WARMUP_MS:
            self.squares.append(x * x)
        self.waiting |= abs(x) > self.level and len(self.inputs) - self.sent >= self.gap
        self.offer(now_ms)

    def offer(self, now_ms):
        if self.waiting and not self.in_radio:
            self.waiting, self.in_radio, step = False, True, len(self.inputs)
            self.sent = step
            self.air.send(now_ms, self.index, True, SAMPLE_BYTES, lambda: self.deliver(step), self.on_done)

    def on_done(self, *_):
        self.in_radio = False
        self.offer(self.air.now_ms)

    def deliver(self, step):
        if step <= self.newest:
            return
        self.newest, self.estimate = step, self.states[step]
        for u in self.inputs[step:]:
            self.estimate = A * self.estimate + u
        if self.air.now_ms - self.reported_ms >= REPORT_EVERY_MS:
            self.reported_ms = self.air.now_ms
            self.air.send(self.air.now_ms, self.index, False, REPORT_BYTES, lambda: None)


def modelled(loops, retries, baud, level, gap, seconds, seed):
    network = load_network("re-mote").changed(retries=retries, baud=baud)
    air, draws = Air(network, seed), random.Random(seed)
    members = [Loop(air, index, level, gap) for index in range(loops)]
    ticks = sorted((PERIOD_MS * (1 + draws.random()), index) for index in range(loops))
    while ticks[0][0] < 1000 * seconds:
        now_ms, index = ticks[0]
        while air.next_event_ms <= now_ms:
            air.now_ms = air.next_event_ms
            air.run_until(air.now_ms)
        members[index].tick(now_ms, draws.gauss())
        heapq.heapreplace(ticks, (now_ms + PERIOD_MS + network.tick_jitter_ms * draws.expovariate(1), index))
    return [statistics.fmean(member.squares) for member in members]


def median_mse(run, case, seconds, seeds):
    return statistics.median(mse for seed in seeds for mse in run(*case, seconds, seed))


def main():
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "loops")
        libraries = [f"-lns3-{name}" for name in ("lr-wpan", "mobility", "network", "core")]
        source = Path(__file__).with_name("loops.cc")
        subprocess.run(["g++", "-std=c++17", "-O1", source, "-o", program, *libraries], check=True)

        def in_ns3(*words):
            printed = subprocess.run([program, *map(str, words)], check=True, capture_output=True).stdout
            return map(float, printed.split())

        print(
            "Median MSE over loops and seeds\nretries    baud  loops  level  gap    ns-3   model  difference"
        )
        worst, shipped = 0.0, load_network("re-mote")
        for (retries, baud), loops in itertools.product(SETUPS, (5, 10, 20)):
            case = loops, retries, baud
            _, rule = min(
                (median_mse(in_ns3, case + rule, TUNING_SECONDS, TUNING_SEEDS), rule) for rule in RULES
            )
            theirs, ours = (median_mse(run, case + rule, SECONDS, SEEDS) for run in (in_ns3, modelled))
            difference = ours / theirs - 1
            if (retries, baud) == (shipped.retries, shipped.baud):
                worst = max(worst, abs(difference))
            setup = f"{retries:7} {baud:7} {loops:6} {rule[0]:6} {rule[1]:4}"
            print(f"{setup} {theirs:7.2f} {ours:7.2f} {difference:+11.1%}")
    return worst > ALLOWED


if __name__ == "__main__":
    sys.exit(main())
