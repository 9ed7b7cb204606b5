"""`gotl preview`."""

import json
import math
from pathlib import Path
from typing import Annotated

import typer


def preview(
    recording: Annotated[
        Path, typer.Argument(metavar="RECORDING", help="A CSV or Parquet log, a ROS bag, or an MCAP file.")
    ],
    tolerance: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]T|N%",
            help="In the signal's units, or of its range. It may be repeated. Default: 1%.",
        ),
    ] = None,
    network: Annotated[
        str | None,
        typer.Option(
            metavar="NAME|FILE.toml", help="An IP link or a radio. Default: one that is never full."
        ),
    ] = None,
    budget: Annotated[str | None, typer.Option(metavar="B", help="Such as 64kbit/s or 500MB/month.")] = None,
    signal: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Only these columns, tags or topics. It may be repeated."),
    ] = None,
    time: Annotated[str | None, typer.Option(metavar="COLUMN", help="The log's column of times.")] = None,
    time_unit: Annotated[
        str | None, typer.Option(metavar="UNIT", help="Of that column: ns, us, ms, s, min, h or days.")
    ] = None,
    rate_hz: Annotated[float | None, typer.Option(help="Rows a second, for a log without times.")] = None,
    whole: Annotated[bool, typer.Option("--whole", help="Play all of it, however long that takes.")] = False,
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="For the picture and the settings.")] = Path(),
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Play a recording through gotl on virtual time: bytes a month and errors, a picture, and settings."""
    from gotl.cli.layout import printable
    from gotl.runtime.files import replacing
    from gotl_models.network.spec import load_network
    from gotl_models.preview import report, settings
    from gotl_models.preview.picture import draw
    from gotl_models.preview.sources import read_recording
    from gotl_models.preview.study import WORK_S, study
    from gotl_models.preview.times import Timing

    rules = settings.read_rules(tolerance or [])
    limit = None if budget is None else settings.read_budget(budget)
    budget = None if limit is None else str(limit)
    link = None if network is None else load_network(network)
    log = read_recording(recording, Timing(time, time_unit, rate_hz), signal or [])
    tolerances = settings.tolerances_of(rules, log.signals)
    title = f"{recording.resolve().name} on {network or 'a link that is never full'}"
    title += f", within {budget}" if budget else ""
    out.mkdir(parents=True, exist_ok=True)
    picture, toml = (out / f"{recording.resolve().stem}-preview{suffix}" for suffix in (".png", ".toml"))
    with replacing(picture) as new_picture, replacing(toml) as new_toml:
        found = study(log, tolerances, link, budget, math.inf if whole else WORK_S)
        draw(found, title, new_picture)
        new_toml.write_text(settings.to_toml(log, tolerances, budget), "utf-8")
    if as_json:
        setup = {"format": report.FORMAT, "recording": str(recording), "network": network, "budget": budget}
        files = {"picture": str(picture), "settings": str(toml)}
        print(json.dumps(setup | report.to_json(found, limit) | files, indent=1))
    else:
        print(printable(title) + ", simulated.", *report.to_lines(found, limit), sep="\n")
        print(
            printable(f"Picture: {picture}"),
            printable(f"Settings for gotl sensor --config: {toml}"),
            sep="\n",
        )
