"""The frames that a serial link has taken and not yet reported done. No I/O: time is an argument."""

from collections import deque
from typing import NamedTuple

from gotl_protocol.radio.bridge import Send

MAX_WAITING = 64
MAX_WAIT_S = 0.25
_IDS = 256


class _Handed(NamedTuple):
    token: int
    at_s: float
    serial: int


class Outbox:
    """A frame waits here for one of the bridge's slots, then is remembered until its `Done`.

    Methods that give frames up return their tokens, one entry a frame.
    """

    def __init__(self) -> None:
        self.slots = 0
        self.handed_total = 0
        self.waiting: deque[tuple[Send, int, float]] = deque()
        self.handed: dict[int, _Handed] = {}
        self._next_id = 0

    @property
    def has_slot(self) -> bool:
        return len(self.handed) < self.slots

    def hand_over(self, send: Send, token: int, now_s: float) -> Send:
        """Give the frame its id and a slot."""
        while self._next_id in self.handed:
            self._next_id = (self._next_id + 1) % _IDS
        send.id = self._next_id
        self._next_id = (send.id + 1) % _IDS
        self.handed[send.id] = _Handed(token, now_s, self.handed_total)
        self.handed_total += 1
        return send

    def wait(self, send: Send, token: int, now_s: float) -> bool:
        """Queue the frame, if there is room."""
        if len(self.waiting) >= MAX_WAITING:
            return False
        self.waiting.append((send, token, now_s))
        return True

    def oldest_age_s(self, now_s: float) -> float:
        """How long the bridge has had its oldest frame."""
        return now_s - next(iter(self.handed.values())).at_s if self.handed else 0.0

    def expire_waiting(self, now_s: float) -> list[int]:
        tokens = []
        while self.waiting and now_s - self.waiting[0][2] > MAX_WAIT_S:
            tokens.append(self.waiting.popleft()[1])
        return tokens

    def write_off(self, handed_before: int, held: bytes) -> list[int]:
        """Give up those of the first `handed_before` frames that the bridge says it does not have."""
        lost = [id_ for id_, frame in self.handed.items() if frame.serial < handed_before and id_ not in held]
        return [self.handed.pop(id_).token for id_ in lost]

    def clear(self) -> list[int]:
        tokens = [frame.token for frame in self.handed.values()]
        tokens += [token for _, token, _ in self.waiting]
        self.handed.clear()
        self.waiting.clear()
        self.slots = 0
        return tokens
