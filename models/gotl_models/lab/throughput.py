"""How many samples a second reach a Python subscriber on loopback, through gotl and through Mosquitto."""

import multiprocessing
import random
import socket
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from gotl.client import Receiver, Sample, Sensor
from gotl_models.lab.broker import Mosquitto
from gotl_models.lab.process import LabDaemon, cpu_s, free_port, udp_url
from gotl_models.lab.rig import LabRig

_AHEAD = 2  # rounds that the sender may lead by: every stage has work, and none only fills a queue
_COUNT, _ROUND = 0, 1
_WARM_UP_S = 0.5

Publish = Callable[[list[float]], object]


@dataclass(frozen=True)
class Throughput:
    sent_per_s: float
    received_per_s: float
    cpu_us: float
    """Of all processes together, for each sample received."""


def through_gotl(loops: int, seconds: float) -> Throughput:
    with LabRig() as rig:
        link = udp_url(free_port())
        paths = {role: LabDaemon(rig, role, role, link).socket for role in ("receiver", "sensor")}
        names, pids = _names(loops), [process.pid for process in rig.processes.values()]
        with Sensor(paths["sensor"], timeout_s=30) as sensor:

            def publish(values: list[float]) -> None:
                samples = [{"loop": name, "value": value} for name, value in zip(names, values, strict=True)]
                sensor.send_many(samples, wait=False)

            return _measure(rig, publish, _gotl_subscriber, paths["receiver"], pids, loops, seconds)


def through_mosquitto(loops: int, seconds: float) -> Throughput:
    """At QoS 0, with no thread in either client, and each round in as few TCP segments as it takes."""
    settings = "allow_anonymous true\nset_tcp_nodelay true\nmax_queued_messages 0"
    with LabRig() as rig, Mosquitto(rig.folder, settings) as broker:
        client, names = Client(CallbackAPIVersion.VERSION2), _names(loops)
        client.connect("127.0.0.1", broker.port, keepalive=0)
        opened = client.socket()
        assert isinstance(opened, socket.socket)
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def publish(values: list[float]) -> None:
            opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
            for name, value in zip(names, values, strict=True):
                client.publish(name, value)
            opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 0)

        with opened:
            return _measure(rig, publish, _mqtt_subscriber, broker.port, [broker.process.pid], loops, seconds)


def _measure(
    rig: LabRig,
    publish: Publish,
    subscribe: Callable[[Any, Any], None],
    address: Path | int,
    pids: Iterable[int],
    loops: int,
    seconds: float,
) -> Throughput:
    context, rng, rounds = multiprocessing.get_context("spawn"), random.Random(0), 0
    seen = context.RawArray("q", 2)
    subscriber = context.Process(target=subscribe, args=(address, seen), daemon=True)

    def send_round() -> None:
        nonlocal rounds
        rounds += 1
        publish([rounds + rng.random() for _ in range(loops)])  # so the subscriber can tell the round

    def is_heard() -> bool:
        send_round()
        return bool(seen[_COUNT])

    def run(duration_s: float) -> tuple[float, float, float, float]:
        end_s = time.monotonic() + duration_s
        while time.monotonic() < end_s:
            if rounds - seen[_ROUND] < _AHEAD:
                send_round()
            else:
                time.sleep(0.0005)
        used_s = time.process_time() + sum(map(cpu_s, [*pids, subscriber.pid or 0]))
        return time.monotonic(), rounds * loops, seen[_COUNT], used_s

    subscriber.start()
    try:
        rig.wait_for(is_heard, "the subscriber to hear a sample")
        before, after = run(_WARM_UP_S), run(seconds)
        rig.check()
    finally:
        subscriber.kill()
        subscriber.join()
    took_s, sent, received, used_s = (late - early for early, late in zip(before, after, strict=True))
    return Throughput(sent / took_s, received / took_s, 1e6 * used_s / max(1, received))


def _gotl_subscriber(path: Path, seen: Any) -> None:
    count = _counter(seen)
    for item in Receiver(path):
        if isinstance(item, Sample):
            count(item.value)


def _mqtt_subscriber(port: int, seen: Any) -> None:
    client, count = Client(CallbackAPIVersion.VERSION2), _counter(seen)
    client.on_message = lambda _, __, message: count(float(message.payload))
    client.connect("127.0.0.1", port, keepalive=0)
    client.subscribe("#")
    client.loop_forever()


def _counter(seen: Any) -> Callable[[float], None]:
    """It writes to shared memory once a round, which for each sample would be a cost of its own."""
    total, next_round = 0, 0

    def count(value: float) -> None:
        nonlocal total, next_round
        total += 1
        if value >= next_round:
            seen[_COUNT], seen[_ROUND], next_round = total, int(value), int(value) + 1

    return count


def _names(loops: int) -> list[str]:
    return [f"tag/{number}" for number in range(loops)]
