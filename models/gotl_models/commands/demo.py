"""`gotl demo`."""

import math
import secrets
from contextlib import nullcontext
from enum import StrEnum
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from gotl.runtime.files import replacing
from gotl_protocol.errors import UsageError

if TYPE_CHECKING:
    from gotl_models.lab.demo.control import DemoRun, Experiment

MAX_LOOPS = 20


class Story(StrEnum):
    LINK = "link"
    ROBOT = "robot"
    FLEET = "fleet"
    RENDEZVOUS = "rendezvous"


class PlantKinds(StrEnum):
    MIXED = "mixed"
    LQG = "lqg"
    PID = "pid"


def demo(
    story: Annotated[
        Story | None,
        typer.Argument(
            help="link: loops on a slow line whose rate changes. robot: signals up and commands down. "
            "fleet: retraining and roll-out. rendezvous: agents that meet on a few bits."
        ),
    ] = None,
    loops: Annotated[
        int | None, Option(min=1, max=MAX_LOOPS, help="Loops on the channel. Default: 5.")
    ] = None,
    seconds: Annotated[float | None, Option(min=1, max=3600, help="Length of each run. Default: 15.")] = None,
    policy: Annotated[
        str | None, Option(help="As for `gotl sensor`; `paper` gives each loop paper-lqg or paper-pid.")
    ] = None,
    network: Annotated[str | None, Option(help="NAME or FILE.toml. Default: testbed.")] = None,
    plant: Annotated[
        PlantKinds | None, Option(case_sensitive=False, help="Default: LQG and PID in turn.")
    ] = None,
    relay: Annotated[
        bool | None, Option(help="Run again sending everything, to compare. Default: on.")
    ] = None,
    seed: Annotated[int | None, Option(min=0, max=2**31, help="Of the noise. Default: a new one.")] = None,
    svg: Annotated[Path | None, Option(metavar="FILE.svg", help="Save the table and the plot.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Run unstable control loops through real daemons and an emulated radio, then again as a plain relay."""
    if seconds is not None and math.isnan(seconds):
        raise UsageError("--seconds must be a number from 1 to 3600")
    if story is not None:
        own = {"policy": policy, "network": network, "plant": plant, "relay": relay, "seed": seed, "svg": svg}
        if given := [name for name, value in own.items() if value is not None]:
            raise UsageError(f"`gotl demo {story}` does not take --{given[0]}; leave it out")
        import_module(f"gotl_models.lab.demo.{story}").run(as_json=as_json, seconds=seconds, loops=loops)
        return

    import orjson
    from rich.console import Console

    from gotl_models.lab.demo import picture
    from gotl_models.lab.demo.control import Experiment

    kinds = ("lqg", "pid") if plant in (None, PlantKinds.MIXED) else (str(plant),)
    plants = [kinds[i % len(kinds)] for i in range(loops or 5)]
    seed = secrets.randbits(31) if seed is None else seed
    experiment = Experiment(network or "testbed", plants, seconds or 15.0, seed)
    with replacing(svg) if svg else nullcontext() as scratch:
        results = _run(experiment, policy or "default", relay is not False)
        if as_json:
            summary = {"network": experiment.network, "seconds": experiment.seconds, "seed": seed}
            print(orjson.dumps(summary | {result.title: result.as_json() for result in results}).decode())
        else:
            console = Console()
            console.print(picture.report(results, experiment.network, console.options.ascii_only))
        if scratch:
            scratch.write_text(picture.as_svg(results, experiment.network), "utf-8")


def _run(experiment: "Experiment", policy: str, relay: bool) -> "list[DemoRun]":
    from rich.console import Console, Group
    from rich.live import Live

    from gotl.policies import load_policy
    from gotl_models.lab.demo import picture
    from gotl_models.network.spec import load_radio

    policies = [f"paper-{plant}" if policy.lower() == "paper" else policy for plant in experiment.plants]
    # Mistakes are named before any process starts.
    load_radio(experiment.network)
    for name in set(policies):
        load_policy(name)
    runs = {"gotl": policies, "relay": []} if relay else {"gotl": policies}
    console = Console(stderr=True)
    results: list[DemoRun] = []
    # No thread draws by itself, since it would hold up the plants' ticks.
    live = Live(console=console, auto_refresh=False, transient=True)

    def look(result: "DemoRun") -> None:
        if console.is_terminal:
            clock = f"\n{result.seconds:.0f} of {experiment.seconds:g} s"
            live.update(Group(picture.table([*results, result]), clock), refresh=True)

    with live if console.is_terminal else nullcontext():
        for title, chosen in runs.items():
            daemons = f", a receiver and {len(chosen)} sensors" if chosen else ""
            console.print(f"{title}: starting a radio{daemons}", style="dim", highlight=False)
            results.append(experiment.run(title, chosen, look))
    return results
