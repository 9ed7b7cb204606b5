"""One run of tags over a fast line, carried by gotl or by Mosquitto behind a deadband."""

import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from gotl_models.lab.apps import App, Clock, Json
from gotl_models.lab.links import daemons
from gotl_models.lab.links.peers import MqttPeer
from gotl_models.lab.namespaces import Bottleneck, LabNetwork
from gotl_models.lab.plants import Floats
from gotl_models.lab.rig import LabRig
from gotl_models.lab.trials import take_precedence
from gotl_protocol.wire.frames import read_varint, varint

_FLOAT32 = struct.Struct("<f")


@dataclass(frozen=True)
class Feed:
    values: Floats
    """A row for each tick and a column for each tag."""
    units: Floats
    """Each tag's errors are counted in these."""
    period_s: float
    warmup_ticks: int


@dataclass(frozen=True)
class SignalScore:
    """A copy is compared with a tick's sample just before the next tick."""

    rms_error: float
    worst_error: float
    outside: int
    """Copies that were off by more than a unit."""
    bytes_per_s: float
    """Both ways."""
    held_share: float


def run_gotl(feed: Feed, tolerant: bool, *words: object) -> SignalScore:
    """If `tolerant`, each tag's unit is its tolerance."""
    names = _names(feed)
    tag_of = {name: tag for tag, name in enumerate(names)}

    def send(tick: int, row: Floats) -> None:
        lines: list[Json] = [
            {"loop": name, "value": value} for name, value in zip(names, row.tolist(), strict=True)
        ]
        if tolerant and tick == 0:
            lines = [
                line | {"tolerance": unit} for line, unit in zip(lines, feed.units.tolist(), strict=True)
            ]
        sensor.skip()
        sensor.write(lines)

    def receive() -> Iterator[tuple[int, float]]:
        return ((tag_of[line["loop"]], line["value"]) for line in monitor.read() if "value" in line)

    with LabNetwork(Bottleneck()) as network, LabRig() as rig:
        started = daemons.start(rig, network, network.gateways, *words)
        with App(started.sensors[0].socket) as sensor, App(started.receiver.socket) as monitor:
            return _drive(feed, network, send, receive)


def run_mqtt(feed: Feed, peer: MqttPeer, compact: bool, band: float = 1.0) -> SignalScore:
    """Publish a tag when it is more than `band` units from what was last published.

    Its topic is its name and its payload text; or, if `compact`, its number and a float32.
    """
    topics = [str(tag) if compact else name for tag, name in enumerate(_names(feed))]
    tag_of = {topic: tag for tag, topic in enumerate(topics)}
    published = np.full(len(topics), np.inf)

    def decode(payload: bytes) -> float:
        return float(_FLOAT32.unpack(payload)[0] if compact else payload)

    def send(_: int, row: Floats) -> None:
        messages = []
        for tag in np.flatnonzero(np.abs(row - published) > band * feed.units):
            payload = _FLOAT32.pack(row[tag]) if compact else repr(float(row[tag])).encode()
            published[tag] = decode(payload)
            messages.append((topics[tag], payload))
        gateway.take()
        gateway.publish(messages)

    def receive() -> Iterator[tuple[int, float]]:
        return ((tag_of[message.topic], decode(message.payload)) for message in centre.take())

    with LabNetwork(Bottleneck()) as network, LabRig() as rig, peer.serve(rig, network) as connect:
        gateway, centre = connect(["#"], [])
        return _drive(feed, network, send, receive)


def run_mqtt_packed(feed: Feed, peer: MqttPeer) -> SignalScore:
    """An app with a codec of its own: in one message, which tags have moved, and by how many steps of two units."""
    sent, held = np.zeros(len(feed.units), np.int64), np.zeros(len(feed.units), np.int64)

    def send(_: int, row: Floats) -> None:
        moves = np.rint(row / (2 * feed.units)).astype(np.int64) - sent
        sent[:] += moves
        sizes = [2 * abs(move) - 1 - (move > 0) for move in moves[moves != 0].tolist()]
        gateway.take()
        if sizes:
            gateway.publish([("t", np.packbits(moves != 0).tobytes() + b"".join(map(varint, sizes)))])

    def receive() -> Iterator[tuple[int, float]]:
        for message in centre.take():
            at = (len(held) + 7) // 8
            for tag in np.flatnonzero(np.unpackbits(np.frombuffer(message.payload[:at], np.uint8))):
                size, at = read_varint(message.payload, at)
                held[tag] += -(size + 1) // 2 if size % 2 else size // 2 + 1
        return enumerate((held * 2 * feed.units).tolist())

    with LabNetwork(Bottleneck()) as network, LabRig() as rig, peer.serve(rig, network) as connect:
        gateway, centre = connect(["#"], [])
        return _drive(feed, network, send, receive)


def _names(feed: Feed) -> list[str]:
    return [f"plant/line{tag // 50}/tag{tag % 50}" for tag in range(len(feed.units))]


def _drive(
    feed: Feed,
    network: LabNetwork,
    send: Callable[[int, Floats], None],
    receive: Callable[[], Iterable[tuple[int, float]]],
) -> SignalScore:
    take_precedence()
    ticks, clock = len(feed.values), Clock(feed.period_s, catches_up=False)
    copy, copies = np.full(len(feed.units), np.inf), np.empty_like(feed.values)
    for tick in clock.ticks(ticks + 1):
        if tick == feed.warmup_ticks:
            before = network.traffic()
        for tag, value in receive():
            copy[tag] = value
        if tick:
            copies[tick - 1] = copy
        if tick < ticks:
            send(tick, feed.values[tick])
    traffic = network.traffic() - before
    errors = (np.abs(copies - feed.values) / feed.units)[feed.warmup_ticks :]
    return SignalScore(
        float(np.sqrt(np.mean(errors**2))),
        float(errors.max()),
        int(np.sum(errors > 1 + 1e-9)),  # the division itself rounds
        (traffic.up + traffic.down) / (len(errors) * feed.period_s),
        clock.held_share,
    )
