"""Handshakes, restarts, rivals, keys, and frames that someone has tampered with."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gotl_protocol.codecs.floats import FLOAT32
from gotl_protocol.errors import GotlError
from gotl_protocol.wire import frames
from gotl_protocol.wire.keys import Key, Keyring, parse_key
from gotl_protocol.wire.receiver import MAX_PENDING
from support.endpoints import KEY, OTHER_KEY, World

KEY_TEXT = (Path(__file__).parents[1] / "formats" / "key-1.txt").read_text()


@pytest.mark.parametrize("seed", range(5))
def test_the_handshake_survives_loss_and_a_long_round_trip(seed):
    world = World(seed)
    world.delays = lambda frame, up: [300] * (world.random.random() < 0.6)
    world.offer(world.sensor(), 7)
    world.run(8000)
    assert [arrival.x for arrival in world.arrivals] == [(7.0,)]


@pytest.mark.parametrize("streaming", [True, False])
def test_a_restarted_receiver_has_the_value_within_300_ms(streaming):
    world = World()
    sender = world.connected()
    world.stream(sender, 20)
    world.restart_receiver()
    world.arrivals.clear()
    world.stream(sender, 30) if streaming else world.run(300)
    assert world.steps()[-1] == sender.step


@pytest.mark.parametrize("clean", [True, False])
def test_a_restarted_sensor_takes_its_loop_back(clean):
    world = World()
    first = world.connected()
    world.stream(first, 20)
    if clean:
        world.close(first)
    world.senders.remove(first)
    world.run(10 if clean else 300)
    second = world.sensor()
    world.stream(second, 5)
    assert (world.arrivals[-1].run, world.arrivals[-1].step) == (second.run, 4)
    assert not world.reported("refused")


def test_a_second_sensor_is_refused_at_both_ends_until_the_first_stops():
    world = World()
    first, second = world.connected(), world.sensor()
    world.offer(first, 1)
    world.offer(second, 2)
    world.run(1000)
    world.delays = lambda frame, up: [4] * (world.random.random() < 0.8)
    world.run(10_000)
    assert (first.state, second.state) == ("up", "loop_in_use")
    assert sorted(side for side, _ in world.reported("refused")) == ["receiver", "sensor"]
    assert [arrival.x for arrival in world.arrivals] == [(1.0,)]
    world.delays = lambda frame, up: [4]
    world.close(first)
    world.run(1100)
    assert world.arrivals[-1].x == (2.0,)


def test_a_holder_that_was_only_unheard_keeps_its_loop():
    world = World()
    first = world.connected()
    world.offer(first, 1)
    world.run(20)
    world.senders.remove(first)
    world.run(400)
    second = world.connected()
    world.senders.append(first)
    world.run(2000)
    world.offer(second, 2)
    world.offer(first, 3)
    world.run(20)
    assert (first.state, second.state) == ("up", "loop_in_use")
    assert [arrival.x for arrival in world.arrivals] == [(1.0,), (3.0,)]


def test_different_codecs_refuse_each_other():
    world = World()
    world.offer(world.sensor(codec=FLOAT32), 1)
    world.run(3000)
    assert [fields["reason"] for _, fields in world.reported("refused")] == ["codec_mismatch"] * 2
    assert not world.arrivals


def test_a_key_speaks_only_for_its_loops():
    world = World()
    world.restart_receiver(Keyring([KEY], {2: [OTHER_KEY]}))
    pairs = [(1, KEY), (2, OTHER_KEY), (2, KEY), (3, OTHER_KEY), (4, Key(b"x" * 32))]
    senders = [world.sensor(loop, key) for loop, key in pairs]
    world.run(500)
    assert [sender.state for sender in senders] == ["up", "up", "connecting", "connecting", "connecting"]
    assert set(world.bad) == {"unknown_key"}


def test_keys_rotate_without_a_gap_and_a_revoked_one_stops_at_once():
    world = World()
    sender = world.connected()
    sender.dialer.redial(OTHER_KEY)
    world.stream(sender, 50)
    world.receiver.set_keys(Keyring([KEY, OTHER_KEY]))
    world.stream(sender, 50)
    world.receiver.set_keys(Keyring([OTHER_KEY]))
    world.stream(sender, 50)
    world.receiver.set_keys(Keyring([KEY]))
    world.stream(sender, 50)
    assert world.steps() == list(range(150))


@pytest.mark.parametrize("restart", [False, True])
def test_replaying_everything_disturbs_nothing(restart):
    world = World()
    world.delays = lambda frame, up: [4] * (world.now_ms > 500)
    old = world.sensor()
    world.stream(old, 100)
    world.close(old)
    world.run(10)
    if restart:
        world.restart_receiver()
    sender = world.connected()
    world.stream(sender, 5)
    recorded = [(frame, True) for frame in world.up] + [(frame, False) for frame in world.down]
    for log in (world.arrivals, world.events, world.announced):
        log.clear()
    for frame, up in recorded * 2:
        world.inject(frame, sender, up)
        world.stream(sender, 1)
    assert world.steps() == list(range(5, sender.step + 1))
    assert (world.events, world.announced, sender.tally.handshakes) == ([], [], 1)
    assert len(world.receiver.loops[1].pending) <= MAX_PENDING


def test_no_bit_of_any_frame_can_be_changed():
    world = World()
    world.delays = lambda frame, up: []
    sender = world.sensor()
    world.offer(sender, 1)
    kinds = set()
    passed = {True: 0, False: 0}
    for _ in range(4):
        for up, sent in ((True, world.up), (False, world.down)):
            for frame in sent[passed[up] :]:
                answers, bad = len(world.down), world.bad.total()
                for bit in range(8 * len(frame)):
                    world.inject((int.from_bytes(frame) ^ 1 << bit).to_bytes(len(frame)), sender, up)
                assert world.bad.total() - bad == 8 * len(frame)
                del world.down[answers:]
                world.inject(frame, sender, up)
                kinds.add(frame[0] & 15)
            passed[up] = len(sent)
        world.run(1)
    assert kinds == {frames.HELLO, frames.WELCOME, frames.SYNC, frames.SAMPLE, frames.ACK}
    assert [arrival.x for arrival in world.arrivals] == [(1.0,)]


def test_no_nonce_repeats_under_a_key(monkeypatch):
    used = {}
    make = Key.cipher

    class Watched:
        def __init__(self, key, purpose, randoms):
            self.name, self.real = (key.id, purpose, randoms), make(key, purpose, randoms)
            self.decrypt = self.real.decrypt

        def encrypt(self, nonce, data, bound):
            assert used.setdefault((self.name, nonce), (data, bound)) == (data, bound)
            return self.real.encrypt(nonce, data, bound)

    monkeypatch.setattr(Key, "cipher", lambda *arguments: Watched(*arguments))
    world = World()
    world.delays = lambda frame, up: [world.random.uniform(1, 150) for _ in range(world.random.randrange(3))]
    sender, _ = world.sensor(), world.sensor()
    for _ in range(6):
        world.stream(sender, 300)
        world.restart_receiver()
    assert len(used) > 300


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.integers(0x20, 0x3F), st.integers(0, 2), st.binary(max_size=120)), max_size=30))
def test_fuzzed_frames_are_counted_and_ignored(noise):
    world = World()
    sender = world.connected()
    for first, counter, rest in noise:
        for frame in (rest, bytes([first, 1, 0, counter, 0]) + rest):
            world.inject(frame, sender, True)
            world.inject(frame, sender, False)
    assert world.bad.total() == 4 * len(noise)
    world.stream(sender, 3)
    assert world.steps() == [0, 1, 2]


@pytest.mark.parametrize("text", [KEY_TEXT, KEY_TEXT.upper(), f"# tank\r\n\r\n {KEY_TEXT.strip()} \r\n"])
def test_the_key_format_opens(text):
    assert parse_key(text, "key").id == KEY.id


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "not a file with"), (KEY_TEXT[:-5], "damaged"), (KEY_TEXT.replace("-1", "-2"), "upgrade")],
)
def test_a_bad_key_file_is_named(text, message):
    with pytest.raises(GotlError, match=message) as caught:
        parse_key(text, "tank.key")
    assert "tank.key" in str(caught.value)
