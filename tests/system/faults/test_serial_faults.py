"""What users of serial radios report, against both daemons as processes. The radios are ptys."""

import asyncio
import fcntl
import os
import random
import threading
import time
from contextlib import suppress
from types import SimpleNamespace

import pytest

from gotl_models.lab.process import descriptors
from support.daemons import PATIENCE_S, Rig, wait_for
from support.ptys import PtyRadio
from support.watching import core_share, flows, is_answered, watched

ROLES = pytest.mark.parametrize("role", ["sensor", "receiver"])


@pytest.fixture(scope="module")
def site():
    """Daemons that were started before their radios were there, and are never restarted."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    def do(action):
        async def call():
            return action()

        return asyncio.run_coroutine_threadsafe(call(), loop).result(PATIENCE_S)

    with Rig() as rig:
        air = []
        names = {"sensor": "platform-xhci-hcd.0-usb-0:1.2:1.0-port0", "receiver": "usb-Zolertia-if00-port0"}
        radios = {role: PtyRadio(rig.folder / name, air) for role, name in names.items()}
        radios["receiver"].path.symlink_to("/dev/gone")
        try:
            receiver = rig.receiver("--link", radios["receiver"].url, wait=False)
            sensor = rig.sensor("--link", radios["sensor"].url, "--policy", "all")
            daemons = {"sensor": sensor, "receiver": receiver.ready()}
            before = {role: wait_link(daemon, "missing") for role, daemon in daemons.items()}
            for radio in radios.values():
                do(radio.plug)
            yield SimpleNamespace(rig=rig, do=do, radios=radios, daemons=daemons, before=before, **daemons)
        finally:
            for radio in radios.values():
                do(radio.unplug)
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()


@pytest.fixture
def witness(site):
    with watched(site.sensor, site.receiver) as witness:
        flows(witness)
        yield witness


def wait_link(daemon, *states):
    return wait_for(lambda: (status := daemon.status())["link"]["state"] in states and status)


@ROLES
def test_a_missing_or_dangling_port_is_named_and_taken_when_it_comes(site, witness, role):
    status = site.before[role]
    assert not status["healthy"]
    assert f"{site.radios[role].path} (No such file or directory)" in status["problems"][0]


@ROLES
def test_an_unplugged_radio_costs_nothing_and_is_taken_back(site, witness, role):
    daemon, radio = site.daemons[role], site.radios[role]
    lines = len(daemon.events())
    site.do(radio.unplug)
    wait_link(daemon, "missing")
    assert core_share(daemon, 1.0) < 0.25
    is_answered(witness)
    wait_for(lambda: witness.counts["stale"])
    assert len(daemon.events()) - lines < 10
    site.do(radio.plug)
    wait_for(lambda: witness.counts["live"])


def test_replugs_leak_no_descriptor(site, witness):
    before = [descriptors(daemon.process.pid) for daemon in site.daemons.values()]
    for _ in range(10):
        for step in ("unplug", "plug"):
            for radio in site.radios.values():
                site.do(getattr(radio, step))
        flows(witness)
    wait_for(
        lambda: all(
            descriptors(d.process.pid) <= n for d, n in zip(site.daemons.values(), before, strict=True)
        )
    )


def test_a_radio_that_stops_reading_neither_blocks_nor_spins(site, witness):
    radio = site.radios["sensor"]
    site.do(radio.pause_reading)
    for size in (1024, 1):
        with pytest.raises(BlockingIOError):
            while True:
                os.write(radio.slave, bytes(size))
    wait_link(site.sensor, "blocked", "silent")
    is_answered(witness)
    assert core_share(site.sensor, 0.5) < 0.25
    site.do(radio.resume_reading)
    flows(witness)
    assert core_share(site.sensor, 0.5) < 0.25


def test_five_times_what_the_radio_carries_builds_no_queue(site):
    radio = site.radios["sensor"]
    radio.take_ms(25)
    before = site.sensor.loop()
    with watched(site.sensor, site.receiver, rate_hz=200) as witness:
        flows(witness)
        longest = 0
        while witness.counts["sent"] < 400:
            longest = max(longest, site.sensor.status()["link"]["pending"])
            time.sleep(0.05)
    radio.take_ms(0.01)
    assert longest <= 4
    wait_for(lambda: site.receiver.loop()["step"] == site.sensor.loop()["step"])
    after = site.sensor.loop()
    taken, dropped = (after["samples"] - before["samples"], sum(after["dropped"].values()))
    dropped -= sum(before["dropped"].values())
    assert dropped > taken / 2
    # The rest went out as frames.
    assert taken - dropped <= after["frames"] - before["frames"]


def test_a_noisy_line_corrupts_nothing(site, witness):
    draw = random.Random(1)

    def mangle(data):
        at, noise = draw.randrange(len(data)), draw.randbytes(1)
        spoiled = (
            data[:at] + noise + data[at + 1 :],
            data[:at] + data[at + 1 :],
            data[:at] + noise + data[at:],
        )
        return draw.choice(spoiled) if draw.random() < 0.15 else data

    for radio in site.radios.values():
        radio.mangle = mangle
    wait_for(lambda: all(daemon.status()["link"]["serial_errors"] > 12 for daemon in site.daemons.values()))
    for radio in site.radios.values():
        radio.mangle = lambda data: data
    wait_for(lambda: site.sensor.status()["link"]["pending"] == 0)


def test_a_board_that_boots_on_open_is_opened_once(site, witness):
    radio = site.radios["sensor"]
    site.do(radio.unplug)
    opens = wait_link(site.sensor, "missing")["link"]["opens"]
    radio.deaf = True
    site.do(radio.plug)
    wait_link(site.sensor, "connecting", "silent")
    radio.write(b"Contiki booting...\r\nCC2538: ID 0xb964\r\n")
    time.sleep(1.0)
    radio.deaf = False
    assert wait_link(site.sensor, "up")["link"]["opens"] == opens + 1


def test_port_thieves_are_named_and_outlasted(site, witness):
    radio = site.radios["sensor"]
    site.do(radio.unplug)

    def plug_locked():
        fcntl.flock(radio.plug().slave, fcntl.LOCK_EX)

    site.do(plug_locked)
    assert "ModemManager" in wait_link(site.sensor, "locked")["problems"][0]
    fcntl.flock(radio.slave, fcntl.LOCK_UN)
    wait_link(site.sensor, "up")

    def probe():
        # The daemon may be writing at this instant, and a tty then turns a non-blocking writer away.
        with suppress(BlockingIOError):
            return os.write(radio.slave, b"AT\r\nAT+GCAP\r\n")

    wait_for(probe)
    radio.write(b"AT\r\nOK\r\n")
    flows(witness)
    site.do(radio.unplug)
    wait_for(lambda: "brltty" in site.sensor.status()["link"]["detail"])
    site.do(radio.plug)


def test_a_daemon_with_a_full_port_obeys_sigterm(site):
    radio = PtyRadio(site.rig.folder / "full")
    site.do(radio.plug)
    try:
        daemon = site.rig.sensor("--link", radio.url, "--policy", "all")
        wait_link(daemon, "up")
        site.do(radio.pause_reading)
        with pytest.raises(BlockingIOError):
            while True:
                os.write(radio.slave, bytes(1))
        assert "admitted" in daemon.app().ask({"x": 1})
        assert daemon.stop() == 0
    finally:
        site.do(radio.unplug)
