"""Real Mosquitto and Zenoh behind one interface, with the settings that matter on a slow line."""

import json
import queue
import select
import socket
import ssl
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, cast

from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion

from gotl_models.lab.broker import Mosquitto
from gotl_models.lab.namespaces import LabNetwork, Namespace
from gotl_models.lab.rig import LabRig
from gotl_protocol.errors import GotlError

_PORT = 1883
_LEAST_BUFFER = 1  # the kernel raises it to its minimum, which holds two or three segments
_LEASE_MS = 300_000  # outlasts the stalls of a cellular link


class PeerMessage(NamedTuple):
    topic: str
    payload: bytes
    arrived_s: float


class PeerEnd(Protocol):
    def publish(self, messages: Sequence[tuple[str, bytes]]) -> None: ...

    def take(self, timeout_s: float = 0.0) -> list[PeerMessage]: ...

    def is_busy(self) -> bool:
        """Whether a message would only queue behind others, so that the app had better keep it."""


Connect = Callable[[Sequence[str], Sequence[str]], tuple[PeerEnd, PeerEnd]]
"""Takes the topics that go up and those that go down. Returns a new connection's gateway and centre ends."""


@dataclass(frozen=True)
class MqttPeer:
    """paho at both ends, and the broker at the centre. QoS is 0 up and 1 down."""

    name: ClassVar[str] = "Mosquitto"
    writes: Literal["corked", "Nagle", "no delay"] = "corked"
    """Corked, a tick's messages leave at once and in one segment."""
    tcp: str = "cubic"
    small_buffer: bool = False
    tls: bool = False
    keepalive_s: int = 600

    def __str__(self) -> str:
        return ", ".join([self.writes, self.tcp, *["small buffer"] * self.small_buffer, *["TLS"] * self.tls])

    @contextmanager
    def serve(self, rig: LabRig, network: LabNetwork) -> Iterator[Connect]:
        network.use_tcp(self.tcp)
        settings = ["allow_anonymous true", "set_tcp_nodelay true", "max_inflight_messages 0"]
        settings += ["max_queued_messages 0", f"listener {_PORT} {network.centre.address}"]
        certificate = _certify(rig.folder, network.centre.address) if self.tls else None
        if certificate:
            settings += [f"certfile {certificate}", f"keyfile {certificate}"]
        with Mosquitto(rig.folder, "\n".join(settings)) as broker, ExitStack() as stack:

            def connect(up: Sequence[str], down: Sequence[str]) -> tuple[PeerEnd, PeerEnd]:
                centre = _MqttEnd(stack, MqttPeer("no delay"), ("127.0.0.1", broker.port), None, qos=1)
                with network.gateway.entered():
                    gateway = _MqttEnd(stack, self, (network.centre.address, _PORT), certificate, qos=0)
                centre.subscribe(rig, up, qos=0)
                gateway.subscribe(rig, down, qos=1)
                return gateway, centre

            yield connect


class _MqttEnd:
    """Driven from the app's thread, which costs least and keeps a tick's messages together."""

    def __init__(
        self, stack: ExitStack, settings: MqttPeer, address: tuple[str, int], trusted: Path | None, qos: int
    ) -> None:
        self._qos, self._corked = qos, settings.writes == "corked"
        self._arrived: list[PeerMessage] = []
        client = self._client = paho.Client(CallbackAPIVersion.VERSION2)
        client.max_inflight_messages_set(0)
        client.connect_timeout = 60
        client.on_message = lambda _, __, got: self._arrived.append(
            PeerMessage(got.topic, bytes(got.payload), time.monotonic())
        )
        if trusted:
            client.tls_set_context(ssl.create_default_context(cafile=trusted))
        client.connect(*address, keepalive=settings.keepalive_s)
        self._socket = stack.enter_context(cast(socket.socket, client.socket()))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, settings.writes != "Nagle")
        if settings.small_buffer:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _LEAST_BUFFER)

    def subscribe(self, rig: LabRig, topics: Sequence[str], qos: int) -> None:
        granted = []
        self._client.on_subscribe = lambda *_: granted.append(True)
        if topics:
            self._client.subscribe([(topic, qos) for topic in topics])

        def is_ready() -> bool:
            self.take()
            return self._client.is_connected() and bool(granted or not topics)

        rig.wait_for(is_ready, "Mosquitto to answer")

    def publish(self, messages: Sequence[tuple[str, bytes]]) -> None:
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, self._corked)
        for topic, payload in messages:
            self._client.publish(topic, payload, self._qos)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, False)

    def take(self, timeout_s: float = 0.0) -> list[PeerMessage]:
        if self._client.want_write():
            self._client.loop_write()
        self._client.loop_misc()
        while self._client.socket() and select.select([self._socket], (), (), timeout_s)[0]:
            self._client.loop_read()
            timeout_s = 0.0
        if not self._client.socket():
            raise GotlError("Mosquitto closed a connection during the run")
        arrived, self._arrived = self._arrived, []
        return arrived

    def is_busy(self) -> bool:
        return self._client.want_write()


def _certify(folder: Path, address: str) -> Path:
    """Write a key and its own certificate to one file."""
    path = folder / "broker.pem"
    words = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=broker -addext"
    command = ["openssl", *words.split(), f"subjectAltName=IP:{address}", "-keyout", path, "-out", path]
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return path


@dataclass(frozen=True)
class ZenohPeer:
    """A client at the gateway and a peer at the centre. Up it drops when congested; down it is reliable."""

    name: ClassVar[str] = "Zenoh"
    over: Literal["udp", "tcp"] = "udp"
    tcp: str = "cubic"
    small_buffer: bool = False

    def __str__(self) -> str:
        return ", ".join(
            ["TCP", self.tcp, *["small buffer"] * self.small_buffer] if self.over == "tcp" else ["UDP"]
        )

    @contextmanager
    def serve(self, rig: LabRig, network: LabNetwork) -> Iterator[Connect]:
        network.use_tcp(self.tcp)
        ports = count(_PORT)
        with ExitStack() as stack:

            def connect(up: Sequence[str], down: Sequence[str]) -> tuple[PeerEnd, PeerEnd]:
                at = {"endpoints": [f"{self.over}/{network.centre.address}:{next(ports)}"]}
                centre = _ZenohEnd(self._open(stack, network.centre, mode="peer", listen=at), down, up, True)
                before = network.traffic()
                session = self._open(stack, network.gateway, mode="client", connect=at | {"timeout_ms": 0})
                gateway = _ZenohEnd(session, up, down, False)
                rig.wait_for(lambda: centre.is_heard() and gateway.is_heard(), "the Zenoh peers to meet")
                # A client dials from the thread that opens it. Its library's own threads are at the centre.
                if network.traffic().up == before.up:
                    raise GotlError("this version of Zenoh dialled from outside the gateway's namespace")
                return gateway, centre

            yield connect

    def _open(self, stack: ExitStack, host: Namespace, **settings: Any) -> Any:
        import zenoh

        queues = {"size": {"data": 1}, "congestion_control": {"drop": {"wait_before_drop": 0}}}
        link: dict[str, Any] = {"tx": {"lease": _LEASE_MS}}
        if self.small_buffer and "connect" in settings:
            link = {
                "tx": link["tx"] | {"queue": queues, "batch_size": 1400},
                "tcp": {"so_sndbuf": _LEAST_BUFFER},
            }
        settings |= {
            "scouting": {"multicast": {"enabled": False}, "gossip": {"enabled": False}},
            "transport": {"link": link, "shared_memory": {"enabled": False}},
        }
        with host.entered():
            session: Any = zenoh.open(zenoh.Config.from_json5(json.dumps(settings)))

        def close() -> None:
            with suppress(zenoh.ZError):
                session.close()

        # Behind a full queue, closing takes 10 s and then fails.
        stack.callback(threading.Thread(target=close, daemon=True).start)
        return session


class _ZenohEnd:
    def __init__(self, session: Any, sends: Sequence[str], takes: Sequence[str], urgent: bool) -> None:
        from zenoh import CongestionControl, Priority

        options = {
            "congestion_control": CongestionControl.BLOCK if urgent else CongestionControl.DROP,
            "priority": Priority.REAL_TIME if urgent else Priority.DATA,
            "express": urgent,
        }
        self._arrived: queue.SimpleQueue[PeerMessage] = queue.SimpleQueue()
        self._publishers = {topic: session.declare_publisher(topic, **options) for topic in sends}
        self._subscribers = [session.declare_subscriber(topic, self._hear) for topic in takes]

    def _hear(self, sample: Any) -> None:
        self._arrived.put(PeerMessage(str(sample.key_expr), bytes(sample.payload), time.monotonic()))

    def is_heard(self) -> bool:
        return all(publisher.matching_status.matching for publisher in self._publishers.values())

    def publish(self, messages: Sequence[tuple[str, bytes]]) -> None:
        for topic, payload in messages:
            self._publishers[topic].put(payload)

    def take(self, timeout_s: float = 0.0) -> list[PeerMessage]:
        arrived: list[PeerMessage] = []
        with suppress(queue.Empty):
            while True:
                arrived.append(self._arrived.get(timeout=0.0 if arrived else timeout_s))
        return arrived

    def is_busy(self) -> bool:
        return False


Peer = MqttPeer | ZenohPeer

_TCP = [(tcp, small) for tcp in ("cubic", "bbr") for small in (False, True)]
SETTINGS: list[Peer] = [
    *(MqttPeer("corked", *each) for each in _TCP),
    *(MqttPeer("Nagle", *each) for each in _TCP),
    ZenohPeer("udp"),
    *(ZenohPeer("tcp", *each) for each in _TCP),
]
