"""A radio channel or an IP link behind one set of functions. The list of the other kind is empty."""

from typing import NamedTuple

from gotl_models.network import channel as radio
from gotl_models.network import ip
from gotl_models.network.capacity import Capacity
from gotl_models.network.channel import ARRIVED, NOTHING, RadioChannel
from gotl_models.network.ip import IpLink


class Medium(NamedTuple):
    channels: list[RadioChannel]
    links: list[IpLink]
    capacity: Capacity


def seed_medium(medium: Medium, seed: int) -> None:
    if len(medium.links) > 0:
        ip.seed_link(medium.links[0], seed)
    else:
        radio.seed_channel(medium.channels[0], seed)


def next_event_ms(medium: Medium) -> float:
    if len(medium.links) > 0:
        return ip.next_event_ms(medium.links[0])
    return radio.next_event_ms(medium.channels[0])


def submit(medium: Medium, now_ms: float, gateway: int, uplink: bool, size_bytes: int, token: int) -> None:
    if len(medium.links) > 0:
        ip.submit(medium.links[0], medium.capacity, now_ms, gateway, uplink, size_bytes, token)
    else:
        radio.submit(medium.channels[0], now_ms, gateway, uplink, size_bytes, token)


def advance(medium: Medium) -> tuple[int, int, bool, int, bool]:
    """Handle the earliest event. Returns its kind, the gateway, whether uplink, the token, and whether on air."""
    if len(medium.links) > 0:
        kind = ARRIVED if ip.advance(medium.links[0], medium.capacity) else NOTHING
        got = medium.links[0].out
        return kind, got.gateway, got.uplink, got.token, True
    kind = radio.advance(medium.channels[0])
    out = medium.channels[0].out
    return kind, out.loop, out.uplink, out.token, out.on_air
