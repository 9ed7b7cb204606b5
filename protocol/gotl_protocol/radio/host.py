"""The host's side of the conversation with a bridge; `docs/reference/protocol.md` has the rules."""

from dataclasses import replace

from gotl_protocol.radio import bridge
from gotl_protocol.radio.framing import Deframer, enframe
from gotl_protocol.radio.line import TICK_MS, Arrived, Finished, Line, SerialConversation
from gotl_protocol.radio.outbox import RadioQueue

_POLL_MS = 500.0  # well within the 2 s after which a bridge gives its host up
_STUCK_MS = 5000.0  # a full queue of frames with every retry takes 2.7 s
_STALL_MS = 1000.0
_MAX_SLOTS = 64
# Patience is counted in ticks and not in time, so that a late tick is not held against the bridge.
_ANSWER_TICKS = 5
_SILENT_TICKS = 15
# A bridge that resets falls back to its boot rate, where its notice is noise to us: only silence tells.
_SILENT_TICKS_FAST_BAUD = 4

# What the host waits for.
_INFO, _CONFIGURED, _FIRST_STATUS, _NOTHING = range(4)
_CAUSES = {cause.value: cause.name.lower() for cause in bridge.ResetCause}


class BridgeHost(SerialConversation):
    """Finds the bridge, sets it up, feeds it, and gives up on the frames that it loses."""

    def __init__(self, device: str, settings: bridge.Configure, peer: int) -> None:
        """`settings.baud` is the fastest rate to try. Frames without a peer of their own go to `peer`."""
        super().__init__(device, Deframer(), ("expired", "lost_on_port", "interrupted"))
        self._counts.update(handshakes=0, ignored=0)
        self._settings = settings
        self._peer = peer
        self._outbox = RadioQueue()
        self._baud = settings.baud
        self._baud_failed = False
        self._awaited = _INFO
        self._info: bridge.Info | None = None
        self._radio_counters: dict[str, int] = {}
        self._rssi_dbm: int | None = None
        self._hellos = 0
        self._quiet_ticks = 0
        self._ticked_ms = self._polled_ms = 0.0
        self._poll_token = 0
        self._handed_at_poll = 0

    def on_open(self, line: Line, now_ms: float) -> None:
        super().on_open(line, now_ms)
        self._ticked_ms = now_ms
        self._hellos = self._quiet_ticks = 0
        self._baud, self._baud_failed = self._settings.baud, False  # it may be another adapter
        self._restart("connecting", f"waiting for the radio on {self._device}")

    def send(self, frame: bytes, token: int, peer: int | None, now_ms: float) -> bool:
        if not self.up:
            return self._refuse("link_down")
        if not 0 < len(frame) <= bridge.MAX_FRAME_BYTES:
            return self._refuse("bad_length")
        if not self._outbox.add(frame, token, self._peer if peer is None else peer, now_ms):
            return self._refuse("queue_full")
        self.on_writable(now_ms)
        return True

    def on_writable(self, now_ms: float) -> None:
        while self._line.writable and (send := self._outbox.hand_over(now_ms)):
            self._counts["sent"] += 1
            self._write(send)

    def on_data(self, data: bytes, now_ms: float) -> None:
        self._notice_stall(now_ms)
        for message in map(bridge.decode, self._deframer.feed(data)):
            if isinstance(message, bridge.Received | bridge.Done | bridge.Status):
                self._on_traffic(message, now_ms)
            elif isinstance(message, bridge.Info):
                self._on_info(message)
            elif isinstance(message, bridge.Configured) and self._awaited == _CONFIGURED:
                self._on_configured(message, now_ms)
            else:
                self._counts["ignored"] += 1

    def on_tick(self, now_ms: float) -> None:
        self._notice_stall(now_ms)
        self._ticked_ms = now_ms
        if self.up:
            self._watch(now_ms)
        elif self._awaited == _INFO or self._quiet_ticks >= _ANSWER_TICKS:
            self._baud_failed |= self._awaited == _FIRST_STATUS
            self._quiet_ticks += 1
            # After a rate has failed, the bridge takes 2 s to come back to its boot rate.
            if self._quiet_ticks > _SILENT_TICKS * (3 if self._baud_failed else 1):
                self._report_silence()
            else:
                self._hello()
        elif self._awaited == _FIRST_STATUS:
            self._poll(now_ms)
        else:
            self._quiet_ticks += 1

    def set_state(self, state: str, detail: str) -> None:
        super().set_state(state, detail)
        if not self.up:
            self._awaited = _INFO
            self._give_up(self._outbox.clear(), "interrupted")

    def describe(self) -> dict[str, object]:
        info = self._info
        radio = info and {
            "firmware": _printable(info.firmware),
            "protocol": info.version,
            "eui64": f"{info.eui64:016x}",
            "reset_cause": _CAUSES.get(info.reset_cause, "unknown"),
            "rssi_dbm": self._rssi_dbm,
            "counters": dict(self._radio_counters),
        }
        return super().describe() | {"baud": self._baud, "pending": self._outbox.pending, "radio": radio}

    def _restart(self, state: str, detail: str) -> None:
        """Give up every frame and begin the handshake again."""
        self.set_state(state, detail)
        if not self._line.writable:
            self._line.discard_output()
        self._hello()

    def _hello(self) -> None:
        # The bridge is at our rate if we configured it before, and at its boot rate otherwise.
        self._line.set_baud((bridge.BOOT_BAUD, self._baud)[self._hellos % 2])
        self._hellos += 1
        self._awaited = _INFO
        self._write(bridge.Hello())

    def _notice_stall(self, now_ms: float) -> None:
        # What piled up in the port is stale. It all comes before the answer to a new hello.
        if self.up and (gap_ms := now_ms - self._ticked_ms) > _STALL_MS:
            self._restart("stalled", f"this process did not run for {gap_ms / 1000:.1f} s")

    def _watch(self, now_ms: float) -> None:
        self._give_up(self._outbox.expire_waiting(now_ms), "expired")
        held_ms = self._outbox.oldest_age_ms(now_ms)
        patience = _SILENT_TICKS if self._baud == bridge.BOOT_BAUD else _SILENT_TICKS_FAST_BAUD
        if self._quiet_ticks >= patience:
            self._report_silence()
        elif held_ms > _STUCK_MS:
            self._restart("stuck", f"the radio on {self._device} held a frame for {_STUCK_MS / 1000:.0f} s")
        elif self._quiet_ticks or held_ms > TICK_MS or now_ms - self._polled_ms >= _POLL_MS:
            self._poll(now_ms)

    def _report_silence(self) -> None:
        if self._line.writable and self.state != "blocked":
            remedy = "flash it with the gotl bridge, or replug it; a plain serial modem needs ?radio=modem"
            self._restart("silent", f"the radio on {self._device} does not answer: {remedy}")
        else:
            self._restart("blocked", f"{self._device} takes no more bytes: replug the radio")

    def _poll(self, now_ms: float) -> None:
        self._quiet_ticks += 1
        self._polled_ms = now_ms
        self._poll_token = (self._poll_token + 1) % 256
        self._handed_at_poll = self._outbox.handed_total
        self._write(bridge.Poll(self._poll_token))

    def _on_traffic(self, message: bridge.Received | bridge.Done | bridge.Status, now_ms: float) -> None:
        if self._awaited == _FIRST_STATUS and isinstance(message, bridge.Status):
            self._come_up(now_ms)
        if not self.up:
            self._counts["ignored"] += 1
            return
        if isinstance(message, bridge.Received):
            self._counts["received"] += 1
            self._rssi_dbm = message.rssi_dbm
            self.events.append(Arrived(message.frame, message.source))
        elif isinstance(message, bridge.Status):
            self._radio_counters = bridge.unpack_counters(message.counters)
            if message.token == self._poll_token:
                self._give_up(self._outbox.write_off(self._handed_at_poll, message.held), "lost_on_port")
        elif (token := self._outbox.finish(message.id)) is not None:
            self.events.append(Finished(token, message.outcome == bridge.FrameEnd.SENT))
        else:
            self._counts["ignored"] += 1
        self._quiet_ticks = 0
        self.on_writable(now_ms)

    def _on_info(self, info: bridge.Info) -> None:
        if self._awaited == _CONFIGURED or (self._awaited != _INFO and info.configured):
            return  # a late answer to an earlier hello
        self._info = info
        self._quiet_ticks = 0
        if info.version != bridge.PROTOCOL_VERSION:
            self.set_state("incompatible", f"the radio on {self._device} {_mismatch(info)}")
            return
        if self.up:
            self.set_state("connecting", f"the radio on {self._device} restarted")
        # Only a bridge that has given us up as well shows that the rate was at fault, and not a slow answer.
        if self._baud_failed and not info.configured:
            self._baud = bridge.BAUDS[max(0, bridge.BAUDS.index(self._baud) - 1)]
        self._baud_failed = False
        self._awaited = _CONFIGURED
        self._write(replace(self._settings, baud=self._baud))

    def _on_configured(self, answer: bridge.Configured, now_ms: float) -> None:
        if not answer.accepted:
            refusal = f"the radio on {self._device} refuses the link's parameters: change them"
            self.set_state("incompatible", refusal)
            return
        self._hellos = self._quiet_ticks = 0
        self._awaited = _FIRST_STATUS
        self._line.set_baud(self._baud)
        self._poll(now_ms)

    def _come_up(self, now_ms: float) -> None:
        assert self._info is not None
        self._awaited = _NOTHING
        self._ticked_ms = now_ms
        self._outbox.slots = min(self._info.slots, _MAX_SLOTS)
        self._counts["handshakes"] += 1
        detail = f"{_printable(self._info.firmware)} on {self._device}"
        if self._baud != self._settings.baud:
            detail += f", at {self._baud} baud because the port fails at {self._settings.baud}"
        self.set_state("up", detail)

    def _write(self, message: bridge.HostMessage) -> None:
        self._line.write(enframe(bridge.encode(message)))

    def _give_up(self, tokens: list[int], reason: str) -> None:
        self._drops[reason] += len(tokens)
        self.events.extend(Finished(token, False) for token in tokens)


def _mismatch(info: bridge.Info) -> str:
    which = f"{_printable(info.firmware)}, bridge protocol {info.version}, not {bridge.PROTOCOL_VERSION}"
    if info.version > bridge.PROTOCOL_VERSION:
        return f"has newer firmware ({which}): upgrade gotl"
    remedy = "stop this daemon, run `make firmware` and flash the image as in docs/guide/hardware.md"
    return f"has older firmware ({which}): {remedy}"


def _printable(text: bytes) -> str:
    return text.decode("latin-1").encode("unicode_escape").decode()
