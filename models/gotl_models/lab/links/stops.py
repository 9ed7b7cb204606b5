"""How soon a stop comes down a lossy link whose uplink is offered five times what it can carry."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass

import numpy as np

from gotl_models.lab.apps import App, Clock
from gotl_models.lab.links import daemons
from gotl_models.lab.links.peers import SETTINGS, MqttPeer, Peer, ZenohPeer
from gotl_models.lab.links.sections import BenchSetup, Measured
from gotl_models.lab.namespaces import Bottleneck, LabNetwork
from gotl_models.lab.plants import PERIOD_S, Floats
from gotl_models.lab.rig import LabRig
from gotl_models.lab.trials import take_precedence

_LINE = Bottleneck(96, delay_ms=20, loss=0.1)
_TELEMETRY = (15, 10)  # loops, and float64 values in each: 480 kbit/s
_GAP_S = (0.025, 0.075)
_WARMUP_S = 2.0
_LAST_WAIT_S = 10.0
_COLUMNS = {
    "transport": "Transport",
    "settings": "Settings",
    "median_ms": "Median (ms)",
    "p99_ms": "99% (ms)",
    "worst_ms": "Worst (ms)",
    "lost": "Lost",
    "repeated": "Repeated",
    "uplink_kbit_s": "Uplink carried (kbit/s)",
}


@dataclass(frozen=True)
class StopTimes:
    median_ms: float
    p99_ms: float
    worst_ms: float
    lost: int
    repeated: int
    uplink_kbit_s: float
    held_share: float


async def run(bench: BenchSetup) -> list[Measured]:
    count = 100 if bench.quick else 1000
    reliable = [
        peer
        for peer in SETTINGS
        if (peer.writes == "corked" if isinstance(peer, MqttPeer) else peer.over == "tcp")
    ]
    ways = [(peer, apart) for peer in reliable for apart in (False, True)]
    if not bench.thorough:
        ways = [(peer, apart) for peer, apart in ways if peer.small_buffer]
    ours, theirs = await asyncio.gather(
        bench.trials.run(0.25, run_gotl, count, bench.seed),
        asyncio.gather(*(bench.trials.run(0.06, run_peer, count, bench.seed, *way) for way in ways)),
    )
    rows = [{"transport": "gotl", "settings": "defaults"} | asdict(ours)]
    for kind, transport in ((MqttPeer, "Mosquitto, QoS 1"), (ZenohPeer, "Zenoh, real-time priority")):
        tried = [
            {"settings": f"{peer}; {'two connections' if apart else 'one connection'}"} | asdict(score)
            for (peer, apart), score in zip(ways, theirs, strict=True)
            if isinstance(peer, kind)
        ]
        best = min(tried, key=lambda row: (row["p99_ms"], row["median_ms"]))
        rows.append({"transport": transport} | best | {"tried": tried})
    title = f"{count:,} stops, with {_LINE.delay_ms} ms and {_LINE.loss:.0%} loss each way and a full uplink"
    return [Measured("stops", "live", title, _COLUMNS, rows)]


def run_gotl(count: int, seed: int) -> StopTimes:
    def report(telemetry: Floats) -> None:
        console.skip()
        robot.write({"loop": f"sensor/{loop}", "value": row} for loop, row in enumerate(telemetry.tolist()))

    def stop(number: int) -> None:
        console.write([{"loop": "stop", "to": daemons.GATEWAY, "goal": "event", "value": number}])

    def hear(timeout_s: float) -> Iterator[tuple[int, float]]:
        robot.skip()
        return ((line["value"], time.monotonic()) for line in brake.read(timeout_s) if "value" in line)

    with LabNetwork(_LINE) as network, LabRig() as rig:
        receiver, (sensor,) = daemons.start(rig, network, network.gateways, "--accept", "stop")
        with App(sensor.socket) as robot, App(sensor.socket) as brake, App(receiver.socket) as console:
            brake.write([{"subscribe": ["stop"]}])
            return _drive(count, seed, network, report, stop, hear)


def run_peer(count: int, seed: int, peer: Peer, apart: bool) -> StopTimes:
    """If `apart`, the stops have a connection of their own."""

    def report(telemetry: Floats) -> None:
        for end in {monitor, console, robot} - {brake}:
            end.take()
        if not robot.is_busy():
            robot.publish([("t", telemetry.tobytes())])

    def stop(number: int) -> None:
        console.publish([("s", number.to_bytes(2))])

    def hear(timeout_s: float) -> Iterator[tuple[int, float]]:
        return ((int.from_bytes(message.payload), message.arrived_s) for message in brake.take(timeout_s))

    with LabNetwork(_LINE) as network, LabRig() as rig, peer.serve(rig, network) as connect:
        robot, monitor = connect(["t"], [] if apart else ["s"])
        brake, console = connect([], ["s"]) if apart else (robot, monitor)
        return _drive(count, seed, network, report, stop, hear)


def _drive(
    count: int,
    seed: int,
    network: LabNetwork,
    report: Callable[[Floats], None],
    stop: Callable[[int], None],
    hear: Callable[[float], Iterable[tuple[int, float]]],
) -> StopTimes:
    """`hear` waits for up to its argument, and gives the number and the time of each stop that came."""
    take_precedence()
    random, clock = np.random.default_rng(seed), Clock(PERIOD_S, catches_up=True)
    gaps_s = random.uniform(*_GAP_S, count)
    sent_s: list[float] = []
    heard: list[tuple[int, float]] = []
    before, began_s = network.traffic(), time.monotonic()
    due_s = began_s + _WARMUP_S

    def wait(left_s: float) -> None:
        nonlocal due_s
        if time.monotonic() >= due_s:
            sent_s.append(time.monotonic())
            stop(len(sent_s) - 1)
            due_s = sent_s[-1] + gaps_s[len(sent_s)] if len(sent_s) < count else np.inf
        heard.extend(hear(max(0.0, min(left_s, due_s - time.monotonic()))))

    telemetry = np.zeros(_TELEMETRY)
    for _ in clock.ticks(2**31, wait):
        wait(0.0)
        telemetry += random.standard_normal(_TELEMETRY)
        report(telemetry)
        if len(sent_s) == count and (
            len(dict(heard)) == count or time.monotonic() > sent_s[-1] + _LAST_WAIT_S
        ):
            break
    first_s = dict(reversed(heard))
    delays_ms = np.sort([1000 * (first_s.get(number, np.inf) - at_s) for number, at_s in enumerate(sent_s)])
    return StopTimes(
        float(delays_ms[count // 2]),
        float(delays_ms[count * 99 // 100 - 1]),
        float(delays_ms[-1]),
        count - len(first_s),
        len(heard) - len(first_s),
        (network.traffic() - before).arrived[0] * 8 / 1000 / (time.monotonic() - began_s),
        clock.held_share,
    )
