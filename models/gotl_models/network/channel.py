"""One shared radio channel as a discrete-event model, in plain functions over flat state.

A frame goes host -> serial line -> its radio's queue -> carrier sense -> air -> serial line -> far host, and
with MAC ACKs may go round carrier sense and air again. At any time it has at most one pending event towards
its DONE report and one for its arrival. `gotl radio` runs these functions as they are; the simulator and the
fit compile them. No step's cost depends on MAX_LOOPS.
"""

import dataclasses
import math
from dataclasses import dataclass, field

from gotl_models.network import heap
from gotl_models.network.spec import Network
from gotl_protocol.flat import floats, ints, records
from gotl_protocol.rng import Rng, reseed, uniform

MAX_LOOPS = 64
MAX_FRAMES = 768
# Queues refuse frames before the pool runs out, so that `submit` has room for three frames from every loop.
_MAX_HELD = MAX_FRAMES - 3 * MAX_LOOPS

NOTHING = 0
ARRIVED = 1
DONE = 2

# An event's code is its frame's index shifted left, plus one of these.
_ENQUEUE = 0
_ATTEMPT = 1
_END = 2
_MAC_ACK_END = 3
_ARRIVE = 4
_SENT = 5
_UNSENT = 6
_REFUSED = 7
_UNANSWERED = 8
_KIND_BITS = 4

# From the end of a frame to the end of its MAC ACK, and to when its sender stops waiting: IEEE 802.15.4.
_MAC_ACK_MS = 0.544
_MAC_ACK_WAIT_MS = 0.864
# On the bridge's serial line: what goes round a frame, and a whole report.
_WRAPPING_BYTES = 9
_REPORT_BYTES = 8
# The firmware drops a received frame that would leave its port further behind than this.
_LINE_BACKLOG_BYTES = 512

_NONE = -1
_RNG_STREAM = 0x7AD10
_ORDER_MS = 1e-5


@dataclass(slots=True)
class RadioParameters:
    """The numbers of a `Network`, mostly under the same names."""

    shared_receiver: bool
    always_rests: bool
    queue_frames: int
    attempts: int
    retries: int
    line_byte_ms: float
    data_in_ms: float
    ack_in_ms: float
    in_jitter_ms: float
    data_out_ms: float
    ack_out_ms: float
    rest_ms: float
    rest_jitter_ms: float
    rest_share: float
    rest_credit_ms: float
    backlog_loss: float
    first_wait_ms: float
    first_window_ms: float
    backoff_ms: float
    window_ms: float
    window_growth: float
    max_window_ms: float
    slot_ms: float
    blind_ms: float
    capture: float
    data_air_ms: float
    ack_air_ms: float
    byte_ms: float
    loss: float
    burst_share: float
    burst_ms: float
    burst_loss: float
    delay_ms: float
    jitter_ms: float


@dataclass(slots=True)
class AirFrame:
    token: int = 0
    loop: int = 0
    size_bytes: int = 0
    node: int = 0
    next: int = _NONE  # in its radio's queue, or among the free frames
    transmissions: int = 0
    uplink: bool = False
    lost: bool = False  # its latest transmission, or the MAC ACK for that
    heard: bool = False  # the far radio has it, and filters further copies out
    shared: bool = False  # both its arrival and its DONE are pending


@dataclass(slots=True)
class Node:
    """A radio. The frame at the head of its queue is the one in service."""

    queued: int = 0
    tail: int = _NONE
    busy_attempts: int = 0
    window_ms: float = 0.0
    rested_ms: float = -math.inf  # when it will have had all the rest it is owed
    owed_ms: float = 0.0  # the rest that it put off to serve the present frame
    last_in_ms: float = -math.inf
    last_out_ms: float = -math.inf  # when its line to the host will be idle
    # What its own host has asked for, where that is more than the network's.
    retries: int = 0
    line_byte_ms: float = 0.0
    waited: bool = False  # the present frame was held up by a rest that follows every frame


@dataclass(slots=True)
class FrameNews:
    """What `advance` has to say about a frame."""

    time_ms: float = 0.0
    loop: int = 0
    token: int = 0
    uplink: bool = False
    on_air: bool = False
    queue_full: bool = False
    unanswered: bool = False  # no MAC ACK came; it may have arrived all the same
    transmissions: int = 0


@dataclass(slots=True)
class RadioChannel:
    parameters: RadioParameters
    rng: Rng = field(default_factory=Rng)
    out: FrameNews = field(default_factory=FrameNews)
    # The transmissions on air: they overlap only if they began within `blind_ms` of the first.
    first_on_air: int = _NONE
    busy_from_ms: float = -math.inf
    busy_until_ms: float = -math.inf
    in_burst: bool = False
    burst_seen_ms: float = -math.inf
    free: int = 0
    held: int = 0  # frames in use that a queue has taken
    events: int = 0
    event_ms: list[float] = floats(2 * MAX_FRAMES, math.inf)  # a binary heap, with `event_code`
    event_code: list[int] = ints(2 * MAX_FRAMES)
    nodes: list[Node] = records(2 * MAX_LOOPS, Node)
    frames: list[AirFrame] = records(MAX_FRAMES, AirFrame)


def parameters_of(network: Network) -> RadioParameters:
    """Assign the result to `channel.parameters` to change the network under a running channel."""
    values = network.model_dump()
    values |= {
        "shared_receiver": network.receivers == "shared",
        "always_rests": network.rest_after == "every",
        "line_byte_ms": _byte_ms(network.baud) if network.baud else 0.0,
    }
    return RadioParameters(**{item.name: values[item.name] for item in dataclasses.fields(RadioParameters)})


def new_channel(network: Network, seed: int) -> RadioChannel:
    channel = RadioChannel(parameters_of(network))
    for index in range(MAX_FRAMES - 1):
        channel.frames[index].next = index + 1
    seed_channel(channel, seed)
    return channel


def seed_channel(channel: RadioChannel, seed: int) -> None:
    reseed(channel.rng, seed, _RNG_STREAM)


def configure(channel: RadioChannel, loop: int, uplink: bool, retries: int, baud: int) -> None:
    """A host asks its radio for more retries than the network has, or for a slower line."""
    node = channel.nodes[_node_of(channel, loop, uplink)]
    node.retries = retries
    node.line_byte_ms = _byte_ms(baud) if channel.parameters.line_byte_ms > 0.0 else 0.0


def submit(
    channel: RadioChannel, now_ms: float, loop: int, uplink: bool, size_bytes: int, token: int
) -> bool:
    """A host hands a frame to its radio, and will get exactly one DONE for it.

    False, and no DONE, only if hundreds of frames are submitted faster than the radios take them.
    """
    index = channel.free
    if index == _NONE:
        return False
    given = channel.parameters
    frame = channel.frames[index]
    channel.free = frame.next
    frame.token = token
    frame.loop = loop
    frame.size_bytes = size_bytes
    frame.uplink = uplink
    frame.transmissions = 0
    frame.heard = False
    frame.node = _node_of(channel, loop, uplink)
    at_ms = now_ms + (given.data_in_ms if uplink else given.ack_in_ms)
    at_ms += given.in_jitter_ms * uniform(channel.rng)
    # A serial line keeps its order, whatever the jitter.
    node = channel.nodes[frame.node]
    line_ms = (size_bytes + _WRAPPING_BYTES) * _line_byte_ms(channel, node)
    node.last_in_ms = max(at_ms, node.last_in_ms + _ORDER_MS) + line_ms
    _schedule(channel, node.last_in_ms, index, _ENQUEUE)
    return True


def next_event_ms(channel: RadioChannel) -> float:
    return channel.event_ms[0]


def advance(channel: RadioChannel) -> int:
    """Handle the earliest event. After ARRIVED or DONE, `channel.out` describes the frame."""
    if channel.events == 0:
        return NOTHING
    now_ms = channel.event_ms[0]
    index = channel.event_code[0] >> _KIND_BITS
    kind = channel.event_code[0] & ((1 << _KIND_BITS) - 1)
    heap.drop_earliest(channel.event_ms, channel.event_code, channel.events)
    channel.events -= 1
    if kind == _ENQUEUE:
        _enqueue(channel, now_ms, index)
    elif kind == _ATTEMPT:
        _attempt(channel, now_ms, index)
    elif kind == _END:
        _end(channel, now_ms, index)
    elif kind == _MAC_ACK_END:
        _end_mac_ack(channel, now_ms, index)
    else:
        _report(channel, now_ms, index, kind)
        return ARRIVED if kind == _ARRIVE else DONE
    return NOTHING


def _enqueue(channel: RadioChannel, now_ms: float, index: int) -> None:
    frame = channel.frames[index]
    node = channel.nodes[frame.node]
    channel.held += 1
    if node.queued >= channel.parameters.queue_frames or channel.held > _MAX_HELD:
        _tell_host(channel, now_ms, index, _REFUSED)
        return
    node.queued += 1
    behind = node.tail
    node.tail = index
    if node.queued > 1:
        channel.frames[behind].next = index
        return
    at_ms = _begin_service(channel, now_ms, node)
    if at_ms > now_ms:
        _schedule(channel, at_ms, index, _ATTEMPT)
    else:
        _attempt(channel, now_ms, index)


def _attempt(channel: RadioChannel, now_ms: float, index: int) -> None:
    given = channel.parameters
    frame = channel.frames[index]
    node = channel.nodes[frame.node]
    frame.lost = now_ms < channel.busy_until_ms
    if frame.lost and now_ms - channel.busy_from_ms > given.blind_ms:
        node.busy_attempts += 1
        if node.busy_attempts >= given.attempts:
            _tell_host(channel, now_ms, index, _UNSENT)
            _serve_next(channel, now_ms, index)
            return
        window_ms = given.window_ms if node.busy_attempts == 1 else node.window_ms * given.window_growth
        node.window_ms = min(window_ms, given.max_window_ms)
        _schedule(channel, now_ms + given.backoff_ms + _draw_ms(channel, node.window_ms), index, _ATTEMPT)
        return
    frame.transmissions += 1
    if not frame.lost:
        channel.first_on_air = index
        channel.busy_from_ms = now_ms
    elif channel.first_on_air != _NONE and uniform(channel.rng) >= given.capture:
        channel.frames[channel.first_on_air].lost = True
    end_ms = now_ms + (given.data_air_ms if frame.uplink else given.ack_air_ms)
    end_ms += given.byte_ms * frame.size_bytes
    channel.busy_until_ms = max(channel.busy_until_ms, end_ms)
    _schedule(channel, end_ms, index, _END)


def _end(channel: RadioChannel, now_ms: float, index: int) -> None:
    given = channel.parameters
    frame = channel.frames[index]
    if channel.first_on_air == index:
        channel.first_on_air = _NONE
    node = channel.nodes[frame.node]
    if (node.queued > 1 or node.waited) and uniform(channel.rng) < given.backlog_loss:
        frame.lost = True
    wants_ack = given.retries > 0 or node.retries > 0
    if not wants_ack:
        _tell_host(channel, now_ms, index, _SENT)
    frame.lost = frame.lost or _impaired(channel, now_ms)
    if not frame.lost and not frame.heard:
        frame.heard = True
        _pass_on(channel, now_ms, index)
    if not wants_ack:
        _serve_next(channel, now_ms, index)
        return
    if not frame.lost:
        # The far radio answers without listening first, and others hear it as late as any frame.
        if channel.busy_until_ms <= now_ms:
            channel.first_on_air = index
            channel.busy_from_ms = now_ms
        elif channel.busy_until_ms > now_ms + given.blind_ms:
            frame.lost = uniform(channel.rng) >= given.capture
        channel.busy_until_ms = max(channel.busy_until_ms, now_ms + _MAC_ACK_MS)
    _schedule(channel, now_ms + _MAC_ACK_MS, index, _MAC_ACK_END)


def _end_mac_ack(channel: RadioChannel, now_ms: float, index: int) -> None:
    given = channel.parameters
    frame = channel.frames[index]
    node = channel.nodes[frame.node]
    if channel.first_on_air == index:
        channel.first_on_air = _NONE
    if not frame.lost and not _impaired(channel, now_ms):
        _tell_host(channel, now_ms, index, _SENT)
        _serve_next(channel, now_ms, index)
        return
    waited_ms = now_ms + _MAC_ACK_WAIT_MS - _MAC_ACK_MS
    if frame.transmissions > max(given.retries, node.retries):
        _tell_host(channel, waited_ms, index, _UNANSWERED)
        _serve_next(channel, waited_ms, index)
        return
    node.busy_attempts = 0
    again_ms = waited_ms + given.first_wait_ms + _draw_ms(channel, given.first_window_ms)
    _schedule(channel, again_ms, index, _ATTEMPT)


def _pass_on(channel: RadioChannel, now_ms: float, index: int) -> None:
    """The far radio has the frame, and writes it to its host."""
    given = channel.parameters
    frame = channel.frames[index]
    far = channel.nodes[_node_of(channel, frame.loop, not frame.uplink)]
    byte_ms = _line_byte_ms(channel, far)
    if byte_ms > 0.0:
        written_ms = max(now_ms, far.last_out_ms) + (frame.size_bytes + _WRAPPING_BYTES) * byte_ms
        if written_ms - now_ms > _LINE_BACKLOG_BYTES * byte_ms:
            return
        now_ms = far.last_out_ms = written_ms
    frame.shared = True
    at_ms = now_ms + (given.data_out_ms if frame.uplink else given.ack_out_ms) + given.delay_ms
    if given.jitter_ms > 0.0:
        at_ms += given.jitter_ms * uniform(channel.rng)
    _schedule(channel, at_ms, index, _ARRIVE)


def _tell_host(channel: RadioChannel, now_ms: float, index: int, kind: int) -> None:
    """A report takes the way into the sending host that frames of the other direction take."""
    given = channel.parameters
    frame = channel.frames[index]
    node = channel.nodes[frame.node]
    line_ms = _REPORT_BYTES * _line_byte_ms(channel, node)
    if line_ms > 0.0:
        now_ms = node.last_out_ms = max(now_ms, node.last_out_ms) + line_ms
    _schedule(channel, now_ms + (given.ack_out_ms if frame.uplink else given.data_out_ms), index, kind)


def _serve_next(channel: RadioChannel, now_ms: float, finished: int) -> None:
    given = channel.parameters
    frame = channel.frames[finished]
    node = channel.nodes[frame.node]
    node.queued -= 1
    node.busy_attempts = 0
    node.rested_ms = now_ms + node.owed_ms
    if (node.queued > 0 or given.always_rests) and uniform(channel.rng) < given.rest_share:
        node.rested_ms += given.rest_ms + given.rest_jitter_ms * uniform(channel.rng)
    if node.queued > 0:
        _schedule(channel, _begin_service(channel, now_ms, node), frame.next, _ATTEMPT)


def _begin_service(channel: RadioChannel, now_ms: float, node: Node) -> float:
    """When the radio first listens for the frame now at the head of its queue."""
    given = channel.parameters
    start_ms = max(now_ms, node.rested_ms - given.rest_credit_ms)
    node.waited = given.always_rests and start_ms > now_ms
    node.owed_ms = max(0.0, node.rested_ms - start_ms)
    return start_ms + given.first_wait_ms + _draw_ms(channel, given.first_window_ms)


def _report(channel: RadioChannel, now_ms: float, index: int, kind: int) -> None:
    frame = channel.frames[index]
    out = channel.out
    out.time_ms = now_ms
    out.loop = frame.loop
    out.token = frame.token
    out.uplink = frame.uplink
    out.on_air = kind < _UNSENT
    out.queue_full = kind == _REFUSED
    out.unanswered = kind == _UNANSWERED
    out.transmissions = frame.transmissions
    if frame.shared:
        frame.shared = False
    else:
        frame.next = channel.free
        channel.free = index
        channel.held -= 1


def _impaired(channel: RadioChannel, now_ms: float) -> bool:
    given = channel.parameters
    if given.burst_share > 0.0:
        # Bursts and gaps last exponential times, so the state now follows from the last look in one draw.
        memory = math.exp((channel.burst_seen_ms - now_ms) / (given.burst_ms * (1.0 - given.burst_share)))
        chance = given.burst_share * (1.0 - memory) + (memory if channel.in_burst else 0.0)
        channel.in_burst = uniform(channel.rng) < chance
        channel.burst_seen_ms = now_ms
        if channel.in_burst and uniform(channel.rng) < given.burst_loss:
            return True
    return given.loss > 0.0 and uniform(channel.rng) < given.loss


def _node_of(channel: RadioChannel, loop: int, uplink: bool) -> int:
    """The radio that sends this loop's frames in this direction."""
    return loop if uplink else MAX_LOOPS + (0 if channel.parameters.shared_receiver else loop)


def _byte_ms(baud: int) -> float:
    return 10_000 / baud  # with its start and stop bits


def _line_byte_ms(channel: RadioChannel, node: Node) -> float:
    return max(channel.parameters.line_byte_ms, node.line_byte_ms)


def _draw_ms(channel: RadioChannel, window_ms: float) -> float:
    """A wait within the window, in whole slots if the network has them."""
    if window_ms == 0.0:
        return 0.0
    wait_ms = window_ms * uniform(channel.rng)
    slot_ms = channel.parameters.slot_ms
    return slot_ms * math.floor(wait_ms / slot_ms) if slot_ms > 0.0 else wait_ms


def _schedule(channel: RadioChannel, at_ms: float, index: int, kind: int) -> None:
    heap.push(channel.event_ms, channel.event_code, channel.events, at_ms, (index << _KIND_BITS) | kind)
    channel.events += 1
