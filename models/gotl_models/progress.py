"""Progress of long work, on stderr: a bar on a terminal, a line every few seconds otherwise."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

Advance = Callable[[float], None]

_LINE_EVERY_S = 10.0


@contextmanager
def progress(what: str, total: float) -> Iterator[Advance]:
    """Yield a function to call with each amount of work done."""
    if sys.stderr.isatty():
        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(escape(what), total=total)
            yield lambda amount: bar.advance(task, amount)
        return
    done, began_s = 0.0, time.monotonic()
    printed_s = began_s

    def advance(amount: float) -> None:
        nonlocal done, printed_s
        done += amount
        if time.monotonic() - printed_s >= _LINE_EVERY_S:
            printed_s = time.monotonic()
            left = f", about {(printed_s - began_s) * max(total / done - 1, 0):.0f} s left" if done else ""
            print(f"{what}: {done / total:.0%}{left}", file=sys.stderr, flush=True)

    yield advance
