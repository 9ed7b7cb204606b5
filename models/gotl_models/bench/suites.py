"""The suites of `gotl bench control` that measure the candidate."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gotl_models.bench import cases
from gotl_models.bench.case import Case, Entrant
from gotl_models.bench.cases import LOADS, PAPER_LOADS, PAPER_PLANTS, RUNAWAY_LOADS
from gotl_models.bench.paper_suite import paper
from gotl_models.bench.report import Curve, Plot, ResultTable, Section, Summary, number
from gotl_models.bench.result import BestOf, Result, reported_seeds
from gotl_models.bench.session import SHOWN_NOTE, Bench, geometric_mean, ratios, shown
from gotl_models.network.spec import Network

_RIVAL = "best tuned rival"
_RIVAL_NOTE = (
    "Rivals have gotl's frames and are tuned for each case, sparse ACKs, holding and guard included."
)
_REST_S = 5.0  # a repeat can be lost too, so 'always' needs time for many of them


def headline(bench: Bench) -> Section:
    section = Section("The headline")
    found = [
        each for name, network in bench.networks.items() for each in _headline(bench, section, name, network)
    ]
    if isinstance(bench.candidate.policy, bytes):
        found.append(Summary("Model file, bytes", f"{len(bench.candidate.policy):,}"))
    section.summarise("In short", found, f"The paper's policy is: {bench.reference[0]}, run as in the paper.")
    return section


def _headline(bench: Bench, section: Section, name: str, network: Network) -> list[Summary]:
    theirs, reference = bench.reference
    gains: list[float] = []
    margins: list[float] = []
    rows, runaways, loop_runs = [], 0, 0
    for plant in PAPER_PLANTS:
        title, loads = f"headline, {plant}, {name}", cases.paper_cases(network, plant)
        grid = bench.grid(title, loads, {bench.name: bench.candidate, _RIVAL: BestOf()})
        grid |= bench.grid(title, loads[: len(PAPER_LOADS)], {theirs: reference})
        ours, rival = grid[bench.name], grid[_RIVAL]
        gain, margin = ratios(grid[theirs], ours[: len(PAPER_LOADS)]), ratios(ours, rival)
        gains, margins = gains + gain, margins + margin
        for i, case in enumerate(loads):
            against = [shown(grid[theirs][i]), number(gain[i])] if i < len(gain) else ["", ""]
            rows.append(
                [case.name, shown(ours[i]), *against, shown(rival[i]), number(margin[i]), rival[i].settings]
            )
        curves = [
            Curve(label, [r.median_mse for r in grid[label]], [r.interval for r in grid[label]])
            for label in (bench.name, _RIVAL)
        ]
        section.plots.append(
            Plot(f"{plant.upper()} on {name}", "median MSE, 95% interval", list(LOADS), curves, True)
        )
        loads = cases.paper_cases(network, plant, RUNAWAY_LOADS)
        tails = bench.grid(f"runaways, {plant}, {name}", loads, {bench.name: bench.candidate}, 2 * bench.runs)
        runaways += sum(result.runaways for result in tails[bench.name])
        loop_runs += sum(result.loop_runs for result in tails[bench.name])
    entrants: dict[str, Entrant | BestOf] = {bench.name: bench.candidate, theirs: reference, _RIVAL: BestOf()}
    churn = bench.grid(f"headline, churn, {name}", [cases.churn_case(network)], entrants)
    (own,), (other,), (best,) = churn[bench.name], churn[theirs], churn[_RIVAL]
    churn_gain, churn_margin = ratios([other, own], [own, best])
    rows.append(
        [
            "churn",
            shown(own),
            shown(other),
            number(churn_gain),
            shown(best),
            number(churn_margin),
            best.settings,
        ]
    )
    columns = ["Case", bench.name, theirs, "Theirs / ours", "Best rival", "Ours / rival", "The rival"]
    section.tables.append(ResultTable(f"Median MSE on {name}", columns, rows, f"{SHOWN_NOTE} {_RIVAL_NOTE}"))
    figures = {
        "the paper's MSE over ours, geometric mean of 1-5 loops": number(geometric_mean(gains)),
        "the same, least of those cells": number(min(gains)),
        "the same under churn": number(churn_gain),
        f"runaways, {2 * bench.runs} runs at each of 1-8 loops": f"{runaways} of {loop_runs:,}",
        "our MSE over the best rival's, geometric mean of 1-10 loops": number(geometric_mean(margins)),
        "the same, worst cell": number(max(margins)),
    }
    return [Summary(f"{name}: {what}", measured) for what, measured in figures.items()]


def ablation(bench: Bench) -> Section:
    section = Section("What comes from the ACKs, and what from the network")
    theirs, reference = bench.reference
    entrants: dict[str, Entrant | BestOf] = {
        theirs: reference,
        "tuned threshold, run as in the paper": BestOf(("threshold",), published=True),
        "tuned threshold, sparse ACKs and holding": BestOf(("threshold",)),
        f"{bench.name}, an ACK for every frame": replace(bench.candidate, always_ask=True),
        f"{bench.name}, no holding": replace(bench.candidate, hold=False),
        f"{bench.name}, no guard": replace(bench.candidate, guard=False),
        bench.name: bench.candidate,
    }

    def loads(network: Network) -> list[Case]:
        return [case for plant in PAPER_PLANTS for case in cases.paper_cases(network, plant, PAPER_LOADS)]

    def row(label: str, results: list[Result], against: list[Result]) -> list[str]:
        gains = ratios(against, results)
        lost = sum(result.runaways for result in results)
        each = [geometric_mean(gains[i :: len(PAPER_LOADS)]) for i in range(len(PAPER_LOADS))]
        return [label, *map(number, [*each, geometric_mean(gains)]), str(lost)]

    for name, network in bench.networks.items():
        grid = bench.grid(f"ablation, {name}", loads(network), entrants)
        pair = {theirs: reference, bench.name: bench.candidate}
        short = bench.grid(f"ablation, short ACKs, {name}", loads(cases.with_short_acks(network)), pair)
        rows = [row(label, results, grid[theirs]) for label, results in grid.items()]
        rows.append(row(f"{bench.name}, ACK air time halved for both", short[bench.name], short[theirs]))
        columns = ["Loops", *map(str, PAPER_LOADS), "Mean", "Runaways"]
        note = "The paper's median MSE over that of the row, as a geometric mean of LQG and PID. Higher is better."
        section.tables.append(ResultTable(f"Gain over {theirs} on {name}", columns, rows, note))
    rules = {f"tuned {rule}": BestOf((rule,)) for rule in ("threshold", "deadband")}
    mixed: dict[str, Entrant | BestOf] = {
        bench.name: bench.candidate,
        "send all": Entrant("all"),
        **rules,
        _RIVAL: BestOf(),
    }
    case = cases.shipped_case()
    rows = [
        [label, *map(number, r.group_medians), shown(r), f"{r.admitted_share:.0%}", r.settings]
        for label, (r,) in bench.grid("ablation, ieee802154", [case], mixed).items()
    ]
    columns = ["Policy", "Tank", "Cart-pole", "Geometric mean", "Admitted", "Settings"]
    section.tables.append(
        ResultTable(f"Median MSE of {case.name} on ieee802154, one receiver radio", columns, rows)
    )
    return section


def plants(bench: Bench) -> Section:
    name, network = next(iter(bench.networks.items()))
    section = Section(f"Any plant, on {name}")
    scaled = [cases.unit_case(network, plant, unit) for plant in PAPER_PLANTS for unit in cases.UNITS]
    ours = bench.grid(f"units, {name}", scaled, {bench.name: bench.candidate})[bench.name]
    units = []
    for i, (case, result) in enumerate(zip(scaled, ours, strict=True)):
        if (unscaled := ours[i - i % len(cases.UNITS)]) is not result:
            (ratio,) = ratios([result], [unscaled])
            units.append(Summary(case.name, f"{number(ratio)}, {result.runaways} runaways"))
    section.summarise("Any units: median MSE from 2 s on, over that at unit scale", units)
    simple = BestOf(("deadband", "threshold"))
    _versus(bench, section, "Other plants", cases.plant_cases(network), "deadband or threshold", simple)
    _versus(bench, section, "Monitoring", cases.monitor_cases(network), "deadband", BestOf(("deadband",)))
    section.summarise("A signal that comes to rest", [_resting(bench, cases.resting_case(network))])
    return section


def networks(bench: Bench) -> Section:
    section = Section("Any network")
    links = cases.network_cases()
    _versus(bench, section, "Other networks", links, _RIVAL, BestOf())
    grid = bench.grid("one loop", links[:1], {bench.name: bench.candidate, "send all": Entrant("all")})
    (ratio,) = ratios(grid[bench.name], grid["send all"])
    section.summarise(
        "An idle network", [Summary(f"{links[0].name}: our MSE over that of sending all", number(ratio))]
    )
    return section


def _versus(
    bench: Bench, section: Section, title: str, some: Sequence[Case], label: str, yardstick: BestOf
) -> None:
    """Compare each case with `yardstick`, and show the best of all rivals beside it."""
    grid = bench.grid(title.lower(), some, {bench.name: bench.candidate, label: yardstick, _RIVAL: BestOf()})
    beside = label != _RIVAL
    rows = []
    for case, ours, rival, best in zip(some, grid[bench.name], grid[label], grid[_RIVAL], strict=True):
        ratio, to_best = ratios([ours, ours], [rival, best])
        extra = [number(to_best)] if beside else []
        rows.append([case.name, shown(ours), shown(rival), number(ratio), *extra, best.settings])
    columns = ["Case", bench.name, label, "Ratio", *["Over best rival"] * beside, "The best rival"]
    section.tables.append(ResultTable(f"{title}: median MSE", columns, rows, f"{SHOWN_NOTE} {_RIVAL_NOTE}"))


def _resting(bench: Bench, case: Case) -> Summary:
    scenario = bench.candidate.scenario(case)
    period_s = case.groups[0].plant.period_ms / 1000
    rests, waits_s = 0, []
    for seed in reported_seeds(-(-bench.runs // 5)):
        for rows in scenario.log(seed):
            for delays in np.split(rows["delay_steps"], np.flatnonzero(np.diff(rows["x"][:, 0])) + 1):
                if len(delays) * period_s >= _REST_S:
                    rests += 1
                    waits_s += [(step + delays[step]) * period_s for step in np.flatnonzero(delays)[:1]]
    what = f"{case.name}, 30% loss: rests of {_REST_S:g} s or more whose value arrived"
    measured = f"{len(waits_s):,} of {rests:,}, within {max(waits_s, default=0):.1f} s"
    return Summary(what, measured)


SUITES: dict[str, Callable[[Bench], Section]] = {
    "headline": headline,
    "ablation": ablation,
    "plants": plants,
    "networks": networks,
    "paper": paper,
}
