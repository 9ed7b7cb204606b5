"""An MQTT message as a loop's value, and back.

JSON and numbers are themselves, so that tolerances and other apps see their fields. Other text is a string.
Three keys, which start with `$`, carry what JSON cannot.
"""

import base64
import binascii
import re
from typing import Any

import orjson

from gotl.apps.requests import check_integers
from gotl_protocol.session.samples import SampleError

_RETAIN, _VALUE, _BYTES = "$retain", "$value", "$bytes"
_MAX_DEPTH = 30  # the socket's 32, less the line itself and `$value`
_LIKE_HEX = re.compile(rb"\s*\d+[eE]\d+\s*")  # such as the id 12e3, which is not 12000.0


def to_value(payload: bytes, retain: bool) -> Any:
    value = _parse(payload)
    if not retain:
        return value
    return (value if isinstance(value, dict) and value else {_VALUE: value}) | {_RETAIN: True}


def to_message(value: Any) -> tuple[bytes, bool]:
    """The payload, and whether to retain it."""
    retain = isinstance(value, dict) and value.get(_RETAIN) is True
    if retain:
        value = value.get(_VALUE, {key: each for key, each in value.items() if key != _RETAIN})
    if isinstance(value, str):
        return value.encode(), retain
    if isinstance(value, dict) and value.keys() == {_BYTES}:
        try:
            return base64.b64decode(value[_BYTES], validate=True), retain
        except (binascii.Error, TypeError, ValueError):
            pass  # some app's own JSON
    return orjson.dumps(value), retain


def _parse(payload: bytes) -> Any:
    try:
        value = orjson.loads(payload)
        if _keeps_its_meaning(payload, value):
            return value
    except (orjson.JSONDecodeError, SampleError):
        pass
    try:
        if (text := payload.decode()).replace("\n", "").isprintable():
            return text
    except UnicodeDecodeError:
        pass
    return {_BYTES: base64.b64encode(payload).decode()}


def _keeps_its_meaning(payload: bytes, value: Any) -> bool:
    if isinstance(value, str) or _LIKE_HEX.fullmatch(payload):
        return False
    if isinstance(value, dict) and not value.keys().isdisjoint((_RETAIN, _VALUE, _BYTES)):
        return False
    if payload.count(b"[") + payload.count(b"{") > _MAX_DEPTH and _is_deeper(value, _MAX_DEPTH):
        return False
    check_integers(payload)
    return True


def _is_deeper(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    inside = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper(each, depth - 1) for each in inside)
