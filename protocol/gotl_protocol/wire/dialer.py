"""The sensor's side of the handshake: when to send a HELLO, and which WELCOME to believe."""

import math

from gotl_protocol.wire.frames import Channel
from gotl_protocol.wire.handshake import RANDOM_BYTES, Hello, Verdict, open_welcome, seal_hello
from gotl_protocol.wire.host import RandomBytes
from gotl_protocol.wire.keys import Key

_RETRY_MS = (80.0, 200.0)
# A HELLO is three samples long. Where hurrying would not help, it must not add to a crowded channel.
_PATIENT_RETRY_MS = (500.0, 1000.0)
_ATTEMPTS_PER_RANDOM = 64


class Dialer:
    def __init__(self, loop: int, key: Key, random_bytes: RandomBytes) -> None:
        self.key = key
        self.due_ms = -math.inf
        """When the next HELLO is due; infinite while no handshake is under way."""
        self._loop = loop
        self._random_bytes = random_bytes
        self._retry_ms = _RETRY_MS
        self._random = b""
        self._sent_ms: list[float] = []  # by attempt

    def dial(self) -> None:
        """Shake hands at once, unless that is already being tried."""
        if self.due_ms == math.inf or self._retry_ms is not _RETRY_MS:
            self.due_ms, self._retry_ms = -math.inf, _RETRY_MS

    def dial_patiently(self, now_ms: float) -> None:
        if self.due_ms == math.inf:
            self._retry_ms = _PATIENT_RETRY_MS
            self._schedule(now_ms)

    def redial(self, key: Key) -> None:
        """Start over, so that no answer to an earlier HELLO is taken."""
        self.key = key
        self._sent_ms.clear()
        self.due_ms, self._retry_ms = -math.inf, _RETRY_MS

    def hello(self, hello: Hello, has_session: bool, now_ms: float) -> bytes:
        if len(self._sent_ms) == _ATTEMPTS_PER_RANDOM:
            self._sent_ms.clear()
            if has_session:
                self._retry_ms = _PATIENT_RETRY_MS
        if not self._sent_ms:
            self._random = self._random_bytes(RANDOM_BYTES)
        self._sent_ms.append(now_ms)
        self._schedule(now_ms)
        return seal_hello(self.key, self._loop, self._random, len(self._sent_ms) - 1, hello)

    def on_welcome(self, frame: bytes, attempt: int, now_ms: float) -> tuple[Channel, Verdict, float] | None:
        """The session, the verdict and the round trip, if `frame` ends this handshake."""
        if attempt >= len(self._sent_ms):
            return None
        opened = open_welcome(self.key, frame, self._random, attempt)
        if opened is None:
            return None
        rtt_ms = max(now_ms - self._sent_ms[attempt], 1e-3)
        self._sent_ms.clear()
        self.due_ms = math.inf
        return Channel(self.key, self._loop, self._random, opened[0]), opened[1], rtt_ms

    def _schedule(self, now_ms: float) -> None:
        least, most = self._retry_ms
        self.due_ms = now_ms + least + (most - least) * self._random_bytes(1)[0] / 255
