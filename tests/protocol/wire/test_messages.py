import zlib

import pytest

from gotl_protocol.wire.frames import BadFrame
from gotl_protocol.wire.messages import deflated, inflated


def test_a_definition_shrinks_to_a_third_and_comes_back():
    message = (
        b'{"d":{"loop":17,"run":1934561287,"x":true,"grids":[[1,28.0,100.0,false]],"form":[-1]},"s":0}\n\x07'
    )
    assert len(deflated(message)) < len(message) / 3
    assert inflated(deflated(message)) == message


@pytest.mark.parametrize("size", [4096, 4097])
def test_a_long_message_comes_back(size):
    assert inflated(deflated(b"{" * size)) == b"{" * size


@pytest.mark.parametrize("body", [b"", b"\xff\xff", zlib.compress(bytes(10**6), wbits=-12)])
def test_a_broken_or_swollen_message_is_refused(body):
    with pytest.raises(BadFrame):
        inflated(b"\0" + body)
