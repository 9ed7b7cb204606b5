"""A private Mosquitto on a loopback port."""

import getpass
import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path
from typing import Self

from gotl_models.lab.process import free_port
from gotl_models.lab.rig import when_orphaned
from gotl_protocol.errors import GotlError

_START_S = 30.0


class Mosquitto:
    def __init__(self, folder: Path, settings: str = "allow_anonymous true") -> None:
        program = shutil.which("mosquitto", path=os.environ.get("PATH", "") + ":/usr/sbin:/usr/local/sbin")
        if program is None:
            raise GotlError("this needs the Mosquitto broker; install it, as with: apt install mosquitto")
        self.port = free_port(socket.SOCK_STREAM)
        self.url = f"mqtt://127.0.0.1:{self.port}"
        self.settings = settings
        self.log_file = folder / "mosquitto.log"
        self._config = folder / "mosquitto.conf"
        self._command = [program, "-c", str(self._config)]

    def start(self) -> Self:
        # Started by root, it would otherwise become a user that cannot read the folder.
        self._config.write_text(
            f"user {getpass.getuser()}\nlistener {self.port} 127.0.0.1\n{self.settings}\n"
        )
        with self.log_file.open("ab") as log:
            self.process = subprocess.Popen(
                [*when_orphaned(signal.SIGKILL), *self._command],
                stdout=log,
                stderr=log,
                process_group=0,
            )
        deadline_s = time.monotonic() + _START_S
        while self.process.poll() is None and time.monotonic() < deadline_s:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return self
            time.sleep(0.02)
        self.kill()
        raise GotlError(f"Mosquitto did not start: {self.log_file.read_text()[-300:]}")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.kill()
