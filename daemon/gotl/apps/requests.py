"""The lines that apps write, as JSON. The messages of errors go back to the app."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import orjson

from gotl.runtime.limits import MAX_LINE_BYTES
from gotl_protocol.session.samples import SampleError

Request = dict[str, Any] | SampleError
"""A line, or what is wrong with it."""

_SIZED = frozenset([str, list, dict])
_OBJECT = frozenset([dict])
_DIGITS_ALIKE = bytes(
    48 if chr(byte) in "0123456789" else byte if chr(byte) == "." else 32 for byte in range(256)
)


def parse_lines(lines: list[bytes]) -> list[Request]:
    """Most often all are plain, and then one look at them all spares each its own."""
    if max(map(len, lines), default=0) <= MAX_LINE_BYTES and not _has_long_digits(b" ".join(lines)):
        with suppress(orjson.JSONDecodeError):
            requests = list(map(orjson.loads, lines))
            if _OBJECT.issuperset(map(type, requests)):
                return requests
    return list(map(parse_line, lines))


def parse_line(line: bytes) -> Request:
    if len(line) > MAX_LINE_BYTES:
        return SampleError(f"the line is over the limit of {MAX_LINE_BYTES} bytes")
    try:
        try:
            request = orjson.loads(line)
            check_integers(line)
        except orjson.JSONDecodeError as error:
            if b"NaN" not in line and b"Infinity" not in line and "infinity" not in error.msg:
                raise
            # Through orjson after all, which refuses what the link could not carry.
            request = orjson.loads(orjson.dumps(json.loads(line, **_STRICTLY)))
    except SampleError as error:
        return error
    except (ValueError, TypeError, RecursionError) as error:
        return SampleError(f"the line is not JSON: {getattr(error, 'msg', error)}")
    return request if type(request) is dict else SampleError("the line must be a JSON object")


def check_integers(text: bytes) -> None:
    """Raises `SampleError` for one in this JSON that is too long, of which orjson would make a float."""
    if _has_long_digits(b" " + text):
        json.loads(text, parse_int=_integer)


def json_line(value: object) -> bytes:
    return orjson.dumps(value, None, orjson.OPT_APPEND_NEWLINE)


def json_lines(values: Iterable[object]) -> bytearray:
    """Each of orjson's results keeps kilobytes to grow in, so a list of them all would be slow."""
    text = bytearray()
    for value in values:
        text += orjson.dumps(value, None, orjson.OPT_APPEND_NEWLINE)
    return text


def weight_bytes(x: Sequence[object] | None, value: object) -> int:
    """Roughly the line that a sample makes, for queues that are bounded in bytes."""
    return 100 + 16 * len(x or ()) + (len(orjson.dumps(value)) if type(value) in _SIZED else 0)


def _has_long_digits(text: bytes) -> bool:
    """Nineteen in a row that are no fraction. A regular expression would take longer than the parsing."""
    return text.translate(_DIGITS_ALIKE).find(b" 0000000000000000000") >= 0


def _integer(text: str) -> int:
    if len(text) > 20 or not -(2**63) <= int(text) < 2**64:
        raise SampleError(f"the integer {text:.30} does not fit in 64 bits; send it as a string")
    return int(text)


def _float(text: str) -> float:
    return number if abs(number := float(text)) < float("inf") else _infinite()


def _infinite() -> NoReturn:
    raise SampleError("numbers must be finite; write null for a missing one")


_STRICTLY: dict[str, Any] = {
    "parse_int": _integer,
    "parse_float": _float,
    "parse_constant": lambda name: None if name == "NaN" else _infinite(),
}
