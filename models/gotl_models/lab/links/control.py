"""One run of many control loops over a line, carried by gotl or by a peer behind a threshold."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np

from gotl_models.lab.apps import App, Clock
from gotl_models.lab.links import daemons
from gotl_models.lab.links.peers import Peer, PeerEnd
from gotl_models.lab.namespaces import Bottleneck, LabNetwork, Namespace
from gotl_models.lab.plants import PERIOD_S, Carrier, Floats, Plants, ThroughGotl
from gotl_models.lab.rig import LabRig
from gotl_models.lab.trials import take_precedence
from gotl_models.plants import RUNAWAY_MSE

_WARMUP_SHARE = 1 / 7

_TOPIC = "x"
_STEP = struct.Struct("<H")
_SAMPLE = struct.Struct("<Bd")  # the loop and its exact state
_ROUNDED = struct.Struct("<Bb")  # or its state in grains


@dataclass(frozen=True)
class Work:
    line: Bottleneck
    loops: int
    seconds: float
    seed: int
    a: float = 1.05


@dataclass(frozen=True)
class ControlScore:
    mse: float
    """Of the median loop."""
    lost: int
    age_p95_ms: float
    up_kbit_s: float
    down_kbit_s: float
    arrived_kbit_s: list[float]
    held_share: float


@dataclass(frozen=True)
class ThresholdPeer:
    """A peer that is given a loop's state when that is beyond `level`, and at most once in `gap` steps."""

    peer: Peer
    packed: bool
    """Whether the app packs a tick's samples into one message."""
    level: float = 0.0
    gap: int = 1
    grain: float = 0.0
    """The step to which the app rounds a state, if it does."""


def gotl_cores(loops: int) -> float:
    """What the daemons and the apps are expected to use."""
    return 0.1 + 0.004 * loops


def run_peer(work: Work, threshold: ThresholdPeer) -> ControlScore:
    with LabNetwork(work.line) as network, LabRig() as rig, threshold.peer.serve(rig, network) as connect:
        return drive(work, network, _ThroughPeer(threshold, work.loops, *connect([_TOPIC], [])))


def run_gotl(work: Work, *words: object) -> ControlScore:
    with LabNetwork(work.line) as network, through_gotl(network, network.gateways, *words) as carrier:
        return drive(work, network, carrier)


def drive(work: Work, network: LabNetwork, carrier: Carrier) -> ControlScore:
    steps = round(work.seconds / PERIOD_S)
    warmup = round(steps * _WARMUP_SHARE)
    take_precedence()
    plants, clock = Plants(work.loops, steps, work.a, work.seed), Clock(PERIOD_S, catches_up=True)
    network.start_clock()
    for step in clock.ticks(steps):
        if step == warmup:
            before = network.traffic()
            plants.ages.clear()
        plants.tick(carrier)
    traffic, mse = network.traffic() - before, plants.mse(warmup)
    to_kbit_s = 8 / 1000 / ((steps - warmup) * PERIOD_S)
    return ControlScore(
        float(np.median(mse)),
        int(np.sum(mse > RUNAWAY_MSE)),
        1000 * PERIOD_S * float(np.percentile(plants.ages or [steps], 95)),
        traffic.up * to_kbit_s,
        traffic.down * to_kbit_s,
        [arrived * to_kbit_s for arrived in traffic.arrived],
        clock.held_share,
    )


class _ThroughPeer:
    def __init__(self, threshold: ThresholdPeer, loops: int, gateway: PeerEnd, centre: PeerEnd) -> None:
        self._threshold, self._gateway, self._centre = threshold, gateway, centre
        self._free_from = np.zeros(loops)
        self._form = _ROUNDED if threshold.grain else _SAMPLE

    def send(self, step: int, x: Floats) -> None:
        self._gateway.take()
        due = np.flatnonzero((np.abs(x) > self._threshold.level) & (self._free_from <= step))
        if due.size and not self._gateway.is_busy():
            self._free_from[due] = step + self._threshold.gap
            grain = self._threshold.grain
            states = np.rint(x[due] / grain).clip(-127, 127).astype(int) if grain else x[due]
            samples = list(map(self._form.pack, due.tolist(), states.tolist()))
            bodies = [b"".join(samples)] if self._threshold.packed else samples
            self._gateway.publish([(_TOPIC, _STEP.pack(step) + body) for body in bodies])

    def receive(self) -> Iterator[tuple[int, int, float]]:
        for message in self._centre.take():
            (step,) = _STEP.unpack_from(message.payload)
            for loop, x in self._form.iter_unpack(message.payload[_STEP.size :]):
                yield loop, step, x * (self._threshold.grain or 1.0)


@contextmanager
def through_gotl(network: LabNetwork, gateways: Sequence[Namespace], *words: object) -> Iterator[Carrier]:
    with LabRig() as rig, ExitStack() as stack:
        started = daemons.start(rig, network, gateways, *words)
        sensors = [stack.enter_context(App(sensor.socket)) for sensor in started.sensors]
        yield ThroughGotl(sensors, stack.enter_context(App(started.receiver.socket)))
        rig.check()
