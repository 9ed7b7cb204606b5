"""The guard's promises and the waiting slot, on virtual time."""

import copy
import math
import random

import pytest

from gotl.policies import load_policy
from gotl_protocol.admission.guard import NEVER, Guard
from gotl_protocol.admission.loop import Loop, take_sample
from gotl_protocol.decision import OUT_OF_RANGE, POLICY, Decision
from gotl_protocol.path.path import least_heartbeat_ms, on_done
from gotl_protocol.path.pricing import admit, resend, wave_through
from gotl_protocol.path.radio import crowd_cap_hz
from gotl_protocol.policies.base import decide_safely
from support.core import ADMIT, DROP, Core

DEFAULT = load_policy("default").make()


def limited(ranked=False, **settings):
    guard = Guard(limit_count=1, **settings)
    guard.low[0], guard.high[0] = -1.0, 1.0
    return Core(Loop(restates=True, ranked=ranked, guard=guard))


def monitor(**options):
    return Loop(monitor=True, guard=Guard(max_silence=NEVER), **options)


def test_a_policy_that_drops_everything_is_overruled_every_twenty_steps():
    answers = Core().stream([0.0] * 61, DROP)
    assert [tick for tick, (admitted, _) in enumerate(answers) if admitted] == [0, 20, 40, 60]
    assert answers[20] == (True, "max_silence")


def test_limits_and_range_overrule_the_policy():
    assert limited().stream([0.0, 0.5, 1.5, -1.5], DROP)[1:] == [(False, "policy"), *[(True, "limits")] * 2]
    assert Core().stream([0.0, 0.0], Decision(False, reason=OUT_OF_RANGE))[1] == (True, "out_of_range")


def test_the_rate_cap_outranks_the_limits_and_gives_the_rate_that_was_set():
    answers = limited(max_rate_hz=8.0).stream([5.0] * 1000, DROP, period_ms=100.0)
    assert set(answers) == {(True, "limits"), (False, "max_rate")}
    assert sum(admitted for admitted, _ in answers) == pytest.approx(800, abs=4)


def test_under_a_cap_noise_leaves_room_for_what_is_beyond_the_limits():
    core, noise = limited(ranked=True, max_rate_hz=5.0), random.Random(1)
    core.stream([9.0 if tick % 100 == 57 else noise.gauss(0, 0.1) for tick in range(1300)], DEFAULT, 10.0)
    assert [x for *_, x in core.arrivals].count([9.0]) == 13
    assert len(core.arrivals) <= 5 * 13 + 3


def test_the_cap_binds_repeats_and_heartbeats_on_a_dead_link():
    core = limited(max_rate_hz=4.0)
    core.path.budget.frames_per_ms = 4 / 1000
    core.path.heartbeat_ms = max(20.0, least_heartbeat_ms(core.path))
    core.delay = lambda seq: None
    core.stream([5.0] * 1000, period_ms=10.0)
    assert len(core.frames_since(5000)) <= 4 * 5 + 3


def test_a_radios_cap_tightens_with_loss_but_never_closes():
    caps = [crowd_cap_hz(loss) for loss in (0.0, 0.1, 0.3, 0.5, 1.0)]
    assert caps == sorted(caps, reverse=True)
    assert caps[0] > 1e6 and caps[3:] == [25, 8]


def test_without_the_guard_the_policy_alone_decides():
    assert set(limited(enabled=False).stream([9.0] * 50, DROP)) == {(False, "policy")}


@pytest.mark.parametrize("answer", [lambda: 1 / 0, lambda: None, lambda: Decision(True, delay_ms=math.nan)])
def test_a_plain_rule_decides_for_a_policy_that_fails(answer):
    class Broken:
        def decide(self, loop, now_ms):
            return answer()

    class Caught:
        def decide(self, loop, now_ms):
            decision, error = decide_safely(Broken(), loop, now_ms)
            assert error is not None
            return decision

    core = Core()
    core.stream([0.0, 0.1] * 10)
    assert core.stream([0.0, 50.0], Caught()) == [(False, "fallback"), (True, "fallback")]


def test_a_newer_sample_replaces_the_one_that_waits_for_the_radio():
    core = Core(contended=True)
    core.path.radio.hold = True
    core.stream([1.0, 2.0], period_ms=10.0)
    assert core.offer(3.0, DROP) == (True, "replace")
    on_done(core.path, 0, True, core.now_ms)
    core.poll()
    assert ([samples for *_, samples in core.frames], core.loop.replaced) == ([{0: [1.0]}, {0: [3.0]}], 1)
    resend(core.packer, core.loops, 0, core.now_ms)
    assert (core.offer(4.0, DROP), core.loop.replaced) == ((True, "replace"), 1)


def test_a_policy_chooses_when_in_the_tick_to_send():
    core = Core()
    core.stream([0.0, 0.0], period_ms=10.0)
    core.stream([1.0], Decision(True, delay_ms=4.0))
    assert core.frames[-1][::2] == (24.0, {0: [1.0]})


def test_the_resting_value_is_repeated_until_it_is_confirmed_and_then_no_more():
    core = Core()
    assert core.stream([0.0, 7.0], DROP)[1] == (False, "policy")
    core.delay = lambda seq: None
    core.run(1000)
    assert sum(samples == {0: [7.0]} for *_, samples in core.frames) > 2
    core.delay = lambda seq: 1.0
    core.run(3000)
    assert core.arrivals[-1][3] == [7.0]
    assert {bool(samples) for *_, samples in core.frames_since(2000)} == {False}


@pytest.mark.parametrize("contended", [False, True])
def test_a_lost_change_is_repaired_whatever_the_heartbeat(contended):
    core = Core(monitor(), delay_ms=0.8, heartbeat_ms=60_000.0, contended=contended)
    deadband = load_policy("deadband,level=0.5,heartbeat=100000").make()
    core.stream([0.0] * 50, deadband, 100.0)
    lost = core.path.flight.next_seq
    core.delay = lambda seq: None if seq == lost else 0.8
    core.stream([1.0] * 10, deadband, 100.0)
    at_ms, *_, x = core.arrivals[-1]
    assert x == [1.0] and at_ms - 5000 < 50


def test_bitmaps_cover_every_frame_though_the_policy_never_asks():
    core = Core(contended=True)
    core.stream([0.0] * 481)
    assert (sum(ask for _, ask, _ in core.frames) <= 21, core.loop.window.delivered) == (True, 481)


def test_an_idle_link_carries_every_spike_and_asks_no_model():
    class Unwanted:
        def decide(self, loop, now_ms):
            raise AssertionError

    core, noise = Core(monitor(ranked=True), delay_ms=20.0), random.Random(1)
    values = [noise.gauss(0, 1) + 10 * (tick % 37 == 0) for tick in range(2000)]
    core.stream(values, Unwanted(), 10.0)
    core.run(30)
    assert [x for *_, (x,) in core.arrivals] == values


def test_a_constant_is_sent_until_it_is_confirmed():
    core = Core(monitor(ranked=True), delay_ms=20.0)
    assert set(core.stream([4.0] * 1000, DEFAULT, 10.0)[1:]) == {(False, "unchanged")}
    assert len(core.arrivals) == 1


@pytest.mark.parametrize("contended", [False, True])
@pytest.mark.parametrize(("before", "after"), [([0.8, 0.3], [0.0, 0.0]), ([1.0], [0.0]), ([0.0], [1.0])])
def test_a_step_goes_at_once_whichever_way_it_steps(before, after, contended):
    core, chance = Core(Loop(restates=True, ranked=True), contended=contended), random.Random(2)
    core.delay = lambda seq: 5.0 if chance.random() > 0.1 else None
    for _ in range(10):
        core.stream([before] * 43, DEFAULT, 50.0)
        assert core.offer(after, DEFAULT)[0] and core.frames[-1][::2] == (core.now_ms, {0: after})
        core.stream([after] * 30, DEFAULT, 50.0)


def test_errors_grow_evenly_in_tolerances_and_by_priority():
    tolerances, priorities = [0.01, 1.0, 100.0, 1.0] * 10, [1, 1, 1, 9] * 10
    core = Core(*(monitor(ranked=True, log_priority=math.log(priority)) for priority in priorities))
    core.path.budget.bytes_per_ms = 4.0
    for loop, tolerance in zip(core.loops, tolerances, strict=True):
        loop.signal.components[0].tolerance = tolerance
    noise, walks, squares = random.Random(3), [0.0] * 40, [0.0] * 4
    for tick in range(700):
        for index in range(40):
            walks[index] += noise.gauss(0, tolerances[index] * (1 + index % 2))
            core.offer(walks[index], index=index, poll=False)
        core.poll()
        core.run(20)
        for index, loop in enumerate(core.loops):
            squares[index % 4] += (tick > 100) * (
                (walks[index] - loop.signal.components[0].mirror) / tolerances[index]
            ) ** 2
    slow, fast, large, preferred = (math.sqrt(total / 6000) for total in squares)
    assert slow > 1 and [fast, large] == pytest.approx([slow, slow], rel=0.2)
    assert preferred < 0.45 * fast


def test_an_admitted_sample_that_is_alone_on_an_idle_link_leaves_at_once():
    core = Core(delay_ms=0.1)
    for step in range(100):
        core.offer(float(step), ADMIT)
    assert [samples for *_, samples in core.frames] == [{0: [float(step)]} for step in range(100)]


@pytest.mark.parametrize("contended", [False, True])
def test_on_a_radio_a_monitors_step_goes_twice_and_then_no_more(contended):
    core = Core(monitor(ranked=True), delay_ms=4.0, heartbeat_ms=60_000.0, contended=contended)
    core.stream([0.0] * 100, DEFAULT, 10.0)
    lost = core.path.flight.next_seq
    core.delay = lambda seq: None if seq == lost else 4.0
    answers = core.stream([1.0] * 50, DEFAULT, 10.0)
    assert answers[1] == ((True, "step") if contended else (False, "unchanged"))
    assert [values for _, _, values in core.frames_since(1000) if values] == [{0: [1.0]}] * 2
    assert (core.arrivals[-1][0] < 1015) == contended


@pytest.mark.parametrize("seed", range(6))
def test_the_short_way_on_a_free_link_ends_where_the_long_way_does(seed):
    rng = random.Random(seed)
    loop = monitor(ranked=True) if seed % 2 else Loop(restates=True, ranked=True)
    loop.log_priority, loop.signal.components[0].tolerance = rng.uniform(-3, 3), seed // 2 * 0.3
    core, x, waved = Core(loop), 0.0, 0
    core.delay = lambda seq: None if rng.random() < 0.1 else 1.0
    for _ in range(60):
        x += rng.choice([0.0, rng.gauss(), 50.0])
        short = path, packer, loops = copy.deepcopy((core.path, core.packer, core.loops))
        take_sample(loops[0], [x], 1, loop.signal.step + 1, core.now_ms)
        take_sample(loop, [x], 1, loop.signal.step + 1, core.now_ms)
        reason = admit(core.path, core.packer, core.loops, 0, ADMIT, core.now_ms)
        if wave_through(path, packer, loops, 0, core.now_ms):
            assert (reason, short) == (POLICY, (core.path, core.packer, core.loops))
            waved += 1
        if rng.random() < 0.8:
            core.poll()
            core.run(rng.choice([5.0, 40.0]))
    assert 15 < waved < 60
