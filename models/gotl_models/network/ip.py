"""An IP link as a discrete-event model, in plain functions over flat state.

A datagram goes gateway -> buffer -> line -> loss -> delay -> receiver. The line is first in, first out, so a
datagram's whole fate is known when it enters, and it costs one event. `gotl radio` runs these functions as they
are; the simulator compiles them. The line's `Capacity` has no fixed size, and so is passed beside the state.
"""

import dataclasses
import math
from dataclasses import dataclass, field

from gotl_models.network import heap
from gotl_models.network.capacity import Capacity, bytes_by, stalls, time_of
from gotl_models.network.ip_spec import MAX_BULK_FLOWS, IpNetwork
from gotl_protocol.flat import floats, ints, records
from gotl_protocol.rng import Rng, exponential, reseed, uniform

HEADER_BYTES = 28
MTU_BYTES = 1500
MAX_DATAGRAMS = 4096

# The bulk flows leave half of the pool to the gateways, as a receiver's window would limit them.
_MAX_BULK_IN_FLIGHT = MAX_DATAGRAMS // 2
_BULK_FIRST_WINDOW = 10.0
_BULK_LEAST_WINDOW = 2.0
# With no later segment to reveal a loss, TCP waits for its timer.
_BULK_TIMEOUT_MS = 200.0

# An event's code is a datagram's index, or one of these.
_CROSS = -1
_BULK_START = -2

_NONE = -1
_RNG_STREAM = 0x1B11
_ORDER_MS = 1e-6


@dataclass(slots=True)
class IpParameters:
    """The numbers of an `IpNetwork`, under the same names. What it leaves unlimited is infinite."""

    start_s: float
    buffer_bytes: int
    bucket_bytes: int
    back_kbit_s: float
    delay_ms: float
    jitter_ms: float
    reorder: bool
    loss: float
    burst_share: float
    burst_ms: float
    burst_loss: float
    blackout_at_s: float
    blackout_s: float
    blackout_every_s: float
    reroute_at_s: float
    reroute_ms: float
    cross_kbit_s: float
    cross_bytes: int
    cross_on_s: float
    cross_off_s: float
    bulk_flows: int
    bulk_at_s: float
    bulk_s: float


@dataclass(slots=True)
class Datagram:
    token: int = 0
    gateway: int = 0
    uplink: bool = False
    next: int = _NONE  # among the free ones
    # A bulk flow's segment: its event is the moment at which its sender learns its fate.
    flow: int = _NONE
    lost: bool = False
    sent_ms: float = 0.0


@dataclass(slots=True)
class Way:
    """One direction. Counts are of the gateways' datagrams, with their IP and UDP headers."""

    free_ms: float = 0.0  # when the line will have sent all that it holds
    last_arrival_ms: float = 0.0
    sent_bytes: int = 0
    arrived_bytes: int = 0
    overflows: int = 0


@dataclass(slots=True)
class Bulk:
    """An upload under TCP Reno: it doubles its window, then adds a segment a round trip, and halves at a loss."""

    window: float = _BULK_FIRST_WINDOW
    threshold: float = math.inf
    in_flight: int = 0
    cut_ms: float = -math.inf
    arrived_bytes: int = 0


@dataclass(slots=True)
class Delivered:
    """The datagram that `advance` last delivered."""

    time_ms: float = 0.0
    gateway: int = 0
    token: int = 0
    uplink: bool = False


@dataclass(slots=True)
class IpLink:
    parameters: IpParameters
    rng: Rng = field(default_factory=Rng)
    # Apart, so that the bursts and the cross traffic of a seed are the same whatever the gateways send.
    burst_rng: Rng = field(default_factory=Rng)
    cross_rng: Rng = field(default_factory=Rng)
    out: Delivered = field(default_factory=Delivered)
    up: Way = field(default_factory=Way)
    down: Way = field(default_factory=Way)
    # Of the datagram last submitted uplink: its wait for the line (NaN if the buffer refused it), and
    # whether the line stalled before it was through.
    queue_ms: float = 0.0
    stalled: bool = False
    in_burst: bool = False
    burst_switch_ms: float = -math.inf
    cross_running: bool = False
    cross_until_ms: float = 0.0
    bulk_due: bool = False
    free: int = 0
    events: int = 0
    event_ms: list[float] = floats(MAX_DATAGRAMS + 2, math.inf)
    event_code: list[int] = ints(MAX_DATAGRAMS + 2)
    bulk: list[Bulk] = records(MAX_BULK_FLOWS, Bulk)
    datagrams: list[Datagram] = records(MAX_DATAGRAMS, Datagram)


def parameters_of(network: IpNetwork) -> IpParameters:
    """To change a running link, assign the result to `link.parameters` and call `start_traffic`."""
    values = network.model_dump()
    values |= {key: math.inf for key, value in values.items() if value is None}
    return IpParameters(**{item.name: values[item.name] for item in dataclasses.fields(IpParameters)})


def new_link(network: IpNetwork, seed: int) -> IpLink:
    link = IpLink(parameters_of(network))
    for index in range(MAX_DATAGRAMS - 1):
        link.datagrams[index].next = index + 1
    seed_link(link, seed)
    start_traffic(link, 0.0)
    return link


def seed_link(link: IpLink, seed: int) -> None:
    reseed(link.rng, seed, _RNG_STREAM)
    reseed(link.burst_rng, seed, _RNG_STREAM + 1)
    reseed(link.cross_rng, seed, _RNG_STREAM + 2)


def start_traffic(link: IpLink, now_ms: float) -> None:
    """Set going the cross traffic and bulk flows that the parameters ask for."""
    given = link.parameters
    if given.cross_kbit_s > 0.0 and not link.cross_running:
        link.cross_running = True
        _schedule(link, now_ms, _CROSS)
    if given.bulk_flows > 0 and not link.bulk_due:
        link.bulk_due = True
        _schedule(link, max(now_ms, 1000.0 * given.bulk_at_s), _BULK_START)


def submit(
    link: IpLink, capacity: Capacity, now_ms: float, gateway: int, uplink: bool, size_bytes: int, token: int
) -> bool:
    """Send a UDP payload. Returns whether it will arrive, which only a model can know."""
    way = link.up if uplink else link.down
    size_bytes += HEADER_BYTES
    way.sent_bytes += size_bytes
    if uplink:
        wait_ms = max(0.0, link.up.free_ms - now_ms)
        through_ms = _enter_line(link, capacity, now_ms, size_bytes)
        link.queue_ms = wait_ms if through_ms < math.inf else math.nan
        start_ms = 1000.0 * link.parameters.start_s
        link.stalled = stalls(capacity, start_ms + now_ms, start_ms + link.up.free_ms)
    else:
        through_ms = _enter_way_back(link, now_ms, size_bytes)
    if through_ms == math.inf or link.free == _NONE:
        way.overflows += 1
        return False
    if _is_lost(link, now_ms):
        return False
    at_ms = through_ms + _delay_ms(link, now_ms) + link.parameters.jitter_ms * uniform(link.rng)
    if not link.parameters.reorder:
        at_ms = way.last_arrival_ms = max(at_ms, way.last_arrival_ms + _ORDER_MS)
    way.arrived_bytes += size_bytes
    datagram = link.datagrams[_launch(link, at_ms)]
    datagram.token, datagram.gateway, datagram.uplink, datagram.flow = token, gateway, uplink, _NONE
    return True


def next_event_ms(link: IpLink) -> float:
    return link.event_ms[0]


def advance(link: IpLink, capacity: Capacity) -> bool:
    """Handle the earliest event. Returns whether a datagram arrived, which `link.out` then describes."""
    if link.events == 0:
        return False
    now_ms, code = link.event_ms[0], link.event_code[0]
    heap.drop_earliest(link.event_ms, link.event_code, link.events)
    link.events -= 1
    if code == _CROSS:
        _send_cross(link, capacity, now_ms)
        return False
    if code == _BULK_START:
        link.bulk_due = False
        for flow in range(link.parameters.bulk_flows):
            _send_bulk(link, capacity, now_ms, flow)
        return False
    datagram = link.datagrams[code]
    datagram.next, link.free = link.free, code
    if datagram.flow != _NONE:
        _learn_fate(link.bulk[datagram.flow], datagram, now_ms)
        _send_bulk(link, capacity, now_ms, datagram.flow)
        return False
    out = link.out
    out.time_ms, out.gateway, out.token, out.uplink = (
        now_ms,
        datagram.gateway,
        datagram.token,
        datagram.uplink,
    )
    return True


def _enter_line(link: IpLink, capacity: Capacity, now_ms: float, size_bytes: int) -> float:
    """When its last byte will have left; infinite if the buffer is full. An idle line takes any size."""
    start_ms = 1000.0 * link.parameters.start_s
    carried, ahead = bytes_by(capacity, start_ms + now_ms), bytes_by(capacity, start_ms + link.up.free_ms)
    if link.up.free_ms > now_ms and ahead - carried + size_bytes > link.parameters.buffer_bytes:
        return math.inf
    # A shaper saves up what it did not carry, so it may be through with a datagram before that came.
    ahead = max(ahead, carried - link.parameters.bucket_bytes)
    link.up.free_ms = time_of(capacity, ahead + size_bytes) - start_ms
    return max(now_ms, link.up.free_ms)


def _enter_way_back(link: IpLink, now_ms: float, size_bytes: int) -> float:
    bytes_per_ms = link.parameters.back_kbit_s / 8.0
    wait_ms = link.down.free_ms - now_ms
    if bytes_per_ms == math.inf:
        return now_ms
    if wait_ms > 0.0 and wait_ms * bytes_per_ms + size_bytes > link.parameters.buffer_bytes:
        return math.inf
    link.down.free_ms = max(now_ms, link.down.free_ms) + size_bytes / bytes_per_ms
    return link.down.free_ms


def _delay_ms(link: IpLink, now_ms: float) -> float:
    given = link.parameters
    return given.delay_ms + (given.reroute_ms if now_ms >= 1000.0 * given.reroute_at_s else 0.0)


def _is_lost(link: IpLink, now_ms: float) -> bool:
    given = link.parameters
    since_s = now_ms / 1000.0 - given.blackout_at_s
    if since_s >= 0.0:
        if given.blackout_every_s > 0.0:
            since_s %= given.blackout_every_s
        if since_s < given.blackout_s:
            return True
    if given.burst_share > 0.0 and _in_burst(link, now_ms) and uniform(link.rng) < given.burst_loss:
        return True
    return given.loss > 0.0 and uniform(link.rng) < given.loss


def _in_burst(link: IpLink, now_ms: float) -> bool:
    """Bursts and the gaps between them last exponential times."""
    given = link.parameters
    gap_ms = given.burst_ms * (1.0 - given.burst_share) / given.burst_share
    if now_ms - link.burst_switch_ms > 100.0 * (given.burst_ms + gap_ms):  # so long ago that it tells nothing
        link.in_burst = uniform(link.burst_rng) >= given.burst_share
        link.burst_switch_ms = now_ms
    while link.burst_switch_ms <= now_ms:
        link.in_burst = not link.in_burst
        link.burst_switch_ms += (given.burst_ms if link.in_burst else gap_ms) * exponential(link.burst_rng)
    return link.in_burst


def _send_cross(link: IpLink, capacity: Capacity, now_ms: float) -> None:
    given = link.parameters
    link.cross_running = given.cross_kbit_s > 0.0
    if not link.cross_running:
        return
    _enter_line(link, capacity, now_ms, given.cross_bytes)
    at_ms = now_ms + 8.0 * given.cross_bytes / given.cross_kbit_s
    while given.cross_off_s > 0.0 and at_ms >= link.cross_until_ms:
        off_ms = 1000.0 * given.cross_off_s * exponential(link.cross_rng)
        on_from_ms = max(link.cross_until_ms, now_ms) + off_ms
        link.cross_until_ms = on_from_ms + 1000.0 * given.cross_on_s * exponential(link.cross_rng)
        at_ms += off_ms
    _schedule(link, at_ms, _CROSS)


def _send_bulk(link: IpLink, capacity: Capacity, now_ms: float, flow: int) -> None:
    given, bulk = link.parameters, link.bulk[flow]
    if flow >= given.bulk_flows or not 0.0 <= now_ms - 1000.0 * given.bulk_at_s < 1000.0 * given.bulk_s:
        return
    bulk.window = min(bulk.window, _MAX_BULK_IN_FLIGHT / given.bulk_flows)
    while bulk.in_flight + 1 <= bulk.window and link.free != _NONE:
        lost = _enter_line(link, capacity, now_ms, MTU_BYTES) == math.inf or _is_lost(link, now_ms)
        known_ms = max(now_ms, link.up.free_ms) + 2.0 * _delay_ms(link, now_ms)
        known_ms += given.jitter_ms * uniform(link.rng)
        if lost and bulk.window < 2.0 * _BULK_LEAST_WINDOW:
            known_ms += _BULK_TIMEOUT_MS
        segment = link.datagrams[_launch(link, known_ms)]
        segment.flow, segment.lost, segment.sent_ms = flow, lost, now_ms
        bulk.in_flight += 1


def _learn_fate(bulk: Bulk, segment: Datagram, now_ms: float) -> None:
    bulk.in_flight -= 1
    if not segment.lost:
        bulk.arrived_bytes += MTU_BYTES
    if segment.sent_ms < bulk.cut_ms:  # one cut for each window of segments
        return
    if segment.lost:
        bulk.window = bulk.threshold = max(bulk.window / 2.0, _BULK_LEAST_WINDOW)
        bulk.cut_ms = now_ms
    else:
        bulk.window += 1.0 if bulk.window < bulk.threshold else 1.0 / bulk.window


def _launch(link: IpLink, at_ms: float) -> int:
    index = link.free
    link.free = link.datagrams[index].next
    _schedule(link, at_ms, index)
    return index


def _schedule(link: IpLink, at_ms: float, code: int) -> None:
    heap.push(link.event_ms, link.event_code, link.events, at_ms, code)
    link.events += 1
