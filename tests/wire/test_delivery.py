"""What reaches a controller, whatever the path does."""

import struct

import pytest

from gotl_protocol.codecs.floats import FLOAT32, FLOAT64, CodecError
from gotl_protocol.decision import Decision
from gotl_protocol.policies.rules import Deadband
from gotl_protocol.policies.shadow import Shadow
from gotl_protocol.wire import frames
from gotl_protocol.wire.sender import SampleError
from support.endpoints import World


class Never:
    def decide(self, loop, now_ms):
        return Decision(False)


def sizes(sent, kind):
    return {len(frame) for frame in sent if frame[0] & 15 == kind}


def test_frame_sizes():
    world = World()
    sender = world.connected(policy=Never())
    world.stream(sender, 3)
    world.run(500)
    assert sizes(world.up, frames.SAMPLE) == {25} == {frames.SAMPLE_OVERHEAD_BYTES + 8}
    assert sizes(world.up, frames.LATE) == sizes(world.up, frames.SYNC) == {27} == {frames.SYNC_BYTES}
    assert sizes(world.down, frames.ACK) == {17} == {frames.ACK_BYTES}


def test_the_longest_vector_arrives_bit_for_bit_and_unreadable():
    world = World()
    sender = world.sensor()
    x = [-0.0, 5e-324, 1.7976931348623157e308, 0.1, *map(float, range(8))]
    world.offer(sender, x)
    world.delays = lambda frame, up: [80]
    world.run(600)
    assert FLOAT64.encode(world.arrivals[0].x) == struct.pack("<12d", *x)
    assert max(map(len, world.up)) <= frames.MAX_FRAME_BYTES
    assert not any(struct.pack("<d", 0.1) in frame for frame in world.up)


def test_codecs_refuse_what_they_cannot_carry():
    with pytest.raises(CodecError, match="1 to 12"):
        FLOAT64.encode([0.0] * 13)
    with pytest.raises(CodecError, match="too large"):
        FLOAT32.encode([1e39])
    for payload in (b"", b"123", struct.pack("<d", float("nan"))):
        with pytest.raises(CodecError):
            FLOAT64.decode(payload)


@pytest.mark.parametrize("seed", range(6))
def test_a_bad_path_delivers_nothing_wrong_twice_or_out_of_order(seed):
    world = World(seed)
    pick = world.random
    world.delays = lambda frame, up: [pick.expovariate(1 / 25) for _ in range(pick.choice((0, 1, 1, 1, 2)))]
    sender = world.sensor()
    for _ in range(8):
        step = pick.choice((0, sender.step + 1, sender.step + 40_000, sender.step + 2**33))
        world.offer(sender, step, step)
        world.stream(sender, 100)
    world.run(3000)
    order = [(arrival.run, arrival.step) for arrival in world.arrivals]
    assert order == sorted(set(order))
    assert len(order) > 200
    assert all(list(arrival.x) == [arrival.step] for arrival in world.arrivals)
    assert order[-1] == (sender.run, sender.step)


def test_counters_steps_and_stamps_wrap():
    world = World(delay_ms=1)
    sender = world.connected()
    sender.loop.window.next_seq = sender.loop.window.timed_seq = 30_000
    for next_seq in (60_000, 65_500):
        world.stream(sender, 2)
        sender.loop.window.next_seq = sender.loop.window.timed_seq = next_seq
    world.offer(sender, 65_500, 65_500)
    world.stream(sender, 200, 100)
    assert world.steps()[4:] == list(range(65_500, 65_701))
    assert not world.bad


def test_the_resting_value_arrives_once_though_dropped_and_lost():
    world = World()
    sender = world.connected(policy=Never())
    world.stream(sender, 5)
    world.delays = lambda frame, up: []
    world.run(500)
    world.delays = lambda frame, up: [4] if up else []
    world.run(1000)
    assert world.steps() == [0, 4]
    assert world.arrivals[-1].age_ms == pytest.approx(world.arrivals[-1].time_ms - 100, abs=2)


@pytest.mark.parametrize("drift", [-200e-6, 200e-6])
def test_age_needs_no_common_clock(drift):
    world = World()
    world.sensor_clock = lambda now_ms: 5e9 + now_ms * (1 + drift)
    sender = world.connected()
    world.stream(sender, 600, 100)
    assert world.arrivals[-1].age_ms == pytest.approx(4, abs=1.5)
    world.delays = lambda frame, up: [60]
    world.stream(sender, 1, 100)
    assert world.arrivals[-1].age_ms == pytest.approx(60, abs=1.5)


def test_age_recovers_from_a_slow_handshake_though_the_news_is_lost():
    world = World(delay_ms=12)
    sender = world.connected()
    world.delays = lambda frame, up: [] if up and frame[0] & frames.KIND == frames.SYNC else [4]
    world.stream(sender, 150)
    assert world.arrivals[-1].age_ms > 10
    world.delays = lambda frame, up: [4]
    world.stream(sender, 150)
    assert world.arrivals[-1].age_ms == pytest.approx(4, abs=1)
    before = len(world.up)
    world.stream(sender, 300)
    assert len(world.up) == before + 300


def test_age_follows_a_path_that_has_become_longer():
    world = World()
    sender = world.connected()
    world.delays = lambda frame, up: [30]
    world.stream(sender, 300, 50)
    assert world.arrivals[-1].age_ms == pytest.approx(30, abs=2)


@pytest.mark.parametrize("held_ms", [1500, 16_384 + 4])
def test_a_held_frame_is_neither_delivered_nor_acknowledged(held_ms):
    world = World()
    sender = world.connected()
    world.delays = lambda frame, up: []
    world.offer(sender, 1)
    frame = world.up[-1]
    world.run(held_ms)
    answers = len(world.down)
    world.inject(frame, sender, True)
    assert not world.arrivals
    assert not sizes(world.down[answers:], frames.ACK)


def test_a_stalled_receiver_delivers_no_burst():
    world = World()
    sender = world.connected()
    sender.loop.guard.enabled = False
    world.delays = lambda frame, up: []
    start = len(world.up)
    world.stream(sender, 90)
    world.receiver.on_stall(world.now_ms)
    for frame in world.up[start:]:
        world.inject(frame, sender, True)
    assert world.steps() == list(range(80, 90))
    assert world.receiver.loops[1].dropped["too_old"] >= 80
    assert world.receiver.loops[1].lost == 0


def test_a_blackout_is_announced_and_ends_within_300_ms():
    world = World()
    sender = world.connected(policy=Never())
    world.stream(sender, 50)
    world.delays = lambda frame, up: []
    world.stream(sender, 2000)
    assert sender.state == "silent"
    assert world.announced[-1] == (pytest.approx(1500, abs=200), False)
    assert len([frame for frame in world.up if frame[0] & 15 == frames.HELLO]) < 40
    world.delays = lambda frame, up: [4]
    before = len(world.arrivals)
    world.stream(sender, 30)
    assert len(world.arrivals) > before
    assert world.announced[-1][1]


def test_a_quiet_sensor_stays_live():
    world = World()
    world.offer(world.connected(), 1)
    world.run(20_000)
    assert [live for _, live in world.announced] == [True]
    assert world.steps() == [0]
    assert len(world.reported("session_started")) == 1


def test_a_sample_of_another_length_changes_nothing():
    world = World()
    sender = world.connected()
    world.offer(sender, 1.0, 5)
    run = sender.run
    with pytest.raises(SampleError, match="2 components"):
        world.offer(sender, [1.0, 2.0], 0)
    assert (sender.run, sender.step) == (run, 5)
    sender.offer([1.0, 2.0], 0, None, world.sensor_clock(world.now_ms), new_app=True)
    world.run(20)
    assert (world.arrivals[-1].run, world.arrivals[-1].x) == (run + 1, (1.0, 2.0))


def test_holding_sends_only_the_newest_when_the_radio_is_free():
    world = World()
    sender = world.connected(hold=True)
    sender.on_done(True, world.now_ms)
    sender.on_done(True, world.now_ms)
    world.stream(sender, 4)
    sender.on_done(True, world.now_ms)
    world.run(20)
    assert world.steps() == [0, 3]
    world.close(sender)
    assert [row.delivered for row in world.rows] == [True, False, False, True]


def test_rows_tell_each_samples_fate():
    world = World()
    sender = world.connected()
    sender.shadow = Shadow("deadband", Deadband(level=[2.5]), sender.loop)
    for step in range(12):
        world.delays = lambda frame, up, step=step: [] if step == 4 else [4]
        world.stream(sender, 1)
    world.close(sender)
    assert [row.delivered for row in world.rows] == [step != 4 for step in range(12)]
    assert [row.shadow_admitted for row in world.rows] == [step % 3 == 0 for step in range(12)]
    assert {(row.frame_bytes, row.ack_requested, row.model) for row in world.rows} == {(25, True, "test")}
    assert [row.rtt_ms for row in world.rows[3:5]] == [8, None]


def test_closing_sends_the_resting_value_and_says_goodbye():
    world = World()
    sender = world.connected(policy=Never())
    world.stream(sender, 3)
    world.close(sender)
    world.run(10)
    assert world.steps() == [0, 2]
    assert world.receiver.loops[1].state == "stopped"
    assert not world.announced[-1][1]


@pytest.mark.parametrize(
    ("period_ms", "may_stretch", "gap_ms"), [(100, True, 600), (100, False, 200), (10, True, 200)]
)
def test_only_a_slow_loop_on_a_lossy_link_stretches_its_heartbeat(period_ms, may_stretch, gap_ms):
    world = World()
    sender = world.connected(policy=Never(), may_stretch=may_stretch)
    world.delays = lambda frame, up: [] if up and world.random.random() < 0.25 else [4.0]
    world.stream(sender, 30_000 // period_ms, period_ms)
    world.delays = lambda frame, up: [4.0]
    before = len(world.up)
    world.run(6000)
    assert len(world.up) - before == pytest.approx(6000 / gap_ms, abs=2)
    assert [live for _, live in world.announced] == [True]
    world.delays = lambda frame, up: []
    cut_ms = world.now_ms
    world.run(4000)
    _, (stale_ms, live) = world.announced
    assert not live and 4 * gap_ms <= stale_ms - cut_ms <= 5 * gap_ms + 100
