import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gotl_protocol.admission.loop import Loop
from gotl_protocol.decision import Decision
from gotl_protocol.policies.observation.ranked import INPUT_NAMES, RANKED_INPUTS, observe_ranked
from support.core import Core


class Observer:
    """Admits every third sample."""

    def __init__(self):
        self.rows = []

    def decide(self, loop, now_ms):
        self.rows.append([0.0] * RANKED_INPUTS)
        observe_ranked(loop, now_ms, self.rows[-1])
        return Decision(True, worth=1.0 if loop.signal.tick % 3 == 0 else -1.0)


def observe(samples, **goal):
    core, observer = Core(Loop(ranked=True, restates=True, **goal), contended=True), Observer()
    core.stream(map(list, samples), observer, 10.0)
    return core.loop, observer.rows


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


@pytest.mark.parametrize(("at", "wild"), [(0, 65535.0), (0, 3.4e38), (300, 65535.0), (300, 3.4e38)])
@pytest.mark.parametrize("readings", [1, 3])
def test_a_wild_reading_has_no_lasting_effect(at, wild, readings):
    values = noise(at + 120)
    usual, spoilt = (
        observe([[x] for x in each])[0].signal.components[0]
        for each in (values, values[:at] + [wild] * readings + values[at + readings :])
    )
    for name in ("scale", "mean_move", "spread"):
        assert getattr(spoilt, name) == pytest.approx(getattr(usual, name), rel=0.5), name
    assert spoilt.level == pytest.approx(usual.level, abs=0.5)


@pytest.mark.parametrize(("holds", "low", "high"), [(True, -2.0, -1.0), (False, -0.4, 0.4)])
def test_it_is_seen_whether_the_controller_holds_its_last_sample(holds, low, high):
    class Rarely(Observer):
        def decide(self, loop, now_ms):
            super().decide(loop, now_ms)
            return Decision(True, worth=1.0 if loop.signal.tick % 6 == 0 else -1.0)

    core, observer, x, held, taken = (
        Core(Loop(ranked=True, restates=True), contended=True),
        Rarely(),
        0.0,
        0.0,
        0,
    )
    for w in noise(2000):
        fresh = len(core.arrivals) > taken
        taken, held = len(core.arrivals), core.arrivals[-1][3][0] if fresh else held
        x += w - (0.25 * held if holds else held * fresh)
        core.stream([x], observer, 10.0)
    assert low < observer.rows[-1][INPUT_NAMES.index("pull")] < high


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=40), st.booleans())
def test_any_finite_signal_gives_small_finite_inputs(values, monitor):
    _, rows = observe([[x] for x in values], monitor=monitor)
    assert all(math.isfinite(value) and abs(value) < 10 for row in rows for value in row)
