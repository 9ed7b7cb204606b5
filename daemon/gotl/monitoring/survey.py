"""The status as a line of JSON. It is made a few loops at a time, and one serves all who ask meanwhile."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import orjson

from gotl.apps.requests import json_line
from gotl.runtime.clock import clock_ms

Keep = Callable[[list[dict[str, Any]]], list[Any]]
Survey = Callable[[Keep], Iterator[dict[str, Any] | None]]

_SHARE = 10  # making it takes at most one part in this many of the daemon's time
_CHEAP_MS = 2.0  # one that took less is made anew for each request
_ABANDONED_MS = 500.0


class StatusLine:
    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._steps: Iterator[dict[str, Any] | None] | None = None
        self._line = b""
        self._until_ms = self._advanced_ms = -math.inf
        self._spent_ms = 0.0

    def advance(self) -> bytes | None:
        """The line, once it is complete."""
        now_ms, began_s = clock_ms(), time.thread_time()
        if now_ms < self._until_ms:
            return self._line
        # Taken out meanwhile, so that one that has raised is not asked again.
        steps, self._steps = self._steps, None
        if steps is None or now_ms - self._advanced_ms > _ABANDONED_MS:
            steps, self._spent_ms, self._line = self._survey(_as_text), 0.0, b""
        status = next(steps)
        self._spent_ms += (time.thread_time() - began_s) * 1000
        if status is None:
            self._steps, self._advanced_ms = steps, now_ms
            return None
        self._line = json_line(status)
        self._until_ms = now_ms + (_SHARE - 1) * self._spent_ms if self._spent_ms > _CHEAP_MS else now_ms
        return self._line


def _as_text(loops: list[dict[str, Any]]) -> list[orjson.Fragment]:
    """Thousands of tables that lived until the end would set off the garbage collector."""
    return [orjson.Fragment(orjson.dumps(loops)[1:-1])]
