"""The serial links on real ptys, in health and through faults of the port.

`tests/firmware/test_conversation.py` has the faults of the bridge, on virtual time.
"""

import asyncio
import errno
import fcntl
import json
import os
import resource
import termios
import time
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from gotl.links.dispatch import open_link
from gotl.links.serial_port import PortError
from gotl_protocol.radio import bridge
from gotl_protocol.radio.framing import Deframer, enframe
from support.link_listener import Recorder, reaches, until
from support.ptys import Pty, PtyRadio


@pytest.fixture
async def radio(tmp_path):
    first = PtyRadio(tmp_path / "pci-0000:00:14.0-usb-0:1:1.0-port0").plug()
    yield first
    for each in first.air:
        each.unplug()


@pytest.fixture
async def modem(tmp_path):
    port = Pty(tmp_path / "modem").plug()
    port.url += "?radio=modem"
    yield port
    port.unplug()


@pytest.fixture
async def start(radio):
    """Starts links. Nothing may have raised by the end."""
    raised = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: raised.append(context))
    async with AsyncExitStack() as stack:

        async def start(url=radio.url, address=1, state="up"):
            link, heard = open_link(url, address), Recorder()
            stack.push_async_callback(link.close)
            await link.start(heard)
            await reaches(link, state)
            return link, heard

        yield start
    assert not raised


async def carries_a_frame(link, heard):
    """To its own address, so that the frame crosses the line twice."""
    await reaches(link, "up")
    frame = os.urandom(20)
    assert link.send(frame, 1, 1)
    await until(lambda: (frame, 1) in heard.frames)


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
    receiver, at_receiver = await start(address=None)
    sensors = {n: await start(PtyRadio(tmp_path / f"s{n}", radio.air).plug().url, n) for n in (0, 7)}
    for number, (link, _) in sensors.items():
        assert link.send(bytes([0x7E, 0x7D, 0x11, number]) * 29, number)
    await until(lambda: len(at_receiver.frames) == 2)
    for frame, peer in at_receiver.frames:
        assert receiver.send(frame[:4], 0, peer)
    for number, (_, heard) in sensors.items():
        await until(lambda heard=heard: heard.frames and heard.done)
        assert heard.frames == [(bytes([0x7E, 0x7D, 0x11, number]), 0xFFFD)]
        assert heard.done == [(number, True)]


async def test_the_url_configures_the_radio_and_status_shows_it(radio, start):
    link, heard = await start(radio.url + "?address=5&peer=9&channel=15&pan=0xBEEF&power=-7&retries=2")
    assert radio.bridge.settings == bridge.Configure(15, 0xBEEF, 5, -7, 460800, 2)
    assert termios.tcgetattr(radio.slave)[4] == termios.B460800
    link.send(b"x", -3)
    await until(lambda: link.describe()["radio"]["counters"].get("no_ack") == 1)
    assert heard.done == [(-3, False)]
    assert json.loads(json.dumps(link.describe()))["radio"]["firmware"] == "gotl radio"


async def test_a_missing_device_is_named_once_and_retried_quietly(radio, start):
    radio.unplug()
    radio.path.symlink_to(radio.path.with_name("gone"))
    link, heard = await start(state="missing")
    assert not link.send(b"x", 1)
    assert await is_idle()
    [(up, detail)] = heard.changes
    assert not up and str(radio.path) in detail and "No such file" in detail
    assert link.describe()["drops"]["link_down"] == 1
    radio.plug()
    await carries_a_frame(link, heard)


async def test_a_plain_file_is_not_a_port(start, tmp_path):
    (tmp_path / "notes").write_text("keep")
    link, _ = await start(f"serial://{tmp_path}/notes", state="unusable")
    assert "not a serial port" in link.describe()["detail"]
    assert (tmp_path / "notes").read_text() == "keep"


@pytest.mark.parametrize(
    ("code", "remedy"), [(errno.EACCES, "dialout"), (errno.EPERM, "DeviceAllow=/dev/ttyAMA0 rw")]
)
def test_a_file_mode_and_a_sandbox_have_their_own_remedies(code, remedy):
    assert remedy in str(PortError("/dev/ttyAMA0", OSError(code, "")))


async def test_replugs_under_load_leak_nothing_and_report_every_frame(radio, start):
    link, heard = await start()
    before = descriptors()
    for turn in range(8):
        assert link.send(b"before", 2)
        radio.unplug()
        assert link.send(b"into the void", 3)
        await reaches(link, "missing")
        assert len(heard.done) == 3 * turn + 2
        radio.plug()
        await carries_a_frame(link, heard)
    assert descriptors() == before


async def test_a_device_that_vanishes_just_after_opening(radio, start):
    radio.deaf = True
    link, heard = await start(state="connecting")
    radio.unplug()
    await until(lambda: "brltty" in link.describe()["detail"])
    radio.deaf = False
    radio.plug()
    await carries_a_frame(link, heard)


async def test_a_locked_port_is_left_alone_until_it_is_free(radio, start):
    fcntl.flock(radio.slave, fcntl.LOCK_EX)
    link, heard = await start(state="locked")
    assert "ModemManager" in link.describe()["detail"]
    fcntl.flock(radio.slave, fcntl.LOCK_UN)
    await carries_a_frame(link, heard)
    await start(state="locked")
    await carries_a_frame(link, heard)


async def test_a_full_port_neither_blocks_nor_spins(radio, start):
    link, heard = await start()
    await fill(radio)
    taken = sum(link.send(b"%d" % number, 0, 1) for number in range(500))
    assert 0 < link.describe()["drops"]["queue_full"] == 500 - taken
    assert await is_idle()
    await reaches(link, "blocked")
    assert len(heard.done) == taken
    radio.resume_reading()
    await carries_a_frame(link, heard)
    assert len(heard.frames) == 1
    assert await is_idle()


async def test_unplugging_a_full_port(radio, start):
    link, heard = await start()
    await fill(radio)
    link.send(b"x", 1)
    radio.unplug()
    await reaches(link, "missing")
    radio.plug()
    await carries_a_frame(link, heard)


async def test_frames_that_overfill_the_port_never_interleave(modem, start):
    link, _ = await start(modem.url + "&max_frame=1200")
    frames, deframer, read = [], Deframer(1200), []
    for _ in range(10):
        while link.send(frame := os.urandom(1200), 0):
            frames.append(frame)
        await until(lambda: read.extend(deframer.feed(modem.take())) or read == frames)
    assert link.describe()["drops"]["queue_full"] == 10
    assert deframer.errors == 0


async def test_a_process_with_over_a_thousand_descriptors(radio, start):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
    held = [os.dup(radio.master) for _ in range(1024)]
    try:
        await carries_a_frame(*await start())
    finally:
        for fd in held:
            os.close(fd)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


async def test_closing_while_opening_leaks_nothing(radio):
    before = descriptors()
    link = open_link(radio.url, 1)
    await link.start(Recorder())
    await asyncio.sleep(0)
    await link.close()
    assert descriptors() == before
    assert link.describe()["state"] == "closed"


async def test_a_listener_that_raises_does_not_end_the_link(radio):
    raised = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: raised.append(context["exception"]))
    link, heard = open_link(radio.url, 1), Recorder()
    heard.on_link = lambda *_: raised or 1 / 0
    await link.start(heard)
    await carries_a_frame(link, heard)
    await link.close()
    assert [type(error) for error in raised] == [ZeroDivisionError]


@pytest.mark.parametrize("rtscts", [0, 1])
async def test_a_modem_gets_its_port_settings_and_nothing_but_frames(modem, start, rtscts):
    link, heard = await start(f"{modem.url}&baud=9600&rtscts={rtscts}&max_frame=50")
    _, _, control, _, speed, _, _ = termios.tcgetattr(modem.slave)
    assert (speed, bool(control & termios.CRTSCTS)) == (termios.B9600, rtscts)
    assert not link.send(bytes(51), 0)
    assert link.send(b"~" * 50, 0)
    assert len(enframe(b"frame")) == len(b"frame") + link.overhead_bytes
    modem.write(b"SiK 2.0 on HM-TRP\r\n" + enframe(b"spoilt")[:-2] + enframe(bytes(1200), 1200))
    await until(lambda: heard.frames and modem.heard)
    assert heard.frames == [(bytes(1200), None)]
    assert modem.take() == enframe(b"~" * 50)
    assert link.describe()["serial_errors"] == 2
    assert not heard.done


async def test_a_modem_at_an_odd_rate_is_taken_back_after_a_replug(modem, start):
    link, _ = await start(modem.url + "&baud=74880")
    modem.unplug()
    await reaches(link, "missing")
    modem.plug()
    await reaches(link, "up")
    assert link.send(b"again", 0)
    await until(lambda: modem.heard == enframe(b"again"))
