"""`gotl network fit` and `gotl network replay`."""

import dataclasses
import math
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import orjson
import typer

from gotl.runtime.files import replacing
from gotl_models.network.spec import load_radio
from gotl_models.progress import progress
from gotl_protocol.errors import GotlError, UsageError

if TYPE_CHECKING:
    from gotl_models.network.score import Score

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_NETWORK = "NAME|FILE.toml"

Traces = Annotated[Path, typer.Argument(help="A trace table (Parquet).", show_default=False)]
Seed = Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Seed of the random draws.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the errors as JSON.")]


def fit(
    traces: Traces,
    out: Annotated[Path, typer.Option(metavar="FILE.toml", help="The network file to write.")],
    start: Annotated[
        str | None,
        typer.Option(
            metavar=_NETWORK,
            help="Search from this network and keep its unfitted keys. Default: try the shipped ones.",
        ),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="A PNG, SVG or PDF file for the plot. Default: --out with .png.")
    ] = None,
    effort: Annotated[float, typer.Option(min=0.01, max=20, help="Scales the length of the search.")] = 1.0,
    any_load: Annotated[
        bool, typer.Option("--any-load", help="Accept traces of one load, for use near that load only.")
    ] = False,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Fit the radio model to two thirds of the traces, and report its error on the rest."""
    plot = plot or out.parent / f"{out.stem}.png"
    if plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise UsageError(f"cannot draw {plot}; give --plot a name that ends in {', '.join(_PLOT_SUFFIXES)}")
    if math.isnan(effort):
        raise UsageError("--effort must be a number from 0.01 to 20")
    _check_distinct(traces, out, plot)
    first = load_radio(start) if start else None

    from gotl_models.network.fit import fit_network
    from gotl_models.network.plot import plot_score
    from gotl_models.traces.table import read_table

    table = read_table(traces)
    with replacing(out) as network_file, replacing(plot) as plot_file:
        with progress("Fitting", 1.0) as advance:
            found = fit_network(
                table, start=first, effort=effort, seed=seed, any_load=any_load, advance=advance
            )
        heading = f"Error on {found.held_out_part}, held out"
        errors = "; ".join(_errors(found.held_out))
        network_file.write_text(f"# {heading}: {errors}\n{found.network.to_toml()}", encoding="utf-8")
        plot_score(found.held_out, heading, plot_file)
    _print(found.held_out, heading, as_json)
    print(f"Wrote {out} and {plot}.", file=sys.stderr)
    if not found.held_out.close:
        print(
            "The model does not match these traces well, so do not rely on it. "
            "Try more --effort, or a --start that is nearer to your network.",
            file=sys.stderr,
        )


def replay(
    traces: Traces,
    network: Annotated[
        str, typer.Option(metavar=_NETWORK, help="testbed, testbed-strict, ieee802154 or a file.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE.parquet", help="The trace table to write.")],
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Send a table's frames through a network, and write the table with the outcomes they would have had.

    Only delivered, delay_steps and rtt_ms change: plants and policies do not react. If the table has
    outcomes of its own, the two are compared.
    """
    _check_distinct(traces, out)
    model = load_radio(network)

    from gotl_models.network.replay import replay as replay_table
    from gotl_models.network.score import score_network
    from gotl_models.traces.table import read_table, write_table

    table = read_table(traces)
    replayed = replay_table(table, model, seed)
    write_table(replayed, out)
    score = None
    with suppress(GotlError):  # a bare admit pattern, or a short one, has nothing to compare with
        score = score_network(model, table, seed)
    _print(score, "Difference from the recorded outcomes", as_json)
    print(f"Wrote {out}: {replayed['delivered'].sum():,} frames delivered.", file=sys.stderr)


def _check_distinct(*paths: Path) -> None:
    resolved = [path.resolve() for path in paths]
    for path in paths:
        if resolved.count(path.resolve()) > 1:
            raise UsageError(f"{path} would be overwritten; give each input and output its own name")


def _errors(score: "Score") -> list[str]:
    errors = [f"delivery {score.delivery_error:.3f}"]
    if score.delay_error is not None:
        errors.append(f"delay {score.delay_error:.1%}")
    if score.idle_rtt_ms:
        recorded_ms, modelled_ms = score.idle_rtt_ms
        errors.append(f"idle round trip {score.rtt_error:.1%} ({recorded_ms:.1f} / {modelled_ms:.1f} ms)")
    return errors


def _print(score: "Score | None", heading: str, as_json: bool) -> None:
    if as_json:
        values = score and dataclasses.asdict(score) | {"rtt_error": score.rtt_error, "close": score.close}
        print(orjson.dumps(values).decode())
    elif score:
        print(f"{'Own rate':<11}{'Others':<10}{'Frames':>9}{'Delivery':>15}{'Delay (steps)':>17}")
        for cell in score.cells:
            delivery = "{:.2f} / {:.2f}".format(*cell.delivery)
            delay = "{:4.1f} / {:4.1f}".format(*cell.delay_steps).replace("nan", "  -")
            print(f"{cell.own:<11}{cell.others:<10}{cell.frames:>9,}{delivery:>15}{delay:>17}")
        print("Pairs are traces / model. Rates are frames a step.")
        if score.idle_within_step:
            print("Idle frames in time for the next step: {:.2f} / {:.2f}".format(*score.idle_within_step))
        print(f"{heading} (mean of {len(score.cells)} cells): {'; '.join(_errors(score))}")
