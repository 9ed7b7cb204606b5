"""The trainer's process: the broker, the operator's socket, and the tick that moves rollouts on."""

import asyncio
import base64
import contextlib
import fcntl
import os
import signal
import time
from collections import Counter
from typing import Any, Literal

import orjson
import structlog
import uvloop
from pydantic import BaseModel, ValidationError

from gotl.apps.listener import claim
from gotl.fleet.bus import BrokerSession, Bus
from gotl.monitoring.logs import LogWriter
from gotl.policies import load_model
from gotl.runtime import systemd
from gotl.runtime.tasks import first_of
from gotl_models.fleet.config import TrainerConfig
from gotl_models.fleet.intake import BatchIntake
from gotl_models.fleet.learner import Learner
from gotl_models.fleet.publisher import Publisher
from gotl_models.fleet.registry import Registry, trainer_key
from gotl_models.fleet.site import Site
from gotl_models.traces.archive import FILE_NAME, Archive
from gotl_protocol.errors import GotlError, settings_errors
from gotl_protocol.fleet.messages import FORMAT, BadMessage, Presence, parse, sign
from gotl_protocol.fleet.topics import EVERYTHING_UP, TRACES, Address, parse_up
from gotl_protocol.policies.card import MAX_MODEL_BYTES

MAX_DAEMONS_PER_SITE = 4096
_TICK_S = 0.2
_MAX_QUEUED = 20_000
_WARNINGS = frozenset(
    ("broker_down", "message_refused", "learning_failed", "model_not_sent", "rolled_back", "site_not_saved")
)


class Request(BaseModel):
    command: Literal["list", "show", "promote", "rollback"]
    site: str | None = None
    version: int = 0
    model: str | None = None
    """A file to promote, in base64."""


def report(event: str, **fields: object) -> None:
    log = structlog.get_logger()
    (log.warning if event in _WARNINGS else log.info)(event, **fields)


def run_trainer(config: TrainerConfig) -> None:
    """Serve until SIGTERM or SIGINT."""
    config.state_dir.mkdir(0o700, parents=True, exist_ok=True)
    try:
        fcntl.flock(os.open(config.state_dir, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise GotlError(f"another trainer is using {config.state_dir}; stop it first") from None

    async def serve() -> None:
        with settings_errors():
            trainer = Trainer(config)
        await trainer.serve()

    logs = LogWriter()
    try:
        with claim(config.socket_path):
            uvloop.run(serve())
    finally:
        logs.close()


class Trainer:
    def __init__(self, config: TrainerConfig) -> None:
        self._config = config
        self._key = trainer_key(config.state_dir)
        self._bus = Bus(config, config.user, f"gotl:{config.user}", report, _MAX_QUEUED)
        self._registry = Registry(config, report)
        archive = Archive(config.state_dir / FILE_NAME, int(config.storage_mb * 2**20))
        self._intake = BatchIntake(archive, lambda address, error: self._refuse(address.up(TRACES), error))
        self._publisher = Publisher(self._registry, self._bus, self._key, report)
        self._learner = Learner(config, self._registry, report, archive.newest_id())
        self._refused: Counter[str] = Counter()

    async def serve(self) -> None:
        stop, path = asyncio.Event(), self._config.socket_path
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        umask = os.umask(0o077)  # whoever can connect can have any model signed
        server = await asyncio.start_unix_server(self._answer, path, limit=2 * MAX_MODEL_BYTES)
        os.umask(umask)
        report("started", role="trainer", socket=str(path), key=str(self._config.state_dir / "trainer.pub"))
        systemd.notify("READY=1")
        try:
            await first_of(
                stop.wait(), self._bus.run(self._serve, self._on_message), self._tick(), self._learner.run()
            )
        finally:
            systemd.notify("STOPPING=1")
            server.close()
            path.unlink(missing_ok=True)
            await self._intake.on_disk(self._intake.archive.close)
        report("stopped", role="trainer")

    async def _serve(self, session: BrokerSession) -> None:
        await session.subscribe([EVERYTHING_UP])
        await first_of(self._sign_for_traces(session), self._publisher.serve(session))

    async def _sign_for_traces(self, session: BrokerSession) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            for address, receipt in await self._intake.store():
                await session.send(address.receipts, sign(self._key, address.receipts, receipt))

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            systemd.notify("WATCHDOG=1")
            for site in self._registry.sites.values():
                order = site.record.order
                site.review(time.time())
                if site.record.order is not order or site.name in self._registry.unsaved:
                    self._registry.save(site)

    def _on_message(self, topic: str, payload: bytes) -> None:
        try:
            if source := parse_up(topic):
                self._from_daemon(*source, payload)
            else:
                raise BadMessage("malformed", "no daemon uses this topic")
        except BadMessage as error:
            self._refuse(topic, error)

    def _from_daemon(self, address: Address, kind: str, payload: bytes) -> None:
        if kind == TRACES:
            self._intake.take(address, payload)
        elif payload:
            presence = parse(Presence, payload)
            site = self._registry.site(address.site)
            if len(site.daemons) >= MAX_DAEMONS_PER_SITE and address.name not in site.daemons:
                raise BadMessage("oversized", f"a site has up to {MAX_DAEMONS_PER_SITE} daemons")
            site.hear(address.name, presence, time.time())
        elif address.site in self._registry.sites:  # someone has cleared a retired daemon's retained presence
            self._registry.sites[address.site].forget(address.name)

    def _refuse(self, topic: str, error: BadMessage) -> None:
        self._refused[error.why] += 1
        report("message_refused", topic=topic[:200], why=error.why, error=str(error))

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError), contextlib.closing(writer):
            try:
                answer = await self._obey(Request.model_validate_json(await reader.readline()))
            except (ValidationError, ValueError):
                answer = {
                    "error": "this is a trainer's socket, for `gotl model list`, show, promote and rollback"
                }
            except (GotlError, OSError) as error:
                answer = {"error": str(error)}
            writer.write(orjson.dumps({"format": FORMAT, "role": "trainer"} | answer) + b"\n")
            await writer.drain()

    async def _obey(self, request: Request) -> dict[str, Any]:
        registry = self._registry
        if request.command == "list":
            return await self._describe(
                [registry.find(request.site)] if request.site else [*registry.sites.values()]
            )
        site, number = registry.find(request.site), request.version
        if request.command == "show":
            version = site.version(number)
            return {
                "version": version.model_dump(),
                "model": base64.b64encode(registry.read_model(version.sha256)).decode(),
            }
        if request.command == "rollback":
            number = site.roll_back("by an operator", time.time()).version
            registry.save(site)
        else:
            if request.model is not None:
                policy = await asyncio.to_thread(
                    load_model, base64.b64decode(request.model), "that was given"
                )
                number = registry.add(site, policy).number
            registry.promote(site, number)
        return {
            "site": site.name,
            "version": number,
            "order": site.record.order.model_dump(),
            "connected": self._bus.up,
        }

    async def _describe(self, sites: list[Site]) -> dict[str, Any]:
        archive = self._intake.archive
        counts, size_bytes = await self._intake.on_disk(lambda: (archive.counts(), archive.size_bytes()))

        def daemon(site: Site, name: str) -> dict[str, Any]:
            batches, gaps = counts.get((site.name, name), (0, 0))
            facts = {
                "name": name,
                "online": site.is_online(name, time.time()),
                "batches": batches,
                "gaps": gaps,
            }
            return site.daemons[name].model_dump(exclude={"format"}) | facts

        return {
            "pid": os.getpid(),
            "broker": self._config.broker,
            "connected": self._bus.up,
            "problems": list(
                filter(None, (self._bus.problem, self._intake.problem, *self._registry.unsaved.values()))
            ),
            "stored_bytes": size_bytes,
            "counters": self._intake.counters,
            "refused": self._refused,
            "sites": [
                {
                    "name": site.name,
                    "learning": site.learning,
                    "problems": self._publisher.problems(site),
                    **site.record.model_dump(include={"versions", "order", "network"}),
                    "daemons": [daemon(site, name) for name in sorted(site.daemons)],
                }
                for site in sorted(sites, key=lambda site: site.name)
            ],
        }
