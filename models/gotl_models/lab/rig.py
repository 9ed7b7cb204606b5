"""Real gotl processes in a temporary folder, all gone again when the `with` block ends, however it ends.

with LabRig() as rig:
    rig.radio("testbed", loops=1)
    rig.receiver()
    rig.sensor(1, "--policy", "all")
    rig.wait_until_up()
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from gotl.client.status import fetch_status
from gotl.runtime.files import write_atomic
from gotl_protocol.errors import GotlError
from gotl_protocol.wire.keys import SECRET_BYTES, format_key

_START_S = 60.0
_STOP_S = 3.0
_PR_SET_PDEATHSIG = 1
_ENDING_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


def with_prctl(option: int, value: int) -> list[str]:
    """The start of a command that runs the rest with this setting. A `preexec_fn` could deadlock beside threads."""
    setting = f"ctypes.CDLL(None).prctl({option}, {value}, 0, 0, 0)"
    code = f"import ctypes, os, sys; {setting}; os.execvp(sys.argv[1], sys.argv[1:])"
    return [sys.executable, "-I", "-S", "-c", code]


def when_orphaned(number: signal.Signals) -> list[str]:
    """The start of a command to which the kernel sends this signal, even if we are killed outright."""
    return with_prctl(_PR_SET_PDEATHSIG, int(number))


class LabRig:
    def __init__(self) -> None:
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        """By name: "radio", "receiver", "sensor1" and so on."""
        self.sensor_sockets: dict[int, Path] = {}
        self._links: dict[str, Any] = {}

    def __enter__(self) -> Self:
        # A closed terminal must unwind the block too.
        self._on_hangup = signal.signal(signal.SIGHUP, lambda number, _: sys.exit(128 + number))
        # A socket's path is at most 107 bytes.
        short = len(os.fsencode(tempfile.gettempdir())) < 70
        self.folder = Path(tempfile.mkdtemp(prefix="gotl-demo-", dir=None if short else "/tmp"))
        self.receiver_socket = self.folder / "receiver.sock"
        self.key_file = self.folder / "key"
        write_atomic(self.key_file, format_key(os.urandom(SECRET_BYTES)).encode(), 0o600)
        return self

    def __exit__(self, *_: object) -> None:
        # A second Ctrl-C waits until this is done.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING_SIGNALS)
        try:
            self.stop(*self.processes)
        finally:
            shutil.rmtree(self.folder)
            signal.signal(signal.SIGHUP, self._on_hangup)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def start(self, name: str, *words: object) -> subprocess.Popen[bytes]:
        """Run any gotl command, with its output in `folder`/NAME.out and its log in NAME.log."""
        with (self.folder / f"{name}.out").open("wb") as out, (self.folder / f"{name}.log").open("wb") as log:
            self.processes[name] = subprocess.Popen(
                [*when_orphaned(signal.SIGTERM), sys.executable, "-P", "-m", "gotl", *map(str, words)],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=log,
                # Ctrl-C reaches only us.
                process_group=0,
            )
        return self.processes[name]

    def stop(self, *names: str) -> None:
        processes = [self.processes.pop(name) for name in reversed(names)]
        for process in processes:
            process.terminate()
        deadline_s = time.monotonic() + _STOP_S
        for process in processes:
            try:
                process.wait(max(0.0, deadline_s - time.monotonic()))
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def radio(self, network: str | Path, loops: int, *words: object) -> None:
        """Start the emulated channel for loops 1 to `loops`. It comes first: the daemons need its ports."""
        self.start("radio", "radio", "--network", network, "--loops", loops, "--json", *words)
        out = self.folder / "radio.out"
        self.wait_for(lambda: b"\n" in out.read_bytes(), "the radio to start")
        self._links = json.loads(out.read_bytes().splitlines()[0])

    def receiver_url(self) -> str:
        return str(self._links["receiver"])

    def sensor_url(self, loop: int) -> str:
        return str(self._links["sensors"][str(loop)])

    def receiver(self, *words: object) -> None:
        self._daemon("receiver", self.receiver_socket, self.receiver_url(), "receiver", *words)

    def sensor(self, loop: int, *words: object) -> None:
        path = self.sensor_sockets[loop] = self.folder / f"sensor{loop}.sock"
        self._daemon(f"sensor{loop}", path, self.sensor_url(loop), "sensor", "--loop", loop, *words)

    def wait_until_up(self) -> None:
        """Wait until every sensor has its session with the receiver."""
        for loop, path in self.sensor_sockets.items():
            self.wait_for(path.exists, f"sensor {loop} to start")
        self.wait_for(
            lambda: all(self.status(loop)["state"] == "up" for loop in self.sensor_sockets),
            "the sensors to reach the receiver over this network",
        )

    def status(self, loop: int) -> dict[str, Any]:
        """The loop's part of its sensor's status."""
        status: dict[str, Any] = fetch_status(self.sensor_sockets[loop], _START_S)["loops"][0]
        return status

    def wait_for(self, condition: Callable[[], object], what: str) -> None:
        deadline_s = time.monotonic() + _START_S
        while not condition():
            self.check()
            if time.monotonic() > deadline_s:
                raise GotlError(f"waited {_START_S:.0f} s for {what}")
            time.sleep(0.05)

    def check(self) -> None:
        """Raise, with its last words, if a process has ended."""
        for name, process in self.processes.items():
            if process.poll() is not None:
                log = (self.folder / f"{name}.log").read_text(errors="replace").splitlines() or ["no message"]
                raise GotlError(
                    f"{name} ended with code {process.returncode}: {log[-1].removeprefix('gotl: ')}"
                )

    def _daemon(self, name: str, path: Path, link: str, *words: object) -> None:
        self.start(name, *words, "--socket", path, "--link", link, "--key-file", self.key_file)
