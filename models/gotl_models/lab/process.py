"""What the kernel knows of a process, and starting the daemons that are measured."""

import socket
import time
from pathlib import Path

from gotl_models.lab.rig import LabRig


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
    with socket.socket(socket.AF_INET, kind) as probe:
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
        return port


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
