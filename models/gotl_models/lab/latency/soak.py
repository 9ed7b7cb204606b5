"""A long run of all kinds of traffic under a round of faults. The two daemons that are weighed never restart."""

import signal
import socket
import statistics
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import cycle

from gotl_models.lab.apps import wait_until_up
from gotl_models.lab.latency.bustle import SENSOR_WORDS, Bustle
from gotl_models.lab.latency.ledger import Ledger
from gotl_models.lab.latency.relay import BLACKOUT, CLEAN, HOSTILE, Faults, FaultyRelay
from gotl_models.lab.latency.witness import Witness
from gotl_models.lab.process import LabDaemon, descriptors, free_port, resident_mb, udp_url
from gotl_models.lab.rig import LabRig
from gotl_models.progress import Advance

RATE_HZ = 1000.0
_FAULT_S = 2.0
_CALM_S = 1.0
_CROWD = 400
_PATHS = {
    "a hostile path": HOSTILE,
    "a blackout": BLACKOUT,
    "50% loss": Faults(lose=0.5),
    "a long queue": Faults(delay_s=1.2),
    "no way back": Faults(one_way=True),
}


@dataclass(frozen=True)
class Growth:
    """Medians over the second quarter of the run, when buffers have filled, and over the last."""

    early_mb: float
    late_mb: float
    early_descriptors: float
    late_descriptors: float


@dataclass(frozen=True)
class Soak:
    minutes: float
    faults: int
    counts: dict[str, int]
    wrong: dict[str, int]
    first_wrong: str
    """When, and after which fault; empty if never."""
    footprints: dict[str, Growth]


def soak(minutes: float, policy: str, advance: Advance) -> Soak:
    with ExitStack() as stack:
        rig, port = stack.enter_context(LabRig()), free_port()
        relay = stack.enter_context(FaultyRelay(port))
        saving = ("--incident-dir", rig.folder / "incidents")
        receiver = LabDaemon(rig, "receiver", "receiver", udp_url(port), *saving)
        own = ("--loop", 1, "--policy", policy, *SENSOR_WORDS)
        sensor = LabDaemon(rig, "sensor", "sensor", relay.url, *own, *saving)
        other = LabDaemon(rig, "other", "sensor", udp_url(port), "--loop", 2, "--policy", "all")
        wait_until_up(rig, sensor.socket)
        bustle = stack.enter_context(Bustle(sensor.socket, receiver.socket))
        witnesses = [
            stack.enter_context(Witness(sensor.socket, receiver.socket, 1, RATE_HZ)),
            stack.enter_context(Witness(other.socket, receiver.socket, 2, 20.0)),
        ]
        upsets = {"a freeze of": _freeze, "a reload of": _reload, "a crowd at": _crowd}
        faults: dict[str, Callable[[], object]] = {
            **{name: partial(_spoil, relay, each) for name, each in _PATHS.items()},
            **{
                f"{name} the {daemon.name}": partial(upset, daemon)
                for name, upset in upsets.items()
                for daemon in (sensor, receiver)
            },
            "a kill of the second sensor": other.kill,
            "its start": other.start,
        }
        books: list[Witness | Ledger] = [*witnesses, bustle.ledger]
        readings: dict[LabDaemon, list[tuple[float, int]]] = {sensor: [], receiver: []}
        wrong: Counter[str] = Counter()
        began_s, first_wrong = time.monotonic(), ""
        for count, (name, fault) in enumerate(cycle(faults.items())):
            lap_s = time.monotonic()
            if lap_s - began_s >= minutes * 60 and count:
                break
            fault()
            for witness, daemon in zip(witnesses, (sensor, other), strict=True):
                if daemon.name in rig.processes and witness.time_to_flow_s() == float("inf"):
                    wrong["no_recovery"] += 1
            if other.name not in rig.processes:  # its next start begins a new log
                wrong += _bugs(rig, other)
            bustle.settle()
            if not first_wrong and (wrong or any(any(each.wrong.copy().values()) for each in books)):
                first_wrong = f"after {name} at {lap_s - began_s:.0f} s"
            time.sleep(_CALM_S)
            rig.check()
            for daemon, past in readings.items():
                past.append((resident_mb(daemon.process.pid), descriptors(daemon.process.pid)))
            advance(min(time.monotonic(), began_s + minutes * 60) - lap_s)
        for daemon in (sensor, receiver, other):
            if daemon.name in rig.processes:
                wrong += _bugs(rig, daemon)
        stack.close()  # the threads have stopped counting
        return Soak(
            (time.monotonic() - began_s) / 60,
            count,
            dict(sum((each.counts for each in books), Counter())),
            dict(sum((each.wrong for each in books), +wrong)),
            first_wrong,
            {daemon.name: _footprint(past) for daemon, past in readings.items()},
        )


def _bugs(rig: LabRig, daemon: LabDaemon) -> Counter[str]:
    return Counter(internal_error=(rig.folder / f"{daemon.name}.log").read_text().count('"internal_error"'))


def _footprint(readings: list[tuple[float, int]]) -> Growth:
    quarter = max(1, len(readings) // 4)
    early, late = readings[quarter : 2 * quarter] or readings, readings[-quarter:]
    return Growth(*(statistics.median(each[i] for each in part) for i in (0, 1) for part in (early, late)))


def _spoil(relay: FaultyRelay, faults: Faults) -> None:
    relay.faults = faults
    time.sleep(_FAULT_S)
    relay.faults = CLEAN


def _freeze(daemon: LabDaemon) -> None:
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        time.sleep(_FAULT_S)
    finally:
        daemon.process.send_signal(signal.SIGCONT)


def _reload(daemon: LabDaemon) -> None:
    daemon.process.send_signal(signal.SIGHUP)


def _crowd(daemon: LabDaemon) -> None:
    """More connections than the daemon takes. None reads, and one writes a megabyte with no end of line."""
    with ExitStack() as stack:
        for number in range(_CROWD):
            app = stack.enter_context(socket.socket(socket.AF_UNIX))
            app.settimeout(_FAULT_S)
            with suppress(OSError):
                app.connect(str(daemon.socket))
                if number == 0:
                    app.sendall(b"nonsense\n" * 100 + b"[" * 2**20)
        time.sleep(_CALM_S)
