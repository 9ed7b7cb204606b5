"""Hosts in network namespaces, joined through a router that has the slow line.

    gateway 1 ─┐
    gateway 2 ─┴─ router ═ line ═ centre

The namespaces have no names and no route to the machine's own network. The kernel removes each with its last
descriptor, socket and process, so none is left behind however this process ends.
"""

import ctypes
import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gotl_models.lab.tunnel import Tunnel, open_tun
from gotl_models.network.ip_spec import IpNetwork
from gotl_protocol.errors import GotlError

_CLONE_NEWNET = 0x40000000
_PACKAGE_OF = {"ip": "iproute2", "tc": "iproute2", "nft": "nftables"}
_NAT_TIMEOUT_S = 30  # as short as those of mobile carriers
# With one address at both ends a veth needs no ARP, which would be queued and lost with the rest.
# With one segment to a packet, the counters and the loss see TCP as a real line would.
_VETH = "address 02:00:00:00:00:01 gso_max_segs 1"
_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class Bottleneck:
    rate: float | IpNetwork | None = None
    """Of the uplink: kbit/s through the kernel's tbf, a schedule or trace, or no limit."""
    delay_ms: float = 0.0
    loss: float = 0.0
    """The delay and the loss are for each way."""
    nat: bool = False


@dataclass(frozen=True)
class WireBytes:
    """IP bytes that were sent each way, lost ones too, and those that reached the centre from each gateway."""

    up: int
    down: int
    arrived: tuple[int, ...]

    def __sub__(self, earlier: "WireBytes") -> "WireBytes":
        arrived = tuple(a - b for a, b in zip(self.arrived, earlier.arrived, strict=True))
        return WireBytes(self.up - earlier.up, self.down - earlier.down, arrived)


class Namespace:
    def __init__(self, stack: ExitStack, subnet: int) -> None:
        self.subnet = f"10.77.{subnet}"
        self.address = f"{self.subnet}.2"
        with _returning():
            if _libc.unshare(_CLONE_NEWNET):
                why = os.strerror(ctypes.get_errno())
                raise GotlError(f"this makes network namespaces, which needs root ({why}); run it with sudo")
            self._descriptor = _this_namespace()
        stack.callback(os.close, self._descriptor)
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Sockets, threads and processes that this thread makes in the block belong to this host for good."""
        with _returning():
            _enter(self._descriptor)
            yield

    def run(self, program: str, *words: str, script: str = "") -> str:
        with self.entered():
            done = subprocess.run([_find(program), *words], input=script, capture_output=True, text=True)
        if done.returncode:
            raise GotlError(f"{program} could not set up the test network: {done.stderr.strip()}")
        return done.stdout

    def ip(self, *commands: str) -> None:
        self.run("ip", "-batch", "-", script="\n".join(commands) + "\n")

    def sysctl(self, name: str, value: int) -> None:
        with self.entered():
            Path("/proc/sys/net", name).write_text(str(value))


class LabNetwork(ExitStack):
    """Within the block this thread is at the centre, so nothing that it starts can reach a real network."""

    def __init__(self, line: Bottleneck, gateways: int = 1) -> None:
        super().__init__()
        self._line, self._count = line, gateways

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.centre, self._router = Namespace(stack, 0), Namespace(stack, 0)
            self.gateways = [Namespace(stack, number) for number in range(1, self._count + 1)]
            self.gateway = self.gateways[0]
            stack.enter_context(self.centre.entered())
            self._join(stack)
            self._filter()
            self.push(stack.pop_all())
        return self

    def traffic(self) -> WireBytes:
        """So far, by the kernel's counters."""
        counted = {
            item["counter"]["name"]: item["counter"]["bytes"]
            for host in (self._router, self.centre)
            for item in json.loads(host.run("nft", "--json", "list", "counters"))["nftables"]
            if "counter" in item
        }
        arrived = tuple(counted[f"from{number}"] for number in range(self._count))
        return WireBytes(counted["up"], counted["down"], arrived)

    def start_clock(self) -> None:
        """A rate that changes does so from now. Until then the line has room, so that peers can connect."""
        if self._tunnel:
            self._tunnel.start_clock()

    def use_tcp(self, congestion_control: str) -> None:
        """For new connections, whatever this machine's default is."""
        for host in (self.centre, *self.gateways):
            host.ip(f"route replace default via {host.subnet}.1 congctl {congestion_control}")

    def renumber(self, host: Namespace) -> None:
        """Take a gateway's address away and give it another, as a carrier does."""
        old, host.address = host.address, f"{host.subnet}.{int(host.address.rpartition('.')[2]) + 1}"
        host.ip(f"address delete {old}/24 dev wan", *_addressing(host))

    def _join(self, stack: ExitStack) -> None:
        line, router, self._tunnel = self._line, self._router, None
        ports = {f"lan{number}": host for number, host in enumerate(self.gateways)}
        veths = dict(ports)
        ports["line"] = self.centre
        changing = line.rate if isinstance(line.rate, IpNetwork) else None
        if line.delay_ms or changing:
            with router.entered():
                near = stack.enter_context(open_tun("line"))
            far = stack.enter_context(open_tun("wan"))
            self._tunnel = stack.enter_context(Tunnel(near, far, line.delay_ms, changing))
        else:
            veths["line"] = self.centre
        router.ip(
            *(
                f"link add {n} {_VETH} type veth peer name wan {_VETH} netns {h.path}"
                for n, h in veths.items()
            ),
            *(
                step
                for n, h in ports.items()
                for step in (*_raising(n), f"address add {h.subnet}.1/24 dev {n}")
            ),
        )
        router.sysctl("ipv4/ip_forward", 1)
        for host in ports.values():
            host.ip("link set lo up", *_raising("wan"), *_addressing(host))
        if line.rate and not changing:
            shaper = f"qdisc add dev line root tbf rate {line.rate}kbit burst 1600 limit 16000"
            router.run("tc", *shaper.split())

    def _filter(self) -> None:
        lose = f"numgen random mod 10000 < {round(10_000 * self._line.loss)} drop" if self._line.loss else ""
        nat = 'chain nat { type nat hook postrouting priority 100; oifname "line" masquerade; }'
        router = f"""table ip lab {{
            counter up {{ }}
            counter down {{ }}
            chain crossing {{
                type filter hook prerouting priority 0
                iifname != "line" counter name "up" accept
                counter name "down" {lose}
            }}
            {nat if self._line.nat else ""}
        }}\n"""
        self._router.run("nft", "-f", "-", script=router)
        if self._line.nat:
            for name in ("udp_timeout", "udp_timeout_stream"):
                self._router.sysctl(f"netfilter/nf_conntrack_{name}", _NAT_TIMEOUT_S)
        # The uplink's losses come after the line, so that they take their share of it.
        rules = ["add table ip lab", "add chain ip lab arriving { type filter hook prerouting priority 0; }"]
        rules.append(f'add rule ip lab arriving iifname "wan" {lose or "continue"}')
        for number, host in enumerate(self.gateways):
            rules.append(f"add counter ip lab from{number}")
            rules.append(f'add rule ip lab arriving ip saddr {host.subnet}.0/24 counter name "from{number}"')
        self.centre.run("nft", "-f", "-", script="\n".join(rules) + "\n")


def check_machine() -> None:
    """Raise, with what to do about it, unless a `LabNetwork` can be made here."""
    for program in _PACKAGE_OF:
        _find(program)
    with LabNetwork(Bottleneck(1000, delay_ms=1)):
        pass


def _raising(device: str) -> list[str]:
    return [f"link set {device} addrgenmode none arp off", f"link set {device} up"]


def _addressing(host: Namespace) -> list[str]:
    return [f"address add {host.address}/24 dev wan", f"route add default via {host.subnet}.1"]


def _find(program: str) -> str:
    path = shutil.which(program, path=os.environ.get("PATH", "") + ":/usr/sbin:/sbin")
    if path is None:
        raise GotlError(f"this needs {program}; install it, as with: apt install {_PACKAGE_OF[program]}")
    return path


def _this_namespace() -> int:
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def _enter(descriptor: int) -> None:
    if _libc.setns(descriptor, _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "could not enter a network namespace")


@contextmanager
def _returning() -> Iterator[None]:
    """Go back to the present namespace afterwards, if the block has left it."""
    home = _this_namespace()
    try:
        yield
    finally:
        if not os.path.samestat(os.fstat(home), Path("/proc/thread-self/ns/net").stat()):
            _enter(home)
        os.close(home)
