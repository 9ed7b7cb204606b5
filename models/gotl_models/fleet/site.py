"""One site's models and rollouts. No I/O, and time is an argument.

offered -> canary -> fleet -> retired
              |        |
              +--------+---> rolled_back
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field, JsonValue

from gotl.monitoring.events import Report
from gotl_protocol.errors import GotlError
from gotl_protocol.fleet.messages import PRESENCE_EVERY_S, Order, Presence, Release

FORMAT = 1
_MAX_CANARIES = 100  # their names must fit in one order
_REFUSING_SHARE = 1 / 3


class Version(BaseModel):
    number: int
    sha256: str
    name: str
    added_s: float
    gain: float | None = None
    """The running policy's MSE over this model's, in paired simulation. None for an operator's file."""
    state: Literal["offered", "canary", "fleet", "retired", "rolled_back"] = "offered"
    note: str = ""


class Errors(BaseModel):
    """How far a network's replay is from the traces: in share delivered, and relative."""

    delivery: float = 0.0
    delay: float = 0.0
    round_trip: float = 0.0


class Retrained(NamedTuple):
    """A model, and its verdict against the running policy."""

    model: bytes
    gain: float
    better: bool
    undecided: bool
    verdict: str


class SiteRecord(BaseModel):
    format: int = FORMAT
    versions: list[Version] = Field(default_factory=list)
    order: Order = Field(default_factory=Order)
    earlier: list[Release] = Field(default_factory=list)
    """What the fleet ran before, oldest first."""
    sensors: int = 0
    """At the last rollout. After a restart, a share of the first few to be heard is no share of the fleet."""
    network: dict[str, JsonValue] | None = None
    fit_errors: Errors = Field(default_factory=Errors)
    train_after_id: int | None = None
    """Set from a refit until its training has ended, so that a restart takes the training up again."""


class Site:
    def __init__(self, name: str, record: SiteRecord, report: Report) -> None:
        self.name, self.record = name, record
        self.daemons: dict[str, Presence] = {}
        self.learning = "waiting for traces"
        self._report = report
        self._heard_s: dict[str, float] = {}

    def hear(self, daemon: str, presence: Presence, now_s: float) -> None:
        if not presence.online and daemon in self.daemons:
            presence = self.daemons[daemon].model_copy(update={"online": False})
        self.daemons[daemon], self._heard_s[daemon] = presence, now_s

    def forget(self, daemon: str) -> None:
        self.daemons.pop(daemon, None)
        self._heard_s.pop(daemon, None)

    def is_online(self, daemon: str, now_s: float) -> bool:
        return self.daemons[daemon].online and now_s - self._heard_s[daemon] < 3 * PRESENCE_EVERY_S

    def running_policy(self) -> str | None:
        """The name of what most loops run."""
        loops: Counter[str] = Counter()
        for presence in self.daemons.values():
            loops[presence.policy] += presence.loop_count or len(presence.loops)
        return next((name for name, _ in loops.most_common() if name), None)

    def version(self, number: int) -> Version:
        if not 1 <= number <= len(self.record.versions):
            raise GotlError(f"the site {self.name} has no version {number}; see: gotl model list")
        return self.record.versions[number - 1]

    def add(self, sha256: str, name: str, gain: float | None, note: str, now_s: float) -> Version:
        """The same bytes keep the same number."""
        versions = self.record.versions
        for version in versions:
            if version.sha256 == sha256:
                return version
        versions.append(
            Version(number=len(versions) + 1, sha256=sha256, name=name, added_s=now_s, gain=gain, note=note)
        )
        return versions[-1]

    def choose_canaries(self, preferred: Sequence[str], share: float, now_s: float) -> list[str]:
        """Raises if no rollout can start now."""
        if canary := self.record.order.canary:
            raise GotlError(
                f"version {canary.version} is still with its canaries; wait, or run: gotl model rollback"
            )
        ready = sorted(
            name for name, each in self.daemons.items() if each.sampling and self.is_online(name, now_s)
        )
        if not ready:
            raise GotlError(
                f"no sensor of the site {self.name} is online, sampling and taking models; start one"
            )
        # Naming canaries also says that the others are not to go first.
        named = [name for name in self.daemons if name in preferred or name.partition("/")[0] in preferred]
        chosen = (
            [name for name in ready if name in named] if named else ready[: math.ceil(share * len(ready))]
        )
        if not chosen:
            raise GotlError(f"none of the canaries {', '.join(named)} is online and sampling; start one")
        return chosen[:_MAX_CANARIES]

    def promote(self, number: int, canaries: list[str], probation_samples: int, now_s: float) -> None:
        version = self.version(number)
        if version.state == "fleet":
            raise GotlError(f"version {number} is already the fleet's")
        rollout = self._next_serial(now_s)
        release = Release(
            version=number, sha256=version.sha256, rollout=rollout, probation_samples=probation_samples
        )
        self._order(now_s, self.record.order.fleet, release, canaries)
        version.state, version.note = "canary", ""
        self._report("rollout_started", site=self.name, version=number, canaries=canaries)

    def roll_back(self, reason: str, now_s: float) -> Release:
        """Withdraw the canaries' model if there is one, and else the fleet's. Return what was withdrawn."""
        record = self.record
        withdrawn, fleet = record.order.canary or record.order.fleet, record.order.fleet
        if withdrawn is None:
            raise GotlError(
                f"the site {self.name} runs its configured policies; there is nothing to roll back"
            )
        if withdrawn is fleet:
            record.earlier = [each for each in record.earlier if each.version != withdrawn.version]
            fleet = record.earlier.pop() if record.earlier else None
        self._order(now_s, fleet)
        version = self.version(withdrawn.version)
        version.state, version.note = "rolled_back", reason
        self._report("rolled_back", site=self.name, version=version.number, reason=reason)
        return withdrawn

    def review(self, now_s: float) -> None:
        """Move a rollout on, or back, by what the sensors say that they run."""
        order = self.record.order
        takers = sum(each.takes_models for each in self.daemons.values())
        if order.canary:
            said = self._said_of(order.canary)
            refusing = [name for name in order.canaries if name in said and said[name].reason]
            if refusing:
                self.roll_back(f"{refusing[0]}: {said[refusing[0]].reason}", now_s)
            elif all(name in said and said[name].stage == "steady" for name in order.canaries):
                if order.fleet:
                    self.record.earlier.append(order.fleet)
                    self.version(order.fleet.version).state = "retired"
                self._order(now_s, order.canary)
                self.record.sensors = takers
                self._report("canaries_passed", site=self.name, version=order.canary.version)
        elif order.fleet:
            # A model can do well alone, by taking the channel from the rest, and fail once all have it.
            reasons = [
                each.reason for each in self._said_of(order.fleet).values() if each.stage == "rolled_back"
            ]
            takers = max(takers, self.record.sensors)
            if reasons and len(reasons) >= _REFUSING_SHARE * takers:
                self.roll_back(f"{len(reasons)} of {takers} sensors went back, as for {reasons[0]}", now_s)

    def _said_of(self, release: Release) -> dict[str, Presence]:
        return {name: each for name, each in self.daemons.items() if each.rollout == release.rollout}

    def _next_serial(self, now_s: float) -> int:
        # From the clock, so that a trainer restored from a backup is not taken for a replay.
        return max(self.record.order.serial + 1, int(1000 * now_s))

    def _order(
        self, now_s: float, fleet: Release | None, canary: Release | None = None, canaries: Sequence[str] = ()
    ) -> None:
        self.record.order = Order(
            serial=self._next_serial(now_s), fleet=fleet, canary=canary, canaries=list(canaries)
        )
        if fleet:
            self.version(fleet.version).state = "fleet"
