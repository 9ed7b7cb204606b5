"""Emulated radios on the modelled channel, and the bridge's side of the serial protocol.

There is no I/O here and time is an argument; `ports` supplies both.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from gotl_models.network import channel as model
from gotl_models.network.spec import Network
from gotl_protocol.radio import bridge
from gotl_protocol.radio.bridge import FrameEnd
from gotl_protocol.radio.framing import Deframer, enframe

# More than any network's queue holds, so that the model and not the host decides what is dropped.
_SLOTS = 64
_RSSI_DBM = -50


@dataclass(slots=True)
class _Flight:
    on_arrival: Callable[[], None]
    on_done: Callable[[FrameEnd, int], None]


class Air:
    """The channel, with a callback for each frame's arrival and one for its report."""

    def __init__(self, network: Network, seed: int) -> None:
        self._channel = model.new_channel(network, seed)
        self._flights: dict[int, _Flight] = {}
        self._tokens = itertools.count()
        self.counts: Counter[str] = Counter()

    def change(self, network: Network) -> None:
        self._channel.parameters = model.parameters_of(network)

    def configure(self, loop: int, uplink: bool, settings: bridge.Configure) -> None:
        model.configure(self._channel, loop, uplink, settings.retries, settings.baud)

    @property
    def next_event_ms(self) -> float:
        return model.next_event_ms(self._channel)

    def send(
        self,
        now_ms: float,
        loop: int,
        uplink: bool,
        size_bytes: int,
        on_arrival: Callable[[], None],
        on_done: Callable[[FrameEnd, int], None] = lambda outcome, transmissions: None,
    ) -> None:
        self.run_until(now_ms)
        self.counts["offered"] += 1
        token = next(self._tokens)
        if not model.submit(self._channel, now_ms, loop, uplink, size_bytes, token):
            on_done(FrameEnd.QUEUE_FULL, 0)
            return
        self._flights[token] = _Flight(on_arrival, on_done)
        if len(self._flights) > 2 * model.MAX_FRAMES:
            # A lost frame gives no sign, so those that the channel no longer has are swept out now and then.
            kept = (frame.token for frame in self._channel.frames if frame.token in self._flights)
            self._flights = {token: self._flights[token] for token in kept}

    def run_until(self, now_ms: float) -> None:
        out = self._channel.out
        while self.next_event_ms <= now_ms:
            event = model.advance(self._channel)
            if event == model.ARRIVED:
                self.counts["arrived"] += 1
                self._flights[out.token].on_arrival()
            elif event == model.DONE:
                self._flights[out.token].on_done(_outcome(out), out.transmissions)


def _outcome(report: model.FrameNews) -> FrameEnd:
    if report.on_air:
        return FrameEnd.SENT
    if report.unanswered:
        return FrameEnd.NO_ACK
    return FrameEnd.QUEUE_FULL if report.queue_full else FrameEnd.CHANNEL_BUSY


@dataclass(eq=False)
class Bridge:
    """One daemon's radio. A sensor's bridge reaches the receivers' bridges, and the other way round."""

    air: Air
    loop: int
    """Its node in the model. A receiver sends from the node that belongs to the sensor it answers."""
    uplink: bool
    write: Callable[[bytes], None]
    peers: list["Bridge"] = field(default_factory=list)
    settings: bridge.Configure | None = None
    _deframer: Deframer = field(default_factory=Deframer)
    _held: list[int] = field(default_factory=list)
    _counts: Counter[str] = field(default_factory=Counter)

    def feed(self, now_ms: float, data: bytes) -> None:
        for message in map(bridge.decode, self._deframer.feed(data)):
            if isinstance(message, bridge.Configure):
                self._configure(message)
            elif isinstance(message, bridge.Send) and self.settings:
                self._send(now_ms, message, self.settings)
            elif isinstance(message, bridge.Poll) and self.settings:
                counts = self._counts + Counter(serial_errors=self._deframer.errors)
                self._say(bridge.Status(message.token, bridge.pack_counters(counts), bytes(self._held)))
            elif isinstance(message, bridge.HostMessage):
                eui64 = self.loop + (0 if self.uplink else model.MAX_LOOPS)
                configured = self.settings is not None
                self._say(bridge.Info(bridge.PROTOCOL_VERSION, configured, 0, _SLOTS, eui64, b"gotl radio"))
            else:
                self._counts["serial_errors"] += 1

    def _configure(self, settings: bridge.Configure) -> None:
        accepted = (
            settings.channel in bridge.CHANNELS
            and settings.pan != bridge.BROADCAST
            and settings.address <= bridge.MAX_ADDRESS
            and settings.power_dbm in bridge.POWERS_DBM
            and settings.baud in bridge.BAUDS
            and settings.retries in bridge.RETRIES
        )
        if accepted:
            # A new list, by which frames from before know that they are forgotten.
            self.settings, self._held = settings, []
            for node in [self] if self.uplink else self.peers:
                self.air.configure(node.loop, self.uplink, settings)
        self._say(bridge.Configured(accepted))

    def _send(self, now_ms: float, send: bridge.Send, settings: bridge.Configure) -> None:
        held = self._held
        wanted = (settings.channel, settings.pan, send.destination)
        peer = next((peer for peer in self.peers if peer._listens_to() == wanted), None)

        def on_arrival() -> None:
            if peer and held is self._held:
                peer._counts["received"] += 1
                peer._say(bridge.Received(settings.address, _RSSI_DBM, send.frame))

        def on_done(outcome: FrameEnd, transmissions: int) -> None:
            if peer is None and settings.retries and outcome == FrameEnd.SENT:
                outcome, transmissions = FrameEnd.NO_ACK, settings.retries + 1
            if held is self._held:
                held.remove(send.id)
                self._counts[bridge.COUNTER_NAMES[outcome]] += 1
                self._counts["retries"] += max(0, transmissions - 1)
                self._say(bridge.Done(send.id, outcome, transmissions))

        held.append(send.id)
        if len(held) > _SLOTS:
            on_done(FrameEnd.QUEUE_FULL, 0)
            return
        loop = peer.loop if peer and not self.uplink else self.loop
        self.air.send(now_ms, loop, self.uplink, len(send.frame), on_arrival, on_done)

    def _listens_to(self) -> tuple[int, int, int] | None:
        settings = self.settings
        return (settings.channel, settings.pan, settings.address) if settings else None

    def _say(self, message: bridge.BridgeMessage) -> None:
        self.write(enframe(bridge.encode(message)))
