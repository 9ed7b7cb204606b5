"""A case is plants on a network; an entrant is what their sensors run. Both are plain values that pickle."""

import math
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from gotl.plants.spec import PlantSpec
from gotl.policies import LoadedPolicy, load_model, load_policy
from gotl_models.network.spec import AnyNetwork
from gotl_models.sim.central import Scheduled
from gotl_models.sim.scenario import LoopSpec, Scenario, Sender

# No seed serves two purposes. Training takes those from 2**32 up.
FIRST_TUNING_SEED = 0
FIRST_REPORTED_SEED = 1_000_000

Source = str | bytes
"""The text of `--policy`, or an ONNX model."""


@dataclass(frozen=True)
class Group:
    name: str
    plant: PlantSpec
    loops: int


@dataclass(frozen=True)
class Case:
    name: str = field(repr=False, compare=False)
    network: AnyNetwork
    groups: tuple[Group, ...]
    seconds: float = 50.0
    warmup_s: float = 10.0
    churn_s: tuple[float, float] | None = None
    gateways: int | None = None
    """By default each loop has its own."""

    @property
    def loops(self) -> int:
        return sum(group.loops for group in self.groups)

    @property
    def steps(self) -> int:
        """Of all loops together, in one run."""
        return sum(int(group.loops * 1000 * self.seconds / group.plant.period_ms) for group in self.groups)

    def shortened(self, share: float) -> "Case":
        return replace(self, seconds=self.seconds * share, warmup_s=self.warmup_s * share)

    def loop_specs(self, *senders: Sender) -> list[LoopSpec]:
        """With one sender for all groups, or one for each."""
        each = senders * len(self.groups) if len(senders) == 1 else senders
        return [
            spec
            for group, sender in zip(self.groups, each, strict=True)
            for spec in [LoopSpec(group.plant, sender, self.churn_s)] * group.loops
        ]

    def scenario(self, *senders: Sender) -> Scenario:
        loops = self.loop_specs(*senders)
        return Scenario(self.network, loops, self.seconds, self.warmup_s, self.gateways, anywhere=True)

    def by_group(self, values: np.ndarray) -> list[np.ndarray]:
        """Split an array whose last axis is the loops."""
        return np.split(values, np.cumsum([group.loops for group in self.groups])[:-1], axis=-1)


@dataclass(frozen=True)
class Entrant:
    policy: Source = "all"
    by_group: tuple[tuple[str, Source], ...] = ()
    """Policies that take the place of `policy` in the groups that they name."""
    guard: bool = True
    """Without the guard there is no heartbeat either: nothing is sent but what the policy admits."""
    hold: bool = True
    always_ask: bool = False
    published: bool = False
    """The paper's frame sizes, and neither guard nor holding."""
    scheduler: str | None = None
    """`age` or `error` for the central scheduler."""

    def source(self, group: Group) -> Source:
        return dict(self.by_group).get(group.name, self.policy)

    def scenario(self, case: Case) -> Scenario:
        senders = [self._sender(group) for group in case.groups]
        if self.scheduler is None:
            return case.scenario(*senders)
        return Scheduled(
            case.network, case.loop_specs(*senders), case.seconds, case.warmup_s, self.scheduler == "age"
        )

    def _sender(self, group: Group) -> Sender:
        source = self.source(group)
        policy = _model(source) if isinstance(source, bytes) else load_policy(source, group.plant)
        if self.published:
            return replace(Sender.as_published(policy), always_ask=True)
        sender = Sender(policy, guard=self.guard, hold=self.hold, always_ask=self.always_ask)
        return sender if self.guard else replace(sender, heartbeat_ms=math.inf)


@lru_cache(maxsize=8)
def _model(model: bytes) -> LoadedPolicy:
    return load_model(model, "the model")
