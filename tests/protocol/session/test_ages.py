"""Ages and staleness, case by case. `test_promises.py` mixes the faults at random."""

import pytest

from support.endpoints import World, default_policy


def errors_ms(world, period_ms, began_ms):
    """How much each arrival's age is overstated."""
    offset_ms = world.hub.offset_ms
    return [a.age_ms - (a.time_ms - offset_ms - began_ms - a.step * period_ms) for a in world.hub.arrivals]


@pytest.mark.parametrize("drift", [-200e-6, 0.0, 200e-6])
def test_age_needs_no_common_clock_and_follows_a_longer_route(drift):
    world = World(delay_ms=20)
    gateway = world.connected(loops=[1], drift=drift)
    began_ms = world.now_ms
    world.stream(gateway, 600, 100)
    assert all(-1 < error < 2 for error in errors_ms(world, 100, began_ms))
    world.delays = lambda frame, up: [300 if up else 20]
    world.stream(gateway, 600, 100)
    assert len(world.hub.arrivals) > 1150 and all(-1 < error < 2 for error in errors_ms(world, 100, began_ms))


@pytest.mark.parametrize("queue_ms", [3000, 10_000, 20_000])
@pytest.mark.parametrize("from_the_start", [False, True])
def test_a_standing_queue_never_becomes_the_path(queue_ms, from_the_start):
    world = World()
    gateway = world.gateway(loops=[1])
    if not from_the_start:
        world.stream(gateway, 20, 100)
    world.delays = lambda frame, up: [queue_ms if up else 4]
    before = len(world.hub.arrivals)
    world.stream(gateway, 900, 100)
    assert all(arrival.age_ms > queue_ms - 20 for arrival in world.hub.arrivals[before:])
    assert all(cause for at_ms, _, cause in world.hub.changes if at_ms > 2000)
    assert from_the_start or world.hub.cause() in ("link", "delayed")


def test_a_queue_that_grows_slowly_goes_stale():
    world = World()
    gateway = world.connected(loops=[1])
    world.delays = lambda frame, up: [4 + world.now_ms / 50 * up]
    world.stream(gateway, 700, 100)
    assert world.hub.cause() == "delayed"


def test_a_sample_is_as_old_as_its_app_says():
    world = World()
    gateway = world.connected(loops=[1])
    for _ in range(50):
        gateway.offer(x=[1.0], time_ms=gateway.now_ms - 500)
        world.run(10)
    assert [round(arrival.age_ms) for arrival in world.hub.arrivals] == pytest.approx([504] * 50, abs=1)
    assert world.hub.cause() is None


def test_an_app_that_never_starts_hangs_or_exits_makes_its_loop_stale():
    world = World()
    gateway = world.connected(loops=[1])
    world.run(1100)
    world.stream(gateway, 50)
    world.run(300)
    world.stream(gateway, 50)
    gateway.hang_up()
    world.run(200)
    assert [cause for _, _, cause in world.hub.changes] == [
        "never_heard",
        None,
        "app_silent",
        None,
        "app_gone",
    ]
    assert world.hub.steps() == list(range(100))


def test_an_app_that_writes_at_random_times_is_not_taken_for_silent():
    world = World()
    gateway = world.connected(policy=default_policy())
    for number in range(2000):
        gateway.offer("door", value=number)
        world.run(world.random.expovariate(1 / 300))
    assert [cause for at_ms, _, cause in world.hub.changes if at_ms > 10_000] == []


def test_a_frozen_apps_replacement_is_served():
    world = World()
    gateway = world.connected(loops=[1])
    world.stream(gateway, 50)
    world.run(300)
    gateway.offer(app="second", x=[0.5], step=0)
    world.run(20)
    assert (world.hub.values()[-1], world.hub.cause()) == ([0.5], None)


def test_after_an_outage_a_resting_loop_is_live_only_with_its_newest_value():
    world = World()
    gateway = world.connected(policy=default_policy())
    for loop in ("resting", "changed"):
        gateway.offer(loop, value=1, periodic=False)
    world.run(100)
    world.lose(1.0)
    world.run(1100)
    assert world.hub.cause("resting", "gw") == "link"
    gateway.offer("changed", value=2)
    world.run(3000)
    world.lose(0.0)
    world.run_until(lambda: world.hub.cause("changed", "gw") is None, 1000)
    assert world.hub.values("changed") == [1, 2]
    world.run(100)
    assert world.hub.cause("resting", "gw") is None and world.hub.values("resting") == [1]


def test_a_control_loop_that_is_crowded_out_goes_stale_while_others_flow():
    world = World()
    gateway = world.connected(policy=default_policy())
    world.stream(gateway, 50, loop="plant")
    gateway.endpoint.intake.sources["plant"].granted = False
    gateway.endpoint.intake.dispatch.route(gateway.endpoint.intake.sources["plant"])
    for _ in range(170):
        gateway.offer("plant", poll=False, x=[1.0])
        world.stream(gateway, 1, loop="other")
    assert (world.hub.cause("plant", "gw"), world.hub.cause("other", "gw")) == ("delayed", None)


def test_a_sender_that_gets_no_reports_vouches_for_no_loop():
    world = World()
    gateway = world.connected(policy=default_policy())
    gateway.offer("resting", value=1, periodic=False)
    world.run(100)
    world.delays = lambda frame, up: [4] if up and len(frame) < 30 else []
    gateway.offer("resting", value=[0.1 + 0.2] * 4)
    world.run(1700)
    assert world.hub.cause("resting", "gw") == "delayed"


@pytest.mark.parametrize(
    ("count", "new_value"),
    [(250, lambda rng: f"mode {rng.random()}"), (1600, lambda rng: rng.random())],
    ids=["state", "number"],
)
def test_an_on_change_loop_whose_news_is_crowded_out_goes_stale_until_it_arrives(count, new_value):
    world = World()
    gateway = world.connected(policy=default_policy(), heartbeat_ms=200)
    crowd = [f"tag/{number}" for number in range(count)]
    for loop in ("resting", *crowd):
        gateway.offer(loop, poll=False, value=new_value(world.random), periodic=False)
    world.run(1000)
    gateway.endpoint.budget.bytes_per_ms, gateway.endpoint.budget.tokens = 2.5, 0.0
    world.run(500)
    written = {loop: new_value(world.random) for loop in crowd}
    for loop, value in written.items():
        gateway.offer(loop, poll=False, value=value)
    slots = world.hub.endpoint.slots
    world.run(3000)
    behind = [loop for loop, value in written.items() if slots["gw", loop].last.value != value]
    assert behind and {world.hub.cause(loop, "gw") for loop in behind} == {"delayed"}
    world.run_until(lambda: all(slot.cause is None for slot in slots.values()), 60_000)
    assert {loop: slots["gw", loop].last.value for loop in crowd} == written
    assert [cause for _, key, cause in world.hub.changes if key[1] == "resting"] == [None]


def test_an_outage_costs_nothing_for_loops_whose_apps_have_gone():
    world = World()
    gateway = world.connected(policy=default_policy(), heartbeat_ms=200)
    gateway.offer("staying", value=1, periodic=False)
    for number in range(300):
        gateway.offer(f"job/{number}", app="visitor", poll=False, value=number)
    gateway.hang_up("visitor")
    world.run(1000)
    world.lose(1.0)
    world.run(2000)
    before = gateway.endpoint.session.sent_bytes
    world.lose(0.0)
    world.run(1000)
    assert (world.hub.cause("staying", "gw"), world.hub.cause("job/7", "gw")) == (None, "app_gone")
    assert gateway.endpoint.session.sent_bytes - before < 1000
