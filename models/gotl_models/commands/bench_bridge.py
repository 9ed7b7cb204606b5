"""`gotl bench bridge`."""

from typing import Annotated

import orjson
from typer import Option


def bridge(
    tags: Annotated[int, Option(min=1, max=10_000, help="Each is a topic with a bare number.")] = 300,
    rate_hz: Annotated[
        int, Option(min=1, max=20_000, help="Messages a second, of all tags together.")
    ] = 1000,
    seconds: Annotated[float, Option(min=1, max=600, help="How long each of the two runs takes.")] = 20,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Time messages from a publisher to a subscriber: through one Mosquitto, and bridged to a second."""
    from gotl_models.lab.bridge import measure_bridge

    runs = measure_bridge(tags, rate_hz, seconds)
    if as_json:
        print(orjson.dumps(runs).decode())
        return
    for name, run in runs.items():
        print(
            f"{name:8} {run.received:,} of {run.sent:,} messages, "
            f"{run.median_ms:.2f} ms at the median, {run.p99_ms:.2f} ms at the 99th percentile"
        )
    cores = runs["bridged"].cores
    print(f"added    {runs['bridged'].median_ms - runs['direct'].median_ms:.2f} ms at the median")
    each = ", ".join(f"{name} {share:.0%}" for name, share in cores.items())
    print(f"CPU      {sum(cores.values()):.0%} of a core: {each}")
