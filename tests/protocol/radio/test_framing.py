import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gotl_protocol.radio import bridge
from gotl_protocol.radio.framing import MAX_MESSAGE_BYTES, Deframer, enframe

seeded = settings(derandomize=True, deadline=None, database=None)
awkward = st.lists(st.sampled_from(b"~}^]\0a"), min_size=1, max_size=MAX_MESSAGE_BYTES).map(bytes)
messages = awkward | st.binary(min_size=1, max_size=MAX_MESSAGE_BYTES)


@seeded
@given(st.lists(st.tuples(st.binary(max_size=300), messages), max_size=4), st.integers(1, 300))
def test_messages_survive_any_noise_between_them_and_any_cutting(parts, chunk):
    stream = b"".join(noise + enframe(message) for noise, message in parts)
    deframer = Deframer()
    found = [m for at in range(0, len(stream), chunk) for m in deframer.feed(stream[at : at + chunk])]
    assert found == [message for _, message in parts]


def test_no_single_flip_drop_or_stray_zero_changes_a_message():
    message = b"\x03a~sample}with\0everything"
    wire = enframe(message)
    for at, byte in enumerate(wire):
        for damage in [b"", bytes([0, byte]), *(bytes([byte ^ 1 << bit]) for bit in range(8))]:
            found = Deframer().feed(wire[:at] + damage + wire[at + 1 :] + enframe(b"next"))
            assert found in ([b"next"], [message, b"next"])


def test_an_endless_run_takes_no_memory():
    deframer = Deframer()
    tracemalloc.start()
    for _ in range(1000):
        deframer.feed(b"x" * 4096)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000
    assert deframer.feed(enframe(b"ok")) == [b"ok"]
    assert deframer.errors == 1


def test_what_is_too_long_is_refused():
    with pytest.raises(ValueError, match="128"):
        enframe(bytes(129))
    with pytest.raises(ValueError, match="117"):
        bridge.encode(bridge.Send(0, 0, bytes(117)))


@seeded
@given(st.sampled_from([0, 1, 2, 3, 4, 0x81, 0x82, 0x83, 0x84, 0x85]), st.binary(max_size=127))
def test_any_bytes_decode_to_nothing_or_to_a_message_that_encodes(code, rest):
    message = bridge.decode(bytes([code]) + rest)
    assert message is None or bridge.decode(bridge.encode(message)) == message
