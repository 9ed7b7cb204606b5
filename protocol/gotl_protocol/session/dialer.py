"""The sensor's side of the handshake: when to send a HELLO, and which WELCOME to believe."""

import math
from typing import NamedTuple

from gotl_protocol.wire import frames
from gotl_protocol.wire.frames import BadFrame, Channel
from gotl_protocol.wire.handshake import PROLOGUE, Hello, Joiner, RandomBytes, Welcome, cut, read_welcome
from gotl_protocol.wire.keys import Key
from gotl_protocol.wire.noise import KEY_BYTES, Initiator

# The wait doubles up to the longest.
FIRST_WAIT_MS = 100.0
LONGEST_WAIT_MS = 800.0
# On a crowded channel every other attempt fails. At this pace a radio takes 1.5% of the air, and twenty are
# back within 3 s of their receiver.
LONGEST_RADIO_WAIT_MS = 220.0
_LONGEST_ANSWER_MS = 12_000.0  # a later one would leave a clock further off than a frame's stamp can reach
_OPEN_ATTEMPTS = 16  # on a slow link the answer to one comes after several more have left


class Answer(NamedTuple):
    channel: Channel
    welcome: Welcome
    sent_ms: float


class Dialer:
    def __init__(self, key: Key, random_bytes: RandomBytes) -> None:
        self.key = key
        self.due_ms = -math.inf
        """When the next HELLO is due; infinite while no handshake is under way."""
        self._random_bytes = random_bytes
        self._wait_ms = 0.0
        self._open: dict[int, tuple[Initiator, float]] = {}
        self._joiner = Joiner()

    def dial(self, now_ms: float, within_ms: float = 0.0) -> None:
        """Shake hands, unless that is already being tried."""
        if self.due_ms == math.inf:
            self.due_ms, self._wait_ms = now_ms + within_ms * self._share(), within_ms

    def redial(self, key: Key) -> None:
        """Start over, so that no answer to an earlier HELLO is taken."""
        self.key = key
        self._open.clear()
        self.due_ms, self._wait_ms = -math.inf, 0.0

    def hello(self, hello: Hello, waits_ms: tuple[float, float], now_ms: float) -> list[bytes]:
        """The frames of one attempt. `waits_ms` bound the time to the next."""
        attempt = int.from_bytes(self._random_bytes(2))
        noise = Initiator(self.key.psk, PROLOGUE, self._random_bytes(KEY_BYTES), hello.pack())
        self._open[attempt] = noise, now_ms
        if len(self._open) > _OPEN_ATTEMPTS:
            del self._open[next(iter(self._open))]
        self._wait_ms = max(waits_ms[0], min(2 * self._wait_ms, waits_ms[1]))
        self.due_ms = now_ms + self._wait_ms * (0.5 + self._share())
        return cut(frames.HELLO, attempt, self.key.id + noise.message, hello.max_frame_bytes)

    def on_welcome(self, frame: bytes, now_ms: float) -> Answer | None:
        """None for a part of one. Raises `BadFrame`."""
        whole = self._joiner.take(frame, None)
        if whole is None:
            return None
        if whole[0] not in self._open or now_ms - self._open[whole[0]][1] > _LONGEST_ANSWER_MS:
            raise BadFrame("unexpected")
        noise, sent_ms = self._open[whole[0]]
        try:
            payload, sending, receiving = noise.finish(whole[1])
        except ValueError:
            raise BadFrame("unauthentic") from None
        welcome = read_welcome(payload)
        self._open.clear()
        self.due_ms = math.inf
        return Answer(Channel(welcome.session_id, self.key.id, sending, receiving), welcome, sent_ms)

    def _share(self) -> float:
        return self._random_bytes(1)[0] / 255
