"""What the kernel knows of a process, and starting the daemons that are measured."""

import itertools
import random
import socket
import time
from contextlib import suppress
from pathlib import Path

from gotl_models.lab.rig import LabRig
from gotl_protocol.errors import GotlError

# Below the kernel's own choices, one of which another socket could get before a daemon starts or restarts.
_PORTS = range(20_000, 32_768)
_ports = itertools.cycle(random.sample(_PORTS, len(_PORTS)))


def cpu_s(pid: int) -> float:
    """Of all threads that are alive, to the nanosecond."""
    return (
        sum(int(file.read_text().split()[0]) for file in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9
    )


def resident_mb(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmRSS:")[2].split()[0]) * 1024 / 1e6


def descriptors(pid: int) -> int:
    return len(list(Path(f"/proc/{pid}/fd").iterdir()))


def free_port(kind: socket.SocketKind = socket.SOCK_DGRAM) -> int:
    """Of loopback, and not one of those that this process was given lately."""
    for port in itertools.islice(_ports, len(_PORTS)):
        with socket.socket(socket.AF_INET, kind) as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise GotlError(f"no port from {_PORTS[0]} to {_PORTS[-1]} is free")


def udp_url(port: int) -> str:
    return f"udp://127.0.0.1:{port}"


class LabDaemon:
    """One daemon of a rig, which can be killed and started again with the same options."""

    def __init__(self, rig: LabRig, name: str, role: str, link: str, *words: object) -> None:
        self.socket = rig.folder / f"{name}.sock"
        self.name = name
        self._rig = rig
        self._words = (role, "--socket", self.socket, "--link", link, "--key-file", rig.key_file, *words)
        self.start()

    def start(self) -> None:
        """Returns within a few milliseconds of the daemon being ready."""
        self.process = self._rig.start(self.name, *self._words)
        while not self.socket.exists():
            self._rig.check()
            time.sleep(0.004)

    def kill(self) -> None:
        self.process.kill()
        self.stop()
        self.socket.unlink(missing_ok=True)

    def stop(self) -> None:
        self._rig.stop(self.name)
