import json
import subprocess
import sys

import polars as pl
import pytest

from gotl.plants.spec import load_plant
from gotl.policies import load_policy
from gotl_models.commands import network as commands
from gotl_models.network.fit import fit_network
from gotl_models.network.replay import replay
from gotl_models.network.score import score_network
from gotl_models.network.spec import load_network
from gotl_models.sim.scenario import LoopSpec, Scenario, Sender
from gotl_models.sim.traces import simulated_traces
from gotl_models.traces.table import read_table, write_table
from gotl_protocol.errors import GotlError, UsageError
from support.admit_patterns import pattern, patterns

STANDARD = load_network("ieee802154")


def deployment(network, loop_counts, seed=0):
    """Control loops under a threshold policy, which asks for few ACKs."""
    spec = LoopSpec(load_plant("lqg"), Sender(load_policy("threshold,level=3")))
    return pl.concat(
        simulated_traces(Scenario(network, [spec] * loops, seconds=100), [seed], f"{loops} loops")
        for loops in loop_counts
    )


def test_a_known_network_is_recovered_from_a_deployment_with_sparse_acks():
    truth = STANDARD.changed(data_air_ms=3, ack_air_ms=3, loss=0.06, delay_ms=9)
    recorded = deployment(truth, (1, 3, 6))
    assert recorded["ack_requested"].mean() < 0.5
    fitted = fit_network(recorded, start=STANDARD, effort=0.2).network
    other_loads = deployment(truth, (2, 5), seed=1)
    assert not score_network(STANDARD, other_loads).close
    score = score_network(fitted, other_loads)
    assert score.delivery_error < 0.04
    assert score.delay_error < 0.1
    assert score.rtt_error < 0.1


def test_bursts_are_found_and_the_policys_answer_to_them_is_not_taken_for_congestion():
    truth = STANDARD.changed(burst_share=0.1, burst_ms=60)
    recorded = deployment(truth, (1, 3, 5))
    assert score_network(truth, recorded).close
    fitted = fit_network(recorded, start=STANDARD, effort=0.02).network
    assert 0.04 < fitted.burst_share < 0.2
    assert fitted.loss < 0.03


def test_a_warm_start_follows_a_change_seen_at_one_load_by_the_sender_alone(monkeypatch):
    changed = replay(pattern(2, 10_000, 0.2), STANDARD.changed(loss=0.2, delay_ms=15))
    changed = changed.with_columns(delay_steps=pl.lit(None, pl.Int64))
    fits = []
    for cores in ({0}, {0, 1}):
        monkeypatch.setattr("os.sched_getaffinity", lambda _, cores=cores: cores)
        fits.append(fit_network(changed, start=STANDARD, effort=0.02, any_load=True))
    assert fits[0].network == fits[1].network
    assert fits[0].network.loss == pytest.approx(0.2, abs=0.04)
    assert fits[0].network.burst_share == 0
    assert fits[0].held_out.rtt_error < 0.1
    assert fits[0].held_out.delay_error is None


def test_held_out_runs_do_not_reach_the_fit():
    table = patterns((1, 2, 3), 2000)
    clean, lossy = (replay(table, STANDARD.changed(loss=loss)) for loss in (0, 0.5))
    mixed = pl.concat([clean.filter(pl.col("run") != "01"), lossy.filter(run="01")]).sort(
        "run", "loop", "step"
    )
    first, second = (fit_network(each, start=STANDARD, effort=0.01) for each in (clean, mixed))
    assert first.network == second.network
    assert first.held_out_part == "1 of 3 runs"
    assert first.held_out.delivery_error < 0.1 < 0.4 < second.held_out.delivery_error


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: replay(pattern(2, 1000), STANDARD), "too short"),
        (lambda: replay(pattern(1, 1000, 0), STANDARD), "too short"),
        (lambda: replay(pattern(3, 5000, 0.3), STANDARD), "one load only"),
        (lambda: replay(pattern(1, 60_000, 0.05), STANDARD), "one load only"),
        (lambda: deployment(STANDARD, [3]), "one load only"),
        (lambda: pattern(3, 5000), "whether they arrived"),
        (lambda: pattern(3, 5000).with_columns(delivered=True), "too few delays or round trips"),
    ],
)
def test_traces_that_cannot_support_a_fit_are_refused(make, cause):
    with pytest.raises(GotlError, match=cause):
        fit_network(make())


def test_replay_and_fit_from_the_command_line(tmp_path, capsys):
    bare, recorded, site = (tmp_path / name for name in ("bare.parquet", "recorded.parquet", "site.toml"))
    write_table(patterns((1, 1, 3), 2000), bare)
    commands.replay(bare, "testbed-strict", recorded)
    assert 0.3 < read_table(recorded).filter("admitted")["delivered"].mean() < 0.8

    words = ["network", "fit", recorded, "--out", site, "--effort", "0.01", "--json"]
    done = subprocess.run([sys.executable, "-m", "gotl", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["delivery_error"] < 0.08
    assert (tmp_path / "site.png").read_bytes().startswith(b"\x89PNG")

    commands.replay(recorded, str(site), tmp_path / "again.parquet")
    assert "Difference from the recorded outcomes" in capsys.readouterr().out


def test_a_refused_command_leaves_files_as_they_were(tmp_path):
    traces, site = tmp_path / "traces.parquet", tmp_path / "site.toml"
    write_table(replay(pattern(1, 100), STANDARD), traces)
    site.write_text("earlier")
    with pytest.raises(GotlError, match="too short"):
        commands.fit(traces, site)
    with pytest.raises(UsageError, match="would be overwritten"):
        commands.replay(traces, "testbed", traces)
    assert sorted(tmp_path.iterdir()) == [site, traces]
    assert site.read_text() == "earlier"
