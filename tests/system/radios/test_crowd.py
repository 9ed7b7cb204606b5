"""Many gateways on the shipped radio, on virtual time."""

from support.radio_worlds import crowd_before_receiver


def test_twenty_gateways_are_live_within_3_s_of_their_receivers_start_and_restart():
    assert max(crowd_before_receiver(gateways=20)) < 3000
