"""The parts of the benchmark, which run side by side."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NamedTuple

from gotl_models.lab.links import control_cases, nat, sharing, signal_cases, simulated, stops
from gotl_models.lab.links.sections import BenchSetup, Measured
from gotl_protocol.errors import GotlError


class Part(NamedTuple):
    run: Callable[[BenchSetup], Coroutine[Any, Any, list[Measured]]]
    """It does its work through `bench.trials.run`, so as not to take a live run's core."""
    live: bool = True
    """Whether it needs network namespaces and the peers."""


# In the order of the report.
PARTS = {
    "simulated": Part(simulated.run, live=False),
    "control": Part(control_cases.narrow),
    "changing": Part(control_cases.changing),
    "trace": Part(control_cases.on_traces),
    "sharing": Part(sharing.run),
    "tolerance": Part(control_cases.with_tolerance),
    "tags": Part(signal_cases.tags),
    "budget": Part(signal_cases.budget),
    "rest": Part(signal_cases.rest),
    "stops": Part(stops.run),
    "nat": Part(nat.run),
}


async def run_parts(bench: BenchSetup, names: Sequence[str]) -> tuple[list[Measured], list[str]]:
    """The sections, and why any part failed. A failure does not cost the other parts their results."""
    failures = []

    async def run(name: str) -> list[Measured]:
        try:
            return await PARTS[name].run(bench)
        except GotlError as error:
            failures.append(f"the part {name} failed: {error}")
            return []

    found = await asyncio.gather(*map(run, names))
    return [section for sections in found for section in sections], failures
