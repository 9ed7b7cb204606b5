"""Batches of trace rows, as they are spooled, recorded, published and stored.

    "gotlB", format u8, boot (8 bytes), seq u32, zlib(header length u32, header JSON, each series' records)

`boot` is drawn at each start of a daemon and `seq` counts from 0, so the two name a batch and show gaps.
Numbers are little-endian. A record is its kind's `FIELDS` and then the series' vectors as doubles.
Format 2 added named loops, goals, values, settings, NaN for a missing number, and the frame of each sample.
"""

import functools
import struct
import zlib
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import orjson
from pydantic import Field

from gotl_protocol.admission.signal import MAX_COMPONENTS
from gotl_protocol.decision import REASONS
from gotl_protocol.fleet.messages import BadMessage, FleetMessage, parse
from gotl_protocol.records.trace import Arrival, Control, SensorRow
from gotl_protocol.wire.sizes import MAX_FRAME_BYTES
from gotl_protocol.wire.values import LoopId

FORMAT = 2
MAX_BATCH_BYTES = 256 * 1024
"""Both as sent and when unpacked."""
MAX_WIDTH = 1024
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
FIELDS["framed"] = FIELDS["sample"] | {"frame": "q", "wait_ms": "f"}  # -1: not known

_MAGIC = b"gotlB"
_PREFIX = struct.Struct("<5sB8sI")
_FULL_BYTES = 48 * 1024
_MAX_NAME = 200
_SERIES_BYTES = 100
_MAX_VALUE_CHARACTERS = 80_000  # with its quotes escaped, it still fits a batch that is nearly full
_REASON_CODES = {name: code for code, name in enumerate(REASONS)}
_FLAGS = {False: 0, True: 1, None: UNKNOWN}


class BatchId(NamedTuple):
    boot: bytes
    seq: int


class Origin(NamedTuple):
    site: str
    gateway: str | None = None
    """A sensor's name, to which its named loops belong."""
    link: Literal["radio", "modem", "ip"] | None = None


class LoopSettings(FleetMessage):
    """What shaped a loop's traffic besides its policy, for training to simulate. The defaults are the daemon's."""

    guard: bool = True
    hold: bool = True
    max_rate_hz: float | None = Field(None, gt=0)
    max_silence: int | None = Field(None, ge=1, le=2**62)
    heartbeat_ms: float | None = Field(None, ge=1)
    limits: tuple[tuple[float | None, float | None], ...] = Field((), max_length=MAX_COMPONENTS)
    codec: str = Field("float64", pattern="^(float64|float32|log[12]?[0-9]|codebook)$")
    tolerance: float = Field(0.0, ge=0)
    """The least of its components'."""
    priority: float = Field(1.0, gt=0)
    budget_kbit_s: float | None = Field(None, ge=0)
    max_frame_bytes: int = Field(MAX_FRAME_BYTES, ge=1, le=0xFFFF)


SettingsOf = Callable[[LoopId], dict[str, Any] | None]
"""Gives the fields of a loop's `LoopSettings`, of which it may leave out the defaults."""


class BatchSeries(FleetMessage):
    kind: Literal["sample", "arrival", "control"]
    loop: Annotated[int, Field(ge=0, lt=2**32)] | Annotated[str, Field(max_length=_MAX_NAME)]
    run: int = Field(ge=0, lt=2**32)
    model: str = Field(max_length=_MAX_NAME)
    width: int = Field(ge=0, le=MAX_WIDTH)
    vectors: int = Field(ge=0, le=2)
    """A sample has x and perhaps a reference, a control has u, and an arrival has none."""
    gateway: str | None = Field(None, max_length=_MAX_NAME)
    """Of a named loop, at a receiver."""
    goal: Literal["control", "monitor", "event"] | None = None
    """A sample of format 1 has none."""
    rows: int = Field(ge=1)
    values: list[str] = Field(default_factory=list)
    """Each row's, as JSON text, if the app gave a value in place of x."""
    settings: LoopSettings | None = None

    @property
    def layout(self) -> str:
        return "framed" if self.goal else self.kind


class BatchHeader(FleetMessage):
    site: str = Field(max_length=_MAX_NAME)
    gateway: str | None = Field(None, max_length=_MAX_NAME)
    link: Literal["radio", "modem", "ip"] | None = None
    epoch_ms: float = Field(ge=-1e15, le=1e15)
    """The wall clock's reading when the rows' clock read zero."""
    series: list[BatchSeries]


class BatchBuilder:
    """Packs each row as it comes, so that the sample path never meets the cost of a whole batch."""

    def __init__(self, settings_of: SettingsOf = lambda loop: None) -> None:
        self.rows = 0
        self._settings_of = settings_of
        self._size = 0
        # By the fields of `BatchSeries`, and then whether the rows have values.
        self._series: dict[tuple[Any, ...], tuple[list[bytes], list[str], dict[str, Any] | None]] = {}

    @property
    def full(self) -> bool:
        return self._size >= _FULL_BYTES

    def add(self, row: SensorRow | Arrival | Control) -> bool:
        """False for a row that has no place in a trace: an input with no run, or numbers out of range."""
        key: tuple[Any, ...]
        values: Sequence[float]
        text = ""
        if isinstance(row, SensorRow):
            x, reference = row.x, row.reference or ()
            if row.value is not None or not x:
                text = orjson.dumps(row.value).decode()
                if len(x) > MAX_WIDTH:
                    x = reference = ()
            layout, vectors = "framed", bool(x) + bool(reference)
            key = (
                "sample",
                row.loop,
                row.run,
                row.model[:_MAX_NAME],
                len(x),
                vectors,
                None,
                row.goal,
                bool(text),
            )
            flags = row.admitted, _FLAGS[row.ack_requested], _FLAGS[row.delivered]
            fate = row.rtt_ms or 0.0, row.frame_bytes or 0, _REASON_CODES[row.reason]
            values = *fate, *flags, row.frame, row.wait_ms, *x, *reference
        elif isinstance(row, Arrival):
            layout, values = "arrival", (max(row.age_ms, 0.0),)
            key = layout, row.loop, row.run, "", 0, 0, row.gateway
        elif row.run is not None and row.u and row.step >= 0:
            layout, values = "control", row.u
            key = layout, row.loop, row.run, "", len(row.u), 1, row.gateway
        else:
            return False
        if key[4] > MAX_WIDTH or len(text) > _MAX_VALUE_CHARACTERS:
            return False
        try:
            record = record_of(layout, key[4] * key[5]).pack(row.step, row.time_ms, *values)
        except (struct.error, OverflowError):
            return False
        if key not in self._series:
            settings = self._settings_of(row.loop) if isinstance(row, SensorRow) else None
            self._series[key] = [], [], settings
            self._size += _SERIES_BYTES + len(orjson.dumps((key, settings)))
        records, texts, _ = self._series[key]
        records.append(record)
        self._size += len(record)
        if text:
            texts.append(text)
            self._size += len(orjson.dumps(text)) + 1
        self.rows += 1
        return True

    def encode(self, batch_id: BatchId, origin: Origin, epoch_ms: float) -> bytes:
        series = [
            dict(zip(BatchSeries.model_fields, key[:8], strict=False))
            | {"rows": len(records), "values": texts, "settings": settings}
            for key, (records, texts, settings) in self._series.items()
        ]
        header = orjson.dumps(origin._asdict() | {"epoch_ms": epoch_ms, "series": series})
        records = (record for each, *_ in self._series.values() for record in each)
        body = b"".join((len(header).to_bytes(4, "little"), header, *records))
        return _PREFIX.pack(_MAGIC, FORMAT, *batch_id) + zlib.compress(body, 1)


@functools.cache
def record_of(kind: str, doubles: int) -> struct.Struct:
    return struct.Struct(f"<{''.join(FIELDS[kind].values())}{doubles}d")


def id_of(batch: bytes) -> BatchId:
    if len(batch) > MAX_BATCH_BYTES:
        raise BadMessage("oversized", f"a batch is over the limit of {MAX_BATCH_BYTES // 1024} KiB")
    if len(batch) < _PREFIX.size or not batch.startswith(_MAGIC):
        raise BadMessage("malformed", "it is not a batch of traces")
    _, version, boot, seq = _PREFIX.unpack_from(batch)
    if not 1 <= version <= FORMAT:
        raise BadMessage(
            "newer", f"a batch has format {version}, and this gotl reads up to {FORMAT}; upgrade gotl"
        )
    return BatchId(boot, seq)


def renamed(batch: bytes, batch_id: BatchId) -> bytes:
    return _PREFIX.pack(_MAGIC, FORMAT, *batch_id) + batch[_PREFIX.size :]


def open_batch(batch: bytes) -> tuple[BatchId, BatchHeader, list[bytes]]:
    """Return the batch's name, its header, and the records of each series. Raises `BadMessage`."""
    batch_id, unpacker = id_of(batch), zlib.decompressobj()
    try:
        body = unpacker.decompress(batch[_PREFIX.size :], MAX_BATCH_BYTES)
    except zlib.error as error:
        raise BadMessage("malformed", "a batch is damaged") from error
    if not unpacker.eof:
        raise BadMessage("oversized" if unpacker.unconsumed_tail else "malformed", "a batch does not unpack")
    at = 4 + int.from_bytes(body[:4], "little")
    header, parts = parse(BatchHeader, body[4:at]), []
    for series in header.series:
        allowed = {"sample": (0, 1, 2) if series.values else (1, 2), "arrival": (0,), "control": (1,)}[
            series.kind
        ]
        if series.vectors not in allowed or bool(series.vectors) != bool(series.width):
            raise BadMessage("malformed", "a batch has vectors that do not fit its rows")
        if len(series.values) not in (0, series.rows) or (
            series.kind != "sample" and (series.goal or series.values)
        ):
            raise BadMessage("malformed", "a batch has values that do not fit its rows")
        size = series.rows * record_of(series.layout, series.width * series.vectors).size
        parts.append(body[at : at + size])
        at += size
    if at != len(body):
        raise BadMessage("malformed", "a batch is not as long as its header says")
    return batch_id, header, parts
