import subprocess
from pathlib import Path

import pytest

from gotl_protocol.radio import bridge
from gotl_protocol.radio.framing import Deframer, enframe
from support.programs import need


def make(tmp_path_factory, target):
    build = tmp_path_factory.mktemp("firmware")
    source = Path(__file__).parents[2] / "firmware"
    command = [need("make", "apt install make"), "-C", source, f"BUILD={build}", build / target]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return build / target


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    """bridge.bin, with bridge.elf beside it."""
    need("arm-none-eabi-gcc", "apt install gcc-arm-none-eabi libnewlib-arm-none-eabi")
    return make(tmp_path_factory, "bridge.bin")


@pytest.fixture(scope="session")
def host_program(tmp_path_factory):
    need("cc", "apt install gcc")
    return make(tmp_path_factory, "bridge-host")


class Board:
    """The C core under sanitizers, on the scripted board of fake_board.c."""

    def __init__(self, program):
        pipe = subprocess.PIPE
        # The core has no heap, and the leak check needs ptrace, which containers often forbid.
        environment = {"ASAN_OPTIONS": "detect_leaks=0"}
        self.process = subprocess.Popen([program], stdin=pipe, stdout=pipe, text=True, env=environment)
        self.events = []
        self._read_answer()

    def _read_answer(self):
        while (line := self.process.stdout.readline()) != ".\n":
            assert line, "the core crashed"
            event, at_us, value = line.split()
            self.events.append((event, int(at_us), value))

    def do(self, command, argument=""):
        argument = argument.hex() if isinstance(argument, bytes) else argument
        print(command, argument, file=self.process.stdin, flush=True)
        self._read_answer()

    def tell(self, *messages, run_us=0):
        self.do("serial", b"".join(enframe(bridge.encode(message)) for message in messages))
        self.do("run", run_us)

    def take(self, name):
        """Remove the events of one kind and return their times and values."""
        taken = [(at_us, value) for event, at_us, value in self.events if event == name]
        self.events = [entry for entry in self.events if entry[0] != name]
        return taken

    def answers(self):
        deframer = Deframer()
        messages = deframer.feed(bytes.fromhex("".join(value for _, value in self.take("serial"))))
        assert deframer.errors == 0
        return [bridge.decode(message) for message in messages]

    def counters(self):
        self.tell(bridge.Poll(0))
        counters = bridge.unpack_counters(self.answers()[-1].counters)
        return {name: count for name, count in counters.items() if count}


@pytest.fixture
def boot(host_program):
    boards = []

    def boot():
        boards.append(Board(host_program))
        return boards[-1]

    yield boot
    for board in boards:
        board.process.communicate()
        assert board.process.returncode == 0
