from dataclasses import replace

import pytest

from gotl.policies import parse_spec
from gotl_models.bench import cases
from gotl_models.bench.cache import remembered
from gotl_models.bench.case import Entrant
from gotl_models.bench.result import BestOf, Trial, measure
from gotl_models.bench.tuning import Tuning, tune
from gotl_models.network.spec import load_network
from gotl_models.sim.scenario import Scenario

TESTBED = load_network("testbed")
CASE = cases.paper_case(TESTBED, "lqg", 5)
THRESHOLD = Tuning("threshold", effort=0.3)


def options(tuned):
    return parse_spec(tuned.entrant.by_group[0][1])[1]


def test_the_tuned_level_beats_its_half_and_its_double_on_other_seeds():
    tuned = tune(CASE, THRESHOLD)
    found = options(tuned)

    def error(factor):
        spec = f"threshold,level={factor * float(found['level'])},gap={found['gap']}"
        return measure(Trial(CASE, replace(tuned.entrant, by_group=(("lqg", spec),)), 6)).median_mse

    assert error(1) < min(error(0.5), error(2))


def test_the_level_follows_the_signals_units():
    small, large = (
        tune(cases.unit_case(TESTBED, "lqg", unit), THRESHOLD, rough=True) for unit in (1e-3, 1e3)
    )
    assert float(options(large)["level"]) == pytest.approx(1e6 * float(options(small)["level"]), rel=0.5)


def test_given_options_stay_and_a_daemons_guard_stays_on():
    tuned = tune(CASE, replace(THRESHOLD, given=(("gap", "7"),), for_use=True), rough=True)
    assert options(tuned)["gap"] == "7"
    assert tuned.entrant.guard
    assert tuned.entrant.hold


def test_tuning_and_reporting_share_no_seed(monkeypatch):
    seeds, tally = [], Scenario.tally
    monkeypatch.setattr(Scenario, "tally", lambda self, seed: seeds.append(seed) or tally(self, seed))
    tuned = tune(CASE, Tuning("rate", effort=0.1))
    for_tuning = set(seeds)
    seeds.clear()
    measure(Trial(CASE, tuned.entrant, 3, keep=False))
    assert len(seeds) == 3
    assert for_tuning.isdisjoint(seeds)


def test_the_best_rival_under_load_reads_the_values():
    assert measure(Trial(CASE, BestOf(("all", "acp", "threshold")), 3, 0.1)).settings.startswith("threshold,")


def test_an_answer_is_kept_until_the_case_or_the_behaviour_changes(results_folder):
    answers = iter(range(10))

    def ask(case=CASE, probe="rate"):
        return remembered(int, case, Entrant(probe), "question", lambda: next(answers))

    assert (ask(), ask()) == (0, 0)
    assert ask(replace(CASE, network=TESTBED.changed(loss=1e-9))) == 1
    assert ask(probe="rate,every=5") == 2
    for file in results_folder.iterdir():
        file.write_text("{")
    assert ask() == 3
