"""The model card: what an ONNX file expects and how it was made, and the checksum that covers the file."""

import hashlib
from typing import Literal

from pydantic import BaseModel, ConfigDict, JsonValue, PositiveFloat, ValidationError

from gotl_protocol.errors import GotlError

FORMAT = 2
MAX_MODEL_BYTES = 16 * 2**20
CARD_KEY = "gotl.card"
CHECKSUM_KEY = "gotl.checksum"

_MARK = b"gotl-sha256:"
_BLANK = b"0" * 64


class ModelCard(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    format: int = FORMAT
    name: str
    observation: Literal["ranked", "extended", "paper", "published"]
    """Which inputs the network takes. Its outputs are Q(drop) and Q(admit); unless it is one of the paper's,
    then Q(admit and ask); and if `ranked`, which came with format 2, then the worth where a price decides."""
    trained_range: PositiveFloat
    """The guard admits beyond this: a deviation in the signal's units, or for our own a change in scales."""
    unit: PositiveFloat = 1.0
    """The paper's grid for x is absolute, so its observations count x, and the range, in this unit."""
    method: str
    training: dict[str, JsonValue] = {}
    """Data, settings, seed and scores."""

    def metadata(self) -> dict[str, str]:
        """ONNX metadata properties. Pass the serialised model through `seal` afterwards."""
        return {CARD_KEY: self.model_dump_json(), CHECKSUM_KEY: (_MARK + _BLANK).decode()}


class _Version(BaseModel):
    model_config = ConfigDict(defer_build=True)

    format: int


def parse_card(text: str) -> ModelCard:
    try:
        version = _Version.model_validate_json(text).format
        if version > FORMAT:
            raise GotlError(f"its format is {version}, and this gotl reads up to {FORMAT}; upgrade gotl")
        return ModelCard.model_validate_json(text)
    except ValidationError as error:
        fault = error.errors()[0]
        raise GotlError(f"its card is not valid ({fault['loc']}: {fault['msg']}); train it again") from error


def seal(model: bytes) -> bytes:
    """Fill in the checksum. ONNX Runtime loads a file with a flipped weight without complaint."""
    start = model.rindex(_MARK) + len(_MARK)
    before, after = model[:start], model[start + len(_BLANK) :]
    return before + hashlib.sha256(before + _BLANK + after).hexdigest().encode() + after


def verify(model: bytes) -> None:
    if _MARK not in model:
        raise GotlError("it is not a gotl model, or it is cut short; make one with `gotl train`")
    if seal(model) != model:
        raise GotlError("it is damaged (its checksum does not match); copy it again")


def model_id(model: bytes) -> str:
    """A short name for exactly these bytes."""
    return hashlib.sha256(model).hexdigest()[:12]
