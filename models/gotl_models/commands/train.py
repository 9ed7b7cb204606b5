"""`gotl train`."""

import enum
import math
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gotl.plants.spec import load_plant
from gotl.runtime.files import replacing
from gotl_models.network.spec import Network, load_network, load_radio
from gotl_protocol.errors import UsageError

if TYPE_CHECKING:
    from gotl_models.training.custom import Trained


class Method(enum.StrEnum):
    TEAM = "team"
    PAPER = "paper"
    GENERAL = "general"


def train(
    out: Annotated[Path, typer.Option(metavar="FILE.onnx", help="The model to write.")],
    traces: Annotated[
        list[Path] | None,
        typer.Argument(help="Trace tables, CSV files or folders of recordings.", show_default=False),
    ] = None,
    method: Annotated[
        Method,
        typer.Option(
            case_sensitive=False,
            help="team: tune the default model to the traces. paper: the DQN of GO RL TL. "
            "general: rebuild the default model, from no traces.",
        ),
    ] = Method.TEAM,
    plant: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME|FILE.toml", help="Your plant; may be repeated. Default: from x and u."),
    ] = None,
    network: Annotated[
        str | None, typer.Option(metavar="NAME|FILE.toml", help="Use this network, and fit none.")
    ] = None,
    effort: Annotated[float, typer.Option(min=0.001, max=100, help="Scales the length of training.")] = 1.0,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Seed of the random draws.")] = 0,
    cluster: Annotated[
        str | None,
        typer.Option(metavar="tcp://HOST:PORT", help="Run the simulations on this Dask scheduler."),
    ] = None,
) -> None:
    """Train a Q-network for your network and plant, and say whether it beats the default."""
    if out.suffix.lower() != ".onnx":
        raise UsageError(f"--policy takes a model by its ending, so name {out} FILE.onnx")
    if math.isnan(effort):
        raise UsageError("--effort must be a number")
    if method is Method.GENERAL and (traces or plant or network):
        raise UsageError("--method general has its own plants and networks; leave yours out, or use team")
    if method is not Method.GENERAL and not traces:
        raise UsageError("name the traces to train from: gotl train TRACES --out FILE.onnx")
    plants = [load_plant(name) for name in plant or ()]
    channel = (load_radio if method is Method.PAPER else load_network)(network) if network else None

    name, verdict = out.stem, []
    with replacing(out) as scratch, ExitStack() as stack:
        from gotl_models.sim.jobs import jobs
        from gotl_models.traces.sources import read_sources
        from gotl_models.training.custom import train_custom, train_general

        mapper = stack.enter_context(jobs(cluster))
        if not traces:
            model = train_general(effort=effort, seed=seed, name=name, mapper=mapper)
        elif method is Method.PAPER:
            from gotl_models.paper.training import train_paper

            assert channel is None or isinstance(channel, Network)
            table = read_sources(traces)
            model = train_paper(table, name=name, seed=seed, network=channel, plants=plants, effort=effort)
        else:
            table = read_sources(traces)
            trained = train_custom(
                table, network=channel, plants=plants, effort=effort, seed=seed, name=name, mapper=mapper
            )
            model, verdict = trained.model, _verdict(trained, out)
        scratch.write_bytes(model)
    print(f"Wrote {out} ({len(model):,} bytes).", *verdict, sep="\n")


def _verdict(trained: "Trained", out: Path) -> list[str]:
    lines = [f"Trained for {trained.deployment}."]
    for found in trained.deployment.identified:
        plant = found.plant
        a, b = (" / ".join(" ".join(f"{v:.3g}" for v in row) for row in m or ()) for m in (plant.A, plant.B))
        if plant.controller is None:
            lines.append(f"Identified a signal: A = {a}, period {plant.period_ms:.3g} ms.")
        else:
            lines.append(
                f"Identified a plant: A = {a}, B = {b}, period {plant.period_ms:.3g} ms, "
                f"under a controller that {plant.controller.estimator}s."
            )
    advice = (
        f"Try it beside the running policy with --shadow {out}."
        if trained.verdict.better
        else "Keep the default."
    )
    return [*lines, trained.verdict.text("the default"), advice]
