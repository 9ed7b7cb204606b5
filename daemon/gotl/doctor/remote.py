"""Checks that talk: to a running daemon, to the radio and the receiver, and to the broker."""

import asyncio
import dataclasses
import os
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from gotl.doctor.finding import FAIL, OK, WARNING, Finding
from gotl.doctor.host import check_port
from gotl.links.base import Link
from gotl.links.dispatch import open_link
from gotl.monitoring.health import REFUSALS
from gotl.runtime.clock import clock_ms
from gotl.runtime.tasks import until
from gotl.sensor.settings import SensorFiles, load_files, radio_address
from gotl.service.config import ReceiverConfig, SensorConfig
from gotl.service.exchange import traits_of
from gotl.service.fleet_config import FleetConfig
from gotl_protocol.errors import GotlError
from gotl_protocol.session.events import NO_FRAME_TOKEN
from gotl_protocol.session.gateway import UP, Gateway
from gotl_protocol.wire import frames
from gotl_protocol.wire.messages import THE_NAME

_LINK_S = 2.5
_PEER_S, _MODEM_PEER_S = 3.5, 8.0  # a frame takes 0.2 s at 2.4 kbit/s
_ELSEWHERE_MS = 1000.0
_KNOCKS, _KNOCK_S = 4, 0.25
_MOST_NAMED = 8
_GREETING_KEYS = ("socket", "link", "key_file", "codec", "name", "accept")
# Frames of no session, which a receiver of each wire version answers with a nudge.
_KNOCK = frames.first_byte(frames.DATA).ljust(27, b"\0")
_OLD_KNOCK, _OLD_NUDGE = b"\x22", b"\x27"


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
    link = open_link(settings.link, radio_address(settings) if isinstance(settings, SensorConfig) else None)
    await link.start(visitor := _Visitor(link))
    try:
        up = await until(lambda: link.describe()["up"], _LINK_S)
        findings = [Finding(OK if up else FAIL, "link", str(link.describe()["detail"]))]
        if up and greet and isinstance(settings, SensorConfig):
            # A fault in a policy is reported by itself, and is no reason to leave the receiver unasked.
            kept = {name: getattr(settings, name) for name in _GREETING_KEYS}
            plain = SensorConfig(**kept, loop=settings.loop_ids, policy="all")
            findings += await visitor.greet(load_files(plain))
        return findings
    finally:
        await link.close()


class _Visitor:
    """Asks only whether its claims would be granted, so a running sensor and the controllers notice nothing."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._gateway: Gateway | None = None
        self._heard: set[bytes] = set()  # the first byte of each frame

    async def greet(self, files: SensorFiles) -> list[Finding]:
        profile = dataclasses.replace(files.profile, trial=True)
        gateway = Gateway(profile, files.key, traits_of(self._link), files.settings_for, os.urandom)
        self._gateway, tried_ms = gateway, clock_ms()
        for loop in files.numbers:
            gateway.intake.declare(loop, tried_ms)

        def answered() -> bool:
            nonlocal tried_ms
            if gateway.session is None and clock_ms() - tried_ms > _ELSEWHERE_MS:
                tried_ms = clock_ms()
                self._link.try_elsewhere()
            gateway.poll(clock_ms())
            self._flush(gateway)
            return gateway.state == UP

        if not await until(answered, _MODEM_PEER_S if self._link.half_duplex else _PEER_S):
            return [Finding(FAIL, "peer", await self._why_silent(files, gateway.handshakes > 0))]
        assert gateway.session is not None
        rtt_ms, refusals = gateway.session.path.flight.srtt_ms, dict(gateway.refusals)
        gateway.close(clock_ms())
        self._flush(gateway)
        if self._link.reports_done or self._link.half_duplex:
            await asyncio.sleep(_KNOCK_S)  # closing a port discards what it has not yet written
        refused = [
            Finding(
                FAIL, "peer", f"{profile.name if claim == THE_NAME else f'loop {claim}'}: {REFUSALS[reason]}"
            )
            for claim, reason in refusals.items()
        ]
        accepted = f"the receiver accepts the key and all that it is for, and answered in {rtt_ms:.1f} ms"
        return refused[:_MOST_NAMED] or [Finding(OK, "peer", accepted)]

    async def _why_silent(self, files: SensorFiles, shook_hands: bool) -> str:
        if shook_hands:
            return (
                "the receiver took the key and then fell silent; the link is very slow, or loses most frames"
            )
        nudge, loop = frames.first_byte(frames.NUDGE), files.numbers[0] if files.numbers else 0
        old_knock = (_OLD_KNOCK + loop.to_bytes(2, "little")).ljust(len(_KNOCK), b"\0")
        # A receiver ignores a HELLO under a strange key, but answers a frame of a session that it does not know.
        for _ in range(_KNOCKS):
            for knock in (_KNOCK, old_knock):
                self._link.send(knock, NO_FRAME_TOKEN)
                await until(
                    lambda: self._heard & {nudge, _OLD_NUDGE}, _KNOCK_S / 2 * (1 + 4 * self._link.half_duplex)
                )
            if nudge in self._heard:
                key = files.key.id.hex()
                return f"a receiver is there, but does not take the key {key}; copy the right key file"
            if _OLD_NUDGE in self._heard:
                return "the receiver is gotl 0.1, which speaks wire version 1; upgrade it"
            self._link.try_elsewhere()
        where = "channel, pan and range" if self._link.contended else "address, port and firewall"
        where = "baud rate and the modems' pairing" if self._link.half_duplex else where
        return f"no receiver answers; check that one runs, and the {where}"

    def _flush(self, gateway: Gateway) -> None:
        for frame in gateway.out.frames:
            if not self._link.send(frame.data, frame.token):
                gateway.on_done(frame.token, False, clock_ms())
        gateway.out.frames.clear()

    def on_frame(self, frame: bytes, peer: Hashable, waited_ms: float = 0.0) -> None:
        self._heard.add(frame[:1])
        if self._gateway is not None:
            with suppress(frames.BadFrame):
                self._gateway.on_frame(frame, clock_ms())

    def on_done(self, token: int, on_air: bool) -> None:
        if self._gateway is not None:
            self._gateway.on_done(token, on_air, clock_ms())

    def on_link(self, up: bool, detail: str) -> None:
        return
