"""The far end's clock, by which frames are stamped, so that the far end can read their age off its own.

A frame from there cannot arrive before it left, which bounds the offset from below whatever queues it met.
Only half the least round trip is added to that bound, so an age is never understated by more.
"""

import math

# Two crystals differ by less, and this is also the fastest that NTP slews a clock.
_DRIFT = 500e-6
# No path is longer than this, a geostationary hop and back included. Beyond it a round trip is mostly queue,
# which may all be on one side, so ages are given as their bound.
_LONGEST_RTT_MS = 700.0
MOST_CREDIT_MS = _LONGEST_RTT_MS / 2


class FarClock:
    __slots__ = ("_at_ms", "_credit_ms", "_least_offset_ms", "least_rtt_ms")

    def __init__(self, far_ms: float, now_ms: float, least_rtt_ms: float = math.inf) -> None:
        self.least_rtt_ms, self._credit_ms = least_rtt_ms, 0.0
        self.restart(far_ms, now_ms)

    def restart(self, far_ms: float, now_ms: float) -> None:
        """`far_ms` is a reading that has just arrived."""
        self._least_offset_ms, self._at_ms = far_ms - now_ms, now_ms

    def read(self, now_ms: float) -> float:
        return now_ms + self._least_offset_ms - _DRIFT * (now_ms - self._at_ms) + self._credit_ms

    def measure(self, sent_ms: float, far_ms: float, held_ms: float, now_ms: float) -> None:
        """A frame sent at `sent_ms` arrived at `far_ms`, and was answered `held_ms` later."""
        known_ms = self._least_offset_ms - _DRIFT * (now_ms - self._at_ms)
        least_ms, most_ms = far_ms + held_ms - now_ms, far_ms - sent_ms + 1.0
        # What is known can be too high only after the far host was suspended.
        self._least_offset_ms = known_ms if least_ms < known_ms <= most_ms else least_ms
        self._at_ms = now_ms
        self.least_rtt_ms = min(self.least_rtt_ms, max(now_ms - sent_ms - held_ms, 0.0))
        self._credit_ms = self.least_rtt_ms / 2 if self.least_rtt_ms <= _LONGEST_RTT_MS else 0.0
