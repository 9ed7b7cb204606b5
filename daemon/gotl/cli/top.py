"""`gotl top`: the terminal and its keys. `gotl.cli.board` says what is shown."""

import curses
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import typer

from gotl.cli.board import Board
from gotl.cli.layout import clipped
from gotl.cli.overview import Status
from gotl.client.status import fetch_status
from gotl_protocol.errors import GotlError

Sort = Literal["state", "name", "age", "error", "rate", "cost"]

_KEY_WAIT_MS = 100
_KEY_NAMES = {
    **dict.fromkeys((curses.KEY_ENTER, "\n", "\r"), "enter"),
    **dict.fromkeys((curses.KEY_BACKSPACE, "\x7f", "\b"), "backspace"),
    "\x1b": "escape",
    curses.KEY_UP: "up",
    curses.KEY_DOWN: "down",
    curses.KEY_PPAGE: "page up",
    curses.KEY_NPAGE: "page down",
}


def top(
    socket: Annotated[Path, typer.Option(help="The daemon's app socket.")],
    sort: Annotated[Sort, typer.Option(help="The column to sort by, with the worst first.")] = "state",
    pattern: Annotated[
        str, typer.Option("--filter", help="Only loops whose name or state has this text; * is any text.")
    ] = "",
    every_s: Annotated[float, typer.Option(min=0.1, max=3600, help="Seconds between two looks.")] = 1.0,
) -> None:
    """Watch a daemon's link and loops, live. Without a terminal, print one look at every loop."""
    board = Board(sort, pattern)
    board.take(fetch_status(socket))
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        time.sleep(every_s)
        board.take(fetch_status(socket))
        print(*board.head(), "", *board.table(sys.maxsize), sep="\n")
        return
    answers: list[Status | GotlError] = []
    # In a thread, so that the keys work while a daemon is frozen.
    threading.Thread(target=_keep_asking, args=(socket, every_s, answers), daemon=True).start()
    try:
        curses.wrapper(_show, board, answers)
    except curses.error as error:
        raise GotlError(
            f"cannot use this terminal ({error}); set TERM, or use gotl status --watch"
        ) from error


def _keep_asking(socket: Path, every_s: float, answers: list[Status | GotlError]) -> None:
    while True:
        time.sleep(every_s)
        try:
            answers[:] = [fetch_status(socket)]
        except GotlError as error:
            answers[:] = [error]


def _show(screen: "curses.window", board: Board, answers: list[Status | GotlError]) -> None:
    curses.set_escdelay(_KEY_WAIT_MS)
    with suppress(curses.error):  # not every terminal can
        curses.use_default_colors()
        curses.curs_set(0)
    screen.timeout(_KEY_WAIT_MS)
    changed = True
    while True:
        if answers:
            board.take(answers.pop())
            changed = True
        if changed:
            _draw(screen, board)
        try:
            key = screen.get_wch()
        except curses.error:
            changed = False
            if not sys.stdin.isatty():
                return  # the terminal has gone
            continue
        changed = True
        if not board.press(_KEY_NAMES.get(key, key if isinstance(key, str) else "")):
            return


def _draw(screen: "curses.window", board: Board) -> None:
    rows, columns = screen.getmaxyx()
    head = [*board.head(), ""]
    table = board.table(columns, max(rows - len(head) - 2, 1))
    lines = [*[*head, *table, *[""] * rows][: rows - 1], board.foot()]
    screen.erase()
    for row, line in enumerate(lines):
        style = curses.A_REVERSE if row in (len(head), rows - 1) else curses.A_BOLD * (row == 0)
        text = clipped(line, columns).encode(screen.encoding, "replace").decode(screen.encoding)
        with suppress(curses.error):  # after the last cell of the screen, the cursor has nowhere to go
            screen.addstr(row, 0, text, style)
    screen.refresh()
