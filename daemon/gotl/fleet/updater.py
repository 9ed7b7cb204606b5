"""Brings a sensor to the model that its order names, and back again if the loops do worse on it.

    steady -> fetching -> baseline -> probation -> steady
                                                -> rolled_back

Only fetching needs the broker. A return to an earlier rollout skips baseline and probation.
"""

import asyncio
import hashlib
import math
import time
from typing import Any, Literal

from gotl.fleet.store import ModelStore, Record, Refusal
from gotl.fleet.trial import ModelTrial
from gotl.policies import LoadedPolicy, load_model
from gotl.runtime.clock import clock_ms
from gotl.sensor.service import SensorService
from gotl.sensor.settings import SensorFiles
from gotl_protocol.errors import GotlError
from gotl_protocol.fleet.messages import BadMessage, Order, Release, Stage
from gotl_protocol.policies.base import NamedPolicy
from gotl_protocol.policies.card import MAX_MODEL_BYTES

_TICK_S = 0.05
_SAVE_AGAIN_S = 2.0
_REFUSALS_KEPT = 16


class Updater:
    def __init__(self, service: SensorService, store: ModelStore, daemon: str) -> None:
        """Puts the last good model in place at once."""
        self.wanted: str | None = None
        """The hash of a model that has to come from the broker."""
        self._service, self._store, self._daemon = service, store, daemon
        self._trial = ModelTrial(service.gateway.intake)
        self._files = service.files
        self._order: Order | None = None
        self._arrived: bytes | None = None
        self._unstored: dict[Release, bytes] = {}
        self._good: LoadedPolicy | None = None
        self._next: tuple[Release, LoadedPolicy] | None = None
        self._damage = self._disk_problem = ""
        self._save_again_s = math.inf
        record = store.read_record()
        if record is None:
            self._note_damage("the record of stored models is damaged")
        self._record = self._saved = record or Record()
        self._restore()

    def on_order(self, order: Order) -> None:
        if order.serial < self._record.serial:
            raise BadMessage("replayed", f"order {order.serial} is older than order {self._record.serial}")
        self._order = order
        self._change(serial=order.serial)

    def on_model(self, sha256: str, model: bytes) -> None:
        if sha256 != self.wanted:
            return
        if len(model) > MAX_MODEL_BYTES:
            raise BadMessage("oversized", f"a model is over the limit of {MAX_MODEL_BYTES // 2**20} MiB")
        if hashlib.sha256(model).hexdigest() != sha256:
            raise BadMessage("unsigned", "the model is not the one that the trainer's order names")
        self._arrived = model

    def describe(self) -> dict[str, Any]:
        ordered = self._ordered()
        refusal = self._refusal(ordered)
        running = self._next[0] if self._next and self._trial.on_trial else self._record.good
        stage: Stage = "steady"
        if refusal:
            stage = refusal.stage
        elif self._trial.on_trial:
            stage = "probation"
        elif ordered != self._record.good:
            stage = "baseline" if self._next else "fetching"
        return {
            "takes_models": True,
            "sampling": self._trial.is_sampling(clock_ms()),
            "version": running.version if running else None,
            "rollout": ordered.rollout if ordered else None,
            "stage": stage,
            "reason": refusal.reason if refusal else "",
        }

    def notes(self) -> list[str]:
        ordered = self._ordered()
        refusal = self._refusal(ordered)
        refused = f"version {ordered.version} is not in use: {refusal.reason}" if ordered and refusal else ""
        return [self._damage, self._disk_problem, refused]

    async def run(self) -> None:
        while True:
            self._trial.observe(clock_ms())
            if self._service.files is not self._files:
                self._on_reload()
            if self._next and self._next[0] != self._goal():
                self._drop_next()
            if self._next is None:
                await self._prepare()
            elif self._trial.on_trial:
                self._judge(*self._next)
            else:
                await self._begin(*self._next)
            await self._save()
            await asyncio.sleep(_TICK_S)

    async def close(self) -> None:
        self._change(trying=None)  # a stop that was asked for is not the model's doing
        await self._save()

    def _restore(self) -> None:
        record = self._record
        if record.trying is not None:
            self._refuse(record.trying, "rolled_back", "the daemon died during its probation")
        if record.good and record.configured != self._specs():
            self._override()
        self._change(trying=None, configured=self._specs())
        while good := self._record.good:
            try:
                self._good = self._store.load(good)
            except GotlError as error:
                self._note_damage(str(error))
                self._change(good=self._record.previous, previous=None)
            else:
                self._use(self._good)
                return

    def _ordered(self) -> Release | None:
        return self._order.release_for(self._daemon) if self._order else self._record.good

    def _refusal(self, release: Release | None) -> Refusal | None:
        return next(
            (each for each in self._record.refusals if release and each.rollout == release.rollout), None
        )

    def _goal(self) -> Release | None:
        """What the order names; or if that has failed here, the last good model from before it."""
        ordered = self._ordered()
        if ordered is None or not self._refusal(ordered):
            return ordered
        known = filter(None, (self._record.good, self._record.previous))
        return next((release for release in known if release.rollout < ordered.rollout), None)

    async def _prepare(self) -> None:
        goal = self._goal()
        if goal == self._record.good:
            self.wanted = None
        elif goal is None:
            self._keep(None, None)
        elif goal.sha256 != self.wanted or self._arrived:
            model = self._arrived if goal.sha256 == self.wanted else None
            self.wanted = self._arrived = None
            try:
                policy = await asyncio.to_thread(self._load, goal, model)
            except GotlError as error:
                self._service.report("model_rolled_back", version=goal.version, reason=str(error))
                self._refuse(goal.rollout, "rolled_back", str(error))
                return
            if model:
                self._unstored[goal] = model
                self._save_again_s = 0.0
            self._next, self.wanted = ((goal, policy), None) if policy else (None, goal.sha256)

    def _load(self, release: Release, arrived: bytes | None) -> LoadedPolicy | None:
        model = arrived or self._unstored.get(release) or self._store.read(release)
        return load_model(model, f"of version {release.version}") if model else None

    async def _begin(self, release: Release, policy: LoadedPolicy) -> None:
        good = self._record.good
        if good and release.rollout < good.rollout:
            self._keep(release, policy)
        elif self._trial.is_ready(clock_ms()):
            # On disk first: a model that brings the daemon down must not be tried at every start.
            self._change(trying=release.rollout)
            await self._save()
            self._trial.begin(policy.make())
            self._use(policy)
            self._service.report("model_on_probation", version=release.version, model=policy.name)

    def _judge(self, release: Release, policy: LoadedPolicy) -> None:
        if reason := self._trial.fault(clock_ms()):
            self._service.report("model_rolled_back", version=release.version, reason=reason)
            self._refuse(release.rollout, "rolled_back", reason)
            self._drop_next()
        elif self._trial.has_passed(release.probation_samples, clock_ms()):
            self._keep(release, policy)

    def _keep(self, release: Release | None, policy: LoadedPolicy | None) -> None:
        good = self._record.good
        advancing = release and good and good.rollout < release.rollout
        self._change(good=release, previous=good if advancing else None)
        self._good, self._damage, self.wanted = policy, "", None
        self._service.report("model_kept", version=release.version if release else None)
        self._drop_next(kept=True)

    def _drop_next(self, kept: bool = False) -> None:
        self._trial.end(kept)
        self._next = None
        self._change(trying=None)
        self._use(self._good)

    def _use(self, policy: LoadedPolicy | None) -> None:
        self._service.use_model(NamedPolicy(policy.name, policy.make) if policy else None)

    def _on_reload(self) -> None:
        before, self._files = self._files, self._service.files
        # A loop that the reload has added changes no policy.
        loops = [*before.numbers, *before.config.loops, *self._service.loops]
        if any(_name_of(before, loop) != _name_of(self._files, loop) for loop in loops):
            self._override()
            self._drop_next()
            self._trial.forget()
        self._change(configured=self._specs())

    def _override(self) -> None:
        """Someone who changes the policy on the gateway itself means it, until the next rollout."""
        if ordered := self._ordered():
            self._refuse(ordered.rollout, "overridden", "the policy was changed in the daemon's settings")
        self._change(good=None, previous=None, configured=self._specs())
        self._good = None

    def _refuse(self, rollout: int, stage: Literal["rolled_back", "overridden"], reason: str) -> None:
        refusal = Refusal(rollout=rollout, stage=stage, reason=reason[:400])
        self._change(refusals=[refusal, *self._record.refusals][:_REFUSALS_KEPT])

    def _specs(self) -> list[str]:
        config = self._files.config
        return sorted(
            {config.for_loop(loop).policy for loop in (*config.loop, *config.loops)} or {config.policy}
        )

    def _change(self, **values: Any) -> None:
        self._record = self._record.model_copy(update=values)

    async def _save(self) -> None:
        if self._record == self._saved and time.monotonic() < self._save_again_s:
            return
        self._saved, coming = self._record, self._next[0] if self._next else None
        needed = (self._saved.good, self._saved.previous, coming)
        # A full disk is no fault of a model's: it runs from memory, and is stored once there is room.
        self._unstored = {release: model for release, model in self._unstored.items() if release in needed}
        try:
            await asyncio.to_thread(self._store.write_record, self._saved, coming)
            for release, model in list(self._unstored.items()):
                await asyncio.to_thread(self._store.add, release, model)
                del self._unstored[release]
            self._disk_problem, self._save_again_s = "", math.inf
        except (GotlError, OSError) as error:
            if not self._disk_problem:
                self._service.report("model_store_failed", error=str(error))
            self._save_again_s = time.monotonic() + _SAVE_AGAIN_S
            self._disk_problem = f"a restart would forget the model's state: {error}"

    def _note_damage(self, text: str) -> None:
        self._damage = f"{text}, so an earlier policy runs until the broker gives it again"
        self._service.report("model_store_failed", error=text)


def _name_of(files: SensorFiles, loop: int | str) -> str:
    return files.policies[files.config.for_loop(loop).policy].name
