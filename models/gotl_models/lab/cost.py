"""What a sensor daemon spends on a sample, beside what parsing and printing its line costs in the same run."""

import json
import random
import socket
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from gotl.client.status import fetch_status
from gotl_models.lab.apps import wait_until_up
from gotl_models.lab.process import LabDaemon, cpu_s, free_port, udp_url
from gotl_models.lab.rig import LabRig
from gotl_models.network.ip_spec import IpNetwork

CONTENTS: dict[str, Callable[[float], dict[str, Any]]] = {
    "x": lambda number: {"x": [number]},
    "value": lambda number: {"value": number},
    "tolerance": lambda number: {"value": number, "tolerance": 0.1},
    "object": lambda number: {"value": {"level": number, "flow": round(number, 2), "running": True}},
}

_SAMPLES_PER_S = 20_000
_CONGESTED = IpNetwork(rate_kbit_s=200, delay_ms=10)
_WARM_UP_S = 3.0
_BLOCK_S = 0.25
_SETTLING_S = 6.0  # until the heartbeat has slowed down


@dataclass(frozen=True)
class Cost:
    sample_us: float
    """The daemon's CPU time, from its socket to its link and with the reply."""
    json_us: float
    """`json.loads` and `json.dumps` of the same line."""
    admitted_share: float


def sample_cost(content: str, congested: bool, loops: int, seconds: float) -> Cost:
    """Noisy signals, written together. The figures are medians over short blocks, in which the two take turns."""
    rng, numbers, period_s = random.Random(0), [0.0] * loops, loops / _SAMPLES_PER_S
    blocks, admitted, samples = [], 0, 0
    with _sensor(congested) as (sensor, app), app.makefile("rb") as replies:
        end_s = (due_s := time.monotonic()) + _WARM_UP_S + seconds
        while due_s < end_s:
            counts, used_s, json_s, count = due_s > end_s - seconds, cpu_s(sensor.process.pid), 0.0, 0
            while count < _BLOCK_S * _SAMPLES_PER_S:
                numbers = [0.9 * number + rng.gauss() for number in numbers]
                lines = [
                    json.dumps({"loop": f"tag/{i}"} | CONTENTS[content](n)) for i, n in enumerate(numbers)
                ]
                json_s += _json_s(lines)
                due_s = max(due_s + period_s, time.monotonic())
                time.sleep(max(due_s - time.monotonic(), 0.0))
                app.sendall("\n".join([*lines, ""]).encode())
                admitted += sum(b'"admitted":true' in replies.readline() for _ in lines) * counts
                count += loops
            time.sleep(period_s / 2)  # the frames follow the replies
            if counts:
                blocks.append(((cpu_s(sensor.process.pid) - used_s) / count, json_s / count))
                samples += count
    sample_s, json_s = map(statistics.median, zip(*blocks, strict=True))
    return Cost(1e6 * sample_s, 1e6 * json_s, admitted / samples)


def resting_share(loops: int, seconds: float) -> float:
    """Of a core, for a sensor whose loops have each had one sample."""
    with _sensor(False) as (sensor, app):
        for i in range(loops):
            app.sendall(json.dumps({"loop": f"tag/{i}", "value": i, "reply": False}).encode() + b"\n")
        time.sleep(_SETTLING_S)
        assert len(fetch_status(sensor.socket, 60)["loops"]) == loops
        used_s = cpu_s(sensor.process.pid)
        time.sleep(seconds)
        return (cpu_s(sensor.process.pid) - used_s) / seconds


@contextmanager
def _sensor(congested: bool) -> Iterator[tuple[LabDaemon, socket.socket]]:
    with LabRig() as rig, socket.socket(socket.AF_UNIX) as app:
        near = far = udp_url(free_port())
        if congested:
            (rig.folder / "link.toml").write_text(_CONGESTED.to_toml())
            rig.radio(rig.folder / "link.toml", 1)
            near, far = rig.sensor_url(1), rig.receiver_url()
        LabDaemon(rig, "receiver", "receiver", far)
        sensor = LabDaemon(rig, "sensor", "sensor", near)
        wait_until_up(rig, sensor.socket)
        app.connect(str(sensor.socket))
        yield sensor, app
        rig.check()


def _json_s(lines: list[str]) -> float:
    began_s = time.process_time()
    for line in lines:
        json.dumps(json.loads(line))
    return time.process_time() - began_s
