"""A simulated sensor daemon's settings, and the flat state that they make."""

import math
from dataclasses import dataclass

from gotl.plants.spec import PlantSpec
from gotl.policies import LoadedPolicy
from gotl_models.network.ip import HEADER_BYTES
from gotl_models.network.ip_spec import IpNetwork
from gotl_models.network.spec import AnyNetwork
from gotl_models.sim.state import SimGateway
from gotl_protocol.admission.guard import DEFAULT_MAX_SILENCE, NEVER, Guard
from gotl_protocol.admission.loop import Loop
from gotl_protocol.path.flight import measure_rtt
from gotl_protocol.path.path import DEFAULT_HEARTBEAT_MS, LONGEST_HEARTBEAT_MS, Path, least_heartbeat_ms
from gotl_protocol.radio import bridge
from gotl_protocol.wire.records import grid
from gotl_protocol.wire.sizes import FRAME_BYTES, MAX_FRAME_BYTES, REPORT_BYTES

_RECORD_HEAD_BYTES = 16  # at most, beside its floats


@dataclass(frozen=True)
class Sender:
    """The defaults are the daemon's."""

    policy: LoadedPolicy
    guard: bool = True
    hold: bool = True
    heartbeat_ms: float | None = None
    max_silence: int | None = None
    max_rate_hz: float = math.inf
    bits: int = 64
    """For each component on the wire: 64, 32, or the few of the lossy code."""
    tolerance: float = 0.0
    priority: float = 1.0
    budget_kbit_s: float = math.inf
    udp: bool = False
    """It reaches a radio through UDP, and so takes it for any other IP link."""
    max_frame_bytes: int = MAX_FRAME_BYTES
    # For rivals and ablations.
    paced: bool = True
    overhead_bytes: int | None = None
    """Frames of another protocol: this much, and `value_bytes` for each component of each sample."""
    value_bytes: int = 8
    ack_bytes: int = FRAME_BYTES + REPORT_BYTES
    always_ask: bool = False

    def sample_bytes(self, components: int) -> int:
        return self.value_bytes * components

    @classmethod
    def as_published(cls, policy: LoadedPolicy) -> "Sender":
        """As the paper's authors ran theirs: 21-byte samples, 9-byte ACKs, and nothing but the policy."""
        return cls(policy, False, False, math.inf, paced=False, overhead_bytes=13, ack_bytes=9)


@dataclass(frozen=True)
class LoopSpec:
    plant: PlantSpec
    sender: Sender
    churn_s: tuple[float, float] | None = None
    """Mean lengths of its spells on and off; None to stay on."""


def new_loop(spec: LoopSpec) -> Loop:
    plant, sender = spec.plant, spec.sender
    silence = sender.max_silence or (NEVER if plant.monitor else DEFAULT_MAX_SILENCE)
    loop = Loop(
        monitor=plant.monitor,
        ranked=sender.policy.card is not None and sender.policy.card.observation == "ranked",
        restates=not plant.monitor,
        log_priority=math.log(sender.priority),
        log_bits=sender.bits if sender.bits < 32 else 0,
        guard=Guard(sender.guard, sender.max_rate_hz, silence, len(plant.limits)),
    )
    for i, (low, high) in enumerate(plant.limits):
        loop.guard.low[i], loop.guard.high[i] = low, high
    for part in loop.signal.components if sender.tolerance > 0 else ():
        part.tolerance, (part.grain, part.per) = sender.tolerance, grid(sender.tolerance)
    return loop


def new_gateway(spec: LoopSpec, network: AnyNetwork) -> SimGateway:
    """As it is just after the handshake."""
    sender = spec.sender
    path = Path(guarded=sender.guard, paced=sender.paced, max_frame_bytes=sender.max_frame_bytes)
    if isinstance(network, IpNetwork):
        measure_rtt(path.flight, 2 * network.delay_ms + network.jitter_ms + 1.0)
    else:
        path.contended = not sender.udp
        path.max_frame_bytes = min(path.max_frame_bytes, bridge.MAX_FRAME_BYTES)
    # A daemon sends a sample that overflows a frame as a message. The simulator has none, so the frame stretches.
    path.max_frame_bytes = max(path.max_frame_bytes, FRAME_BYTES + _RECORD_HEAD_BYTES + 8 * spec.plant.states)
    path.overhead_bytes = 0 if path.contended else HEADER_BYTES
    path.radio.hold = path.contended and sender.hold
    path.budget.bytes_per_ms = sender.budget_kbit_s / 8
    path.budget.frames_per_ms = sender.max_rate_hz / 1000
    usual_ms = min(max(spec.plant.period_ms, DEFAULT_HEARTBEAT_MS), LONGEST_HEARTBEAT_MS)
    path.heartbeat_ms = max(sender.heartbeat_ms or usual_ms, least_heartbeat_ms(path))
    path.last_frame_ms = 0.0
    return SimGateway(
        header_bytes=sender.overhead_bytes or 0,
        report_bytes=sender.ack_bytes,
        always_ask=sender.always_ask,
        hears_radio=path.radio.hold,
        path=path,
    )
