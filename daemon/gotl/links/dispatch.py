"""From a link's URL to the link."""

from urllib.parse import urlsplit

from gotl.links.base import Link
from gotl.links.modem import ModemLink
from gotl.links.serial import BridgeLink
from gotl.links.serial_url import ModemSettings, parse_serial_url
from gotl.links.udp import UdpLink
from gotl_protocol.errors import GotlError


def open_link(url: str, address: int | None) -> Link:
    """The link of the sensor with this radio address (0 to 65532), or of a receiver if that is None."""
    if _scheme(url) == "serial":
        settings = parse_serial_url(url, address)
        return ModemLink(settings) if isinstance(settings, ModemSettings) else BridgeLink(settings)
    return UdpLink(*split_address(url.partition("://")[2]), listen=address is None)


def check_link_url(url: str) -> str:
    """Return `url`, or raise `ValueError`. Nothing is opened."""
    if _scheme(url) not in ("udp", "serial"):
        raise ValueError(f"{url!r} is not a link; use udp://HOST:PORT or serial:///dev/...")
    try:
        open_link(url, None)
    except GotlError as error:
        raise ValueError(str(error)) from error
    return url


def split_address(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and address.rstrip("/") == parts.netloc and "@" not in address:
            parts.hostname.encode("idna")  # as the resolver will
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise ValueError(f"{address!r} is not HOST:PORT, with a port from 1 to 65535")


def _scheme(url: str) -> str:
    return url.partition(":")[0].lower()
