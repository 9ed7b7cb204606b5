"""`gotl bench throughput`."""

from typing import Annotated

import orjson
from typer import Option


def throughput(
    loops: Annotated[int, Option(min=1, max=10_000, help="Named numbers that are written together.")] = 500,
    seconds: Annotated[float, Option(min=0.1, max=600, help="For each of the two.")] = 10,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Count the samples a second that reach a Python subscriber, through gotl and through Mosquitto."""
    from gotl_models.lab.throughput import through_gotl, through_mosquitto

    runs = {"Mosquitto with paho": through_mosquitto(loops, seconds), "gotl": through_gotl(loops, seconds)}
    if as_json:
        print(orjson.dumps(runs).decode())
        return
    for name, run in runs.items():
        print(
            f"{name:20} {run.received_per_s:8,.0f} samples a second of {run.sent_per_s:,.0f} sent, "
            f"{run.cpu_us:.0f} us of CPU each"
        )
