"""`serial:///dev/...` and the parameters of its radio: gotl's bridge, or with `radio=modem` a plain modem."""

from collections.abc import Container
from dataclasses import dataclass
from urllib.parse import parse_qsl, unquote

from gotl_protocol.errors import UsageError
from gotl_protocol.radio import bridge, modem

RECEIVER_ADDRESS = bridge.MAX_ADDRESS
"""Out of the way of the sensors, whose addresses default to their loop ids."""


def _span(values: range, unit: str = "") -> tuple[Container[int], str]:
    return values, f"{values[0]} to {values[-1]}{unit}"


_ADDRESS = _span(range(bridge.MAX_ADDRESS + 1))
_ALLOWED: dict[str, dict[str, tuple[Container[int], str]]] = {
    "bridge": {
        "baud": (bridge.BAUDS, f"one of {', '.join(map(str, bridge.BAUDS))}, or any with radio=modem"),
        "address": _ADDRESS,
        "peer": _ADDRESS,
        "channel": _span(bridge.CHANNELS),
        "pan": _span(range(bridge.BROADCAST)),
        "power": _span(bridge.POWERS_DBM, " (dBm)"),
        "retries": _span(bridge.RETRIES),
    },
    "modem": {
        "baud": _span(range(50, 12_000_001)),
        "rtscts": (range(2), "0 or 1"),
        "max_frame": _span(modem.FRAME_BYTES, " (bytes)"),
    },
}
_SWITCH = {"true": "1", "yes": "1", "on": "1", "false": "0", "no": "0", "off": "0"}


@dataclass(frozen=True, slots=True)
class BridgeSettings:
    device: str
    address: int
    peer: int = RECEIVER_ADDRESS
    baud: int = bridge.BAUDS[-1]
    channel: int = 26  # clear of Wi-Fi channels 1, 6 and 11
    pan: int = 0x6071
    power: int = 0
    retries: int = 0  # a retry takes the air from a newer sample, and so does each MAC ACK


@dataclass(frozen=True, slots=True)
class ModemSettings:
    device: str
    baud: int = 57600  # as SiK radios come
    rtscts: int = 0
    max_frame: int = 116


def parse_serial_url(url: str, address: int | None = None) -> BridgeSettings | ModemSettings:
    """Settings for the sensor whose radio address defaults to `address`, or for a receiver if that is None."""
    location, _, query = url.partition("?")
    scheme, _, device = location.partition("://")
    device = unquote(device)
    if scheme.lower() != "serial" or not device.startswith("/") or not device.isprintable():
        raise UsageError(f"link {url!r} names no device: write an absolute path, as in serial:///dev/ttyUSB0")
    texts: dict[str, str] = {}
    for name, text in parse_qsl(query, keep_blank_values=True):
        if name in texts:
            raise UsageError(f"link parameter {name} is given twice: keep one")
        texts[name] = text.strip()
    radio = texts.pop("radio", "bridge").lower()
    if radio not in _ALLOWED:
        raise UsageError(f"link parameter radio is {radio!r}: it must be {' or '.join(_ALLOWED)}")
    given = {name: _parameter(radio, name, text) for name, text in texts.items()}
    if radio == "modem":
        return ModemSettings(device, **given)
    own = given.pop("address", RECEIVER_ADDRESS if address is None else address)
    settings = BridgeSettings(device, own, **given)
    if own > bridge.MAX_ADDRESS or (address is not None and own == settings.peer):
        raise UsageError(
            f"a sensor cannot have radio address {own} with peer {settings.peer}: "
            f"set the link parameter address to an unused number from {_ADDRESS[1]}"
        )
    return settings


def _parameter(radio: str, name: str, text: str) -> int:
    if name not in _ALLOWED[radio]:
        known = ", ".join(("radio", *_ALLOWED[radio]))
        raise UsageError(f"unknown link parameter {name!r} for radio={radio}: use {known}")
    allowed, described = _ALLOWED[radio][name]
    refusal = UsageError(f"link parameter {name} is {text!r}: it must be {described}")
    number = _SWITCH.get(text.lower(), text) if name == "rtscts" else text
    try:
        value = int(number, 16 if number.lower().startswith("0x") else 10)
    except ValueError:
        raise refusal from None
    if value not in allowed:
        raise refusal
    return value
