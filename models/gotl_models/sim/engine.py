"""The simulator's event loop: plants tick, policies decide, gateways send. It drives the core as a daemon does."""

import math

import numpy as np

from gotl_models.compiled import lean_kernel
from gotl_models.network.channel import ARRIVED, DONE
from gotl_models.plants.dynamics import squared_error, state_error, step_plant
from gotl_models.sim.brains import PYTHON, Workspace, decide
from gotl_models.sim.commands import make_command, plan_command
from gotl_models.sim.frames import COMMANDS, poll, take_frame, take_report
from gotl_models.sim.medium import advance, next_event_ms, seed_medium
from gotl_models.sim.state import Member, Run, SimGateway
from gotl_protocol.admission.loop import Loop, take_sample
from gotl_protocol.admission.signal import set_reference
from gotl_protocol.decision import POLICY, Decision
from gotl_protocol.path.path import has_room, on_done
from gotl_protocol.path.pricing import admit, brief, needs_policy, resend
from gotl_protocol.rng import exponential, reseed, uniform
from gotl_protocol.window import RING, UNKNOWN

FINISHED = -1

_STREAMS_PER_LOOP = 4


@lean_kernel
def start(run: Run, seed: int) -> None:
    seed_medium(run.medium, seed)
    for index in range(len(run.gateways)):
        gateway = run.gateways[index]
        for i in range(gateway.first, gateway.end):
            member = run.members[i]
            reseed(member.plant.rng, seed, _STREAMS_PER_LOOP * i)
            reseed(member.timing, seed, _STREAMS_PER_LOOP * member.clock + 1)
            reseed(member.churn, seed, _STREAMS_PER_LOOP * i + 2)
            reseed(member.brain.rules.random.rng, seed, _STREAMS_PER_LOOP * i + 3)
            if member.mean_off_ms > 0.0:
                member.on = (
                    uniform(member.churn) * (member.mean_on_ms + member.mean_off_ms) < member.mean_on_ms
                )
                _plan_switch(member, 0.0)
            member.grid_ms = member.period_ms * uniform(member.timing)
            member.tick_ms = member.grid_ms if member.on else member.switch_ms
            gateway.tick_ms = min(gateway.tick_ms, member.tick_ms)
        run.wake_ms[index] = gateway.tick_ms


def _plan_switch(member: Member, now_ms: float) -> None:
    mean_ms = member.mean_on_ms if member.on else member.mean_off_ms
    member.switch_ms = now_ms + exponential(member.churn) * mean_ms


def switch(run: Run, i: int, now_ms: float) -> None:
    """Stop a loop, or start it afresh. Its policy carries on, and sees the tick count start again."""
    member, loop = run.members[i], run.loops[i]
    member.on = not member.on
    _plan_switch(member, now_ms)
    if not member.on:
        member.spell += 1
        member.tick_ms = member.switch_ms
        loop.waiting = loop.unsent = False
        loop.window.next_seq += RING  # so that no news of its frames concerns its next life
        return
    noise, listed, parked, seq = member.plant.rng.state, loop.listed, loop.parked, loop.window.next_seq
    member.plant = run.fresh[i].plant
    run.loops[i] = run.fresh_loops[i]
    reseed(member.plant.rng, noise, member.spell)
    member.grid_ms = member.tick_ms = member.fresh_ms = now_ms
    loop.listed, loop.parked, loop.newer_seq = listed, parked, seq
    loop.window.next_seq, loop.window.confirmed_seq = seq, seq - 1
    for slot in range(RING):
        loop.window.tick[slot], loop.window.fate[slot] = -(2**40), UNKNOWN


def tick(member: Member, now_ms: float, scored: bool) -> bool:
    """Step the plant. Return whether the sensor has a sample."""
    plant = member.plant
    step_plant(plant)
    if scored:
        tally = member.tally
        error = squared_error(plant)
        tally.steps += 1
        tally.squared_error += error
        tally.peak_squared_error = max(tally.peak_squared_error, error)
        tally.longest_gap_ms = max(tally.longest_gap_ms, now_ms - member.fresh_ms)
        outside = False
        for i in range(plant.controller.states):
            outside = outside or not member.low[i] <= plant.x[i] <= member.high[i]
            size = abs(state_error(plant, i))
            tally.state_squared_error[i] += size * size
            tally.state_peak[i] = max(tally.state_peak[i], size)
        tally.violations += outside
    member.grid_ms += member.period_ms + member.drift_ms * exponential(member.timing)
    member.tick_ms = member.grid_ms
    if member.jitter_ms > 0.0:
        member.tick_ms = max(member.grid_ms + member.jitter_ms * uniform(member.timing), now_ms)
    return not (member.missed > 0.0 and uniform(member.timing) < member.missed)


def _take(member: Member, loop: Loop, free: bool, now_ms: float) -> None:
    controller = member.plant.controller
    if member.told_reference:
        set_reference(loop.signal, controller.reference, controller.states)
    for i in range(controller.states):
        x = member.plant.measured[i]
        member.values[i] = float(np.float32(x)) if member.single else x
    take_sample(loop, member.values, controller.states, controller.step, now_ms, free)
    member.sampled = True


def _keep(member: Member, decision: Decision) -> None:
    member.admit, member.ask_ack, member.delay_ms, member.reason, member.worth = decision


def _ask_policies(run: Run, gateway: SimGateway, first: int, work: Workspace, now_ms: float) -> int:
    """Tick the gateway's loops from `first` on. Stops at one whose policy is Python code, and returns it."""
    for i in range(first, gateway.end):
        member, loop = run.members[i], run.loops[i]
        if now_ms >= member.switch_ms:
            switch(run, i, now_ms)
        if not member.on or now_ms < member.tick_ms:
            continue
        if not gateway.uplink:
            make_command(run, i, now_ms)
            continue
        has_sample = tick(member, now_ms, now_ms >= run.warmup_ms)
        if member.twin >= 0:
            plan_command(run, member, now_ms)
        if has_sample:
            _take(member, loop, has_room(gateway.path), now_ms)
            if not needs_policy(gateway.path, loop):
                _keep(member, Decision(True, False, 0.0, POLICY, 0.0))
                continue
            brief(gateway.path, loop)
            if member.brain.kind == PYTHON:
                return i
            _keep(member, decide(member.brain, loop, now_ms, work))
    return FINISHED


def _admit_samples(run: Run, gateway: SimGateway, now_ms: float) -> None:
    loops = run.loops[gateway.first : gateway.end]
    gateway.tick_ms, gateway.on = math.inf, False
    for i in range(gateway.first, gateway.end):
        member, loop = run.members[i], run.loops[i]
        gateway.tick_ms = min(gateway.tick_ms, member.tick_ms)
        gateway.on = gateway.on or member.on
        if not member.sampled:
            continue
        member.sampled = False
        decision = Decision(member.admit, member.ask_ack, member.delay_ms, member.reason, member.worth)
        reason = admit(gateway.path, gateway.packer, loops, i - gateway.first, decision, now_ms)
        # Guard or no guard, a loop opens with a sample. The paper's networks hardly send until one is answered.
        if loop.sent_tick < 0 and not loop.waiting:
            resend(gateway.packer, loops, i - gateway.first, now_ms)
        if now_ms >= run.warmup_ms:
            member.tally.admitted += loop.waiting
        if len(run.log[i]) > 0:
            row, controller = run.log[i][member.rows], member.plant.controller
            member.rows += 1
            row.spell, row.step, row.time_ms = member.spell, controller.step, now_ms
            row.admitted, row.reason = loop.waiting, reason
            row.price, row.bytes_per_ms = gateway.path.price, gateway.path.pace.bytes_per_ms
            row.queue_ms = gateway.path.pace.queue_ms
            for j in range(controller.states):
                row.x[j] = member.plant.measured[j]
                row.reference[j] = controller.reference[j]
            for j in range(controller.inputs):
                row.u[j] = controller.u[j]


def _next_gateway(run: Run) -> int:
    """Let the network run until a gateway needs attention, and return that gateway."""
    wake_ms, index = run.wake_ms, 0
    for i in range(1, len(wake_ms)):
        if wake_ms[i] < wake_ms[index]:
            index = i
    while True:
        now_ms = next_event_ms(run.medium)
        if now_ms > min(wake_ms[index], run.end_ms):
            return index
        kind, owner, uplink, token, on_air = advance(run.medium)
        # Frames of the receiver's half go the other way, and belong to the gateway's twin.
        if token >= COMMANDS:
            owner, uplink, token = owner + len(run.gateways) // 2, not uplink, token - COMMANDS
        if kind == ARRIVED and uplink:
            take_frame(run, owner, token, now_ms)
            continue
        if kind == ARRIVED:
            take_report(run, owner, token, now_ms)
        elif kind == DONE and uplink and run.gateways[owner].hears_radio:
            on_done(run.gateways[owner].path, token >> 1, on_air, now_ms)
        else:
            continue
        wake_ms[owner] = now_ms
        return owner


@lean_kernel
def resume(run: Run, work: Workspace, asked: int, answer: Decision) -> int:
    """Run to the end and return FINISHED, or return the index of a member whose policy is Python code.

    The caller then passes that index as `asked`, with the policy's answer. At first `asked` is FINISHED.
    """
    while True:
        if asked == FINISHED:
            index = _next_gateway(run)
            first = run.gateways[index].first
        else:
            _keep(run.members[asked], answer)
            index, first = run.members[asked].gateway, asked + 1
        gateway, now_ms = run.gateways[index], run.wake_ms[index]
        if now_ms > run.end_ms:
            return FINISHED
        if now_ms >= gateway.tick_ms:
            asked = _ask_policies(run, gateway, first, work, now_ms)
            if asked != FINISHED:
                return asked
            _admit_samples(run, gateway, now_ms)
        # A timer never fires early, and rounding must not make it fire for ever.
        due_ms = max(poll(run, index, now_ms), now_ms + 1e-3) if gateway.on else math.inf
        run.wake_ms[index] = min(gateway.tick_ms, due_ms)
