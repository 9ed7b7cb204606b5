"""The emulated pair of serial modems, on virtual time."""

import math
import random

import pytest

from gotl_models.network.modem import Modem, ModemPair
from gotl_protocol.radio.framing import Deframer, enframe

# A byte takes 0.1 ms on a line and 1 ms on the air.
PLAIN = {"air_bps": 8000, "baud": 100_000, "turnaround_ms": 20, "packet_bytes": 50, "buffer_bytes": 200}


def run(writes, **changes):
    """Writes are (time, end, bytes). Returns the pair, and what each end heard as (time, bytes)."""
    pair, heard, now_ms = ModemPair(Modem(**PLAIN | changes), 0), ([], []), 0.0
    for end in (0, 1):
        pair.connect(end, lambda data, end=end: heard[end].append((round(now_ms, 6), data)))
    for at_ms, end, data in [*writes, (math.inf, 0, b"")]:
        while pair.next_event_ms < at_ms:
            pair.run_until(now_ms := pair.next_event_ms)
        pair.feed(end, at_ms, data)
    return pair, heard


def test_bytes_pay_for_both_lines_and_the_air_and_a_change_of_direction_for_the_turnaround():
    _, heard = run([(0, 0, b"a" * 10), (100, 1, b"b" * 10), (200, 1, b"c" * 10)])
    assert heard == ([(132, b"b" * 10), (212, b"c" * 10)], [(12, b"a" * 10)])


def test_a_busy_side_gives_way_after_each_packet():
    _, heard = run([(0, 0, b"a" * 100), (10, 1, b"stop" * 5)])
    assert heard == ([(97, b"stop" * 5)], [(60, b"a" * 50), (170, b"a" * 50)])


def test_a_full_buffer_silently_drops_what_comes():
    data = random.Random(0).randbytes(400)
    pair, (_, heard) = run([(0, 0, data)])
    assert b"".join(piece for _, piece in heard) == data[:250]  # with the packet on the air
    assert pair.counts["overflowed"] == 150


def test_spoilt_bytes_cost_their_own_frame_and_never_pass_for_one():
    draws = random.Random(0)
    frames = [draws.randbytes(46) for _ in range(2000)]
    pair, (_, heard) = run([(60 * n, 0, enframe(frame)) for n, frame in enumerate(frames)], byte_errors=0.005)
    stream = b"".join(piece for _, piece in heard)
    assert pair.counts["offered"] - len(stream) == pytest.approx(pair.counts["spoilt"] / 2, rel=0.2)
    found = Deframer().feed(stream)
    assert set(found) <= set(frames)
    assert len(found) / 2000 == pytest.approx(0.995**49, abs=0.03)
