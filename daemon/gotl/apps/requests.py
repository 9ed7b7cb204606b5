"""Checks on the lines that apps write. The messages go back to the app."""

from typing import Any

import orjson

from gotl_protocol.wire.frames import MAX_LOOP


class BadLine(ValueError):
    pass


def parse_object(line: bytes) -> dict[str, Any]:
    try:
        request = orjson.loads(line)
    except orjson.JSONDecodeError as error:
        # The parser takes only finite numbers, so no later check is needed.
        lowered = line.lower()
        if b"nan" in lowered or b"inf" in lowered or "infinity" in error.msg:
            raise BadLine("numbers must be finite") from None
        raise BadLine(f"the line is not JSON: {error.msg}") from None
    if type(request) is not dict:
        raise BadLine("the line must be a JSON object")
    return request


def numbers(value: Any, name: str) -> list[float]:
    values = value if type(value) is list else [value]
    for each in values:
        if type(each) is not float:
            break
    else:
        if values:
            return values
    if values and all(type(each) in (int, float) for each in values):
        return [float(each) for each in values]
    raise BadLine(f"{name} must be a finite number or a list of them")


def whole(value: Any, name: str, most: int) -> int:
    if (type(value) is int or (type(value) is float and value.is_integer())) and 0 <= value <= most:
        return int(value)
    raise BadLine(f"{name} must be a whole number from 0 to {most}")


def loop_ids(value: Any) -> frozenset[int] | None:
    """None stands for every loop."""
    if value is None:
        return None
    return frozenset(whole(each, "a loop", MAX_LOOP) for each in (value if type(value) is list else [value]))
