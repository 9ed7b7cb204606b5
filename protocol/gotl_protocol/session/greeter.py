"""The receiver's side of the handshake, and its answer to a frame that fits no session."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from gotl_protocol.session.events import NO_FRAME_TOKEN, Frame, Output
from gotl_protocol.wire import frames
from gotl_protocol.wire.frames import BadFrame, Channel
from gotl_protocol.wire.handshake import PROLOGUE, Hello, Joiner, RandomBytes, Welcome, cut, read_hello
from gotl_protocol.wire.keys import ID_BYTES, Keyring
from gotl_protocol.wire.noise import KEY_BYTES, Responder

MAX_PENDING = 4096

_PENDING_FOR_EACH = 16  # as many attempts as a gateway keeps open
_UNHEARD_HELLOS = 5
_NUDGE_EVERY_MS, _NUDGE_AT_LEAST_EVERY_MS = 40.0, 60_000.0
_NUDGED_PEERS = 4096


@dataclass(slots=True, eq=False)
class Pending:
    channel: Channel
    hello: Hello
    lineage: bytes
    heard_ms: float
    ephemeral: bytes
    answer: bytes


class Greeter:
    def __init__(
        self,
        out: Output,
        keys: Keyring,
        random_bytes: RandomBytes,
        is_free: Callable[[int], bool],
        lineage_of: Callable[[bytes], bytes | None],
    ) -> None:
        self.keys = keys
        self.pending: dict[int, Pending] = {}  # by the id of the channel, the oldest first
        self._out = out
        self._random_bytes = random_bytes
        self._is_free = is_free
        self._lineage_of = lineage_of
        self._joiner = Joiner()
        self._by_boot: dict[bytes, list[Pending]] = {}
        self._nudged: dict[Hashable, tuple[float, float]] = {}  # when, and how long to wait

    def set_keys(self, keys: Keyring) -> None:
        self.keys = keys
        for pending in [each for each in self.pending.values() if keys.find(each.channel.key_id) is None]:
            self._drop(pending)

    def on_hello(self, frame: bytes, address: Hashable, max_frame_bytes: int, now_ms: float) -> None:
        whole = self._joiner.take(frame, address)
        if whole is None:
            return
        attempt, key_id, message = whole[0], whole[1][:ID_BYTES], whole[1][ID_BYTES:]
        key = self.keys.find(key_id)
        if key is None:
            self._out.notice("unknown_key", key=key_id.hex(), peer=str(address))
            raise BadFrame("unknown_key")
        try:
            noise = Responder(key.psk, PROLOGUE, message)
            hello = read_hello(noise.payload)
            earlier = self._by_boot.get(hello.boot_id, [])
            # A replay gets the same answer again, and so cannot push the real handshakes out.
            pending = next((each for each in earlier if each.ephemeral == message[:KEY_BYTES]), None)
            pending = pending or self._add(noise, key_id, hello, message[:KEY_BYTES], max_frame_bytes, now_ms)
        except ValueError as error:
            raise error if isinstance(error, BadFrame) else BadFrame("unauthentic") from None
        if len(earlier) >= _UNHEARD_HELLOS:
            self._out.notice("no_way_back", peer=str(address))
        self._nudged.pop(address, None)
        size = min(max_frame_bytes, hello.max_frame_bytes)
        for part in cut(frames.WELCOME, attempt, pending.answer, size):
            self._out.frames.append(Frame(part, NO_FRAME_TOKEN, address))

    def forget(self, boot_id: bytes) -> None:
        for pending in self._by_boot.pop(boot_id, ()):
            del self.pending[pending.channel.id]

    def nudge(self, frame: bytes, address: Hashable, now_ms: float) -> None:
        """Less and less often, since the frames may be another site's."""
        last_ms, wait_ms = self._nudged.get(address, (-math.inf, _NUDGE_EVERY_MS / 2))
        if now_ms - last_ms >= wait_ms and len(frame) > len(frames.nudge(frame)):
            self._nudged[address] = now_ms, min(2 * wait_ms, _NUDGE_AT_LEAST_EVERY_MS)
            if len(self._nudged) > _NUDGED_PEERS:
                del self._nudged[next(iter(self._nudged))]
            self._out.frames.append(Frame(frames.nudge(frame), NO_FRAME_TOKEN, address))

    def _add(
        self,
        noise: Responder,
        key_id: bytes,
        hello: Hello,
        ephemeral: bytes,
        max_frame_bytes: int,
        now_ms: float,
    ) -> Pending:
        channel_id = int.from_bytes(self._random_bytes(2))
        while channel_id in self.pending or not self._is_free(channel_id):
            channel_id = (channel_id + 1) & 0xFFFF
        goes_on = self._lineage_of(hello.boot_id) == hello.lineage
        lineage = hello.lineage if goes_on else self._random_bytes(len(hello.lineage))
        welcome = Welcome(channel_id, lineage, now_ms, max_frame_bytes)
        answer, sending, receiving = noise.answer(self._random_bytes(KEY_BYTES), welcome.pack())
        pending = Pending(
            Channel(channel_id, key_id, sending, receiving), hello, lineage, now_ms, ephemeral, answer
        )
        self.pending[channel_id] = pending
        own = self._by_boot.setdefault(hello.boot_id, [])
        own.append(pending)
        if len(own) > _PENDING_FOR_EACH:
            self._drop(own[0])
        elif len(self.pending) > MAX_PENDING:
            self._drop(next(iter(self.pending.values())))
        return pending

    def _drop(self, pending: Pending) -> None:
        del self.pending[pending.channel.id]
        own = self._by_boot[pending.hello.boot_id]
        own.remove(pending)
        if not own:
            del self._by_boot[pending.hello.boot_id]
