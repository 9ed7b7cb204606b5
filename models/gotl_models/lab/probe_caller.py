"""The probe's end of a session: padded frames to an ordinary receiver, and what its reports say of each."""

import asyncio
import os
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass

from gotl.links.base import Link
from gotl.runtime.clock import clock_ms
from gotl_protocol.errors import GotlError
from gotl_protocol.path.flight import BITMAP_BITS
from gotl_protocol.session import dialer
from gotl_protocol.session.clock import FarClock
from gotl_protocol.session.events import NO_FRAME_TOKEN
from gotl_protocol.wire import frames
from gotl_protocol.wire.handshake import BOOT_ID_BYTES, NO_SESSION, Hello
from gotl_protocol.wire.keys import Key
from gotl_protocol.wire.sizes import FRAME_BYTES

PATIENCE_MS = 10_000.0
_PADDING = 0x7F  # a kind of section that no receiver knows, and so skips


@dataclass(slots=True)
class Sent:
    step: int
    time_ms: float
    size_bytes: int
    delivered: bool | None = None
    delay_ms: float | None = None
    rtt_ms: float | None = None


class Caller:
    """A session that claims no loop, so that no controller sees its frames. Each asks for a report."""

    def __init__(self, link: Link, key: Key) -> None:
        self.link = link
        self.sent: list[Sent] = []
        self.max_frame_bytes = link.max_frame_bytes
        self._dialer = dialer.Dialer(key, os.urandom)
        self._session: tuple[frames.Channel, FarClock] | None = None
        self._heard_seq = -1
        self.queue_ms = 0.0
        """The newest round trip, less the least."""

    async def connect(self) -> None:
        began_ms = tried_ms = clock_ms()
        boot_id = os.urandom(BOOT_ID_BYTES)
        waits_ms = (
            (dialer.LONGEST_WAIT_MS,) * 2
            if self.link.half_duplex
            else (dialer.FIRST_WAIT_MS, dialer.LONGEST_WAIT_MS)
        )
        while self._session is None:
            now_ms, state = clock_ms(), self.link.describe()
            if now_ms - began_ms > PATIENCE_MS:
                silent = (
                    f"no receiver answers on {state['detail']}; gotl doctor with this link and key says why"
                )
                raise GotlError(silent if state["up"] else str(state["detail"]))
            if now_ms - tried_ms > 1000:
                tried_ms = now_ms
                self.link.try_elsewhere()
            if state["up"] and now_ms >= self._dialer.due_ms:
                hello = Hello(boot_id, NO_SESSION, now_ms, self.link.max_frame_bytes)
                for part in self._dialer.hello(hello, waits_ms, now_ms):
                    self.link.send(part, NO_FRAME_TOKEN)
            await asyncio.sleep(0.01)

    def send(self, size_bytes: int, step: int | None = None) -> Sent:
        room = min(size_bytes, self.max_frame_bytes) - FRAME_BYTES - 2
        frame = self._seal(frames.section(_PADDING, bytes(room - (room > 0x7F))), ask=True)
        self.sent.append(Sent(len(self.sent) if step is None else step, clock_ms(), len(frame)))
        self.link.send(frame, NO_FRAME_TOKEN)
        return self.sent[-1]

    async def close(self) -> None:
        if self._session is not None:
            self.link.send(self._seal(frames.section(frames.BYE, b""), ask=False), NO_FRAME_TOKEN)
            await asyncio.sleep(0.05)
        await self.link.close()

    def _seal(self, section: bytes, ask: bool) -> bytes:
        assert self._session is not None
        channel, clock = self._session
        return channel.seal(len(self.sent), ask, clock.read(clock_ms()), [section], b"")

    def on_frame(self, frame: bytes, peer: Hashable, waited_ms: float = 0.0) -> None:
        now_ms = clock_ms()
        with suppress(frames.BadFrame):
            kind = frames.kind_of(frame)
            if kind == frames.WELCOME and (answer := self._dialer.on_welcome(frame, now_ms)):
                self._session = answer.channel, FarClock(answer.welcome.clock_ms, now_ms)
                self._session[1].measure(answer.sent_ms, answer.welcome.clock_ms, 0.0, now_ms)
                self.max_frame_bytes = min(self.max_frame_bytes, answer.welcome.max_frame_bytes)
            elif kind == frames.DATA and self._session is not None:
                opened = self._session[0].open(frame, self._heard_seq, now_ms)
                self._heard_seq = max(self._heard_seq, opened.seq)
                for body in (body for section, body in opened.sections if section == frames.REPORT):
                    self._on_report(body, self._session[1], now_ms)

    def _on_report(self, body: bytes, clock: FarClock, now_ms: float) -> None:
        seq, bitmap, low_arrival, held_ms = frames.read_report(body, len(self.sent) - 1)
        for behind in range(min(BITMAP_BITS, seq + 1)):
            earlier = self.sent[seq - behind]
            earlier.delivered = earlier.delivered or bool(bitmap >> behind & 1)
        if seq >= 0 and (newest := self.sent[seq]).rtt_ms is None:
            arrival_ms = frames.arrival_of(low_arrival, clock.read(newest.time_ms))
            clock.measure(newest.time_ms, arrival_ms, held_ms, now_ms)
            newest.rtt_ms = max(now_ms - newest.time_ms - held_ms, 1e-3)
            self.queue_ms = newest.rtt_ms - clock.least_rtt_ms
            newest.delay_ms = min(max(arrival_ms - clock.read(newest.time_ms), 0.0), newest.rtt_ms)

    def on_done(self, token: int, on_air: bool) -> None:
        return

    def on_link(self, up: bool, detail: str) -> None:
        return
