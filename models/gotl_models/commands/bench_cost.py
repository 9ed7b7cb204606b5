"""`gotl bench cost`."""

from typing import Annotated

import orjson
from typer import Option


def cost(
    loops: Annotated[int, Option(min=1, max=5000, help="Loops that are written together.")] = 500,
    resting: Annotated[int, Option(min=1, max=16_000, help="Loops for the figure at rest.")] = 10_000,
    seconds: Annotated[float, Option(min=0.5, max=600, help="For each figure.")] = 5,
    as_json: Annotated[bool, Option("--json", help="Print a JSON object a line.")] = False,
) -> None:
    """Measure a sensor daemon's CPU time for a sample, on an idle link and a congested one, and at rest."""
    from gotl_models.lab.cost import CONTENTS, resting_share, sample_cost

    for link in ("idle", "congested"):
        for content in CONTENTS:
            run = sample_cost(content, link == "congested", loops, seconds)
            text = (
                f"{link:9} {content:9} {run.sample_us:5.1f} us a sample, {run.sample_us / run.json_us:.1f} times "
                f"json.loads and json.dumps ({run.json_us:.1f} us); {run.admitted_share:.0%} admitted"
            )
            print(orjson.dumps({"link": link, "content": content} | vars(run)).decode() if as_json else text)
    share = resting_share(resting, 2 * seconds)
    text = f"{resting:,} resting loops take {share:.2%} of a core"
    print(orjson.dumps({"resting_loops": resting, "core_share": share}).decode() if as_json else text)
