"""The fates of frames, at both ends."""

from hypothesis import given, settings
from hypothesis import strategies as st

from gotl_protocol import window as w
from gotl_protocol.path.flight import BITMAP_BITS, expire
from gotl_protocol.path.path import Path, on_done, on_report, on_sent
from gotl_protocol.path.seen import Seen, is_new, mark_seen

ALL = 2**BITMAP_BITS - 1


def sent(asks, gap_ms=10.0):
    path = Path(contended=True)
    path.radio.hold = True
    for tick, ask in enumerate(asks):
        on_sent(path, 25, True, ask, tick * gap_ms)
    return path, path.flight


def report(path, seq, bitmap, now_ms):
    return on_report(path, seq, bitmap, 0.0, 0.0, now_ms)


def test_one_report_judges_every_frame_before_it():
    path, flight = sent([False, False, False, True])
    assert report(path, 3, 0b1011, 45.0)
    assert flight.fate[:4] == [w.CONFIRMED, w.LOST, w.CONFIRMED, w.ACKED]
    assert (flight.delivered, flight.lost, flight.srtt_ms, flight.bytes_out) == (3, 1, 15.0, 0)


def test_repeated_and_unsent_reports_change_nothing():
    path, flight = sent([True])
    assert report(path, 0, 1, 15.0)
    assert not report(path, 0, 1, 90.0)
    assert not report(path, 1, 1, 90.0)
    assert (flight.delivered, flight.srtt_ms) == (1, 15.0)


def test_a_late_report_clears_the_loss_and_lengthens_the_timeout():
    path, flight = sent([True])
    expire(flight, 101.0)
    assert flight.fate[0] == w.TIMED_OUT and flight.loss > 0
    assert report(path, 0, 1, 300.0)
    assert (flight.fate[0], flight.loss) == (w.CONFIRMED, 0.0)
    assert flight.timeout_ms > 300


def test_the_timeout_follows_the_round_trip_down_and_forgets_a_stall_at_once():
    path, flight = sent([])
    for tick in range(50):
        report(path, on_sent(path, 25, True, True, tick * 50.0), ALL, tick * 50.0 + 15)
    assert flight.timeout_ms == 25
    report(path, on_sent(path, 25, True, True, 3000.0), ALL, 13_000.0)
    report(path, on_sent(path, 25, True, True, 13_000.0), ALL, 13_015.0)
    assert flight.timeout_ms < 50


def test_an_overtaken_frame_is_not_left_as_lost():
    path, flight = sent([False, True, True])
    report(path, 1, 0b1, 25.0)
    report(path, 2, 0b111, 35.0)
    assert (flight.fate[0], flight.lost) == (w.CONFIRMED, 0)


def test_an_outage_does_not_pass_for_a_crowded_channel():
    (outage, dead), (crowded, busy) = sent([False] * 31 + [True], 1.0), sent([False] * 31 + [True], 1.0)
    report(outage, 31, 0xFFFE0001, 40.0)
    report(crowded, 31, 0x55555555, 40.0)
    assert dead.lost == busy.lost == 16
    assert dead.loss < busy.loss / 2


def test_a_radios_late_report_is_credited_to_its_own_frame():
    path, flight = sent([False, False], 160.0)
    on_done(path, 0, False, 161.0)
    assert (flight.fate[:2], path.radio.busy_seq) == ([w.LOST, w.IN_FLIGHT], 1)
    on_done(path, 1, True, 167.0)
    assert (path.radio.busy_seq, path.radio.least_service_ms) == (-1, 7.0)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 90), max_size=80))
def test_the_receiver_takes_each_frame_once_and_reports_exactly_those(arrivals):
    seen, taken = Seen(), set()
    for seq in arrivals:
        too_old = seq <= max(taken, default=-1) - BITMAP_BITS
        assert is_new(seen, seq) == (seq not in taken and not too_old)
        if is_new(seen, seq):
            mark_seen(seen, seq, True, False, 0.0)
            taken.add(seq)
            named = {seen.newest_seq - i for i in range(64) if seen.taken >> i & 1}
            assert named == {s for s in taken if s > max(taken) - BITMAP_BITS}
