"""What `gotl top` shows, as lines of text, from one status after another and the keys pressed."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import orjson

from gotl.cli import overview
from gotl.cli.layout import aligned, clipped, duration, printable, scaled
from gotl.cli.overview import Loop, Status
from gotl_protocol.errors import GotlError
from gotl_protocol.wire.values import matcher

_MOST_PROBLEMS = 3


class _Row(NamedTuple):
    name: str
    state: str
    loop: Loop
    age_ms: float | None
    per_s: float | None
    cost_bit_s: float | None


# The worst or the largest comes first.
_ORDERS: dict[str, Callable[[_Row], Any]] = {
    "state": lambda row: overview.trouble(row.loop),
    "name": lambda row: (row.loop.get("from", ""), isinstance(row.loop["loop"], str), row.loop["loop"]),
    "age": lambda row: -(row.age_ms or 0),
    "error": lambda row: -(row.loop.get("error") or 0),
    "rate": lambda row: -(row.per_s or 0),
    "cost": lambda row: -(row.cost_bit_s or 0),
}
# Only the end that sends a loop knows these.
_SENDERS_COLUMNS = ("error", "cost")


class Board:
    def __init__(self, sort: str, pattern: str) -> None:
        self._sort, self._pattern = sort, pattern
        self._reversed = self._typing = False
        self._status: Status = {}
        self._failure = self._traffic = ""
        self._rows: list[_Row] = []
        self._first = self._page = self._matching = 0

    def take(self, status: Status | GotlError) -> None:
        if isinstance(status, GotlError):
            self._failure = str(status)
            return
        before, self._status, self._failure = self._status, status, ""
        seconds = status["uptime_s"] - before["uptime_s"] if before.get("pid") == status["pid"] else -1.0
        if seconds == 0:
            return  # a daemon with thousands of loops gives the same status for a while
        earlier = {_key(loop): loop for loop in before["loops"]} if seconds > 0 else {}
        self._rows = [_row(loop, earlier.get(_key(loop)), seconds) for loop in status["loops"]]
        self._traffic = _traffic(before, status, seconds) if seconds > 0 else ""

    def press(self, key: str) -> bool:
        """A character, or the name of a key. False if it is time to quit."""
        moves = {"up": -1, "down": 1, "page up": -self._page, "page down": self._page}
        if key in moves:
            self._first += moves[key]
        elif key == "escape":
            self._pattern, self._typing = "", False
        elif self._typing:
            self._typing, self._first = key != "enter", 0
            typed = key if len(key) == 1 and key.isprintable() else ""
            self._pattern = self._pattern[:-1] if key == "backspace" else self._pattern + typed
        elif key == "/":
            self._pattern, self._typing = "", True
        elif key == "s":
            columns = [name for name in _ORDERS if self._has(name) or name == self._sort]
            self._sort, self._first = columns[(columns.index(self._sort) + 1) % len(columns)], 0
        elif key == "r":
            self._reversed, self._first = not self._reversed, 0
        else:
            return key != "q"
        return True

    def head(self) -> list[str]:
        if self._failure:
            return [printable(f"gotl: NO ANSWER: {self._failure}")]
        problems = self._status["problems"]
        rows = [*overview.totals(self._status), ("traffic", self._traffic or "-")]
        rows += (("problem", text) for text in problems[:_MOST_PROBLEMS])
        if len(problems) > _MOST_PROBLEMS:
            rows.append(("problem", f"and {len(problems) - _MOST_PROBLEMS:,} more; see gotl status --all"))
        lines = [overview.headline(self._status), *(f"{label:<11} {text}" for label, text in rows)]
        return list(map(printable, lines))

    def table(self, columns: int, most_rows: int | None = None) -> list[str]:
        """The headings and the rows in view. None while the daemon does not answer, lest they pass for live."""
        fits = matcher([f"*{self._pattern}*"])
        rows = [row for row in self._rows if not self._failure and (fits(row.name) or fits(row.state))]
        rows.sort(key=_ORDERS[self._sort], reverse=self._reversed)
        self._matching, self._page = len(rows), most_rows or len(rows)
        self._first = max(0, min(self._first, len(rows) - self._page))
        mark = "^" if self._reversed else "v"
        names = [
            name for name in ("name", "state", "age", "error", "rate", "cost", "value") if self._has(name)
        ]
        headings = ["LOOP" if name == "name" else name.upper() for name in names]
        headings = [
            text + f" {mark}" * (name == self._sort) for name, text in zip(names, headings, strict=True)
        ]
        cells = [dict(_cells(row, columns // 3)) for row in rows[self._first : self._first + self._page]]
        return list(aligned([headings, *([each[name] for name in names] for each in cells)]))

    def foot(self) -> str:
        last = min(self._first + self._page, self._matching)
        place = f"{min(self._first + 1, last):,}-{last:,} of {self._matching:,}"
        if self._typing:
            return printable(f"{place}  filter: {self._pattern}_  Enter keep  Esc clear")
        shown = f" [{self._pattern}]" if self._pattern else ""
        return printable(f"{place}  s sort  r reverse  / filter{shown}  arrows scroll  q quit")

    def _has(self, column: str) -> bool:
        return self._status["role"] == "sensor" or column not in _SENDERS_COLUMNS


def _key(loop: Loop) -> tuple[object, object]:
    return loop.get("from"), loop["loop"]


def _row(loop: Loop, before: Loop | None, seconds: float) -> _Row:
    def rate(name: str, scale: float = 1.0) -> float | None:
        return scale * max(loop[name] - before[name], 0) / seconds if before and name in loop else None

    sends = "samples" in loop
    age_ms = (loop["last_sample_ms"] if loop["samples"] else None) if sends else loop["age_ms"]
    per_s = rate("samples" if sends else "delivered")
    return _Row(overview.name_of(loop), overview.state_of(loop), loop, age_ms, per_s, rate("bytes", 8))


def _cells(row: _Row, name_columns: int) -> Iterator[tuple[str, str]]:
    error, beyond = row.loop.get("error"), row.loop.get("within_tolerance") is False
    yield "name", clipped(row.name, name_columns, keep_end=True)
    yield "state", row.state
    yield "age", "-" if row.age_ms is None else duration(row.age_ms)
    yield "error", "-" if error is None else f"{error:.3g}{' !' * beyond}"
    yield "rate", "-" if row.per_s is None else scaled(row.per_s, "Hz")
    yield "cost", "-" if row.cost_bit_s is None else scaled(row.cost_bit_s, "bit/s")
    leaves = row.loop.get("newest", ())
    texts = (f"{leaf:.6g}" if type(leaf) is float else orjson.dumps(leaf).decode() for leaf in leaves)
    yield "value", printable(" ".join(texts))


def _traffic(before: Status, status: Status, seconds: float) -> str:
    """The counts are each session's own, so one that has begun meanwhile is left out."""

    def paths(each: Status) -> dict[object, dict[str, Any]]:
        ends = (each, *each.get("gateways", ()))
        return {(end.get("name"), end.get("address")): end["path"] for end in ends if end.get("path")}

    def rate(name: str) -> str:
        size_bytes = sum(max(path[name] - old[key][name], 0) for key, path in new.items() if key in old)
        return scaled(8 * size_bytes / seconds, "bit/s")

    old, new = paths(before), paths(status)
    return f"sending {rate('sent_bytes')}, receiving {rate('received_bytes')}"
