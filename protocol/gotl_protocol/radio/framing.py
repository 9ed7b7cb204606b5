"""Messages on a serial line: a flag byte on each side, byte stuffing and a CRC-16.

`firmware/core/framing.c` is the other end. Both pass `tests/firmware/vectors.toml`.
"""

from binascii import crc_hqx

MAX_MESSAGE_BYTES = 128
"""Between a host and a bridge."""
OVERHEAD_BYTES = 4
"""Two flags and the CRC. Stuffing adds a byte for every 128 random ones."""

_FLAG = b"\x7e"
_ESCAPE = b"\x7d"
_ESCAPED_FLAG = b"\x7d\x5e"
_ESCAPED_ESCAPE = b"\x7d\x5d"
_CRC_BYTES = 2
# The CRC is sent inverted (CRC-16/GENIBUS). Otherwise a good message would leave a residue of zero,
# and so would that message followed by a stray zero byte, which is how a line break reads.
_GOOD_RESIDUE = 0x1D0F


def enframe(message: bytes, most_bytes: int = MAX_MESSAGE_BYTES) -> bytes:
    """The bytes to write. The opening flag ends whatever noise or half message came before."""
    if not 0 < len(message) <= most_bytes:
        raise ValueError(f"a serial message has 1 to {most_bytes} bytes, not {len(message)}")
    body = message + (crc_hqx(message, 0xFFFF) ^ 0xFFFF).to_bytes(_CRC_BYTES, "big")
    return b"\x7e%b\x7e" % body.replace(_ESCAPE, _ESCAPED_ESCAPE).replace(_FLAG, _ESCAPED_FLAG)


class Deframer:
    """Finds messages in a byte stream, however it is cut up. Holds at most one message's worth."""

    __slots__ = ("_most_bytes", "_tail", "errors")

    def __init__(self, most_bytes: int = MAX_MESSAGE_BYTES) -> None:
        self._most_bytes = most_bytes
        self._tail = b""
        self.errors = 0
        """Runs of bytes between two flags that were not a message."""

    def feed(self, data: bytes) -> list[bytes]:
        """The intact messages that `data` completes."""
        runs = (self._tail + data).split(_FLAG)
        # One byte over the limit is enough to have the run refused when its flag comes.
        self._tail = runs.pop()[: 2 * (self._most_bytes + _CRC_BYTES) + 1]
        messages = []
        for run in runs:
            if not run:
                continue
            body = _unstuff(run) if 0x7D in run else run
            size = len(body) - _CRC_BYTES
            if 0 < size <= self._most_bytes and crc_hqx(body, 0xFFFF) == _GOOD_RESIDUE:
                messages.append(body[:size])
            else:
                self.errors += 1
        return messages


def _unstuff(run: bytes) -> bytes:
    """The run without its escapes; empty if one of them is not a known pair."""
    body = run.replace(_ESCAPED_FLAG, _FLAG).replace(_ESCAPED_ESCAPE, _ESCAPE)
    return body if len(run) - len(body) == run.count(_ESCAPE) else b""
