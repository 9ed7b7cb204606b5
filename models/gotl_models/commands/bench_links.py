"""`gotl bench links`."""

import asyncio
import sys
import time
from dataclasses import asdict
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import orjson
from typer import Option

from gotl_protocol.errors import GotlError, UsageError

if TYPE_CHECKING:
    from gotl_models.lab.links.sections import Measured

_SECONDS, _QUICK_SECONDS, _MOST_SECONDS = 28, 7, 120
_LINE_EVERY_S = 20.0


def links(
    only: Annotated[
        list[str] | None, Option(metavar="PART", help="A part, or `live` for all live ones. Repeat for more.")
    ] = None,
    trace: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="An uplink trace in mahimahi's format. Repeat for more."),
    ] = None,
    trace_scale: Annotated[float, Option(help="A factor on the traces' rates.")] = 0.125,
    recording: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Signals, as for `gotl preview`. Repeat for more.")
    ] = None,
    seconds: Annotated[float | None, Option(help="Length of a run. Default: 28.")] = None,
    seed: Annotated[int, Option(min=0, max=2**31, help="Of the noise.")] = 1,
    quick: Annotated[bool, Option("--quick", help="Short runs and no tuning, to see that it works.")] = False,
    thorough: Annotated[bool, Option("--thorough", help="Try every setting of the peers. Slow.")] = False,
    as_markdown: Annotated[bool, Option("--markdown", help="Print the tables as Markdown.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with every run that was tried.")] = False,
) -> None:
    """Measure gotl beside Mosquitto and Zenoh on slow, lossy and changing links.

    The live parts need root, and send only within network namespaces that they make and remove.
    """
    from gotl_models.lab.links.parts import PARTS, run_parts
    from gotl_models.lab.links.recordings import recordings
    from gotl_models.lab.links.sections import BenchSetup
    from gotl_models.lab.namespaces import check_machine
    from gotl_models.lab.trials import Trials
    from gotl_models.network.capacity import capacity_of
    from gotl_models.network.ip_spec import IpNetwork

    seconds = seconds if seconds is not None else _QUICK_SECONDS if quick else _SECONDS
    if not 2 <= seconds <= _MOST_SECONDS:
        raise UsageError(f"--seconds must be a number from 2 to {_MOST_SECONDS}")
    if (quick and thorough) or (as_markdown and as_json):
        raise UsageError("give only one of --quick and --thorough, and only one of --markdown and --json")
    wanted = {word.strip().lower() for words in only or PARTS for word in words.split(",")}
    for unknown in sorted(wanted - {"live", *PARTS}):
        raise UsageError(f"there is no part {unknown!r}; the parts are {', '.join(PARTS)}")
    if only and "trace" in wanted and not trace:
        raise UsageError("the part `trace` needs --trace FILE")
    names = [name for name, part in PARTS.items() if name in wanted or (part.live and "live" in wanted)]
    # Mistakes are named before any process starts.
    for path in trace or ():
        capacity_of(IpNetwork(trace=str(path)).changed(scale=trace_scale))
    recordings(recording or (), seed)
    if any(PARTS[name].live for name in names):
        check_machine()
        import_module("zenoh")

    runs, printed_s = count(1), time.monotonic()

    def on_done() -> None:
        nonlocal printed_s
        done = next(runs)
        if time.monotonic() > printed_s + _LINE_EVERY_S:
            printed_s = time.monotonic()
            print(f"Runs done: {done}", file=sys.stderr, flush=True)

    print(f"Running {', '.join(names)}", file=sys.stderr, flush=True)
    bench = BenchSetup(
        seconds, seed, quick, thorough, trace or (), trace_scale, recording or (), Trials(on_done)
    )
    sections, failures = asyncio.run(run_parts(bench, names))
    if as_json:
        summary = {"version": 1, "seconds": seconds, "seed": seed, "sections": list(map(asdict, sections))}
        print(orjson.dumps(summary).decode())
    elif as_markdown:
        print(*(section.as_markdown() for section in sections), sep="\n\n")
    else:
        _show(sections)
    if failures:
        raise GotlError("; ".join(failures))


def _show(sections: "list[Measured]") -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 160)
    for section in sections:
        table = Table(*section.columns.values(), box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for row in section.cells():
            table.add_row(*(cell.replace("`", "") for cell in row))
        console.print(f"{section.title} ({section.kind})", style="bold")
        console.print(table, *section.notes, "", sep="\n")
