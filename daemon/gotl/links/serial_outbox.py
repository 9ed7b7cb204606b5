"""The frames that a serial link has taken and not yet reported done. No I/O: time is an argument."""

from collections.abc import Hashable
from typing import NamedTuple

from gotl_protocol.radio.bridge import Send

MAX_WAITING = 64
MAX_WAIT_S = 0.25
_IDS = 256


class _Handed(NamedTuple):
    loop: int
    at_s: float
    serial: int


class Outbox:
    """A frame waits here for one of the bridge's slots, then is remembered until its `Done`.

    Methods that give frames up return their loops, one entry a frame.
    """

    def __init__(self) -> None:
        self.slots = 0
        self.handed_total = 0
        self.waiting: dict[Hashable, tuple[Send, float]] = {}
        self.handed: dict[int, _Handed] = {}
        self._next_id = 0

    @property
    def has_slot(self) -> bool:
        return len(self.handed) < self.slots

    def hand_over(self, send: Send, now_s: float) -> Send:
        """Give the frame its id and a slot."""
        while self._next_id in self.handed:
            self._next_id = (self._next_id + 1) % _IDS
        send.id = self._next_id
        self._next_id = (send.id + 1) % _IDS
        self.handed[send.id] = _Handed(send.loop, now_s, self.handed_total)
        self.handed_total += 1
        return send

    def replace(self, send: Send, now_s: float) -> bool:
        """Put the frame in the place of its loop's waiting one, if there is one."""
        if not send.replaceable or (send.loop, send.destination) not in self.waiting:
            return False
        self.waiting[send.loop, send.destination] = (send, now_s)
        return True

    def wait(self, send: Send, now_s: float) -> bool:
        """Queue the frame, if there is room."""
        if len(self.waiting) >= MAX_WAITING:
            return False
        self.waiting[(send.loop, send.destination) if send.replaceable else object()] = (send, now_s)
        return True

    def next_waiting(self) -> Send:
        return self.waiting.pop(next(iter(self.waiting)))[0]

    def oldest_age_s(self, now_s: float) -> float:
        """How long the bridge has had its oldest frame."""
        return now_s - next(iter(self.handed.values())).at_s if self.handed else 0.0

    def expire_waiting(self, now_s: float) -> list[int]:
        old = [key for key, (_, at_s) in self.waiting.items() if now_s - at_s > MAX_WAIT_S]
        return [self.waiting.pop(key)[0].loop for key in old]

    def write_off(self, handed_before: int, held: bytes) -> list[int]:
        """Give up those of the first `handed_before` frames that the bridge says it does not have."""
        lost = [id_ for id_, frame in self.handed.items() if frame.serial < handed_before and id_ not in held]
        return [self.handed.pop(id_).loop for id_ in lost]

    def clear(self) -> list[int]:
        loops = [frame.loop for frame in self.handed.values()]
        loops += [send.loop for send, _ in self.waiting.values()]
        self.handed.clear()
        self.waiting.clear()
        self.slots = 0
        return loops
