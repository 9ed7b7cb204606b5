"""`serial:///dev/...?baud=115200` and its radio parameters."""

from collections.abc import Container
from dataclasses import dataclass
from urllib.parse import parse_qsl, unquote

from gotl_protocol.errors import UsageError
from gotl_protocol.radio import bridge

RECEIVER_ADDRESS = bridge.MAX_ADDRESS
"""Out of the way of the sensors, whose addresses default to their loop ids."""

_ADDRESS = (range(bridge.MAX_ADDRESS + 1), f"0 to {bridge.MAX_ADDRESS}")
_ALLOWED: dict[str, tuple[Container[int], str]] = {
    "baud": (bridge.BAUDS, "one of " + ", ".join(map(str, bridge.BAUDS))),
    "address": _ADDRESS,
    "peer": _ADDRESS,
    "channel": (bridge.CHANNELS, f"{bridge.CHANNELS[0]} to {bridge.CHANNELS[-1]}"),
    "pan": (range(bridge.BROADCAST), f"0 to {bridge.BROADCAST - 1}"),
    "power": (bridge.POWERS_DBM, f"{bridge.POWERS_DBM[0]} to {bridge.POWERS_DBM[-1]} (dBm)"),
}


@dataclass(frozen=True, slots=True)
class SerialSettings:
    device: str
    address: int
    peer: int = RECEIVER_ADDRESS
    baud: int = bridge.BOOT_BAUD
    channel: int = 26  # clear of Wi-Fi channels 1, 6 and 11
    pan: int = 0x6071
    power: int = 0


def parse_serial_url(url: str, loop: int | None = None) -> SerialSettings:
    """Settings for the sensor of `loop`, or for a receiver if that is None."""
    location, _, query = url.partition("?")
    scheme, _, device = location.partition("://")
    device = unquote(device)
    if scheme.lower() != "serial" or not device.startswith("/") or not device.isprintable():
        raise UsageError(f"link {url!r} names no device: write an absolute path, as in serial:///dev/ttyUSB0")
    given: dict[str, int] = {}
    for name, text in parse_qsl(query, keep_blank_values=True):
        if name in given:
            raise UsageError(f"link parameter {name} is given twice: keep one")
        given[name] = _parameter(name, text.strip())
    address = given.pop("address", RECEIVER_ADDRESS if loop is None else loop)
    settings = SerialSettings(device, address, **given)
    if address > bridge.MAX_ADDRESS or (loop is not None and address == settings.peer):
        raise UsageError(
            f"a sensor cannot have radio address {address} with peer {settings.peer}: "
            f"set the link parameter address to an unused number from {_ADDRESS[1]}"
        )
    return settings


def _parameter(name: str, text: str) -> int:
    if name not in _ALLOWED:
        raise UsageError(f"unknown link parameter {name!r}: use {', '.join(_ALLOWED)}")
    allowed, described = _ALLOWED[name]
    refusal = UsageError(f"link parameter {name} is {text!r}: it must be {described}")
    try:
        value = int(text, 16 if text.lower().startswith("0x") else 10)
    except ValueError:
        raise refusal from None
    if value not in allowed:
        raise refusal
    return value
