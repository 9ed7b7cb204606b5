"""Bytes that pin wire version 2. A change to both ends would pass every other test, and break deployed peers."""

import pytest

from gotl_protocol.admission.loop import Loop, take_sample
from gotl_protocol.session.dialer import Dialer
from gotl_protocol.session.events import Output
from gotl_protocol.session.greeter import Greeter
from gotl_protocol.session.samples import NUMBER
from gotl_protocol.session.source import Told, encode_message
from gotl_protocol.wire import frames
from gotl_protocol.wire.handshake import NO_SESSION, Hello, read_hello
from gotl_protocol.wire.keys import Keyring
from gotl_protocol.wire.messages import Terms, inflated, parse
from gotl_protocol.wire.reader import Reader, to_bytes
from gotl_protocol.wire.records import Writer, grid, put_exact, write_record
from support.endpoints import KEY, World


def counting(first):
    return lambda length: bytes(range(first, first + length))


@pytest.fixture
def shaken():
    dialer, out = Dialer(KEY, counting(1)), Output()
    greeter = Greeter(out, Keyring([KEY]), counting(65), lambda _: True, lambda _: None)
    (hello,) = dialer.hello(Hello(b"boot id!", NO_SESSION, 1000.0, 1200), (100, 800), 1000.0)
    greeter.on_hello(hello, None, 116, 5000.0)
    welcome = out.frames[0].data
    return hello, welcome, dialer.on_welcome(welcome, 0.0).channel, greeter.pending[0x4142].channel


def test_what_is_derived_from_a_key():
    assert KEY.id.hex() == "461c37ec"
    assert KEY.psk.hex() == ("d546e72a9c6b0a2b62b03af57ec136121dd86a94e6354f1519aa859e2dac4ad2")


def test_the_handshake(shaken):
    assert shaken[0].hex() == (
        "41020101461c37ec07a37cbc142093c8b755dc1b10e86cb426374ad16aa853ed0bdfc0b2b86d1c7c3c79181299fe000d"
        "16af87be4323a5b65286d477ad385c943ebf0965294592a1ab5282680938e8"
    )
    assert shaken[1].hex() == (
        "4202010164b101b1d0be5a8704bd078f9895001fc03e8e9f9522f188dd128d9846d4846675930f83f10bfd0f48ec7cce"
        "3cb8bffd2858cb1f42a9b21beca18aae949c2e03ef"
    )


def test_frames_of_a_session(shaken):
    _, _, sensor, receiver = shaken
    data = sensor.seal(70_000, True, 5000.25, [], b"records")
    assert data.hex() == ("5042417011214ea51105e2e4c56f1f72fcd23383ca12")
    assert receiver.open(data, 69_990, 5003.0)[:5] == (70_000, True, 5000.25, [], b"records")
    report = frames.report(70_000, 0b1101, 5003.0, 0.5)
    assert report.hex() == "000970110d0000002c4e02"
    assert receiver.seal(3, False, 1004.0, [report], b"").hex() == (
        "4842410300b00fddc4f6e3d42ae53257d9587a0a1d0adf22ff5b"
    )
    assert frames.nudge(data) == b"\x43" + data[-8:]


@pytest.mark.parametrize(
    ("number", "bits"),
    [
        (0, "100 100"),
        (5, "100 111 001"),
        (-5, "100 111 101"),
        (2.5, "101 101 0101 01001"),
        (2.0**-30, "110 0 01100011" + "0" * 23),
    ],
)
def test_the_short_forms_of_a_number(number, bits):
    writer = Writer()
    put_exact(writer, number)
    assert f"{writer.word:0{writer.bits}b}" == bits.replace(" ", "")
    assert repr(Reader(to_bytes(writer)).exact()) == repr(number)


def test_records():
    exact, rounded, writer = Loop(least_step=290), Loop(least_step=290), Writer()
    part = rounded.signal.components[0]
    part.tolerance, (part.grain, part.per), part.least, part.most = 0.1, grid(0.1), 1.8, 1.98
    take_sample(exact, [0.1 + 0.2], 1, 300, 10.0)
    take_sample(rounded, [2.5], 1, 300, 10.0)
    write_record(writer, exact, 0, 10.5)
    write_record(writer, rounded, 3, 10.5)
    # Index 0, step 12 of 16, two ticks old, a full float. Index 3, the same, four bits of level 14.
    bits = "1 0 00 1100 011 0" + "011 1 0100 1110"
    assert to_bytes(writer) == int(bits.replace(" ", ""), 2).to_bytes(3) + bytes.fromhex("3fd3333333333334")


def test_a_message():
    definition, told = {"loop": "a", "run": 7, "form": [["on", "level"], "", ""]}, Told()
    first = encode_message(told, definition, 0, [True, NUMBER], [5], None)
    assert (
        inflated(first)
        == b'{"d":{"loop":"a","run":7,"form":[["on","level"],"",""]},"s":0,"p":[[0,true]]}\n\x9c\x80'
    )
    assert (
        encode_message(told, definition, 1, [True, None], [], "app_gone")
        == b'{"s":1,"p":[[1,null]],"c":"app_gone"}\n'
    )


def test_what_a_later_version_adds_is_skipped():
    hello = Hello(b"boot id!", NO_SESSION, 1000.0, 1200, capabilities=0xFF)
    assert read_hello(hello.pack() + b"later") == hello
    world = World()
    gateway = world.connected(loops=[1])
    session = gateway.endpoint.session
    seal = session.channels[0].seal
    session.channels[0].seal = lambda seq, ask, at_ms, sections, records: seal(
        seq, ask, at_ms, [frames.section(99, b"later"), *sections], records
    )
    world.stream(gateway, 5)
    assert world.hub.steps() == [0, 1, 2, 3, 4] and not world.hub.bad
    assert parse(Terms, b'{"later":1,"refreshes":3}').refreshes == 3


def test_a_deflated_message():
    message = inflated(bytes.fromhex("0043b1d81066ad393e7b6bb900"))
    assert message == b'{"d":{"loop":1,"run":17,"x":true,"form":[-1]},"s":0}\n'
