"""The guard's promises and the waiting slot, on virtual time."""

import math

import pytest

from gotl_protocol.admission import loop as core
from gotl_protocol.admission.guard import Guard, rate_cap_hz
from gotl_protocol.decision import OUT_OF_RANGE, REASONS, Decision
from gotl_protocol.policies.base import decide_safely
from gotl_protocol.window import on_ack

DROP, ADMIT = Decision(False), Decision(True)


def offer(loop, x, decision, now_ms):
    core.take_sample(loop, [x], 1, now_ms)
    admitted, reason = core.settle(loop, decision, now_ms)
    return admitted, REASONS[reason]


def stream(loop, values, decision, period_ms=5.0):
    """Offer `values` on a perfect link."""
    answers = []
    for tick, x in enumerate(values):
        answers.append(offer(loop, x, decision, tick * period_ms))
        kind, seq, ask = core.next_frame(loop, tick * period_ms)
        if kind and ask:
            on_ack(loop.window, seq, 2**32 - 1, tick * period_ms + 1)
    return answers


def limited(**settings):
    guard = Guard(limit_count=1, **settings)
    guard.low[0], guard.high[0] = -1.0, 1.0
    return core.Loop(guard=guard)


def test_a_policy_that_drops_everything_is_overruled_every_twenty_steps():
    answers = stream(core.Loop(), [0.0] * 61, DROP)
    assert [tick for tick, (admitted, _) in enumerate(answers) if admitted] == [0, 20, 40, 60]
    assert answers[20] == (True, "max_silence")


def test_limits_and_range_overrule_the_policy():
    assert stream(limited(), [0.0, 0.5, 1.5, -1.5], DROP)[1:] == [(False, "policy"), *[(True, "limits")] * 2]
    assert stream(core.Loop(), [0.0, 0.0], Decision(False, reason=OUT_OF_RANGE))[1] == (True, "out_of_range")


def test_the_rate_cap_outranks_the_limits_and_gives_the_rate_that_was_set():
    answers = stream(limited(max_rate_hz=8.0), [5.0] * 1000, DROP, period_ms=100.0)
    assert set(answers) == {(True, "limits"), (False, "max_rate")}
    assert sum(admitted for admitted, _ in answers) == pytest.approx(800, abs=4)


def test_the_cap_tightens_with_loss_but_never_closes():
    caps = [rate_cap_hz(Guard(), loss) for loss in (0.0, 0.1, 0.3, 0.5, 1.0)]
    assert caps == sorted(caps, reverse=True)
    assert caps[0] > 1e6 and caps[3:] == [25, 8]


def test_without_the_guard_the_policy_alone_decides():
    assert set(stream(limited(enabled=False), [9.0] * 50, DROP)) == {(False, "policy")}


@pytest.mark.parametrize("answer", [lambda: 1 / 0, lambda: None, lambda: Decision(True, delay_ms=math.nan)])
def test_a_plain_rule_decides_for_a_policy_that_fails(answer):
    class Broken:
        def decide(self, loop, now_ms):
            return answer()

    loop = core.Loop()
    stream(loop, [0.0, 0.1] * 10, ADMIT)
    outcomes = []
    for now_ms, x in ((100.0, 0.0), (105.0, 50.0)):
        core.take_sample(loop, [x], 1, now_ms)
        decision, error = decide_safely(Broken(), loop, now_ms)
        assert error is not None
        admitted, reason = core.settle(loop, decision, now_ms)
        outcomes.append((admitted, REASONS[reason]))
    assert outcomes == [(False, "fallback"), (True, "fallback")]


def test_a_newer_sample_replaces_the_one_that_waits_for_the_radio():
    loop = core.Loop(hold=True)
    offer(loop, 1.0, ADMIT, 0.0)
    assert core.next_frame(loop, 0.0)[0] == core.SAMPLE
    offer(loop, 2.0, ADMIT, 10.0)
    assert core.next_frame(loop, 10.0)[0] == core.NO_FRAME
    assert offer(loop, 3.0, DROP, 20.0) == (True, "replace")
    core.on_done(loop, True, 25.0)
    assert core.next_frame(loop, 25.0)[0] == core.SAMPLE
    assert (loop.signal.components[0].sent, loop.replaced) == (3.0, 1)


def test_a_policy_chooses_when_in_the_tick_to_send():
    loop = core.Loop()
    stream(loop, [0.0, 0.0], ADMIT, period_ms=10.0)
    offer(loop, 1.0, Decision(True, delay_ms=4.0), 20.0)
    assert core.next_frame(loop, 20.0)[0] == core.NO_FRAME
    assert core.next_deadline_ms(loop) == 24.0
    assert core.next_frame(loop, 24.0)[0] == core.SAMPLE


def test_the_resting_value_is_repeated_until_it_is_confirmed():
    loop = core.Loop()
    assert stream(loop, [0.0, 7.0], DROP)[1] == (False, "policy")
    for now_ms in (200.0, 400.0):
        assert core.next_deadline_ms(loop) == now_ms
        kind, seq, ask = core.next_frame(loop, now_ms)
        assert (kind, ask, loop.signal.components[0].sent) == (core.REPEAT, True, 7.0)
    on_ack(loop.window, seq, 0, 410.0)
    assert core.next_frame(loop, 600.0)[0] == core.KEEPALIVE


def test_bitmaps_cover_every_frame_though_the_policy_never_asks():
    loop = core.Loop()
    stream(loop, [0.0] * 481, ADMIT)
    assert (sum(loop.window.asked) <= 11, loop.window.delivered) == (True, 481)
