"""A central scheduler in the style of WiSwarm: a floor for the distributed policies, not a rival.

It sees every loop's true error, and at each step grants one loop a slot that loses nothing and arrives in
time for the next input. The network and the senders' settings play no part.
"""

from collections.abc import Sequence
from typing import Any

from gotl_models.compiled import lean_kernel
from gotl_models.network.spec import AnyNetwork
from gotl_models.sim.brains import Workspace
from gotl_models.sim.engine import switch, tick
from gotl_models.sim.scenario import LoopSpec, Scenario
from gotl_models.sim.state import Run
from gotl_protocol.control import receive
from gotl_protocol.errors import GotlError


@lean_kernel
def _schedule(run: Run, by_age: bool) -> None:
    period_ms = run.members[0].period_ms
    for step in range(int(run.end_ms / period_ms)):
        now_ms = step * period_ms
        scored = now_ms >= run.warmup_ms
        chosen, most = -1, -1.0
        for index in range(len(run.members)):
            member = run.members[index]
            if now_ms >= member.switch_ms:
                switch(run, index, now_ms)
            if not (member.on and tick(member, now_ms, scored)):
                continue
            plant, controller = member.plant, member.plant.controller
            priority = 0.0
            for i in range(controller.states):
                priority += plant.weights[i] * (plant.measured[i] - controller.estimate[i]) ** 2
            if by_age:
                # Whittle's index of the age, on a link that loses nothing.
                age = controller.step - controller.sample_step
                priority *= age * (age + 1) / 2
            if priority > most:
                chosen, most = index, priority
        if chosen >= 0:
            member = run.members[chosen]
            receive(member.plant.controller, member.plant.controller.step, member.plant.measured)
            member.fresh_ms = now_ms
            member.tally.admitted += scored
            member.tally.sent += scored
            member.tally.delivered += scored


class Scheduled(Scenario):
    """The loops of a scenario under the scheduler. Without `by_age` the largest error goes first."""

    def __init__(
        self,
        network: AnyNetwork,
        loops: Sequence[LoopSpec],
        seconds: float,
        warmup_s: float,
        by_age: bool = True,
    ) -> None:
        if len({loop.plant.period_ms for loop in loops}) > 1:
            raise GotlError("the central scheduler needs loops with one period")
        if any(loop.plant.remote for loop in loops):
            raise GotlError("the central scheduler has no link to send commands over")
        super().__init__(network, loops, seconds, warmup_s)
        self._by_age = by_age

    def _run(self, seed: int, work: Workspace | None, log: Any) -> Run:
        run = self._start(seed, log)
        _schedule(run, self._by_age)
        return run
