"""`gotl model compress` and `gotl model advise`."""

import json
import math
import re
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gotl.runtime.files import replacing, write_atomic
from gotl_protocol.errors import GotlError, UsageError

if TYPE_CHECKING:
    from gotl_models.bench.case import Case
    from gotl_models.compress.ladder import ModelScore

ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="FILE.onnx, default, paper-lqg or paper-pid.")
]
Plant = Annotated[str, typer.Option(metavar="NAME|FILE.toml", help="The plant to measure on.")]
Network = Annotated[str, typer.Option(metavar="NAME|FILE.toml", help="The radio model.")]
Loops = Annotated[int, typer.Option(min=1, help="Copies of the plant that share the channel.")]
Runs = Annotated[int, typer.Option(min=1, max=1000, help="Simulated runs for each candidate.")]
Tolerance = Annotated[
    float, typer.Option(min=0, max=1000, metavar="PERCENT", help="Extra MSE that a smaller size may cost.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]

_STEPS = 2500
_UNITS = {"": 1, "k": 1000, "m": 1000**2, "ki": 1024, "mi": 1024**2}
_SCORE_COLUMNS = ["Median MSE", "95% below", "Lost loops"]


def compress(
    model: ModelName = "default",
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.onnx", help="Write the chosen model; else only measure.")
    ] = None,
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Choose among files up to this size, such as 64kB.")
    ] = None,
    tolerance: Tolerance = 3.0,
    plant: Plant = "lqg",
    network: Network = "ieee802154",
    loops: Loops = 5,
    runs: Runs = 10,
    as_json: AsJson = False,
) -> None:
    """Truncate and quantise a model without retraining, and simulate its MSE at each size."""
    from gotl_models.bench.case import FIRST_REPORTED_SEED, Entrant
    from gotl_models.bench.report import ResultTable, number, print_tables
    from gotl_models.compress.ladder import climb, score
    from gotl_models.compress.models import load_network_model

    limit = _bytes(max_size, "--max-size")
    source, case = load_network_model(model), _case(plant, network, loops)
    _spare(model, out)
    with replacing(out) if out else nullcontext() as scratch:
        rungs = climb(source, case, runs)
        fitting = [(each, scored) for each, scored in rungs if len(each.data) <= limit]
        if not fitting:
            least = min(len(each.data) for each, _ in rungs)
            raise GotlError(
                f"the smallest file is {least:,} bytes; raise --max-size, or see `gotl model advise`"
            )
        scores = [scored for _, scored in fitting]
        best = scores[0] if fitting[0][0] is source else min(scores, key=lambda scored: scored.rank)
        near = [each for each, scored in fitting if scored.is_near(best, tolerance / 100)]
        chosen = min(near, key=lambda each: len(each.data))
        before, after = (score(Entrant(m.data), case, runs, FIRST_REPORTED_SEED) for m in (source, chosen))
        if scratch:
            scratch.write_bytes(chosen.data)
    if as_json:
        listed = [{"name": m.card.name, "bytes": len(m.data), "bits": m.bits} | asdict(s) for m, s in rungs]
        check = {"original": asdict(before), "chosen": asdict(after)}
        print(json.dumps({"sizes": listed, "chosen": chosen.card.name, "on_other_seeds": check}, indent=1))
        return
    rows = [
        [m.hidden, str(m.bits), f"{len(m.data):,}", *_cells(s), "chosen" if m is chosen else ""]
        for m, s in rungs
    ]
    note = (
        f"Chosen: {len(chosen.data):,} of {len(source.data):,} bytes. On other seeds its median MSE is "
        f"{number(after.median_mse)} with {after.lost_loops} loops lost; the original's is "
        f"{number(before.median_mse)} with {before.lost_loops}.\n"
    ) + (f"Wrote {out}; use it with --policy {out}" if out else "Add --out FILE.onnx to write it.")
    columns = ["Hidden units", "Bits", "File, bytes", *_SCORE_COLUMNS, ""]
    print_tables([ResultTable(_title(case, network, runs), columns, rows, note)])


def advise(
    model: ModelName = "default",
    chip: Annotated[
        str | None, typer.Option(metavar="NAME", help="Such as nRF52840: all of its RAM.")
    ] = None,
    ram: Annotated[str | None, typer.Option(metavar="SIZE", help="RAM for the policy, such as 8kB.")] = None,
    flash: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Flash for code and weights; else they count as RAM.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.onnx", help="Write the model, if one is advised.")
    ] = None,
    tolerance: Tolerance = 3.0,
    plant: Plant = "lqg",
    network: Network = "ieee802154",
    loops: Loops = 5,
    runs: Runs = 10,
    as_json: AsJson = False,
) -> None:
    """Recommend a policy and size for a chip or a RAM budget, from computed sizes and simulated MSE."""
    from gotl_models.bench.case import FIRST_REPORTED_SEED
    from gotl_models.bench.report import ResultTable, number, print_tables
    from gotl_models.compress.advice import options, recommend
    from gotl_models.compress.ladder import score
    from gotl_models.compress.models import load_network_model

    ram_bytes, flash_bytes = _ram_budget(chip, ram), _bytes(flash, "--flash")
    source, case = load_network_model(model), _case(plant, network, loops)
    _spare(model, out)
    found = options(source, case, runs)
    fitting = [
        o
        for o in found
        if o.size.flash_bytes <= flash_bytes and (o.size.ram_bytes if flash else sum(o.size)) <= ram_bytes
    ]
    chosen = recommend(fitting, source, tolerance / 100)
    check = score(chosen.entrant, case, runs, FIRST_REPORTED_SEED)
    if out and chosen.model:
        write_atomic(out, chosen.model.data)
    if as_json:
        listed = [{"name": o.name, "fits": o in fitting} | o.size._asdict() | asdict(o.score) for o in found]
        print(
            json.dumps({"options": listed, "advised": chosen.name, "on_other_seeds": asdict(check)}, indent=1)
        )
        return
    rows = [
        [o.name, *(f"{size:,}" for size in o.size), *_cells(o.score), "yes" if o in fitting else "no"]
        for o in found
    ]
    if chosen.model is None:
        advice = f"the plain rule {chosen.name}; no model that fits is over {tolerance:g}% better."
    else:
        path = model if chosen.model is source else out or "FILE.onnx"
        first = "" if chosen.model is source or out else "run this again with --out FILE.onnx, then "
        components = case.groups[0].plant.states
        advice = f"the model {chosen.name}: {first}gotl model export --c {path} --components {components}"
    note = (
        "Rules run bare: no guard, and their few lines of code are not counted.\n"
        f"Advice: {advice}\nOn other seeds its median MSE is {number(check.median_mse)}"
    ) + (f", and it loses {check.lost_loops} loops: lighten the load." if check.lost_loops else ".")
    columns = ["Policy", "Code and weights, bytes", "State and stack", *_SCORE_COLUMNS, "Fits"]
    print_tables([ResultTable(_title(case, network, runs), columns, rows, note)])


def _case(plant: str, network: str, loops: int) -> "Case":
    from gotl.plants.spec import load_plant
    from gotl_models.bench.case import Case, Group
    from gotl_models.network.channel import MAX_LOOPS
    from gotl_models.network.spec import load_radio

    if loops > MAX_LOOPS:
        raise UsageError(f"the simulator takes up to {MAX_LOOPS} loops, not {loops}")
    spec = load_plant(plant)
    seconds = _STEPS * spec.period_ms / 1000
    return Case(plant, load_radio(network), (Group(plant, spec, loops),), seconds, seconds / 5)


def _spare(model: str, out: Path | None) -> None:
    if out and out.exists() and Path(model).exists() and out.samefile(model):
        raise UsageError(f"--out {out} would replace the original; choose another path")
    if out and out.suffix.lower() != ".onnx":
        raise UsageError(f"--out {out} must end in .onnx, or --policy would not take it for a model")


def _bytes(text: str | None, option: str) -> float:
    if text is None:
        return math.inf
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([km]i?|)b?", text.strip().lower())
    if match is None:
        raise UsageError(f"{option} {text!r} is not a size; write it as 900, 64kB, 8KiB or 1.2MB")
    return float(match[1]) * _UNITS[match[2]]


def _ram_budget(chip: str | None, ram: str | None) -> float:
    from gotl_models.compress.advice import CHIPS

    if (chip is None) == (ram is None):
        raise UsageError(f"give either --ram SIZE or --chip, one of {', '.join(CHIPS)}")
    if chip is None:
        return _bytes(ram, "--ram")
    for name, kilobytes in CHIPS.items():
        if name.lower() == chip.strip().lower():
            return 1000 * kilobytes
    raise UsageError(f"unknown chip {chip!r}; use {', '.join(CHIPS)}, or give --ram SIZE")


def _title(case: "Case", network: str, runs: int) -> str:
    return f"{case.name} x{case.loops} on {network}: {runs} simulated runs of {case.seconds:g} s"


def _cells(score: "ModelScore") -> list[str]:
    from gotl_models.bench.report import number

    return [number(score.median_mse), number(score.p95_mse), str(score.lost_loops)]
