"""Tags from one real Mosquitto to another, through two bridges and two daemons on loopback."""

import math
import random
import socket
import statistics
import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion

from gotl_models.lab.broker import Mosquitto
from gotl_models.lab.process import LabDaemon, cpu_s, free_port, udp_url
from gotl_models.lab.rig import LabRig

_BROKER = "allow_anonymous true\nset_tcp_nodelay true"
_SETTLE_S = 0.5


@dataclass(frozen=True)
class BridgeRun:
    sent: int
    received: int
    median_ms: float
    p99_ms: float
    cores: dict[str, float]
    """The share of a core that each of gotl's processes took."""


def measure_bridge(tags: int, rate_hz: int, seconds: float) -> dict[str, BridgeRun]:
    """The same messages, first through one broker alone and then through the whole chain."""
    with LabRig() as rig, ExitStack() as stack:
        for name in ("site", "hub"):
            (rig.folder / name).mkdir()
        site, hub = (stack.enter_context(Mosquitto(rig.folder / name, _BROKER)) for name in ("site", "hub"))
        direct = _run(rig, site, site, tags, rate_hz, seconds)
        link = udp_url(free_port())
        for role, broker, words in (("receiver", hub, ()), ("sensor", site, ("--topic", "plant/#"))):
            path = LabDaemon(rig, role, role, link).socket
            rig.start(f"{role}'s bridge", "bridge", "mqtt", "--socket", path, "--broker", broker.url, *words)
        return {"direct": direct, "bridged": _run(rig, site, hub, tags, rate_hz, seconds)}


def _run(
    rig: LabRig, source: Mosquitto, sink: Mosquitto, tags: int, rate_hz: int, seconds: float
) -> BridgeRun:
    rng, levels = random.Random(0), [20.0] * tags
    sent_s: dict[tuple[str, float], float] = {}
    delays_ms: list[float] = []
    heard: set[str] = set()

    def on_message(_: Client, __: Any, message: MQTTMessage) -> None:
        now_s = time.monotonic()
        heard.add(message.topic)
        if (began_s := sent_s.pop((message.topic, float(message.payload)), None)) is not None:
            delays_ms.append(1000 * (now_s - began_s))

    def introduce() -> bool:
        for topic in {f"plant/tag{tag}" for tag in range(tags)} - heard:
            publisher.publish(topic, str(rng.random()))
            time.sleep(1 / rate_hz)  # or the run would begin behind a backlog of these
        return len(heard) == tags

    publisher, subscriber = _client(source), _client(sink)
    subscriber.on_message = on_message
    subscriber.subscribe("plant/#")
    subscriber.loop_start()
    try:
        rig.wait_for(introduce, "every tag to arrive")
        time.sleep(_SETTLE_S)
        used_s = {name: cpu_s(process.pid) for name, process in rig.processes.items()}
        began_s, count = time.monotonic(), round(rate_hz * seconds)
        for number in range(count):
            time.sleep(max(0.0, began_s + number / rate_hz - time.monotonic()))
            tag = number % tags
            levels[tag] = round(levels[tag] + rng.choice((-1, 1)) * rng.uniform(0.01, 1), 3)
            sent_s[f"plant/tag{tag}", levels[tag]] = time.monotonic()
            publisher.publish(f"plant/tag{tag}", str(levels[tag]))
        took_s = time.monotonic() - began_s
        cores = {name: (cpu_s(rig.processes[name].pid) - was_s) / took_s for name, was_s in used_s.items()}
        time.sleep(_SETTLE_S)
        rig.check()
    finally:
        for client in (publisher, subscriber):
            client.disconnect()
        subscriber.loop_stop()
    # One that never came counts as the slowest.
    ranked = sorted(delays_ms) + [math.inf] * (count - len(delays_ms))
    return BridgeRun(count, len(delays_ms), statistics.median(ranked), ranked[int(0.99 * count)], cores)


def _client(broker: Mosquitto) -> Client:
    client = Client(CallbackAPIVersion.VERSION2)
    client.connect("127.0.0.1", broker.port, keepalive=0)
    if isinstance(opened := client.socket(), socket.socket):
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return client
