"""The ROS 2 bridge, on the `rclpy` of the user's ROS."""

import math
import os
import re
import threading
import time
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import orjson
import rclpy
from rclpy.event_handler import SubscriptionEventCallbacks
from rclpy.executors import SingleThreadedExecutor
from rclpy.qos import DurabilityPolicy, ReliabilityPolicy
from rclpy.serialization import deserialize_message
from rclpy.signals import SignalHandlerOptions
from std_msgs.msg import String

from gotl.bridges.config import BridgeConfig
from gotl.bridges.link import GATHER_S, DaemonLink
from gotl.bridges.ros2_messages import codec_of, message_class
from gotl.bridges.ros2_sink import ABOUT, DEPTH, RESTS, Sink, qos
from gotl.bridges.ros2_values import OWN_TOPICS, TRANSFORMS, TREE_PERIOD_S, Rhythm, Tree
from gotl.client import Sample
from gotl.monitoring.logs import log
from gotl.runtime.clock import clock_ms
from gotl.runtime.limits import MAX_LINE_BYTES

STALE_TOPIC = "/gotl/stale"
MAX_PUBLISHERS = 1024

_NAME = re.compile(r"[A-Za-z_]\w*(/[A-Za-z_]\w*)*", re.ASCII)
_LOOK_S, _CLOSE_LOOK_S = 0.25, 5.0
_MESSAGES_PER_TURN = 128


@dataclass(eq=False)
class _Source:
    name: str
    about: dict[str, Any]
    is_event: bool
    tree: Tree | None = None
    rhythm: Rhythm = field(default_factory=Rhythm)
    subscription: Any = None
    sent_s: float = -math.inf


class Ros2:
    def __init__(self, config: BridgeConfig, link: DaemonLink) -> None:
        self._config, self._link = config, link
        self._sources: dict[str, _Source] = {}
        self._sinks: dict[str, Sink] = {}
        self._waiting_trees: dict[_Source, float] = {}  # and when each last had a message
        self._stale: dict[str, str] = {}
        self._told: dict[str, str] | None = None
        self._closing = False
        self._heard = 0  # messages, in this turn
        self._publisher_counts: dict[str, int] = {}
        self._counted_s = -math.inf
        rclpy.init(args=[], signal_handler_options=SignalHandlerOptions.NO)
        self._node = rclpy.create_node(
            f"gotl_bridge_{os.getpid()}_{os.urandom(2).hex()}",
            enable_rosout=False,
            start_parameter_services=False,
        )
        self._stale_publisher = self._node.create_publisher(String, STALE_TOPIC, qos(True, True, 1))
        self._executor = SingleThreadedExecutor()
        self._executor.add_node(self._node)
        self._thread = threading.Thread(target=self._spin, name="ros", daemon=True)

    def start(self) -> None:
        self._node.create_timer(_LOOK_S, self._look)
        self._thread.start()

    def close(self) -> None:
        self.tick()
        self._closing = True
        if self._thread.is_alive():
            self._thread.join(2)
        rclpy.shutdown()

    def prefix(self, gateway: str) -> str:
        return re.sub(r"^(?=\d)|[\W_]+", "_", gateway, flags=re.ASCII)

    def tick(self) -> None:
        if self._stale != self._told:
            self._told = dict(self._stale)
            self._stale_publisher.publish(String(data=orjson.dumps(self._told).decode()))
        for sink in self._sinks.values():
            sink.repeat()

    def flush(self) -> None:
        return

    def announce(self, topic: str, cause: str | None) -> None:
        if cause is None:
            self._stale.pop(f"/{topic}", None)
        else:
            self._stale[f"/{topic}"] = cause

    def publish(self, topic: str, sample: Sample) -> None:
        about = sample.value.get(ABOUT) if isinstance(sample.value, dict) else None
        if not isinstance(about, dict):
            return  # some other app's loop
        try:
            sink = self._sink(topic, about)  # a new one waits for its subscribers
            if sample.time_ms is not None and clock_ms() - sample.time_ms > sample.max_age_ms:
                raise ValueError("a command grew too old while ROS was finding its subscribers")
            sink.take(sample)
        except (TypeError, ValueError) as error:
            self._link.problem("left_out", f"/{topic}", str(error))

    def _sink(self, topic: str, about: dict[str, Any]) -> Sink:
        about = {name: about.get(name, name == "reliable") for name in ("type", "reliable", "latched")}
        sink = self._sinks.get(topic)
        if sink is not None and sink.about == about:
            return sink
        if not _NAME.fullmatch(topic) or f"/{topic}" in OWN_TOPICS:
            raise ValueError("ROS allows no topic of this name")
        if sink is not None:
            self._node.destroy_publisher(self._sinks.pop(topic).publisher)
        if len(self._sinks) >= MAX_PUBLISHERS:
            raise ValueError(f"the bridge already publishes {MAX_PUBLISHERS} topics")
        sink = self._sinks[topic] = Sink(self._node, f"/{topic}", about, self._link)
        log.info("publishing", topic=f"/{topic}", **about)
        return sink

    def _spin(self) -> None:
        wait_s = 0.0
        while not self._closing:
            self._heard = 0
            if wait_s:
                self._executor.spin_once(wait_s)
            began_s = time.monotonic()
            self._drain()
            wait_s = self._send_trees()
            self._link.flush()
            if self._heard and not self._link.at_receiver:
                time.sleep(max(0.0, began_s + GATHER_S - time.monotonic()))
            if self._heard > 1:
                wait_s = 0.0  # in a steady flow there is more by now

    def _drain(self) -> None:
        """The executor asks every subscription anew whenever the timeout differs from the last, so it stays 0."""
        before = -1
        while before < self._heard < _MESSAGES_PER_TURN:
            before = self._heard
            self._executor.spin_once(0.0)

    def _send_trees(self) -> float:
        """Those that are due. Returns how long the others can wait."""
        wait_s = _LOOK_S
        for source, published_s in list(self._waiting_trees.items()):
            if (left_s := source.sent_s + TREE_PERIOD_S - time.monotonic()) > 0:
                wait_s = min(wait_s, left_s)
            elif source.tree is not None:
                del self._waiting_trees[source]
                self._send(source, source.tree.value(), published_s)
        return wait_s

    def _look(self) -> None:
        """Follow the publishers of the topics that were asked for, as they come, go and change."""
        if time.monotonic() > self._counted_s + _CLOSE_LOOK_S:  # one may have taken another's place
            self._counted_s, self._publisher_counts = time.monotonic(), {}
        for name, _ in self._node.get_topic_names_and_types():
            if name in OWN_TOPICS or not _matches(name, self._config.topics + self._config.events):
                continue
            if self._publisher_counts.get(name) == (count := self._node.count_publishers(name)):
                continue  # to count them costs far less than to describe them
            self._publisher_counts[name] = count
            others = [
                each
                for each in self._node.get_publishers_info_by_topic(name)
                if each.node_name != self._node.get_name()
            ]
            if others:
                self._follow(name, others)

    def _follow(self, name: str, publishers: list[Any]) -> None:
        # The strongest terms that every publisher offers, or some would not be heard.
        offers = [each.qos_profile for each in publishers]
        about = {
            "type": min(each.topic_type for each in publishers),
            "reliable": all(offer.reliability == ReliabilityPolicy.RELIABLE for offer in offers),
            "latched": all(offer.durability == DurabilityPolicy.TRANSIENT_LOCAL for offer in offers),
        }
        if name in self._sources and self._sources[name].about == about:
            return
        if name in self._sources:
            self._unsubscribe(self._sources[name])
        source = self._sources[name] = _Source(name, about, _matches(name, self._config.events))
        try:
            kind = message_class(str(about["type"]))
        except ValueError as error:
            return self._link.problem("left_out", name, str(error))
        if about["type"] == TRANSFORMS and not source.is_event:
            source.tree = Tree(about["latched"])
        # At a receiver, what a publisher has latched is an old command; and it is never a new event.
        takes_latched = about["latched"] and not (self._link.at_receiver or source.is_event)
        source.subscription = self._node.create_subscription(
            kind,
            name,
            lambda data, info: self._on_message(source, kind, data, info["source_timestamp"]),
            qos(about["reliable"], takes_latched, DEPTH),
            # The executor looks at every handler for each message, and `_look` follows the publishers' QoS.
            event_callbacks=SubscriptionEventCallbacks(use_default_callbacks=False),
            raw=True,  # so that an image is left out before it is decoded
        )
        log.info("sending", topic=name, **about)

    def _unsubscribe(self, source: _Source) -> None:
        self._waiting_trees.pop(source, None)
        if source.subscription is not None:
            self._node.destroy_subscription(source.subscription)
            source.subscription = None

    def _on_message(self, source: _Source, kind: Any, data: bytes, published_ns: int) -> None:
        self._heard += 1
        if (sink := self._sinks.get(source.name[1:])) and sink.has_published(data, published_ns):
            return
        if len(data) > MAX_LINE_BYTES:
            why = f"a {source.about['type']} of {len(data)} bytes is too large: a sample is 64 KiB of JSON"
            self._link.problem("left_out", source.name, why)
            return self._give_up(source)
        value = codec_of(source.about["type"]).to_value(deserialize_message(data, kind))
        published_s = time.monotonic() - max(0, time.time_ns() - published_ns) / 1e9
        if source.tree is None:
            return self._send(source, value, published_s)
        source.tree.add(value, published_s)
        self._waiting_trees[source] = published_s

    def _send(self, source: _Source, value: dict[str, Any], published_s: float) -> None:
        about, latched = source.about, source.about["latched"]
        sample = {"ignore": codec_of(about["type"]).stamps, "periodic": not (latched or source.is_event)}
        if self._link.at_receiver or not latched:
            sample["time_ms"] = 1000 * published_s
        if source.is_event:
            sample["goal"] = "event"
        elif not (latched or self._link.at_receiver):
            # tf2 goes by the stamps, so a tree may be repeated whatever its rhythm.
            within_s = TREE_PERIOD_S if source.tree else source.rhythm.next_within_s(published_s)
            if within_s:
                about = about | {RESTS: f"{1000 * within_s:.0f}"}
        if self._link.send(source.name[1:], sample | {"value": value | {ABOUT: about}}, holds=latched):
            source.sent_s = time.monotonic()
        else:
            self._give_up(source)

    def _give_up(self, source: _Source) -> None:
        """On a topic whose first message is too large. One that has had a fit one may have another."""
        if source.sent_s == -math.inf:
            self._unsubscribe(source)


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, "/" + pattern.lstrip("/")) for pattern in patterns)
