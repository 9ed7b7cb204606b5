"""What must arrive, in order: a loop's definition, its states and events, and the terms of the session.

Each loop has a stream of messages, and stream 0 has the terms. A message is a line of JSON and then the
sample's numbers in the bits of a record. Keys that an end does not know are ignored.
"""

import zlib
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gotl_protocol.codecs.log import MAX_BITS
from gotl_protocol.wire.frames import BadFrame
from gotl_protocol.wire.values import MAX_LEAVES, MAX_LOOP, MAX_NAME_BYTES, Skeleton

MAX_LOOPS = 2**14
MAX_ALL_LEAVES = 2**18
MAX_ALL_BYTES = 16 * 2**20
"""These three are for each gateway and direction. The bytes are those of each loop's newest line."""
MAX_STEP = 2**48 - 1
MAX_RUN = 2**31 - 1
MAX_PATTERNS = 256
THE_NAME = -1
"""Among the numbers of the loops that a gateway claims, this stands for its name."""

# A piece's flags, below its number.
LAST, VOUCHED, FLAG_BITS = 1, 2, 2
FRESH_MS = 1000.0
"""A sample that has waited this long revives a stale loop only if it is vouched for."""

# Definitions are mostly alike, and a slow link's loops all wait for theirs, so they are deflated against this.
_PRESET = (
    b'"event":true,"p":[[0,false],[1,true]],"form":[1,"value",""]},"s":0}\n{"d":{"loop":"/","run":1'
    b',"x":true,"form":[-1]},"s":0,"g":600.0}\n,"x":true,"grids":[[1,2.0,100.0,false]],"form":[-1]},"s":'
)
_DEFLATED = b"\0"
_WINDOW_BITS = 12
_MOST_DEFLATED_BYTES = 1 << _WINDOW_BITS

Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_BYTES)]
Claim = Annotated[int, Field(ge=THE_NAME, le=MAX_LOOP)]
Refusal = Literal["loop_in_use", "name_in_use", "key_not_allowed", "codec_mismatch"]
_Leaf = Annotated[int, Field(ge=0, lt=MAX_LEAVES)]
_Size = Annotated[float, Field(ge=0, le=1e30)]


class _Fields(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, defer_build=True, allow_inf_nan=False)


class Terms(_Fields):
    """What an end has told the other. A message has the fields that changed."""

    heartbeat_ms: Annotated[float, Field(ge=1, le=3.6e6)] = 200.0
    refreshes: int = 0
    """Goes up when this end has taken the other's loops for stale, and wants the newest sample of each."""
    beyond_tolerance: Annotated[int, Field(ge=0, le=2 * MAX_LOOPS)] = 0
    """How many of its loops the link cannot hold within their tolerance."""
    overdue_seq: int = -1
    overdue: Annotated[list[Annotated[int, Field(ge=1, le=MAX_LOOPS)]], Field(max_length=MAX_LOOPS)] = []
    """The streams whose news had waited too long when that frame was next, each as its rise over the last."""
    # A gateway's.
    name: Annotated[str, Field(max_length=MAX_NAME_BYTES)] = ""
    claims: Annotated[list[Claim], Field(max_length=MAX_LOOPS + 1)] = []
    trial: bool = False
    """It only asks whether its claims would be granted."""
    codec: Annotated[str, Field(max_length=64)] = "float64"
    accept: Annotated[list[Name], Field(max_length=MAX_PATTERNS)] = []
    max_delay_ms: _Size = 0.0
    bytes_per_ms: _Size | None = None
    """The part of its budget that commands may take."""
    # A receiver's.
    granted: Annotated[list[Claim], Field(max_length=MAX_LOOPS + 1)] = []
    refused: Annotated[list[tuple[Claim, Refusal]], Field(max_length=MAX_LOOPS + 1)] = []


class Definition(_Fields):
    loop: Annotated[int, Field(ge=0, le=MAX_LOOP)] | Name
    run: Annotated[int, Field(ge=0, le=MAX_RUN)]
    form: Annotated[Skeleton, Field(max_length=2 * MAX_LEAVES)] = [""]
    x: bool = False
    event: bool = False
    grids: list[
        tuple[Annotated[int, Field(ge=1, le=MAX_LEAVES)], _Size, Annotated[float, Field(ge=1)], bool]
    ] = []
    """Runs of leaves: how many, grain, per, and whether they are integers. Those after the last are exact."""
    log: Annotated[int, Field(ge=0, le=MAX_BITS)] = 0


class Head(_Fields):
    """The keys are letters, since a state may change often."""

    d: Definition | None = None
    """With it, every leaf starts as a number."""
    s: Annotated[int, Field(ge=0, le=MAX_STEP)] | None = None
    """The step, if the message has a sample."""
    p: list[tuple[_Leaf, bool | str | None]] = []
    """The leaves that have become a state, or another one."""
    n: list[_Leaf] = []
    """The leaves that have become numbers."""
    g: _Size | None = None
    """From now on a sample is due at least every so many ms, or with zero, at no set time."""
    c: Literal["app_gone", "app_silent"] | None = None
    """Why the loop is not to be trusted."""


_Model = TypeVar("_Model", bound=_Fields)


def parse(model: type[_Model], text: bytes) -> _Model:
    try:
        return model.model_validate_json(text)
    except ValidationError:
        raise BadFrame("payload") from None


def deflated(message: bytes) -> bytes:
    if len(message) > _MOST_DEFLATED_BYTES:
        return message
    packer = zlib.compressobj(9, wbits=-_WINDOW_BITS, memLevel=4, zdict=_PRESET)
    return min(message, _DEFLATED + packer.compress(message) + packer.flush(), key=len)


def inflated(message: bytes) -> bytes:
    if not message.startswith(_DEFLATED):
        return message
    unpacker = zlib.decompressobj(-_WINDOW_BITS, _PRESET)
    try:
        plain = unpacker.decompress(message[1:], _MOST_DEFLATED_BYTES + 1)
    except zlib.error:
        raise BadFrame("payload") from None
    if not unpacker.eof:
        raise BadFrame("payload")
    return plain
