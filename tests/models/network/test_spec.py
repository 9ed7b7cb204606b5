from pathlib import Path

import pytest

from gotl_models.network.spec import load_network, load_radio, shipped_networks
from gotl_protocol.errors import GotlError


def test_the_stored_format_opens():
    network = load_network(str(Path(__file__).parents[2] / "formats" / "network-1.toml"))
    assert (network.receivers, network.burst_ms, network.slot_ms) == ("shared", 200, 0.32)


def test_the_stored_ip_link_opens_but_not_as_a_radio():
    path = str(Path(__file__).parents[2] / "formats" / "network-2.toml")
    assert load_network(path).schedule == ((8, 384), (8, 48), (8, 160))
    with pytest.raises(GotlError, match="is an IP link"):
        load_radio(path)


@pytest.mark.parametrize("name", shipped_networks())
def test_a_written_network_reads_back(name, tmp_path):
    network = load_network(name).changed(description='Halle "Süd"\n[2]')
    (tmp_path / "n.toml").write_text(network.to_toml(), encoding="utf-8")
    assert load_network(str(tmp_path / "n.toml")) == network


def test_a_base_is_found_beside_the_file_and_overridden_in_any_spelling(tmp_path):
    (tmp_path / "site.toml").write_text('base = "Testbed"\nloss = 0.1')
    (tmp_path / "night.toml").write_text('\ufeffBase = "site.toml"\r\nQueue-Frames = 2\r\n', encoding="utf-8")
    expected = load_network("testbed").changed(loss=0.1, queue_frames=2, description="")
    assert load_network(str(tmp_path / "night.toml")) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("format = 3\nnew_key = 1", "upgrade gotl"),
        ('base = "testbed"\nlos = 0.1', "did you mean 'loss'"),
        ('base = "testbed"\nloss = 10', "loss: .* less than or equal to 1"),
        ('base = "testbed"\ndelay_ms = nan', "delay_ms"),
        ('base = "testbed"\ndelay_ms = 501', "delay_ms: .* 500"),
        ('base = "testbed"\nloss = 0.1\nLOSS = 0.2', "twice"),
        ('base = "zigbee"', "one of cellular, ieee802154, .*testbed-strict"),
        ('base = "n.toml"', "its own base"),
        ("rate_kbit_s = 96", 'add kind = "ip"'),
        ('kind = "lte"', "kind must be"),
        ('kind = "ip"', "exactly one of"),
        ('kind = "ip"\nbase = "testbed"', "its base testbed is radio"),
        ('kind = "ip"\nschedule = [[1, 0]]', "every rate is zero"),
        ('kind = "ip"\ntrace = "gone.up"', "cannot read the trace"),
        ('kind = "ip"\ntrace = "n.toml"', "line 1: a trace has"),
        ('base = "narrow"\nreroute_ms = -13', "more than delay_ms"),
        ("base = 3", "base must be"),
        ("loss = 0.1", 'add base = "ieee802154"'),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(text, cause, tmp_path):
    (tmp_path / "n.toml").write_text(text)
    with pytest.raises(GotlError, match=cause):
        load_network(str(tmp_path / "n.toml"))
