"""The simulated links' loops, and the rivals that are tuned on them with hindsight."""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from gotl.plants.spec import PlantSpec
from gotl.policies import LoadedPolicy, load_model, load_policy
from gotl_models.mlp import from_onnx
from gotl_models.network.ip import HEADER_BYTES
from gotl_models.network.ip_spec import IpNetwork
from gotl_models.plants import RUNAWAY_MSE
from gotl_models.sim.scenario import LoopSpec, Outcome, Scenario, Scores, Sender
from gotl_models.training.genes import Genes, from_mlp, ranking_rule, to_model

PERIOD_MS = 20.0
# Bytes for each tick's datagram or segment, with IP, and for each sample in it.
BY_HAND, MQTT_LIKE = (45, 10), (52, 17)
BY_HAND_ROUNDED = (45, 2)  # charged for a rounded value, though its controller is given the exact one

_LEVELS = [0.0, *(2 ** (notch / 6) for notch in range(-18, 40))]
_GAPS = (1, 2, 3, 4, 6, 8, 11, 15, 20, 27, 36)


@dataclass(frozen=True)
class Load:
    """Loops of x' = a x + u + w under deadbeat control, on a link."""

    network: IpNetwork
    loops: int
    gateways: int = 1
    growth: float = 1.05
    seconds: float = 28.0
    drift_ppm: float = 0.0

    def scenario(self, sender: Sender, warmup_s: float | None = None) -> Scenario:
        controller = {"kind": "lqg", "R": 1e-9}
        values = {"period_ms": PERIOD_MS, "A": self.growth, "B": 1.0, "noise": 1.0, "controller": controller}
        loops = [LoopSpec(PlantSpec.model_validate(values), sender)] * self.loops
        warmup_s = self.seconds / 7 if warmup_s is None else warmup_s
        return Scenario(self.network, loops, self.seconds, warmup_s, self.gateways, self.drift_ppm)


@dataclass(frozen=True)
class RunResult:
    mse: float
    """The median over loops and runs."""
    lost: int
    queue_ms: float
    """Within which 95% of frames got onto the line, while it was moving."""
    runs: list[Outcome]


def score(load: Load, sender: Sender, seeds: range, warmup_s: float | None = None) -> RunResult:
    scenario = load.scenario(sender, warmup_s)
    runs = [scenario.outcome(seed) for seed in seeds]
    mse = Scores(np.stack([run.tally for run in runs])).mse
    pooled = replace(runs[0], traffic=np.concatenate([run.traffic for run in runs]))
    return RunResult(float(np.median(mse)), int((mse > RUNAWAY_MSE).sum()), pooled.queue_ms(0.95), runs)


@cache
def gotl(tolerance: float = 0.0) -> Sender:
    return Sender(load_policy("default"), tolerance=tolerance)


@cache
def by_scaled_error() -> Sender:
    """gotl's own Path and Packer, with the distance from the set point in place of the Q-network."""
    model = load_policy("default").model
    genes = from_mlp(from_onnx(model)) if model else None
    assert genes is not None
    rule = to_model(Genes(genes.radio, ranking_rule({"level": 2.0})), "scaled-error", {})
    return Sender(load_model(rule, "scaled-error"))


def rival(sizes: tuple[int, int], policy: LoadedPolicy) -> Sender:
    """It sends what its policy admits in one datagram a tick, and nothing else."""
    return Sender(
        policy,
        guard=False,
        heartbeat_ms=math.inf,
        paced=False,
        overhead_bytes=sizes[0] - HEADER_BYTES,
        value_bytes=sizes[1],
    )


def sending_all() -> Sender:
    return rival(BY_HAND, load_policy("all,ack_every_ms=1000"))


def best_threshold(load: Load, sizes: tuple[int, int], seeds: range) -> RunResult:
    """The level and the gap that prove best on these very runs. Levels are a sixth of an octave apart."""

    @cache
    def at(level: int, gap: int, first_only: bool) -> RunResult:
        policy = load_policy(f"threshold,level={_LEVELS[level]},gap={_GAPS[gap]},ack_every_ms=1000")
        return score(load, rival(sizes, policy), seeds[:1] if first_only else seeds)

    def descend(best: tuple[int, int], strides: tuple[int, ...], first_only: bool) -> tuple[int, int]:
        while True:
            near = [
                (best[0] + up, best[1] + on)
                for up in (0, *strides, *(-s for s in strides))
                for on in (0, -1, 1)
            ]
            near = [
                (level, gap) for level, gap in near if 0 <= level < len(_LEVELS) and 0 <= gap < len(_GAPS)
            ]
            better = min(near, key=lambda point: at(*point, first_only).mse)
            if better == best:
                return best
            best = better

    # Too low a level or gap floods the link, where all settings look alike, so a scan comes first.
    scan = [(level, gap) for level in (0, 13, 19, 25, 31, 37, 46) for gap in (0, 1, 2, 4, 6, 8)]
    rough = descend(min(scan, key=lambda point: at(*point, True).mse), (1, 3), True)
    return at(*descend(rough, (1,), False), False)


def drawn_load(rng: np.random.Generator, seconds: float) -> Load:
    """A link of 9.6 kbit/s to 10 Mbit/s, with up to 100 loops that offer up to six times what it carries.

    The plants grow by a twentieth a step, or less where delay, slowness and loss would let that run away.
    """

    def between(low: float, high: float) -> float:
        return math.exp(rng.uniform(math.log(low), math.log(high)))

    kbit_s, delay_ms = between(9.6, 10_000), between(1, 300)
    loss = rng.uniform(0, 0.3) if rng.random() < 0.6 else 0.0
    buffer_ms = rng.choice([50, 2000])
    network = IpNetwork(
        rate_kbit_s=kbit_s,
        buffer_bytes=int(max(1500, kbit_s / 8 * buffer_ms)),
        delay_ms=delay_ms,
        jitter_ms=between(0.5, 3 + delay_ms / 10),
        loss=loss,
    )
    loops = int(np.clip(kbit_s / 8 * PERIOD_MS / BY_HAND[1] * between(1.5, 6), 2, 100))
    gateways = int(min(rng.choice([1, 1, 2, 4]), max(1, kbit_s // 16), loops))
    slowness_ms = delay_ms + 3000 / kbit_s + 200 * loss
    return Load(network, loops, gateways, 1.05 ** min(1.0, 80 / slowness_ms), seconds)
