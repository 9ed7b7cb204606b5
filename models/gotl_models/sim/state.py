"""The flat state of one simulated loop."""

import math
from dataclasses import dataclass, field

from gotl_models.plants.dynamics import Plant
from gotl_models.sim.brains import Brain
from gotl_protocol.admission.loop import Loop
from gotl_protocol.control import MAX_INPUTS, MAX_STATES
from gotl_protocol.flat import floats, ints
from gotl_protocol.rng import Rng
from gotl_protocol.window import RING, Seen


@dataclass(slots=True)
class Tally:
    """Sums over the steps after the warm-up."""

    steps: int = 0
    squared_error: float = 0.0
    peak_squared_error: float = 0.0
    violations: int = 0
    longest_gap_ms: float = 0.0
    admitted: int = 0
    guard_trips: int = 0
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
    sample_bytes: int = 0
    ack_bytes: int = 0
    always_ask: bool = False
    bits: int = 0  # for each component on the wire
    on: bool = True
    spell: int = 0  # counts its stops, so that frames of an earlier life are ignored
    switch_ms: float = math.inf
    grid_ms: float = 0.0
    tick_ms: float = 0.0
    fresh_ms: float = 0.0  # when the controller last got a newer sample
    in_radio: int = 0
    rows: int = 0  # of its log
    timing: Rng = field(default_factory=Rng)
    churn: Rng = field(default_factory=Rng)
    tally: Tally = field(default_factory=Tally)
    seen: Seen = field(default_factory=Seen)
    low: list[float] = floats(MAX_STATES, -math.inf)
    high: list[float] = floats(MAX_STATES, math.inf)
    values: list[float] = floats(MAX_STATES)
    newest_step: int = 0
    loop: Loop = field(default_factory=Loop)
    brain: Brain = field(default_factory=Brain)
    plant: Plant = field(default_factory=Plant)
    # What each frame carries, by its slot in the window.
    frame_step: list[int] = ints(RING)
    frame_row: list[int] = ints(RING)
    frame_values: list[float] = floats(RING * MAX_STATES)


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
    x: list[float] = floats(MAX_STATES)
    reference: list[float] = floats(MAX_STATES)
    u: list[float] = floats(MAX_INPUTS)
