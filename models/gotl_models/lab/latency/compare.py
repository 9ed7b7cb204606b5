"""Times gotl and its peers in turn, a short block each, so that all meet the same machine."""

import statistics
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass

from gotl.client.status import fetch_status
from gotl_models.lab.latency import paths
from gotl_models.lab.latency.witness import value_at
from gotl_models.lab.process import LabDaemon, cpu_s, free_port, resident_mb, udp_url
from gotl_models.lab.rig import LabRig
from gotl_models.progress import Advance
from gotl_protocol.errors import GotlError

ECHO, PAIR, MQTT, ZENOH = "socat echo", "socat relay pair", "Mosquitto with aiomqtt", "Zenoh"
_PEERS = {ECHO: paths.socat_echo, PAIR: paths.socat_pair, MQTT: paths.mqtt, ZENOH: paths.zenoh_peers}
_PERIOD_S = 0.01
_PACED_BLOCK = 50
_HOT_BLOCK = 500
_STARTS = 5


@dataclass(frozen=True)
class Latencies:
    measure: str
    path: str
    paced_median_us: float
    paced_p99_us: float
    hot_median_us: float
    hot_p99_us: float


@dataclass(frozen=True)
class Comparison:
    subject: str
    """The path of the policy that was asked for."""
    rows: list[Latencies]
    missing: dict[str, str]
    """Peers that could not run, and why."""
    core_share: float
    resident_mb: float
    ready_s: float


def compare(policy: str, rounds: int, advance: Advance) -> Comparison:
    subject, missing = f"gotl, `{policy}`", {}
    with ExitStack() as stack:
        rig, link = stack.enter_context(LabRig()), udp_url(free_port())
        receiver = LabDaemon(rig, "receiver", "receiver", link)
        sensor = LabDaemon(rig, "sensor", "sensor", link, "--loop", 1, "--policy", policy)
        ready_s = statistics.median(_restart_s(sensor) for _ in range(min(rounds, _STARTS)))
        sensors = {subject: sensor}
        if policy != "all":
            sensors["gotl, `all`"] = LabDaemon(rig, "plain", "sensor", link, "--loop", 2, "--policy", "all")
        rig.wait_for(
            lambda: all(fetch_status(each.socket, 30.0)["healthy"] for each in sensors.values()),
            "the sensors to reach the receiver",
        )
        timers = {
            name: stack.enter_context(paths.gotl_path(each, receiver, loop))
            for loop, (name, each) in enumerate(sensors.items(), 1)
        }
        for name, peer in _PEERS.items():
            try:
                timers[name] = stack.enter_context(peer(rig))
            except GotlError as error:
                missing[name] = str(error)

        times: dict[tuple[str, str], tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
        used_s = memory_mb = 0.0
        # All paced rounds come first: a burst changes the period that a sensor has learned.
        for hot, (count, period_s) in enumerate(((_PACED_BLOCK, _PERIOD_S), (_HOT_BLOCK, 0.0))):
            for first in range(0, rounds * count, count):
                lines = [b'{"step":%d,"x":[%r]}\n' % (k, value_at(k)) for k in range(first, first + count)]
                for name, timer in timers.items():
                    before_s = cpu_s(sensor.process.pid)
                    for measure, taken in timer(lines, period_s).items():
                        times[measure, name][hot].extend(taken)
                    if name == subject and not hot:
                        used_s += cpu_s(sensor.process.pid) - before_s
                        memory_mb = resident_mb(sensor.process.pid)
                advance(not hot)
        rows = [
            Latencies(*key, *_quantiles_us(paced), *_quantiles_us(hot))
            for key, (paced, hot) in sorted(times.items(), key=lambda item: item[0][0])
        ]
        share = used_s / (rounds * _PACED_BLOCK * _PERIOD_S)
        return Comparison(subject, rows, missing, share, memory_mb, ready_s)


def _restart_s(daemon: LabDaemon) -> float:
    daemon.stop()
    began_s = time.monotonic()
    daemon.start()
    return time.monotonic() - began_s


def _quantiles_us(times_s: list[float]) -> tuple[float, float]:
    ordered = sorted(times_s) or [float("nan")]
    return 1e6 * statistics.median(ordered), 1e6 * ordered[int(0.99 * len(ordered))]
