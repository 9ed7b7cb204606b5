"""A policy that reads all that the manual of gotl 0.1.0 said it may, and admits positive values."""

from gotl_protocol.decision import Decision
from gotl_protocol.window import outstanding


class Reader:
    def __init__(self, level=0.0):
        self.level = level

    def decide(self, loop, now_ms):
        signal, window, part = loop.signal, loop.window, loop.signal.components[0]
        numbers = (
            *(part.x, part.previous, part.sent, part.reference, part.scale),
            *(now_ms, signal.count, signal.period_ms, signal.tick),
            *(loop.admitted_tick, loop.sent_tick, loop.radio_busy),
            *(window.srtt_ms, window.loss, window.confirmed_tick, window.last_ask_ms, outstanding(window)),
        )
        assert all(isinstance(number, int | float) for number in numbers)
        return Decision(admit=part.x > self.level, ask_ack=True, delay_ms=0.0)
