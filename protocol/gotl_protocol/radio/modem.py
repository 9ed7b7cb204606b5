"""Frames through a transparent serial modem, which carries bytes and says nothing of its own."""

from gotl_protocol.radio.framing import Deframer, enframe
from gotl_protocol.radio.line import Arrived, Line, SerialConversation

FRAME_BYTES = range(50, 1201)
"""What the largest frame may be set to."""
# A modem may hold CTS off for as long as a packet takes: about 1.7 s for 512 bytes at 2.4 kbit/s.
_BLOCKED_TICKS = 30
_PROBE = b"\x7e"  # a flag with nothing after it, which the far end skips


class ModemHost(SerialConversation):
    """The link is up while the port drains. Finding the air's rate is left to the sender's path."""

    def __init__(self, device: str, max_frame_bytes: int) -> None:
        # The far end may have a larger limit, until the handshake has told it ours.
        super().__init__(device, Deframer(FRAME_BYTES[-1]), ())
        self._max_frame_bytes = max_frame_bytes
        self._written_bytes = self._drained_bytes = self._still_ticks = 0

    def on_open(self, line: Line, now_ms: float) -> None:
        super().on_open(line, now_ms)
        self._come_up()

    def send(self, frame: bytes, token: int, peer: int | None, now_ms: float) -> bool:
        if not self.up:
            return self._refuse("link_down")
        if not 0 < len(frame) <= self._max_frame_bytes:
            return self._refuse("bad_length")
        if not self._line.writable:
            return self._refuse("queue_full")
        data = enframe(frame, self._max_frame_bytes)
        self._line.write(data)
        self._written_bytes += len(data)
        self._counts["sent"] += 1
        return True

    def on_data(self, data: bytes, now_ms: float) -> None:
        for frame in self._deframer.feed(data):
            self._counts["received"] += 1
            self.events.append(Arrived(frame, None))

    def on_writable(self, now_ms: float) -> None:
        return

    def on_tick(self, now_ms: float) -> None:
        unsent_bytes = self._line.unsent_bytes()
        if not self.up:
            if not unsent_bytes:
                self._come_up()
            return
        drained_bytes = self._written_bytes - unsent_bytes
        still = unsent_bytes > 0 and drained_bytes == self._drained_bytes
        self._drained_bytes, self._still_ticks = drained_bytes, self._still_ticks + 1 if still else 0
        if self._still_ticks >= _BLOCKED_TICKS:
            # What waits in the port is stale by now, and would hold the air for seconds once it moved.
            self._line.discard_output()
            self._line.write(_PROBE)
            remedy = "check the modem's power and, with rtscts=1, that CTS is wired"
            self.set_state("blocked", f"{self._device} takes no more bytes: {remedy}")

    def _come_up(self) -> None:
        self._still_ticks = 0
        self.set_state("up", f"a modem on {self._device}")
