"""`gotl bench control`."""

import json
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gotl.runtime.files import replacing
from gotl_protocol.errors import UsageError

if TYPE_CHECKING:
    from gotl_models.bench.report import Section
    from gotl_models.bench.session import Bench

_RUNS, _QUICK_RUNS, _MAX_RUNS = 50, 6, 1000
_QUICK_EFFORT = 0.15


def control(
    suite: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="paper, headline, ablation, plants, networks or all; repeatable. Default: the first two.",
        ),
    ] = None,
    policy: Annotated[
        str, typer.Option(metavar="NAME|FILE.onnx|module:Class", help="The candidate.")
    ] = "default",
    network: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME|FILE.toml",
            help="Default: testbed and testbed-strict. The paper and plants suites use the first.",
        ),
    ] = None,
    authors: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", exists=True, help="The GO RL TL authors' .pth files, or their folder."),
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Few runs and light tuning: rough figures.")] = False,
    runs: Annotated[
        int | None, typer.Option(min=2, max=_MAX_RUNS, help=f"For each cell. Default: {_RUNS}.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every figure as JSON.")] = False,
    as_markdown: Annotated[bool, typer.Option("--markdown", help="Print the tables as Markdown.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Also write a report with plots.")
    ] = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="tcp://HOST:PORT", help="A Dask scheduler whose workers have gotl.")
    ] = None,
) -> None:
    """Simulate the control error of a policy beside the paper's and beside tuned rivals.

    The rivals' settings and scores are kept in the cache folder, so a second candidate is quick.
    """
    from gotl_models.bench.case import FIRST_REPORTED_SEED, Entrant
    from gotl_models.bench.cases import churn_case
    from gotl_models.bench.report import markdown, print_tables
    from gotl_models.bench.session import Bench, read_authors, source_of
    from gotl_models.bench.suites import SUITES
    from gotl_models.network.spec import load_radio
    from gotl_models.sim.jobs import jobs

    names = [name.lower() for name in suite or ("paper", "headline")]
    if unknown := [name for name in names if name not in (*SUITES, "all")]:
        raise UsageError(f"no suite {unknown[0]!r}; use {', '.join(SUITES)} or all")
    if as_json and as_markdown:
        raise UsageError("give --json or --markdown, not both")
    networks = {name: load_radio(name) for name in network or ("testbed", "testbed-strict")}
    candidate = Entrant(source_of(policy, churn_case(next(iter(networks.values())))))
    bench = Bench(
        f"gotl {policy}",
        candidate,
        networks,
        read_authors(authors) if authors else None,
        runs or (_QUICK_RUNS if quick else _RUNS),
        _QUICK_EFFORT if quick else 1.0,
    )
    method = (
        f"Simulated: {bench.runs} runs a cell, on seeds from {FIRST_REPORTED_SEED:,}; rivals are tuned on others."
        + (
            " This is a quick run, so the figures are rough and the rivals are not at their best."
            if quick
            else ""
        )
        + (
            ""
            if authors
            else " Without --authors, paper-lqg and paper-pid stand in for the authors' weights."
        )
    )
    with ExitStack() as stack:
        page = stack.enter_context(replacing(html)) if html else None
        bench.cluster = stack.enter_context(jobs(cluster)) if cluster else None
        sections = [SUITES[name](bench) for name in (SUITES if "all" in names else dict.fromkeys(names))]
        if page:
            from gotl_models.bench.html_report import html_report

            page.write_text(html_report(method, sections), encoding="utf-8")
    if as_json:
        print(json.dumps(_document(bench, method, sections), indent=1))
    elif as_markdown:
        print(method)
        for section in sections:
            print(f"\n## {section.title}\n", *map(markdown, section.tables), sep="\n", end="")
    else:
        print_tables(table for section in sections for table in section.tables)
        print(method)


def _document(bench: "Bench", method: str, sections: "list[Section]") -> dict[str, Any]:
    return {
        "method": method,
        "candidate": bench.name,
        "reference": bench.reference[0],
        "runs": bench.runs,
        "summaries": [
            {"section": section.title, **each._asdict()} for section in sections for each in section.summaries
        ],
        "results": [
            {"table": title, "case": case.name, "loops": case.loops, "policy": label, **asdict(result)}
            for title, case, label, result in bench.records
        ],
    }
