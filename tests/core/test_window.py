from hypothesis import given, settings
from hypothesis import strategies as st

from gotl_protocol import window as w


def sent(asks, gap_ms=10.0):
    window = w.Window()
    for tick, ask in enumerate(asks):
        w.open_frame(window, tick, ask, tick * gap_ms)
    return window


def test_one_ack_judges_every_frame_before_it():
    window = sent([False, False, False, True])
    assert w.on_ack(window, 3, 0b101, 45.0)
    assert window.fate[:4] == [w.CONFIRMED, w.LOST, w.CONFIRMED, w.ACKED]
    assert (window.delivered, window.lost, window.srtt_ms, window.confirmed_tick) == (3, 1, 15.0, 3)


def test_repeated_and_unsent_acks_change_nothing():
    window = sent([True])
    assert w.on_ack(window, 0, 0, 15.0)
    assert not w.on_ack(window, 0, 0, 90.0)
    assert not w.on_ack(window, 1, 0, 90.0)
    assert (window.delivered, window.srtt_ms, window.last_ack_ms) == (1, 15.0, 15.0)


def test_a_late_ack_clears_the_loss_and_lengthens_the_timeout():
    window = sent([True])
    w.expire(window, 101.0)
    assert window.fate[0] == w.TIMED_OUT and window.loss > 0 and w.outstanding(window) == 0
    assert w.on_ack(window, 0, 0, 300.0)
    assert (window.fate[0], window.late_acks, window.loss) == (w.CONFIRMED, 1, 0.0)
    assert window.timeout_ms > 300


def test_the_timeout_follows_the_round_trip_down():
    window = w.Window()
    for tick in range(50):
        w.on_ack(window, w.open_frame(window, tick, True, tick * 50.0), 2**32 - 1, tick * 50.0 + 15)
    assert window.timeout_ms == 25


def test_an_overtaken_frame_is_not_left_as_lost():
    window = sent([False, True, True])
    w.on_ack(window, 1, 0b0, 25.0)
    w.on_ack(window, 2, 0b11, 35.0)
    assert (window.fate[0], window.lost) == (w.CONFIRMED, 0)


def test_an_outage_does_not_pass_for_a_crowded_channel():
    outage, crowded = sent([False] * 32 + [True], 1.0), sent([False] * 32 + [True], 1.0)
    w.on_ack(outage, 32, 0xFFFF0000, 40.0)
    w.on_ack(crowded, 32, 0x55555555, 40.0)
    assert outage.lost == crowded.lost == 16
    assert outage.loss < crowded.loss / 2


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 90), max_size=80))
def test_the_receiver_takes_each_frame_once_and_reports_exactly_those(arrivals):
    seen, taken = w.Seen(), set()
    for seq in arrivals:
        too_old = seq < max(taken, default=0) - w.BITMAP_BITS
        assert w.is_new(seen, seq) == (seq not in taken and not too_old)
        if w.is_new(seen, seq):
            w.mark_seen(seen, seq)
            taken.add(seq)
            named = {seq - 1 - i for i in range(64) if w.bitmap_before(seen, seq) >> i & 1}
            assert named == {s for s in taken if max(taken) - w.BITMAP_BITS <= s < seq}
