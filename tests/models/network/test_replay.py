import polars as pl
import pytest

from gotl_models.network.replay import OUTCOME, replay
from gotl_models.network.score import score_network
from gotl_models.network.sends import sends_of
from gotl_models.network.spec import load_network
from gotl_protocol.errors import GotlError
from support.admit_patterns import pattern, patterns

STANDARD = load_network("ieee802154")
TESTBED = load_network("testbed")


def test_only_outcomes_change_and_only_sent_frames_have_them():
    table = pattern(2, 1000).with_columns(ack_requested=pl.col("ack_requested") & (pl.col("step") % 5 == 0))
    replayed = replay(table, TESTBED)
    assert replayed.drop(OUTCOME).equals(table.drop(OUTCOME))
    assert replayed.schema == table.schema
    assert replayed.filter("delivered")["admitted"].all()
    assert replayed["delivered"].equals(replayed["delay_steps"].is_not_null())
    assert set(replayed.drop_nulls("rtt_ms")["step"] % 5) == {0}


def test_the_seed_decides():
    table = pattern(3, 500)
    assert replay(table, TESTBED, 1).equals(replay(table, TESTBED, 1))
    assert not replay(table, TESTBED, 1).equals(replay(table, TESTBED, 2))


@pytest.mark.parametrize(("step_ms", "expected"), [(10, 3), (100, 1)])
def test_delay_is_counted_in_the_loops_own_steps(step_ms, expected):
    table = pattern(1, 200, 0.5).with_columns(time_ms=1.8e12 + step_ms * pl.col("step"))
    replayed = replay(table, STANDARD.changed(delay_ms=21))
    assert replayed["delay_steps"].median() == expected


def test_loops_compete_only_within_a_run_and_at_the_same_time():
    together = pattern(2, 1000, 0.4)
    apart = together.with_columns(run=pl.col("loop").cast(pl.String))
    in_turn = together.with_columns(pl.col("time_ms") + 20_000 * pl.col("loop"))
    shares = [replay(t, TESTBED).filter("admitted")["delivered"].mean() for t in (together, apart, in_turn)]
    assert shares[0] < 0.85 < min(shares[1:])


def test_a_daemons_frames_are_those_with_a_size():
    table = pattern(1, 300, 0.5).with_columns(admitted=pl.col("step") % 2 == 0)
    assert replay(table, STANDARD)["delivered"].equals(table["frame_bytes"].is_not_null())


def test_a_bare_admit_pattern_is_enough():
    table = pattern(1, 300, 0.5).with_columns(pl.col("frame_bytes", "ack_requested").shift(300))
    assert replay(table, STANDARD)["rtt_ms"].is_not_null().equals(table["admitted"])
    assert not replay(pattern(1, 300, 0), STANDARD)["delivered"].any()


def test_too_many_loops_or_no_clock_are_refused():
    with pytest.raises(GotlError, match="'run' has more than 64 loops"):
        replay(pattern(65, 10, 0.5), STANDARD)
    with pytest.raises(GotlError, match="time_ms does not advance"):
        replay(pattern(1, 10, 0.5).with_columns(time_ms=0.0), STANDARD)


def test_the_score_tells_the_right_network_from_wrong_ones():
    recorded = replay(patterns((1, 2, 3, 4, 5) * 2, 5000), TESTBED, seed=1)
    right = score_network(TESTBED, recorded)
    assert len(right.cells) > 20
    assert right.close
    assert right.delivery_error < 0.025
    assert score_network(TESTBED.changed(loss=0.2), recorded).delivery_error > 0.1
    assert score_network(TESTBED.changed(delay_ms=10), recorded).rtt_error == pytest.approx(
        20 / 15.7, rel=0.1
    )
    assert not score_network(TESTBED.changed(loss=1), recorded).close


@pytest.mark.parametrize(
    ("reason", "model", "blind"),
    [
        (None, None, True),
        ("policy", "random,share=0.3", True),
        ("max_rate", "all", False),
        ("policy", None, False),
    ],
)
def test_admission_is_blind_unless_the_table_names_something_that_reacts(reason, model, blind):
    table = pattern(1, 50).with_columns(reason=pl.lit(reason, pl.String), model=pl.lit(model, pl.String))
    assert sends_of(table, 0.1, 0).open_loop is blind
