"""Finds the codec that `--codec` names."""

from gotl_protocol.codecs import FLOAT32, FLOAT64, Codec
from gotl_protocol.errors import GotlError

_BUILT_IN: dict[str, Codec] = {codec.name: codec for codec in (FLOAT64, FLOAT32)}


def load_codec(spec: str) -> Codec:
    codec = _BUILT_IN.get(spec.strip().lower())
    if codec is None:
        raise GotlError(f"unknown codec {spec!r}; use {' or '.join(_BUILT_IN)}")
    return codec
