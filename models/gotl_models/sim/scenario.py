"""Describing an experiment, running it for some seeds, and reading its scores."""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from gotl.plants.spec import PlantSpec
from gotl.policies import LoadedPolicy
from gotl_models.compiled import pack
from gotl_models.mlp import Floats, from_onnx
from gotl_models.network.channel import MAX_LOOPS, new_channel
from gotl_models.network.spec import Network
from gotl_models.plants.dynamics import new_plant
from gotl_models.sim import engine
from gotl_models.sim.brains import NETWORK, PYTHON, Brain, Workspace, new_workspace, rule_brain
from gotl_models.sim.forward import Shape, flatten
from gotl_models.sim.state import Member, Row
from gotl_models.threads import worker_threads
from gotl_protocol.admission.guard import DEFAULT_MAX_SILENCE, Guard
from gotl_protocol.admission.loop import DEFAULT_HEARTBEAT_MS, Loop
from gotl_protocol.decision import Decision
from gotl_protocol.errors import GotlError
from gotl_protocol.policies.qnetwork import OBSERVATIONS
from gotl_protocol.wire.frames import ACK_BYTES, SAMPLE_OVERHEAD_BYTES

MAX_STEPS = 10_000_000
RUNAWAY_MSE = 1000.0

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Sender:
    """A sensor daemon's settings. The defaults are the daemon's, on a radio that reports finished frames."""

    policy: LoadedPolicy
    guard: bool = True
    hold: bool = True
    heartbeat_ms: float = DEFAULT_HEARTBEAT_MS
    max_silence: int = DEFAULT_MAX_SILENCE
    max_rate_hz: float = np.inf
    bits: int = 64
    """For each component on the wire: 64, 32, or the few of the lossy code."""
    overhead_bytes: int = SAMPLE_OVERHEAD_BYTES
    ack_bytes: int = ACK_BYTES
    always_ask: bool = False
    """Ask for an ACK on every sample, whatever the policy says: for the ablation."""

    def sample_bytes(self, components: int) -> int:
        return self.overhead_bytes + -(-self.bits * components // 8)

    @classmethod
    def as_published(cls, policy: LoadedPolicy) -> "Sender":
        """As the paper's authors ran theirs: 21-byte samples, 9-byte ACKs, and nothing but the policy."""
        return cls(policy, guard=False, hold=False, heartbeat_ms=np.inf, overhead_bytes=13, ack_bytes=9)


@dataclass(frozen=True)
class LoopSpec:
    plant: PlantSpec
    sender: Sender
    churn_s: tuple[float, float] | None = None
    """Mean lengths of its spells on and off; None to stay on."""


@dataclass(frozen=True)
class Scores:
    """Each array has a row for each run and a column for each loop; NaN where a loop was never scored."""

    tally: Any

    @property
    def mse(self) -> np.ndarray:
        return self._ratio("squared_error", "steps")

    @property
    def median_mse(self) -> float:
        return float(np.nanmedian(self.mse))

    @property
    def runaways(self) -> int:
        """Loops lost, by the mark that suits the paper's plants."""
        return int((self.mse > RUNAWAY_MSE).sum())

    @property
    def admitted_share(self) -> np.ndarray:
        return self._ratio("admitted", "steps")

    @property
    def delivered_share(self) -> np.ndarray:
        return self._ratio("delivered", "sent")

    @property
    def rtt_ms(self) -> np.ndarray:
        return self._ratio("rtt_ms", "acks")

    def _ratio(self, top: str, bottom: str) -> np.ndarray:
        return np.asarray(self.tally[top] / np.where(self.tally[bottom] > 0, self.tally[bottom], np.nan))


class Scenario:
    """Loops on a network. The same seed gives every policy the same noise, phases and churn."""

    def __init__(
        self, network: Network, loops: Sequence[LoopSpec], seconds: float = 50.0, warmup_s: float = 10.0
    ) -> None:
        if not 1 <= len(loops) <= MAX_LOOPS:
            raise GotlError(f"the simulator takes 1 to {MAX_LOOPS} loops, not {len(loops)}")
        self.loops = tuple(loops)
        self.steps = max(int(1000 * seconds / loop.plant.period_ms) + 2 for loop in loops)
        if self.steps > MAX_STEPS:
            raise GotlError(f"a run takes up to {MAX_STEPS:,} steps, not {self.steps:,}; shorten it")
        self._times_ms = 1000.0 * warmup_s, 1000.0 * seconds
        self.weights: Floats = np.zeros(0, np.float32)
        self._shapes: dict[bytes, Shape] = {}
        distinct = {id(loop): loop for loop in loops}
        packed = {key: pack([self._member(loop, network)]) for key, loop in distinct.items()}
        self._members = _joined([packed[id(loop)] for loop in loops])
        self._channel = _packed_channel(network)
        self._local = threading.local()

    def scores(self, seeds: Iterable[int], advance: Callable[[float], None] = lambda _: None) -> Scores:
        """One run for each seed, on all cores."""

        def one(seed: int) -> Any:
            tally = self.tally(seed)
            advance(1)
            return tally

        return Scores(np.stack(in_parallel(one, seeds)))

    def tally(self, seed: int, work: Workspace | None = None) -> Any:
        """One run's sums for each loop. Training passes `work`, with other weights of the same shapes."""
        return self._run(seed, work, _NO_LOG[: len(self.loops)])["tally"].copy()

    def log(self, seed: int) -> list[Any]:
        """One run's samples: an array of `Row` for each loop."""
        log = np.zeros((len(self.loops), self.steps), _NO_LOG.dtype)
        members = self._run(seed, None, log)
        return [rows[:count] for rows, count in zip(log, members["rows"], strict=True)]

    def _start(self, seed: int, log: Any) -> engine.Run:
        members, wake_ms = _joined([self._members]), np.zeros(len(self.loops))
        run = engine.Run(members, self._members, _joined([self._channel]), wake_ms, log, *self._times_ms)
        engine.start(run, seed)
        return run

    def _run(self, seed: int, work: Workspace | None, log: Any) -> Any:
        run = self._start(seed, log)
        members: Any = run.members
        work = work or self._workspace()
        asked = engine.resume(run, work, engine.FINISHED, Decision(False))
        python = np.flatnonzero(members["brain"]["kind"] == PYTHON).tolist()
        policies = {i: (self.loops[i].sender.policy.make(), members[i].loop) for i in python}
        while asked != engine.FINISHED:
            policy, loop = policies[asked]
            try:
                admit, ask_ack, delay_ms, reason = policy.decide(loop, float(run.wake_ms[asked]))
                answer = Decision(bool(admit), bool(ask_ack), float(delay_ms), int(reason))
            except Exception as error:
                # A daemon would carry on with its plain rule, but then the scores would not be this policy's.
                name = self.loops[asked].sender.policy.name
                raise GotlError(f"the policy {name} failed: {type(error).__name__}: {error}") from error
            asked = engine.resume(run, work, asked, answer)
        return members

    def _workspace(self) -> Workspace:
        if not hasattr(self._local, "work"):
            self._local.work = new_workspace(self.weights)
        work: Workspace = self._local.work
        return work

    def _member(self, spec: LoopSpec, network: Network) -> Member:
        plant, sender = spec.plant, spec.sender
        guard = Guard(sender.guard, sender.max_rate_hz, sender.max_silence, len(plant.limits))
        member = Member(
            period_ms=plant.period_ms,
            drift_ms=network.tick_jitter_ms,
            jitter_ms=plant.sensor.jitter_ms,
            missed=plant.sensor.missed,
            told_reference=plant.set_point is not None and plant.set_point.told,
            sample_bytes=sender.sample_bytes(plant.states),
            ack_bytes=sender.ack_bytes,
            always_ask=sender.always_ask,
            bits=sender.bits,
            loop=Loop(monitor=plant.monitor, hold=sender.hold, heartbeat_ms=sender.heartbeat_ms, guard=guard),
            brain=self._brain(sender.policy),
            plant=new_plant(plant),
        )
        for i, (low, high) in enumerate(plant.limits):
            member.low[i], member.high[i] = guard.low[i], guard.high[i] = low, high
        if spec.churn_s:
            member.mean_on_ms, member.mean_off_ms = (1000 * seconds for seconds in spec.churn_s)
        return member

    def _brain(self, policy: LoadedPolicy) -> Brain:
        if policy.card is None or policy.model is None:
            return rule_brain(policy.make())
        if policy.model not in self._shapes:
            self._shapes[policy.model], weights = flatten(from_onnx(policy.model), len(self.weights))
            self.weights = np.concatenate([self.weights, weights])
        observation = OBSERVATIONS[policy.card.observation][0]
        return Brain(
            NETWORK, observation, policy.card.unit, policy.card.trained_range, self._shapes[policy.model]
        )


def in_parallel(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Map over threads, one for each core; the compiled simulator releases the GIL."""
    with worker_threads() as pool:
        return list(pool.map(function, items))


@lru_cache(maxsize=8)  # tuning builds hundreds of scenarios on one network
def _packed_channel(network: Network) -> Any:
    return pack([new_channel(network, 0)])


def _joined(arrays: Sequence[Any]) -> Any:
    # As bytes, since numpy copies records field by field, a hundred times slower.
    return np.concatenate([np.asarray(array).view(np.uint8) for array in arrays]).view(arrays[0].dtype)


_NO_LOG = np.zeros((MAX_LOOPS, 0), pack([Row()]).dtype)
