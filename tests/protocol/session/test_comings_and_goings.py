"""Apps that go, return and rest: the far end ends up with the right value and state, and all falls quiet."""

import random
from contextlib import suppress

import pytest

from gotl_protocol.session import roster
from gotl_protocol.session.samples import SampleError
from support.endpoints import World, default_policy


def rest(world, gateway, seconds, **fields):
    for _ in range(10 * seconds):
        gateway.offer("a", **fields)
        world.run(100)


def frames_in_a_second(world):
    before = sum(len(end.sent) for end in (*world.gateways, world.hub))
    world.run(1000)
    return sum(len(end.sent) for end in (*world.gateways, world.hub)) - before


@pytest.mark.parametrize("hangs_up", [False, True])
@pytest.mark.parametrize("fields", ["x", "value", "command"])
def test_the_far_end_is_told_each_time_that_an_app_goes(fields, hangs_up):
    world = World()
    gateway = world.connected(policy=default_policy(), accept=["*"])
    near, far, key = (world.hub, gateway, None) if fields == "command" else (gateway, world.hub, "gw")
    for _ in range(3):
        for _ in range(40):
            number = world.random.random()
            near.offer("a", **({"to": "gw", "value": number} if fields == "command" else {fields: number}))
            world.run(50)
        assert far.cause("a", key) is None
        if hangs_up:
            near.hang_up()
        world.run(600)
        assert far.cause("a", key) == ("app_gone" if hangs_up else "app_silent")


def test_a_capped_loop_at_rest_reaches_a_restarted_receiver():
    world = World()
    gateway = world.connected(policy=default_policy(), settings={"max_rate_hz": 0.2})
    rest(world, gateway, 1, value=1.5)
    rest(world, gateway, 2, value=2.5)
    world.restart_hub()
    rest(world, gateway, 30, value=2.5)
    assert world.hub.values("a") == [2.5]


@pytest.mark.parametrize("then", [[1.5], [None]])
def test_what_a_shed_line_owed_is_sent_with_the_next(then):
    world = World()
    gateway = world.connected(policy=default_policy())
    rest(world, gateway, 1, x=[1.5], goal="monitor")
    if then == [1.5]:
        gateway.hang_up()
        world.run(1000)
    intake = gateway.endpoint.intake
    intake.offer(intake.source_for("a"), {"x": then}, "app", 20, gateway.now_ms, gateway.now_ms, shed=True)
    rest(world, gateway, 1, x=then)
    assert (world.hub.cause("a", "gw"), world.hub.values("a")[-1]) == (None, then)


def test_an_event_that_is_never_confirmed_is_not_dwelt_on():
    world = World()
    gateway = world.connected()
    gateway.offer("e", value=1, goal="event")
    world.run(500)
    world.lose(1)
    gateway.offer("e", value=2, goal="event")
    world.run(50)
    world.restart_hub()
    world.lose(0)
    world.run(3000)
    assert frames_in_a_second(world) < 12


@pytest.mark.parametrize("empty", [[], {}])
def test_a_pulse_away_from_an_empty_value_arrives(empty):
    world = World()
    gateway = world.connected(policy=default_policy())
    for value in (empty, [3.2], empty, [4.2], empty):
        gateway.offer("a", poll=False, value=value, periodic=False)
    world.run(500)
    assert world.hub.values("a") == [empty, [3.2], empty, [4.2], empty]


def test_a_loop_takes_over_no_promise_from_the_one_whose_place_it_has(monkeypatch):
    monkeypatch.setattr(roster, "MAX_LOOPS", 1)
    world = World()
    gateway = world.connected(policy=default_policy())
    gateway.offer("old", x=[1.5])
    world.run(100)
    gateway.hang_up()
    world.run(1000)
    rest(world, gateway, 10, value=2.5)
    assert world.hub.cause("a", "gw") is None
    assert gateway.endpoint.intake.sources["a"].loop.window.delivered == len(world.hub.values("a"))


@pytest.mark.parametrize(("limit", "most"), [("MAX_ALL_LEAVES", 101), ("MAX_ALL_BYTES", 600)])
def test_loops_that_have_gone_give_up_their_share_of_every_limit(monkeypatch, limit, most):
    monkeypatch.setattr(roster, limit, most)
    world = World()
    gateway = world.connected(policy=default_policy())
    for job in range(30):
        gateway.offer(f"job/{job}", value=[job] * 20)
        gateway.hang_up()
        world.run(500)
        assert world.hub.values(f"job/{job}") == [[job] * 20]


def nearly_full(monkeypatch, gateway):
    """One loop fills most of the limit, and the app of loop `a` leaves after one sample."""
    monkeypatch.setattr(roster, "MAX_ALL_LEAVES", 9000)
    gateway.offer("large", app="stays", value=[0] * 7900)
    gateway.offer("a", app="leaves", value=42)
    gateway.hang_up("leaves")
    gateway.world.run(1000)


def test_a_loop_that_comes_back_is_not_forgotten_for_the_one_that_took_its_place(monkeypatch):
    world = World()
    gateway = world.connected(policy=default_policy())
    nearly_full(monkeypatch, gateway)
    gateway.offer("b", app="new", poll=False, value=[0.37 * i for i in range(1000)])
    gateway.offer("a", app="back", value=43)
    world.run(5000)
    assert gateway.endpoint.intake.sources["b"].index == 1
    assert (world.hub.cause("a", "gw"), world.hub.values("a")) == (None, [42, 43])


def test_a_loop_keeps_its_place_until_its_last_sample_has_gone_out(monkeypatch):
    world = World()
    world.lose(1)
    gateway = world.gateway(policy=default_policy())
    nearly_full(monkeypatch, gateway)
    gateway.offer("b", app="new", value=1)
    world.lose(0)
    world.run(10_000)
    assert (world.hub.values("a"), world.hub.values("b")) == ([42], [1])


@pytest.mark.parametrize("field", ["x", "value"])
def test_an_integer_is_not_taken_for_the_float_beside_it(field):
    world = World()
    gateway = world.connected(policy=default_policy())
    for first in (2.0**53, 2.0**53, 2**53 + 1):
        gateway.offer("a", **{field: [first, 0.5]})
        world.run(100)
    assert world.hub.values("a")[-1] == [2**53 + 1, 0.5]


def draw_line(draw, loop):
    if loop == "event":
        return {"value": draw.random(), "goal": "event"}
    if loop == "number":
        return {"value": draw.choice([1.5, 2.5, 3.5]), "periodic": False}
    if loop == "vector":
        return {
            "x": [draw.choice([None, 1.5, 2.5]), draw.choice([0.0, 1.5])],
            "goal": "monitor",
            "periodic": False,
        }
    shapes = [{"on": draw.choice([True, False, 1.5])}, [], [1.5], "x" * draw.choice([3, 3000])]
    return {"value": draw.choice(shapes), "periodic": False}


@pytest.mark.parametrize("seed", range(40))
def test_any_comings_and_goings_end_right(seed):
    world, draw = World(seed), random.Random(seed)
    gateway = world.connected(policy=default_policy(), accept=["*"])
    last, gone, events, restarted = {}, {}, [], False
    for _ in range(70):
        chance, loop = draw.random(), draw.choice(["event", "number", "vector", "shape"])
        if chance < 0.7:
            line = last[loop] if loop in last and draw.random() < 0.3 else draw_line(draw, loop)
            gateway.offer(loop, app=loop, **line)
            last[loop], gone[loop] = line, False
            events += [line.get("value")] * (loop == "event")
        elif chance < 0.78:
            gateway.hang_up(loop)
            gone[loop] = True
        elif chance < 0.92:
            world.lose(draw.choice([0, 0, 0.3, 0.5, 1]), draw.choice([4, 40]), draw.choice([0, 50, 400]))
        elif chance < 0.94:
            world.restart_hub()
            restarted = True
        else:
            with suppress(SampleError):
                world.hub.offer(
                    "command", to="gw", value=draw.random(), goal=draw.choice(["event", "monitor"])
                )
        world.run(draw.choice([0, 1, 10, 30, 150, 600]))
    world.lose(0)
    world.run(8000)
    assert frames_in_a_second(world) < 25
    assert restarted or world.hub.values("event") == events
    for loop, line in last.items():
        assert world.hub.cause(loop, "gw") == ("app_gone" if gone[loop] else None), loop
        assert loop == "event" or world.hub.values(loop)[-1] == line.get("x", line.get("value")), loop
