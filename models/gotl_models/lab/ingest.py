"""A synthetic fleet, for measuring what taking in its traces costs a real trainer."""

import asyncio
import math
import os
import random
import resource
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import uvloop
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from gotl.fleet.bus import BrokerSession, Bus
from gotl.fleet.keys import read_public_key
from gotl.runtime.tasks import stop, until
from gotl.service.fleet_config import BrokerConfig
from gotl_models.fleet.control import ask_trainer
from gotl_models.lab.broker import Mosquitto
from gotl_models.lab.rig import LabRig
from gotl_models.progress import progress
from gotl_protocol.errors import GotlError
from gotl_protocol.fleet.batch import BatchBuilder, BatchId, Origin, renamed
from gotl_protocol.fleet.messages import Acknowledgement, Presence, open_signed
from gotl_protocol.fleet.topics import PRESENCE, TRACES, Address
from gotl_protocol.records.trace import Arrival, Control, SensorRow

_BATCH_S = 2  # a daemon's default
_SITE_SENSORS = 20
_ADMITTED = 0.25
_CONNECT_S = 60.0
_DRAIN_S = 30.0


@dataclass(frozen=True)
class Ingest:
    seconds: float
    samples_sent: int
    samples_stored: int
    rows_stored: int
    stored_mb: float
    trainer_cpu_s: float
    trainer_peak_mb: float
    broker_cpu_s: float
    median_receipt_ms: float
    slowest_receipt_ms: float


def measure_ingest(sensors: int, rate_hz: int, seconds: int) -> Ingest:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most_files < 1.1 * sensors + 100:
        raise GotlError(f"{sensors:,} connections need more than {most_files:,} open files; raise ulimit -Hn")
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65_536), most_files))
    with LabRig() as rig, Mosquitto(rig.folder, "allow_anonymous true\nmax_queued_messages 20000") as broker:
        config = rig.folder / "trainer.toml"
        config.write_text(f'broker = "{broker.url}"\nstate_dir = "trainer"\ncheck_s = 1e6\n')
        rig.start("trainer", "trainer", "--config", config)
        socket = rig.folder / "trainer/socket"
        rig.wait_for(lambda: socket.exists() and ask_trainer(socket, "list")["connected"], "the trainer")
        pids = rig.processes["trainer"].pid, broker.process.pid
        return uvloop.run(_run(broker.url, socket, pids, sensors, rate_hz, seconds // _BATCH_S))


class _Daemon:
    def __init__(self, address: Address, batches: list[bytes], key: Ed25519PublicKey) -> None:
        self.address, self._batches, self._key = address, batches, key
        self.session: BrokerSession | None = None
        self.sent_s: dict[int, float] = {}
        self.waited_s: list[float] = []

    async def serve(self, session: BrokerSession) -> None:
        await session.subscribe([self.address.receipts])
        presence = Presence(online=True, role="sensor" if self.address.daemon == "sensor" else "receiver")
        await session.retain(self.address.up(PRESENCE), presence.model_dump_json().encode())
        self.session = session
        await asyncio.Future()

    def on_receipt(self, topic: str, payload: bytes) -> None:
        for seq in open_signed(Acknowledgement, self._key, topic, payload).seqs:
            self.waited_s.append(time.monotonic() - self.sent_s.pop(seq))

    async def send(self, rounds: int, advance: Callable[[float], None]) -> None:
        boot, start_s = os.urandom(8), time.monotonic()
        phase = random.random()
        for seq, batch in enumerate(self._batches * rounds):
            await asyncio.sleep(start_s + (seq + phase) * _BATCH_S / len(self._batches) - time.monotonic())
            self.sent_s[seq] = time.monotonic()
            assert self.session is not None
            await self.session.send(self.address.up(TRACES), renamed(batch, BatchId(boot, seq)))
            advance(1 / len(self._batches))


async def _run(
    url: str, socket: Path, pids: tuple[int, int], sensors: int, rate_hz: int, rounds: int
) -> Ingest:
    key = read_public_key(socket.with_name("trainer.pub"))
    of_sensor, of_receiver = _batches(rate_hz)
    daemons = [
        _Daemon(Address(f"site{i // _SITE_SENSORS}", f"gw{i}", "sensor"), of_sensor, key)
        for i in range(sensors)
    ]
    daemons += [
        _Daemon(Address(f"site{i}", f"hub{i}", "receiver"), of_receiver, key)
        for i in range(math.ceil(sensors / _SITE_SENSORS))
    ]
    config, tasks = BrokerConfig(broker=url, keepalive_s=30), []
    try:
        for daemon in daemons:
            bus = Bus(config, daemon.address.gateway, daemon.address.gateway, lambda event, **_: None, 64)
            tasks.append(asyncio.create_task(bus.run(daemon.serve, daemon.on_receipt)))
            await asyncio.sleep(0.002)
        if not await until(lambda: all(daemon.session for daemon in daemons), _CONNECT_S, 0.05):
            raise GotlError("the broker did not take all the connections; try fewer --sensors")
        before_s = [_cpu_s(pid) for pid in pids]
        with progress("Sending traces", rounds * len(daemons)) as advance:
            await asyncio.gather(*(daemon.send(rounds, advance) for daemon in daemons))
        await until(lambda: not any(daemon.sent_s for daemon in daemons), _DRAIN_S, 0.05)
        trainer_s, broker_s = (_cpu_s(pid) - began_s for pid, began_s in zip(pids, before_s, strict=True))
    finally:
        await stop(*tasks)
    status = ask_trainer(socket, "list")
    waits_ms = [1000 * each for daemon in daemons for each in daemon.waited_s] or [math.inf]
    peak_kb = Path(f"/proc/{pids[0]}/status").read_text().partition("VmHWM:")[2].split()[0]
    return Ingest(
        seconds=rounds * _BATCH_S,
        samples_sent=sensors * rate_hz * rounds * _BATCH_S,
        samples_stored=status["counters"]["samples"],
        rows_stored=status["counters"]["rows"],
        stored_mb=status["stored_bytes"] / 2**20,
        trainer_cpu_s=trainer_s,
        trainer_peak_mb=int(peak_kb) / 1024,
        broker_cpu_s=broker_s,
        median_receipt_ms=statistics.median(waits_ms),
        slowest_receipt_ms=max(waits_ms),
    )


def _batches(rate_hz: int) -> tuple[list[bytes], list[bytes]]:
    """What a sensor, and what a receiver, sends in one batch period. Values are noise, so they pack badly."""
    rng, sensor, receiver = random.Random(0), [BatchBuilder()], [BatchBuilder()]

    def add(builders: list[BatchBuilder], row: SensorRow | Arrival | Control) -> None:
        if builders[-1].full:
            builders.append(BatchBuilder())
        builders[-1].add(row)

    for step in range(rate_hz * _BATCH_S):
        for loop in range(_SITE_SENSORS):
            time_ms, sent, x = (
                1e6 + 1000 * step / rate_hz + rng.random(),
                rng.random() < _ADMITTED,
                [rng.gauss()],
            )
            if loop == 0:
                fate = (25, False, True) if sent else (None, None, None)
                add(sensor, SensorRow(loop, 1, step, time_ms, x, None, sent, "policy", "default", *fate))
            add(receiver, Control(loop, 1, step, time_ms, [rng.gauss()]))
            if sent:
                add(receiver, Arrival(loop, 1, step, time_ms, x, 10 * rng.random(), 25))
    of_sensor, of_receiver = (
        [each.encode(BatchId(b"", 0), Origin(""), 0.0) for each in side] for side in (sensor, receiver)
    )
    return of_sensor, of_receiver


def _cpu_s(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
