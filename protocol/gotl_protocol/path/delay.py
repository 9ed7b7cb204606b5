"""How long frames wait in the network, from their arrival times on a far clock of unknown offset and drift."""

import math
from dataclasses import dataclass

BARE_BYTES = 43  # a frame without content counts as empty in flight, but takes its time on the line

_DRIFT = 5e-4  # the least delay may creep up this fast, which outruns two crystals that are 200 ppm apart
_TELLING_BYTES = 30  # a smaller difference in size is lost in the jitter
_SLOPE_MEMORY_MS = 2400.0
_LINE_SHARE = 0.93  # of the line that we are taken to use at most, so that our queue cannot pass for slowness
_BUNCHED_MS = 2.0  # by which jitter may shorten the gap between two arrivals
_STANDING_REPORTS = 16
_LARGEST_STANDING_MS = 8.0  # about what the frames of another gateway's tick take
_JITTER_GAIN = 1 / 16
_LARGEST_JITTER_MS = 40.0  # a greater change between two frames is a stall, or a queue that builds


@dataclass(slots=True)
class Delay:
    least_way_ms: float = math.inf  # of the far clock at arrival less ours at sending
    least_bytes: int = 0  # of the frame that took so little
    arrival_ms: float = -math.inf  # of the last frame reported
    wait_ms: float = 0.0  # and what it waited
    jitter_ms: float = 0.0  # the usual change in that from one report to the next
    back_ms: float = math.inf  # the last report's time on its way, plus the offset of the clocks
    back_jitter_ms: float = 0.0
    # A long frame is slow without any queue. The line's time for a byte is the least seen in two recent spans.
    byte_ms: float = math.inf
    older_byte_ms: float = math.inf
    span_ms: float = -math.inf
    # The least wait in two recent spans of reports.
    low_ms: float = 0.0
    older_low_ms: float = 0.0
    reports: int = 0


def standing_ms(delay: Delay) -> float:
    """A small wait that every recent frame has met.

    A gateway that ticks just after another always waits behind it, while the other sees no queue at all. If the
    later one yielded to that, the two would never even out.
    """
    return min(delay.low_ms, delay.older_low_ms, _LARGEST_STANDING_MS)


def note_way_back(delay: Delay, back_ms: float) -> None:
    """Our frames make no queue there, so what varies is jitter, which probably delays frames too."""
    if delay.back_ms < math.inf:
        change_ms = min(abs(back_ms - delay.back_ms), _LARGEST_JITTER_MS)
        delay.back_jitter_ms += (change_ms - delay.back_jitter_ms) * _JITTER_GAIN
    delay.back_ms = back_ms


def measure(delay: Delay, sent_ms: float, arrival_ms: float, size_bytes: int, bytes_per_ms: float) -> None:
    """Set `wait_ms` for a frame. The line is known to be no slower than `bytes_per_ms`."""
    way_ms = arrival_ms - sent_ms
    passed_ms = min(max(arrival_ms - delay.arrival_ms, 0.0), 1e6)
    size_bytes = max(size_bytes, BARE_BYTES)
    delay.least_way_ms += _DRIFT * passed_ms
    if way_ms < delay.least_way_ms:
        delay.least_way_ms, delay.least_bytes = way_ms, size_bytes
    wait_ms, extra_bytes = way_ms - delay.least_way_ms, size_bytes - delay.least_bytes
    if extra_bytes >= _TELLING_BYTES:
        if arrival_ms - delay.span_ms > _SLOPE_MEMORY_MS:
            delay.older_byte_ms, delay.byte_ms, delay.span_ms = delay.byte_ms, math.inf, arrival_ms
        delay.byte_ms = min(delay.byte_ms, wait_ms / extra_bytes)
    if extra_bytes > 0:
        byte_ms = min(delay.byte_ms, delay.older_byte_ms, _LINE_SHARE / bytes_per_ms)
        # It cannot have had the line for longer than since the last frame arrived.
        wait_ms -= min(wait_ms, extra_bytes * byte_ms, passed_ms + _BUNCHED_MS)
    delay.reports += 1
    if delay.reports > _STANDING_REPORTS:
        delay.older_low_ms, delay.low_ms, delay.reports = delay.low_ms, math.inf, 0
    delay.low_ms = min(delay.low_ms, wait_ms)
    change_ms = min(abs(wait_ms - delay.wait_ms), _LARGEST_JITTER_MS)
    delay.jitter_ms += (change_ms - delay.jitter_ms) * _JITTER_GAIN
    delay.wait_ms, delay.arrival_ms = wait_ms, arrival_ms
