"""Batches of trace rows, as they are spooled, recorded, published and stored.

    "gotlB", format u8, boot (8 bytes), seq u32, zlib(header length u32, header JSON, each series' records)

`boot` is drawn at each start of a daemon and `seq` counts from 0, so the two name a batch and show gaps.
Numbers are little-endian. A record is its kind's `FIELDS` and then the series' vectors as doubles.
"""

import functools
import struct
import zlib
from collections.abc import Sequence
from typing import Literal, NamedTuple

import orjson
from pydantic import Field

from gotl_protocol.decision import REASONS
from gotl_protocol.fleet.messages import Message, Refused, parse
from gotl_protocol.records.trace import Arrival, Control, SensorRow

FORMAT = 1
MAX_BATCH_BYTES = 256 * 1024
"""Both as sent and when unpacked."""
MAX_WIDTH = 64
UNKNOWN = 2
"""Stands for None in a flag."""

FIELDS = {
    "sample": {
        "step": "q",
        "time_ms": "d",
        "rtt_ms": "f",  # 0: none
        "frame_bytes": "H",  # 0: not sent
        "reason": "B",
        "admitted": "B",
        "ack_requested": "B",
        "delivered": "B",
    },
    "arrival": {"step": "q", "time_ms": "d", "age_ms": "f"},
    "control": {"step": "q", "time_ms": "d"},
}

_MAGIC = b"gotlB"
_PREFIX = struct.Struct("<5sB8sI")
_FULL_BYTES = 48 * 1024
_MAX_NAME = 200
_REASON_CODES = {name: code for code, name in enumerate(REASONS)}
_FLAGS = {False: 0, True: 1, None: UNKNOWN}


class BatchId(NamedTuple):
    boot: bytes
    seq: int


class Series(Message):
    kind: Literal["sample", "arrival", "control"]
    loop: int = Field(ge=0, lt=2**32)
    run: int = Field(ge=0, lt=2**32)
    model: str = Field(max_length=_MAX_NAME)
    width: int = Field(ge=0, le=MAX_WIDTH)
    vectors: int = Field(ge=0, le=2)
    """A sample has x and perhaps a reference, a control has u, and an arrival has none."""
    rows: int = Field(ge=1)


class Header(Message):
    site: str = Field(max_length=_MAX_NAME)
    epoch_ms: float = Field(ge=-1e15, le=1e15)
    """The wall clock's reading when the rows' clock read zero."""
    series: list[Series]


class BatchBuilder:
    """Packs each row as it comes, so that the sample path never meets the cost of a whole batch."""

    def __init__(self) -> None:
        self.rows = 0
        self._size = 0
        self._series: dict[tuple[str, int, int, str, int, int], bytearray] = {}

    @property
    def full(self) -> bool:
        return self._size >= _FULL_BYTES

    def add(self, row: SensorRow | Arrival | Control) -> bool:
        """False for a row that has no place in a trace: an input with no run, or numbers out of range."""
        values: Sequence[float]
        if isinstance(row, SensorRow):
            key = "sample", row.loop, row.run, row.model, len(row.x), 2 if row.reference else 1
            flags = row.admitted, _FLAGS[row.ack_requested], _FLAGS[row.delivered]
            fate = row.rtt_ms or 0.0, row.frame_bytes or 0, _REASON_CODES[row.reason]
            values = *fate, *flags, *row.x, *(row.reference or ())
        elif isinstance(row, Arrival):
            key, values = ("arrival", row.loop, row.run, "", 0, 0), (max(row.age_ms, 0.0),)
        elif row.run is not None and 0 < len(row.u) <= MAX_WIDTH and row.step >= 0:
            key, values = ("control", row.loop, row.run, "", len(row.u), 1), row.u
        else:
            return False
        try:
            record = record_of(key[0], key[4] * key[5]).pack(row.step, row.time_ms, *values)
        except (struct.error, OverflowError):
            return False
        if key not in self._series:
            self._series[key] = bytearray()
            self._size += 100 + len(key[3])
        self._series[key] += record
        self._size += len(record)
        self.rows += 1
        return True

    def encode(self, batch_id: BatchId, site: str, epoch_ms: float) -> bytes:
        series = [
            dict(zip(Series.model_fields, (kind, loop, run, model[:_MAX_NAME], width, count), strict=False))
            | {"rows": len(records) // record_of(kind, width * count).size}
            for (kind, loop, run, model, width, count), records in self._series.items()
        ]
        header = orjson.dumps({"site": site, "epoch_ms": epoch_ms, "series": series})
        body = b"".join((len(header).to_bytes(4, "little"), header, *self._series.values()))
        return _PREFIX.pack(_MAGIC, FORMAT, *batch_id) + zlib.compress(body, 1)


@functools.cache
def record_of(kind: str, doubles: int) -> struct.Struct:
    return struct.Struct(f"<{''.join(FIELDS[kind].values())}{doubles}d")


def id_of(batch: bytes) -> BatchId:
    if len(batch) > MAX_BATCH_BYTES:
        raise Refused("oversized", f"a batch is over the limit of {MAX_BATCH_BYTES // 1024} KiB")
    if len(batch) < _PREFIX.size or not batch.startswith(_MAGIC):
        raise Refused("malformed", "it is not a batch of traces")
    _, version, boot, seq = _PREFIX.unpack_from(batch)
    if version != FORMAT:
        raise Refused("newer", f"a batch has format {version}, and this gotl reads {FORMAT}; upgrade gotl")
    return BatchId(boot, seq)


def renamed(batch: bytes, batch_id: BatchId) -> bytes:
    return _PREFIX.pack(_MAGIC, FORMAT, *batch_id) + batch[_PREFIX.size :]


def open_batch(batch: bytes) -> tuple[BatchId, Header, list[bytes]]:
    """Return the batch's name, its header, and the records of each series. Raises `Refused`."""
    batch_id, unpacker = id_of(batch), zlib.decompressobj()
    try:
        body = unpacker.decompress(batch[_PREFIX.size :], MAX_BATCH_BYTES)
    except zlib.error as error:
        raise Refused("malformed", "a batch is damaged") from error
    if not unpacker.eof:
        raise Refused("oversized" if unpacker.unconsumed_tail else "malformed", "a batch does not unpack")
    at = 4 + int.from_bytes(body[:4], "little")
    header, parts = parse(Header, body[4:at]), []
    for series in header.series:
        allowed = {"sample": (1, 2), "arrival": (0,), "control": (1,)}[series.kind]
        if series.vectors not in allowed or bool(series.vectors) != bool(series.width):
            raise Refused("malformed", "a batch has vectors that do not fit its rows")
        size = series.rows * record_of(series.kind, series.width * series.vectors).size
        parts.append(body[at : at + size])
        at += size
    if at != len(body):
        raise Refused("malformed", "a batch is not as long as its header says")
    return batch_id, header, parts
