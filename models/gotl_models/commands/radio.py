"""`gotl radio`."""

import json
import math
import shlex
import signal
import statistics
import sys
from contextlib import suppress
from functools import partial
from typing import Annotated

import typer

from gotl_models.network.channel import MAX_LOOPS
from gotl_models.network.emulator import Air
from gotl_models.network.ip_emulator import Route
from gotl_models.network.ip_spec import IpNetwork
from gotl_models.network.modem import Modem, ModemPair
from gotl_models.network.ports import Ports
from gotl_models.network.spec import Network, load_network
from gotl_protocol.errors import GotlError, UsageError

_modem_option = partial(typer.Option, rich_help_panel="A pair of serial modems, in place of a network")
_OF_NETWORKS = ("network", "loops", "udp", "receiver_per_loop")
_OF_MODEMS = ("baud", "turnaround_ms", "buffer_bytes", "packet_bytes", "byte_errors")


def radio(
    context: typer.Context,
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
    modem: Annotated[
        int | None, _modem_option(metavar="BIT/S", min=100, help="Emulate modems with this rate on the air.")
    ] = None,
    baud: Annotated[int, _modem_option(min=50, max=12_000_000, help="Of their ports.")] = Modem.baud,
    turnaround_ms: Annotated[
        float, _modem_option(min=0, max=10_000, help="What a change of direction takes.")
    ] = Modem.turnaround_ms,
    buffer_bytes: Annotated[int, _modem_option(min=1, max=2**20, help="Of each.")] = Modem.buffer_bytes,
    packet_bytes: Annotated[
        int, _modem_option(min=1, help="The most that one sends before the other may.")
    ] = Modem.packet_bytes,
    byte_errors: Annotated[
        float, _modem_option(min=0, max=1, help="The chance that a byte is changed or dropped.")
    ] = Modem.byte_errors,
) -> None:
    """Emulate a radio channel, an IP link or modems in real time, and print a --link URL for each daemon.

    The network's `receivers` key says whether the channel has a receiver radio for each loop or one for
    all; one receiver daemon can serve either. An IP link is always offered as UDP ports.
    SIGHUP reads the network again. Ctrl-C or SIGTERM stops.
    """
    for name in _OF_NETWORKS if modem else _OF_MODEMS:
        if (source := context.get_parameter_source(name)) and source.name != "DEFAULT":
            raise UsageError(f"--{name.replace('_', '-')} {'does not go with' if modem else 'needs'} --modem")
    if math.isnan(turnaround_ms + byte_errors):
        raise UsageError("--turnaround-ms and --byte-errors must be numbers")
    air: Air | Route | ModemPair
    if modem:
        air = ModemPair(Modem(modem, baud, turnaround_ms, buffer_bytes, packet_bytes, byte_errors), seed)
    else:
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
        if isinstance(air, ModemPair):
            ports.open_modems(air)
        else:
            ports.on_signal(signal.SIGHUP, reread)
            open_links = ports.open_udp if udp or isinstance(air, Route) else ports.open_ptys
            open_links(loops, loops if receiver_per_loop else 1)
        _print_links(ports, receiver_per_loop, as_json)
        ports.serve()
    summary = (
        f"{air.counts['arrived']:,} of {air.counts['offered']:,} {'bytes' if modem else 'frames'} arrived."
    )
    if modem:
        summary += (
            f" {air.counts['overflowed']:,} found a buffer full and {air.counts['spoilt']:,} were spoilt."
        )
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
        print(
            f"gotl receiver --link {shlex.quote(url)}" + (f"  # for loop {loop}" if receiver_per_loop else "")
        )
    for loop, url in sensors.items():
        print(f"gotl sensor --loop {loop} --link {shlex.quote(url)}", flush=True)
    print("Give each daemon a --socket and the same --key-file. Ctrl-C stops the radio.", file=sys.stderr)
