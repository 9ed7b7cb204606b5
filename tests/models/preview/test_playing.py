"""The player, the rivals and their scores, on virtual time."""

import math

import numpy as np
import polars as pl
import pytest

from gotl_models.network.ip_spec import IpNetwork
from gotl_models.network.spec import load_network
from gotl_models.preview import player, report, settings
from gotl_models.preview import study as studies
from gotl_models.preview.media import IdealLink, medium_of
from gotl_models.preview.rivals import Rivals
from gotl_models.preview.sources import read_recording
from gotl_models.preview.study import EVERYTHING, GOTL, ON_CHANGE, THROTTLE, study
from gotl_models.preview.times import Timing
from gotl_protocol.errors import UsageError


@pytest.fixture
def record(tmp_path):
    def make(period_s, **columns):
        table = pl.DataFrame(columns).with_columns(time_s=pl.int_range(pl.len()) * period_s)
        table.write_parquet(tmp_path / "log")
        return read_recording(tmp_path / "log", Timing(), [])

    return make


@pytest.fixture(autouse=True)
def short_curves(monkeypatch):
    monkeypatch.setattr(studies, "POINT_WORK_S", 0.04)


def walks(rows, count):
    steps = np.random.default_rng(1).standard_normal((count, rows))
    return {f"tag{i}": walk for i, walk in enumerate(steps.cumsum(axis=1))}


def run(recording, tolerance, network=None, budget=None, work_s=math.inf):
    tolerances = settings.tolerances_of(settings.read_rules([tolerance]), recording.signals)
    return study(recording, tolerances, network, budget, work_s)


def test_tolerances_by_units_by_range_and_by_name(record):
    signals = record(1, a=[0.0, 777.7], b=[5, 6], c=[1, 1]).signals

    def of(*texts):
        return list(settings.tolerances_of(settings.read_rules(list(texts)), signals).values())

    assert of() == [7.77, 0.01, 0]
    assert of("b=10%", "0.5") == [0.5, 0.1, 0.5]
    for bad in ("-1", "nan", "inf", "1,5", "%", "", "d=1"):
        with pytest.raises(UsageError, match="--tolerance"):
            of(bad)


def test_on_a_free_link_the_copy_keeps_to_its_tolerance(record):
    found = run(record(0.01, **walks(600, 5)), "2")
    ours, on_change, throttle = (found.scores[each] for each in (GOTL, ON_CHANGE, THROTTLE))
    assert all(
        0.5 < error.rms < error.worst <= 2 for error in [*ours.errors.values(), *on_change.errors.values()]
    )
    assert found.scores[EVERYTHING].overall == (0, 0)
    assert ours.size_bytes < on_change.size_bytes < found.scores[EVERYTHING].size_bytes
    assert throttle.size_bytes == pytest.approx(ours.size_bytes, rel=0.03)
    assert ours.bytes_per_month == pytest.approx(ours.size_bytes / 5.99 * 30 * 86_400)
    errors = [point.overall.rms for point in found.curves[GOTL]]
    assert errors == sorted(set(errors))


def test_without_a_tolerance_the_copy_is_exact_and_every_state_arrives(record):
    found = run(record(0.01, pump=[i % 50 == 7 for i in range(200)], **walks(200, 1)), "0")
    assert found.scores[GOTL].overall == (0, 0)
    assert [len(copy.time_ms) - 1 for copy in found.copies] == [8, 199]


def test_the_rivals_by_hand(record):
    rivals = Rivals(record(1, ab=[10, 11, 12, 13, 14]), IdealLink())
    # 2 of MQTT, 2 + 2 of topic and 2 of payload, in a segment of its own, with an ACK.
    assert rivals.everything().size_bytes == 4 * (8 + 52 + 52)
    assert rivals.on_change({"ab": 2}).copies[0].numbers.ravel().tolist() == [10, 13]
    assert rivals.throttle(2000).copies[0].numbers.ravel().tolist() == [10, 12, 14]
    assert Rivals(record(100, ab=[1, 1, 1]), IdealLink()).on_change({"ab": 0}).size_bytes == 3 * 160
    line = medium_of(IpNetwork(rate_kbit_s=8, delay_ms=5))
    assert line.stream_ms(np.array([1.0, 2, 500]), np.full(3, 100.0)) == pytest.approx([106, 206, 605])


@pytest.mark.parametrize(
    ("network", "budget", "most_kbit_s"),
    [
        ("narrow", None, 1.5 * 96),
        ("ieee802154", None, 250),
        (None, "16kbit/s", 19),
        (None, "5000MB/month", 19),
    ],
)
def test_a_network_or_a_budget_holds_the_bytes_and_the_report_says_so(record, network, budget, most_kbit_s):
    found = run(record(0.01, **walks(500, 30)), "0", network and load_network(network), budget)
    ours = found.scores[GOTL]
    assert 0.2 * most_kbit_s < 8 * ours.size_bytes / 4990 < most_kbit_s
    assert 0 < ours.overall.rms < 0.25
    told = report.to_json(found, budget and settings.read_budget(budget))
    assert told["methods"][EVERYTHING]["exceeds"] == ["link" if network else "budget"]
    assert any("beyond the tolerance" in note for note in told["notes"])


@pytest.mark.parametrize("network", [None, "satellite"])
def test_skipped_heartbeats_cost_what_played_ones_do(record, monkeypatch, network):
    recording = record(600, **walks(80, 1))

    def play():
        files = settings.load(settings.to_toml(recording, {"tag0": 1.0}, None))
        each = player.Player(files, medium_of(network and load_network(network)))
        return each.play(recording), each.work_us

    skipping, little_us = play()
    monkeypatch.setattr(player, "BEATS_TO_KNOW", math.inf)
    playing, much_us = play()
    assert skipping.size_bytes == pytest.approx(playing.size_bytes, rel=0.03)
    assert skipping.copies[0].numbers.tolist() == playing.copies[0].numbers.tolist()
    assert np.all(skipping.copies[0].time_ms[1:] % 600_000 < 5000)
    assert little_us < much_us / 3


def test_an_excerpt_stands_for_the_whole_and_says_so(record):
    recording = record(0.01, **walks(12_000, 1))
    whole, part = run(recording, "2"), run(recording, "2", work_s=0.12)
    assert whole.played.share == 1 and part.played.share < 0.4
    for method in (GOTL, EVERYTHING, ON_CHANGE):
        assert part.scores[method].size_bytes == pytest.approx(whole.scores[method].size_bytes, rel=0.1)
    assert part.scores[GOTL].errors["tag0"] == pytest.approx(whole.scores[GOTL].errors["tag0"], rel=0.1)
    assert "evenly spread stretches" in report.to_json(part, None)["notes"][0]
