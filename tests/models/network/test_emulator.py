"""The emulated bridges, on virtual time."""

import weakref

import pytest

from gotl_models.network.emulator import Air, Bridge
from gotl_models.network.spec import load_network
from gotl_protocol.radio import bridge
from gotl_protocol.radio.bridge import Configure, Done, FrameEnd, Received, Send
from gotl_protocol.radio.framing import Deframer, enframe


class Host:
    def __init__(self, air, uplink):
        self._output = bytearray()
        self.radio = Bridge(air, 0, uplink, self._output.extend)

    def say(self, message, now_ms=0.0):
        self.radio.feed(now_ms, enframe(bridge.encode(message)))

    def heard(self):
        messages = [bridge.decode(each) for each in Deframer().feed(bytes(self._output))]
        self._output.clear()
        return messages


def settings(address, channel=26, pan=1, baud=460800, retries=0):
    return Configure(channel, pan, address, 0, baud, retries)


def pair(**changes):
    air = Air(load_network("ieee802154").changed(**changes), 0)
    sensor, receiver = Host(air, True), Host(air, False)
    sensor.radio.peers, receiver.radio.peers = [receiver.radio], [sensor.radio]
    for host, address in ((sensor, 1), (receiver, 9)):
        host.say(settings(address))
        assert host.heard() == [bridge.Configured(True)]
    return air, sensor, receiver


def test_an_unconfigured_bridge_only_introduces_itself():
    host = Host(Air(load_network("testbed"), 0), True)
    host.say(settings(1, channel=5))
    for message in (bridge.Hello(), bridge.Poll(1), Send(1, 9, b"x")):
        host.say(message)
    refusal, *rest = host.heard()
    assert refusal == bridge.Configured(False)
    assert [(type(info), info.configured) for info in rest] == [(bridge.Info, False)] * 3


@pytest.mark.parametrize(
    ("listening", "heard"),
    [
        (settings(9), True),
        (settings(8), False),
        (settings(9, channel=11), False),
        (settings(9, pan=2), False),
    ],
)
def test_a_frame_reaches_only_its_address_channel_and_pan(listening, heard):
    air, sensor, receiver = pair()
    receiver.say(listening)
    receiver.heard()
    sensor.say(Send(4, 9, b"sample"))
    air.run_until(100)
    assert receiver.heard() == [Received(1, -50, b"sample")] * heard
    assert sensor.heard() == [Done(4, FrameEnd.SENT, 1)]


@pytest.mark.parametrize(("loss", "destination"), [(1, 9), (0, 8)])
def test_a_host_that_asks_for_retries_gets_them(loss, destination):
    air, sensor, _ = pair(loss=loss)
    sensor.say(settings(1, retries=2))
    sensor.say(Send(4, destination, b"sample"))
    air.run_until(100)
    sensor.say(bridge.Poll(0), 100)
    _, done, status = sensor.heard()
    assert done == Done(4, FrameEnd.NO_ACK, 3)
    assert bridge.unpack_counters(status.counters)["retries"] == 2


@pytest.mark.parametrize(
    ("network_baud", "baud", "in_time"), [(460800, 460800, 1), (460800, 115200, 0), (0, 115200, 1)]
)
def test_a_host_with_a_slower_port_gets_a_slower_line_if_the_network_has_one(network_baud, baud, in_time):
    air, sensor, receiver = pair(baud=network_baud)
    receiver.say(settings(9, baud=baud))
    sensor.say(Send(4, 9, bytes(116)))
    air.run_until(14)
    assert len(receiver.heard()) == 1 + in_time


def test_status_names_the_held_frames_and_counts_junk():
    air, sensor, _ = pair(queue_frames=2)
    sensor.radio.feed(0.0, b"\x7enoise\x7e")
    for number in range(3):
        sensor.say(Send(number, 9, b"sample"))
    air.run_until(0.1)
    sensor.say(bridge.Poll(5), 0.1)
    refused, status = sensor.heard()
    assert refused == Done(2, FrameEnd.QUEUE_FULL, 0)
    assert (status.token, status.held) == (5, bytes([0, 1]))
    counters = bridge.unpack_counters(status.counters)
    assert (counters["queue_full"], counters["serial_errors"]) == (1, 1)


def test_configuring_again_forgets_queued_frames():
    air, sensor, receiver = pair()
    sensor.say(Send(0, 9, b"old"))
    sensor.say(settings(1))
    sensor.say(Send(0, 9, b"new"))
    air.run_until(100)
    assert sensor.heard() == [bridge.Configured(True), Done(0, FrameEnd.SENT, 1)]
    assert [message.frame for message in receiver.heard()] == [b"new"]


def test_a_long_lossy_run_delivers_late_frames():
    air, sensor, receiver = pair(loss=0.5, delay_ms=500)
    for step in range(6000):
        sensor.say(Send(step % 256, 9, step.to_bytes(2)), 10.0 * step)
    air.run_until(1e6)
    steps = [int.from_bytes(message.frame) for message in receiver.heard()]
    assert steps == sorted(set(steps))
    assert len(steps) == pytest.approx(3000, rel=0.05)
    assert len(sensor.heard()) == 6000


def test_frames_that_are_lost_are_not_kept():
    air, kept = Air(load_network("ieee802154").changed(loss=0.5), 0), weakref.WeakSet()
    for step in range(6000):
        kept.add(on_arrival := lambda: None)
        air.send(10.0 * step, 0, True, 20, on_arrival)
    assert len(kept) < 2000
