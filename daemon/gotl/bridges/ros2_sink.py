"""A topic that the ROS 2 bridge publishes."""

import threading
import time
from collections import deque
from typing import Any

from rclpy.event_handler import PublisherEventCallbacks
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rclpy.serialization import serialize_message

from gotl.bridges.link import DaemonLink
from gotl.bridges.ros2_messages import codec_of, message_class
from gotl.bridges.ros2_values import TRANSFORMS, Tree
from gotl.client import Sample

ABOUT = "$ros"
RESTS = "rests_after_ms"
"""Under `ABOUT`, for a topic that a clock publishes. It is text, which no tolerance rounds."""
DEPTH = 100

_MATCH_S = 0.5
_OLD_MS = 1000.0
# A subscriber may find the publisher some time after the publisher has found it, and hears nothing until then.
_REPEATS_S = (0.0, 0.5, 2.0)


class Sink:
    """A reading that rests does not cross the link again, so it is repeated here for each new subscriber."""

    def __init__(self, node: Any, name: str, about: dict[str, Any], link: DaemonLink) -> None:
        """Raises ValueError for a type that this ROS does not know."""
        self.about = about
        self._link = link
        self._codec = codec_of(str(about["type"]))
        self._tree = Tree(False) if about["type"] == TRANSFORMS and not about["latched"] else None
        self._lock = threading.Lock()
        self._recent: deque[tuple[int, int, bytes]] = deque(maxlen=DEPTH)
        """When each of the last messages was published, between which two times, and its start."""
        self._data = b""
        self._reading: Sample | None = None
        self._rests_s = 0.0
        self._repeats_s: list[float] = []
        self._is_joined = False
        self.publisher = node.create_publisher(
            message_class(about["type"]),
            name,
            qos(about["reliable"], about["latched"], 1 if about["latched"] else DEPTH),
            event_callbacks=PublisherEventCallbacks(matched=self._on_match, use_default_callbacks=False),
        )
        # What is published before the subscribers have found the publisher is lost, and it may be a stop.
        deadline_s, waiting = time.monotonic() + _MATCH_S, node.count_subscribers(name)
        while self.publisher.get_subscription_count() < waiting and time.monotonic() < deadline_s:
            time.sleep(0.002)

    def take(self, sample: Sample) -> None:
        """Raises TypeError or ValueError for a value that does not fit the type."""
        fields = {name: each for name, each in sample.value.items() if name != ABOUT}
        before, self._data = self._data, serialize_message(self._codec.to_message(fields))
        is_reading = self._link.at_receiver and not (self.about["latched"] or sample.is_event)
        self._reading = None
        if is_reading and (rests_ms := sample.value[ABOUT].get(RESTS)):
            self._reading, self._rests_s = sample, time.monotonic() + int(rests_ms) / 1000
        # After a restart of a bridge or a daemon, each loop's last value comes again, however long ago it was.
        is_memory = (sample.time_ms or 0.0) < self._link.connected_ms or self._data == before
        if is_reading and is_memory and sample.age_ms > _OLD_MS:
            self._is_joined |= self._data != before
        elif self._tree is None or not is_reading or "transforms" not in fields:
            self._publish(self._data)
        elif new := self._tree.add(fields, time.monotonic()):
            self._publish(serialize_message(self._codec.to_message({"transforms": new})))

    def repeat(self) -> None:
        now_s = time.monotonic()
        if self._is_joined:
            self._is_joined, self._repeats_s = False, [now_s + each for each in _REPEATS_S]
        is_due = self._repeats_s and max(self._repeats_s[0], self._rests_s) <= now_s
        if is_due and self._reading is not None and self._link.is_current(self._reading):
            self._publish(self._data)

    def has_published(self, data: bytes, published_ns: int) -> bool:
        """Jazzy's rclpy does not say who published a message, but it does say when."""
        with self._lock:
            return any(
                before_ns <= published_ns <= after_ns and data.startswith(start, 4)
                for before_ns, after_ns, start in self._recent
            )

    def _publish(self, data: bytes) -> None:
        with self._lock:
            before_ns = time.time_ns()
            self.publisher.publish(data)
            self._recent.append((before_ns, time.time_ns(), data[4:260]))
        if self._repeats_s and data is self._data:
            self._repeats_s = [each for each in self._repeats_s if each > time.monotonic()]

    def _on_match(self, status: Any) -> None:
        if status.total_count_change > 0:
            self._is_joined = True


def qos(reliable: bool, latched: bool, depth: int) -> Any:
    return QoSProfile(
        depth=depth,
        reliability=ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT,
        durability=DurabilityPolicy.TRANSIENT_LOCAL if latched else DurabilityPolicy.VOLATILE,
    )
