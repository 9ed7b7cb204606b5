"""The channel, uncompiled, on virtual time."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gotl_models.network import channel as model
from gotl_models.network.replay import play
from gotl_models.network.spec import Network, load_network, shipped_radios
from gotl_protocol.radio import bridge
from gotl_protocol.radio.framing import enframe

# No chance in it: 1 ms in, 2 ms and 0.1 ms a byte on air, 0.5 ms out.
PLAIN = Network(
    **dict.fromkeys(("data_in_ms", "ack_in_ms"), 1),
    **dict.fromkeys(("data_air_ms", "ack_air_ms"), 2),
    data_out_ms=0.5,
    ack_out_ms=0.25,
    byte_ms=0.1,
    queue_frames=2,
    rest_ms=0,
    attempts=2,
    backoff_ms=3,
    window_ms=0,
    blind_ms=0.2,
    capture=0,
)


def run(network, frames, seed=0):
    """Frames are (time, loop, uplink, size). Returns arrival times and DONE reports by frame number."""
    channel = model.new_channel(network, seed)
    arrived, done, times = {}, {}, []
    for token, frame in enumerate([*frames, (math.inf,)]):
        while model.next_event_ms(channel) < frame[0]:
            times.append(model.next_event_ms(channel))
            event, out = model.advance(channel), channel.out
            if event != model.NOTHING:
                seen = arrived if event == model.ARRIVED else done
                assert out.token not in seen
                assert (out.loop, out.uplink) == frames[out.token][1:3]
                seen[out.token] = out.time_ms if event == model.ARRIVED else (out.time_ms, out.on_air)
        if token < len(frames):
            assert model.submit(channel, *frame, token)
    assert times == sorted(times)
    assert channel.held == 0
    return arrived, done


def test_each_byte_costs_air_time_and_done_follows_the_transmission():
    arrived, done = run(PLAIN.changed(rest_ms=20), [(0, 0, True, 10), (100, 0, True, 110)])
    assert arrived == pytest.approx({0: 4.5, 1: 114.5})
    assert done == {0: (4.25, True), 1: (114.25, True)}


def test_a_full_queue_drops_the_new_frame():
    arrived, done = run(PLAIN, [(0, 0, True, 10)] * 3)
    assert arrived == pytest.approx({0: 4.5, 1: 7.5})
    assert done[2][1] is False


@pytest.mark.parametrize(
    ("second_ms", "first_bytes", "changes", "expected", "on_air"),
    [
        (0.1, 10, {}, {}, True),  # too soon to hear the first: both are lost, and neither sender knows
        (0.1, 10, {"capture": 1}, {0: 4.5}, True),
        (1.0, 10, {}, {0: 4.5, 1: 8.5}, True),  # backs off once
        (1.0, 100, {}, {0: 13.5}, False),  # gives up
    ],
)
def test_contention(second_ms, first_bytes, changes, expected, on_air):
    arrived, done = run(PLAIN.changed(**changes), [(0, 0, True, first_bytes), (second_ms, 1, True, 10)])
    assert arrived == pytest.approx(expected)
    assert done[1][1] is on_air


def test_one_receiver_radio_queues_the_acks_that_separate_ones_would_collide_with():
    acks = [(0, 0, False, 10), (0, 63, False, 10)]
    assert run(PLAIN, acks)[0] == {}
    assert run(PLAIN.changed(receivers="shared"), acks)[0] == pytest.approx({0: 4.25, 1: 7.25})


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"rest_after": "queued"}, [4.5, 14.5, 24.5]),
        ({"rest_after": "every"}, [4.5, 27.5, 50.5]),
        ({"rest_after": "every", "rest_credit_ms": 20}, [4.5, 14.5, 30.5]),
    ],
)
def test_rests(changes, expected):
    arrived, _ = run(PLAIN.changed(rest_ms=20, **changes), [(10 * step, 0, True, 10) for step in range(3)])
    assert list(arrived.values()) == pytest.approx(expected)


def test_a_mac_ack_delays_the_report_and_the_next_frame_but_not_the_arrival():
    arrived, done = run(PLAIN.changed(retries=1), [(0, 0, True, 10)] * 2)
    assert arrived == pytest.approx({0: 4.5, 1: 8.044})
    assert done[0] == (pytest.approx(4.794), True)


@pytest.mark.parametrize("retries", [1, 3])
def test_a_frame_without_an_answer_is_tried_again_and_then_reported_as_failed(retries):
    arrived, done = run(PLAIN.changed(retries=retries, loss=1), [(0, 0, True, 10)])
    assert not arrived
    assert done == {0: (pytest.approx(1.25 + (retries + 1) * 3.864), False)}


def test_a_frame_that_begins_before_the_mac_ack_is_heard_destroys_both():
    arrived, done = run(PLAIN.changed(retries=1, backoff_ms=10), [(0, 0, True, 10), (3.1, 1, True, 10)])
    assert arrived == pytest.approx({0: 4.5, 1: 11.464})  # the first only once, the second at its retry
    assert done[0] == (pytest.approx(18.658), True)


def test_retries_repair_loss_and_lost_mac_acks_cause_false_failures():
    frames = [(50 * step, 0, True, 10) for step in range(4000)]
    arrived, done = run(PLAIN.changed(retries=1, loss=0.3), frames)
    assert len(arrived) / 4000 == pytest.approx(1 - 0.3**2, abs=0.015)
    confirmed = {token for token, (_, on_air) in done.items() if on_air}
    assert confirmed < set(arrived)
    assert len(confirmed) / 4000 == pytest.approx(1 - (1 - 0.7**2) ** 2, abs=0.02)


def test_both_serial_lines_take_the_time_of_the_bridges_own_messages():
    def line_ms(message):
        return len(enframe(bridge.encode(message))) / 10

    arrived, done = run(PLAIN.changed(baud=100_000), [(0, 0, True, 10)])
    way_in_ms = line_ms(bridge.Send(1, 1, bytes(10)))
    assert arrived[0] == pytest.approx(4.5 + way_in_ms + line_ms(bridge.Received(1, 0, bytes(10))))
    assert done[0][0] == pytest.approx(4.25 + way_in_ms + line_ms(bridge.Done(1, 0, 1)))


def test_one_receivers_line_is_a_bounded_queue():
    frames = [(4 * step, step % 50, True, 11) for step in range(1000)]
    slow = PLAIN.changed(baud=20_000)  # 10 ms a frame
    assert len(run(slow, frames)[0]) == 1000
    arrived, _ = run(slow.changed(receivers="shared"), frames)
    assert len(arrived) == pytest.approx(400 + 25, abs=2)
    assert 250 < max(at_ms - frames[token][0] for token, at_ms in arrived.items()) < 275


def lone_sender(network, count, every_ms):
    ones = np.ones(count, np.int64)
    return play(network, (every_ms * np.arange(count), 10.0 * ones, 0 * ones, 10 * ones, 10 * ones), 1)


def test_random_loss_and_delay_apply_in_both_directions():
    delivered, _, rtt_ms = lone_sender(PLAIN.changed(loss=0.2, delay_ms=30, jitter_ms=10), 20_000, 100.0)
    assert delivered.mean() == pytest.approx(0.8, abs=0.01)
    assert np.isfinite(rtt_ms).mean() == pytest.approx(0.64, abs=0.015)
    assert np.nanquantile(rtt_ms, (0, 0.5, 1)) == pytest.approx(8.75 + np.array([60, 70, 80]), abs=0.3)


@pytest.mark.parametrize("every_ms", [10.0, 40.0])
def test_bursts_last_a_time_and_not_a_number_of_frames(every_ms):
    lost = 1 - lone_sender(PLAIN.changed(burst_share=0.1, burst_ms=400), 300_000, every_ms)[0]
    assert lost.mean() == pytest.approx(0.1, abs=0.015)
    assert lost.sum() / (np.diff(lost) == 1).sum() * every_ms == pytest.approx(400, rel=0.15)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.sampled_from(shipped_radios()), st.integers(1, 64), st.integers(0, 2**40), st.booleans())
def test_every_frame_gets_one_report_and_arrives_at_most_once(name, loops, seed, impaired):
    network = load_network(name)
    if impaired:
        network = network.changed(receivers="shared", loss=0.1, delay_ms=500, jitter_ms=50, retries=seed % 3)
    rng = np.random.default_rng(seed)
    times = rng.exponential(rng.choice([0.1, 3, 30]), 300).cumsum()
    frames = [(t, int(rng.integers(loops)), bool(rng.integers(2)), int(rng.integers(1, 117))) for t in times]
    arrived, done = run(network, frames, seed)
    assert sorted(done) == list(range(len(frames)))
    assert network.retries or all(done[token][1] for token in arrived)


def test_every_radio_flooded_at_once_still_gets_its_reports():
    frames = [(10 * step, loop, up, 116) for step in range(30) for loop in range(64) for up in (True, False)]
    _, done = run(load_network("testbed").changed(queue_frames=16, attempts=32), frames)
    assert len(done) == len(frames)
    assert Counter(on_air for _, on_air in done.values())[True] > 0


@pytest.mark.parametrize("retries", [0, 2])
@pytest.mark.parametrize("name", shipped_radios())
def test_compiled_and_plain_give_the_same_arrivals(name, retries):
    network = load_network(name).changed(loss=0.05, burst_share=0.1, jitter_ms=3, retries=retries)
    rng = np.random.default_rng(0)
    times, loops, ones = rng.exponential(3, 1500).cumsum(), rng.integers(5, size=1500), np.ones(1500, int)
    arrived, _ = run(network, [(t, int(loop), True, 25) for t, loop in zip(times, loops, strict=True)], 7)
    _, microseconds, _ = play(network, (times, 0.001 * ones, loops, 25 * ones, 0 * ones), 7)
    compiled = {token: times[token] + took / 1000 for token, took in enumerate(microseconds) if took > 0}
    assert 100 < len(arrived) < 1400
    assert compiled == pytest.approx(arrived, abs=0.0011)
