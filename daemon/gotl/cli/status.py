"""`gotl status`."""

import math
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import orjson
import typer

from gotl.cli import overview
from gotl.cli.layout import aligned, clipped, counts, duration, printable, scaled, width
from gotl.cli.overview import Loop, Status
from gotl.client.status import fetch_status
from gotl_protocol.errors import GotlError

_WATCH_S = 1.0
_MOST_FINDINGS = {"problem": 4, "note": 2}
_LEAST_LOOPS = 3
_CLEAR = "\x1b[H\x1b[2J"


def status(
    socket: Annotated[Path, typer.Option(help="The daemon's app socket.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print versioned JSON, on one line.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Ask again every second, until Ctrl-C.")] = False,
    everything: Annotated[
        bool, typer.Option("--all", help="Every loop and finding, not one screen.")
    ] = False,
) -> None:
    """Say whether a daemon's loops are healthy, and if not why. Exits with 1 if they are not."""

    def show(answer: dict[str, Any]) -> str:
        return orjson.dumps(answer).decode() if as_json else "\n".join(_lines(answer, everything))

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


# Key, heading and format. A column shows if the daemon's loops have that key.
_COLUMNS: list[tuple[str, str, Callable[[Any], str]]] = [
    ("age_ms", "AGE", duration),
    ("outages", "OUTAGES", str),
    ("samples", "SAMPLES", str),
    ("admitted_share", "ADMITTED", "{:.1%}".format),
    ("bytes", "SENT", lambda size_bytes: scaled(size_bytes, "B")),
    ("delivered", "DELIVERED", str),
    ("lost", "LOST", str),
    ("dropped", "DROPPED BY CHOICE", counts),
    ("model", "MODEL", printable),
]


def _lines(answer: Status, everything: bool) -> list[str]:
    columns, screen_rows = shutil.get_terminal_size()
    head = [printable(line) for line in _head(answer, everything)]
    loops = answer["loops"]
    if not loops:
        return head
    if everything:
        return [*head, "", *_table(loops, sys.maxsize, sys.maxsize)]
    # Besides the loops: a gap, the headings, the last line and the prompt.
    room = max(screen_rows - sum(max(1, math.ceil(width(line) / columns)) for line in head) - 4, _LEAST_LOOPS)
    worst = sorted(loops, key=overview.trouble)[:room]
    rest = [f"and {len(loops) - room:,} more, none worse off; see --all"] if len(loops) > room else []
    return [*head, "", *_table(worst, columns // 3, columns), *rest]


def _head(answer: Status, everything: bool) -> Iterator[str]:
    yield overview.headline(answer)
    link = answer["link"]
    rows = [*overview.totals(answer)]
    dropped = f"; dropped: {counts(link['drops'])}" if any(link["drops"].values()) else ""
    rows.append(("link", f"{link['state']}: {link['detail']}{dropped}"))
    if radio := link.get("radio"):
        rows.append(("radio", f"{radio['firmware']}; {counts(radio['counters'])}"))
    rows.append(("apps", counts(answer["apps"])))
    if answer["bad_frames"]:
        rows.append(("bad frames", counts(answer["bad_frames"])))
    if models := dict.fromkeys(loop["model"] for loop in answer["loops"] if "model" in loop):
        rows.append(("model", ", ".join(models)))
    rows += _shadows(answer["loops"])
    if everything:
        rows += (("gateway", _gateway(gateway)) for gateway in answer.get("gateways", ()))
    yield from (f"{label:<11} {text}" for label, text in rows)
    for label, most in _MOST_FINDINGS.items():
        findings = answer[f"{label}s"]
        shown = findings if everything else findings[:most]
        yield from (f"{label:<11} {text}" for text in shown)
        if len(shown) < len(findings):
            yield f"{label:<11} and {len(findings) - most:,} more; see --all"


def _shadows(loops: list[Loop]) -> list[tuple[str, str]]:
    sums: dict[str, Counter[str]] = {}
    for shadow in filter(None, (loop.get("shadow") for loop in loops)):
        sums.setdefault(shadow["model"], Counter()).update({n: c for n, c in shadow.items() if n != "model"})
    return [("shadow", f"{model}: {counts(table)}") for model, table in sums.items()]


def _gateway(gateway: dict[str, Any]) -> str:
    heard = f"heard {duration(gateway['last_heard_ms'] or 0.0)} ago, loss {gateway['loss']:.1%}"
    return f"{gateway['name']}: {gateway['state']} at {gateway['address']}, {heard}"


def _table(loops: list[Loop], name_columns: int, columns: int) -> list[str]:
    """Less the last columns, if they do not fit."""
    shown = [column for column in _COLUMNS if column[0] in loops[0]]
    rows = [
        [
            clipped(overview.name_of(loop), name_columns, keep_end=True),
            overview.state_of(loop),
            *("-" if loop[key] is None else show(loop[key]) for key, _, show in shown),
        ]
        for loop in loops
    ]
    rows.insert(0, ["LOOP", "STATE", *(heading for _, heading, _ in shown)])
    while max(map(width, lines := list(aligned(rows)))) > columns and len(rows[0]) > 2:
        rows = [row[:-1] for row in rows]
    return lines
