"""The portable core on virtual time, with a radio and a port that misbehave on demand."""

import random
import struct
from dataclasses import replace
from importlib.metadata import version
from itertools import pairwise

import pytest

from gotl_protocol.radio import bridge
from gotl_protocol.radio.bridge import Configure, Configured, Done, FrameEnd, Hello, Poll, Received, Send
from gotl_protocol.radio.framing import enframe

SETTINGS = Configure(channel=26, pan=0xABCD, address=1, power_dbm=0, baud=115200, retries=3)
UNIT_US, CCA_US = 320, 128


@pytest.fixture
def board(boot):
    board = boot()
    board.tell(SETTINGS, run_us=10_000)
    board.events.clear()
    return board


def sample(id_, destination=9):
    return Send(id_, destination, bytes([id_]) * 20)


def on_air(payload, source=9, sequence=0, pan=0xABCD, destination=1, control=0x8861):
    return struct.pack("<HBHHH", control, sequence, pan, destination, source) + payload


def airtime_us(payload_bytes):
    return 192 + (17 + payload_bytes) * 32


def test_it_announces_itself_and_sends_nothing_until_configured(boot):
    board = boot()
    board.tell(Hello(version=99), sample(1), Poll(0), run_us=50_000)
    info = bridge.Info(2, False, 1, 16, 0x00124B0001020304, f"gotl bridge {version('gotl')}".encode())
    assert board.answers() == [info] * 4
    assert not board.take("transmit")
    board.tell(SETTINGS, Hello())
    assert board.answers() == [Configured(True), replace(info, configured=True)]


def test_it_accepts_exactly_the_settings_that_the_host_allows(board):
    limits = {
        "channel": (bridge.CHANNELS, (10, 11, 26, 27)),
        "power_dbm": (bridge.POWERS_DBM, (-25, -24, 7, 8)),
        "address": (range(bridge.MAX_ADDRESS + 1), (0, 0xFFFD, 0xFFFE)),
        "pan": (range(bridge.BROADCAST), (0, 0xFFFE, 0xFFFF)),
        "baud": (bridge.BAUDS, (0, 9600, *bridge.BAUDS, 921600)),
        "retries": (bridge.RETRIES, (0, 3, 4)),
    }
    for name, (allowed, values) in limits.items():
        for value in values:
            board.tell(replace(SETTINGS, **{name: value}), run_us=2000)
            assert board.answers() == [Configured(value in allowed)]
            assert len(board.take("start")) == (value in allowed)


def test_the_baud_rate_changes_only_after_the_answer_has_left(board):
    board.tell(replace(SETTINGS, baud=460800), run_us=5000)
    [(answered_us, wire)], [(changed_us, baud)] = board.take("serial"), board.take("baud")
    assert baud == "460800"
    assert 0 <= changed_us - answered_us - len(wire) / 2 * 10e6 / 115200 <= 100


def test_without_a_host_it_stops_the_radio_and_returns_to_the_boot_rate(board):
    board.tell(replace(SETTINGS, baud=460800), run_us=1_900_000)
    board.tell(Poll(0), run_us=1_900_000)
    assert not board.take("stop")
    board.do("run", 300_000)
    assert len(board.take("stop")) == 1
    assert board.take("baud")[-1][1] == "115200"
    board.tell(Poll(0))
    assert not board.answers()[-1].configured


def test_the_longest_frame_goes_out_with_a_standard_header(board):
    payload = bytes(range(116))
    board.tell(Send(7, 0x0203, payload), run_us=10_000)
    [(_, frame)] = board.take("transmit")
    frame = bytes.fromhex(frame)
    assert frame == on_air(payload, source=1, sequence=frame[2], destination=0x0203)
    assert board.answers() == [Done(7, FrameEnd.SENT, 1)]


def test_a_broadcast_asks_for_no_ack(board):
    board.tell(sample(1, destination=bridge.BROADCAST), run_us=10_000)
    assert board.take("transmit")[0][1].startswith("4188")
    assert board.answers() == [Done(1, FrameEnd.SENT, 1)]


def test_backoff_on_a_busy_channel_follows_the_standard(board):
    board.do("busy_assessments", 10**6)
    drawn = [set() for _ in range(5)]
    for number in range(400):
        board.tell(sample(1), run_us=50_000)
        times_us = [10_000 + 50_000 * number] + [at_us for at_us, _ in board.take("busy")]
        for units, (before, after) in zip(drawn, pairwise(times_us), strict=True):
            units.add((after - before - CCA_US) / UNIT_US)
        assert board.answers() == [Done(1, FrameEnd.CHANNEL_BUSY, 0)]
    assert drawn == [set(range(2**exponent)) for exponent in (3, 4, 5, 5, 5)]
    assert not board.take("transmit")


def test_nodes_that_sample_in_step_do_not_back_off_in_step(boot):
    starts = []
    for address in (1, 2):
        board = boot()
        board.tell(replace(SETTINGS, address=address))
        for _ in range(200):
            board.tell(sample(1), run_us=10_000)
        starts.append({at_us for at_us, _ in board.take("transmit")})
    assert 10 < len(starts[0] & starts[1]) < 45  # one in eight, by chance


def test_without_retries_a_frame_asks_for_no_ack_and_is_reported_as_it_ends(board):
    board.tell(replace(SETTINGS, retries=0), sample(1), run_us=10_000)
    [(began_us, frame)], (reported_us, _) = board.take("transmit"), board.events[-1][1:]
    assert frame.startswith("4188")
    assert reported_us - began_us == airtime_us(20)
    assert board.answers()[1:] == [Done(1, FrameEnd.SENT, 1)]


@pytest.mark.parametrize("retries", [1, 3])
@pytest.mark.parametrize("outcome", [FrameEnd.SENT, FrameEnd.NO_ACK])
def test_a_frame_is_retried_as_often_as_the_host_chose(board, retries, outcome):
    board.tell(replace(SETTINGS, retries=retries))
    board.answers()
    lost, attempts = retries + (outcome == FrameEnd.NO_ACK), retries + 1
    board.do("lost_acks", lost)
    board.do("busy_assessments", 4)
    board.tell(sample(1), run_us=100_000)
    sent = board.take("transmit")
    assert len(sent) == attempts and len({frame for _, frame in sent}) == 1
    for (before, _), (after, _) in pairwise(sent):
        assert (after - before - airtime_us(20) - 864 - CCA_US) / UNIT_US in range(8)
    assert board.answers() == [Done(1, outcome, attempts)]
    assert board.counters() == {bridge.COUNTER_NAMES[outcome]: 1, "retries": retries}


def test_frames_keep_the_gap_between_them(board):
    for _ in range(5):
        board.tell(*(sample(number) for number in range(16)), run_us=200_000)
    gaps = [after[0] - before[0] - airtime_us(20) - 544 for before, after in pairwise(board.take("transmit"))]
    assert min(gaps) == 640 + CCA_US


@pytest.mark.parametrize(("offset", "attempts"), [(0, 1), (1, 2)])
def test_only_its_own_ack_counts_even_behind_a_data_frame(board, offset, attempts):
    board.do("lost_acks", 1)
    board.tell(sample(1))
    while not (sent := board.take("transmit")):
        board.do("run", 100)
    board.do("run", airtime_us(20) + 500)
    board.do("air", on_air(b"between"))
    board.do("air", bytes([2, 0, (bytes.fromhex(sent[0][1])[2] + offset) % 256]))
    board.do("run", 20_000)
    assert board.answers() == [Received(9, -60, b"between"), Done(1, FrameEnd.SENT, attempts)]


def test_frames_leave_in_order_and_a_full_queue_refuses_more(board):
    board.tell(*(sample(number) for number in range(17)), Poll(0), run_us=200_000)
    refused, status, *rest = board.answers()
    assert refused == Done(16, FrameEnd.QUEUE_FULL, 0)
    assert list(status.held) == [done.id for done in rest] == list(range(16))
    assert [bytes.fromhex(frame)[-1] for _, frame in board.take("transmit")] == list(range(16))
    assert board.counters() == {"sent": 16, "queue_full": 1}


def test_configuring_forgets_the_queue(board):
    board.tell(sample(1), sample(2))
    board.tell(SETTINGS, run_us=50_000)
    assert board.answers() == [Configured(True)]
    assert not board.take("transmit")


def test_a_transmission_that_never_ends_restarts_the_radio(board):
    board.do("stuck", 1)
    board.tell(sample(1), run_us=10_000)
    board.do("stuck", 0)
    board.tell(sample(2), run_us=10_000)
    assert board.answers() == [Done(1, FrameEnd.RADIO_FAULT, 1), Done(2, FrameEnd.SENT, 1)]
    assert len(board.take("start")) == 1


def test_repeats_are_dropped_for_each_sender_and_only_for_a_while(board):
    for _ in range(2):
        for source in range(20):
            board.do("air", on_air(b"x", source))
        board.do("run", 50_000)
    assert [message.source for message in board.answers()] == list(range(20))
    board.do("run", 100_000)
    board.do("air", on_air(b"after a reset", source=3))
    board.do("run", 0)
    assert board.answers() == [Received(3, -60, b"after a reset")]
    assert board.counters() == {"received": 21, "duplicates": 20}


def test_foreign_and_damaged_frames_never_reach_the_host(board):
    foreign = [on_air(b"x", pan=1), on_air(b"x", destination=2), on_air(b"x", control=0xCC61), on_air(b"")]
    for frame in [*foreign, b"\x61", b""]:  # the fake radio reports an empty frame as damaged
        board.do("air", frame)
    board.do("run", 0)
    assert not board.answers()
    assert board.counters() == {"air_errors": 1}


def test_more_than_the_port_carries_is_dropped_whole_while_reports_get_through(board):
    for number in range(200):
        board.do("air", on_air(bytes(116), sequence=number))
        board.tell(sample(number), run_us=5000)
    answers = board.answers()
    passed_on = sum(isinstance(answer, Received) for answer in answers)
    assert [answer.id for answer in answers if isinstance(answer, Done)] == list(range(200))
    assert 70 < passed_on < 100
    assert board.counters() == {"sent": 200, "received": 200, "serial_overflows": 200 - passed_on}


def test_a_blocked_port_does_not_stop_the_radio(board):
    board.do("port_blocked", 1)
    board.tell(sample(1), sample(2), run_us=20_000)
    board.do("port_blocked", 0)
    assert board.counters() == {"sent": 2, "serial_overflows": 2}


def test_messages_of_the_wrong_length_or_type_are_counted(board):
    bad = [
        b"\x01",
        b"\x02" + bytes(10),
        b"\x03" + bytes(6),
        b"\x03abc\x02x",
        b"\x03abc\x75" + bytes(117),
        b"\x04",
        b"\x55",
        b"\x82\1",
    ]
    board.do("serial", b"AT+GCAP\r\n" + b"".join(map(enframe, bad)))
    assert not board.answers()
    assert board.counters() == {"serial_errors": 1 + len(bad)}


def test_fields_of_a_later_version_are_skipped(board):
    for message in (Hello(), SETTINGS, sample(1), Poll(7)):
        board.do("serial", enframe(bridge.encode(message) + b"later"))
    board.do("run", 10_000)
    answers = board.answers()
    assert [type(answer) for answer in answers] == [bridge.Info, Configured, bridge.Status, Done]
    assert bytes.fromhex(board.take("transmit")[0][1])[9:] == sample(1).frame
    for message in (*answers[1:], Received(1, -60, b"x")):
        assert bridge.decode(bridge.encode(message) + b"later") == message
        assert bridge.decode(bridge.encode(message)[:-1]) is None


def test_under_garbage_and_contention_every_frame_is_reported_once(board):
    rng = random.Random(1)
    reported = []
    for number in range(2000):
        board.do(rng.choice(["busy_assessments", "lost_acks"]), rng.randrange(6))
        board.do("air", rng.choice([rng.randbytes(rng.randrange(126)), on_air(rng.randbytes(116))]))
        unknown = enframe(bytes([rng.randrange(5, 256)]) + rng.randbytes(rng.randrange(128)))
        board.do("serial", rng.randbytes(rng.randrange(400)) + unknown)
        send = Send(number % 256, 9, rng.randbytes(rng.randint(1, 116)))
        board.tell(send, run_us=1_900_000 if number == 1999 else rng.randrange(12_000))
        reported += [answer for answer in board.answers() if isinstance(answer, Done)]
    assert sorted(done.id for done in reported) == sorted(number % 256 for number in range(2000))
    assert {done.outcome for done in reported} == set(FrameEnd) - {FrameEnd.RADIO_FAULT}


def test_it_sleeps_when_idle_and_sends_across_the_wrap_of_its_clock(boot):
    board = boot()
    board.do("run", 2**32 - 1000)
    board.do("steps")
    assert int(board.take("steps")[0][1]) <= 2**32 / 100_000 + 1
    board.tell(SETTINGS, sample(1), run_us=10_000)
    assert board.answers()[-1] == Done(1, FrameEnd.SENT, 1)
