"""`gotl probe`."""

import math
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from gotl.cli.status import aligned
from gotl.runtime.files import replacing
from gotl_protocol.errors import UsageError
from gotl_protocol.wire.frames import MAX_LOOP

_FIRST_LOOP = 65000  # a controller must never take the probe's samples for its plant's
_MOST_RADIOS = 64


def probe(
    link: Annotated[
        list[str], typer.Option(metavar="URL", help="A sensor's link. Repeat it for each radio on this host.")
    ],
    key_file: Annotated[Path, typer.Option(help="A key that the receiver accepts for the probe's loops.")],
    out: Annotated[Path, typer.Option(help="FILE.parquet, or a folder for `gotl traces import`.")],
    seconds: Annotated[float, typer.Option(min=1, max=3600, help="How long to send.")] = 120.0,
    step_ms: Annotated[float, typer.Option(min=1, max=1000, help="The sampling period to imitate.")] = 10.0,
    components: Annotated[int, typer.Option(min=1, max=12, help="Numbers in each sample.")] = 1,
    loop: Annotated[
        int, typer.Option(min=0, max=65535, help="The first radio's loop id. It must be no plant's.")
    ] = _FIRST_LOOP,
) -> None:
    """Send synthetic traffic to a running `gotl receiver` at a range of loads, and write the traces.

    The highest loads fill the channel, so no plant may depend on it meanwhile. Parquet needs the train
    extra; a folder does not.
    """
    from gotl.links.dispatch import check_link_url
    from gotl.runtime.keyfile import load_key
    from gotl_models.probe import Probe

    if math.isnan(seconds + step_ms):
        raise UsageError("give --seconds and --step-ms as numbers")
    if len(link) > _MOST_RADIOS or loop + len(link) - 1 > MAX_LOOP:
        raise UsageError(f"a probe drives at most {_MOST_RADIOS} radios, with loop ids up to {MAX_LOOP}")
    try:
        links = dict(enumerate(map(check_link_url, link), loop))
    except ValueError as error:
        raise UsageError(f"--link: {error}") from error
    load_key(key_file)
    plan = Probe(links, key_file, seconds, step_ms, components)
    if out.suffix.lower() == ".parquet":
        from gotl_models.traces.recordings import read_recordings
        from gotl_models.traces.table import write_table

        with replacing(out) as scratch, tempfile.TemporaryDirectory(prefix="gotl-probe-") as folder:
            levels = plan.run(Path(folder))
            write_table(read_recordings(Path(folder)), scratch)
        then = f"gotl network fit {out} --out network.toml"
    else:
        if out.exists() and not out.is_dir():
            raise UsageError(f"--out {out} is a file; give a folder, or a name that ends in .parquet")
        out.mkdir(parents=True, exist_ok=True)
        levels = plan.run(out)
        then = f"gotl traces import {out} --out probe.parquet"
    rows = [
        (
            str(level.radios),
            f"{level.share * 1000 / step_ms:.0f}",
            str(level.frames),
            f"{level.confirmed / level.frames:.0%}",
            "-" if level.rtt_ms is None else f"{level.rtt_ms:.1f} ms",
        )
        for level in levels
        if level.frames
    ]
    print(*aligned([("RADIOS", "FRAMES/S EACH", "SENT", "CONFIRMED", "ROUND TRIP"), *rows]), sep="\n")
    print(f"Wrote {out}. Next: {then}", file=sys.stderr)
