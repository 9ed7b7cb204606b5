"""Finds the codec that `--codec` names."""

from pathlib import Path
from typing import TypeVar

import orjson

from gotl.runtime.tomlfile import validate
from gotl_protocol.codecs.floats import FLOAT32, FLOAT64, Codec
from gotl_protocol.codecs.log import MAX_BITS, MIN_BITS, LogCodec
from gotl_protocol.codecs.symbols import Encoders, SymbolCodec
from gotl_protocol.errors import GotlError

MAX_CODEBOOK_BYTES = 64 * 2**20

_CODECS: list[Codec] = [FLOAT64, FLOAT32, *map(LogCodec, range(MIN_BITS, MAX_BITS + 1))]
_BUILT_IN = {codec.name: codec for codec in _CODECS}

T = TypeVar("T", bound=Encoders)


def load_codec(spec: str) -> Codec:
    if codec := _BUILT_IN.get(spec.strip().lower()):
        return codec
    if not Path(spec).exists():
        raise GotlError(
            f"unknown codec {spec!r}; use float64, float32, log{MIN_BITS} to log{MAX_BITS}, "
            "or the path of a file from 'gotl codebook learn'"
        )
    return SymbolCodec(read_codebook(Path(spec), Encoders))


def read_codebook(path: Path, part: type[T]) -> T:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CODEBOOK_BYTES + 1)
        if len(data) > MAX_CODEBOOK_BYTES:
            raise GotlError(f"{path} is over the limit of {MAX_CODEBOOK_BYTES // 2**20} MiB for a codebook")
        return validate(orjson.loads(data.decode("utf-8-sig")), part, str(path))
    except OSError as error:
        raise GotlError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise GotlError(
            f"{path} is not a codebook ({error}); write one with 'gotl codebook learn'"
        ) from error
