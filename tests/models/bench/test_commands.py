import json
from dataclasses import replace

import pytest

from gotl.policies import SHIPPED, load_policy
from gotl_models.bench import result, session
from gotl_models.bench.case import Entrant
from gotl_models.bench.html_report import html_report
from gotl_models.bench.report import ResultTable, Section, markdown, number, print_tables
from gotl_models.bench.result import BestOf, Result
from gotl_models.commands.bench_control import control
from gotl_models.commands.simulate import simulate
from gotl_protocol.errors import GotlError, UsageError

RIVAL = "threshold,level=3"


def printed(capsys, command, *arguments, **options):
    command(*arguments, as_json=True, **options)
    return json.loads(capsys.readouterr().out)


def test_simulate_tunes_a_rule_without_a_level_and_gives_text_for_the_daemon(capsys):
    fixed, tuned = printed(capsys, simulate, "lqg", policy=["threshold,level=30", "zero-wait"], runs=3)[
        "policies"
    ]
    assert (fixed["policy"], fixed["tuned"], tuned["tuned"]) == ("threshold,level=30", False, True)
    assert tuned["median_mse"] < fixed["median_mse"] / 5
    assert load_policy(tuned["policy"]).make().in_flight == 1


def test_simulate_counts_violations_and_lost_loops_for_each_state(capsys):
    options = {"policy": ["all"], "loops": 12, "runs": 1, "seconds": 20}
    (crowded,) = printed(capsys, simulate, "cart-pole", network="testbed", **options)["policies"]
    (alone,) = printed(capsys, simulate, "cart-pole", **options | {"loops": 1})["policies"]
    assert (
        alone["limit_violations"]
        == alone["lost_loops"]
        == 0
        < crowded["lost_loops"]
        < crowded["limit_violations"]
    )
    assert alone["longest_gap_ms"] < crowded["longest_gap_ms"]
    assert len(alone["states"]) == 4
    assert 0 < alone["states"][2]["rms"] < alone["states"][2]["peak"] < 0.2
    simulate("cart-pole", **options)
    assert "x[3]" in capsys.readouterr().out


def test_a_loop_that_leaves_its_limits_is_lost_however_far_off_the_clip_is(capsys, tmp_path):
    plant = tmp_path / "tight.toml"
    plant.write_text("A = 0.9\nB = 1\nnoise = 1\nlimits = [[-0.5, 0.5]]\n[controller]\nkind = 'lqg'\n")
    (outcome,) = printed(capsys, simulate, str(plant), policy=["all"], loops=2, runs=2, seconds=10)[
        "policies"
    ]
    assert outcome["lost_loops"] == 4


def test_simulate_compares_policies_on_the_same_runs(capsys):
    policies = ["threshold,level=3", "threshold,level=3.0", "threshold,level=30"]
    first, same, worse = printed(capsys, simulate, "lqg", policy=policies, runs=3, seconds=20)["policies"]
    assert first["against_first"] is None
    assert same["against_first"] == [1, 1, 1]
    ratio, low, high = worse["against_first"]
    assert 1 < low < ratio < high


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loops": 10**9}, "up to 511 loops"),
        ({"loops": 65}, "--gateways of at most 64"),
        ({"seconds": 0.01}, "ten steps"),
        ({"seconds": float("nan")}, "ten steps"),
        ({"policy": ["vou,plant=cart-pole,level=1"]}, "plant file"),
    ],
)
def test_simulate_refuses_what_it_cannot_run(options, message):
    with pytest.raises(GotlError, match=message):
        simulate("lqg", **options)


def test_every_suite_runs_and_reports(capsys, tmp_path, monkeypatch):
    def briefly(trial):
        # Tuning has its own tests, and the wide networks of the paper are slow.
        who = Entrant(RIVAL) if isinstance(trial.who, BestOf) or trial.who.by_group else trial.who
        rare = trial.case.churn_s or "rests" in trial.case.name
        case = trial.case.shortened(0.2 if rare else 0.02)
        return result.measure(replace(trial, case=case, who=who, keep=False))

    monkeypatch.setattr(session, "measure", briefly)
    page = tmp_path / "report.html"
    found = printed(capsys, control, ["all"], network=["testbed"], runs=2, html=page)
    assert "stand in for the authors" in found["method"]
    assert found["summaries"]
    assert {each["loops"] for each in found["results"]} >= {1, 5, 8, 10, 30}
    assert all(each["interval"][0] <= each["median_mse"] <= each["interval"][1] for each in found["results"])
    text = page.read_text()
    assert text.count("<svg") == text.count("</svg>") > 0
    assert "src=" not in text
    assert 'href="http' not in text


@pytest.mark.parametrize(
    ("ours", "runaways", "gain", "margin"), [(1.0, 0, "2.50", "0.909"), (3.0, 1, "0.833", "2.73")]
)
def test_the_summaries_follow_from_the_results(capsys, monkeypatch, ours, runaways, gain, margin):
    def invented(trial):
        mse = 1.1 if isinstance(trial.who, BestOf) else 2.5 if trial.who.published else ours
        return Result(mse, (mse, mse), [mse], mse, runaways, 50, 0.2, None)

    monkeypatch.setattr(session, "measure", invented)
    control(["headline"], RIVAL, as_json=True)
    shown = capsys.readouterr()
    found = json.loads(shown.out)
    of_a_network = [gain] * 3 + [f"{16 * runaways} of 800"] + [margin] * 2
    assert [each["measured"] for each in found["summaries"]] == of_a_network * 2
    assert shown.err.count("2.50") > 1, "each cell is shown as it finishes"


def test_the_authors_files_are_told_apart_by_name(tmp_path):
    lqg, pid = SHIPPED / "paper-lqg.onnx", SHIPPED / "paper-pid.onnx"
    assert dict(session.read_authors([pid, lqg]).by_group) == {
        "lqg": lqg.read_bytes(),
        "pid": pid.read_bytes(),
    }
    with pytest.raises(GotlError, match="'pid' in its name, and found 0"):
        session.read_authors([lqg, tmp_path])


def test_an_unknown_suite_is_a_usage_error():
    with pytest.raises(UsageError, match="no suite 'papers'"):
        control(["papers"])


def test_a_users_text_stays_text(capsys):
    name = "[red]<b>a|b"
    table = ResultTable(name, [name], [[name]], name)
    print_tables([table])
    assert capsys.readouterr().out.count(name) == 4
    assert "<b>" not in html_report(name, [Section(name, [table])])
    assert r"| [red]<b>a\|b |" in markdown(table)


def test_numbers_keep_three_figures():
    values = (0.000123456, 2.0, 123.4, 999.9, 12345.6, 1e10)
    assert list(map(number, values)) == ["0.000123", "2.00", "123", "1,000", "12,346", "1.00e10"]
