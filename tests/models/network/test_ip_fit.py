"""Fitting IP links, and telling them from radios."""

import json

import numpy as np
import polars as pl
import pytest

from gotl_models.commands import network as commands
from gotl_models.network.capacity import capacity_of, mean_kbit_s
from gotl_models.network.fit import fit_network
from gotl_models.network.ip_spec import IpNetwork
from gotl_models.network.replay import replay
from gotl_models.network.spec import Network, load_network
from gotl_models.traces.table import as_round_trips, conform
from gotl_protocol.errors import GotlError
from support.admit_patterns import pattern, patterns

NARROW = load_network("narrow")
STALLING = IpNetwork(
    schedule=((7.3, 5000), (0.5, 0), (11.1, 5000), (0.15, 0)), delay_ms=10, jitter_ms=4, buffer_bytes=10**6
)


def pings(rtt_ms, every_ms=50.0):
    steps = np.arange(len(rtt_ms))
    table = pl.DataFrame({"step": steps, "time_ms": steps * every_ms, "rtt_ms": rtt_ms}).fill_nan(None)
    return conform(as_round_trips(table.with_columns(run=pl.lit("ping"), loop=1)), "pings")


def pinged(network, count, seed=0):
    return replay(pings(np.ones(count)), network, seed)["rtt_ms"].to_numpy()


def test_stalls_are_fitted_and_hold_for_five_loops_which_do_not_contend():
    fit = fit_network(pings(pinged(STALLING, 1500)), assumed_kbit_s=10_000)
    assert fit.close and "assumed" in fit.network.description
    true, fitted = (replay(pattern(5, 12_000, 1.0), each, 1) for each in (STALLING, fit.network))
    assert fitted["delivered"].all()
    for share in (0.5, 0.9, 0.99):
        assert fitted["rtt_ms"].quantile(share) == pytest.approx(true["rtt_ms"].quantile(share), rel=0.2)
    assert true["rtt_ms"].quantile(0.99) > 10 * true["rtt_ms"].median()


def test_plain_jitter_gets_no_stalls_and_a_pings_losses_are_shared_between_the_ways():
    truth = NARROW.changed(rate_kbit_s=10_000, jitter_ms=6, loss=0.03, burst_share=0.04, burst_ms=400)
    found = fit_network(pings(pinged(truth, 20_000)), assumed_kbit_s=10_000).network
    assert found.schedule is None
    assert (found.delay_ms, found.jitter_ms) == pytest.approx((12, 6), abs=0.7)
    assert (found.loss, found.burst_share, found.burst_ms) == pytest.approx((0.03, 0.04, 400), rel=0.25)


def test_a_short_log_has_a_wider_interval():
    rng = np.random.default_rng(0)
    tails = [
        fit_network(pings(20 + rng.lognormal(2, 1, count), 1000.0)).match.figures[2] for count in (100, 5000)
    ]
    assert tails[0].high == np.inf and tails[1].high < 1.25 * tails[1].low
    assert tails[1].low < 20 + np.exp(2 + 2.326) < tails[1].high
    with pytest.raises(GotlError, match="too short"):
        fit_network(pings(np.ones(10)))


def test_what_the_model_cannot_give_is_named():
    # Spells of ten seconds on a longer route.
    rtt_ms = np.where(np.arange(6000) % 3000 % 600 < 50, 300.0, 20.0) + np.random.default_rng(0).random(6000)
    fit = fit_network(pings(rtt_ms, 200.0))
    assert not fit.close
    assert any(text.startswith("Slow again a second later") for text in fit.match.misfits)


def test_a_radio_that_is_asked_for_names_the_tail_that_it_misses():
    fit = fit_network(
        pings(pinged(STALLING, 4000)), start=load_network("ieee802154"), any_load=True, effort=0.01
    )
    assert not fit.close
    assert any("99th percentile" in text for text in fit.match.misfits)


@pytest.mark.parametrize(("name", "frame_bytes"), [("narrow", 200), ("satellite", 600), ("cellular", 1000)])
def test_a_line_that_was_filled_gives_its_rate_and_buffer(name, frame_bytes):
    truth = load_network(name)
    found = fit_network(replay(pattern(1, 12_000, frame_bytes=frame_bytes), truth)).network
    assert mean_kbit_s(capacity_of(found)) == pytest.approx(mean_kbit_s(capacity_of(truth)), rel=0.1)
    assert found.buffer_bytes == pytest.approx(truth.buffer_bytes, rel=0.1)


def test_a_line_that_is_busy_but_never_overrun_gives_its_rate_by_its_short_queue():
    fit = fit_network(replay(pattern(4, 6000, 0.35), NARROW.changed(jitter_ms=0.5)), assumed_kbit_s=10_000)
    assert fit.close and "explains" in fit.network.description
    assert fit.network.rate_kbit_s == pytest.approx(NARROW.rate_kbit_s, rel=0.05)


def test_training_gets_no_more_room_than_the_traces_show():
    fit = fit_network(replay(pattern(1, 12_000), NARROW))
    assert fit.close and 30 < fit.network.rate_kbit_s <= NARROW.rate_kbit_s


@pytest.mark.parametrize(
    ("truth", "kind"),
    [
        (load_network("wifi"), IpNetwork),
        (load_network("ieee802154").changed(data_air_ms=3, delay_ms=9), Network),
    ],
    ids=["ip", "radio"],
)
def test_the_traces_choose_the_kind(truth, kind):
    assert isinstance(fit_network(replay(patterns((1, 3, 5), 3000), truth), effort=0.01).network, kind)


def test_one_command_turns_a_ping_log_into_a_network(tmp_path, capsys):
    lines = (
        f"64 bytes from hub: icmp_seq={i} ttl=5 time={ms:.1f} ms\n"
        for i, ms in enumerate(pinged(STALLING, 1400))
    )
    (tmp_path / "ping.log").write_text("".join(lines))
    commands.fit(tmp_path / "ping.log", tmp_path / "site.toml", ping_interval_ms=50, as_json=True)
    answer = json.loads(capsys.readouterr().out)
    assert (answer["kind"], answer["close"]) == ("ip", True)
    assert answer["figures"][2]["model"] > 200
    assert mean_kbit_s(capacity_of(load_network(str(tmp_path / "site.toml")))) == pytest.approx(
        10_000, rel=0.01
    )
    commands.fit(tmp_path / "ping.log", tmp_path / "site.toml", rate_kbit_s=500)
    assert "95% interval" in capsys.readouterr().out


def test_one_command_turns_a_capacity_trace_into_a_network(tmp_path, capsys):
    (tmp_path / "drive.up").write_text("".join(f"{ms}\r\n" for ms in [*range(10, 1001, 10), 3000]))
    commands.fit(tmp_path / "drive.up", tmp_path / "site.toml", rtt_ms=80)
    assert "mean of 404 kbit/s, with stalls of up to 2.0 s" in capsys.readouterr().out
    network = load_network(str(tmp_path / "site.toml"))
    assert (network.trace, network.delay_ms) == (str(tmp_path / "drive.up"), 40)
