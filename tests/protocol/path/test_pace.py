"""Congestion control in plain Python. tests/models/sim/test_links.py has the closed loops."""

import random

import pytest

from gotl.policies import load_policy
from gotl_protocol.admission.loop import Loop
from gotl_protocol.path.delay import BARE_BYTES, Delay, measure
from gotl_protocol.path.flight import FRAMES
from gotl_protocol.path.path import FREE
from support.core import Core

DEFAULT = load_policy("default").make()


def noise(count):
    chance = random.Random(1)
    return [chance.gauss(0, 1) for _ in range(count)]


def ranked(**options):
    return Core(Loop(restates=True, ranked=True), **options)


@pytest.mark.parametrize("contended", [False, True])
@pytest.mark.parametrize("blackout_s", [1, 20, 60])
def test_the_earlier_rate_is_back_within_a_second_of_a_blackout(blackout_s, contended):
    core = Core(contended=contended)
    core.stream(noise(200), period_ms=10.0)
    core.delay = lambda seq: None
    core.stream(noise(100 * blackout_s), period_ms=10.0)
    assert len(core.frames_since(core.now_ms - 500)) <= (50 if blackout_s == 1 else 6)
    core.delay = lambda seq: 1.0
    core.stream(noise(100), period_ms=10.0)
    began_ms = core.now_ms
    core.stream(noise(100), period_ms=10.0)
    assert len(core.frames_since(began_ms)) == 100


@pytest.mark.parametrize("period_ms", [0.1, 1.0, 10.0])
@pytest.mark.parametrize("pause_ms", [20, 60, 200])
def test_a_host_that_pauses_is_not_taken_for_a_slow_link(pause_ms, period_ms):
    core = ranked(delay_ms=0.1)
    core.stream(noise(300), DEFAULT, period_ms)
    for _ in range(3):
        until_ms = core.now_ms + pause_ms
        core.delay = lambda seq, until_ms=until_ms: max(until_ms - core.now_ms, 0.0) + 0.1
        core.stream(noise(int((pause_ms + 15) / period_ms)), DEFAULT, period_ms)
    core.stream(noise(int(50 / period_ms)), DEFAULT, period_ms)
    began_ms = core.now_ms
    core.stream(noise(300), DEFAULT, period_ms)
    assert len(core.frames_since(began_ms)) == 300


@pytest.mark.parametrize(
    ("delay_ms", "jitter_ms", "loss"), [(300, 0, 0), (10, 2, 0.3), (8, 15, 0.15), (1, 0, 0.3)]
)
def test_distance_jitter_and_random_loss_are_not_congestion(delay_ms, jitter_ms, loss):
    core, chance = ranked(delay_ms=delay_ms), random.Random(4)

    def delay(seq):
        core.back_ms = delay_ms + jitter_ms * chance.random() if chance.random() >= loss else 1e9
        return delay_ms + jitter_ms * chance.random() if chance.random() >= loss else None

    core.delay = delay
    core.stream(noise(2000), DEFAULT, 20.0)
    assert len({samples[0][0] for *_, samples in core.frames if samples}) >= 1980
    assert not core.path.contended


def queue_of_others(core, wait_ms, for_ms):
    """Another flow's burst fills the buffer of a fast line, and keeps it full for a time."""
    until_ms = core.now_ms + for_ms
    core.delay = lambda seq: 5.0 + min(max(until_ms + wait_ms - core.now_ms, 0.0), wait_ms)


@pytest.mark.parametrize("period_ms", [5.0, 20.0, 250.0])
@pytest.mark.parametrize(("wait_ms", "for_ms"), [(80, 300), (400, 600)])
def test_once_another_flows_burst_has_passed_nothing_is_withheld(wait_ms, for_ms, period_ms):
    core = ranked(delay_ms=5.0)
    for _ in range(3):
        core.stream(noise(int(1000 / period_ms)), DEFAULT, period_ms)
        queue_of_others(core, wait_ms, for_ms)
        core.stream(noise(int((for_ms + wait_ms + 500) / period_ms)), DEFAULT, period_ms)
    began_ms = core.now_ms
    core.stream(noise(100), DEFAULT, 5.0)
    assert len(core.frames_since(began_ms)) == 100


def test_a_long_frame_does_not_hide_the_queue_that_it_waited_in():
    delay = Delay()
    measure(delay, 0.0, 10.0, 60, 0.03)
    measure(delay, 100.0, 910.0, 60, 0.03)
    measure(delay, 150.0, 985.0, 1200, 0.03)
    assert delay.wait_ms == pytest.approx(750, abs=5)


@pytest.mark.parametrize("bucket_bytes", [500, 10_000])
def test_behind_a_policer_it_sends_about_what_passes_and_all_again_when_that_has_gone(bucket_bytes):
    core, bucket, passed = ranked(delay_ms=10.0), [bucket_bytes, 0.0], []

    def police(seq):
        tokens = min(bucket[0] + 4.0 * (core.now_ms - bucket[1]), bucket_bytes)
        size_bytes = max(core.path.flight.size_bytes[seq % FRAMES], BARE_BYTES)
        passed.append(tokens >= size_bytes)
        bucket[:] = tokens - size_bytes * passed[-1], core.now_ms
        return 10.0 if passed[-1] else None

    core.delay = police
    core.stream(noise(1000), DEFAULT, 5.0)
    passed.clear()
    began_bytes = core.path.flight.delivered_bytes
    core.stream(noise(3000), DEFAULT, 5.0)
    assert sum(passed) > 0.85 * len(passed)
    assert core.path.flight.delivered_bytes - began_bytes > 0.9 * 4.0 * 15_000
    core.delay = lambda seq: 10.0
    core.stream(noise(600), DEFAULT, 5.0)
    began_ms = core.now_ms
    core.stream(noise(100), DEFAULT, 5.0)
    assert len(core.frames_since(began_ms)) == 100


def test_a_budget_raises_the_price_and_the_samples_that_go_are_the_large_ones():
    core = ranked()
    core.path.budget.bytes_per_ms = 1.0
    values = noise(3000)
    core.stream(values, DEFAULT, 10.0)
    assert core.path.price > FREE
    assert core.path.budget.used_bytes == pytest.approx(30_000, rel=0.1)
    assert core.path.budget.used_bytes <= 30_000 + 1500
    sizes = [abs(x) for *_, (x,) in core.arrivals]
    assert sum(sizes) / len(sizes) > 1.5 * sum(map(abs, values)) / len(values)


def test_a_steady_stream_asks_for_a_report_on_about_one_frame_in_five():
    core = ranked(delay_ms=10.0)
    core.stream(noise(1000), DEFAULT, 20.0)
    assert sum(ask for _, ask, _ in core.frames) == pytest.approx(len(core.frames) / 5, rel=0.1)
