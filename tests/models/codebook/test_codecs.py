import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gotl.runtime.codecs import load_codec
from gotl_protocol.codecs.floats import CodecError
from gotl_protocol.codecs.log import level_of, value_of
from gotl_protocol.codecs.symbols import Encoders, SymbolCodec
from gotl_protocol.errors import GotlError
from support.endpoints import World

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
HEAD_BITS = 9  # of a record: its loop, step and age


def symbol_codec(*tables):
    return SymbolCodec(Encoders(format=1, symbols=[max(t) + 1 for t in tables], encoders=list(tables)))


def cross(codec, values):
    """What arrives of `values`, and the bits of their record, once the far end knows the loop."""
    world = World()
    world.restart_hub(codec=codec.name)
    gateway = world.connected(loops=[1], codec=codec.name, settings={"codec": codec})
    for x in (*[[1] * len(values)] * 2, values):
        step = gateway.offer(x=x)["step"]
        world.run(50)
        world.run_until(lambda step=step: step in world.hub.steps())
    return world.hub.values()[-1], gateway.endpoint.intake.sources[1].loop.bits


@seeded
@given(st.integers(1, 300), st.lists(st.integers(0, 299), min_size=1, max_size=60))
def test_symbols_arrive_as_small_integers(symbols, observations):
    codec = symbol_codec([observation % symbols for observation in range(300)])
    arrived, bits = cross(codec, list(map(float, observations)))
    assert arrived == [observation % symbols for observation in observations]
    assert bits <= HEAD_BITS + len(observations) * (9 + symbols.bit_length())


def test_a_table_for_each_agent_takes_pairs():
    codec = symbol_codec([1, 0], [0, 2, 1])
    assert codec.apply([2, 1, 1, 0]) == [2, 2, 1, 1]
    for values, message in (
        ([1], "agent, observation"),
        ([3, 0], "agents 1 to 2"),
        ([1, 2], "observation 2"),
    ):
        with pytest.raises(CodecError, match=message):
            codec.apply(values)


@pytest.mark.parametrize("observation", [0, -1, 1.5, 3, 1e300])
def test_what_is_no_observation_is_refused(observation):
    with pytest.raises(CodecError, match="no observation"):
        symbol_codec([-1, 0, 1]).apply([observation])


def test_one_changed_entry_changes_the_name():
    assert symbol_codec([0, 1, 1]).name == symbol_codec([0, 1, 1]).name != symbol_codec([0, 1, 0]).name


@pytest.mark.parametrize("codec", [symbol_codec([0, 0, 1]), load_codec("log11")])
def test_a_sample_longer_than_a_frame_arrives_whole(codec):
    values = [2] * 3000
    assert cross(codec, values)[0] == list(codec.apply(values))


@seeded
@given(st.integers(8, 16), st.lists(st.floats(-1e18, 1e18), min_size=1, max_size=48))
def test_the_wire_carries_what_the_simulator_rounds_to(bits, values):
    codec, rounded = load_codec(f"log{bits}"), [value_of(level_of(each, bits), bits) for each in values]
    assert cross(codec, values) == (rounded, HEAD_BITS + len(values) * bits)


@pytest.mark.parametrize(
    ("name", "decades", "error"),
    [("log8", 3, 0.22), ("log12", 3, 0.012), ("log12", 9, 0.03), ("log12", 18, 0.06), ("log16", 18, 0.004)],
)
def test_the_error_is_relative_whatever_the_neighbours(name, decades, error):
    codec = load_codec(name)
    for i in range(-2000, 2001):
        value = -(10 ** (decades * i / 2000))
        huge, got, zero = codec.apply([1e18, value, 0.0])
        assert abs(got / value - 1) < error and zero == 0 and huge > 5e17


def test_a_value_past_the_range_is_refused_not_clipped():
    with pytest.raises(CodecError, match="too large for log12"):
        load_codec("log12").apply([1e19])


def test_a_wrong_name_or_file_says_what_to_give(tmp_path):
    (tmp_path / "task.toml").write_text("size = 8")
    for spec, message in (("log4", "log8 to log16"), (tmp_path / "task.toml", "not a codebook")):
        with pytest.raises(GotlError, match=message):
            load_codec(str(spec))
