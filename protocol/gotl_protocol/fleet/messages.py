"""The small messages between a trainer and its daemons, and the trainer's signature on them.

Each is JSON with a `format`. A signed one follows an Ed25519 signature over its topic and its bytes, so it
means nothing on another topic.
"""

import re
from typing import Annotated, Literal, TypeVar

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gotl_protocol.errors import GotlError

FORMAT = 1
MAX_MESSAGE_BYTES = 64 * 1024
PRESENCE_EVERY_S = 30.0
_SIGNATURE_BYTES = 64

Why = Literal["malformed", "oversized", "unsigned", "replayed", "newer"]
Stage = Literal["steady", "fetching", "baseline", "probation", "rolled_back", "overridden"]
Text = Annotated[str, Field(max_length=400)]


class BadMessage(GotlError):
    def __init__(self, why: Why, message: str) -> None:
        super().__init__(message)
        self.why = why


class FleetMessage(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


class Versioned(FleetMessage):
    format: int = FORMAT


class Release(FleetMessage):
    """One rollout of one model."""

    version: int
    sha256: str = Field(pattern="^[0-9a-f]{64}$")
    rollout: int
    """A daemon that has rolled a release back tries the model again only under another number."""
    probation_samples: int


class Order(Versioned):
    """What a site's sensors are to run. None stands for each one's configured policy."""

    serial: int = 0
    fleet: Release | None = None
    canary: Release | None = None
    canaries: list[str] = []

    def release_for(self, daemon: str) -> Release | None:
        return self.canary if daemon in self.canaries else self.fleet


class Acknowledgement(Versioned):
    """These batches of one boot are on the trainer's disk."""

    boot: str = Field(pattern="^[0-9a-f]{16}$")
    seqs: list[int]


class Presence(Versioned):
    """What a daemon says of itself. Its last will is one with the defaults."""

    online: bool = False
    role: Literal["sensor", "receiver"]
    loops: list[int] = []
    """The numbered ones."""
    loop_count: int = 0
    takes_models: bool = False
    sampling: bool = False
    policy: Text = ""
    """The name of what decides on its samples now."""
    version: int | None = None
    rollout: int | None = None
    """The release that `stage` is about."""
    stage: Stage = "steady"
    reason: Text = ""


M = TypeVar("M", bound=FleetMessage)


def parse(kind: type[M], data: bytes) -> M:
    try:
        # The version comes first, since a newer message would otherwise be blamed for its contents.
        if issubclass(kind, Versioned):
            _check_size(data)
            if (version := Versioned.model_validate_json(data).format) != FORMAT:
                raise BadMessage(
                    "newer", f"it has format {version}, and this gotl reads {FORMAT}; upgrade gotl"
                )
        return kind.model_validate_json(data)
    except ValidationError as error:
        raise BadMessage("malformed", f"it is not a valid {kind.__name__.lower()}") from error


def sign(key: Ed25519PrivateKey, topic: str, message: Versioned) -> bytes:
    body = message.model_dump_json().encode()
    return key.sign(_signed_text(topic, body)) + body


def open_signed(kind: type[M], key: Ed25519PublicKey, topic: str, data: bytes) -> M:
    _check_size(data)
    signature, body = data[:_SIGNATURE_BYTES], data[_SIGNATURE_BYTES:]
    try:
        key.verify(signature, _signed_text(topic, body))
    except InvalidSignature:
        raise BadMessage(
            "unsigned", "it does not bear the signature of the key in trainer_key_file"
        ) from None
    return parse(kind, body)


def format_trainer_key(kind: Literal["public", "secret"], raw: bytes) -> str:
    return f"gotl-trainer-{kind}-{FORMAT} {raw.hex()}\n"


def parse_trainer_key(kind: Literal["public", "secret"], text: str, source: str) -> bytes:
    match = re.fullmatch(r"gotl-trainer-(public|secret)-([0-9]{1,6})\s+(\S+)", text.strip().lower())
    if match and int(match[2]) != FORMAT:
        raise GotlError(f"{source} is in key format {match[2]}, and this gotl reads {FORMAT}; upgrade gotl")
    if not match or match[1] != kind or not re.fullmatch("[0-9a-f]{64}", match[3]):
        remedy = "copy trainer.pub from the trainer" if kind == "public" else "restore it from a backup"
        raise GotlError(f"{source} is not a trainer's {kind} key; {remedy}")
    return bytes.fromhex(match[3])


def _check_size(data: bytes) -> None:
    if len(data) > MAX_MESSAGE_BYTES:
        raise BadMessage("oversized", f"it is over the limit of {MAX_MESSAGE_BYTES // 1024} KiB")


def _signed_text(topic: str, body: bytes) -> bytes:
    return b"gotl fleet\0" + topic.encode() + b"\0" + body
