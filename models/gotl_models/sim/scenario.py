"""Describing an experiment, running it for some seeds, and reading its scores."""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from gotl.policies import LoadedPolicy
from gotl_models.compiled import pack
from gotl_models.mlp import Floats, from_onnx
from gotl_models.network import channel, ip
from gotl_models.network.capacity import Capacity, capacity_of
from gotl_models.network.ip_spec import IpNetwork
from gotl_models.network.spec import AnyNetwork, load_network
from gotl_models.plants import RUNAWAY_MSE
from gotl_models.plants.dynamics import new_plant
from gotl_models.sim import engine
from gotl_models.sim.brains import NETWORK, PYTHON, Brain, Workspace, new_workspace, rule_brain
from gotl_models.sim.forward import Shape, flatten
from gotl_models.sim.medium import Medium
from gotl_models.sim.sender import LoopSpec, Sender, new_gateway, new_loop
from gotl_models.sim.state import QUEUE_BIN_MS, Member, Row, Run
from gotl_models.threads import worker_threads
from gotl_protocol.admission.loop import Loop
from gotl_protocol.decision import Decision
from gotl_protocol.errors import GotlError
from gotl_protocol.path.packer import ITEMS, LOOPS
from gotl_protocol.policies.base import checked
from gotl_protocol.policies.qnetwork import OBSERVATIONS

__all__ = ["LoopSpec", "Scenario", "Scores", "Sender", "in_parallel"]

MAX_GATEWAYS = channel.MAX_LOOPS
MAX_LOOPS = LOOPS - 1
MAX_STEPS = 10_000_000

T = TypeVar("T")
R = TypeVar("R")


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


@dataclass(frozen=True)
class Outcome:
    """One run. Bytes are counted after the warm-up, but for those of the bulk flows."""

    tally: Any
    """For each loop."""
    traffic: Any
    """For each gateway; and then, if commands cross the link, for the way back to each."""
    bulk_bytes: int

    def queue_ms(self, share: float) -> float:
        """The time within which this share of the frames got onto an IP link's line, stalls apart."""
        counts = self.traffic["queued"].sum(axis=0).cumsum()
        return float(QUEUE_BIN_MS * (1 + np.searchsorted(counts, share * counts[-1])))


class Scenario:
    """Loops on a network. The same seed gives every policy the same noise, phases and churn.

    The loops are dealt in runs to `gateways`; by default each has its own, and a list gives each one's count. A
    gateway has the settings of its first loop's sender. The receiver's clock gains `drift_ppm` on theirs. With
    `anywhere`, each seed begins at another point of an IP link's schedule or trace. A gateway's loops tick
    together, unless `clocks` numbers the loops that do.
    """

    def __init__(
        self,
        network: AnyNetwork,
        loops: Sequence[LoopSpec],
        seconds: float = 50.0,
        warmup_s: float = 10.0,
        gateways: int | Sequence[int] | None = None,
        drift_ppm: float = 0.0,
        anywhere: bool = False,
        clocks: Sequence[int] = (),
    ) -> None:
        counts = gateways if isinstance(gateways, Sequence) else None
        gateways = len(loops) if gateways is None else gateways
        gateways = len(gateways) if isinstance(gateways, Sequence) else gateways
        if not 1 <= len(loops) <= MAX_LOOPS:
            raise GotlError(f"the simulator takes 1 to {MAX_LOOPS} loops, not {len(loops)}")
        if not 1 <= gateways <= min(MAX_GATEWAYS, len(loops)):
            raise GotlError(
                f"the simulator takes 1 to {MAX_GATEWAYS} gateways, each with a loop or more, not {gateways}"
            )
        self.loops = tuple(loops)
        self.steps = max(int(1000 * seconds / loop.plant.period_ms) + 2 for loop in loops)
        if self.steps > MAX_STEPS:
            raise GotlError(f"a run takes up to {MAX_STEPS:,} steps, not {self.steps:,}; shorten it")
        self._times_ms = 1000.0 * warmup_s, 1000.0 * seconds
        self._anywhere, self._clocks = anywhere, clocks
        self._far_clock = 1 + drift_ppm / 1e6
        self.weights: Floats = np.zeros(0, np.float32)
        self._shapes: dict[bytes, Shape] = {}
        distinct = {id(loop): loop for loop in loops}
        # Copies are made for each run, since training keeps hundreds of scenarios.
        members = {key: pack([self._member(loop, network)]) for key, loop in distinct.items()}
        cores = {key: pack([new_loop(loop)]) for key, loop in distinct.items()}
        self._members = [members[id(loop)] for loop in loops]
        self._cores = [cores[id(loop)] for loop in loops]
        self._bounds = np.cumsum([0, *counts]) if counts else np.arange(gateways + 1) * len(loops) // gateways
        self.gateway_of = np.repeat(np.arange(gateways), np.diff(self._bounds))
        firsts = [id(loops[first]) for first in self._bounds[:-1]]
        hosts = {key: pack([new_gateway(distinct[key], network)]) for key in set(firsts)}
        self._gateways = [hosts[key] for key in firsts]
        if any(loop.plant.remote for loop in loops):
            self._add_way_back(network)
        self._medium = _packed_medium(network)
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
        return self.outcome(seed, work).tally

    def outcome(self, seed: int, work: Workspace | None = None) -> Outcome:
        run: Any = self._run(seed, work, _NO_LOG[: len(self._members)])
        bulk_bytes = int(run.medium.links["bulk"]["arrived_bytes"].sum())
        return Outcome(
            run.members["tally"][: len(self.loops)].copy(), run.gateways["traffic"].copy(), bulk_bytes
        )

    def log(self, seed: int) -> list[Any]:
        """One run's samples: an array of `Row` for each loop."""
        log = np.zeros((len(self._members), self.steps), _NO_LOG.dtype)
        members: Any = self._run(seed, None, log).members
        return [rows[:count] for rows, count in zip(log, members["rows"], strict=True)][: len(self.loops)]

    def _add_way_back(self, network: AnyNetwork) -> None:
        """A twin for each loop and gateway, as `gotl_models.sim.commands` describes."""
        count, halves = len(self.loops), len(self._gateways)
        commander = new_gateway(LoopSpec(self.loops[0].plant, Sender(self.loops[0].sender.policy)), network)
        commander.uplink = False
        self._members += [pack([Member(on=False)])] * count
        self._cores += [pack([Loop(monitor=True, restates=True)])] * count
        self._gateways += [pack([commander])] * halves
        self._bounds = np.concatenate([self._bounds, self._bounds[1:] + count])

    def _start(self, seed: int, log: Any) -> Run:
        members, cores, gateways = map(_joined, (self._members, self._cores, self._gateways))
        gateways["first"], gateways["end"] = self._bounds[:-1], self._bounds[1:]
        members["gateway"] = np.repeat(np.arange(len(gateways)), np.diff(self._bounds))
        members["clock"] = gateways["first"][members["gateway"]]
        members["clock"][: len(self._clocks)] = self._clocks
        gateways["node"] = np.arange(len(gateways)) % gateways["uplink"].sum()
        for i in np.flatnonzero([loop.plant.remote for loop in self.loops]):
            twin = i + len(self.loops)
            members["twin"][i], members["twin"][twin], members["plant"]["remote"][i] = twin, i, True
        churns = any(loop.churn_s for loop in self.loops)
        fresh = (_joined([members]), _joined([cores])) if churns else (members, cores)
        channels, links, capacity = self._medium
        links = _joined([links])
        if self._anywhere and len(links):
            links["parameters"]["start_s"] += np.random.default_rng(seed).uniform(
                0, capacity.times_ms[-1] / 1000
            )
        medium = Medium(_joined([channels]), links, capacity)
        cargo = np.empty(
            (len(gateways), ITEMS, 3 + max(max(loop.plant.states, loop.plant.inputs) for loop in self.loops))
        )
        wake_ms = np.zeros(len(gateways))
        run = Run(
            members, cores, *fresh, gateways, medium, wake_ms, cargo, log, *self._times_ms, self._far_clock
        )
        engine.start(run, seed)
        return run

    def _run(self, seed: int, work: Workspace | None, log: Any) -> Run:
        run = self._start(seed, log)
        members: Any = run.members
        cores: Any = run.loops
        work = work or self._workspace()
        asked = engine.resume(run, work, engine.FINISHED, Decision(False, False, 0.0, 0, 0.0))
        python = np.flatnonzero(members["brain"]["kind"][: len(self.loops)] == PYTHON).tolist()
        # Through ctypes a field is read many times faster than through numpy, and is a plain number as in a daemon.
        views = (_struct_of(cores.dtype) * len(cores)).from_buffer(cores.view(np.uint8)) if python else ()
        policies = {i: (self.loops[i].sender.policy.make(), views[i]) for i in python}
        while asked != engine.FINISHED:
            policy, loop = policies[asked]
            try:
                now_ms = float(run.wake_ms[members["gateway"][asked]])
                admit, ask_ack, delay_ms, reason, worth = checked(policy.decide(loop, now_ms))
                answer = Decision(admit, ask_ack, float(delay_ms), int(reason), float(worth))
            except Exception as error:
                # A daemon would carry on with its plain rule, but then the scores would not be this policy's.
                name = self.loops[asked].sender.policy.name
                raise GotlError(f"the policy {name} failed: {type(error).__name__}: {error}") from error
            asked = engine.resume(run, work, asked, answer)
        gateways: Any = run.gateways
        if gateways["traffic"]["overruns"].any():
            raise GotlError(
                f"a gateway had over {ITEMS:,} samples under way, which is too many to simulate; "
                "share the loops among more gateways"
            )
        return run

    def _workspace(self) -> Workspace:
        if not hasattr(self._local, "work"):
            self._local.work = new_workspace(self.weights)
        work: Workspace = self._local.work
        return work

    def _member(self, spec: LoopSpec, network: AnyNetwork) -> Member:
        plant, sender = spec.plant, spec.sender
        member = Member(
            period_ms=plant.period_ms,
            drift_ms=network.tick_jitter_ms,
            jitter_ms=plant.sensor.jitter_ms,
            missed=plant.sensor.missed,
            told_reference=plant.set_point is not None and plant.set_point.told,
            sample_bytes=sender.sample_bytes(plant.states),
            single=sender.bits == 32,
            brain=self._brain(sender.policy),
            plant=new_plant(plant),
        )
        for i, (low, high) in enumerate(plant.limits):
            member.low[i], member.high[i] = low, high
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
def _packed_medium(network: AnyNetwork) -> tuple[Any, Any, Any]:
    if isinstance(network, IpNetwork):
        corners: Any = map(np.array, capacity_of(network))
        return _no_medium()[0], pack([ip.new_link(network, 0)]), Capacity(*corners)
    return pack([channel.new_channel(network, 0)]), *_no_medium()[1:]


@lru_cache(maxsize=1)
def _no_medium() -> tuple[Any, Any, Any]:
    """Empty arrays of the right types, so that one compiled simulator serves both kinds of network."""
    radio: Any = load_network("ieee802154")
    link: Any = load_network("narrow")
    corners: Any = np.zeros(0)
    return (
        pack([channel.new_channel(radio, 0)])[:0],
        pack([ip.new_link(link, 0)])[:0],
        Capacity(corners, corners),
    )


@lru_cache(maxsize=1)
def _struct_of(dtype: Any) -> Any:
    return np.ctypeslib.as_ctypes_type(dtype)


def _joined(arrays: Sequence[Any]) -> Any:
    # As bytes, since numpy copies records field by field, a hundred times slower.
    return np.concatenate([np.asarray(array).view(np.uint8) for array in arrays]).view(arrays[0].dtype)


_NO_LOG = np.zeros((2 * MAX_LOOPS, 0), pack([Row()]).dtype)
