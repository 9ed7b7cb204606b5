"""The pace of a half-duplex modem, whose air is slow and ours alone, and whose small buffer fills without a sign.

The sender takes turns with the far end's reports: it sends at an even rate for a few round trips, asks, and is
quiet until the answer. So the modem is empty at the start of each turn, no queue can outlast one, and the round
trip of the last frame shows whether the rate was too high.
"""

import math

from gotl_protocol.path.flight import FRAMES, Flight
from gotl_protocol.path.pace import Pace
from gotl_protocol.window import IN_FLIGHT

_HANDSHAKE_BYTES = 150.0  # crossed within the first round trip, so the line is at least that fast
_TURN_TRIPS = 4.0  # so that reports take a fifth of the time
# Whatever the rate, a turn fits a common modem's buffer. One that takes larger frames has a larger buffer.
_TURN_BYTES, _TURN_FRAMES = 500, 4
# The wait of a turn's last frame, in round trips, under which the rate grows and over which it is cut.
_CALM, _CROWDED = 0.12, 0.3
# A turn must have used this much of the rate for a wait to be put down to it, and for the rate to grow.
_BLAMED_SHARE, _USED_SHARE = 0.25, 0.75
_GROWTH = 1.1
_DEEPEST_CUT = 0.6
_LEAST_BYTES_PER_MS = 0.03


def is_theirs(flight: Flight) -> bool:
    return flight.last_ask_seq >= 0 and flight.fate[flight.last_ask_seq % FRAMES] == IN_FLIGHT


def is_over(pace: Pace, flight: Flight, size_bytes: int, max_frame_bytes: int, now_ms: float) -> bool:
    """Whether the frame that is about to go is the last of this turn."""
    end_ms = now_ms + size_bytes / pace.bytes_per_ms
    full = pace.turn_bytes + 2 * size_bytes > max(_TURN_BYTES, _TURN_FRAMES * max_frame_bytes)
    return not is_theirs(flight) and (full or end_ms - pace.counted_ms >= _TURN_TRIPS * flight.least_rtt_ms)


def heartbeat_ms(flight: Flight) -> float:
    """The shortest that leaves the air to samples. It moves in octaves, since each change costs a message."""
    return 25.0 * 2.0 ** math.ceil(math.log2(max(2 * flight.least_rtt_ms / 25.0, 1.0)))


def begin(pace: Pace, flight: Flight, now_ms: float) -> None:
    pace.bytes_per_ms, pace.window_bytes = _HANDSHAKE_BYTES / max(flight.least_rtt_ms, 1.0), math.inf
    pace.tokens, pace.filled_ms, pace.counted_ms = 0.0, now_ms, now_ms
    _be_patient(flight)


def on_report(pace: Pace, flight: Flight, seq: int, now_ms: float) -> None:
    _be_patient(flight)
    if seq < flight.last_ask_seq:
        return
    slot, rate, trip_ms = seq % FRAMES, pace.bytes_per_ms, flight.least_rtt_ms
    pace.queue_ms = max(flight.rtt_ms[slot] - trip_ms - flight.size_bytes[slot] / rate, 0.0)
    carried = pace.turn_bytes / max(now_ms - pace.counted_ms - trip_ms, trip_ms)
    if pace.queue_ms > _CROWDED * trip_ms and carried > _BLAMED_SHARE * rate:
        rate = min(max(carried, _DEEPEST_CUT * rate), rate)
    elif pace.queue_ms < _CALM * trip_ms and carried > _USED_SHARE * rate:
        rate *= _GROWTH
    pace.bytes_per_ms, pace.tokens = max(rate, _LEAST_BYTES_PER_MS), min(pace.tokens, 0.0)
    pace.turn_bytes, pace.counted_ms = 0, now_ms


def _be_patient(flight: Flight) -> None:
    """An answer may have to wait for the far end's own turn, and a frame sent again would only delay it."""
    flight.timeout_ms = max(flight.timeout_ms, _TURN_TRIPS * flight.least_rtt_ms)
