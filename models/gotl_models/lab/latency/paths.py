"""The paths that are timed. In each, this process is both the app that sends and the one that receives.

A path is a context manager that yields a function. That takes some lines and the time between them, and
returns the times in seconds, by measure.
"""

import asyncio
import json
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager
from pathlib import Path
from time import perf_counter
from typing import Any, cast

import aiomqtt
import uvloop

from gotl_models.lab.broker import Mosquitto
from gotl_models.lab.process import LabDaemon, free_port
from gotl_models.lab.rig import LabRig
from gotl_protocol.errors import GotlError

DECISION, DELIVERY = "decision", "delivery"
Times = dict[str, list[float]]
Timer = Callable[[list[bytes], float], Times]

_PATIENCE_S = 10
_TOPIC = "gotl/bench"


def _paced(lines: list[bytes], period_s: float) -> Iterator[bytes]:
    began_s = perf_counter()
    for number, line in enumerate(lines, 1):
        if period_s:
            time.sleep(max(0.0, began_s + number * period_s - perf_counter()))
        yield line


def _connect(path: Path) -> socket.socket:
    app = socket.socket(socket.AF_UNIX)
    app.connect(str(path))
    # The kernel's timeout, since Python's adds a system call to each read.
    app.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _PATIENCE_S.to_bytes(16, "little"))
    return app


def _one_way(measure: str, send: Callable[[bytes], object], receive: Callable[[], object]) -> Timer:
    def run(lines: list[bytes], period_s: float) -> Times:
        times = []
        for line in _paced(lines, period_s):
            began_s = perf_counter()
            send(line)
            receive()
            times.append(perf_counter() - began_s)
        return {measure: times}

    return run


@contextmanager
def gotl_path(sensor: LabDaemon, receiver: LabDaemon, loop: int) -> Iterator[Timer]:
    """Deliveries are those of admitted samples, and include reading the reply first."""

    def run(lines: list[bytes], period_s: float) -> Times:
        times: Times = {DECISION: [], DELIVERY: []}
        for line in _paced(lines, period_s):
            began_s = perf_counter()
            app.send(line)
            reply = app.recv(4096)
            times[DECISION].append(perf_counter() - began_s)
            if b"true" in reply:
                step = reply[1 : reply.index(b",") + 1]
                # A heartbeat may have brought an earlier sample meanwhile.
                while step not in (got := controller.recv(2**16)):
                    if not got:
                        raise GotlError("the receiver ended during the benchmark")
                times[DELIVERY].append(perf_counter() - began_s)
        return times

    with _connect(sensor.socket) as app, _connect(receiver.socket) as controller:
        controller.sendall(b'{"subscribe":[%d]}\n' % loop)
        yield run


@contextmanager
def _socat(rig: LabRig, name: str, *words: str) -> Iterator[socket.socket]:
    """Run socat, with SOCKET among `words` standing for a socket that it listens on, and connect to that."""
    program, path = shutil.which("socat"), rig.folder / f"{name}.sock"
    if program is None:
        raise GotlError("this needs socat; install it, as with: apt install socat")
    command = [program, *(f"UNIX-LISTEN:{path}" if word == "SOCKET" else word for word in words)]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            rig.wait_for(path.exists, "socat to start")
            time.sleep(0.05)  # the path appears just before it listens
            with _connect(path) as app:
                yield app
        finally:
            process.kill()


@contextmanager
def socat_echo(rig: LabRig) -> Iterator[Timer]:
    with _socat(rig, "echo", "SOCKET", "PIPE") as app:
        yield _one_way(DECISION, app.send, lambda: app.recv(4096))


@contextmanager
def socat_pair(rig: LabRig) -> Iterator[Timer]:
    port = free_port()
    with (
        _socat(rig, "far", "-u", f"UDP4-RECV:{port},bind=127.0.0.1", "SOCKET") as controller,
        _socat(rig, "near", "-u", "SOCKET", f"UDP4-SENDTO:127.0.0.1:{port}") as app,
    ):
        yield _one_way(DELIVERY, app.send, lambda: controller.recv(4096))


@contextmanager
def mqtt(rig: LabRig) -> Iterator[Timer]:
    """At its fastest: QoS 0, no TLS, Nagle's algorithm off, and uvloop."""

    async def connect(port: int) -> list[aiomqtt.Client]:
        options = [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)]
        pair = [aiomqtt.Client("127.0.0.1", port, keepalive=3600, socket_options=options) for _ in range(2)]
        for client in pair:
            await clients.enter_async_context(client)
        await pair[1].subscribe(_TOPIC)
        return pair

    async def run(lines: list[bytes], period_s: float) -> Times:
        times, messages = [], aiter(subscriber.messages)
        for line in _paced(lines, period_s):
            began_s = perf_counter()
            await publisher.publish(_TOPIC, line)
            await anext(messages)
            times.append(perf_counter() - began_s)
        return {DELIVERY: times}

    clients = AsyncExitStack()
    with (
        Mosquitto(rig.folder, "allow_anonymous true\nset_tcp_nodelay true") as broker,
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner,
    ):
        publisher, subscriber = runner.run(connect(broker.port))
        try:
            yield lambda lines, period_s: runner.run(run(lines, period_s))
        finally:
            runner.run(clients.aclose())


@contextmanager
def zenoh_peers(rig: LabRig) -> Iterator[Timer]:
    """Two peers over TCP on loopback, with scouting off and no batching."""
    try:
        import zenoh
    except ModuleNotFoundError:
        raise GotlError(
            "this needs the 'peers' extra; in a gotl checkout, run: pip install '.[peers]'"
        ) from None

    def session(listen: list[str], connect: list[str]) -> zenoh.Session:
        settings = {
            "scouting": {"multicast": {"enabled": False}, "gossip": {"enabled": False}},
            "listen": {"endpoints": listen},
            "connect": {"endpoints": connect},
        }
        opened: zenoh.Session = stack.enter_context(zenoh.open(zenoh.Config.from_json5(json.dumps(settings))))
        return opened

    address = [f"tcp/127.0.0.1:{free_port(socket.SOCK_STREAM)}"]
    with ExitStack() as stack:
        subscriber = session(address, []).declare_subscriber(_TOPIC)
        publisher = session([], address).declare_publisher(
            _TOPIC, express=True, congestion_control=zenoh.CongestionControl.BLOCK
        )
        # Its type stubs call the status a bool, which it is not.
        rig.wait_for(lambda: cast(Any, publisher.matching_status).matching, "the Zenoh peers to meet")
        yield _one_way(DELIVERY, publisher.put, subscriber.recv)
