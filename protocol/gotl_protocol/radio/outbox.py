"""The frames that a link has taken for its bridge and not yet reported done."""

from collections import deque
from typing import NamedTuple

from gotl_protocol.radio.bridge import Send

MAX_WAITING = 64
MAX_WAIT_MS = 250.0
_IDS = 256


class _Waiting(NamedTuple):
    token: int
    at_ms: float
    destination: int
    frame: bytes


class _Handed(NamedTuple):
    token: int
    at_ms: float
    serial: int


class RadioQueue:
    """A frame waits here for one of the bridge's slots, then is remembered until its `Done`.

    Only a receiver that answers many sensors at once has more frames than the bridge has slots.
    Methods that give frames up return their tokens.
    """

    def __init__(self) -> None:
        self.slots = 0
        self.handed_total = 0
        self._waiting: deque[_Waiting] = deque()
        self._handed: dict[int, _Handed] = {}
        self._next_id = 0

    @property
    def pending(self) -> int:
        return len(self._waiting) + len(self._handed)

    def add(self, frame: bytes, token: int, destination: int, now_ms: float) -> bool:
        if len(self._waiting) >= MAX_WAITING:
            return False
        self._waiting.append(_Waiting(token, now_ms, destination, frame))
        return True

    def hand_over(self, now_ms: float) -> Send | None:
        """The next frame with its id, if there is one and the bridge has a slot."""
        if not self._waiting or len(self._handed) >= self.slots:
            return None
        while self._next_id in self._handed:
            self._next_id = (self._next_id + 1) % _IDS
        id_, waiting = self._next_id, self._waiting.popleft()
        self._next_id = (id_ + 1) % _IDS
        self._handed[id_] = _Handed(waiting.token, now_ms, self.handed_total)
        self.handed_total += 1
        return Send(id_, waiting.destination, waiting.frame)

    def finish(self, id_: int) -> int | None:
        """The token of the frame that had this id."""
        handed = self._handed.pop(id_, None)
        return None if handed is None else handed.token

    def oldest_age_ms(self, now_ms: float) -> float:
        """How long the bridge has had its oldest frame."""
        return now_ms - next(iter(self._handed.values())).at_ms if self._handed else 0.0

    def expire_waiting(self, now_ms: float) -> list[int]:
        tokens = []
        while self._waiting and now_ms - self._waiting[0].at_ms > MAX_WAIT_MS:
            tokens.append(self._waiting.popleft().token)
        return tokens

    def write_off(self, handed_before: int, held: bytes) -> list[int]:
        """Give up those of the first `handed_before` frames that the bridge says it does not have."""
        lost = [
            id_ for id_, frame in self._handed.items() if frame.serial < handed_before and id_ not in held
        ]
        return [self._handed.pop(id_).token for id_ in lost]

    def clear(self) -> list[int]:
        tokens = [frame.token for frame in self._handed.values()] + [frame.token for frame in self._waiting]
        self._handed.clear()
        self._waiting.clear()
        return tokens
