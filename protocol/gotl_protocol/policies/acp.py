"""The Age Control Protocol, which steers its sending rate to keep samples fresh and never reads their values.

At the end of each epoch it compares age and backlog with the epoch before, picks a change of backlog, and
sets the rate that would bring that change about. ACP is the variant that the GO RL TL authors ran, and ACP+
the one that its inventors released. Every frame asks for an ACK.
"""

import math
from dataclasses import dataclass, field

from gotl_protocol.admission.loop import Loop
from gotl_protocol.decision import POLICY, Decision
from gotl_protocol.flat import ints
from gotl_protocol.window import ACKED, RING, outstanding

_AGE_BINS = 64
_FIRST_EPOCH_MS = 1000.0
_SKIPPED_TICKS = 10
_LONGEST_GAP_MS = 200.0
_PROBES = 10


@dataclass(slots=True)
class Epoch:
    end_ms: float = 0.0
    ticks: int = 0
    acks: int = 0
    counted: int = 0
    age_ms: float = 0.0  # this and the backlog are sums over the counted ticks
    backlog: float = 0.0
    ages: list[int] = ints(_AGE_BINS)  # a histogram in steps, for the median


@dataclass(slots=True)
class AcpState:
    plus: bool = False
    gap_ms: float = 100.0  # P, the time between sends; it outlives a restart of the loop
    due_ms: float = 0.0
    epochs: int = 0
    backing_off: bool = False
    back_offs: int = 0
    previous_age: float = 0.0
    previous_backlog: float = 0.0
    acks: int = 0
    acked_seq: int = -1
    ack_ms: float = 0.0
    fresh_ms: float = 0.0  # when the newest ACKed frame was sent
    ack_gap_ms: float = 0.0  # Z; zero while unknown
    rtt_ms: float = 0.0
    epoch: Epoch = field(default_factory=Epoch)


@dataclass(slots=True)
class Acp:
    state: AcpState = field(default_factory=AcpState, init=False)

    def decide(self, loop: Loop, now_ms: float) -> Decision:
        state = self.state
        if loop.signal.tick == 0:
            _restart(state, now_ms)
        _read_acks(state, loop)
        if state.plus and state.acks < _PROBES:
            state.gap_ms = max(state.rtt_ms, loop.signal.period_ms)
            _open_epoch(state.epoch, now_ms + _PROBES * state.gap_ms)
            return Decision(outstanding(loop.window) == 0, True, 0.0, POLICY, 0.0)
        _record(state, loop, now_ms)
        if now_ms >= state.epoch.end_ms and state.epoch.counted > 0:
            _close_epoch(state, loop, now_ms)
        admit = now_ms + loop.signal.period_ms / 2 >= state.due_ms
        if admit:
            # ACP rounds its gap to whole steps. ACP+ keeps its own clock, and takes the nearest sample.
            start_ms = max(state.due_ms, now_ms - loop.signal.period_ms) if state.plus else now_ms
            state.due_ms = start_ms + state.gap_ms
        return Decision(admit, True, 0.0, POLICY, 0.0)


def acp_plus() -> Acp:
    rule = Acp()
    rule.state.plus = True
    return rule


def _restart(state: AcpState, now_ms: float) -> None:
    state.due_ms = state.fresh_ms = state.ack_ms = now_ms
    state.epochs = state.acks = state.back_offs = 0
    state.backing_off = False
    state.acked_seq = -1
    state.ack_gap_ms = state.rtt_ms = 0.0
    _open_epoch(state.epoch, now_ms + _FIRST_EPOCH_MS)


def _open_epoch(epoch: Epoch, end_ms: float) -> None:
    epoch.end_ms = end_ms
    epoch.ticks = epoch.acks = epoch.counted = 0
    epoch.age_ms = epoch.backlog = 0.0
    for i in range(_AGE_BINS):
        epoch.ages[i] = 0


def _read_acks(state: AcpState, loop: Loop) -> None:
    window = loop.window
    for seq in range(max(state.acked_seq + 1, window.next_seq - RING), window.confirmed_seq + 1):
        slot = seq % RING
        if window.fate[slot] != ACKED:
            continue
        ack_ms = window.sent_ms[slot] + window.rtt_ms[slot]
        # ACP leaves out a gap that spans a lost frame.
        if state.acks > 0 and (state.plus or seq == state.acked_seq + 1):
            _smooth_ack_gap(state, ack_ms - state.ack_ms)
        state.acks += 1
        state.epoch.acks += 1
        state.rtt_ms += (window.rtt_ms[slot] - state.rtt_ms) * (
            1 / state.acks if state.acks <= _PROBES else 0.2
        )
        state.acked_seq, state.ack_ms, state.fresh_ms = seq, ack_ms, window.sent_ms[slot]


def _smooth_ack_gap(state: AcpState, gap_ms: float) -> None:
    gain = 1.0 if state.ack_gap_ms == 0.0 else 0.2 if state.plus else 0.25
    state.ack_gap_ms += (max(gap_ms, 1e-3) - state.ack_gap_ms) * gain


def _record(state: AcpState, loop: Loop, now_ms: float) -> None:
    epoch, window = state.epoch, loop.window
    epoch.ticks += 1
    if not state.plus and state.epochs > 0 and epoch.ticks <= _SKIPPED_TICKS:
        return
    age_ms = now_ms - state.fresh_ms
    epoch.counted += 1
    epoch.age_ms += age_ms
    epoch.backlog += window.next_seq - 1 - state.acked_seq if state.plus else outstanding(window)
    epoch.ages[int(min(age_ms / max(loop.signal.period_ms, 1e-3) + 0.5, _AGE_BINS - 1))] += 1


def _close_epoch(state: AcpState, loop: Loop, now_ms: float) -> None:
    epoch = state.epoch
    age, backlog = epoch.age_ms / epoch.counted, epoch.backlog / epoch.counted
    if state.plus and epoch.acks == 0:
        _smooth_ack_gap(state, now_ms - state.ack_ms)
    if not state.plus:
        # In steps, so that jitter in the period cannot turn an unchanged age into a change.
        age = _median_age(epoch) if state.epochs > 0 else age / max(loop.signal.period_ms, 1e-3)
    if state.epochs > 0:
        older = age >= state.previous_age if state.plus else age > state.previous_age
        change = _backlog_change(state, older, backlog - state.previous_backlog, backlog)
        rtt_ms = state.rtt_ms if state.plus else loop.window.srtt_ms
        if state.ack_gap_ms > 0.0 and rtt_ms > 0.0:
            rate = max(1 / state.ack_gap_ms + change / rtt_ms, 0.0 if state.plus else 1 / _LONGEST_GAP_MS)
            rate = max(0.75 / state.gap_ms, min(rate, 1.25 / state.gap_ms))
            state.gap_ms = max(1 / rate, loop.signal.period_ms)
    state.epochs += 1
    state.previous_age, state.previous_backlog = age, backlog
    _open_epoch(epoch, now_ms + state.gap_ms * (10 if state.plus else 50))


def _median_age(epoch: Epoch) -> float:
    below = 0
    for steps in range(_AGE_BINS):
        below += epoch.ages[steps]
        if 2 * below >= epoch.counted:
            break
    return float(steps)


def _backlog_change(state: AcpState, older: bool, growth: float, backlog: float) -> float:
    step = 1.0 if state.plus else 0.1
    if older and growth > 0.0:
        if not state.backing_off:
            state.backing_off = True
            return -step
        state.back_offs += 1
    elif older or growth >= 0.0 or state.back_offs == 0:
        state.backing_off, state.back_offs = False, 0
        return step if older or growth >= 0.0 else -step
    # As released, ACP+ cuts its rate by the most allowed here.
    return -math.inf if state.plus else -(1 - 0.5**state.back_offs) * backlog
