"""The host's side of the conversation against the firmware's own core, on virtual time."""

import random
import re
import struct
from dataclasses import replace

import pytest

from gotl_protocol.radio import bridge
from gotl_protocol.radio.framing import Deframer, enframe
from gotl_protocol.radio.host import BridgeHost
from gotl_protocol.radio.line import TICK_MS, Arrived, Changed, Finished
from gotl_protocol.radio.outbox import MAX_WAITING

SETTINGS = bridge.Configure(channel=26, pan=0xABCD, address=1, power_dbm=0, baud=460800, retries=0)
STEP_MS = 10


class Wire:
    """The host's line, with a board at its far end. Bytes at the wrong rate turn to zeros."""

    def __init__(self, boot):
        self._boot = boot
        self.now_ms = 0
        self.writable = True
        self.baud = bridge.BOOT_BAUD
        self.rates = bridge.BAUDS
        """Those that the host's port can be set to."""
        self.to_board = self.to_host = bytes
        """What the line does to bytes."""
        self.taken, self.events = [], []
        self.reset_board()

    def reset_board(self):
        self.board, self.board_baud = self._boot(), bridge.BOOT_BAUD

    def start_host(self, **changes):
        self.host = BridgeHost("/dev/radio", replace(SETTINGS, **changes), 9)
        self.host.on_open(self, self.now_ms)
        return self.host

    def write(self, data):
        if self.writable:
            self.board.do("serial", self.to_board(data) if self.baud == self.board_baud else bytes(len(data)))

    def discard_output(self):
        pass

    def set_baud(self, baud):
        self.baud = baud if baud in self.rates else self.baud

    def send(self, frame=b"sample"):
        token = 10**12 + len(self.taken)
        if not self.host.send(frame, token, None, self.now_ms):
            return None
        self.taken.append(token)
        return token

    def run(self, duration_ms):
        for _ in range(duration_ms // STEP_MS):
            self.board.do("run", 1000 * STEP_MS)
            self.now_ms += STEP_MS
            said = []
            for event, _, value in self.board.events:
                if event == "baud":
                    self.board_baud = int(value)
                elif event == "serial":
                    data = bytes.fromhex(value)
                    said.append(self.to_host(data) if self.baud == self.board_baud else bytes(len(data)))
            self.board.events = [event for event in self.board.events if event[0] == "transmit"]
            self.host.on_data(b"".join(said), self.now_ms)
            if self.now_ms % TICK_MS == 0:
                self.host.on_tick(self.now_ms)
            self.events += self.host.events
            self.host.events.clear()

    def reaches(self, state, within_ms):
        deadline_ms = self.now_ms + within_ms
        while self.host.state != state:
            assert self.now_ms < deadline_ms, self.host.detail
            self.run(STEP_MS)
        return self.host.describe()

    def carries_a_frame(self, within_ms):
        self.reaches("up", within_ms)
        token = self.send(b"proof")
        self.run(50)
        assert Finished(token, True) in self.events
        assert self.board.take("transmit")[-1][1].endswith(b"proof".hex())

    def seen(self, kind):
        return [event for event in self.events if isinstance(event, kind)]


@pytest.fixture
def wire(boot):
    """At the end, each frame that was taken must have been reported once."""
    wire = Wire(boot)
    yield wire
    wire.run(STEP_MS)
    wire.host.set_state("closed", "")
    reported = [event.token for event in [*wire.events, *wire.host.events] if isinstance(event, Finished)]
    assert sorted(reported) == wire.taken


@pytest.fixture
def host(wire):
    wire.start_host()
    wire.reaches("up", 50)
    return wire.host


def lose(data):
    return b""


def rewriting(change):
    """A line that replaces each of the bridge's messages by what `change` makes of it, if anything."""
    return lambda data: b"".join(
        enframe(bridge.encode(changed))
        for message in Deframer().feed(data)
        if (changed := change(bridge.decode(message)))
    )


def on_air(payload):
    return struct.pack("<HBHHH", 0x8841, 0, SETTINGS.pan, SETTINGS.address, 7) + payload


def test_an_idle_link_stays_up_at_the_fast_rate(wire, host):
    wire.run(10_000)
    assert [change.up for change in wire.seen(Changed)] == [False, True]
    assert wire.baud == wire.board_baud == host.describe()["baud"] == 460800
    wire.board.do("air", on_air(b"hello"))
    wire.carries_a_frame(0)
    assert wire.seen(Arrived) == [(b"hello", 7)]


def test_each_report_names_its_own_frame(wire):
    wire.start_host(retries=1)
    wire.reaches("up", 50)
    wire.board.do("lost_acks", 2)
    first, second = wire.send(), wire.send()
    wire.run(600)
    assert wire.seen(Finished) == [(first, False), (second, True)]
    assert wire.host.describe()["radio"]["counters"]["no_ack"] == 1


@pytest.mark.parametrize("best", [230400, 115200])
@pytest.mark.parametrize("fault", ["rates", "to_board", "to_host"])
def test_a_port_that_fails_at_the_fast_rate_falls_back(wire, fault, best):
    def garble(data):
        return data if wire.baud <= best else bytes(len(data))

    setattr(wire, fault, range(best + 1) if fault == "rates" else garble)
    host = wire.start_host()
    wire.carries_a_frame(6000)
    wire.run(5000)
    assert [change.up for change in wire.seen(Changed)] == [False, True]
    assert wire.board_baud == host.describe()["baud"] == best
    assert f"at {best} baud because the port fails at 460800" in host.detail
    wire.reset_board()
    wire.run(1000)
    wire.carries_a_frame(0)


def test_a_slow_answer_is_no_reason_to_fall_back(wire):
    wire.to_host = rewriting(lambda message: not isinstance(message, bridge.Status) and message)
    wire.start_host()
    wire.run(3000)
    wire.to_host = bytes
    assert wire.reaches("up", 1000)["baud"] == 460800


@pytest.mark.parametrize("baud", [115200, 460800])
@pytest.mark.parametrize("notice", [bytes, lose])
def test_a_radio_that_resets_is_configured_again(wire, baud, notice):
    wire.start_host(baud=baud)
    wire.reaches("up", 50)
    token = wire.send()
    wire.reset_board()
    wire.to_host = notice
    wire.run(STEP_MS)
    wire.to_host = bytes
    wire.run(700)
    assert wire.seen(Finished) == [(token, False)]
    wire.carries_a_frame(0)
    assert wire.board_baud == baud


@pytest.mark.parametrize(("baud", "within_ms"), [(460800, 200), (230400, 2300), (115200, 2300)])
def test_a_restarted_host_finds_the_radio_at_the_fast_rate(wire, host, baud, within_ms):
    wire.start_host(baud=baud)
    wire.carries_a_frame(within_ms)
    assert wire.board_baud == baud


def test_a_radio_that_goes_deaf_gives_its_frames_back(wire, host):
    wire.to_board = lose
    token = wire.send()
    assert "flash" in wire.reaches("silent", 1000)["detail"]
    assert wire.seen(Finished) == [(token, False)]
    wire.run(5000)
    wire.to_board = bytes
    wire.carries_a_frame(300)
    assert wire.board_baud == 460800


def test_a_port_that_echoes_is_not_taken_for_a_radio(wire):
    wire.write = lambda data: wire.host.on_data(data, wire.now_ms)
    wire.to_host = lose
    wire.start_host()
    assert wire.reaches("silent", 2000)["ignored"] > 0


def test_a_slow_frame_is_waited_for_and_a_stuck_one_is_not(wire, host):
    def hold(message):
        if isinstance(message, bridge.Status):
            return replace(message, held=b"\0")
        return not isinstance(message, bridge.Done) and message

    wire.to_host = rewriting(hold)
    token = wire.send()
    wire.run(4900)
    assert not wire.seen(Finished)
    wire.reaches("stuck", 300)
    assert wire.seen(Finished) == [(token, False)]
    wire.to_host = bytes
    wire.carries_a_frame(300)


@pytest.mark.parametrize(
    ("said", "words"),
    [
        # As the firmware of gotl 0.1.0 introduces itself.
        (bytes.fromhex("810100011004030201004b1200") + b"gotl bridge 0.1.0", r"older.*0\.1\.0.*flash"),
        (bridge.encode(bridge.Info(3, False, 0, 16, 1, b"odd\x1b[2J\xff")), r"newer.*odd\\x1b.*upgrade gotl"),
    ],
)
def test_other_firmware_is_named_once_with_the_remedy(wire, said, words):
    wire.to_host = lambda data: enframe(said)
    wire.start_host()
    wire.run(5000)
    _, (up, detail) = wire.seen(Changed)
    assert not up and wire.host.state == "incompatible" and re.search(words, detail)
    assert wire.send() is None


def test_refused_settings_are_explained(wire):
    wire.start_host(channel=5)
    assert "refuses" in wire.reaches("incompatible", 100)["detail"]


def test_frames_that_do_not_fit_are_refused(wire, host):
    assert wire.send(bytes(117)) is wire.send(b"") is None
    assert host.describe()["drops"]["bad_length"] == 2


def test_more_frames_than_slots_wait_their_turn(wire, host):
    tokens = [wire.send(bytes([number])) for number in range(40)]
    wire.run(300)
    assert wire.seen(Finished) == [(token, True) for token in tokens]


def test_behind_a_full_port_few_frames_wait_and_none_grows_old(wire, host):
    wire.writable = False
    assert sum(wire.send() is not None for _ in range(500)) == MAX_WAITING
    wire.run(360)
    assert len(wire.seen(Finished)) == host.describe()["drops"]["expired"] == MAX_WAITING
    wire.reaches("blocked", 1000)
    wire.writable = True
    wire.carries_a_frame(300)


def test_a_noisy_line_corrupts_nothing_and_frees_every_slot(wire, host):
    rng = random.Random(7)

    def mangle(data):
        at = rng.randrange(len(data))
        damage = [b"", bytes([data[at] ^ 1 << rng.randrange(8)]), b"\0" + data[at : at + 1]]
        return data[:at] + rng.choice(damage) + data[at + 1 :] if rng.random() < 0.3 else data

    wire.to_board = wire.to_host = mangle
    frames = [rng.randbytes(20) for _ in range(500)]
    for frame in frames:
        wire.send(frame)
        wire.board.do("air", on_air(frame))
        wire.run(20)
    wire.to_board = wire.to_host = bytes
    wire.run(500)
    arrived = {event.frame for event in wire.seen(Arrived)}
    sent = {bytes.fromhex(frame)[9:] for _, frame in wire.board.take("transmit")}
    assert 250 < len(arrived) < 500 and 250 < len(sent) < 500 and arrived | sent <= set(frames)
    assert host.describe()["pending"] == 0 < host.describe()["drops"]["lost_on_port"]


def test_frames_that_piled_up_during_a_stall_are_dropped(wire, host):
    wire.board.do("air", on_air(b"stale"))
    wire.now_ms += 1500
    wire.run(300)
    wire.board.do("air", on_air(b"fresh"))
    wire.carries_a_frame(0)
    assert wire.seen(Arrived) == [(b"fresh", 7)]
    assert any("did not run" in change.detail for change in wire.seen(Changed))
