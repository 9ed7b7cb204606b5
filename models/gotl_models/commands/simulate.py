"""`gotl simulate`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from gotl_protocol.errors import UsageError

_STEPS = 5000


def simulate(
    plant: Annotated[
        str, typer.Argument(metavar="PLANT", help="A plant file, or lqg, pid, cart-pole, tank or quadrotor.")
    ],
    network: Annotated[
        str, typer.Option(metavar="NAME|FILE.toml", help="A radio or an IP link.")
    ] = "ieee802154",
    policy: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME|FILE.onnx|module:Class",
            help="Repeat it to compare. A rule without a level is tuned. Default: default and four rules.",
        ),
    ] = None,
    loops: Annotated[int, typer.Option(min=1, help="Copies of the plant that share the network.")] = 5,
    gateways: Annotated[
        int | None,
        typer.Option(
            min=1, help="Sensor daemons that share the loops. Default: one on IP, one a loop on a radio."
        ),
    ] = None,
    seconds: Annotated[
        float | None,
        typer.Option(help=f"Of one run; its first fifth is not scored. Default: {_STEPS:,} steps."),
    ] = None,
    runs: Annotated[int, typer.Option(min=1, max=1000, help="Each has its own seed.")] = 20,
    seed: Annotated[int, typer.Option(min=0, max=2**30, help="Chooses another set of runs.")] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Compare policies on your plant in virtual time, as the daemons would run them."""
    from gotl.plants.spec import load_plant
    from gotl_models.bench.case import Case, Group
    from gotl_models.bench.compare import compare, tables, usual_policies
    from gotl_models.bench.report import print_tables
    from gotl_models.network.ip_spec import IpNetwork
    from gotl_models.network.spec import load_network

    spec = load_plant(plant)
    if seconds is None:
        seconds = _STEPS * spec.period_ms / 1000
    if not 10 * spec.period_ms <= 1000 * seconds < float("inf"):
        raise UsageError(f"--seconds must cover ten steps or more, which is {spec.period_ms / 100:g} s")
    link = load_network(network)
    gateways = gateways or (1 if isinstance(link, IpNetwork) else loops)
    case = Case(plant, link, (Group(plant, spec, loops),), seconds, seconds / 5, gateways=gateways)
    outcomes = compare(case, policy or usual_policies(spec), runs, seed)
    if as_json:
        setup = {"plant": plant, "network": network, "loops": loops, "seconds": seconds, "runs": runs}
        setup |= {"gateways": gateways, "description": link.description}
        print(json.dumps(setup | {"policies": [asdict(outcome) for outcome in outcomes]}, indent=1))
    else:
        print(f"{loops} loop(s) on {gateways} gateway(s). {link.description}".strip())
        print_tables(
            tables(f"{plant} x{loops} on {network}: {runs} simulated runs of {seconds:g} s", outcomes)
        )
