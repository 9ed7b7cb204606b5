"""`gotl network fit` and `gotl network replay`."""

import dataclasses
import itertools
import math
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import orjson
import typer

from gotl.cli.layout import aligned
from gotl.runtime.files import replacing, write_atomic
from gotl_models.commands.traces import PingInterval
from gotl_models.network.capacity import capacity_of, mean_kbit_s
from gotl_models.network.ip_spec import IpNetwork
from gotl_models.network.spec import load_network
from gotl_models.progress import progress
from gotl_protocol.errors import GotlError, UsageError

if TYPE_CHECKING:
    from gotl_models.network.figures import Match
    from gotl_models.network.score import FitScore

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_NETWORK = "NAME|FILE.toml"
_TRACE_RTT_MS, _TRACE_BUFFER_BYTES = 50.0, 150_000

Traces = Annotated[Path, typer.Argument(help="A trace table (Parquet).", show_default=False)]
Seed = Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Seed of the random draws.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the errors as JSON.")]


def fit(
    traces: Annotated[
        Path,
        typer.Argument(
            help="A trace table, whatever `gotl traces import` reads, such as a ping log, or a capacity trace.",
            show_default=False,
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="FILE.toml", help="The network file to write.")],
    kind: Annotated[
        Literal["radio", "ip"] | None, typer.Option(help="Default: whichever the traces show.")
    ] = None,
    start: Annotated[
        str | None,
        typer.Option(
            metavar=_NETWORK,
            help="Search from this radio and keep its unfitted keys, or take this IP link's rate.",
        ),
    ] = None,
    rate_kbit_s: Annotated[
        float | None,
        typer.Option(min=0.1, max=1e6, help="Of an IP link that the traces never filled. Default: 10000."),
    ] = None,
    rtt_ms: Annotated[
        float | None, typer.Option(min=0, max=4000, help="The round trip for a capacity trace. Default: 50.")
    ] = None,
    ping_interval_ms: PingInterval = None,
    plot: Annotated[
        Path | None, typer.Option(help="A PNG, SVG or PDF file for the plot. Default: --out with .png.")
    ] = None,
    effort: Annotated[float, typer.Option(min=0.01, max=20, help="Scales the search for a radio.")] = 1.0,
    any_load: Annotated[
        bool,
        typer.Option("--any-load", help="Accept a radio's traces of one load, for use near that load only."),
    ] = False,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Fit a radio or an IP link to traces, and say how well it matches them."""
    plot = plot or out.parent / f"{out.stem}.png"
    if plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise UsageError(f"cannot draw {plot}; give --plot a name that ends in {', '.join(_PLOT_SUFFIXES)}")
    if math.isnan(effort + (rate_kbit_s or 0) + (rtt_ms or 0)):
        raise UsageError("--effort, --rate-kbit-s and --rtt-ms must be numbers")
    _check_distinct(traces, out, plot)
    first = load_network(start) if start else None
    if _is_capacity_trace(traces):
        if kind == "radio" or first or rate_kbit_s:
            raise UsageError(f"{traces} is a capacity trace, which takes only --rtt-ms")
        _wrap_capacity_trace(traces, out, rtt_ms, as_json)
        return
    if rtt_ms is not None:
        raise UsageError(f"--rtt-ms is for a capacity trace, and {traces} is none")

    from gotl_models.network.fit import fit_network
    from gotl_models.network.ip_fit import ROOMY_KBIT_S
    from gotl_models.network.plot import plot_score, plot_tail
    from gotl_models.traces.sources import read_sources

    table = read_sources([traces], ping_interval_ms)
    with replacing(out) as network_file, replacing(plot) as plot_file:
        with progress("Fitting", 1.0) as advance:
            found = fit_network(
                table,
                kind=kind or ("ip" if rate_kbit_s else None),
                start=first,
                effort=effort,
                seed=seed,
                any_load=any_load,
                assumed_kbit_s=rate_kbit_s or (None if first else ROOMY_KBIT_S),
                advance=advance,
            )
        is_ip = isinstance(found.network, IpNetwork)
        heading = f"Error on {found.held_out_part}, held out"
        remarks = [f"Misfit. {text}" for text in found.match.misfits]
        if is_ip:
            plot_tail(found.match, "Round trips", plot_file)
        else:
            remarks.insert(0, f"{heading}: {'; '.join(_errors(found.held_out))}")
            plot_score(found.held_out, heading, plot_file)
        network_file.write_text("".join(f"# {each}\n" for each in remarks) + found.network.to_toml(), "utf-8")
    if as_json:
        figures = [dataclasses.asdict(each) | {"off": each.off} for each in found.match.figures]
        own = {"kind": "ip" if is_ip else "radio", "description": found.network.description}
        own_fit = {"figures": figures, "misfits": found.match.misfits, "close": found.close}
        print(orjson.dumps(_values(found.held_out) | own | own_fit).decode())
    else:
        print(f"{'An IP link' if is_ip else 'A radio'}: {found.why}. {found.network.description}.\n")
        if not is_ip:
            _print(found.held_out, heading)
            print()
        _print_figures(found.match)
    print(f"Wrote {out} and {plot}.", file=sys.stderr)
    if not found.close:
        remedy = "" if is_ip else " Try more --effort, or a --start that is nearer to your network."
        print(f"The model does not match these traces well, so do not rely on it.{remedy}", file=sys.stderr)
        print(*found.match.misfits, sep="\n", end="\n" * bool(found.match.misfits), file=sys.stderr)


def _is_capacity_trace(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return re.fullmatch(rb"(\xef\xbb\xbf)?\s*(\d+[ \t]*[\r\n]\s*)+\d*", file.read(1024)) is not None


def _wrap_capacity_trace(trace: Path, out: Path, rtt_ms: float | None, as_json: bool) -> None:
    network = IpNetwork(trace=str(trace), buffer_bytes=_TRACE_BUFFER_BYTES)
    capacity = capacity_of(network)
    corners = zip(itertools.pairwise(capacity.times_ms), itertools.pairwise(capacity.totals), strict=True)
    stall_ms = max((end - begin for (begin, end), (before, after) in corners if before == after), default=0)
    taken_ms = _TRACE_RTT_MS if rtt_ms is None else rtt_ms
    description = (
        f"{capacity.times_ms[-1] / 1000:,.0f} s at a mean of {mean_kbit_s(capacity):,.0f} kbit/s, "
        f"with stalls of up to {stall_ms / 1000:.1f} s. "
        f"The round trip of {taken_ms:g} ms and the buffer are not from the trace"
    )
    trace, folder = trace.resolve(), out.parent.resolve()
    beside = str(trace.relative_to(folder) if trace.is_relative_to(folder) else trace)
    network = network.changed(trace=beside, delay_ms=taken_ms / 2, description=description)
    write_atomic(out, network.to_toml().encode())
    answer = {"kind": "ip", "description": description}
    print(orjson.dumps(answer).decode() if as_json else f"An IP link: {description}.")
    print(f"Wrote {out}, which reads {beside}.", file=sys.stderr)


def _print_figures(match: "Match") -> None:
    rows = [
        (
            each.name,
            each.text(each.traces),
            f"{each.text(each.low)} to {each.text(each.high)}",
            each.text(each.model),
            "MISFIT" * each.off,
        )
        for each in match.figures
    ]
    print(*aligned([("", "Traces", "95% interval", "Model", ""), *rows]), sep="\n")


def replay(
    traces: Traces,
    network: Annotated[str, typer.Option(metavar=_NETWORK, help="A shipped network, or a file.")],
    out: Annotated[Path, typer.Option(metavar="FILE.parquet", help="The trace table to write.")],
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Send a table's frames through a network, and write the table with the outcomes they would have had.

    Only delivered, delay_steps and rtt_ms change: plants and policies do not react. If the table has
    outcomes of its own, the two are compared.
    """
    _check_distinct(traces, out)
    model = load_network(network)

    from gotl_models.network.replay import replay as replay_table
    from gotl_models.network.score import score_network
    from gotl_models.traces.table import read_table, write_table

    table = read_table(traces)
    replayed = replay_table(table, model, seed)
    write_table(replayed, out)
    score = None
    with suppress(GotlError):  # a bare admit pattern, or a short one, has nothing to compare with
        score = score_network(model, table, seed)
    if as_json:
        print(orjson.dumps(score and _values(score)).decode())
    elif score:
        _print(score, "Difference from the recorded outcomes")
    print(f"Wrote {out}: {replayed['delivered'].sum():,} frames delivered.", file=sys.stderr)


def _check_distinct(*paths: Path) -> None:
    resolved = [path.resolve() for path in paths]
    for path in paths:
        if resolved.count(path.resolve()) > 1:
            raise UsageError(f"{path} would be overwritten; give each input and output its own name")


def _errors(score: "FitScore") -> list[str]:
    errors = [f"delivery {score.delivery_error:.3f}"]
    if score.delay_error is not None:
        errors.append(f"delay {score.delay_error:.1%}")
    if score.idle_rtt_ms:
        recorded_ms, modelled_ms = score.idle_rtt_ms
        errors.append(f"idle round trip {score.rtt_error:.1%} ({recorded_ms:.1f} / {modelled_ms:.1f} ms)")
    return errors


def _values(score: "FitScore") -> dict[str, Any]:
    return dataclasses.asdict(score) | {"rtt_error": score.rtt_error, "close": score.close}


def _print(score: "FitScore", heading: str) -> None:
    print(f"{'Own rate':<11}{'Others':<10}{'Frames':>9}{'Delivery':>15}{'Delay (steps)':>17}")
    for cell in score.cells:
        delivery = "{:.2f} / {:.2f}".format(*cell.delivery)
        delay = "{:4.1f} / {:4.1f}".format(*cell.delay_steps).replace("nan", "  -")
        print(f"{cell.own:<11}{cell.others:<10}{cell.frames:>9,}{delivery:>15}{delay:>17}")
    print("Pairs are traces / model. Rates are frames a step.")
    if score.idle_within_step:
        print("Idle frames in time for the next step: {:.2f} / {:.2f}".format(*score.idle_within_step))
    print(f"{heading} (mean of {len(score.cells)} cells): {'; '.join(_errors(score))}")
