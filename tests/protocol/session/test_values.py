"""What arrives, and what it costs."""

import math
import random
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gotl_protocol.codecs.floats import FLOAT32
from gotl_protocol.codecs.log import LogCodec
from gotl_protocol.session.samples import SampleError
from gotl_protocol.session.session import LinkTraits
from gotl_protocol.wire.messages import MAX_LOOPS
from support.endpoints import World, default_policy

NUMBERS = (
    st.floats(allow_nan=False, allow_infinity=False)
    | st.floats(width=32, allow_nan=False, allow_infinity=False)
    | st.integers(-(2**63), 2**64 - 1)
    | st.decimals(-1000, 1000, places=3).map(float)
)
JSON = st.recursive(
    NUMBERS | st.booleans() | st.none() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=4), inner, max_size=4),
    max_leaves=12,
)


def frame_bytes(world, gateway, samples, **fields):
    """The size of the last frame, once both ends know the loops. A sample is a dict from loop to x."""
    for sample in samples:
        for loop, x in sample.items():
            gateway.offer(loop, poll=False, x=x, **fields)
        gateway.poll()
        size = len(gateway.sent[-1][1])
        world.run(20)
    return size


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(JSON, min_size=1, max_size=6))
def test_any_values_arrive_equal_and_of_the_same_type(values):
    world = World()
    gateway = world.connected()
    for value in values:
        gateway.offer("v", value=value)
        world.run(12)
    assert world.hub.values("v") == values
    assert repr(world.hub.values("v")[0]) == repr(values[0])


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.lists(NUMBERS | st.none(), min_size=3, max_size=3), min_size=4, max_size=10))
def test_numbers_arrive_bit_for_bit_beside_missing_ones(samples):
    samples += [[0.0, -0.0, 5e-324], [0.0, 0.0, 1.7e308], [-0.0, -0.0, 2**53 + 1], [0.0, 0.0, 2**53 + 2]]
    world = World()
    gateway = world.connected(loops=[1])
    for x in samples:
        gateway.offer(x=x)
        world.run(12)

    def bits(x):
        return [each if each is None or abs(each) >= 2**53 else struct.pack("d", each) for each in x]

    assert list(map(bits, world.hub.values())) == list(map(bits, samples))


def test_a_lone_scalar_takes_25_bytes_and_each_one_beside_it_under_9():
    world, draw = World(), random.Random(1).random
    gateway = world.connected()
    assert frame_bytes(world, gateway, ({0: draw()} for _ in range(20))) == 25
    many = frame_bytes(world, gateway, ({loop: draw() for loop in range(1, 102)} for _ in range(20)))
    assert 25 + 8 * 100 < many < 25 + 9 * 100


@pytest.mark.parametrize(
    ("make", "most_bytes"),
    [
        (lambda draw: round(100 * draw(), 1), 3),
        (lambda draw: int(100 * draw()), 2.3),
        (lambda draw: FLOAT32.apply([draw()])[0], 4.8),
        (lambda draw: 0.1234567890123, 0.15),
    ],
    ids=["decimal", "integer", "float32", "unchanged"],
)
def test_short_numbers_are_spared_eight_bytes(make, most_bytes):
    world, draw = World(), random.Random(1).random
    size = frame_bytes(world, world.connected(), ({1: [make(draw) for _ in range(100)]} for _ in range(20)))
    assert size - 18 < 100 * most_bytes


@pytest.mark.parametrize("codec", [FLOAT32, LogCodec(12)], ids=lambda codec: codec.name)
def test_a_codec_rounds_at_the_sensor_alone(codec):
    world, draw = World(), random.Random(1).random
    samples = [[draw() - 0.5 for _ in range(40)] for _ in range(10)]
    size = frame_bytes(world, world.connected(settings={"codec": codec}), ({1: x} for x in samples))
    assert world.hub.values() == [list(codec.apply(x)) for x in samples]
    assert size < 20 + 40 * (codec.log_bits or 36) / 8


@pytest.mark.parametrize("seed", range(6))
def test_no_loss_reordering_or_restart_takes_a_copy_outside_its_tolerance(seed):
    world, rng = World(seed), random.Random(seed)
    gateway = world.connected(policy=default_policy())
    world.lose(0.3, jitter_ms=60)
    tolerance = {"pose": 0.01, "pose.z": 0.5, "count": 3}
    value, sent, hubs = {"pose": {"x": 0.0, "z": 1e6}, "count": 0, "exact": 0.0}, {}, [world.hub]
    for step in range(500):
        jump = 10.0 ** rng.randint(-3, 14) if rng.random() < 0.02 else 0.02
        pose = {name: each + rng.gauss(0, jump) for name, each in value["pose"].items()}
        sent[step] = value = {
            "pose": pose,
            "count": step**2,
            "exact": rng.choice([value["exact"], rng.random()]),
        }
        gateway.offer("v", value=value, tolerance=tolerance)
        if step == 250:
            hubs.append(world.restart_hub())
        world.run(20)
    world.run(3000)
    arrivals = [arrival for hub in hubs for arrival in hub.arrivals]
    assert len(arrivals) > 100 and world.hub.steps("v")[-1] == 499
    for arrival in arrivals:
        got, true = arrival.value, sent[arrival.step]
        assert abs(got["pose"]["x"] - true["pose"]["x"]) <= 0.01
        assert abs(got["pose"]["z"] - true["pose"]["z"]) <= 0.5
        assert type(got["count"]) is int and abs(got["count"] - true["count"]) <= 3
        assert got["exact"] == true["exact"]


def test_a_sample_is_withheld_only_within_the_tolerance_and_an_ignored_field_rides_along():
    world = World()
    gateway = world.connected(policy=default_policy())
    for step in range(300):
        value = {"level": step / 100, "header": {"stamp": f"t{step}", "seq": step}}
        gateway.offer("tank", value=value, tolerance=0.25, ignore=["header"])
        world.run(20)
        assert abs(world.hub.values("tank")[-1]["level"] - step / 100) <= 0.25
    assert len(world.hub.arrivals) < 12
    assert all(a.value["header"] == {"stamp": f"t{a.step}", "seq": a.step} for a in world.hub.arrivals)


def test_an_integer_that_turns_out_to_be_a_fraction_keeps_its_tolerance():
    world = World()
    gateway = world.connected(policy=default_policy())
    for value in (20, 21, 21.4, 22, 22.4):
        gateway.offer("t", value=value, tolerance=0.1)
        world.run(20)
        assert world.hub.values("t")[-1] == pytest.approx(value, abs=0.1)


def test_resting_loops_cost_nothing_beside_the_heartbeat():
    world = World()
    gateway = world.connected(policy=default_policy(), heartbeat_ms=25_000)
    for second in range(130):
        if second == 30:
            began_ms = world.now_ms
        for tag in range(30):
            gateway.offer(f"tag/{tag}", poll=False, value=tag / 7)
        gateway.poll()
        world.run(1000)
    frames = [frame for end in (gateway, world.hub) for at_ms, frame in end.sent if at_ms > began_ms]
    assert 0 < sum(len(frame) + 28 for frame in frames) * 36 < 20_000
    assert len(world.hub.arrivals) == 30 and world.hub.cause("tag/3", "gw") is None


def test_each_third_heartbeat_of_a_fast_loop_at_rest_draws_a_report():
    world = World()
    gateway = world.connected(policy=default_policy())
    for _ in range(800):
        gateway.offer("t", value=1.5)
        world.run(10)
    beats, reports = (sum(at_ms > 2100 for at_ms, _ in end.sent) for end in (gateway, world.hub))
    assert beats == pytest.approx(30, abs=1) and reports == pytest.approx(10, abs=1)


def test_a_reading_a_minute_needs_no_settings_to_be_cheap():
    world = World()
    gateway = world.connected(policy=default_policy())
    for minute in range(8):
        if minute == 4:
            began_ms = world.now_ms
        gateway.offer("t", value=minute / 3)
        world.run(60_000)
    frames = [frame for end in (gateway, world.hub) for at_ms, frame in end.sent if at_ms > began_ms]
    assert sum(len(frame) + 28 for frame in frames) * 360 < 320_000  # a day's
    assert [cause for _, _, cause in world.hub.changes] == [None]


@pytest.mark.parametrize(("period_ms", "field"), [(500, "value"), (1000, "value"), (1000, "x")])
def test_a_broken_link_shows_within_a_few_periods_however_long_a_value_has_rested(period_ms, field):
    world = World()
    gateway = world.connected(policy=default_policy())
    for value in [0] * 70:
        gateway.offer(1, **{field: value})
        world.run(period_ms)
    world.lose(1.0)
    assert world.hub.cause() is None
    world.run(6.5 * period_ms)
    assert world.hub.cause() == "link"


@pytest.mark.parametrize("max_frame_bytes", [50, 116, 1200])
def test_a_large_value_arrives_whole_and_holds_up_no_small_one(max_frame_bytes):
    world, draw = World(link=LinkTraits(max_frame_bytes)), random.Random(1).random
    gateway = world.connected()
    world.lose(0.1)
    sent = {}
    for step in range(200):
        if step % 50 == 0:
            value = {"scan": [draw() for _ in range(400)], "frame": "laser" * 100}
            sent[gateway.offer("big", value=value)["step"]] = value
        gateway.offer("small", x=[draw()])
        world.run(10)
    world.run(3000)
    big = [arrival for arrival in world.hub.arrivals if arrival.loop == "big"]
    assert big[-1].step == 3 and all(arrival.value == sent[arrival.step] for arrival in big)
    assert len(world.hub.steps("small")) > 130
    assert max(len(frame) for end in (gateway, world.hub) for _, frame in end.sent) <= max_frame_bytes


def nested(depth):
    return [nested(depth - 1)] if depth else 1.0


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"x": [1.0, 2.0]}, "this run has 1"),
        ({"x": True}, '"value"'),
        ({"x": []}, "x must be"),
        ({"x": 1, "value": 1}, "not both"),
        ({"value": nested(33)}, "32 levels"),
        ({"x": 1, "step": -1}, "step must be"),
        ({"x": 1, "reference": [1, 2]}, "reference has 2"),
        ({"x": 1, "goal": "fast"}, "goal must be"),
        ({"x": 1, "tolerance": -1}, "tolerance must be"),
        ({"x": 1, "tolerance": [1, 2]}, "tolerance is for 2"),
        ({"x": 1, "priority": 0}, "priority must be"),
        ({"x": 1, "ignore": [3]}, "ignore must be"),
        ({"x": 1, "time_ms": 1.8e12}, "CLOCK_MONOTONIC"),
        ({"x": 1, "app": "second"}, "another app"),
    ],
)
def test_a_bad_sample_is_named_and_changes_nothing(fields, message):
    world = World()
    gateway = world.connected(loops=[1])
    gateway.offer(x=[0.5])
    with pytest.raises(SampleError, match=message):
        gateway.offer(**fields)
    assert gateway.offer(x=[0.75])["step"] == 1
    world.run(20)
    assert world.hub.values() == [[0.5], [0.75]]


def test_a_new_run_forgets_the_reference_and_the_statistics():
    world = World()
    gateway = world.connected(loops=[1])
    for step in range(30):
        gateway.offer(x=[100.0 + step], step=step, reference=[100.0])
    gateway.offer(x=[1.0], step=0)
    world.run(20)
    signal = gateway.endpoint.intake.sources[1].loop.signal
    assert (signal.tick, signal.has_reference, signal.components[0].scale) == (0, False, 0.0)
    assert world.hub.steps() == [*range(30), 0]
    assert world.hub.arrivals[-1].run == world.hub.arrivals[0].run + 1


def test_past_the_limit_a_loop_takes_the_place_of_one_whose_app_has_gone():
    world = World()
    gateway = world.connected()
    for number in range(MAX_LOOPS):
        gateway.offer(f"n{number}", app="first" if number < 2 else "app", poll=False, value=math.pi)
    world.run_until(lambda: len(world.hub.arrivals) == MAX_LOOPS, 60_000)
    with pytest.raises(SampleError, match="at most 16,384 loops"):
        gateway.offer("one more", value=1.5)
    gateway.hang_up("first")
    world.run(500)
    gateway.offer("one more", value=1.5)
    world.run(100)
    assert world.hub.values("one more") == [1.5]
    assert len(world.hub.endpoint.slots) == MAX_LOOPS and ("gw", "n0") not in world.hub.endpoint.slots
