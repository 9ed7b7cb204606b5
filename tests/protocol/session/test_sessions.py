"""Handshakes, restarts, claims and keys."""

import math
import random

import pytest

from gotl_protocol.path.flight import FRAMES
from gotl_protocol.session import slots
from gotl_protocol.session.session import LinkTraits
from gotl_protocol.wire import frames
from gotl_protocol.wire.keys import Keyring
from support.endpoints import KEY, OTHER_KEY, World, default_policy

RADIO = LinkTraits(116, 0, contended=True)


def kinds(end, since_ms=0.0):
    return [frames.kind_of(frame) for at_ms, frame in end.sent if at_ms >= since_ms]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("max_frame_bytes", [50, 1200])
def test_the_handshake_survives_loss_a_long_round_trip_and_small_frames(seed, max_frame_bytes):
    world = World(seed, link=LinkTraits(max_frame_bytes))
    world.lose(0.3, delay_ms=300)
    world.gateway(name="n" * 200).offer("l" * 200, value=1.5)
    world.run_until(lambda: world.hub.arrivals, 60_000)
    assert (world.hub.arrivals[0].gateway, world.hub.values("l" * 200)) == ("n" * 200, [1.5])


def test_unanswered_handshakes_slow_down():
    world = World()
    gateway = world.gateway(key=OTHER_KEY, loops=[1])
    world.stream(gateway, 1000)
    assert 8 <= len(gateway.sent) <= 20 and world.hub.sent == []
    assert world.hub.noticed("unknown_key")[0]["key"] == OTHER_KEY.id.hex()


def test_a_cap_binds_every_frame_of_a_dead_link():
    world = World()
    gateway = world.connected(loops=[1], settings={"max_rate_hz": 2}, heartbeat_ms=20)
    gateway.endpoint.budget.frames_per_ms = 2 / 1000
    world.lose(1.0)
    world.stream(gateway, 2000)
    assert 10 <= len(kinds(gateway, world.now_ms - 10_000)) <= 23


@pytest.mark.parametrize("streaming", [True, False])
def test_a_restarted_receiver_has_the_value_within_300_ms(streaming):
    world = World()
    gateway = world.connected(loops=[1])
    world.stream(gateway, 20, periodic=False)
    world.restart_hub()
    world.stream(gateway, 30) if streaming else world.run(300)
    assert world.hub.steps()[-1] == (49 if streaming else 19)
    assert world.hub.cause() is None


@pytest.mark.parametrize("clean", [True, False])
def test_a_restarted_sensor_takes_its_loop_back(clean):
    world = World()
    first = world.connected(loops=[1], heartbeat_ms=25_000)
    world.stream(first, 5)
    first.close() if clean else setattr(first, "running", False)
    world.stream(world.gateway(loops=[1]), 40)
    assert world.hub.steps()[:5] == [0, 1, 2, 3, 4] and world.hub.steps()[-1] == 39
    assert world.hub.noticed("refused") == []


@pytest.mark.parametrize(("loop", "loops", "reason"), [(1, [1], "loop_in_use"), ("odom", [], "name_in_use")])
def test_a_second_sensor_is_refused_at_both_ends_until_the_first_stops(loop, loops, reason):
    world = World()
    first = world.connected(loops=loops, heartbeat_ms=25_000)
    first.offer(loop, value=1)
    second = world.connected(loops=loops)
    second.offer(loop, value=2)
    world.run(5000)
    assert world.hub.values(loop) == [1] and second.endpoint.refusal_of(loop) == reason
    assert [fields["reason"] for end in (second, world.hub) for fields in end.noticed("refused")] == [
        reason
    ] * 2
    first.close()
    world.run(200)
    assert world.hub.values(loop) == [1, 2]


def test_sensors_of_numbered_loops_share_a_host_and_robots_share_a_loops_name():
    world = World()
    for number in (1, 2):
        world.connected(name="host", loops=[number]).offer(number, x=[0.5])
        world.connected(name=f"robot{number}").offer("odom", value=number)
    world.run(100)
    assert {(a.gateway, a.loop) for a in world.hub.arrivals} == {
        (None, 1),
        (None, 2),
        ("robot1", "odom"),
        ("robot2", "odom"),
    }


def test_a_trial_gets_the_verdict_and_takes_nothing():
    world = World()
    world.connected(loops=[1])
    trial = world.connected(loops=[1, 2], trial=True)
    world.run(500)
    assert trial.endpoint.refusals == {1: "loop_in_use"} and set(world.hub.endpoint.holders) == {1}


def test_different_codebooks_refuse_each_other():
    world = World()
    world.restart_hub(codec="codebook 1")
    assert world.connected(loops=[1], codec="codebook 2").endpoint.refusal_of(1) == "codec_mismatch"
    assert world.connected(loops=[2], codec="codebook 1").endpoint.refusal_of(2) is None


def test_a_key_speaks_only_for_its_loops():
    world = World(keys=Keyring([KEY], {1: [OTHER_KEY]}))
    tied, shared = world.connected(loops=[1, 2], key=OTHER_KEY), world.connected(loops=[1, 3])
    for gateway, loop in [(tied, 1), (tied, 2), (shared, 1), (shared, 3)]:
        gateway.offer(loop, x=[float(gateway is tied)])
    world.run(1000)
    assert sorted((a.loop, a.x) for a in world.hub.arrivals) == [(1, [1.0]), (3, [0.0])]


def test_keys_rotate_without_a_gap_and_a_revoked_one_stops_at_once():
    world = World()
    gateway, hub = world.connected(loops=[1]), world.hub.endpoint
    gateway.endpoint.reconfigure(gateway.endpoint.profile, OTHER_KEY, gateway.now_ms)
    world.stream(gateway, 50)
    hub.configure(Keyring([KEY, OTHER_KEY]), 5, 1000, world.hub.now_ms)
    world.stream(gateway, 150)
    hub.configure(Keyring([OTHER_KEY]), 5, 1000, world.hub.now_ms)
    world.stream(gateway, 50)
    assert world.hub.steps() == list(range(250))
    hub.configure(Keyring([KEY]), 5, 1000, world.hub.now_ms)
    world.stream(gateway, 50)
    assert world.hub.steps()[-1] == 249 and world.hub.cause() == "link"


def test_a_receiver_names_a_link_with_no_way_back():
    world = World()
    gateway = world.connected(loops=[1])
    world.delays = lambda frame, up: [4] if up else []
    world.restart_hub()
    world.stream(gateway, 1000)
    assert world.hub.noticed("no_way_back") and gateway.endpoint.state == "silent"


def test_a_neighbours_receiver_costs_few_frames():
    world = World(link=RADIO)
    ours, gateway = world.hub, world.connected(loops=[1])
    theirs = world.restart_hub(Keyring([OTHER_KEY]))
    world.hub, launch = ours, world.launch

    def launch_to_both(sender, frame):
        launch(sender, frame)
        if sender is gateway:
            world.hub = theirs
            world.inject(frame.data, gateway, up=True)
            world.hub = ours

    world.launch = launch_to_both
    world.stream(gateway, 3000, 20)
    assert ours.steps() == list(range(3000))
    assert 0 < len(theirs.sent) < 15 and gateway.endpoint.handshakes < 6


@pytest.mark.parametrize("restart", [False, True])
def test_replaying_everything_disturbs_nothing(restart):
    world = World()
    gateway = world.connected(loops=[1], accept=["*"], claims_name=True)
    world.stream(gateway, 30)
    world.hub.offer("stop", to="gw", value=True, goal="event")
    world.run(20)
    up, down = list(gateway.sent), list(world.hub.sent)
    if restart:
        world.restart_hub()
        world.stream(gateway, 30)
    before = len(world.hub.arrivals)
    for recorded, is_up in [(up, True), (down, False)] * 2:
        for _, frame in recorded:
            world.inject(frame, gateway if not is_up else "elsewhere", is_up)
    assert len(world.hub.arrivals) == before and len(gateway.arrivals) == 1
    world.stream(gateway, 10)
    assert len(world.hub.arrivals) == before + 10


def test_no_bit_of_any_frame_can_be_changed():
    world = World()
    launch, tried = world.launch, []

    def tamper_first(sender, frame):
        up, target = sender is not world.hub, world.hub if sender is not world.hub else frame.peer
        before = len(target.arrivals), len(target.changes), gateway.endpoint.handshakes
        world.launch = lambda *_: None
        # A handshake's two flags mean nothing, and the number of its attempt only pairs the messages.
        for bit in set(range(8 * len(frame.data))) - set(
            [3, 4, *range(8, 24)] if frames.kind_of(frame.data) else ()
        ):
            changed = bytearray(frame.data)
            changed[bit // 8] ^= 1 << bit % 8
            world.inject(bytes(changed), gateway, up)
        assert (len(target.arrivals), len(target.changes), gateway.endpoint.handshakes) == before
        tried.append(frames.kind_of(frame.data))
        world.launch = tamper_first
        launch(sender, frame)

    gateway, world.launch = world.gateway(loops=[1]), tamper_first
    world.run(40)
    world.stream(gateway, 4)
    assert world.hub.steps() == [0, 1, 2, 3] and set(tried) == {frames.HELLO, frames.WELCOME, frames.DATA}


def test_no_counter_repeats_under_a_key(monkeypatch):
    used, seal = [], frames.Channel.seal
    monkeypatch.setattr(
        frames.Channel, "seal", lambda self, seq, *rest: used.append((self, seq)) or seal(self, seq, *rest)
    )
    world = World()
    gateway = world.connected(loops=[1])
    world.lose(0.3, jitter_ms=200)
    for _ in range(4):
        world.stream(gateway, 200)
        gateway.endpoint.dialer.dial(gateway.now_ms)
        world.stream(gateway, 200)
        world.restart_hub()
    assert len(used) == len(set(used)) > 500 and len({channel for channel, _ in used}) > 10


def test_counters_steps_and_stamps_wrap():
    world = World(delay_ms=0.2)
    gateway = world.connected(loops=[1])
    flight = gateway.endpoint.session.path.flight
    steps = [*range(20), 300, 70_000, 2**32, 2**48 - 2, 2**48 - 1]
    for step in steps:
        # As after an outage in which this many frames were lost.
        flight.next_seq += FRAMES * 20
        flight.timed_seq = flight.settled_seq = flight.last_ask_seq = flight.next_seq
        gateway.offer(x=[1.5], step=step, periodic=False)
        world.run(3000)
    assert world.hub.steps() == steps and gateway.endpoint.handshakes == 1


def test_closing_sends_a_last_value_that_was_lost_and_says_goodbye():
    world = World()
    gateway = world.connected(loops=[1])
    world.stream(gateway, 5)
    world.lose(1.0)
    gateway.offer(x=[7.5])
    world.lose(0.0)
    gateway.close()
    world.run(20)
    assert (world.hub.values()[-1], world.hub.cause()) == ([7.5], "stopped")


def test_rows_tell_each_samples_fate():
    world = World()
    gateway = world.connected(loops=[1])
    world.stream(gateway, 3)
    world.lose(1.0)
    gateway.offer(x=[3.0])
    world.lose(0.0)
    world.stream(gateway, 2)
    world.run(200)
    assert [row.delivered for row in gateway.rows] == [True, True, True, False, True, True]
    assert gateway.rows[-1].frame_bytes < 28 and gateway.rows[-1].rtt_ms == pytest.approx(8, abs=0.3)


@pytest.mark.parametrize("seed", range(8))
def test_an_authentic_peer_that_talks_nonsense_cannot_break_the_other_end(seed):
    """Real frames are changed before they are sealed, so the changes reach every decoder."""
    world, rng = World(seed), random.Random(seed)
    bystander = world.connected(loops=[9])
    gateway = world.connected(accept=["*"])

    def garble(data):
        changed = bytearray(data)
        for _ in range(rng.choice([0, 0, 0, 1, 3]) * bool(data)):
            changed[rng.randrange(len(changed))] ^= rng.choice([1 << rng.randrange(8), rng.randrange(256)])
        return bytes(changed)

    def spoil(channel):
        if "seal" not in vars(channel):
            seal = channel.seal
            channel.seal = lambda seq, ask, at, parts, rest: seal(
                seq, ask, at, list(map(garble, parts)), garble(rest)
            )

    for _ in range(400):
        peer = world.hub.endpoint.holders.get("gw")
        for session in filter(None, (gateway.endpoint.session, peer and peer.session)):
            spoil(session.channels[0])
        value = {"a": [rng.random(), rng.randint(0, 99), rng.choice([None, 1.5, "s"])], "b": rng.random()}
        gateway.offer(rng.choice("abc"), value=value, tolerance={"b": 0.1})
        if peer and not peer.session.stale and peer.accepts("c"):
            world.hub.offer("c", to="gw", value=value)
        world.inject(rng.randbytes(rng.randrange(100)), gateway, rng.random() < 0.5)
        world.inject(
            bytes([0x40 | rng.randrange(32)]) + rng.randbytes(rng.randrange(100)), gateway, rng.random() < 0.5
        )
        world.stream(bystander, 1, loop=9)
    assert world.hub.bad["payload"] > 0 and world.hub.steps(9) == list(range(400))


def test_a_gateway_that_returns_under_ever_new_names_cannot_fill_the_receiver(monkeypatch):
    monkeypatch.setattr(slots, "MAX_ORPHANED_BYTES", 2**20)
    world, value = World(delay_ms=0.1), ["a" * 2000]
    for number in range(10):
        gateway = world.connected(name=f"gw{number}")
        for loop in range(50):
            gateway.offer(f"n{loop}", value=value)
        world.run_until(lambda: len(world.hub.arrivals) == 50)
        world.hub.arrivals.clear()
        gateway.close()
        world.run(1)
    assert 100 < len(world.hub.endpoint.slots) < 2**20 / 3000
    assert ("gw9", "n0") in world.hub.endpoint.slots


def test_a_receiver_that_pauses_is_not_taken_for_a_slow_link():
    world = World()
    world.lose(0.0, 0.2)
    gateway = world.connected(policy=default_policy())
    for tick in range(200):
        if tick % 20 == 10:
            world.hub.frozen_until_ms = world.now_ms + 120
        for loop in range(20):
            gateway.offer(loop, poll=False, x=[world.random.gauss(0, 1)])
        gateway.poll()
        world.run(20)
        assert gateway.endpoint.session.path.pace.bytes_per_ms == math.inf


def test_a_slow_signal_costs_no_heartbeats():
    world = World()
    gateway = world.connected(policy=default_policy())
    for second in range(120):
        if second == 20:
            before = gateway.endpoint.session.path.flight.next_seq
        gateway.offer("level", value=second)
        world.run(1000 + world.random.uniform(-20, 20))
    assert gateway.endpoint.session.path.flight.next_seq - before <= 102


@pytest.mark.parametrize("outage_ms", [300, 1900, 2700, 4000, 9000])
def test_samples_flow_within_a_probe_of_a_killed_receivers_return(outage_ms):
    world = World(seed=outage_ms, delay_ms=0.2)
    gateway = world.connected(loops=[1])
    world.stream(gateway, 50)
    world.hub.running = False
    world.stream(gateway, outage_ms // 10)
    world.restart_hub()
    world.stream(gateway, 27)
    assert world.hub.steps() and world.hub.cause() is None


def test_a_handshake_that_lay_in_a_long_queue_does_not_spoil_the_session():
    world = World()
    gateway = world.gateway(loops=[1])
    world.delays = lambda frame, up: [16_000 if up and world.now_ms < 8000 else 4]
    world.run(50)
    gateway.endpoint.dialer.due_ms = gateway.now_ms + 17_000
    world.run(19_000)
    world.stream(gateway, 50)
    assert world.hub.cause() is None and gateway.endpoint.state == "up"


def test_a_gateway_whose_host_was_suspended_comes_back():
    world = World()
    gateway = world.connected(loops=[1])
    world.stream(gateway, 50)
    gateway.offset_ms -= 60_000  # its clock stood still for a minute
    gateway.frozen_until_ms = world.now_ms + 60_000
    world.run(60_000)
    world.stream(gateway, 600)
    assert world.hub.cause() is None and gateway.endpoint.state == "up"
