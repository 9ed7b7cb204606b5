"""`gotl bench latency`."""

import math
import sys
from typing import Annotated, Any, Literal

import orjson
import typer

from gotl_protocol.errors import GotlError, UsageError

_ROUNDS_PER_SECOND = 2


def latency(
    policy: Annotated[str, typer.Option(help="The sensor's policy.")] = "default",
    seconds: Annotated[float, typer.Option(min=0.5, max=600, help="For each path, and for the load.")] = 10.0,
    only: Annotated[
        Literal["latency", "load", "recovery"] | None, typer.Option(help="Run just this part.")
    ] = None,
    loops: Annotated[int, typer.Option(min=1, max=65536, help="Loops in the receiver's load.")] = 1000,
    trials: Annotated[int, typer.Option(min=1, max=1000, help="Outages of each kind.")] = 5,
    soak: Annotated[
        float | None,
        typer.Option(
            metavar="MINUTES", min=0, max=10_080, help="Instead, run all kinds of traffic under faults."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not Markdown.")] = False,
) -> None:
    """Measure the daemons beside socat, Mosquitto and Zenoh, under load and after faults, all on loopback.

    A soak in which something wrong is delivered exits with 1.
    """
    from gotl.policies import load_policy
    from gotl_models.lab.latency import report
    from gotl_models.lab.latency.compare import compare
    from gotl_models.lab.latency.load import receiver_load
    from gotl_models.lab.latency.recovery import FAULTS, recovery_times_s
    from gotl_models.lab.latency.soak import soak as run_soak
    from gotl_models.progress import progress

    if math.isnan(seconds + (soak or 0)) or (soak is not None and only):
        raise UsageError("give --seconds and --soak as numbers, and --soak without --only")
    load_policy(policy)
    parts = ["soak"] if soak is not None else [only] if only else ["latency", "load", "recovery"]
    results: dict[str, Any] = {}
    tables: list[str] = []
    figures: list[report.Figure] = []
    if "latency" in parts:
        rounds = round(seconds * _ROUNDS_PER_SECOND)
        with progress("Latency", rounds) as advance:
            found = results["latency"] = compare(policy, rounds, advance)
        for peer, why in found.missing.items():
            print(f"{peer} is left out: {why}", file=sys.stderr)
        tables.append(report.latency_table(found))
        figures += report.of_latency(found)
    if "load" in parts:
        results["load"] = receiver_load(loops, seconds)
        figures += report.of_load(results["load"])
    if "recovery" in parts:
        with progress("Recovery", trials * len(FAULTS)) as advance:
            results["recovery_s"] = recovery_times_s(trials, policy, advance)
        figures += report.of_recovery(results["recovery_s"])
    if soak is not None:
        with progress("Soak", max(1.0, soak * 60)) as advance:
            results["soak"] = run_soak(soak, policy, advance)
        figures += report.of_soak(results["soak"])
    if as_json:
        print(orjson.dumps({"version": 1, **results}).decode())
    else:
        print(*tables, report.figure_table(figures), sep="\n\n")
    if soak is not None and results["soak"].wrong:
        raise GotlError("the soak found a fault in gotl; please report it with the lines above")
