"""The MQTT bridge's connection to its broker.

A thread connects and reads, and the main one publishes. paho's own thread would wake for each message, in
either direction, and waking costs the bridges and the daemons more than a message does.
"""

import select
import socket
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from gotl.bridges.link import GATHER_S, MAX_EVENTS, TICK_S, DaemonLink
from gotl.fleet.bus import read_password, tls_context
from gotl.monitoring.logs import log
from gotl.runtime.clock import clock_ms
from gotl.service.fleet_config import BrokerConfig, parse_broker

_PROMPT_MS = 400.0  # four ticks: an answer is due every tick, and vouches for the time of the one before
_SILENT_MS = 1000.0
_FIRST_RETRY_S, _LAST_RETRY_S = 1.0, 4.0
_MESSAGES_PER_TURN = 256
_GOODBYE_S = 1.0

Marks = tuple[tuple[str, str], ...] | None
"""User properties."""
Subscription = tuple[str, SubscribeOptions, int | None]


class Publication(NamedTuple):
    """Not paho's own, which holds so many objects that a batch of them keeps the garbage collector busy."""

    topic: str
    payload: bytes
    retain: bool
    subscriptions: Sequence[int]
    marks: Sequence[tuple[str, str]]
    published_ms: float


class Login(BrokerConfig):
    user: str | None = None


class WaitLimit:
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


class Broker:
    def __init__(
        self,
        login: Login,
        name: str,
        will: tuple[str, bytes],
        link: DaemonLink,
        on_message: Callable[[Publication], None],
    ) -> None:
        """Reads the password and the certificates now, so that a fault in them stops the start."""
        self.connections = 0
        self._login, self._name, self._will = login, name, will
        self._link, self._on_message = link, on_message
        self._subscriptions: list[Subscription] = []
        # Only the reading thread touches the client while there is no backlog, and either needs the lock.
        self._lock = threading.RLock()
        self._backlog: WaitLimit | None = None
        self._was_answered = False
        self._closing = threading.Event()
        self._read: list[Publication] = []
        self._waiting: deque[tuple[str, bytes, bool, Marks]] = deque()
        self._unconfirmed: set[int] = set()
        self._client = client = Client(CallbackAPIVersion.VERSION2, name, protocol=MQTTProtocolVersion.MQTTv5)
        if login.user or login.password_file:
            client.username_pw_set(login.user or socket.gethostname(), read_password(login))
        if parse_broker(login.broker).tls:
            client.tls_set_context(tls_context(login))
        client.will_set(*will, 1, retain=True)
        client.on_connect, client.on_disconnect = self._on_connect, self._on_disconnect
        client.on_message, client.on_subscribe = self._keep, self._on_subscribe
        client.on_unsubscribe = lambda *_: self._backlog and self._backlog.on_answer()
        client.on_socket_register_write = lambda *_: None  # with this callback, paho leaves writing to us
        self._thread = threading.Thread(target=self._keep_connected, name="broker", daemon=True)

    def start(self, subscriptions: list[Subscription]) -> None:
        self._subscriptions = subscriptions
        self._thread.start()

    def close(self) -> None:
        deadline_s = time.monotonic() + _GOODBYE_S
        self.deliver(*self._will, retain=True)
        self.flush()
        while self._unconfirmed and self.is_ready() and time.monotonic() < deadline_s:
            time.sleep(GATHER_S)
        self._closing.set()
        with self._lock:
            if self.is_ready() and not self._unconfirmed:  # or else the broker is left to publish the will
                self._client.disconnect()
                self._write()

    def is_ready(self) -> bool:
        return (backlog := self._backlog) is not None and not backlog.is_silent(clock_ms())

    def ask(self) -> None:
        with self._lock:
            if self._backlog is not None and self._backlog.asked_ms is None:
                self._backlog.asked_ms = clock_ms()
                self._client.unsubscribe(self._will[0])  # a request that changes nothing, and is answered

    def publish(self, topic: str, payload: bytes, retain: bool, marks: Marks = None) -> bool:
        """At QoS 0, with the next `flush`. False if the broker is away."""
        with self._lock:
            if is_ready := self.is_ready():
                self._release_waiting()
                self._client.publish(topic, payload, 0, retain, _marked(marks) if marks else None)
            return is_ready

    def deliver(self, topic: str, payload: bytes, retain: bool, marks: Marks = None) -> bool:
        """At QoS 1, whenever the broker is there. False if too many are waiting for it."""
        with self._lock:
            if has_room := len(self._waiting) + len(self._unconfirmed) < MAX_EVENTS:
                self._waiting.append((topic, payload, retain, marks))
            return has_room

    def flush(self) -> None:
        with self._lock:
            if self._backlog is not None:
                self._release_waiting()
                self._write()

    def _release_waiting(self) -> None:
        while self._waiting:
            topic, payload, retain, marks = self._waiting.popleft()
            self._unconfirmed.add(self._client.publish(topic, payload, 1, retain, _marked(marks or ())).mid)
            self._client.on_publish = self._on_publish

    def _write(self) -> None:
        if self._client.want_write():
            self._set_tcp(socket.TCP_CORK, True)  # paho writes each packet by itself
            self._client.loop_write()
            self._set_tcp(socket.TCP_CORK, False)

    def _keep_connected(self) -> None:
        (host, port, _), retry_s = parse_broker(self._login.broker), _FIRST_RETRY_S
        # By default Mosquitto has 20 messages under way and 1,000 waiting, and drops a plant's other retained ones.
        terms = _properties(PacketTypes.CONNECT, ReceiveMaximum=2**16 - 1)
        while True:
            connections, self._was_answered = self.connections, False
            try:
                # With a clean start each time, the broker keeps no old commands for us.
                self._client.connect(host, port, self._login.keepalive_s, clean_start=True, properties=terms)
            except OSError as error:
                self._problem(f"cannot connect: {error}")
            else:
                self._converse()
                self._link.withdraw()
            if self.connections > connections:
                retry_s = _FIRST_RETRY_S
            if self._closing.wait(retry_s):
                return
            retry_s = min(2 * retry_s, _LAST_RETRY_S)

    def _converse(self) -> None:
        poller = select.poll()
        while True:
            began_s, fd = time.monotonic(), self._take_turn()
            messages, self._read = self._read, []
            for message in messages:
                self._on_message(message)
            self._link.flush()
            if fd is None:
                return
            if len(messages) < _MESSAGES_PER_TURN:
                if messages and not self._link.at_receiver:
                    time.sleep(max(0.0, began_s + GATHER_S - time.monotonic()))
                poller.register(fd, select.POLLIN | select.POLLOUT * self._client.want_write())
                poller.poll(1000 * TICK_S)

    def _take_turn(self) -> int | None:
        """Read and write what can be. The socket's descriptor, or None once it is closed."""
        client, read = self._client, self._read
        with self._lock:
            while len(read) < _MESSAGES_PER_TURN:
                before = len(read)
                client.loop_read()
                opened = client.socket()
                if len(read) == before and not (isinstance(opened, ssl.SSLSocket) and opened.pending()):
                    break
            if read:
                # A broker that uses Nagle's rule would hold its next message for the 40 ms of a delayed ACK.
                self._set_tcp(socket.TCP_QUICKACK, True)
            client.loop_misc()
            self._write()
            if (opened := client.socket()) is None:
                self._backlog = None
                return None
            return opened.fileno()

    def _keep(self, _: Client, __: Any, message: MQTTMessage) -> None:
        numbers = getattr(message.properties, "SubscriptionIdentifier", ())
        marks = getattr(message.properties, "UserProperty", ())
        time_ms = self._backlog.published_ms(clock_ms()) if self._backlog else clock_ms()
        self._read.append(
            Publication(message.topic, bytes(message.payload), message.retain, numbers, marks, time_ms)
        )

    def _on_connect(self, client: Client, _: Any, __: Any, reason: ReasonCode, ___: Any) -> None:
        self._was_answered = True
        if reason.is_failure:
            advice = (
                "it must speak MQTT 5" if "protocol" in str(reason) else "check the user and the password"
            )
            return self._problem(f"it refuses the bridge: {reason}; {advice}")
        self._set_tcp(socket.TCP_NODELAY, True)
        self.connections += 1
        self._backlog = WaitLimit(clock_ms())
        for topic_filter, options, number in self._subscriptions:
            numbered = _properties(PacketTypes.SUBSCRIBE, SubscriptionIdentifier=number) if number else None
            client.subscribe(topic_filter, options=options, properties=numbered)
        log.info("broker_up", broker=self._login.broker, client_id=self._name)

    def _on_disconnect(self, _: Client, __: Any, ___: Any, reason: ReasonCode, ____: Any) -> None:
        was_up, self._backlog = self._backlog is not None, None
        if reason.is_failure and was_up:
            self._problem(f"the connection ended: {reason}")
        elif reason.is_failure and not self._was_answered:
            self._problem("it hung up without an answer; it may want mqtts://, or a client certificate")

    def _on_subscribe(self, _: Client, __: Any, ___: int, reasons: list[ReasonCode], ____: Any) -> None:
        if reasons[0].is_failure:
            self._link.problem("refused", self._login.broker, f"it refuses a subscription: {reasons[0]}")

    def _on_publish(self, client: Client, _: Any, number: int, reason: ReasonCode, __: Any) -> None:
        if reason.is_failure:
            self._link.problem("refused", self._login.broker, f"it refuses an event: {reason}")
        self._unconfirmed.discard(number)
        if not self._unconfirmed:
            # paho calls it at QoS 0 too, and its arguments cost more than the message.
            client.on_publish = None

    def _set_tcp(self, option: int, on: bool) -> None:
        if isinstance(opened := self._client.socket(), socket.socket):
            opened.setsockopt(socket.IPPROTO_TCP, option, on)

    def _problem(self, why: str) -> None:
        self._link.problem("broker_down", self._login.broker, why, cause=why[:20])


@lru_cache(16)  # messages that come together have the same
def _marked(marks: tuple[tuple[str, str], ...]) -> Properties:
    return _properties(PacketTypes.PUBLISH, UserProperty=list(marks))


def _properties(packet: int, **values: Any) -> Properties:
    properties = Properties(packet)  # type: ignore[no-untyped-call]
    for name, value in values.items():
        setattr(properties, name, value)
    return properties
