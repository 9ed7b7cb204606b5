"""The MQTT bridge. It uses paho's own thread, whose callbacks come in the order of the broker's packets."""

import hashlib
import math
import re
import socket
import sys
import threading
import time
from collections import deque
from typing import Annotated, Any

import orjson
from paho.mqtt.client import Client, MQTTMessage, topic_matches_sub
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode, MQTTProtocolVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions
from pydantic import AfterValidator

from gotl.bridges.config import BridgeConfig
from gotl.bridges.link import MAX_EVENTS, MAX_TOPICS, Link
from gotl.bridges.mqtt_payloads import to_message, to_value
from gotl.client import Sample
from gotl.client.lines import MAX_LINE_BYTES
from gotl.fleet.bus import read_password, tls_context
from gotl.monitoring.logs import log
from gotl.service.fleet_config import BrokerConfig, parse_broker

STATE, BRIDGE = "gotl/state/", "gotl/bridge/"

_PROMPT_MS = 400.0  # four ticks: an answer is due every tick, and vouches for the time of the one before
_SILENT_MS = 1000.0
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


class MqttConfig(BridgeConfig, BrokerConfig):
    topics: Filters = []  # noqa: RUF012
    events: Filters = []  # noqa: RUF012
    periodic: Filters = []  # noqa: RUF012
    user: str | None = None
    client_id: str | None = None


class Backlog:
    """Bounds how long a message has waited in a broker or a socket, for MQTT has no time stamps.

    The broker answers our questions in turn with its messages. While the answers are prompt, so are those.
    """

    def __init__(self, now_ms: float) -> None:
        self.asked_ms: float | None = None
        # A broker that wakes may answer before it has read its other clients, so an answer vouches only for
        # the time of the question before.
        self._answered_ms = self._clear_ms = now_ms

    def on_answer(self) -> None:
        if self.asked_ms is not None:
            self._clear_ms, self._answered_ms, self.asked_ms = self._answered_ms, self.asked_ms, None

    def published_ms(self, now_ms: float) -> float:
        return now_ms if now_ms - self._clear_ms < _PROMPT_MS else self._clear_ms

    def is_silent(self, now_ms: float) -> bool:
        return self.asked_ms is not None and now_ms - self.asked_ms > _SILENT_MS


class Mqtt:
    def __init__(self, config: MqttConfig, link: Link) -> None:
        """Reads the password and the certificates now, so that a fault in them stops the start."""
        self._config, self._link = config, link
        self._filters = list(dict.fromkeys(config.events + config.topics + config.periodic))
        self._kinds: dict[str, tuple[int, bool, bool]] = {}
        digest = hashlib.sha256(bytes(config.socket.absolute())).hexdigest()[:8]
        self._name = config.client_id or f"gotl-bridge-{socket.gethostname()}-{digest}"
        self._backlog: Backlog | None = None  # None without a connection
        self._fresh_connection = threading.Event()
        self._retained: dict[str, Sample] = {}
        self._missed: dict[str, Sample] = {}
        self._causes: dict[str, str | None] = {}
        self._untold: deque[str] = deque()
        self._client = client = Client(
            CallbackAPIVersion.VERSION2, self._name, protocol=MQTTProtocolVersion.MQTTv5
        )
        if config.user or config.password_file:
            client.username_pw_set(config.user or socket.gethostname(), read_password(config))
        if parse_broker(config.broker).tls:
            client.tls_set_context(tls_context(config))
        client.will_set(BRIDGE + self._name, _state("bridge"), 1, retain=True)
        client.max_queued_messages_set(MAX_EVENTS)
        client.reconnect_delay_set(1, 4)
        client.on_connect, client.on_disconnect = self._on_connect, self._on_disconnect
        client.on_connect_fail = lambda *_: self._broker_problem(f"cannot connect: {sys.exception()}")
        client.on_message, client.on_subscribe = self._on_message, self._on_subscribe
        client.on_unsubscribe = lambda *_: self._backlog and self._backlog.on_answer()
        client.on_publish = self._on_publish

    def start(self) -> None:
        host, port, _ = parse_broker(self._config.broker)
        # With a clean start each time, the broker keeps no old commands for us.
        self._client.connect_async(host, port, self._config.keepalive_s, clean_start=True)
        self._client.loop_start()

    def close(self) -> None:
        if self._is_ready():
            last = self._client.publish(BRIDGE + self._name, _state("bridge"), 1, retain=True)
            if last.rc == MQTTErrorCode.MQTT_ERR_SUCCESS:
                last.wait_for_publish(1)
        self._client.disconnect()

    def prefix(self, gateway: str) -> str:
        return gateway

    def tick(self) -> None:
        if (backlog := self._backlog) is not None and backlog.asked_ms is None:
            backlog.asked_ms = _now_ms()
            self._client.unsubscribe(BRIDGE + self._name)  # a request that changes nothing, and is answered
        if not self._is_ready():
            return
        if self._fresh_connection.is_set():  # the broker may have restarted, and forgotten all
            self._fresh_connection.clear()
            self._missed = self._retained | self._missed
            self._untold = deque(self._causes)
            self._client.publish(BRIDGE + self._name, _state(None), retain=True)
        while self._untold:
            self._tell(self._untold.popleft())
        missed, self._missed = self._missed, {}
        for topic, sample in missed.items():
            self.publish(topic, sample)

    def publish(self, topic: str, sample: Sample) -> None:
        if not _is_topic(topic):
            return self._link.problem("left_out", topic, "MQTT allows no topic of this name")
        payload, retain = to_message(sample.value)
        is_command = not self._link.at_receiver
        self._retained.pop(topic, None)
        self._missed.pop(topic, None)
        if retain and not is_command:
            self._retained[topic] = sample
        if not self._is_ready() and (is_command or not sample.is_event):
            if is_command:
                return self._link.problem("left_out", topic, "the broker is away, and a command is not kept")
            self._missed[topic] = sample
            return
        # paho keeps a message of QoS 1 through an outage, and the broker keeps it for an absent subscriber.
        # That is right for an alarm, and wrong for a command.
        qos = int(sample.is_event and not is_command)
        sent = self._client.publish(topic, payload, qos, retain, self._properties(sample, retain))
        if sent.rc == MQTTErrorCode.MQTT_ERR_QUEUE_SIZE:
            self._link.problem("left_out", topic, f"{MAX_EVENTS} events are waiting for the broker")

    def announce(self, topic: str, cause: str | None) -> None:
        if _is_topic(topic):
            self._causes[topic] = cause
            if self._is_ready():
                self._tell(topic)
            else:
                self._fresh_connection.set()

    def _tell(self, topic: str) -> None:
        self._client.publish(STATE + topic, _state(self._causes[topic]), retain=True)

    def _properties(self, sample: Sample, retain: bool) -> Properties | None:
        age_ms = _now_ms() - (sample.time_ms or 0.0)
        if not (retain or sample.is_event or age_ms > _OLD_MS):
            return None  # they cost more than the rest of a message's way
        taken_ms = str(math.floor(1000 * time.time() - age_ms))
        return _with(
            PacketTypes.PUBLISH, UserProperty=[("gotl-bridge", self._name), ("gotl-time-ms", taken_ms)]
        )

    def _is_ready(self) -> bool:
        return (backlog := self._backlog) is not None and not backlog.is_silent(_now_ms())

    def _on_connect(self, client: Client, _: Any, __: Any, reason: ReasonCode, ___: Any) -> None:
        if reason.is_failure:
            return self._broker_problem(f"it refuses the bridge: {reason}; it must speak MQTT 5")
        self._set_tcp(socket.TCP_NODELAY)
        self._backlog = Backlog(_now_ms())
        self._fresh_connection.set()
        # What the broker has stored is the state of a plant, but at a receiver it is an old command. Nor is a
        # stored message an event. Only a subscription's number tells those from live ones with the flag set.
        stored = [] if self._link.at_receiver else [(SubscribeOptions.RETAIN_SEND_ON_SUBSCRIBE, 0)]
        for handling, offset in (*stored, (SubscribeOptions.RETAIN_DO_NOT_SEND, _LIVE)):
            options = SubscribeOptions(1, noLocal=True, retainAsPublished=True, retainHandling=handling)
            for number, topic_filter in enumerate(self._filters, 1 + offset):
                numbered = _with(PacketTypes.SUBSCRIBE, SubscriptionIdentifier=number)
                client.subscribe(topic_filter, options=options, properties=numbered)
        log.info("broker_up", broker=self._config.broker, client_id=self._name)

    def _on_disconnect(self, _: Client, __: Any, ___: Any, reason: ReasonCode, ____: Any) -> None:
        self._backlog = None
        self._link.withdraw()
        if reason.is_failure:
            self._broker_problem(f"the connection ended: {reason}")

    def _on_subscribe(self, _: Client, __: Any, ___: int, reasons: list[ReasonCode], ____: Any) -> None:
        if reasons[0].is_failure:
            self._link.problem("refused", self._config.broker, f"it refuses a subscription: {reasons[0]}")

    def _on_publish(self, _: Client, __: Any, ___: int, reason: ReasonCode, ____: Any) -> None:
        if reason.is_failure:
            self._link.problem("refused", self._config.broker, f"it refuses an event: {reason}")

    def _on_message(self, _: Client, __: Any, message: MQTTMessage) -> None:
        now_ms, topic = _now_ms(), message.topic
        # A broker that uses Nagle's rule would hold its next message for the 40 ms of a delayed ACK.
        self._set_tcp(socket.TCP_QUICKACK)
        first, is_event, is_periodic = self._kind(topic)
        numbers = getattr(message.properties, "SubscriptionIdentifier", [_LIVE + first])
        is_stored = message.retain and _LIVE + first not in numbers
        if (
            topic.startswith((STATE, BRIDGE))
            or {first, _LIVE + first}.isdisjoint(numbers)  # a second copy, for another filter
            or (is_stored and is_event)
            or ("gotl-bridge", self._name) in getattr(message.properties, "UserProperty", ())
        ):
            return
        if len(message.payload) > MAX_LINE_BYTES:
            return self._link.problem("left_out", topic, f"{len(message.payload)} bytes are too many")
        sample = {
            "value": to_value(bytes(message.payload), message.retain),
            "time_ms": self._backlog.published_ms(now_ms) if self._backlog else now_ms,
            "periodic": is_periodic,
        }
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

    def _set_tcp(self, option: int) -> None:
        if isinstance(opened := self._client.socket(), socket.socket):
            opened.setsockopt(socket.IPPROTO_TCP, option, 1)

    def _broker_problem(self, why: str) -> None:
        self._link.problem("broker_down", f"{self._config.broker}: {why:.20}", why)


def _with(packet: int, **values: Any) -> Properties:
    properties = Properties(packet)  # type: ignore[no-untyped-call]
    for name, value in values.items():
        setattr(properties, name, value)
    return properties


def _state(cause: str | None) -> bytes:
    return orjson.dumps({"state": "stale", "cause": cause} if cause else {"state": "live"})


def _is_topic(name: str) -> bool:
    return not (
        _FORBIDDEN.search(name) or "+" in name or "#" in name or name.startswith(("$", STATE, BRIDGE))
    )


def _now_ms() -> float:
    return 1000 * time.monotonic()
