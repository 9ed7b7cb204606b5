"""Figures 3, 4 and 5a of GO RL TL, and whether its findings hold here."""

from collections.abc import Callable

from gotl_models.bench.case import Entrant
from gotl_models.bench.cases import LOADS, PAPER_LOADS, PAPER_PLANTS, churn_case, paper_cases
from gotl_models.bench.report import Curve, Plot, ResultTable, Section, Summary, number
from gotl_models.bench.result import BestOf, Result
from gotl_models.bench.session import SHOWN_NOTE, Bench, Grid, paper_models, ratios, shown

_GUARDED = "paper-lqg, paper-pid in gotl"
_UNGUARDED = "paper-lqg, paper-pid"
_SIMPLE = ("VoU", "zero-wait", "ACP")

Finding = tuple[str, str, bool]
"""What the paper found, what was measured here, and whether they agree."""


def paper(bench: Bench) -> Section:
    name, network = next(iter(bench.networks.items()))
    entrants = _entrants(bench)
    section = Section(f"The paper's figures, on {name}")
    grids = {
        plant: bench.grid(f"paper, {plant}, {name}", paper_cases(network, plant), entrants)
        for plant in PAPER_PLANTS
    }
    churn = bench.grid(f"paper, churn, {name}", [churn_case(network)], entrants)
    note = (
        f"{SHOWN_NOTE} '{bench.name}' and '{_GUARDED}' have gotl's frames, guard and holding. The rest run as in "
        "the paper, with an ACK for every packet, and those with a level are tuned for each load."
    )
    for plant, grid in grids.items():
        title = f"Figure 3: median MSE, {plant.upper()}"
        section.tables.append(_table(title, grid, shown, note))
        section.plots.append(Plot(title, "median MSE, 95% interval", list(LOADS), _medians(grid), True))
        note = ""
    for plant, grid in grids.items():
        title = f"95th percentile of MSE, {plant.upper()}"
        section.tables.append(_table(title, grid, lambda result: number(result.p95_mse)))
        _add_traffic(section, plant.upper(), grid)
    _add_churn(section, churn)
    rows = [
        [claim, measured, "yes" if holds else "no"]
        for claim, measured, holds in _findings(bench, grids, churn)
    ]
    note = f"The learned policy is: {bench.reference[0]}. A cell is one plant at one load."
    section.tables.append(ResultTable("The paper's findings", ["Finding", "Here", "Reproduces"], rows, note))
    if bench.authors:
        near = [_near_authors(bench, grids, label) for label in (_GUARDED, _UNGUARDED)]
        section.summarise("The paper's method, as gotl trains it", near)
    return section


def _entrants(bench: Bench) -> dict[str, Entrant | BestOf]:
    tuned = {"VoU": "vou", "zero-wait": "zero-wait", "threshold": "threshold", "deadband": "deadband"}
    plain = {"ACP": "acp", "ACP+": "acp+", "send all": "all"}
    return {
        bench.name: bench.candidate,
        bench.reference[0]: bench.reference[1],
        _UNGUARDED: paper_models(published=True),
        _GUARDED: paper_models(published=False),
        **{
            label: BestOf((rule,), published=True) for label, rule in (tuned | {"fixed rate": "rate"}).items()
        },
        **{label: Entrant(rule, published=True) for label, rule in plain.items()},
        "scheduler, WiSwarm-style": Entrant(scheduler="age", published=True),
        "scheduler, largest error": Entrant(scheduler="error", published=True),
    }


def _table(title: str, grid: Grid, cell: Callable[[Result], str], note: str = "") -> ResultTable:
    return ResultTable(
        title, ["Loops", *map(str, LOADS)], [[label, *map(cell, row)] for label, row in grid.items()], note
    )


def _medians(grid: Grid) -> list[Curve]:
    return [
        Curve(label, [r.median_mse for r in row], [r.interval for r in row]) for label, row in grid.items()
    ]


def _add_traffic(section: Section, plant: str, grid: Grid) -> None:
    def cell(result: Result) -> str:
        throughput = "-" if result.throughput_hz is None else f"{result.throughput_hz:.0f}"
        return f"{result.admitted_share:.0%}, {throughput}"

    note = (
        "Throughput is the paper's T: ACKed packets over the sum of their round trips, in packets a second."
    )
    section.tables.append(_table(f"Figure 4: admitted share and throughput, {plant}", grid, cell, note))
    shares = [Curve(label, [r.admitted_share for r in row]) for label, row in grid.items()]
    rates = [Curve(label, [r.throughput_hz or float("nan") for r in row]) for label, row in grid.items()]
    section.plots.append(Plot(f"Figure 4: admitted share, {plant}", "share of samples", list(LOADS), shares))
    section.plots.append(Plot(f"Figure 4: throughput, {plant}", "T, packets a second", list(LOADS), rates))


def _add_churn(section: Section, churn: Grid) -> None:
    title = "Figure 5a: 3 LQG and 2 PID loops that come and go"
    columns = ["Policy", "Median MSE", "95% interval", "LQG", "PID", "95th percentile"]
    rows = [
        [label, shown(r), " to ".join(map(number, r.interval)), *map(number, [*r.group_medians, r.p95_mse])]
        for label, (r,) in churn.items()
    ]
    note = "Spells last 10 s on and 5 s off, on average. The median MSE is the geometric mean of the two plants'."
    section.tables.append(ResultTable(title, columns, rows, note))
    section.plots.append(Plot(title, "median MSE, 95% interval", [], _medians(churn), True))


def _findings(bench: Bench, grids: dict[str, Grid], churn: Grid) -> list[Finding]:
    learned = bench.reference[0]

    def cells(label: str, loads: tuple[int, ...]) -> list[Result]:
        return [grid[label][LOADS.index(loops)] for grid in grids.values() for loops in loads]

    def best(labels: tuple[str, ...], loads: tuple[int, ...]) -> list[Result]:
        rows = zip(*(cells(label, loads) for label in labels), strict=True)
        return [min(row, key=lambda result: result.median_mse) for row in rows]

    def everywhere(what: str, holds: list[bool]) -> Finding:
        return what, f"in {sum(holds)} of {len(holds)} cells", all(holds)

    def beats(what: str, winner: list[Result], loser: list[Result]) -> Finding:
        return everywhere(what, [ratio > 1 for ratio in ratios(loser, winner)])

    crowded, shared = (3, 4, 5), (2, 3, 4, 5)
    worse = [
        max(pair, key=lambda r: r.median_mse)
        for pair in zip(cells("VoU", shared), cells("zero-wait", shared), strict=True)
    ]
    (gain,) = ratios(churn["VoU"], churn[learned])
    return [
        everywhere(
            "Sending everything loses most loops, at 2-5",
            [shown(r) == "lost" for r in cells("send all", shared)],
        ),
        everywhere(
            "ACP keeps most loops stable, at 1-5", [shown(r) != "lost" for r in cells("ACP", PAPER_LOADS)]
        ),
        beats("ACP is worse than VoU and zero-wait, at 2-5", worse, cells("ACP", shared)),
        beats("VoU beats zero-wait, at 1-5", cells("VoU", PAPER_LOADS), cells("zero-wait", PAPER_LOADS)),
        beats(
            "The learned policy beats VoU, zero-wait and ACP, at 3-5",
            cells(learned, crowded),
            best(_SIMPLE, crowded),
        ),
        beats(
            "The learned policy beats WiSwarm, at 3-5",
            cells(learned, crowded),
            cells("scheduler, WiSwarm-style", crowded),
        ),
        beats(
            "A simple scheme beats the learned policy with 1 loop", best(_SIMPLE, (1,)), cells(learned, (1,))
        ),
        ("Under churn, VoU's MSE is 1.3 times the learned policy's", f"{number(gain)} times", gain >= 1.3),
    ]


def _near_authors(bench: Bench, grids: dict[str, Grid], label: str) -> Summary:
    each = (ratios(grid[label], grid[bench.reference[0]])[: len(PAPER_LOADS)] for grid in grids.values())
    worst = max(map(max, each))
    what = f"{label}: MSE over the authors' weights, worst of 1-5 loops"
    return Summary(what, number(worst))
