"""The shipped networks against the measurements they stand for."""

import polars as pl
import pytest

from gotl.links.serial_url import parse_serial_url
from gotl_models.network.replay import replay
from gotl_models.network.spec import load_network
from support.admit_patterns import pattern

# Loops, send probability, and the delivery without and with ACKs in ns-3 3.37 (lr-wpan, 21-byte frames).
NS3 = [
    (1, 0.1, 1.000, 1.000), (1, 0.25, 1.000, 1.000), (1, 0.5, 1.000, 1.000), (1, 1, 1.000, 1.000),
    (5, 0.1, 0.989, 0.974), (5, 0.25, 0.963, 0.932), (5, 0.5, 0.922, 0.838), (5, 1, 0.786, 0.616),
    (10, 0.1, 0.972, 0.945), (10, 0.25, 0.918, 0.835), (10, 0.5, 0.777, 0.623), (10, 1, 0.470, 0.361),
    (20, 0.1, 0.940, 0.871), (20, 0.25, 0.773, 0.624), (20, 0.5, 0.468, 0.367), (20, 1, 0.219, 0.182),
]  # fmt: skip


def sent(name, loops, steps, rate, **options):
    return replay(pattern(loops, steps, rate, **options), load_network(name)).filter("admitted")


@pytest.mark.parametrize(("loops", "rate", "without_acks", "with_acks"), NS3)
def test_ieee802154_delivers_as_ns3_does(loops, rate, without_acks, with_acks):
    for ack, expected in ((False, without_acks), (True, with_acks)):
        frames = sent("ieee802154", loops, 40_000 // loops, rate, ack=ack, frame_bytes=21)
        assert frames["delivered"].mean() == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("name", ["testbed", "testbed-strict"])
def test_testbeds_match_the_recorded_idle_and_saturated_link(name):
    idle = sent(name, 1, 20_000, 0.05, frame_bytes=21)
    assert idle["rtt_ms"].median() == pytest.approx(15.5, rel=0.1)
    assert (idle["delay_steps"] == 1).mean() > 0.9
    saturated = sent(name, 1, 20_000, 0.83, frame_bytes=21)
    assert saturated["delivered"].mean() == pytest.approx(0.51, abs=0.04)
    assert saturated["delay_steps"].mean() == pytest.approx(12.6, rel=0.15)


@pytest.mark.parametrize("every", [1, 2, 3])
def test_only_the_strict_testbed_holds_a_sender_that_never_queues_near_the_recorded_rate(every):
    table = pattern(1, 10_000, 1, ack=False).with_columns(admitted=pl.col("step") % every == 0)
    per_second = {
        name: replay(table, load_network(name))["delivered"].sum() / 100
        for name in ("testbed", "testbed-strict")
    }
    assert per_second["testbed"] == pytest.approx(100 / every, rel=0.02)
    assert 32 < per_second["testbed-strict"] < 49


def test_re_mote_has_the_default_settings_of_a_link():
    network, link = load_network("re-mote"), parse_serial_url("serial:///dev/ttyUSB0")
    assert (network.baud, network.retries, network.receivers) == (link.baud, link.retries, "shared")
