"""Checks that talk: to a running daemon, to the radio and the receiver, and to the broker."""

import asyncio
import os
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from gotl_protocol.wire.dialer import Dialer

from gotl.doctor.finding import FAIL, OK, WARNING, Finding
from gotl.doctor.host import check_port
from gotl.fleet.config import FleetConfig
from gotl.links.base import Link
from gotl.links.dispatch import open_link
from gotl.runtime.codecs import load_codec
from gotl.runtime.config import ReceiverConfig, SensorConfig
from gotl.runtime.keyfile import load_key
from gotl_protocol.admission.loop import DEFAULT_HEARTBEAT_MS
from gotl_protocol.errors import GotlError
from gotl_protocol.wire import frames
from gotl_protocol.wire.handshake import BOOT_ID_BYTES, Hello, Verdict

_LINK_S = 2.5
_PEER_S = 2.5
_KNOCKS, _KNOCK_S = 4, 0.2
_MOST_LOOPS = 8
_REFUSALS = {
    Verdict.LOOP_IN_USE: "another sensor has this loop id; stop it, or choose another --loop",
    Verdict.CODEC_MISMATCH: "the receiver has another codec or codebook; give both the same --codec",
}


def judge_status(status: dict[str, Any]) -> Iterator[Finding]:
    link, loops = status["link"], status["loops"]
    yield Finding(OK, "daemon", f"a {status['role']} is running, with pid {status['pid']}")
    if "device" in link:
        yield from check_port(f"serial://{quote(link['device'])}", status["pid"])
    if link["up"]:
        yield Finding(OK, "link", link["detail"])
    if link["drops"].get("receive_buffer"):
        yield Finding(
            WARNING, "link", "the receive buffer has overflowed; install deploy/sysctl/60-gotl.conf"
        )
    if healthy := sum(loop["healthy"] for loop in loops):
        yield Finding(OK, "peer", f"{healthy} of {len(loops)} loops are healthy")
    yield from (Finding(FAIL, "daemon", text) for text in status["problems"])
    yield from (Finding(WARNING, "daemon", text) for text in status["notes"])


def try_broker(fleet: FleetConfig) -> Finding:
    from gotl.fleet.bus import check_broker

    try:
        return Finding(OK, "broker", asyncio.run(check_broker(fleet)))
    except GotlError as error:
        return Finding(FAIL, "broker", str(error))


def try_link(settings: SensorConfig | ReceiverConfig, *, greet: bool) -> list[Finding]:
    """Open the link. For a sensor, `greet` also asks the receiver whether it would take the first few loops."""
    try:
        return asyncio.run(_try_link(settings, greet))
    except GotlError as error:
        return [Finding(FAIL, "link", str(error))]


async def _try_link(settings: SensorConfig | ReceiverConfig, greet: bool) -> list[Finding]:
    loops = settings.loop_ids[:_MOST_LOOPS] if isinstance(settings, SensorConfig) else []
    visitor = _Visitor(link := open_link(settings.link, loops[0] if loops else None))
    await link.start(visitor)
    try:
        up = await _until(lambda: link.describe()["up"], _LINK_S)
        findings = [Finding(OK if up else FAIL, "link", str(link.describe()["detail"]))]
        if up and greet and isinstance(settings, SensorConfig):
            findings += await asyncio.gather(*(visitor.greet(settings, loop) for loop in loops))
        return findings
    finally:
        await link.close()


class _Visitor:
    """Never answers a WELCOME, so the receiver begins no session and its controllers see nothing."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._dialers: dict[int, Dialer] = {}
        self._answers: dict[int, tuple[Verdict, float]] = {}
        self._nudged = False

    async def greet(self, settings: SensorConfig, loop: int) -> Finding:
        key, codec, boot_id = (
            load_key(settings.key_file),
            load_codec(settings.codec),
            os.urandom(BOOT_ID_BYTES),
        )
        dialer = self._dialers[loop] = Dialer(loop, key, os.urandom)

        def answered() -> bool:
            if loop not in self._answers and (now_ms := time.monotonic() * 1000) >= dialer.due_ms:
                hello = Hello(boot_id, 0, 0, 0, frames.ticks(now_ms), round(DEFAULT_HEARTBEAT_MS), codec.id)
                self._link.send(dialer.hello(hello, False, now_ms), loop)
            return loop in self._answers

        if await _until(answered, _PEER_S):
            verdict, rtt_ms = self._answers[loop]
            if verdict in _REFUSALS:
                return Finding(FAIL, "peer", f"loop {loop}: {_REFUSALS[verdict]}")
            return Finding(
                OK, "peer", f"loop {loop}: the receiver accepts the key, and answered in {rtt_ms:.1f} ms"
            )
        # A receiver ignores a HELLO under a strange key, but answers a frame of a session that it does not know.
        for _ in range(_KNOCKS):
            self._link.send(frames.header(frames.SYNC, loop, 0).ljust(frames.SYNC_BYTES, b"\0"), loop)
            if await _until(lambda: self._nudged, _KNOCK_S):
                text = (
                    f"a receiver is there, but does not take the key {key.id.hex()}; copy the right key file"
                )
                return Finding(FAIL, "peer", f"loop {loop}: {text}")
        where = "channel, pan and range" if self._link.reports_done else "address, port and firewall"
        text = f"no receiver answers; check that one runs and has a key for this loop, and the {where}"
        return Finding(FAIL, "peer", f"loop {loop}: {text}")

    def on_frame(self, frame: bytes, peer: Hashable) -> None:
        with suppress(frames.BadFrame):
            kind, loop, attempt = frames.parse_header(frame)
            self._nudged |= kind == frames.NUDGE
            dialer = self._dialers.get(loop) if kind == frames.WELCOME else None
            if answer := dialer and dialer.on_welcome(frame, attempt, time.monotonic() * 1000):
                self._answers[loop] = answer[1:]

    def on_done(self, loop: int, on_air: bool) -> None:
        return

    def on_link(self, up: bool, detail: str) -> None:
        return


async def _until(condition: Callable[[], object], patience_s: float) -> bool:
    deadline_s = time.monotonic() + patience_s
    while not condition():
        if time.monotonic() > deadline_s:
            return False
        await asyncio.sleep(0.01)
    return True
