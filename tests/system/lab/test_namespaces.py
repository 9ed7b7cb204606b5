"""The test network does to packets what it says, and leaves nothing behind."""

import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from gotl_models.lab.namespaces import Bottleneck, LabNetwork
from gotl_models.network.ip_spec import IpNetwork

pytestmark = pytest.mark.usefixtures("namespaces")
PAYLOAD = bytes(172)  # 200 bytes of IP


@contextmanager
def joined(line):
    with LabNetwork(line) as network, socket.socket(type=socket.SOCK_DGRAM) as far:
        far.bind((network.centre.address, 0))
        far.settimeout(10)
        with network.gateway.entered(), socket.socket(type=socket.SOCK_DGRAM) as near:
            near.connect(far.getsockname())
            near.settimeout(10)
            yield network, near, far


@pytest.mark.parametrize(
    ("rate", "least_s"),
    [(320, (50 * 214 - 1600) / 40_000), (IpNetwork(schedule=((0.2, 0), (9, 800))), 0.2 + 0.1)],
    ids=["tbf", "schedule"],
)
def test_the_line_is_no_faster_than_its_rate_and_every_byte_is_counted(rate, least_s):
    with joined(Bottleneck(rate)) as (network, near, far):
        began_s = time.monotonic()
        network.start_clock()
        for _ in range(50):
            near.send(PAYLOAD)
        for _ in range(50):
            far.sendto(b"ok", far.recvfrom(2048)[1])
        assert time.monotonic() - began_s >= least_s
        assert [near.recv(9) for _ in range(50)] == [b"ok"] * 50
        traffic = network.traffic()
    assert (traffic.up, traffic.arrived, traffic.down) == (10_000, (10_000,), 50 * 30)


def test_delay_is_added_each_way_and_nat_hides_the_gateway():
    with joined(Bottleneck(delay_ms=50, nat=True)) as (network, near, far):
        began_s = time.monotonic()
        near.send(PAYLOAD)
        source = far.recvfrom(2048)[1]
        far.sendto(b"ok", source)
        assert near.recv(9) == b"ok"
        assert time.monotonic() - began_s >= 0.1
        assert source[0] == f"{network.centre.subnet}.1"


def test_loss_is_the_same_each_way():
    def count(sender, receiver):
        receiver.setblocking(False)
        arrived = 0
        for _ in range(2000):
            sender.send(PAYLOAD)
            with suppress(BlockingIOError):
                while receiver.recv(2048):
                    arrived += 1
        return arrived

    with joined(Bottleneck(loss=0.3)) as (_, near, far):
        far.connect(near.getsockname())
        assert [count(near, far), count(far, near)] == pytest.approx([1400, 1400], abs=120)


def test_an_error_leaves_this_thread_at_home_and_nothing_holding_a_namespace():
    def state():
        devices = subprocess.run(["ip", "-brief", "link"], capture_output=True, check=True).stdout
        held = [path for path in Path("/proc/self/fd").iterdir() if "net:" in str(path.resolve())]
        return Path("/proc/thread-self/ns/net").readlink(), devices, held

    before = state()
    with pytest.raises(KeyboardInterrupt), LabNetwork(Bottleneck(96, delay_ms=1), gateways=2):
        assert len(state()[2]) >= 4
        raise KeyboardInterrupt
    assert state() == before
