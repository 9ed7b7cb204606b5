"""The MQTT bridge. Which messages cross, and what a broker that has been away is told again."""

import hashlib
import math
import re
import socket
import time
from functools import lru_cache
from itertools import zip_longest
from typing import Annotated

import orjson
from paho.mqtt.client import topic_matches_sub
from paho.mqtt.subscribeoptions import SubscribeOptions
from pydantic import AfterValidator

from gotl.bridges.config import BridgeConfig
from gotl.bridges.link import MAX_EVENTS, MAX_TOPICS, DaemonLink
from gotl.bridges.mqtt_broker import Broker, Login, Publication, Subscription
from gotl.bridges.mqtt_payloads import to_message, to_value
from gotl.client import Sample
from gotl.runtime.clock import clock_ms
from gotl.runtime.limits import MAX_LINE_BYTES

STATE, BRIDGE = "gotl/state/", "gotl/bridge/"

_OLD_MS = 1000.0
_LIVE = 2**16  # added to a subscription's number once the stored messages have been asked for
# Control characters and noncharacters, for which a broker hangs up.
_FORBIDDEN = re.compile(
    "[\\x00-\\x1f\\x7f-\\x9f\\ud800-\\udfff\\ufdd0-\\ufdef"
    + "".join(chr(plane << 16 | last) for plane in range(17) for last in (0xFFFE, 0xFFFF))
    + "]"
)


def _topic_filter(text: str) -> str:
    *levels, last = text.split("/")
    plain = [level for level in (*levels, "" if last == "#" else last) if level != "+"]
    if not text or _FORBIDDEN.search(text) or any("#" in level or "+" in level for level in plain):
        raise ValueError(f"{text!r:.60} is no topic filter: + must be a whole level, and # the last one")
    return text


Filters = list[Annotated[str, AfterValidator(_topic_filter)]]


class MqttConfig(BridgeConfig, Login):
    topics: Filters = []  # noqa: RUF012
    events: Filters = []  # noqa: RUF012
    periodic: Filters = []  # noqa: RUF012
    client_id: str | None = None


class Mqtt:
    def __init__(self, config: MqttConfig, link: DaemonLink) -> None:
        self._config, self._link = config, link
        self._filters = list(dict.fromkeys(config.events + config.topics + config.periodic))
        self._kinds: dict[str, tuple[int, bool, bool]] = {}
        digest = hashlib.sha256(bytes(config.socket.absolute())).hexdigest()[:8]
        self._name = config.client_id or f"gotl-bridge-{socket.gethostname()}-{digest}"
        self._mark = "gotl-bridge", self._name
        self._broker = Broker(
            config, self._name, (BRIDGE + self._name, _state("bridge")), link, self._on_message
        )
        self._told_connection = 0
        self._retained: dict[str, Sample] = {}
        self._missed: dict[str, Sample] = {}
        self._causes: dict[str, str | None] = {}
        self._untold: dict[str, None] = {}

    def start(self) -> None:
        # What the broker has stored is the state of a plant, but at a receiver it is an old command. Nor is a
        # stored message an event. Only a subscription's number tells those from live ones with the flag set.
        stored = [] if self._link.at_receiver else [(SubscribeOptions.RETAIN_SEND_ON_SUBSCRIBE, 0)]
        # paho takes long to read a number, and a live message that only one filter can take needs none.
        alone = {each for each in self._filters if sum(overlap(each, other) for other in self._filters) == 1}
        subscriptions: list[Subscription] = []
        for handling, offset in (*stored, (SubscribeOptions.RETAIN_DO_NOT_SEND, _LIVE)):
            options = SubscribeOptions(1, noLocal=True, retainAsPublished=True, retainHandling=handling)
            for number, each in enumerate(self._filters, 1 + offset):
                subscriptions.append((each, options, None if offset and each in alone else number))
        self._broker.start(subscriptions)

    def close(self) -> None:
        self._broker.close()

    def prefix(self, gateway: str) -> str:
        return gateway

    def tick(self) -> None:
        broker = self._broker
        broker.ask()
        if broker.is_ready():
            if self._told_connection != broker.connections:  # it may have restarted, and forgotten all
                self._told_connection = broker.connections
                self._missed = self._retained | self._missed
                self._untold = dict.fromkeys(self._causes)
                broker.publish(BRIDGE + self._name, _state(None), retain=True)
            untold, missed, self._untold, self._missed = self._untold, self._missed, {}, {}
            for topic in untold:
                self.announce(topic, self._causes[topic])
            for topic, sample in missed.items():
                self.publish(topic, sample)
        broker.flush()

    def flush(self) -> None:
        self._broker.flush()

    def publish(self, topic: str, sample: Sample) -> None:
        if not _is_topic(topic):
            return self._link.problem("left_out", topic, "MQTT allows no topic of this name")
        payload, retain = to_message(sample.value)
        is_command = not self._link.at_receiver
        self._retained.pop(topic, None)
        self._missed.pop(topic, None)
        if retain and not is_command:
            self._retained[topic] = sample
        age_ms, marks = clock_ms() - (sample.time_ms or 0.0), None
        if retain or sample.is_event or age_ms > _OLD_MS:  # they cost more than the rest of a message's way
            marks = self._mark, ("gotl-time-ms", str(math.floor(1000 * time.time() - age_ms)))
        # A message of QoS 1 is kept through an outage, and by the broker for an absent subscriber. That is
        # right for an alarm, and wrong for a command.
        if sample.is_event and not is_command:
            if not self._broker.deliver(topic, payload, retain, marks):
                self._link.problem("left_out", topic, f"{MAX_EVENTS} events are waiting for the broker")
        elif self._broker.publish(topic, payload, retain, marks):
            pass
        elif is_command:
            self._link.problem("left_out", topic, "the broker is away, and a command is not kept")
        else:
            self._missed[topic] = sample

    def announce(self, topic: str, cause: str | None) -> None:
        if _is_topic(topic):
            self._causes[topic] = cause
            if not self._broker.publish(STATE + topic, _state(cause), retain=True):
                self._untold[topic] = None

    def _on_message(self, message: Publication) -> None:
        topic = message.topic
        first, is_event, is_periodic = self._kind(topic)
        numbers = message.subscriptions or [_LIVE + first]
        is_live = _LIVE + first in numbers
        if (
            topic.startswith((STATE, BRIDGE))
            or not (is_live or first in numbers)  # a second copy, for another filter
            or (is_event and message.retain and not is_live)
            or self._mark in message.marks
        ):
            return
        if len(message.payload) > MAX_LINE_BYTES:
            return self._link.problem("left_out", topic, f"{len(message.payload)} bytes are too many")
        value = to_value(message.payload, message.retain)
        sample = {"value": value, "time_ms": message.published_ms, "periodic": is_periodic}
        self._link.send(topic, sample | {"goal": "event"} if is_event else sample, holds=message.retain)

    def _kind(self, topic: str) -> tuple[int, bool, bool]:
        """The number of the first filter that takes the topic, and whether it is an event, and periodic."""
        if (kind := self._kinds.get(topic)) is None:
            taking = [each for each in self._filters if topic_matches_sub(each, topic)]
            first = self._filters.index(taking[0]) + 1 if taking else 0
            is_event, is_periodic = (
                not set(filters).isdisjoint(taking)
                for filters in (self._config.events, self._config.periodic)
            )
            if len(self._kinds) >= MAX_TOPICS:
                self._kinds.clear()
            kind = self._kinds[topic] = first, is_event, is_periodic
        return kind


def overlap(one: str, other: str) -> bool:
    """Whether some topic may fit both filters."""
    for pair in zip_longest(one.split("/"), other.split("/")):
        if "#" in pair:
            return True
        if None in pair or not (pair[0] == pair[1] or "+" in pair):
            return False
    return True


def _state(cause: str | None) -> bytes:
    return orjson.dumps({"state": "stale", "cause": cause} if cause else {"state": "live"})


@lru_cache(MAX_TOPICS)
def _is_topic(name: str) -> bool:
    return not (
        _FORBIDDEN.search(name) or "+" in name or "#" in name or name.startswith(("$", STATE, BRIDGE))
    )
