"""What a daemon and its radio bridge say to each other; `docs/reference/protocol.md` has the rules.

Each message is a type byte, fixed little-endian fields and, for some, a counted run of bytes. A reader
skips whatever follows, so a message can grow without a new version. `encode` and `decode` serve both
directions, and `framing` puts the result on the line.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass, fields
from enum import IntEnum

PROTOCOL_VERSION = 2
MAX_FRAME_BYTES = 116
"""What an IEEE 802.15.4 data frame with short addresses carries."""
MAX_ADDRESS = 0xFFFD
BROADCAST = 0xFFFF
CHANNELS = range(11, 27)
POWERS_DBM = range(-24, 8)
RETRIES = range(4)
BOOT_BAUD = 115200
BAUDS = (BOOT_BAUD, 230400, 460800)
COUNTER_NAMES = (
    "sent",
    "no_ack",
    "channel_busy",
    "queue_full",
    "radio_faults",
    "retries",
    "received",
    "duplicates",
    "air_errors",
    "serial_errors",
    "serial_overflows",
)
_COUNTERS = struct.Struct(f"<{len(COUNTER_NAMES)}I")


class FrameEnd(IntEnum):
    """How a frame ended. Each is counted under the name at its index in `COUNTER_NAMES`."""

    SENT = 0
    NO_ACK = 1
    CHANNEL_BUSY = 2
    QUEUE_FULL = 3
    RADIO_FAULT = 4


class ResetCause(IntEnum):
    POWER_ON = 0
    PIN = 1
    WATCHDOG = 2
    SOFTWARE = 3


@dataclass(slots=True)
class Hello:
    """Host: who are you? Answered by `Info`, and changes nothing."""

    version: int = PROTOCOL_VERSION


@dataclass(slots=True)
class Configure:
    """Host: forget all queued frames, unreported, and use these settings. Answered by `Configured`."""

    channel: int
    pan: int
    address: int
    power_dbm: int
    baud: int
    retries: int
    """With none, frames ask for no MAC ACK."""


@dataclass(slots=True)
class Send:
    """Host: transmit `frame`. Answered by exactly one `Done` with this `id`."""

    id: int
    destination: int
    frame: bytes


@dataclass(slots=True)
class Poll:
    """Host: are you there? Answered by `Status` with this `token`."""

    token: int


@dataclass(slots=True)
class Info:
    """Bridge: sent at boot, for `Hello`, and for any `Send` or `Poll` while not configured."""

    version: int
    configured: bool
    reset_cause: int
    slots: int
    """How many frames the queue holds, counting the one being sent."""
    eui64: int
    firmware: bytes


@dataclass(slots=True)
class Configured:
    """Bridge: the answer to `Configure`, still at the old baud rate."""

    accepted: bool


@dataclass(slots=True)
class Done:
    id: int
    outcome: int
    attempts: int
    """How many times the frame was on the air."""


@dataclass(slots=True)
class Received:
    source: int
    rssi_dbm: int
    frame: bytes


@dataclass(slots=True)
class Status:
    token: int
    counters: bytes
    """From `pack_counters`."""
    held: bytes
    """The ids of the frames that still await their `Done`. The host gives up on any other."""


HostMessage = Hello | Configure | Send | Poll
BridgeMessage = Info | Configured | Done | Received | Status
Message = HostMessage | BridgeMessage


def pack_counters(counts: dict[str, int]) -> bytes:
    """`Status.counters` for counts by name; missing ones are zero and all wrap at 32 bits."""
    return _COUNTERS.pack(*(counts.get(name, 0) & 0xFFFFFFFF for name in COUNTER_NAMES))


def unpack_counters(counters: bytes) -> dict[str, int]:
    return dict(zip(COUNTER_NAMES, _COUNTERS.unpack(counters), strict=True))


class _Layout:
    def __init__(self, code: int, kind: type[Message], fixed: str, run: range | None = None) -> None:
        self.code = code
        self.kind: Callable[..., Message] = kind
        self.run = run
        """The lengths allowed for the last field, if that is a run of bytes."""
        # The name in `Info` runs to the end: that layout is how every version learns the other's number.
        self.counted = run is not None and kind is not Info
        self.head = struct.Struct(f"<B{fixed}{'B' * self.counted}")
        self.names = [field.name for field in fields(kind)]


_FRAME = range(1, MAX_FRAME_BYTES + 1)
_LAYOUTS = (
    _Layout(0x01, Hello, "B"),
    _Layout(0x02, Configure, "BHHbIB"),
    _Layout(0x03, Send, "BH", _FRAME),
    _Layout(0x04, Poll, "B"),
    _Layout(0x81, Info, "B?BBQ", range(65)),
    _Layout(0x82, Configured, "?"),
    _Layout(0x83, Done, "BBB"),
    _Layout(0x84, Status, f"B{_COUNTERS.size}s", range(65)),
    _Layout(0x85, Received, "Hb", _FRAME),
)
_BY_CODE = {bytes([layout.code]): layout for layout in _LAYOUTS}
_BY_KIND = {layout.kind: layout for layout in _LAYOUTS}


def encode(message: Message) -> bytes:
    layout = _BY_KIND[type(message)]
    values = [getattr(message, name) for name in layout.names]
    if layout.run is None:
        return layout.head.pack(layout.code, *values)
    run: bytes = values.pop()
    if len(run) not in layout.run:
        raise ValueError(f"{type(message).__name__} cannot carry {len(run)} bytes")
    return layout.head.pack(layout.code, *values, *[len(run)] * layout.counted) + run


def decode(data: bytes) -> Message | None:
    """None for an unknown type or too few bytes: the peer's nonsense is counted, not raised."""
    layout = _BY_CODE.get(data[:1])
    if layout is None or len(data) < layout.head.size:
        return None
    _, *values = layout.head.unpack_from(data)
    if layout.run is None:
        return layout.kind(*values)
    rest = data[layout.head.size :]
    length = values.pop() if layout.counted else len(rest)
    return layout.kind(*values, rest[:length]) if length in layout.run and length <= len(rest) else None
