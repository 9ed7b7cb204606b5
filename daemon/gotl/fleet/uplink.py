"""A daemon's tie to its trainer: spooled traces and a presence go up, receipts and orders come down."""

import asyncio
import fcntl
import os
import time
from collections import Counter
from functools import partial
from itertools import islice
from typing import Any

from gotl.fleet.batcher import Batcher
from gotl.fleet.bus import BrokerSession, Bus
from gotl.fleet.keys import read_public_key
from gotl.fleet.recorder import daemon_name, origin_of, settings_of
from gotl.fleet.spool import Spool
from gotl.fleet.store import ModelStore
from gotl.fleet.updater import Updater
from gotl.monitoring.logs import log
from gotl.receiver.service import ReceiverService
from gotl.runtime import systemd
from gotl.runtime.tasks import first_of, nap, stop, until
from gotl.sensor.service import SensorService
from gotl.service.fleet_config import FleetConfig
from gotl_protocol.errors import GotlError
from gotl_protocol.fleet.batch import BatchId
from gotl_protocol.fleet.messages import (
    PRESENCE_EVERY_S,
    Acknowledgement,
    BadMessage,
    Order,
    Presence,
    open_signed,
)
from gotl_protocol.fleet.topics import PRESENCE, TRACES, Address, model_topic, order_topic

_WINDOW = 8  # batches on their way at once
_RESEND_S = 5.0
_FETCH_AGAIN_S = 30.0
_LOOK_S = 0.2
_FAREWELL_S = 1.0
_MAX_QUEUED = 64
_MOST_COUNTED = 256


class Uplink:
    name = "fleet"

    def __init__(self, service: SensorService | ReceiverService, config: FleetConfig) -> None:
        self._service, self._config = service, config
        self._address = Address(config.site, config.gateway, daemon_name(service))
        self._key = read_public_key(config.trainer_key_file)
        self._bus = Bus(
            config, config.gateway, ":".join(("gotl", *self._address)), service.report, _MAX_QUEUED
        )
        self._updater: Updater | None = None
        self._refused: Counter[str] = Counter()
        self._stored = 0
        self._flying: dict[BatchId, float] = {}
        self._unanswered = False
        self._wake, self._closing = asyncio.Event(), asyncio.Event()

    async def start(self) -> None:
        service, config = self._service, self._config
        folder = (config.state_dir or systemd.state_dir()) / f"{config.site}.{self._address.daemon}"
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._spool = Spool(folder / "spool", int(config.spool_mb * 2**20))
        except BlockingIOError:
            raise GotlError(
                f"another daemon is using {folder}; give each radio channel its own site"
            ) from None
        except OSError as error:
            raise GotlError(f"cannot use {folder}: {error.strerror}; set state_dir under [fleet]") from error
        self._batcher = Batcher(
            origin_of(service),
            partial(settings_of, service),
            config.batch_s,
            self._spool.add,
            service.report,
            self._wake,
        )
        service.rows.append(self._batcher.take)
        will = self._address.up(PRESENCE), self._presence(online=False)
        self._tasks = [asyncio.create_task(self._bus.run(self._serve, self._on_message, will))]
        if isinstance(service, SensorService) and config.take_models:
            self._updater = Updater(service, ModelStore(folder), self._address.name)
            self._tasks.append(asyncio.create_task(self._updater.run()))
        for task in self._tasks:
            task.add_done_callback(_log_fault)

    def status(self) -> dict[str, Any]:
        notes = [self._bus.problem, self._batcher.problem, *(self._updater.notes() if self._updater else ())]
        if self._bus.up and self._unanswered:
            notes.append(
                "no trainer signs for the traces, so they are spooled; check it and the broker's ACL"
            )
        if self._refused["unsigned"]:
            notes.append("messages without the trainer's signature have come; check trainer_key_file")
        return {
            "broker": self._config.broker,
            "connected": self._bus.up,
            "site": self._config.site,
            "daemon": self._address.name,
            "spooled_batches": len(self._spool),
            "counters": self._batcher.counters
            | {"batches_stored": self._stored, "batches_dropped": self._spool.dropped},
            "refused": dict(self._refused),
            **(self._updater.describe() if self._updater else {}),
            "notes": list(filter(None, notes)),
        }

    async def close(self) -> None:
        await self._batcher.finish()
        if self._updater:
            await stop(self._tasks.pop())
            await self._updater.close()
        self._closing.set()
        if self._bus.up:
            await asyncio.wait(self._tasks, timeout=2 * _FAREWELL_S)
        await stop(*self._tasks)

    async def _serve(self, session: BrokerSession) -> None:
        orders = [order_topic(self._config.site)] if self._updater else []
        await session.subscribe([self._address.receipts, *orders])
        await first_of(self._send_traces(session), self._announce(session), self._fetch(session))

    async def _send_traces(self, session: BrokerSession) -> None:
        self._flying.clear()
        while True:
            if self._flying and time.monotonic() - min(self._flying.values()) > _RESEND_S:
                self._flying.clear()
                self._unanswered = True
            # One batch at a time is enough to find out when the trainer is back.
            window = 1 if self._unanswered else _WINDOW
            batches = await self._batcher.on_disk(self._spool.oldest, window, set(self._flying))
            for batch_id, batch in batches.items():
                self._flying[batch_id] = time.monotonic()
                await session.send(self._address.up(TRACES), batch)
            await nap(self._wake, 1.0)

    async def _announce(self, session: BrokerSession) -> None:
        topic, told, told_s = self._address.up(PRESENCE), b"", 0.0
        while not self._closing.is_set():
            presence = self._presence(online=True)
            if presence != told or time.monotonic() - told_s > PRESENCE_EVERY_S:
                told, told_s = presence, time.monotonic()
                await session.retain(topic, presence)
            await asyncio.sleep(_LOOK_S)
        # A broker sends the will only for a connection that breaks.
        await session.retain(topic, self._presence(online=False))
        await until(lambda: self._unanswered or not len(self._spool), _FAREWELL_S)

    async def _fetch(self, session: BrokerSession) -> None:
        """A model is retained at the broker, so subscribing asks for it."""
        while updater := self._updater:
            if wanted := updater.wanted:
                topic = model_topic(self._config.site, wanted)
                await session.subscribe([topic])
                await until(lambda: updater.wanted != wanted, _FETCH_AGAIN_S, _LOOK_S)
                await session.unsubscribe(topic)
            await asyncio.sleep(_LOOK_S)
        await asyncio.Future()

    def _on_message(self, topic: str, payload: bytes) -> None:
        try:
            if topic == self._address.receipts:
                self._on_receipt(open_signed(Acknowledgement, self._key, topic, payload))
            elif self._updater is None or not payload:  # an empty one withdraws a retained message
                return
            elif topic == order_topic(self._config.site):
                self._updater.on_order(open_signed(Order, self._key, topic, payload))
            else:
                self._updater.on_model(topic.rpartition("/")[2], payload)
        except BadMessage as error:
            self._refused[error.why] += 1
            self._service.report("message_refused", topic=topic[:200], why=error.why, error=str(error))

    def _on_receipt(self, receipt: Acknowledgement) -> None:
        stored = [BatchId(bytes.fromhex(receipt.boot), seq) for seq in receipt.seqs]
        self._batcher.on_disk(self._spool.release, stored)
        self._stored += sum(self._flying.pop(batch_id, None) is not None for batch_id in stored)
        self._unanswered = False
        self._wake.set()

    def _presence(self, online: bool) -> bytes:
        facts: dict[str, Any] = {"online": online, "role": self._service.role}
        if online and isinstance(self._service, SensorService):
            loops, files = self._service.loops, self._service.files
            # Of the first few: this runs five times a second, and a gateway may have thousands.
            policies = Counter(source.policy_name for source in islice(loops.values(), _MOST_COUNTED))
            usual = self._service.model or files.policies[files.config.policy]
            policy = policies.most_common(1)[0][0] if policies else usual.name
            facts |= {"loops": files.numbers, "loop_count": len(loops), "policy": policy[:400]}
            facts |= self._updater.describe() if self._updater else {}
        return Presence(**facts).model_dump_json().encode()


def _log_fault(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and task.exception():
        log.error("internal_error", detail="a fleet task ended", exc_info=task.exception())
