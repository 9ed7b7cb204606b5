"""The host's side of a modem, on virtual time."""

import pytest

from gotl_protocol.radio.line import TICK_MS
from gotl_protocol.radio.modem import ModemHost


class Uart:
    writable = True

    def __init__(self):
        self.queue = bytearray()
        self.write, self.discard_output = self.queue.extend, self.queue.clear

    def unsent_bytes(self):
        return len(self.queue)


@pytest.fixture
def uart():
    return Uart()


def states(uart, drained_by_tick):
    """Offer a frame at each tick, and let the port drain so many bytes."""
    host, seen = ModemHost("/dev/modem", 116), []
    host.on_open(uart, 0.0)
    for tick, drained in enumerate(drained_by_tick):
        host.send(bytes(20), 0, None, tick * TICK_MS)
        del uart.queue[:drained]
        host.on_tick(tick * TICK_MS)
        seen.append(host.state)
    return seen


def test_a_slow_port_and_one_that_pauses_for_a_long_packet_stay_up(uart):
    assert set(states(uart, [5] * 100 + ([0] * 20 + [1000]) * 5)) == {"up"}


def test_a_port_that_stands_still_is_down_until_it_moves_and_sends_nothing_stale(uart):
    seen = states(uart, [0] * 100 + [1])
    assert set(seen[:25]) == {"up"} and set(seen[35:100]) == {"blocked"} and seen[-1] == "up"
    assert not uart.queue
