"""The way back, for plants whose commands cross the link.

The receiver's sending half is a second gateway with its own Path, Loops and Packer, and each such plant has a
second member in it. The controller acts half a period before the plant moves, so a quick link changes nothing.
"""

import math

import numpy as np
from numpy.typing import NDArray

from gotl_models.plants.dynamics import steer
from gotl_models.sim.state import Member, Run
from gotl_protocol.admission.loop import take_sample
from gotl_protocol.session.session import DEFAULT_MAX_DELAY_MS


def plan_command(run: Run, member: Member, now_ms: float) -> None:
    """The plant has just moved. Without a fresh command for this long, its actuator hears `stale` and lets go."""
    if now_ms - member.commanded_ms > DEFAULT_MAX_DELAY_MS:
        for j in range(member.plant.controller.inputs):
            member.plant.held[j] = 0.0
    twin = run.members[member.twin]
    twin.on, twin.tick_ms = True, now_ms + member.period_ms / 2
    gateway = run.gateways[twin.gateway]
    gateway.tick_ms = min(gateway.tick_ms, twin.tick_ms)
    run.wake_ms[twin.gateway] = min(run.wake_ms[twin.gateway], twin.tick_ms)


def make_command(run: Run, i: int, now_ms: float) -> None:
    """Every command is sent, changed or not."""
    twin = run.members[i]
    member = run.members[twin.twin]
    steer(member.plant)
    controller = member.plant.controller
    take_sample(run.loops[i], controller.u, controller.inputs, controller.step, now_ms)
    twin.spell, twin.tick_ms, twin.sampled, twin.admit = member.spell, math.inf, True, True


def take_command(member: Member, spell: float, step: int, u: NDArray[np.float64], now_ms: float) -> None:
    plant = member.plant
    if spell == member.spell and step > plant.held_step:
        plant.held_step, member.commanded_ms = step, now_ms
        for j in range(plant.controller.inputs):
            plant.held[j] = u[j]
