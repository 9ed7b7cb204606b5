"""Watches each site for a network that has left its fit; then refits, retrains, and offers what is better."""

import asyncio
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib import import_module
from typing import Any

from gotl.monitoring.events import Report
from gotl.policies import load_model
from gotl_models.fleet.config import TrainerConfig
from gotl_models.fleet.registry import Registry
from gotl_models.fleet.site import Errors, Retrained, Site
from gotl_models.network.spec import load_network
from gotl_models.traces.archive import FILE_NAME
from gotl_protocol.errors import GotlError

_MARGINS = Errors(delivery=0.06, delay=0.2, round_trip=0.4)
_MOST_TRIES = 3  # for one change of the network


def has_drifted(errors: Errors, at_fit: Errors) -> bool:
    """The fit's own errors are allowed for, or a network that fits badly would be refitted for ever."""
    return any(value > getattr(at_fit, name) + getattr(_MARGINS, name) for name, value in errors)


class Learner:
    def __init__(self, config: TrainerConfig, registry: Registry, report: Report, newest_id: int) -> None:
        self._config, self._registry, self._report = config, registry, report
        self._archive = config.state_dir / FILE_NAME
        self._assumed = load_network(config.network or "testbed").model_dump(mode="json")
        self._first_id = newest_id
        self._checked_id: dict[str, int] = {}
        self._suspect: set[str] = set()
        self._undecided: dict[str, tuple[int, int]] = {}
        """For each site that is to be trained again: where its traces begin, and the tries so far."""
        self._pool: ProcessPoolExecutor | None = None

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(self._config.check_s)
                for site in list(self._registry.sites.values()):
                    try:
                        await self._attend(site)
                    except Exception as error:  # one site's odd traces must not stop the others' learning
                        text = str(error) if isinstance(error, GotlError) else repr(error)
                        self._undecided.pop(site.name, None)
                        site.learning = f"failed: {text}"
                        self._report("learning_failed", site=site.name, error=text)
        finally:
            for child in multiprocessing.active_children():
                child.kill()

    async def _attend(self, site: Site) -> None:
        if site.record.train_after_id is None:
            await self._check(site)
        running = site.running_policy()
        if site.record.train_after_id is not None and running:
            try:
                await self._train(site, running)
            except Exception:
                self._end_training(site)
                raise
            self._end_training(site)

    async def _check(self, site: Site) -> None:
        record, after_id = site.record, self._checked_id.get(site.name, self._first_id)
        network = record.network or self._assumed
        for_fit = site.name in self._suspect or site.name in self._undecided
        found = await self._in_child("check", site, after_id, network, for_fit)
        if found is None:
            return
        self._checked_id[site.name], errors = found
        figures = {name: round(value, 3) for name, value in errors}
        if not has_drifted(errors, record.fit_errors):
            self._suspect.discard(site.name)
            site.learning = "the network matches its fit"
            self._report("network_checked", site=site.name, matches=True, **figures)
            if site.name in self._undecided:
                site.learning = "the last verdict was open: refitting on longer traces"
                await self._refit(site, self._undecided[site.name][0], network)
        elif site.name not in self._suspect:
            # It may pass; and if it does not, the next window holds only the new network.
            self._suspect.add(site.name)
            site.learning = "the network may have changed"
            self._report("network_checked", site=site.name, matches=False, **figures)
        else:
            self._suspect.discard(site.name)
            site.learning = "the network has changed: refitting"
            self._report("network_changed", site=site.name, **figures)
            self._undecided.pop(site.name, None)
            await self._refit(site, after_id, network if record.network or self._config.network else None)

    async def _refit(self, site: Site, after_id: int, start: dict[str, Any] | None) -> None:
        record = site.record
        fit = await self._in_child("refit", site, after_id, start, self._config.effort)
        (record.network, record.fit_errors), record.train_after_id = fit, after_id
        self._registry.save(site)
        figures = {name: round(value, 3) for name, value in record.fit_errors}
        self._report("network_refitted", site=site.name, **figures)

    async def _train(self, site: Site, running: str) -> None:
        config, record = self._config, site.record
        site.learning = f"the network has changed: training against {running}"
        self._report("training_started", site=site.name, rival=running)
        own = [
            str(self._registry.model_path(each.sha256)) for each in record.versions if each.name == running
        ]
        settings = own + config.policy, config.plant, config.effort, config.cluster
        after_id = record.train_after_id or 0
        tries = 1 + self._undecided.pop(site.name, (after_id, 0))[1]
        new: Retrained = await self._in_child("train", site, after_id, record.network, running, *settings)
        facts = {"site": site.name, "rival": running, "gain": round(new.gain, 3), "verdict": new.verdict}
        if not new.better:
            if again := new.undecided and tries < _MOST_TRIES:
                self._undecided[site.name] = after_id, tries
            site.learning = f"retrained. {new.verdict}" + again * " It will try again on longer traces."
            self._report("model_discarded", **facts, tries_again=again)
            return
        policy = await asyncio.to_thread(load_model, new.model, "just trained")
        version = self._registry.add(site, policy, new.gain, f"against {running}")
        site.learning = f"retrained, and offered version {version.number}"
        self._report("model_offered", **facts, version=version.number)
        if config.auto_promote:
            self._registry.promote(site, version.number)

    def _end_training(self, site: Site) -> None:
        site.record.train_after_id = None
        self._registry.save(site)

    async def _in_child(self, function: str, site: Site, *arguments: Any) -> Any:
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _begin_child)
        call = self._pool.submit(_call, function, self._archive, site.name, *arguments)
        try:
            return await asyncio.wrap_future(call)
        except BrokenProcessPool:
            self._pool = None
            raise GotlError("the training process died, perhaps for lack of memory") from None


def _call(function: str, *arguments: Any) -> Any:
    return getattr(import_module("gotl_models.fleet.work"), function)(*arguments)


def _begin_child() -> None:
    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    os.nice(10)  # taking in traces, and any control loop on this host, come first
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=follow_parent, daemon=True).start()
