"""A link through a radio bridge on a serial port; `docs/bridge.md` has the conversation.

One task owns opening and reopening. While the port is open, a tick finds the bridge, probes it and
gives up on lost frames. The port is never reopened for a quiet bridge, since opening may reset it.
"""

import asyncio
from collections import Counter
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import asdict
from time import monotonic
from typing import cast

from gotl.links.base import LinkListener
from gotl.links.serial_outbox import Outbox
from gotl.links.serial_port import Port, PortError, close_device, open_device
from gotl.links.serial_url import parse_serial_url
from gotl_protocol.radio import bridge
from gotl_protocol.radio.framing import Deframer, enframe

REOPEN_S = 0.2
TICK_S = 0.1
POLL_S = 0.5
CONFIGURE_S = 0.5
SILENT_TICKS = 15
# A bridge that resets falls back to its boot rate, where its notice is noise to us: only silence tells.
SILENT_TICKS_FAST_BAUD = 4
STUCK_S = 5.0
STALL_S = 1.0
MAX_SLOTS = 64

_DROPS = ("link_down", "bad_length", "queue_full", "expired", "lost_on_port", "interrupted")
_CAUSES = {cause.value: cause.name.lower() for cause in bridge.ResetCause}


class SerialLink:
    """The link of the sensor at `address`, or of a receiver if that is None. Peers are radio addresses."""

    max_frame_bytes = bridge.MAX_FRAME_BYTES
    overhead_bytes = 0
    contended = reports_done = True
    half_duplex = False
    _listener: LinkListener
    _port: Port

    def __init__(self, url: str, address: int | None = None) -> None:
        self._settings = parse_serial_url(url, address)
        self._task: asyncio.Task[None] | None = None
        self._closing = asyncio.Event()
        self._state = "opening"
        self._detail = f"opening {self._settings.device}"
        self._up = False
        self._outbox = Outbox()
        self._deframer = Deframer()
        self._counts = Counter(dict.fromkeys(("opens", "handshakes", "received", "ignored"), 0))
        self._drops = Counter(dict.fromkeys(_DROPS, 0))
        self._info: bridge.Info | None = None
        self._radio_counters: dict[str, int] = {}
        self._rssi_dbm: int | None = None
        self._ticked_s = 0.0
        self._hellos = 0
        self._configure_sent_s: float | None = None
        self._quiet_ticks = 0
        """Polls or hellos since the bridge last spoke. Not a time, so a late tick is not held against it."""
        self._poll_token = 0
        self._polled_s = 0.0
        self._handed_at_poll = 0

    async def start(self, listener: LinkListener) -> None:
        self._listener = listener
        self._task = asyncio.create_task(self._keep_open())

    async def close(self) -> None:
        if self._task is None:
            return
        # Not a cancellation, which would abandon a descriptor in the thread that is opening it.
        self._closing.set()
        if self._counts["opens"]:
            self._port.abort()
        await self._task

    def send(self, frame: bytes, token: int, peer: Hashable = None) -> bool:
        if not self._up:
            return self._refuse("link_down")
        if not 0 < len(frame) <= bridge.MAX_FRAME_BYTES:
            return self._refuse("bad_length")
        destination = self._settings.peer if peer is None else cast(int, peer)
        send = bridge.Send(0, destination, 0, False, frame)
        outbox = self._outbox
        if not outbox.waiting and outbox.has_slot and self._port.writable:
            self._write(outbox.hand_over(send, token, monotonic()))
        elif not outbox.wait(send, token, monotonic()):
            return self._refuse("queue_full")
        return True

    def try_elsewhere(self) -> None:
        return

    def describe(self) -> Mapping[str, object]:
        return {
            "kind": "serial",
            "up": self._up,
            "state": self._state,
            "detail": self._detail,
            **asdict(self._settings),
            **self._counts,
            "sent": self._outbox.handed_total,
            "pending": len(self._outbox.handed) + len(self._outbox.waiting),
            "serial_errors": self._deframer.errors,
            "drops": dict(self._drops),
            "radio": self._info and self._describe_radio(self._info),
        }

    def _describe_radio(self, info: bridge.Info) -> dict[str, object]:
        return {
            "firmware": _printable(info.firmware),
            "protocol": info.version,
            "eui64": f"{info.eui64:016x}",
            "reset_cause": _CAUSES.get(info.reset_cause, "unknown"),
            "rssi_dbm": self._rssi_dbm,
            "counters": dict(self._radio_counters),
        }

    async def _keep_open(self) -> None:
        path = self._settings.device
        while not self._closing.is_set():
            try:
                device = await asyncio.to_thread(open_device, path, self._settings.baud)
            except PortError as error:
                self._set_state(error.state, str(error))
            else:
                try:
                    await self._serve(Port(device, self._on_data, self._pump))
                finally:
                    await asyncio.to_thread(close_device, device)
            await _wait(self._closing, REOPEN_S)
        self._set_state("closed", f"closed {path}")

    async def _serve(self, port: Port) -> None:
        path = self._settings.device
        self._port = port
        self._counts["opens"] += 1
        self._ticked_s = monotonic()
        self._hellos = self._quiet_ticks = 0
        try:
            if not self._closing.is_set():
                self._restart("connecting", f"waiting for the radio on {path}")
                while not await _wait(port.lost, TICK_S):
                    self._tick(monotonic())
        except Exception as error:
            # A bug, here or in the listener, must not leave the link dead and still calling itself up.
            asyncio.get_running_loop().call_exception_handler(
                {"message": f"reopening {path} after an error", "exception": error}
            )
        finally:
            port.abort()
        if not self._closing.is_set():
            self._set_state("missing", f"lost {path}: check the radio's cable and power")

    def _set_state(self, state: str, detail: str) -> None:
        if (state, detail) == (self._state, self._detail):
            return
        self._state, self._detail, self._up = state, detail, state == "up"
        abandoned = [] if self._up else self._outbox.clear()
        if not self._closing.is_set():
            self._listener.on_link(self._up, detail)
        self._give_up(abandoned, "interrupted")

    def _restart(self, state: str, detail: str) -> None:
        """Give up every frame and begin the handshake again."""
        self._set_state(state, detail)
        if not self._port.writable:
            self._port.discard_output()
        self._hello()

    def _hello(self) -> None:
        # The bridge is at our rate if we configured it before, and at its boot rate otherwise.
        self._port.set_baud((bridge.BOOT_BAUD, self._settings.baud)[self._hellos % 2])
        self._hellos += 1
        self._configure_sent_s = None
        self._write(bridge.Hello())

    def _tick(self, now_s: float) -> None:
        self._notice_stall(now_s)
        self._ticked_s = now_s
        if self._up:
            self._watch(now_s)
        elif self._configure_sent_s is None or now_s - self._configure_sent_s > CONFIGURE_S:
            self._quiet_ticks += 1
            if self._quiet_ticks > SILENT_TICKS:
                self._report_silence()
            else:
                self._hello()

    def _notice_stall(self, now_s: float) -> None:
        # What piled up in the port is stale. It all comes before the answer to a new hello.
        if self._up and now_s - self._ticked_s > STALL_S:
            self._restart("stalled", f"this process did not run for {now_s - self._ticked_s:.1f} s")

    def _watch(self, now_s: float) -> None:
        self._give_up(self._outbox.expire_waiting(now_s), "expired")
        held_s = self._outbox.oldest_age_s(now_s)
        patience = SILENT_TICKS if self._settings.baud == bridge.BOOT_BAUD else SILENT_TICKS_FAST_BAUD
        if self._quiet_ticks >= patience:
            self._report_silence()
        elif held_s > STUCK_S:
            self._restart("stuck", f"the radio on {self._settings.device} held a frame for {STUCK_S:.0f} s")
        elif self._quiet_ticks or held_s > TICK_S or now_s - self._polled_s >= POLL_S:
            self._poll(now_s)

    def _report_silence(self) -> None:
        path = self._settings.device
        if self._port.writable and self._state != "blocked":
            remedy = "flash it with the gotl bridge, or replug it"
            self._restart("silent", f"the radio on {path} does not answer: {remedy}")
        else:
            self._restart("blocked", f"{path} takes no more bytes: replug the radio")

    def _poll(self, now_s: float) -> None:
        self._quiet_ticks += 1
        self._polled_s = now_s
        self._poll_token = (self._poll_token + 1) % 256
        self._handed_at_poll = self._outbox.handed_total
        self._write(bridge.Poll(self._poll_token))

    def _on_data(self, data: bytes) -> None:
        self._notice_stall(monotonic())
        for message in map(bridge.decode, self._deframer.feed(data)):
            if self._up and self._on_traffic(message):
                self._quiet_ticks = 0
            elif isinstance(message, bridge.Info):
                self._on_info(message)
            elif isinstance(message, bridge.Configured) and self._configure_sent_s is not None:
                self._on_configured(message)
            else:
                self._counts["ignored"] += 1

    def _on_traffic(self, message: bridge.Message | None) -> bool:
        if isinstance(message, bridge.Received):
            self._counts["received"] += 1
            self._rssi_dbm = message.rssi_dbm
            self._listener.on_frame(message.frame, message.source)
        elif isinstance(message, bridge.Done) and (frame := self._outbox.handed.pop(message.id, None)):
            self._pump()
            self._listener.on_done(frame.token, message.outcome == bridge.Outcome.SENT)
        elif isinstance(message, bridge.Status):
            self._radio_counters = bridge.unpack_counters(message.counters)
            if message.token == self._poll_token:
                lost = self._outbox.write_off(self._handed_at_poll, message.held)
                self._pump()
                self._give_up(lost, "lost_on_port")
        else:
            return False
        return True

    def _on_info(self, info: bridge.Info) -> None:
        settings = self._settings
        if self._configure_sent_s is not None or (self._up and info.configured):
            return  # a late answer to an earlier message
        self._info = info
        self._quiet_ticks = 0
        if info.version != bridge.PROTOCOL_VERSION:
            self._set_state(
                "incompatible",
                f"the radio on {settings.device} speaks bridge protocol {info.version}, not "
                f"{bridge.PROTOCOL_VERSION}: flash the firmware of this gotl version",
            )
            return
        if self._up:
            self._set_state("connecting", f"the radio on {settings.device} restarted")
        self._configure_sent_s = monotonic()
        self._write(
            bridge.Configure(settings.channel, settings.pan, settings.address, settings.power, settings.baud)
        )

    def _on_configured(self, answer: bridge.Configured) -> None:
        assert self._info is not None
        path = self._settings.device
        if not answer.accepted:
            self._set_state("incompatible", f"the radio on {path} refuses the link's parameters: change them")
            return
        self._configure_sent_s = None
        self._hellos = self._quiet_ticks = 0
        self._polled_s = 0.0
        self._ticked_s = monotonic()
        self._port.set_baud(self._settings.baud)
        self._outbox.slots = min(self._info.slots, MAX_SLOTS)
        self._counts["handshakes"] += 1
        self._set_state("up", f"{_printable(self._info.firmware)} on {path}")

    def _pump(self) -> None:
        outbox = self._outbox
        while outbox.waiting and outbox.has_slot and self._port.writable:
            self._write(outbox.hand_over(*outbox.waiting.popleft()[:2], monotonic()))

    def _write(self, message: bridge.HostMessage) -> None:
        self._port.write(enframe(bridge.encode(message)))

    def _refuse(self, reason: str) -> bool:
        self._drops[reason] += 1
        return False

    def _give_up(self, tokens: list[int], reason: str) -> None:
        self._drops[reason] += len(tokens)
        for token in tokens:
            self._listener.on_done(token, False)


async def _wait(event: asyncio.Event, timeout_s: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
    return event.is_set()


def _printable(text: bytes) -> str:
    return text.decode("latin-1").encode("unicode_escape").decode()
