"""The serial link against a fake bridge on a real pty, in health and through faults."""

import asyncio
import fcntl
import json
import os
import random
import resource
import time
from pathlib import Path

import pytest

from gotl.links import serial as serial_link
from gotl.links import serial_outbox, serial_port
from gotl.links.serial import SerialLink
from gotl_protocol.radio import bridge
from support.fake_bridge import FakeBridge
from support.link_listener import Recorder, reaches, until


@pytest.fixture
async def radio(tmp_path):
    first = FakeBridge(tmp_path / "pci-0000:00:14.0-usb-0:1:1.0-port0").plug()
    yield first
    for each in first.air:
        each.unplug()


@pytest.fixture
async def start(radio, monkeypatch):
    """Starts links. At the end, each must have reported every frame it took, and nothing may have raised."""
    monkeypatch.setattr(serial_link, "REOPEN_S", 0.01)
    monkeypatch.setattr(serial_link, "STALL_S", 30)  # a loaded machine is not the fault under test
    raised, started = [], []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: raised.append(context))

    class CountingLink(SerialLink):
        taken = 0

        def send(self, *args, **kwargs):
            reported = len(self._listener.done)
            took = super().send(*args, **kwargs)
            assert len(self._listener.done) == reported
            self.taken += took
            return took

    async def start(url=radio.url, loop=1, state="up"):
        link, heard = CountingLink(url, loop), Recorder()
        started.append((link, heard))
        await link.start(heard)
        await reaches(link, state)
        return link, heard

    yield start
    for link, heard in started:
        await link.close()
        assert len(heard.done) == link.taken
    assert not raised


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(serial_link, "TICK_S", 0.02)
    monkeypatch.setattr(serial_link, "POLL_S", 0.05)


async def carries_a_frame(link, radio):
    await reaches(link, "up")
    frame = os.urandom(20)
    assert link.send(frame, 1)
    await until(lambda: frame in [send.frame for send in radio.transmitted])


async def is_idle():
    before = time.process_time()
    await asyncio.sleep(0.4)
    return time.process_time() - before < 0.15


def descriptors():
    return len(list(Path("/proc/self/fd").iterdir()))


async def fill(radio):
    """Stop reading the port and use up the kernel's buffer, which frees some room a moment later."""
    radio.pause_reading()
    for _ in range(3):
        with pytest.raises(BlockingIOError):
            while True:
                os.write(radio.slave, b"x")
        await asyncio.sleep(0.01)


async def test_default_addresses_join_two_sensors_to_a_receiver(radio, start, tmp_path):
    receiver, at_receiver = await start(loop=None)
    sensors = {
        loop: await start(FakeBridge(tmp_path / f"s{loop}", radio.air).plug().url, loop) for loop in (0, 7)
    }
    for loop, (link, _) in sensors.items():
        assert link.send(bytes([0x7E, 0x7D, 0x11, loop]) * 29, loop)
    await until(lambda: len(at_receiver.frames) == 2)
    for frame, peer in at_receiver.frames:
        assert receiver.send(frame[:4], frame[3], peer)
    for loop, (_, heard) in sensors.items():
        await until(lambda heard=heard: heard.frames and heard.done)
        assert heard.frames == [(bytes([0x7E, 0x7D, 0x11, loop]), 0xFFFD)]
        assert heard.done == [(loop, True)]


async def test_the_url_configures_the_radio_and_status_shows_it(radio, start):
    radio.firmware = b"odd\x1b[2J\xff"
    radio.outcome = bridge.Outcome.NO_ACK
    link, heard = await start(radio.url + "?address=5&peer=9&channel=15&pan=0xBEEF&power=-7")
    assert radio.settings == bridge.Configure(15, 0xBEEF, 5, -7, 115200)
    link.send(b"x", 1)
    await until(lambda: link.describe()["radio"]["counters"].get("no_ack") == 1)
    assert heard.done == [(1, False)]
    assert radio.transmitted[0].destination == 9
    assert json.loads(json.dumps(link.describe()))["radio"]["firmware"] == r"odd\x1b[2J\xff"


async def test_frames_that_do_not_fit_are_refused(start):
    link, _ = await start()
    assert not link.send(bytes(117), 1)
    assert not link.send(b"", 1)
    assert link.describe()["drops"]["bad_length"] == 2


async def test_a_missing_device_is_named_once_and_retried_quietly(radio, start, monkeypatch):
    radio.unplug()
    radio.path.symlink_to(radio.path.with_name("gone"))
    monkeypatch.setattr(serial_link, "REOPEN_S", 0.2)
    link, heard = await start(state="missing")
    assert not link.send(b"x", 1)
    assert await is_idle()
    [(up, detail)] = heard.changes
    assert not up and str(radio.path) in detail and "No such file" in detail
    assert link.describe()["drops"]["link_down"] == 1
    radio.plug()
    await carries_a_frame(link, radio)


async def test_a_plain_file_is_not_a_port(start, tmp_path):
    (tmp_path / "notes").write_text("keep")
    link, _ = await start(f"serial://{tmp_path}/notes", state="unusable")
    assert "not a serial port" in link.describe()["detail"]
    assert (tmp_path / "notes").read_text() == "keep"


async def test_fifty_replugs_under_load_leak_nothing(radio, start):
    link, heard = await start()
    before = descriptors()
    for _ in range(50):
        assert link.send(b"before", 1)
        radio.unplug()
        assert link.send(b"into the void", 1)
        await reaches(link, "missing")
        assert len(heard.done) == link.taken
        radio.plug()
        await carries_a_frame(link, radio)
    assert descriptors() == before


async def test_a_device_that_vanishes_just_after_opening(radio, start):
    radio.deaf = True
    link, _ = await start(state="connecting")
    radio.unplug()
    await until(lambda: "brltty" in link.describe()["detail"])
    radio.deaf = False
    radio.plug()
    await carries_a_frame(link, radio)


async def test_a_locked_port_is_left_alone_until_it_is_free(radio, start):
    fcntl.flock(radio.slave, fcntl.LOCK_EX)
    link, _ = await start(state="locked")
    assert "ModemManager" in link.describe()["detail"]
    fcntl.flock(radio.slave, fcntl.LOCK_UN)
    await carries_a_frame(link, radio)
    await start(state="locked")
    await carries_a_frame(link, radio)


async def test_a_deaf_radio_with_boot_text_comes_up_without_reopening(radio, start, impatient):
    radio.deaf = True
    link, _ = await start(state="connecting")
    radio.write(b"Booting ~ v1\r\nAT+GCAP\r\n" * 40)
    assert "flash" in (await reaches(link, "silent"))["detail"]
    radio.deaf = False
    await carries_a_frame(link, radio)
    assert link.describe()["opens"] == 1
    assert link.describe()["serial_errors"] > 0


async def test_a_port_that_echoes_is_not_taken_for_a_radio(radio, start, impatient):
    radio._handle = radio.say
    link, _ = await start(state="silent")
    assert link.describe()["ignored"] > 0


async def test_a_radio_that_goes_deaf_gives_its_frames_back(radio, start, impatient):
    link, heard = await start()
    radio.deaf = True
    link.send(b"x", 3)
    await reaches(link, "silent")
    assert heard.done == [(3, False)]
    radio.deaf = False
    await carries_a_frame(link, radio)


@pytest.mark.parametrize("baud", [115200, 460800])
@pytest.mark.parametrize("notice", ["heard", "lost"])
async def test_a_radio_that_resets_is_configured_again(radio, start, baud, notice):
    link, heard = await start(f"{radio.url}?baud={baud}")
    radio.airtime_s = None
    link.send(b"x", 3)
    await until(lambda: radio.queue)
    radio.mangle = lambda data: data if notice == "heard" else b""
    radio.reset()
    radio.mangle, radio.airtime_s = bytes, 0
    await until(lambda: heard.done == [(3, False)])
    await carries_a_frame(link, radio)
    assert radio.baud == baud


async def test_a_restarted_host_finds_the_radio_at_the_fast_rate(radio, start):
    first, _ = await start(radio.url + "?baud=460800")
    await first.close()
    second, _ = await start(radio.url + "?baud=460800")
    await carries_a_frame(second, radio)


async def test_a_slow_frame_is_waited_for_and_a_stuck_one_is_not(radio, start, impatient, monkeypatch):
    link, heard = await start()
    radio.airtime_s = 0.2
    link.send(b"slow", 1)
    await until(lambda: heard.done)
    monkeypatch.setattr(serial_link, "STUCK_S", 0.2)
    radio.airtime_s = None
    link.send(b"stuck", 2)
    await until(lambda: link.describe()["handshakes"] == 2)
    assert heard.done == [(1, True), (2, False)]
    assert not radio.queue


@pytest.mark.parametrize(
    ("fault", "value", "said"), [("version", 2, "protocol 2"), ("accepts", False, "refuses")]
)
async def test_an_incompatible_radio_is_explained(radio, start, fault, value, said):
    setattr(radio, fault, value)
    link, _ = await start(state="incompatible")
    assert said in link.describe()["detail"]
    assert not link.send(b"x", 1)


async def test_a_full_port_neither_blocks_nor_spins(radio, start, monkeypatch):
    link, heard = await start()
    await fill(radio)
    taken = [link.send(b"%d" % number, 1) for number in range(500)]
    assert sum(taken) - serial_outbox.MAX_WAITING in (0, 1)  # the unwritten message is a poll or a frame
    assert link.describe()["drops"]["queue_full"] == 500 - sum(taken)
    assert await is_idle()
    monkeypatch.setattr(serial_link, "SILENT_TICKS", 3)
    await reaches(link, "blocked")
    assert len(heard.done) == sum(taken)
    monkeypatch.setattr(serial_link, "SILENT_TICKS", 15)
    radio.resume_reading()
    await carries_a_frame(link, radio)
    assert len(radio.transmitted) == 1
    assert await is_idle()


async def test_unplugging_a_full_port(radio, start):
    link, _ = await start()
    await fill(radio)
    link.send(b"x", 1)
    radio.unplug()
    await reaches(link, "missing")
    radio.plug()
    await carries_a_frame(link, radio)


async def test_short_writes_at_every_offset_never_interleave(radio, start, monkeypatch):
    link, heard = await start()
    write = serial_port._Descriptor.write
    frames = []
    for size in range(1, 45):
        monkeypatch.setattr(
            serial_port._Descriptor, "write", lambda self, data, n=size: write(self, data[:n])
        )
        for _ in range(3):
            frames.append(bytes([len(frames)]) + b"~}" * 8)
            link.send(frames[-1], 1)
        await until(lambda: len(heard.done) == len(frames))
    assert [send.frame for send in radio.transmitted] == frames
    assert radio.deframer.errors == 0


async def test_frames_do_not_grow_old_waiting_for_a_slot(radio, start):
    radio.slots, radio.airtime_s = 1, None
    link, heard = await start()
    link.send(b"held", 1)
    link.send(b"waiting", 2)
    await until(lambda: heard.done)
    assert heard.done == [(2, False)]
    assert link.describe()["drops"]["expired"] == 1


async def test_a_noisy_line_corrupts_nothing_and_frees_every_slot(radio, start, impatient):
    link, heard = await start(radio.url + "?address=1&peer=2")
    rng = random.Random(7)

    def mangle(data):
        at = rng.randrange(len(data))
        damage = [b"", bytes([data[at] ^ 1 << rng.randrange(8)]), b"\0" + data[at : at + 1]]
        return data[:at] + rng.choice(damage) + data[at + 1 :] if rng.random() < 0.3 else data

    radio.mangle = mangle
    frames = [rng.randbytes(20) for _ in range(200)]
    for frame in frames:
        await until(lambda: link.describe()["pending"] < 12)
        link.send(frame, 1, peer=1)  # to itself, so that the frame crosses the line twice
    await until(lambda: len(heard.done) == link.taken)
    assert 50 < len(heard.frames) < 200
    assert {frame for frame, _ in heard.frames} <= set(frames)
    assert link.describe()["drops"]["lost_on_port"] > 0


async def test_frames_that_piled_up_during_a_stall_are_dropped(radio, start, monkeypatch):
    link, heard = await start()
    monkeypatch.setattr(serial_link, "STALL_S", 0.3)
    for _ in range(300):
        radio.say(bridge.Received(2, -50, b"stale" * 4))
    time.sleep(0.35)
    await until(lambda: link.describe()["handshakes"] > 1)
    monkeypatch.setattr(serial_link, "STALL_S", 30)
    await carries_a_frame(link, radio)
    radio.say(bridge.Received(2, -50, b"fresh"))
    await until(lambda: heard.frames)
    assert heard.frames == [(b"fresh", 2)]
    assert any("did not run" in detail for _, detail in heard.changes)


async def test_a_process_with_over_a_thousand_descriptors(radio, start):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
    held = [os.dup(radio.master) for _ in range(1024)]
    try:
        link, _ = await start()
        await carries_a_frame(link, radio)
    finally:
        for fd in held:
            os.close(fd)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


async def test_closing_while_opening_leaks_nothing(radio):
    before = descriptors()
    link = SerialLink(radio.url, 1)
    await link.start(Recorder())
    await asyncio.sleep(0)
    await link.close()
    assert descriptors() == before
    assert link.describe()["state"] == "closed"


async def test_a_listener_that_raises_does_not_end_the_link(radio):
    raised = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: raised.append(context["exception"]))
    link, heard = SerialLink(radio.url, 1), Recorder()
    heard.on_link = lambda *_: raised or 1 / 0
    await link.start(heard)
    await carries_a_frame(link, radio)
    await link.close()
    assert [type(error) for error in raised] == [ZeroDivisionError]
