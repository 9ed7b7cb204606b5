"""The state of GO RL TL (equations 6 to 8): ten tags, the throughput T, and the quantised x."""

import math

from gotl_protocol.admission.loop import Loop
from gotl_protocol.admission.signal import squared_deviation
from gotl_protocol.window import ACKED, RING

TAG_STEPS = 10
THROUGHPUT_STEPS = 100
TOP_THROUGHPUT = 7
DROPPED, SENT_ACKED, SENT_UNACKED = range(3)

PAPER_INPUTS = 2 * TAG_STEPS + 2
PUBLISHED_INPUTS = 5 * TAG_STEPS + 2

_GRID = (
    *(0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.2, 1.4, 1.7),
    *(2.0, 2.5, 3.0, 3.5, 4.0, 4.5, 5.0, 5.5, 6.0, 6.5, 7.0, 7.5, 8.0, 8.5, 9.0, 9.5, 10.0),
    *(12.0, 15.0, 20.0, 25.0, 30.0, 40.0, 50.0, 60.0, 70.0, 80.0, 90.0, 100.0, 120.0),
    *(150.0, 200.0, 250.0, 300.0, 350.0, 400.0, 450.0, 500.0),
)
_LARGEST_X = 1e9


def paper_state(loop: Loop, unit: float = 1.0, late_acks: bool = False) -> tuple[int, int, float]:
    """Return the tags, round(100 T) and the quantised deviation, as known when the newest sample is decided.

    The tags take two bits each, the previous step's lowest. T is in packets per millisecond. The
    deviation is in multiples of `unit`, since the paper's grid suits a plant whose noise is 1.

    The authors ignore an ACK that comes after the timeout. Our networks count `late_acks`: a trace holds
    round trips but not timeouts, so only then can the trainer find exactly the state that the daemon saw.
    """
    window, tick = loop.window, loop.signal.tick
    tags = SENT_UNACKED if loop.waiting else DROPPED
    acked, total_rtt_ms = 0, 0.0
    for seq in range(window.next_seq - 1, max(0, window.next_seq - RING) - 1, -1):
        slot = seq % RING
        age = tick - window.tick[slot]
        if age > THROUGHPUT_STEPS:
            break
        answered = window.rtt_ms[slot] > 0.0 if late_acks else window.fate[slot] == ACKED
        if answered:
            acked += 1
            total_rtt_ms += window.rtt_ms[slot]
        if 1 <= age <= TAG_STEPS and tag_at(tags, age) == DROPPED:
            tags |= (SENT_ACKED if answered else SENT_UNACKED) << (2 * age - 2)
    throughput = min(int(100 * acked / total_rtt_ms + 0.5), TOP_THROUGHPUT) if acked else 0
    return tags, throughput, quantise(deviation(loop) / unit)


def tag_at(tags: int, age: int) -> int:
    return (tags >> (2 * age - 2)) & 3


def deviation(loop: Loop) -> float:
    """x less its reference; for a vector, the length of that."""
    if loop.signal.count == 1:
        return loop.signal.components[0].x - loop.signal.components[0].reference
    return math.sqrt(squared_deviation(loop.signal))


def quantise(x: float) -> float:
    """The nearest point of the paper's grid, which goes on in hundreds above 500."""
    size = min(abs(x), _LARGEST_X)
    for i in range(len(_GRID) - 1):
        if size < (_GRID[i] + _GRID[i + 1]) / 2:
            return math.copysign(_GRID[i], x)
    return math.copysign(100.0 * int(size / 100 + 0.5), x)


def encode_paper(tags: int, throughput: int, x: float, inputs: list[float]) -> None:
    """Inputs of the networks that we train by the paper's method."""
    for age in range(1, TAG_STEPS + 1):
        inputs[2 * age - 2] = 1.0 * (tag_at(tags, age) == SENT_ACKED)
        inputs[2 * age - 1] = 1.0 * (tag_at(tags, age) == SENT_UNACKED)
    inputs[2 * TAG_STEPS] = throughput / TOP_THROUGHPUT
    inputs[2 * TAG_STEPS + 1] = math.log1p(abs(x))


def encode_published(tags: int, throughput: int, x: float, inputs: list[float]) -> None:
    """Inputs of the authors' networks: tags one-hot over five classes, oldest first, of which they use three."""
    for i in range(5 * TAG_STEPS):
        inputs[i] = 0.0
    for age in range(1, TAG_STEPS + 1):
        tag = tag_at(tags, age)
        inputs[5 * (TAG_STEPS - age) + (4 if tag == SENT_UNACKED else tag)] = 1.0
    inputs[5 * TAG_STEPS] = (throughput - 5) / 10
    inputs[5 * TAG_STEPS + 1] = x / 4000
