"""Congestion control in plain Python. tests/models/sim/test_links.py has the closed loops."""

import random

import pytest

from gotl.policies import load_policy
from gotl_protocol.admission.loop import Loop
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
