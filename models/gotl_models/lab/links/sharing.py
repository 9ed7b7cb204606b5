"""Who gets the line: gotl beside a bulk TCP upload, and beside another gateway."""

import asyncio
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict

from gotl_models.lab.links.control import ControlScore, Work, drive, gotl_cores, through_gotl
from gotl_models.lab.links.sections import BenchSetup, Measured
from gotl_models.lab.namespaces import Bottleneck, LabNetwork, Namespace

_LINE = Bottleneck(128, delay_ms=12)
_LOOPS = 40  # on each gateway: enough to fill the line alone
_COLUMNS = {
    "beside": "gotl beside",
    "gotl_kbit_s": "gotl (kbit/s)",
    "other_kbit_s": "The other (kbit/s)",
    "of_equal_share": "gotl, of an equal share",
    "mse": "Median MSE",
    "age_p95_ms": "Age, 95% (ms)",
}


async def run(bench: BenchSetup) -> list[Measured]:
    # With a = 1, since no unstable plant outlasts the second of queue that TCP keeps standing.
    one, two = (Work(_LINE, count * _LOOPS, bench.seconds, bench.seed, a=1.0) for count in (1, 2))
    scores = await asyncio.gather(
        bench.trials.run(gotl_cores(one.loops), beside_tcp, one),
        bench.trials.run(gotl_cores(two.loops), beside_gotl, two),
    )
    rows = []
    for beside, score in zip(("A TCP upload (cubic)", "A second gateway"), scores, strict=True):
        ours, other = score.arrived_kbit_s
        shares = {"gotl_kbit_s": ours, "other_kbit_s": other, "of_equal_share": 2 * ours / (ours + other)}
        rows.append({"beside": beside} | shares | asdict(score))
    return [Measured("sharing", "live", f"Sharing {_LINE.rate} kbit/s", _COLUMNS, rows)]


def beside_gotl(work: Work) -> ControlScore:
    with LabNetwork(work.line, gateways=2) as network, through_gotl(network, network.gateways) as carrier:
        return drive(work, network, carrier)


def beside_tcp(work: Work) -> ControlScore:
    with (
        LabNetwork(work.line, gateways=2) as network,
        through_gotl(network, network.gateways[:1]) as carrier,
        _upload(network, network.gateways[1]),
    ):
        return drive(work, network, carrier)


@contextmanager
def _upload(network: LabNetwork, host: Namespace) -> Iterator[None]:
    def send() -> None:
        with suppress(OSError):  # how the upload ends
            while True:
                sender.sendall(bytes(2**16))

    def discard() -> None:
        with suppress(OSError):
            while receiver.recv(2**16):
                pass

    network.use_tcp("cubic")
    with ExitStack() as stack:
        server = stack.enter_context(socket.create_server((network.centre.address, 0)))
        with host.entered():
            sender = stack.enter_context(socket.create_connection(server.getsockname(), timeout=30))
        sender.settimeout(None)
        receiver = stack.enter_context(server.accept()[0])
        for end, work in ((sender, send), (receiver, discard)):
            thread = threading.Thread(target=work, daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(end.shutdown, socket.SHUT_RDWR)
        yield
