"""A bridge's side of the daemon: which way its topics go, and what outlasts the daemon's restarts."""

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, Protocol

from gotl.bridges.config import BridgeConfig
from gotl.client import DaemonError, Event, Receipt, Receiver, Refused, Sample
from gotl.client.lines import encode
from gotl.client.messages import Line
from gotl.client.status import fetch_status
from gotl.monitoring.logs import log
from gotl.runtime.clock import clock_ms
from gotl.runtime.limits import MAX_LINE_BYTES
from gotl.runtime.systemd import notify
from gotl_protocol.errors import GotlError, UsageError

TICK_S = 0.1
GATHER_S = 0.004
"""In a steady flow of readings, those of this long cross together. A lone one, or a command, does not wait."""
MAX_TOPICS = 16_384
MAX_EVENTS = 10_000

_ROOM_BYTES = 512  # of a line, for the names and for what the client adds
_GATEWAYS_S = 2.0
_SUMMARY_S = 60.0


class OuterBus(Protocol):
    """The broker, or ROS. It calls `DaemonLink.send` and `DaemonLink.flush` from a thread of its own."""

    def start(self) -> None: ...

    def tick(self) -> None: ...

    def publish(self, topic: str, sample: Sample) -> None: ...

    def flush(self) -> None:
        """Nothing more is to be published for now."""

    def announce(self, topic: str, cause: str | None) -> None:
        """The topic is stale for this cause, or live."""

    def prefix(self, gateway: str) -> str:
        """The gateway's name as a part of a topic."""

    def close(self) -> None: ...


class DaemonLink:
    def __init__(self, config: BridgeConfig) -> None:
        self.counts: Counter[str] = Counter()
        self.at_receiver = False
        """There, what is sent is a command, and what arrives belongs to a gateway."""
        self.connected_ms = math.inf
        """A sample that was taken before this is the daemon's memory, and no news."""
        self._config = config
        self._inbox: Receiver | None = None
        self._said: set[tuple[str, str, str]] = set()
        self._gateways: set[str] = set()
        self._gateways_s = -math.inf
        self._causes: dict[str, str | None] = {}
        self._owners: dict[str, str | None] = {}
        self._unsure: dict[str, Sample] = {}
        self._failure: BaseException | None = None
        # The bus's thread sends, and the main one reconnects.
        self._lock = threading.RLock()
        self._sender: Receiver | None = None
        self._last: dict[str, tuple[Line, bool]] = {}
        self._unwritten: list[Line] = []
        self._events: deque[Line] = deque()

    def run(self, bus: OuterBus) -> None:
        self._bus = bus
        threading.excepthook = lambda raised: setattr(self, "_failure", raised.exc_value)
        notify("READY=1")
        while not self._ask_status():
            notify("WATCHDOG=1")
            time.sleep(5 * TICK_S)
        if not self.at_receiver and (self._config.to or self._config.by_gateway):
            raise UsageError(
                f"--to and --by-gateway are for a receiver, but {self._config.socket} is a sensor"
            )
        try:
            bus.start()
            self._serve()
        finally:
            for topic in self._causes:
                self._announce(topic, "bridge")
            bus.close()

    def send(self, topic: str, sample: Line, *, holds: bool = False) -> bool:
        """It leaves with the next `flush`. False if it never can, as when it is too large.

        `holds`: the value stands until the next one, as a retained or latched message does.
        """
        sample["loop"] = topic
        try:
            if len(encode([sample])) > MAX_LINE_BYTES - _ROOM_BYTES:
                raise Refused(f"this sample is too large: the limit is {MAX_LINE_BYTES} bytes of JSON")
        except Refused as error:
            self.problem("left_out", topic, str(error))
            return False
        with self._lock:
            self._dial()
            if self.at_receiver:
                for gateway, loop in self._addressees(topic):
                    if not self._write([sample | {"loop": loop, "to": gateway}]):
                        self.problem("left_out", topic, "the daemon is away, and a command is not kept")
            elif "goal" not in sample:
                if topic in self._last or len(self._last) < MAX_TOPICS:
                    self._last[topic] = sample, holds
                self._unwritten.append(sample)
            # Alone, for after a failed write of several nobody knows which to write again.
            elif self._events or not self._write([sample]):
                if len(self._events) < MAX_EVENTS:
                    self._events.append(sample)
                else:
                    self.problem("left_out", topic, f"{MAX_EVENTS} events are waiting for the daemon")
        return True

    def flush(self) -> None:
        with self._lock:
            if samples := self._unwritten:
                self._unwritten = []
                self._write(samples)

    def withdraw(self) -> None:
        """The source of every topic is gone. The daemon takes a closed connection for that."""
        with self._lock:
            self._last.clear()
            self._hang_up()

    def is_current(self, sample: Sample) -> bool:
        """Whether it is the newest of a loop that is live. For the main thread."""
        newest = self._inbox.current(sample.loop, sample.gateway) if self._inbox else None
        return newest is not None and (newest.run, newest.step) == (sample.run, sample.step)

    def problem(self, kind: str, subject: object, why: str, cause: str = "") -> None:
        """Count it, and log it once a minute for each subject and cause."""
        self.counts[kind] += 1
        if (said := (kind, str(subject), cause)) not in self._said and len(self._said) < MAX_TOPICS:
            self._said.add(said)
            log.warning(kind, about=subject, problem=why)

    def _serve(self) -> None:
        tick_s, summary_s = 0.0, time.monotonic() + _SUMMARY_S
        while self._failure is None:
            try:
                self._receive(tick_s)
            except Refused as error:
                self.problem("refused", error.loop, str(error))
            except DaemonError as error:
                self.problem("daemon_away", str(self._config.socket), str(error))
                for topic in self._causes:
                    self._announce(topic, "daemon")
                self._inbox = None
                self._owners.clear()
                self._unsure.clear()
                time.sleep(TICK_S)
            if (now_s := time.monotonic()) >= tick_s:
                tick_s = now_s + TICK_S
                self._tick()
            if now_s >= summary_s:
                summary_s = now_s + _SUMMARY_S
                self._said.clear()
                log.info("summary", **dict(self.counts))
        raise self._failure

    def _receive(self, until_s: float) -> None:
        if self._inbox is None:
            self._inbox, self.connected_ms = Receiver(self._config.socket), clock_ms()
        try:
            item = self._inbox.receive(max(0.0, until_s - time.monotonic()))
            while item is not None:
                self._take(item)
                item = self._inbox.receive(0) if time.monotonic() < until_s else None
        finally:
            self._bus.flush()
        if time.monotonic() >= until_s:
            self._announce_new(self._inbox)

    def _tick(self) -> None:
        notify("WATCHDOG=1")
        self._bus.tick()
        if self.at_receiver and not self._config.to and (self._config.topics or self._config.events):
            self._ask_status(_GATEWAYS_S)
        with self._lock:
            self._dial()
            while self._events and self._write([self._events[0]]):
                self._events.popleft()
            self._use_sender(self._read_answers)

    def _take(self, item: Sample | Event | Receipt) -> None:
        if isinstance(item, Receipt):
            return
        topic = str(item.loop)
        if self._config.by_gateway and item.gateway is not None:
            topic = f"{self._bus.prefix(item.gateway)}/{topic}"
        if isinstance(item, Event) and item.event == "expired":
            return self.problem("left_out", topic, "an event grew too old before it could be published")
        # Two gateways' samples on one topic would look like one signal that jumps.
        owner = self._owners.get(topic, item.gateway)
        if owner != item.gateway and self._causes.get(topic) is None:
            why = f"both {owner} and {item.gateway} have this topic; use --by-gateway"
            return self.problem("left_out", topic, why)
        if isinstance(item, Event):
            if owner == item.gateway or item.event == "live":
                self._owners[topic] = item.gateway
                self._unsure.pop(topic, None)
                self._announce(topic, None if item.event == "live" else item.cause or "stale")
            return
        if owner != item.gateway or topic not in self._owners:
            self._owners[topic] = item.gateway
            self._unsure[topic] = item
        self.counts["received"] += 1
        self._bus.publish(topic, item)

    def _announce_new(self, inbox: Receiver) -> None:
        """No event says that a new loop is live, and its first sample may be an old one from a greeting."""
        for topic, first in list(self._unsure.items()):
            if not inbox.is_stale(first.loop, first.gateway):
                del self._unsure[topic]
                self._announce(topic, None)

    def _announce(self, topic: str, cause: str | None) -> None:
        if self._causes.get(topic, "") != cause:
            self._causes[topic] = cause
            self._bus.announce(topic, cause)

    def _addressees(self, topic: str) -> list[tuple[str, str]]:
        if self._config.to:
            return [(gateway, topic) for gateway in self._config.to]
        found = self._known_addressees(topic)
        if not found and self._ask_status(TICK_S):
            found = self._known_addressees(topic)
        if len(found) == 1:
            return found
        # A command for one machine must not move another.
        several = "it could be for several gateways; use --to or --by-gateway"
        self.problem("left_out", topic, several if found else "its gateway has not connected")
        return []

    def _known_addressees(self, topic: str) -> list[tuple[str, str]]:
        if not self._config.by_gateway:
            return [(gateway, topic) for gateway in self._gateways]
        prefix, _, loop = topic.partition("/")
        return [(gateway, loop) for gateway in self._gateways if self._bus.prefix(gateway) == prefix]

    def _ask_status(self, at_most_every_s: float = 0.0) -> bool:
        if time.monotonic() < self._gateways_s + at_most_every_s:
            return False
        self._gateways_s = time.monotonic()
        try:
            status = fetch_status(self._config.socket, 1.0)
        except GotlError as error:
            self.problem("daemon_away", str(self._config.socket), str(error))
            return False
        self.at_receiver = status["role"] == "receiver"
        # One that has gone is remembered, or its commands would go to the one that is left.
        self._gateways = self._gateways | {each["name"] for each in status.get("gateways", ())}
        return True

    def _dial(self) -> None:
        if self._sender is not None:
            return
        try:
            self._sender = Receiver(self._config.socket, [])  # at either daemon, a client that takes no loops
        except DaemonError:
            return
        # The daemon may be a new one, and a topic at rest would never tell it its value.
        self._unwritten = [
            sample | {"time_ms": None} if holds else sample for sample, holds in self._last.values()
        ]
        self.flush()

    def _write(self, samples: list[Line]) -> bool:
        """False if the daemon is away."""
        written = self._use_sender(lambda sender: sender.send_many(samples, wait=False))
        self.counts["sent"] += written * len(samples)
        return written

    def _read_answers(self, sender: Receiver) -> None:
        while (item := sender.receive(0)) is not None:
            if isinstance(item, Receipt) and not item:
                self.problem("not_delivered", item.loop, f"{item.reason}, on its way to {item.to}")

    def _use_sender(self, use: Callable[[Receiver], Any]) -> bool:
        if self._sender is None:
            return False
        try:
            use(self._sender)
        except Refused as error:
            self.problem("refused", error.loop, str(error))
        except DaemonError:
            self._hang_up()
            return False
        return True

    def _hang_up(self) -> None:
        if self._sender is not None:
            self._sender.close()
            self._sender = None
