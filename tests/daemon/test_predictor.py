"""The predictor: its logic on virtual time, and the manual's example in closed loop with real daemons."""

import heapq
import random
import textwrap
import threading
import time

import numpy as np
import pytest

import gotl
from support.daemons import PATIENCE_S
from support.manual import code_blocks

A, GAIN = 1.2, 0.7935
A2, B2 = np.array([[1.1, 0.2], [0.0, 0.9]]), np.array([0.5, 1.0])


def states_under(inputs):
    states = [np.array([1.0, -2.0])]
    for u in inputs:
        states.append(A2 @ states[-1] + B2 * u)
    return states


def closed_loop(
    start_ms, period_ms=10.0, delay_ms=12.0, pause=(0, 0), restart=False, every=1, error_ms=(0, 2)
):
    """Mean square of a plant that ticks each 10 ms from time 0. The controller ticks from `start_ms`."""
    rng, now_ms, x, u, run, step = random.Random(1), 0.0, 0.0, 0.0, 1, 0
    predictor = gotl.Predictor(A, 1, clock=lambda: now_ms / 1000)
    due, latest, squares = [(0.0, "plant", None), (start_ms, "controller", None)], None, []
    heapq.heapify(due)
    while now_ms < 20_000:
        now_ms, what, sent = heapq.heappop(due)
        if what == "arrival":
            latest = sent
        elif what == "controller":
            sample = latest and gotl.Sample(1, *latest[:3], now_ms - latest[3])
            u = -GAIN * predictor.update(sample)[0]
            predictor.advance(u)
            heapq.heappush(due, (now_ms + period_ms, what, None))
        else:
            heapq.heappush(due, (now_ms + 10, what, None))
            if pause[0] <= now_ms < pause[1]:
                x, run, step = (0.0, 2, 0) if restart else (0.0, run, step)
                continue
            x = A * x + u + rng.gauss() if now_ms > start_ms else 0.0
            squares.append(x * x)
            if step % every == 0:
                seems_taken_ms = now_ms - rng.uniform(*error_ms)
                heapq.heappush(due, (now_ms + delay_ms, "arrival", (run, step, [x], seems_taken_ms)))
            step += 1
    return np.mean(squares)


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize(
    "trouble",
    [
        {"start_ms": -995},
        {"start_ms": -5},
        {"start_ms": -60_005},
        {"start_ms": 15},
        {"start_ms": 2005},
        {"start_ms": 5, "pause": (3000, 5000)},
        {"start_ms": 5, "pause": (3000, 5000), "restart": True},
    ],
    ids=str,
)
def test_it_controls_as_well_whoever_starts_first_or_pauses(trouble, every):
    assert closed_loop(**trouble, every=every) < 1.1 * closed_loop(5, every=every)


@pytest.mark.parametrize("period_ms", [9.9, 9.999, 10.001, 10.1])
@pytest.mark.parametrize("delay_ms", [2, 12, 22])
def test_it_holds_the_plant_on_an_unequal_clock(period_ms, delay_ms):
    # Against the worst phase of equal clocks, in which a sample just misses a tick.
    assert closed_loop(5, period_ms, delay_ms) < closed_loop(1, delay_ms=delay_ms)


@pytest.mark.parametrize("error_ms", [(2, 4), (0, 10), (-3, -2)], ids=str)
@pytest.mark.parametrize("start_ms", [-999, -993, -990.5])
def test_ages_that_err_across_a_tick_cost_little(start_ms, error_ms):
    """One step out, this plant diverges."""
    assert closed_loop(start_ms, error_ms=error_ms) < 1.2 * closed_loop(start_ms, error_ms=(0, 0))


def test_it_is_equation_11():
    predictor, states = gotl.Predictor(A2, B2), states_under(inputs := (0.3, -1.0, 2.0, 0.7))
    for u in inputs:
        predictor.advance(u)
    assert predictor.update(gotl.Sample(1, 5, 1, list(states[1]), 0.0)) == pytest.approx(states[4])
    assert predictor.update(gotl.Sample(1, 5, 0, [9.0, 9.0], 0.0)) == pytest.approx(states[4])
    assert list(predictor.update(gotl.Sample(1, 6, 0, [9.0, 9.0], 0.0))) == [9, 9]
    assert predictor.step == 0
    with pytest.raises(ValueError, match="n by n"):
        gotl.Predictor([[1, 2]], 1)


@pytest.mark.parametrize(("age_ms", "steps"), [(0.0, 100), (1000.0, 100), (5.0, 0)])
def test_a_simulation_without_a_clock_goes_by_steps_that_are_possible(age_ms, steps):
    predictor = gotl.Predictor(A, 1)
    for _ in range(100):
        predictor.advance(0)
    assert predictor.update(gotl.Sample(1, 1, 0, [1.0], age_ms)) == pytest.approx(A**steps)


def test_a_shared_counter_stays_exact_though_ages_err():
    rng, now_s = random.Random(0), 0.0
    inputs = [rng.gauss() for _ in range(40)]
    predictor, states = gotl.Predictor(A2, B2, clock=lambda: now_s), states_under(inputs)
    for step, u in enumerate(inputs):
        now_s += 0.01  # each input is applied just before the next sample is taken
        if step >= 2:
            sample = gotl.Sample(1, 1, step - 2, states[step - 2], 30 + rng.uniform(0, 4))
            assert predictor.update(sample) == pytest.approx(states[step])
        predictor.advance(u)


def test_a_missing_component_keeps_its_prediction():
    now_s, inputs = 0.0, (0.3, -1.0, 2.0, 0.7)
    predictor, states = gotl.Predictor(A2, B2, clock=lambda: now_s), states_under(inputs)
    for u in inputs:
        predictor.advance(u)
        now_s += 0.01
    predictor.update(gotl.Sample(1, 1, 0, list(states[0]), 45))
    assert predictor.update(gotl.Sample(1, 1, 2, [None, states[2][1]], 25)) == pytest.approx(states[4])
    assert predictor.update(gotl.Sample(1, 1, 4, [7.0, None], 0)) == pytest.approx([7, states[4][1]])


def test_a_sample_that_is_too_old_to_use_is_reported():
    now_s = 0.0
    predictor = gotl.Predictor(0.5, 1, clock=lambda: now_s)
    for _ in range(2000):
        predictor.advance(0)
        now_s += 0.01
    with pytest.warns(RuntimeWarning, match="1024 steps"):
        predictor.update(gotl.Sample(1, 1, 0, [1.0], 15_000))
    assert predictor.update(gotl.Sample(1, 1, 1, [3.0], 0)) == [3]


def test_the_manuals_controller_holds_a_plant_that_starts_after_it(rig, monkeypatch):
    receiver, sensor = rig.pair()
    (rig.folder / "receiver.sock").symlink_to(receiver.socket)
    monkeypatch.chdir(rig.folder)
    [example] = [block for block in code_blocks("reference/apps.md", "python") if "Predictor" in block]
    controller = example[example.index("with gotl.Receiver") :].replace("range(100)", "periods()")
    names, states, period_s = {"gotl": gotl, "u": 0.0}, [0.0], 0.02
    ticked = threading.Semaphore(0)

    def periods():
        for tick in range(140):
            yield
            if tick >= 40:
                ticked.release()
            time.sleep(period_s)

    def plant():  # half a period after the controller, even on a machine that stalls
        rng = random.Random(0)
        with gotl.Sensor(sensor.socket, timeout_s=PATIENCE_S) as app:
            while len(states) <= 100 and ticked.acquire(timeout=PATIENCE_S):
                time.sleep(period_s / 2)
                states.append(A * states[-1] + names["u"] + rng.gauss())
                app.send(states[-1])

    thread = threading.Thread(target=plant)
    thread.start()
    exec(textwrap.dedent(controller), names | {"periods": periods}, names)
    thread.join()
    assert len(states) == 101
    assert np.mean(np.square(states)) < 30  # a predictor that is 40 steps out diverges
    assert names["predictor"].step == pytest.approx(99, abs=2)
