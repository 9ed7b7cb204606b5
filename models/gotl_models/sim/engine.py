"""The simulator's event loop: plants tick, senders decide, frames cross the channel, receivers answer."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gotl_models.compiled import lean_kernel
from gotl_models.network.channel import ARRIVED, DONE, Channel, advance, next_event_ms, seed_channel, submit
from gotl_models.plants.dynamics import squared_error, state_error, step_plant
from gotl_models.sim.brains import PYTHON, Workspace, decide
from gotl_models.sim.state import Member, Row
from gotl_protocol.admission.loop import (
    KEEPALIVE,
    NO_FRAME,
    REPEAT,
    next_deadline_ms,
    next_frame,
    on_done,
    settle,
    take_sample,
)
from gotl_protocol.admission.signal import set_reference
from gotl_protocol.codecs.log import round_trip
from gotl_protocol.control import receive
from gotl_protocol.decision import POLICY, REPLACE, Decision
from gotl_protocol.rng import exponential, reseed, uniform
from gotl_protocol.window import RING, bitmap_before, is_new, mark_seen, on_ack
from gotl_protocol.wire.frames import SYNC_BYTES

FINISHED = -1
LATE_EXTRA_BYTES = 2

_STREAMS_PER_LOOP = 4
# A frame's token: 32 bits of payload (an ACK's bitmap, or whether to answer), its number, and the spell.
_SEQ_SHIFT, _SPELL_SHIFT = 32, 58
MAX_FRAMES_PER_LOOP = 1 << (_SPELL_SHIFT - _SEQ_SHIFT)
_SPELLS = 32


class Run(NamedTuple):
    members: list[Member]
    fresh: list[Member]  # as they were at the start
    channels: list[Channel]  # just one
    wake_ms: NDArray[np.float64]
    log: list[list[Row]]  # for each member; of length zero to keep none
    warmup_ms: float
    end_ms: float


@lean_kernel
def start(run: Run, seed: int) -> None:
    seed_channel(run.channels[0], seed)
    for i in range(len(run.members)):
        member = run.members[i]
        reseed(member.plant.rng, seed, _STREAMS_PER_LOOP * i)
        reseed(member.timing, seed, _STREAMS_PER_LOOP * i + 1)
        reseed(member.churn, seed, _STREAMS_PER_LOOP * i + 2)
        reseed(member.brain.rules.random.rng, seed, _STREAMS_PER_LOOP * i + 3)
        if member.mean_off_ms > 0.0:
            member.on = uniform(member.churn) * (member.mean_on_ms + member.mean_off_ms) < member.mean_on_ms
            member.switch_ms = exponential(member.churn) * (
                member.mean_on_ms if member.on else member.mean_off_ms
            )
        member.grid_ms = member.period_ms * uniform(member.timing)
        run.wake_ms[i] = member.tick_ms = member.grid_ms if member.on else member.switch_ms


def switch(member: Member, fresh: Member, now_ms: float) -> None:
    """Stop a loop, or start it afresh. Its policy carries on, and sees the tick count start again."""
    member.on = not member.on
    member.switch_ms = now_ms + exponential(member.churn) * (
        member.mean_on_ms if member.on else member.mean_off_ms
    )
    if member.on:
        noise = member.plant.rng.state
        member.plant, member.loop, member.seen = fresh.plant, fresh.loop, fresh.seen
        reseed(member.plant.rng, noise, member.spell)
        member.grid_ms = member.fresh_ms = now_ms
        member.in_radio = 0
    else:
        member.spell += 1
        member.tick_ms = member.switch_ms


def tick(member: Member, now_ms: float, scored: bool) -> bool:
    """Step the plant. Return whether the sensor has a sample."""
    plant = member.plant
    step_plant(plant)
    states = plant.controller.states
    if scored:
        tally = member.tally
        error = squared_error(plant)
        tally.steps += 1
        tally.squared_error += error
        tally.peak_squared_error = max(tally.peak_squared_error, error)
        tally.longest_gap_ms = max(tally.longest_gap_ms, now_ms - member.fresh_ms)
        outside = False
        for i in range(states):
            outside = outside or not member.low[i] <= plant.x[i] <= member.high[i]
            size = abs(state_error(plant, i))
            tally.state_squared_error[i] += size * size
            tally.state_peak[i] = max(tally.state_peak[i], size)
        tally.violations += outside
    member.grid_ms += member.period_ms + member.drift_ms * exponential(member.timing)
    member.tick_ms = member.grid_ms
    if member.jitter_ms > 0.0:
        member.tick_ms = max(member.grid_ms + member.jitter_ms * uniform(member.timing), now_ms)
    if member.missed > 0.0 and uniform(member.timing) < member.missed:
        return False
    if member.told_reference:
        set_reference(member.loop.signal, plant.controller.reference, states)
    member.newest_step = plant.controller.step
    take_sample(member.loop, plant.measured, states, now_ms)
    return True


def _settle(member: Member, log: list[Row], decision: Decision, now_ms: float, scored: bool) -> None:
    admitted, reason = settle(member.loop, decision, now_ms)
    member.loop.waiting_ask |= member.always_ask
    if scored:
        member.tally.admitted += admitted
        member.tally.guard_trips += reason != POLICY and reason != REPLACE
    if len(log) > 0:
        row, controller = log[member.rows], member.plant.controller
        member.rows += 1
        row.spell, row.step, row.time_ms = member.spell, controller.step, now_ms
        row.admitted, row.reason = admitted, reason
        for i in range(controller.states):
            row.x[i] = member.plant.measured[i]
            row.reference[i] = controller.reference[i]
        for i in range(controller.inputs):
            row.u[i] = controller.u[i]


def _send(member: Member, index: int, channel: Channel, log: list[Row], now_ms: float, scored: bool) -> float:
    """Send what is due, and return when the member next needs attention."""
    loop = member.loop
    if loop.signal.tick < 0:
        return member.tick_ms
    kind, seq, ask = next_frame(loop, now_ms)
    if kind != NO_FRAME:
        slot, states = seq % RING, loop.signal.count
        size = SYNC_BYTES
        member.frame_step[slot] = -1
        if kind != KEEPALIVE:
            size = member.sample_bytes + (LATE_EXTRA_BYTES if kind == REPEAT else 0)
            member.frame_step[slot] = member.newest_step
            member.frame_row[slot] = member.rows - 1
            for i in range(states):
                member.values[i] = loop.signal.components[i].x
            _encode(member, states)
            for i in range(states):
                member.frame_values[slot * states + i] = member.values[i]
            member.tally.sent += scored
            if len(log) > 0:
                log[member.rows - 1].sent = True
                log[member.rows - 1].asked |= ask
        member.in_radio += submit(channel, now_ms, index, True, size, _token(member, seq, int(ask)))
    return min(member.tick_ms, next_deadline_ms(loop))


def _encode(member: Member, states: int) -> None:
    """Round `member.values` as the codec would."""
    if member.bits == 32:
        for i in range(states):
            member.values[i] = float(np.float32(member.values[i]))
    elif member.bits < 32:
        round_trip(member.values, states, member.bits, member.values)


def _token(member: Member, seq: int, payload: int) -> int:
    return (member.spell % _SPELLS) << _SPELL_SHIFT | seq << _SEQ_SHIFT | payload


def _deliver(member: Member, seq: int, log: list[Row], now_ms: float, scored: bool) -> None:
    controller = member.plant.controller
    slot, states = seq % RING, controller.states
    step = member.frame_step[slot]
    if step < 0:
        return
    member.tally.delivered += scored
    if len(log) > 0 and log[member.frame_row[slot]].delay_steps == 0:
        log[member.frame_row[slot]].delay_steps = controller.step - step + 1
    if step > controller.sample_step:
        member.fresh_ms = now_ms
        for i in range(states):
            member.values[i] = member.frame_values[slot * states + i]
        receive(controller, step, member.values)


def _on_report(member: Member, channel: Channel, event: int, log: list[Row], scored: bool) -> None:
    out, window = channel.out, member.loop.window
    seq = (out.token >> _SEQ_SHIFT) % MAX_FRAMES_PER_LOOP
    payload = out.token & ((1 << _SEQ_SHIFT) - 1)
    if event == DONE:
        member.in_radio -= 1
        if member.in_radio == 0:
            on_done(member.loop, out.on_air, out.time_ms)
    elif out.uplink:
        if is_new(member.seen, seq) and seq >= window.next_seq - RING:
            mark_seen(member.seen, seq)
            _deliver(member, seq, log, out.time_ms, scored)
            if payload:
                token = _token(member, seq, bitmap_before(member.seen, seq))
                submit(channel, out.time_ms, out.loop, False, member.ack_bytes, token)
    elif on_ack(window, seq, payload, out.time_ms):
        member.tally.acks += scored
        member.tally.rtt_ms += window.rtt_ms[seq % RING] * scored
        if len(log) > 0 and member.frame_step[seq % RING] >= 0:
            log[member.frame_row[seq % RING]].rtt_ms = window.rtt_ms[seq % RING]


@lean_kernel
def resume(run: Run, work: Workspace, asked: int, answer: Decision) -> int:
    """Run to the end and return FINISHED, or return the index of a member whose policy is Python code.

    The caller then passes that index as `asked`, with the policy's answer. At first `asked` is FINISHED.
    """
    channel, wake_ms = run.channels[0], run.wake_ms
    if asked != FINISHED:
        member, now_ms = run.members[asked], wake_ms[asked]
        _settle(member, run.log[asked], answer, now_ms, now_ms >= run.warmup_ms)
        wake_ms[asked] = _send(member, asked, channel, run.log[asked], now_ms, now_ms >= run.warmup_ms)
    while True:
        index, now_ms = 0, math.inf
        for i in range(len(wake_ms)):
            if wake_ms[i] < now_ms:
                index, now_ms = i, wake_ms[i]
        while next_event_ms(channel) <= min(now_ms, run.end_ms):
            event, out = advance(channel), channel.out
            member = run.members[out.loop]
            wanted = event == ARRIVED or (event == DONE and out.uplink)
            if wanted and out.token >> _SPELL_SHIFT == member.spell % _SPELLS:
                _on_report(member, channel, event, run.log[out.loop], out.time_ms >= run.warmup_ms)
                due_ms = max(next_deadline_ms(member.loop), out.time_ms)
                wake_ms[out.loop] = min(wake_ms[out.loop], due_ms)
                if due_ms < now_ms:
                    index, now_ms = out.loop, due_ms
        if now_ms > run.end_ms:
            return FINISHED
        member, log, scored = run.members[index], run.log[index], now_ms >= run.warmup_ms
        if now_ms >= member.switch_ms:
            switch(member, run.fresh[index], now_ms)
            if not member.on:
                wake_ms[index] = member.tick_ms
                continue
        if now_ms >= member.tick_ms and tick(member, now_ms, scored):
            if member.brain.kind == PYTHON:
                return index
            _settle(member, log, decide(member.brain, member.loop, now_ms, work), now_ms, scored)
        wake_ms[index] = _send(member, index, channel, log, now_ms, scored)
