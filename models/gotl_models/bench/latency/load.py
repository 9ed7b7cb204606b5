"""One receiver, held to one core, under many sensors. This process plays all of them and the controller."""

import os
import socket
import time
from contextlib import suppress
from dataclasses import dataclass

from gotl.runtime.keyfile import load_key
from gotl.status import fetch_status
from gotl_models.bench.latency.process import Daemon, cpu_s, free_port, resident_mb, udp_url
from gotl_models.demo.rig import Rig
from gotl_protocol.codecs.floats import FLOAT64
from gotl_protocol.errors import GotlError
from gotl_protocol.wire.frames import Channel, ticks
from gotl_protocol.wire.handshake import BOOT_ID_BYTES, RANDOM_BYTES, Hello, open_welcome, seal_hello
from gotl_protocol.wire.keys import Key

RATE_HZ = 20
_FRAMES_PER_WAKE = 10
_PATIENCE_S = 10.0


@dataclass(frozen=True)
class Load:
    loops: int
    sent: int
    received: int
    """By the controller."""
    frames_per_s: float
    core_share: float
    resident_mb: float


def receiver_load(loops: int, seconds: float) -> Load:
    """Every frame asks for an ACK, which is the dearest case."""
    with (
        Rig() as rig,
        socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as link,
        socket.socket(socket.AF_UNIX) as controller,
    ):
        port, key = free_port(), load_key(rig.key_file)
        receiver = Daemon(rig, "receiver", "receiver", udp_url(port))
        pid = receiver.process.pid
        os.sched_setaffinity(pid, {max(os.sched_getaffinity(0))})
        link.settimeout(_PATIENCE_S)
        link.connect(("127.0.0.1", port))
        channels = [_shake_hands(link, key, loop) for loop in range(loops)]
        controller.connect(str(receiver.socket))
        controller.sendall(b'{"subscribe":null}\n')
        controller.setblocking(False)
        fetch_status(receiver.socket, _PATIENCE_S)  # the subscription is in place once this is answered

        total, received = loops * max(1, round(seconds * RATE_HZ)), 0
        began_s, began_cpu_s = time.monotonic(), cpu_s(pid)
        for number in range(total):
            if number % _FRAMES_PER_WAKE == 0:
                received += _count_samples(controller)
                if (early_s := began_s + number / (loops * RATE_HZ) - time.monotonic()) > 0:
                    time.sleep(early_s)
            step, loop = divmod(number, loops)
            link.send(channels[loop].seal_sample(step, True, 1, step, _stamp(), FLOAT64.encode([step]), None))
        took_s, used_s = time.monotonic() - began_s, cpu_s(pid) - began_cpu_s
        deadline_s = time.monotonic() + 2.0
        while received < total and time.monotonic() < deadline_s:
            received += _count_samples(controller)
            time.sleep(0.001)
        return Load(loops, total, received, total / took_s, used_s / took_s, resident_mb(pid))


def _stamp() -> int:
    return ticks(time.monotonic() * 1000)


def _shake_hands(link: socket.socket, key: Key, loop: int) -> Channel:
    ours = os.urandom(RANDOM_BYTES)
    link.send(seal_hello(key, loop, ours, 0, Hello(bytes(BOOT_ID_BYTES), 1, 0, 0, _stamp(), 200, FLOAT64.id)))
    welcome = open_welcome(key, link.recv(2048), ours, 0)
    if welcome is None:
        raise GotlError("something other than the receiver answered on its port; run this again")
    return Channel(key, loop, ours, welcome[0])


def _count_samples(controller: socket.socket) -> int:
    with suppress(BlockingIOError):
        return controller.recv(2**20).count(b"[")  # only a sample's line has a list, and it has one
    return 0
