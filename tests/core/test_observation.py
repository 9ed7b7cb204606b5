import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gotl_protocol.admission import loop as core
from gotl_protocol.decision import Decision
from gotl_protocol.policies.observation.extended import EXTENDED_INPUTS, observe_extended


def observe(samples, **goal):
    loop, rows = core.Loop(**goal), []
    for tick, x in enumerate(samples):
        core.take_sample(loop, x, len(x), 10.0 * tick)
        rows.append([0.0] * EXTENDED_INPUTS)
        observe_extended(loop, 10.0 * tick, rows[-1])
        core.settle(loop, Decision(tick % 3 == 0), 10.0 * tick)
        core.next_frame(loop, 10.0 * tick)
    return loop, rows


def noise(count, seed=1):
    rng = random.Random(seed)
    return [rng.gauss(0, 1) for _ in range(count)]


@pytest.mark.parametrize("units", [(1e-3, 1e-3), (1e3, 1e3), (-1.0, -1.0), (1e-6, 1e6)])
def test_the_network_sees_the_same_in_any_units(units):
    samples = list(zip(noise(300), noise(300, seed=2), strict=True))
    scaled = [[x * units[0], y * units[1]] for x, y in samples]
    for plain, other in zip(observe(samples)[1][2:], observe(scaled)[1][2:], strict=True):
        assert other == pytest.approx(plain, abs=1e-9)


def test_an_untold_set_point_is_found_and_followed():
    loop, _ = observe([[100 + x] for x in noise(500)] + [[-40 + x] for x in noise(200)])
    part = loop.signal.components[0]
    assert part.x - part.level == pytest.approx(-40, abs=1)


@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_the_scale_follows_a_signal_that_changes_size(factor):
    usual = observe([[x] for x in noise(600)])[0].signal.components[0].scale
    changed, _ = observe([[x] for x in noise(300)] + [[x * factor] for x in noise(900, seed=2)])
    assert 0.5 < changed.signal.components[0].scale / (usual * factor) < 2


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=40), st.booleans())
def test_any_finite_signal_gives_small_finite_inputs(values, monitor):
    _, rows = observe([[x] for x in values], monitor=monitor)
    assert all(math.isfinite(value) and abs(value) < 10 for row in rows for value in row)
