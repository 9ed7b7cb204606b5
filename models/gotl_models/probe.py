"""Synthetic traffic through ordinary sensor daemons, which relay all of it and record its fate."""

import random
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from gotl.client import Sensor
from gotl.status import fetch_status
from gotl_models.demo.rig import Rig
from gotl_models.progress import progress
from gotl_protocol.errors import GotlError

SHARES = (0.03, 0.06, 0.1, 0.15, 0.25, 0.4, 0.65, 1.0)
_BLOCK_STEPS = 300  # long enough for queues to fill
_REST_SHARE = 0.1  # of a block, for them to drain, so that its frames are counted with it
_ACKS_TO_SETTLE = 20  # with fewer, the smoothed round trip still tells of the block before
_PATIENCE_S = 10.0
_LAST_ACKS_S = 1.0
# A heartbeat would be a frame that the traces do not show.
_PLAIN_RELAY = ("--policy", "all", "--no-guard", "--no-hold", "--heartbeat-ms", 5000)


@dataclass
class Level:
    """What came of one load."""

    radios: int
    share: float
    """Of the steps in which each radio sends."""
    frames: int = 0
    confirmed: int = 0
    smoothed_rtts_ms: list[float] = field(default_factory=list)

    @property
    def rtt_ms(self) -> float | None:
        return statistics.median(self.smoothed_rtts_ms) if self.smoothed_rtts_ms else None


@dataclass(frozen=True)
class Probe:
    links: dict[int, str]
    """By loop id."""
    key_file: Path
    seconds: float
    step_ms: float
    components: int

    def run(self, folder: Path) -> list[Level]:
        """Record to `folder`. One radio alone tells a radio's own queue from the crowding of the channel."""
        levels = [Level(radios, share) for radios in sorted({1, len(self.links)}) for share in SHARES]
        steps, draw = self.seconds * 1000 / self.step_ms, random.Random(0)
        sweeps = max(1, round(steps / _BLOCK_STEPS / len(levels)))
        blocks = [level for _ in range(sweeps) for level in draw.sample(levels, len(levels))]
        length = max(1, round(steps / len(blocks)))
        with ExitStack() as stack:
            rig = stack.enter_context(Rig())
            self._start(rig, folder)
            apps = {
                loop: stack.enter_context(Sensor(path, timeout_s=_PATIENCE_S))
                for loop, path in rig.sensor_sockets.items()
            }
            advance = stack.enter_context(progress("Probing", len(blocks)))
            began_s = time.monotonic()

            def wait_until(steps: float) -> None:
                time.sleep(max(0.0, began_s + steps * self.step_ms / 1000 - time.monotonic()))

            for number, level in enumerate(blocks):
                before = {loop: rig.status(loop) for loop in draw.sample(list(apps), level.radios)}
                for at, loop in sorted(_sends(list(before), level.share, length, draw)):
                    wait_until(number * length + at)
                    apps[loop].send([0.0] * self.components, number * length + int(at))
                wait_until((number + 1) * length)
                for loop, old in before.items():
                    new = rig.status(loop)
                    level.frames += new["frames"] - old["frames"]
                    level.confirmed = min(level.frames, level.confirmed + new["delivered"] - old["delivered"])
                    if new["delivered"] - old["delivered"] >= _ACKS_TO_SETTLE:
                        level.smoothed_rtts_ms.append(new["rtt_ms"])
                advance(1)
            time.sleep(_LAST_ACKS_S)
            for path in rig.sensor_sockets.values():
                for note in fetch_status(path, _PATIENCE_S)["recording"]["notes"]:
                    raise GotlError(f"{note}; make room, and probe again")
        return levels

    def _start(self, rig: Rig, folder: Path) -> None:
        for loop, link in self.links.items():
            path = rig.sensor_sockets[loop] = rig.folder / f"{loop}.sock"
            own = ("--loop", loop, "--link", link, "--socket", path, "--key-file", self.key_file)
            rig.start(f"the sensor of loop {loop}", "sensor", *own, "--record-dir", folder, *_PLAIN_RELAY)
        rig.wait_for(lambda: all(map(Path.exists, rig.sensor_sockets.values())), "the sensors to start")
        deadline_s = time.monotonic() + _PATIENCE_S
        for path in rig.sensor_sockets.values():
            while problems := fetch_status(path, _PATIENCE_S)["problems"]:
                if time.monotonic() > deadline_s:
                    raise GotlError(problems[0])
                time.sleep(0.05)


def _sends(loops: list[int], share: float, length: int, draw: random.Random) -> Iterator[tuple[float, int]]:
    """When, in steps, and which loop. Each has a phase of its own, as plants on different hosts do."""
    for loop in loops:
        phase = draw.random()
        for step in range(max(1, round(length * (1 - _REST_SHARE)))):
            if draw.random() < share:
                yield step + phase, loop
