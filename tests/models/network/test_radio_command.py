"""`gotl radio` as a process, with the daemons' own links on its ports."""

import asyncio
import json
import re
import signal
import socket
import subprocess
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from time import monotonic
from urllib.parse import urlsplit

import pytest

from gotl.links.dispatch import open_link

# Shows that the command runs on a gateway install.
WITHOUT_TRAIN = """
import sys
sys.modules.update(dict.fromkeys(["numba", "scipy", "polars", "onnx", "jax", "matplotlib", "cma"]))
from gotl.cli.main import main
main()
"""


class Host:
    def __init__(self):
        self.frames, self.done, self.up = asyncio.Queue(), asyncio.Queue(), asyncio.Event()

    def on_frame(self, frame, peer, waited_ms=0.0):
        self.frames.put_nowait((frame, peer))

    def on_done(self, loop, on_air):
        self.done.put_nowait((loop, on_air))

    def on_link(self, up, detail):
        if up:
            self.up.set()


@pytest.fixture
def start_radio():
    started = []

    def start(*words):
        command = [sys.executable, "-c", WITHOUT_TRAIN, "radio", "--json", *map(str, words)]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        return started[-1], json.loads(started[-1].stdout.readline())

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
async def connect():
    async with AsyncExitStack() as stack:

        async def connect(url, loop=None):
            host = Host()
            host.link = open_link(url, loop)
            await host.link.start(host)
            stack.push_async_callback(host.link.close)
            await soon(host.up.wait())
            return host

        yield connect


def soon(awaitable):
    return asyncio.wait_for(awaitable, 30)


@pytest.mark.parametrize("options", ["", "--receiver-per-loop", "--udp", "--udp --receiver-per-loop"])
async def test_each_sensor_reaches_its_receiver_and_is_answered(start_radio, connect, options):
    process, links = start_radio("--network", "ieee802154", "--loops", 2, *options.split())
    receivers = [await connect(url) for url in links.get("receivers", {1: links.get("receiver")}).values()]
    assert len(receivers) == (2 if "per-loop" in options else 1)
    for loop in (1, 2):
        sensor, receiver = (
            await connect(links["sensors"][str(loop)], loop),
            receivers[loop % len(receivers) - 1],
        )
        sample = bytes([loop, 0x7E, 0x7D, 0x0A, 0x0D, 0x03, 0x11])
        assert sensor.link.send(sample, loop)
        frame, peer = await soon(receiver.frames.get())
        assert frame == sample
        assert receiver.link.send(b"ack %d" % loop, loop, peer)
        assert (await soon(sensor.frames.get()))[0] == b"ack %d" % loop
        if sensor.link.reports_done:
            assert await soon(sensor.done.get()) == (loop, True)
    process.send_signal(signal.SIGTERM if options else signal.SIGINT)
    assert process.wait(30) == 0
    assert "4 of 4 frames arrived" in process.stderr.read()


async def test_sighup_changes_the_network_and_a_bad_file_does_not(start_radio, connect, tmp_path: Path):
    file = tmp_path / "site.toml"
    file.write_text('base = "ieee802154"')
    process, links = start_radio("--network", file, "--loops", 1, "--udp")
    receiver, sensor = await connect(links["receiver"]), await connect(links["sensors"]["1"], 1)
    for text, said in (('base = "ieee802154"\ndelay_ms = 200', "again"), ("loss = ", "stays as it was")):
        file.write_text(text)
        process.send_signal(signal.SIGHUP)
        assert said in process.stderr.readline()
        sent_s = monotonic()
        sensor.link.send(b"sample", 1)
        await soon(receiver.frames.get())
        assert monotonic() - sent_s >= 0.2


def test_an_ip_link_carries_large_datagrams_for_several_gateways_and_can_be_changed(start_radio, tmp_path):
    (tmp_path / "n.toml").write_text('base = "narrow"')
    process, links = start_radio("--network", tmp_path / "n.toml", "--loops", 2)
    ports = [("127.0.0.1", urlsplit(url).port) for url in links["sensors"].values()]
    with socket.socket(type=socket.SOCK_DGRAM) as receiver, socket.socket(type=socket.SOCK_DGRAM) as gateway:
        receiver.bind(("127.0.0.1", urlsplit(links["receiver"]).port))
        receiver.settimeout(5)
        gateway.settimeout(5)
        began_s = monotonic()
        for port in ports:
            gateway.sendto(bytes(1172), port)
        assert {receiver.recvfrom(2000) for _ in ports} == {(bytes(1172), port) for port in ports}
        assert monotonic() - began_s > 0.2  # they share 12 bytes a millisecond
        receiver.sendto(b"back", ports[1])
        assert gateway.recv(2000) == b"back"
        for text, answer in (('base = "testbed"', "another kind"), ('base = "narrow"\nloss = 1', "again.")):
            (tmp_path / "n.toml").write_text(text)
            process.send_signal(signal.SIGHUP)
            assert answer in process.stderr.readline()
        gateway.sendto(b"lost", ports[0])
        receiver.settimeout(0.3)
        with pytest.raises(TimeoutError):
            receiver.recv(2000)
    process.terminate()
    assert "3 of 4 frames arrived. 2,432 IP bytes were sent up and 32 down." in process.stderr.read()


async def test_modems_carry_frames_both_ways_at_their_air_rate_and_drop_an_excess(start_radio, connect):
    process, links = start_radio("--modem", 8000, "--buffer-bytes", 200)
    receiver, sensor = await connect(links["receiver"]), await connect(links["sensors"]["1"], 1)
    began_s = monotonic()
    assert sensor.link.send(b"~" * 50, 0)
    assert await soon(receiver.frames.get()) == (b"~" * 50, None)
    assert monotonic() - began_s > 0.1
    for _ in range(5):
        assert receiver.link.send(bytes(96), 0)
    for _ in range(2):
        assert await soon(sensor.frames.get()) == (bytes(96), None)
    process.terminate()
    assert re.search(r"of 604 bytes arrived. [1-3]\d\d found a buffer full", process.stderr.read())


@pytest.mark.parametrize(
    ("words", "said"),
    [("--modem 2400 --loops 2", "--loops does not go with --modem"), ("--baud 9600", "--baud needs --modem")],
)
def test_options_of_the_other_kind_are_refused(words, said):
    command = [sys.executable, "-m", "gotl", "radio", *words.split()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 2 and said in result.stderr
