"""`gotl probe`."""

import asyncio
import math
import statistics
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gotl.cli.layout import aligned
from gotl.runtime.files import replacing
from gotl_protocol.errors import UsageError

if TYPE_CHECKING:
    from gotl_models.lab.probe import Level

_FIRST_LOOP, _LAST_ADDRESS = 65000, 65532  # a loop id is also its radio's address
_MOST_ROWS = 40
_MOST_RADIOS = 64


def probe(
    link: Annotated[
        list[str], typer.Option(metavar="URL", help="A sensor's link. Repeat it for each radio on this host.")
    ],
    key_file: Annotated[Path, typer.Option(help="A key that the receiver accepts.")],
    out: Annotated[Path, typer.Option(help="FILE.parquet, or a folder for a CSV file.")],
    seconds: Annotated[float, typer.Option(min=1, max=3600, help="How long to send.")] = 120.0,
    step_ms: Annotated[float, typer.Option(min=1, max=1000, help="The sampling period to imitate.")] = 10.0,
    components: Annotated[int, typer.Option(min=1, max=12, help="Numbers in each sample.")] = 1,
    loop: Annotated[
        int, typer.Option(min=0, max=65535, help="The first radio's loop id. It must be no plant's.")
    ] = _FIRST_LOOP,
    max_kbit_s: Annotated[
        float, typer.Option(min=1, max=50_000, help="The most to offer an IP link or a modem.")
    ] = 10_000.0,
) -> None:
    """Send synthetic traffic to a running `gotl receiver` at a range of loads, and write the traces.

    One IP link or modem has its capacity measured. The highest loads fill the link, so no plant may depend
    on it meanwhile. Parquet needs the train extra; a folder does not.
    """
    from gotl.links.dispatch import check_link_url, open_link
    from gotl.service.keyfile import load_key
    from gotl_models.lab.probe import Probe
    from gotl_models.progress import progress

    if math.isnan(seconds + step_ms + max_kbit_s):
        raise UsageError("give --seconds, --step-ms and --max-kbit-s as numbers")
    if len(link) > _MOST_RADIOS or loop + len(link) - 1 > _LAST_ADDRESS:
        raise UsageError(f"a probe drives at most {_MOST_RADIOS} radios, with loop ids up to {_LAST_ADDRESS}")
    try:
        links = {number: open_link(check_link_url(url), number) for number, url in enumerate(link, loop)}
    except ValueError as error:
        raise UsageError(f"--link: {error}") from error
    plan = Probe(links, load_key(key_file), seconds, step_ms, components, max_kbit_s)
    name = f"probe-{datetime.now(UTC):%Y%m%dT%H%M%S}Z"

    def run(file: Path) -> list["Level"]:
        with progress("Probing", seconds) as advance:
            return asyncio.run(plan.run(file, name, advance))

    if out.suffix.lower() == ".parquet":
        from gotl_models.traces.csv_file import read_csv
        from gotl_models.traces.table import write_table

        with replacing(out) as scratch, tempfile.NamedTemporaryFile(prefix="gotl-probe-") as file:
            levels = run(Path(file.name))
            write_table(read_csv(Path(file.name), name), scratch)
    else:
        if out.exists() and not out.is_dir():
            raise UsageError(f"--out {out} is a file; give a folder, or a name that ends in .parquet")
        out.mkdir(parents=True, exist_ok=True)
        with replacing(out / f"{name}.csv") as scratch:
            levels = run(scratch)
    (_print_capacity if plan.measures_capacity else _print_levels)([each for each in levels if each.sent])
    print(f"Wrote {out}. Next: gotl network fit {out} --out network.toml", file=sys.stderr)


def _outcome(level: "Level") -> tuple[str, str, str]:
    confirmed = sum(bool(each.delivered) for each in level.sent) / len(level.sent)
    return str(len(level.sent)), f"{confirmed:.0%}", "-" if level.rtt_ms is None else f"{level.rtt_ms:.1f} ms"


def _print_levels(levels: list["Level"]) -> None:
    rows = [(str(level.radios), f"{level.frames_per_s:.0f}", *_outcome(level)) for level in levels]
    print(*aligned([("RADIOS", "FRAMES/S EACH", "SENT", "CONFIRMED", "ROUND TRIP"), *rows]), sep="\n")


def _print_capacity(levels: list["Level"]) -> None:
    light, *loads = levels
    rows = [("light", "-", *_outcome(light))] + [
        (
            f"{each.kbit_s:,.1f}",
            f"{each.carried_kbit_s:,.1f}" if each.carried_kbit_s else "all",
            *_outcome(each),
        )
        for each in loads[:_MOST_ROWS]
    ]
    print(*aligned([("KBIT/S OFFERED", "CARRIED", "SENT", "CONFIRMED", "ROUND TRIP"), *rows]), sep="\n")
    if carried := [each.carried_kbit_s for each in loads if each.carried_kbit_s]:
        spread = f"{min(carried):,.1f} to {max(carried):,.1f} in the {len(carried)} loads that filled it"
        print(f"Capacity: {statistics.median(carried):,.1f} kbit/s ({spread}).")
    elif kept_up := [each.kbit_s for each in loads if each.rtt_ms is not None]:
        print(f"Capacity: over {max(kept_up):,.1f} kbit/s. To find it, raise --max-kbit-s or --seconds.")
    else:
        print("Capacity: unknown, as no loaded frame was answered.")
