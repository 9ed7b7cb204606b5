"""Python and C against the same bytes."""

import random
import tomllib
from pathlib import Path

import pytest

from gotl_protocol.radio import bridge
from gotl_protocol.radio.framing import Deframer, enframe

VECTORS = tomllib.loads(Path(__file__).with_name("vectors.toml").read_text())


class PythonEnd:
    enframe = staticmethod(enframe)

    def deframe(self, wire):
        deframer = Deframer()
        return [message.hex() for message in deframer.feed(wire)], deframer.errors


class CEnd:
    def __init__(self, board):
        self.board = board

    def enframe(self, message):
        self.board.do("enframe", message)
        return bytes.fromhex(self.board.take("wire")[0][1])

    def deframe(self, wire):
        self.board.do("deframe", wire)
        return [message for _, message in self.board.take("message")], len(self.board.take("damaged"))


@pytest.fixture(params=["python", "c"])
def end(request):
    return PythonEnd() if request.param == "python" else CEnd(request.getfixturevalue("boot")())


def test_framing(end):
    for vector in VECTORS["framing"]:
        assert end.enframe(bytes.fromhex(vector["message"])).hex() == vector["wire"], vector["name"]
        assert end.deframe(bytes.fromhex(vector["wire"])) == ([vector["message"]], 0), vector["name"]


def test_damaged_streams(end):
    for vector in VECTORS["stream"]:
        found = end.deframe(bytes.fromhex(vector["wire"]))
        assert found == (vector["messages"], vector["errors"]), vector["name"]


def test_both_ends_read_random_damage_alike(boot):
    rng, c_end = random.Random(3), CEnd(boot())
    for _ in range(200):
        messages = [bytes(rng.choices(b"~}^]\0a", k=rng.randint(1, 128))) for _ in range(10)]
        wire = bytearray(b"".join(map(enframe, messages)))
        for _ in range(8):
            at = rng.randrange(len(wire))
            wire[at : at + rng.randrange(3)] = rng.choices(b"~}^]\0a", k=rng.randrange(3))
        assert c_end.deframe(bytes(wire)) == PythonEnd().deframe(bytes(wire))


def test_the_conversation_in_python():
    convert = {str: bytes.fromhex, dict: bridge.pack_counters}
    for turn in VECTORS["conversation"]:
        fields = {name: convert.get(type(value), int)(value) for name, value in turn["fields"].items()}
        if turn["type"] == "Info":
            fields["firmware"] = b""
        message = getattr(bridge, turn["type"])(**fields)
        assert bridge.encode(message).hex() == turn["message"]
        assert bridge.decode(bytes.fromhex(turn["message"])) == message


def test_the_conversation_in_c(boot):
    board = boot()
    [notice] = board.answers()
    for turn in VECTORS["conversation"]:
        message = bytes.fromhex(turn["message"])
        if issubclass(getattr(bridge, turn["type"]), bridge.HostMessage):
            board.do("serial", enframe(message))
            continue
        if "air" in turn:
            board.do("air", turn["air"])
        board.do("run", 10_000)
        tail = notice.firmware if turn["type"] == "Info" else b""
        assert [wire for _, wire in board.take("serial")] == [enframe(message + tail).hex()]
