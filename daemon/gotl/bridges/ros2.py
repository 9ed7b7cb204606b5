"""The ROS 2 bridge, on the `rclpy` of the user's ROS."""

import os
import re
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import orjson
import rclpy
from rclpy.executors import SingleThreadedExecutor
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rclpy.serialization import deserialize_message, serialize_message
from rclpy.signals import SignalHandlerOptions
from std_msgs.msg import String

from gotl.bridges.config import BridgeConfig
from gotl.bridges.link import Link
from gotl.bridges.ros2_messages import codec_of, message_class
from gotl.client import Sample
from gotl.client.lines import MAX_LINE_BYTES
from gotl.monitoring.logs import log

STALE_TOPIC = "/gotl/stale"
MAX_PUBLISHERS = 1024

_KEY = "$ros"
_NAME = re.compile(r"[A-Za-z_]\w*(/[A-Za-z_]\w*)*", re.ASCII)
_OWN_TOPICS = (STALE_TOPIC, "/rosout", "/parameter_events")
_LOOK_S = 0.25
_MATCH_S = 0.5
_DEPTH = 100
_ROOM_BYTES = 1024  # of a line, for the loop's name and settings


@dataclass
class _Source:
    about: dict[str, Any]
    subscription: Any = None
    has_sent: bool = False
    transforms: dict[str, Any] = field(default_factory=dict)


@dataclass
class _Sink:
    about: dict[str, Any]
    publisher: Any
    recent: deque[tuple[int, int, bytes]] = field(default_factory=lambda: deque(maxlen=_DEPTH))
    """When each of the last messages was published, between which two times, and its start."""


class Ros2:
    def __init__(self, config: BridgeConfig, link: Link) -> None:
        self._config, self._link = config, link
        self._sources: dict[str, _Source] = {}
        self._sinks: dict[str, _Sink] = {}
        self._publishing = threading.Lock()
        self._stale: dict[str, str] = {}
        self._told: dict[str, str] | None = None
        self._closing = False
        rclpy.init(args=[], signal_handler_options=SignalHandlerOptions.NO)
        self._node = rclpy.create_node(
            f"gotl_bridge_{os.getpid()}_{os.urandom(2).hex()}",
            enable_rosout=False,
            start_parameter_services=False,
        )
        self._stale_publisher = self._node.create_publisher(String, STALE_TOPIC, _qos(True, True, 1))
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

    def flush(self) -> None:
        return

    def announce(self, topic: str, cause: str | None) -> None:
        if cause is None:
            self._stale.pop(f"/{topic}", None)
        else:
            self._stale[f"/{topic}"] = cause

    def publish(self, topic: str, sample: Sample) -> None:
        about = sample.value.get(_KEY) if isinstance(sample.value, dict) else None
        if not isinstance(about, dict):
            return  # some other app's loop
        try:
            fields = {name: each for name, each in sample.value.items() if name != _KEY}
            data = serialize_message(codec_of(str(about.get("type"))).to_message(fields))
            sink = self._sink(topic, about)
        except (TypeError, ValueError) as error:
            return self._link.problem("left_out", f"/{topic}", str(error))
        with self._publishing:
            before_ns = time.time_ns()
            sink.publisher.publish(data)
            sink.recent.append((before_ns, time.time_ns(), data[4:260]))

    def _sink(self, topic: str, about: dict[str, Any]) -> _Sink:
        about = {name: about.get(name, name == "reliable") for name in ("type", "reliable", "latched")}
        sink = self._sinks.get(topic)
        if sink is not None and sink.about == about:
            return sink
        if not _NAME.fullmatch(topic) or f"/{topic}" in _OWN_TOPICS:
            raise ValueError("ROS allows no topic of this name")
        if sink is not None:
            self._node.destroy_publisher(self._sinks.pop(topic).publisher)
        if len(self._sinks) >= MAX_PUBLISHERS:
            raise ValueError(f"the bridge already publishes {MAX_PUBLISHERS} topics")
        qos = _qos(about["reliable"], about["latched"], 1 if about["latched"] else _DEPTH)
        publisher = self._node.create_publisher(message_class(about["type"]), f"/{topic}", qos)
        # What is published before the subscribers have found the publisher is lost, and it may be a stop.
        deadline_s, waiting = time.monotonic() + _MATCH_S, self._node.count_subscribers(f"/{topic}")
        while publisher.get_subscription_count() < waiting and time.monotonic() < deadline_s:
            time.sleep(0.002)
        log.info("publishing", topic=f"/{topic}", **about)
        sink = self._sinks[topic] = _Sink(about, publisher)
        return sink

    def _spin(self) -> None:
        while not self._closing:
            self._executor.spin_once(_LOOK_S)

    def _look(self) -> None:
        """Follow the publishers of the topics that were asked for, as they come, go and change."""
        for name, _ in self._node.get_topic_names_and_types():
            if name in _OWN_TOPICS or not _matches(name, self._config.topics + self._config.events):
                continue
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
        self._unsubscribe(name)
        source = self._sources[name] = _Source(about)
        try:
            kind = message_class(about["type"])
        except ValueError as error:
            return self._link.problem("left_out", name, str(error))
        # At a receiver, what a publisher has latched is an old command; and it is never a new event.
        takes_latched = about["latched"] and not (
            self._link.at_receiver or _matches(name, self._config.events)
        )
        source.subscription = self._node.create_subscription(
            kind,
            name,
            lambda data, info: self._on_message(name, kind, data, info["source_timestamp"]),
            _qos(about["reliable"], takes_latched, _DEPTH),
            raw=True,  # so that an image is left out before it is decoded
        )
        log.info("sending", topic=name, **about)

    def _unsubscribe(self, name: str) -> None:
        if (source := self._sources.get(name)) and source.subscription is not None:
            self._node.destroy_subscription(source.subscription)
            source.subscription = None

    def _on_message(self, name: str, kind: Any, data: bytes, published_ns: int) -> None:
        source, topic = self._sources[name], name[1:]
        if self._is_own(topic, data, published_ns):
            return
        codec, latched = codec_of(source.about["type"]), source.about["latched"]
        value = codec.to_value(deserialize_message(data, kind)) if len(data) <= MAX_LINE_BYTES else None
        if value is not None and latched and source.about["type"] == "tf2_msgs/msg/TFMessage":
            # Each publisher of /tf_static latches its own part, and the far end has one publisher for all.
            source.transforms |= {each["child_frame_id"]: each for each in value["transforms"]}
            value["transforms"] = list(source.transforms.values())
        if value is None or len(orjson.dumps(value)) > MAX_LINE_BYTES - _ROOM_BYTES:
            if not source.has_sent:
                self._unsubscribe(name)
            why = f"a {source.about['type']} of {len(data)} bytes is too large: a sample is 64 KiB of JSON"
            return self._link.problem("left_out", name, why)
        source.has_sent = True
        sample = {"value": value | {_KEY: source.about}, "ignore": codec.stamps, "periodic": not latched}
        if self._link.at_receiver or not latched:
            sample["time_ms"] = 1000 * time.monotonic() - max(0, time.time_ns() - published_ns) / 1e6
        if _matches(name, self._config.events):
            sample |= {"goal": "event", "periodic": False}
        self._link.send(topic, sample, holds=latched)
        self._link.flush()

    def _is_own(self, topic: str, data: bytes, published_ns: int) -> bool:
        """Jazzy's rclpy does not say who published a message, but it does say when."""
        with self._publishing:
            recent = self._sinks[topic].recent if topic in self._sinks else ()
            return any(
                before_ns <= published_ns <= after_ns and data.startswith(start, 4)
                for before_ns, after_ns, start in recent
            )


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, "/" + pattern.lstrip("/")) for pattern in patterns)


def _qos(reliable: bool, latched: bool, depth: int) -> Any:
    return QoSProfile(
        depth=depth,
        reliability=ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT,
        durability=DurabilityPolicy.TRANSIENT_LOCAL if latched else DurabilityPolicy.VOLATILE,
    )
