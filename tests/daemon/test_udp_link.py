"""The UDP link on loopback, with a name server of the test's own."""

import asyncio
import socket
import threading
import time
from ipaddress import ip_address

import pytest

from gotl.links.udp import UdpLink
from gotl_protocol.errors import GotlError
from support.daemons import PATIENCE_S, free_port


class End:
    def __init__(self, link):
        self.link, self.frames = link, asyncio.Queue()

    def on_frame(self, frame, peer, waited_ms=0.0):
        self.waited_ms = waited_ms
        self.frames.put_nowait((frame, peer))

    def on_link(self, up, detail):
        pass

    async def hear(self):
        return await asyncio.wait_for(self.frames.get(), PATIENCE_S)

    async def aims_at(self, text):
        async with asyncio.timeout(PATIENCE_S):
            while f" at {text}:" not in self.link.describe()["detail"]:
                await asyncio.sleep(0.005)


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
async def start(port):
    ends = []

    async def start(host, listen=False):
        ends.append(End(UdpLink(host, port, listen=listen)))
        await ends[-1].link.start(ends[-1])
        return ends[-1]

    yield start
    for end in ends:
        await end.link.close()


@pytest.fixture
def names(monkeypatch):
    """A name's addresses, or a function that gives them."""
    known, real = {}, socket.getaddrinfo

    def getaddrinfo(host, port, type=0, flags=0):
        if host in known and not flags & socket.AI_NUMERICHOST:
            found = known[host]() if callable(known[host]) else known[host]
            return [each for address in found for each in real(address, port, type=type)]
        return real(host, port, type=type, flags=flags | socket.AI_NUMERICHOST)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return known


@pytest.mark.parametrize(("bound", "asked"), [("0.0.0.0", "127.0.0.2"), ("::", "127.0.0.2"), ("::", "::1")])
async def test_a_receiver_answers_from_the_address_that_was_asked(start, port, bound, asked):
    receiver = await start(bound, listen=True)
    family = socket.AF_INET if ip_address(asked).version == 4 else socket.AF_INET6
    with socket.socket(family, socket.SOCK_DGRAM) as asker:
        asker.settimeout(PATIENCE_S)
        asker.sendto(bytes(receiver.link.max_frame_bytes), (asked, port))
        frame, peer = await receiver.hear()
        assert len(frame) == 1200
        assert receiver.link.send(b"answer", 0, peer)
        assert asker.recvfrom(100)[1][:2] == (asked, port)


async def test_every_address_is_tried_in_the_resolvers_order_even_if_that_rotates(start, names):
    order = ["::1", "127.0.0.2", "127.0.0.3"]
    names["hub.test"] = lambda: list(order)
    sensor, seen = await start("hub.test"), []
    await sensor.aims_at("[::1]")
    for _ in range(2):
        sensor.link.try_elsewhere()
        seen.append(sensor.link.describe()["detail"].split()[-1].partition(":")[0])
        order.insert(0, order.pop())
        await asyncio.sleep(0.05)
    assert seen == ["127.0.0.2", "127.0.0.3"]


async def test_a_name_is_looked_up_again_and_a_failed_look_up_changes_nothing(start, names):
    names["hub.test"] = ["127.0.0.2"]
    old, new = await start("127.0.0.2", listen=True), await start("127.0.0.3", listen=True)
    sensor = await start("hub.test")
    await sensor.aims_at("127.0.0.2")
    del names["hub.test"]
    sensor.link.try_elsewhere()
    await asyncio.sleep(0.2)
    sensor.link.send(b"one", 0)
    assert (await old.hear())[0] == b"one"
    names["hub.test"] = ["127.0.0.3"]
    sensor.link.try_elsewhere()
    await sensor.aims_at("127.0.0.3")
    sensor.link.send(b"two", 0)
    assert (await new.hear())[0] == b"two"


async def test_a_late_answer_brings_the_sensor_back_and_a_hung_name_server_holds_nothing_up(start, names):
    names["hub.test"] = ["127.0.0.2", "::1"]
    receiver, sensor = await start("127.0.0.2", listen=True), await start("hub.test")
    await sensor.aims_at("127.0.0.2")
    sensor.link.send(b"hello", 0)
    _, peer = await receiver.hear()
    released = threading.Event()
    names["hub.test"] = lambda: released.wait() and ["127.0.0.2"]
    sensor.link.try_elsewhere()
    await sensor.aims_at("[::1]")
    assert sensor.link.overhead_bytes == 48
    receiver.link.send(b"welcome", 0, peer)
    await sensor.hear()
    sensor.link.send(b"sample", 0)
    assert (await receiver.hear())[0] == b"sample"
    released.set()


async def test_a_receiver_listens_on_every_address_of_its_name(start, names, port):
    names["hub.test"] = ["::1", "2001:db8::1", "127.0.0.2"]
    receiver = await start("hub.test", listen=True)
    assert receiver.link.describe()["addresses"] == [f"[::1]:{port}", f"127.0.0.2:{port}"]
    with pytest.raises(GotlError, match="in use"):
        await start("hub.test", listen=True)
    with pytest.raises(GotlError, match="choose an address of this machine"):
        await start("2001:db8::1", listen=True)


async def test_a_hosts_own_name_does_not_hide_the_receiver_on_loopback(start, names, port, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "Hub")
    names["hub"] = ["127.0.1.1"]
    receiver = await start("hub", listen=True)
    assert f"0.0.0.0:{port}" in receiver.link.describe()["detail"]
    (await start("127.0.0.2")).link.send(b"hello", 0)
    assert (await receiver.hear())[0] == b"hello"


async def test_a_frame_comes_with_the_time_that_it_lay_unread(start):
    receiver, sensor = await start("127.0.0.1", listen=True), await start("127.0.0.1")
    await asyncio.sleep(0.05)  # the kernel takes a moment to begin stamping
    sensor.link.send(b"late", 0)
    time.sleep(0.1)
    await receiver.hear()
    assert receiver.waited_ms >= 90
