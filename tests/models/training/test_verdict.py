"""What training takes a site to be, and when it announces a gain."""

import itertools
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from gotl.plants.spec import PlantSpec, load_plant
from gotl.policies import load_model, load_policy
from gotl_models.network.figures import Judge
from gotl_models.network.fit import fit_network
from gotl_models.network.plausible import plausible_networks
from gotl_models.network.sends import sends_of
from gotl_models.network.spec import load_network
from gotl_models.sim.scenario import Scores
from gotl_models.training.custom import train_custom
from gotl_models.training.deployment import Deployment
from gotl_models.training.evolution import team_error
from gotl_models.training.family import TrainingCase
from gotl_models.training.genes import Genes, first_genes, ranking_rule, to_model
from gotl_models.training.identify import identify_plants, with_true_delays
from gotl_models.training.verdict import Verdict, _figures, _miss, likely_cases, settled_gains
from gotl_protocol.errors import GotlError
from gotl_protocol.fleet.batch import LoopSettings
from support.verdict_trials import gain_on, recording

DEFAULT, LQG = load_policy("default"), load_plant("lqg").model_copy(update={"period_ms": 50})
NARROW, TESTBED = load_network("narrow").changed(rate_kbit_s=14), load_network("testbed")
HOLDING = PlantSpec(A=1.0, B=1.0, noise=1.0, controller={"kind": "pid", "estimator": "hold", "Kp": 0.3})
GENTLE = PlantSpec(A=1.0, B=1.0, noise=1.0, controller={"kind": "pid", "estimator": "hold", "Kp": 0.1})


def site(network=NARROW, plant=LQG, gateways=(12,), **settings):
    loops = sum(gateways)
    return TrainingCase(
        network, (plant,) * loops, gateways=gateways, settings=(LoopSettings(**settings),) * loops
    )


def rng():
    return np.random.default_rng(0)


def test_an_announced_gain_holds_on_the_network_and_plant_that_made_the_traces():
    # A ranking that mostly looks at the wrong thing, on a line that carries a third of the samples.
    poor = ranking_rule({"change_since_sent": 1.0, "spread": 1.0}, units=4)
    rule, truth = load_model(to_model(Genes(first_genes().radio, poor), "rule", {}), "rule"), site()
    trained = train_custom(recording(truth, rule, 100), start=rule, rival=rule, effort=0.03, name="new")
    verdict, model = trained.verdict, load_model(trained.model, "new")
    assert verdict.better and verdict.text("it").startswith("Gain over it: ")
    gain, margin = gain_on(truth, model, rule)
    assert gain - margin > 1 and min(verdict.gains) < gain < max(verdict.gains)
    assert model.card.training["against"] == rule.name


@pytest.mark.parametrize(
    "verdict", [Verdict((0.97,) + (1.2,) * 19), Verdict((1.02,) * 20), Verdict((2.0,) * 20, "a doubt")]
)
def test_a_gain_that_one_likely_site_lacks_or_that_is_slight_or_in_doubt_is_none(verdict):
    assert not verdict.better and verdict.text("it").startswith("No gain over it")


def test_only_a_clear_lack_of_gain_is_final():
    verdicts = (0.97, 1.2, 1.2), (0.97, 1.0, 1.02), (1.2,) * 3
    assert [Verdict(gains).undecided for gains in verdicts] == [True, False, False]
    assert Verdict((1.0,), "a doubt").undecided


@pytest.mark.parametrize(("worst_gain", "least", "most"), [(2.5, 196, 200), (0.5, 0, 4)])
def test_chance_in_a_few_runs_neither_hides_a_gain_nor_makes_one(worst_gain, least, most):
    # In three of the cases plants are nearly lost. Two runs of each would mislead in one verdict in four.
    gains, scatters = [worst_gain] + [2.5] * 19, [1.0] * 3 + [0.2] * 17
    draws = rng()

    def paired_runs(case):
        return draws.normal(np.log(gains[case]), scatters[case], 2)

    assert least <= sum(Verdict(settled_gains(paired_runs, 20)).better for _ in range(200)) <= most


def test_a_site_that_nearly_loses_its_plants_does_not_stand_for_one_that_kept_them():
    slow = TESTBED.changed(loss=0.1, delay_ms=10)
    truth = site(slow, load_plant("lqg"), (1,) * 3)
    seen, draws = _figures(recording(truth, DEFAULT, 30)), rng()
    bursty = replace(truth, network=slow.changed(loss=0.05, burst_share=0.05, burst_ms=150))
    assert [_miss(truth, DEFAULT, seen, draws) for _ in range(10)].count("") >= 9
    misses = [_miss(bursty, DEFAULT, seen, draws) for _ in range(20)]
    # The first figure that misses is named, so these pass all the others.
    assert sum("99th percentile" in miss for miss in misses) >= 10 and misses.count("") <= 5


def test_a_plant_that_overflows_counts_against_its_team_and_one_that_never_ran_does_not():
    tally = np.array(
        [[(1.0, 1), (np.inf, 1)], [(1.0, 1), (0.0, 0)]], [("squared_error", float), ("steps", int)]
    )
    overflowed, absent = team_error(Scores(tally))
    assert overflowed > 100 and absent == 0


def test_traces_of_one_load_leave_a_radio_open_but_not_its_loss():
    table = recording(site(TESTBED, load_plant("lqg"), (1, 1, 1)), DEFAULT, 40)
    judge = Judge(sends_of(table, 0.1, 0), 0)
    networks = list(itertools.islice(plausible_networks(TESTBED, judge, rng()), 20))
    rests_ms = [network.rest_ms for network in networks]
    assert max(rests_ms) > 1.5 * min(rests_ms) and max(network.loss for network in networks) < 0.06


def test_drawn_plants_scatter_as_identified_ones_do():
    case = site(TESTBED, load_plant("lqg"), (1,))
    table = recording(case, load_policy("threshold,level=2"), 80)
    found = [identify_plants(part)[0] for part in table.head(8000).iter_slices(800)]
    draws = rng()
    drawn = [found[0].draw(draws).A[0][0] for _ in range(100)]
    assert 0.5 < np.std(drawn) / np.std([each.plant.A[0][0] for each in found]) < 2


def test_the_cases_have_the_sites_gateways_settings_link_and_controller():
    own = {"max_rate_hz": 20, "max_silence": 50, "heartbeat_ms": 900, "codec": "log8", "budget_kbit_s": 30}
    truth = replace(
        site(TESTBED, HOLDING, (3, 1), **own, limits=((None, 9.0),)), udp=True, clocks=(0, 0, 2, 0)
    )
    table = recording(replace(truth, settings=(LoopSettings(max_rate_hz=20),) * 4), DEFAULT, 20)
    table = table.with_columns(settings=pl.lit(truth.settings[0].model_dump_json()))
    deployment, draws = Deployment(table, (), ()), rng()
    cases = [deployment.case(TESTBED, draws) for _ in range(10)]
    assert {case.clocks for case in cases} == {(0, 0, 2, 0), (0, 0, 2, 3)}
    assert (cases[0].gateways, cases[0].contended, deployment.doubt) == ((3, 1), False, "")
    loop = cases[0].scenario(DEFAULT).loops[-1]
    sender = loop.sender
    assert (sender.max_rate_hz, sender.max_silence, sender.heartbeat_ms) == (20, 50, 900)
    assert (sender.bits, sender.budget_kbit_s, sender.udp) == (8, 30, True)
    assert (loop.plant.controller.estimator, loop.plant.limits) == ("hold", ((-np.inf, 9.0),))


def test_a_controller_that_reports_only_when_a_sample_comes_is_identified():
    table = recording(site(TESTBED, HOLDING, (1,)), load_policy("rate,every=4"), 20)
    changes = pl.col("u").list.first().diff() != 0
    [found] = identify_plants(table.with_columns(pl.when(changes).then("u")))
    assert np.ravel([found.plant.A, found.plant.controller.Kp]) == pytest.approx([1.0, 0.3], rel=0.05)


@pytest.mark.parametrize(
    ("plant", "gain", "every"), [(HOLDING, 0.3, 3), (GENTLE, 0.1, 14), (load_plant("lqg"), 0.7935, 3)]
)
def test_state_feedback_is_identified_though_jitter_has_put_most_delays_a_step_off(plant, gain, every):
    table = recording(site(TESTBED.changed(delay_ms=15), plant, (1,)), load_policy(f"rate,every={every}"), 30)
    jitter = pl.Series(rng().integers(-1, 2, len(table)))
    [found] = identify_plants(table.with_columns(pl.col("delay_steps") + jitter))
    law = found.plant.controller
    assert (law.estimator, law.Kp[0][0]) == (plant.controller.estimator, pytest.approx(gain, rel=0.03))


@pytest.mark.parametrize("share_off", [0.1, 0.2, 0.4])
def test_a_predicting_controller_keeps_its_gain_when_samples_are_rare_and_some_delays_are_off(share_off):
    case = site(TESTBED.changed(loss=0.1, delay_ms=10), load_plant("lqg"), (1,) * 5)
    table = recording(case, load_policy("paper-lqg"), 15)
    off = pl.Series(rng().choice((-1, 0, 1), len(table), p=(share_off / 2, 1 - share_off, share_off / 2)))
    [found] = identify_plants(table.with_columns(pl.col("delay_steps") + off))
    assert found.plant.controller.Kp[0][0] == pytest.approx(0.7935, rel=0.02)


@pytest.mark.parametrize("plant", [HOLDING, load_plant("lqg")])
def test_delays_that_a_gateway_overstates_are_set_right_by_when_its_controller_acted(plant):
    table = recording(site(TESTBED.changed(delay_ms=10), plant, (1,) * 4), load_policy("rate,every=6"), 12)
    # A controller that takes a step to act shows no fault of the record.
    excess = pl.col("sender").replace_strict({0: 0, 1: 1, 2: 2, 3: -1})
    corrected = with_true_delays(table.with_columns(pl.col("delay_steps") + excess))
    expected = table.select(pl.col("delay_steps") + excess.clip(upper_bound=0)).to_series()
    assert corrected["delay_steps"].to_list() == expected.to_list()


def test_a_line_is_known_to_be_full_by_the_samples_that_found_no_room_though_jitter_hides_its_queue():
    table = recording(site(), load_policy("all"), 100)
    table = table.with_columns(pl.col("rtt_ms") + pl.Series(rng().uniform(0, 300, len(table))))
    assert fit_network(table, kind="ip").network.rate_kbit_s == pytest.approx(14, rel=0.15)


def test_a_monitored_signal_is_identified_from_its_values():
    signal = PlantSpec(A=0.95, noise=2.0)
    [found] = identify_plants(recording(site(TESTBED, signal, (1, 1)), DEFAULT, 20))
    assert found.plant.monitor
    assert (found.plant.A[0][0], found.plant.noise[0]) == pytest.approx((0.95, 2.0), rel=0.03)


def test_whatever_keeps_a_simulation_from_speaking_for_the_site_is_named():
    table = recording(site(gateways=(6,), max_rate_hz=4), DEFAULT, 40)
    assert "name a plant file" in Deployment(table.with_columns(pl.when(False).then("u")), (), ()).doubt
    assert "no plant file is like that" in Deployment(table, [load_plant("cart-pole")], ()).doubt
    assert (
        "had room"
        in Deployment(recording(site(NARROW.changed(rate_kbit_s=1000), gateways=(1,)), DEFAULT), (), ()).doubt
    )
    # Without its cap on record, the site sends far less than its simulation.
    uncapped = Deployment(table.with_columns(settings=pl.lit("{}")), [LQG], ())
    assert "the share of samples sent" in likely_cases(uncapped, NARROW, rng())[1]
    for settings, cause in (('{"codec": "codebook"}', "codebook"), ("[", "column `settings`")):
        with pytest.raises(GotlError, match=cause):
            Deployment(table.with_columns(settings=pl.lit(settings)), (), ())


def test_frames_lost_beyond_a_full_line_do_not_inflate_its_rate():
    table = recording(site(NARROW.changed(loss=0.1)), DEFAULT, 100)
    assert fit_network(table, kind="ip").network.rate_kbit_s == pytest.approx(14, rel=0.02)
