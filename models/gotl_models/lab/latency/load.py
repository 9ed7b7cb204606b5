"""One receiver, held to one core, under many sensors. This process plays all of them and the controller."""

import os
import socket
import time
from contextlib import suppress
from dataclasses import dataclass

from gotl.client.status import fetch_status
from gotl.runtime.clock import clock_ms
from gotl.service.keyfile import load_key
from gotl_models.lab.latency.witness import value_at
from gotl_models.lab.process import LabDaemon, cpu_s, free_port, resident_mb, udp_url
from gotl_models.lab.rig import LabRig
from gotl_protocol.admission.loop import Loop, take_sample
from gotl_protocol.errors import GotlError
from gotl_protocol.policies.base import NamedPolicy
from gotl_protocol.policies.rules import SendAll
from gotl_protocol.session.gateway import Gateway, Profile
from gotl_protocol.session.samples import Settings
from gotl_protocol.session.session import LinkTraits, Session
from gotl_protocol.wire.frames import BadFrame
from gotl_protocol.wire.keys import Key
from gotl_protocol.wire.reader import to_bytes
from gotl_protocol.wire.records import Writer, write_record

RATE_HZ = 20
_FRAMES_PER_WAKE = 10
_PATIENCE_S = 10.0
_SETTINGS = Settings(NamedPolicy("all", SendAll))
_HEARTBEAT_MS = 60_000.0  # the first sensor is silent while the others connect


@dataclass(frozen=True)
class ReceiverLoad:
    loops: int
    sent: int
    received: int
    """By the controller."""
    frames_per_s: float
    core_share: float
    resident_mb: float


def receiver_load(loops: int, seconds: float) -> ReceiverLoad:
    """Every frame asks for an ACK, which is the dearest case."""
    with (
        LabRig() as rig,
        socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as link,
        socket.socket(socket.AF_UNIX) as controller,
    ):
        port, key = free_port(), load_key(rig.key_file)
        receiver = LabDaemon(rig, "receiver", "receiver", udp_url(port))
        pid = receiver.process.pid
        os.sched_setaffinity(pid, {max(os.sched_getaffinity(0))})
        link.settimeout(0.05)
        link.connect(("127.0.0.1", port))
        sessions = [_connect(link, key, loop) for loop in range(loops)]
        controller.connect(str(receiver.socket))
        controller.sendall(b'{"subscribe":null}\n')
        controller.setblocking(False)
        fetch_status(receiver.socket, _PATIENCE_S)  # the subscription is in place once this is answered
        # The greeting has each loop's first sample, which is not part of the load.
        total, received = loops * max(1, round(seconds * RATE_HZ)), -loops
        began_s, began_cpu_s = time.monotonic(), cpu_s(pid)
        for number in range(total):
            if number % _FRAMES_PER_WAKE == 0:
                received += _count_samples(controller)
                if (early_s := began_s + number / (loops * RATE_HZ) - time.monotonic()) > 0:
                    time.sleep(early_s)
            step, loop = divmod(number, loops)
            if loop == 0:
                record = _record(step + 1)
            session = sessions[loop]
            seq, far_ms = session.path.flight.next_seq + step, session.clock.read(clock_ms())
            link.send(session.channels[0].seal(seq, True, far_ms, [], record))
        took_s, used_s = time.monotonic() - began_s, cpu_s(pid) - began_cpu_s
        deadline_s = time.monotonic() + 2.0
        while received < total and time.monotonic() < deadline_s:
            received += _count_samples(controller)
            time.sleep(0.001)
        return ReceiverLoad(loops, total, received, total / took_s, used_s / took_s, resident_mb(pid))


def _connect(link: socket.socket, key: Key, loop: int) -> Session:
    """A real gateway shakes hands and defines its loop. After that, frames are made by hand to keep up."""
    profile = Profile(f"gateway{loop}", claims_name=False, heartbeat_ms=_HEARTBEAT_MS)
    gateway, began_ms = Gateway(profile, key, LinkTraits(), lambda _: _SETTINGS, os.urandom), clock_ms()
    gateway.intake.offer(gateway.intake.source_for(loop), {"x": 0.5}, None, 0, began_ms, began_ms)
    while clock_ms() - began_ms < 1000 * _PATIENCE_S:
        gateway.poll(clock_ms())
        while gateway.out.frames:
            link.send(gateway.out.frames.pop(0).data)
        if gateway.session is not None and gateway.intake.sources[loop].loop.window.delivered:
            return gateway.session
        with suppress(TimeoutError, BadFrame):
            gateway.on_frame(link.recv(2048), clock_ms())
    raise GotlError("the receiver did not answer on its port; run this again")


def _record(step: int) -> bytes:
    loop, writer = Loop(), Writer()
    take_sample(loop, [value_at(step)], 1, step, 0.0)
    write_record(writer, loop, 0, 0.0)
    return to_bytes(writer)


def _count_samples(controller: socket.socket) -> int:
    with suppress(BlockingIOError):
        return controller.recv(2**20).count(b"[")  # only a sample's line has a list, and it has one
    return 0
