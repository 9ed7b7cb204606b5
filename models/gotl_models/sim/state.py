"""The flat state of a simulation: its loops, its gateways, and the run that holds them."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gotl_models.plants.dynamics import Plant
from gotl_models.sim.brains import Brain
from gotl_models.sim.medium import Medium
from gotl_protocol.admission.loop import Loop
from gotl_protocol.control import MAX_INPUTS, MAX_STATES
from gotl_protocol.flat import floats, ints, records
from gotl_protocol.path.packer import Packer
from gotl_protocol.path.path import Path
from gotl_protocol.path.seen import Seen
from gotl_protocol.rng import Rng
from gotl_protocol.wire.records import Writer

REPORTS = 256  # that may be under way
QUEUE_BINS = 256
QUEUE_BIN_MS = 5.0


@dataclass(slots=True)
class Sums:
    """Sums over the steps after the warm-up."""

    steps: int = 0
    squared_error: float = 0.0
    peak_squared_error: float = 0.0
    violations: int = 0
    longest_gap_ms: float = 0.0
    admitted: int = 0
    sent: int = 0
    delivered: int = 0
    acks: int = 0
    rtt_ms: float = 0.0
    # For each state, unweighted.
    state_squared_error: list[float] = floats(MAX_STATES)
    state_peak: list[float] = floats(MAX_STATES)


@dataclass(slots=True)
class Member:
    period_ms: float = 10.0
    drift_ms: float = 0.0  # mean of the exponential added to each period
    jitter_ms: float = 0.0  # a tick is up to this late, without moving the next
    missed: float = 0.0
    told_reference: bool = False
    mean_on_ms: float = math.inf
    mean_off_ms: float = 0.0
    gateway: int = 0
    clock: int = 0  # loops of one clock and period tick together
    twin: int = -1  # if its commands cross the link: the member that sends them, and in that one, this
    commanded_ms: float = 0.0
    sample_bytes: int = 0  # in a frame of fixed sizes
    single: bool = False  # its values are rounded to 32 bits
    on: bool = True
    spell: int = 0  # counts its stops, so that frames of an earlier life are ignored
    switch_ms: float = math.inf
    grid_ms: float = 0.0
    tick_ms: float = 0.0
    fresh_ms: float = 0.0  # when the controller last got a newer sample
    # The newest sample's decision, until all that were written with it have theirs.
    sampled: bool = False
    admit: bool = False
    ask_ack: bool = False
    delay_ms: float = 0.0
    reason: int = 0
    worth: float = 0.0
    rows: int = 0  # of its log
    timing: Rng = field(default_factory=Rng)
    churn: Rng = field(default_factory=Rng)
    tally: Sums = field(default_factory=Sums)
    low: list[float] = floats(MAX_STATES, -math.inf)
    high: list[float] = floats(MAX_STATES, math.inf)
    values: list[float] = floats(MAX_STATES)
    brain: Brain = field(default_factory=Brain)
    plant: Plant = field(default_factory=Plant)


@dataclass(slots=True)
class Traffic:
    """A gateway's frames after the warm-up. Bytes include the link's own headers."""

    frames: int = 0
    sent_bytes: int = 0
    overruns: int = 0  # frames that came in good time, but after the record of their samples had been reused
    # On an IP link that was not stalled, by the time that they queued. The last bin has those dropped too.
    queued: list[int] = ints(QUEUE_BINS)


@dataclass(slots=True)
class SimReport:
    seq: int = 0
    taken: int = 0
    arrival_ms: float = 0.0
    held_ms: float = 0.0


@dataclass(slots=True)
class SimGateway:
    """A sensor daemon, and the receiver's side of its session."""

    first: int = 0  # its members are those from `first` up to `end`
    end: int = 0
    node: int = 0  # on the network
    uplink: bool = True  # false for the receiver's half, which sends commands
    header_bytes: int = 0  # of a frame of fixed sizes; zero for gotl's own frames
    report_bytes: int = 0
    always_ask: bool = False
    hears_radio: bool = False
    on: bool = False  # one of its loops is
    tick_ms: float = math.inf
    least_way_ms: float = math.inf
    report_count: int = 0
    seen: Seen = field(default_factory=Seen)
    traffic: Traffic = field(default_factory=Traffic)
    writer: Writer = field(default_factory=Writer)
    path: Path = field(default_factory=Path)
    packer: Packer = field(default_factory=Packer)
    reports: list[SimReport] = records(REPORTS, SimReport)


@dataclass(slots=True)
class Row:
    """One sample in a run's log."""

    spell: int = 0
    step: int = 0
    time_ms: float = 0.0
    admitted: bool = False
    reason: int = 0
    sent: bool = False
    asked: bool = False
    delay_steps: int = 0  # zero: never arrived
    rtt_ms: float = 0.0
    frame_bytes: int = 0
    # The number of the first frame that carried it, and how much later that left.
    frame: int = 0
    wait_ms: float = 0.0
    # The path as the sample found it.
    price: float = 0.0
    bytes_per_ms: float = 0.0
    queue_ms: float = 0.0
    x: list[float] = floats(MAX_STATES)
    reference: list[float] = floats(MAX_STATES)
    u: list[float] = floats(MAX_INPUTS)


class Run(NamedTuple):
    members: list[Member]
    loops: list[Loop]  # one for each member
    fresh: list[Member]  # both as they were at the start
    fresh_loops: list[Loop]
    gateways: list[SimGateway]
    medium: Medium
    wake_ms: NDArray[np.float64]  # for each gateway
    cargo: NDArray[np.float64]  # for each gateway and item of its packer: spell, step, row of the log, values
    log: list[list[Row]]  # for each member; of length zero to keep none
    warmup_ms: float
    end_ms: float
    far_clock: float  # the receiver's milliseconds in one of the gateways'
