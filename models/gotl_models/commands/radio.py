"""`gotl radio`."""

import json
import signal
import statistics
import sys
from contextlib import suppress
from typing import Annotated

import typer

from gotl_models.network.channel import MAX_LOOPS
from gotl_models.network.emulator import Air
from gotl_models.network.ip_emulator import Route
from gotl_models.network.ip_spec import IpNetwork
from gotl_models.network.ports import Ports
from gotl_models.network.spec import Network, load_network
from gotl_protocol.errors import GotlError


def radio(
    network: Annotated[
        str, typer.Option(metavar="NAME|FILE.toml", help="A shipped radio or IP link, or a file.")
    ] = "testbed",
    loops: Annotated[int, typer.Option(min=1, max=MAX_LOOPS, help="How many sensors get a radio.")] = 3,
    udp: Annotated[bool, typer.Option("--udp", help="Offer UDP ports on 127.0.0.1, not ptys.")] = False,
    receiver_per_loop: Annotated[
        bool, typer.Option("--receiver-per-loop", help="Offer each loop's receiver daemon its own link.")
    ] = False,
    seed: Annotated[int, typer.Option(help="Seed of the channel's random draws.")] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print the links as one line of JSON.")] = False,
) -> None:
    """Emulate a radio channel or an IP link in real time, and print a --link URL for each daemon.

    The network's `receivers` key says whether the channel has a receiver radio for each loop or one for
    all; one receiver daemon can serve either. An IP link is always offered as UDP ports.
    SIGHUP reads the network again. Ctrl-C or SIGTERM stops.
    """
    first = load_network(network)
    air = Route(first, seed) if isinstance(first, IpNetwork) else Air(first, seed)

    def reread() -> None:
        try:
            changed = load_network(network)
            if isinstance(air, Route) and isinstance(changed, IpNetwork):
                air.change(changed, ports.now_ms())
            elif isinstance(air, Air) and isinstance(changed, Network):
                air.change(changed)
            else:
                raise GotlError(f"{network} is now of another kind; start gotl radio again to use it")
        except (GotlError, OSError) as error:
            print(f"gotl: {error} (the network stays as it was)", file=sys.stderr)
        else:
            print(f"Read {network} again.", file=sys.stderr)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Ports(air) as ports, suppress(KeyboardInterrupt):
        ports.on_signal(signal.SIGHUP, reread)
        open_links = ports.open_udp if udp or isinstance(air, Route) else ports.open_ptys
        open_links(loops, loops if receiver_per_loop else 1)
        _print_links(ports, receiver_per_loop, as_json)
        ports.serve()
    summary = f"{air.counts['arrived']:,} of {air.counts['offered']:,} frames arrived."
    if isinstance(air, Route):
        summary += f" {air.link.up.sent_bytes:,} IP bytes were sent up and {air.link.down.sent_bytes:,} down."
    if len(ports.late_ms) > 1:
        late_ms = statistics.quantiles(ports.late_ms, n=100, method="inclusive")
        summary += (
            f" Events ran late by {late_ms[49]:.2f} ms (median), {late_ms[98]:.2f} ms (99th percentile)."
        )
    print(summary, file=sys.stderr)


def _print_links(ports: Ports, receiver_per_loop: bool, as_json: bool) -> None:
    sensors = dict(enumerate(ports.sensor_urls, 1))
    receivers = dict(enumerate(ports.receiver_urls, 1))
    if as_json:
        ends = {"receivers": receivers} if receiver_per_loop else {"receiver": receivers[1]}
        print(json.dumps({**ends, "sensors": sensors}), flush=True)
        return
    for loop, url in receivers.items():
        print(f"gotl receiver --link {url}" + (f"  # for loop {loop}" if receiver_per_loop else ""))
    for loop, url in sensors.items():
        print(f"gotl sensor --loop {loop} --link {url}", flush=True)
    print("Give each daemon a --socket and the same --key-file. Ctrl-C stops the radio.", file=sys.stderr)
