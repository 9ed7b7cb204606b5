"""`gotl status`."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import orjson
import typer

from gotl.status import fetch_status
from gotl_protocol.errors import GotlError

_WATCH_S = 1.0
_MOST_FINDINGS = 20
_CLEAR = "\x1b[H\x1b[2J"


def status(
    socket: Annotated[Path, typer.Option(help="The daemon's app socket.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print versioned JSON, on one line.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Ask again every second, until Ctrl-C.")] = False,
) -> None:
    """Say whether a daemon's loops are healthy, and if not why. Exits with 1 if they are not."""

    def show(answer: dict[str, Any]) -> str:
        return orjson.dumps(answer).decode() if as_json else "\n".join(map(printable, _lines(answer)))

    if not watch:
        answer = fetch_status(socket)
        print(show(answer))
        raise typer.Exit(0 if answer["healthy"] else 1)
    while True:
        try:
            text = show(fetch_status(socket))
        except GotlError as error:
            text = show({"healthy": False, "problems": [str(error)]}) if as_json else str(error)
        print(_CLEAR * (sys.stdout.isatty() and not as_json) + text, flush=True)
        time.sleep(_WATCH_S)


def _duration(ms: float) -> str:
    return f"{ms:.1f} ms" if ms < 1000 else f"{ms / 1000:.1f} s"


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.items() if count) or "none"


_percent = "{:.1%}".format
# Key, heading and format. A column shows if the daemon's loops have that key.
_COLUMNS: list[tuple[str, str, Callable[[Any], str]]] = [
    ("loop", "LOOP", str),
    ("state", "STATE", str),
    ("last_ack_ms", "LAST ACK", _duration),
    ("last_heard_ms", "LAST HEARD", _duration),
    ("age_ms", "AGE", _duration),
    ("rtt_ms", "ROUND TRIP", _duration),
    ("loss", "LOSS", _percent),
    ("samples", "SAMPLES", str),
    ("admitted_share", "ADMITTED", _percent),
    ("delivered", "DELIVERED", str),
    ("lost", "LOST", str),
    ("dropped", "DROPPED BY CHOICE", _counts),
    ("model", "MODEL", str),
]


def _lines(answer: dict[str, Any]) -> Iterator[str]:
    link, loops = answer["link"], answer["loops"]
    verdict = "healthy" if answer["healthy"] else "UNHEALTHY"
    yield f"gotl {answer['role']}: {verdict} (pid {answer['pid']}, running for {answer['uptime_s']:.0f} s)"
    for label in ("problem", "note"):
        findings = answer[f"{label}s"]
        yield from (f"  {label}: {text}" for text in findings[:_MOST_FINDINGS])
        if len(findings) > _MOST_FINDINGS:
            yield f"  and {len(findings) - _MOST_FINDINGS} more {label}s; see --json"
    yield ""
    yield f"link        {link['state']}: {link['detail']}; dropped: {_counts(link['drops'])}"
    if radio := link.get("radio"):
        yield f"radio       {radio['firmware']}; {_counts(radio['counters'])}"
    yield f"apps        {_counts(answer['apps'])}"
    yield f"bad frames  {_counts(answer['bad_frames'])}"
    for loop in loops:
        if shadow := loop.get("shadow"):
            counts = {name: count for name, count in shadow.items() if name != "model"}
            yield f"shadow      loop {loop['loop']}, {shadow['model']}: {_counts(counts)}"
    if loops:
        columns = [
            [heading, *("-" if loop[key] is None else show(loop[key]) for loop in loops)]
            for key, heading, show in _COLUMNS
            if key in loops[0]
        ]
        yield ""
        yield from aligned(list(zip(*columns, strict=True)))


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    # Padded by hand: rich takes a second over a thousand rows, and cuts cells to the terminal's width.
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def printable(line: str) -> str:
    return line if line.isprintable() else line.encode("unicode_escape").decode()
