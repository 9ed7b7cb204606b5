"""The simulated part of `gotl bench links`. The simulator is imported only in the process that runs it."""

from pathlib import Path

from gotl_models.lab.links.sections import BenchSetup, Measured


async def run(bench: BenchSetup) -> list[Measured]:
    setup = bench.seconds, bench.seed, bench.quick, list(bench.traces), bench.trace_scale
    return await bench.trials.run(2.0, _tables, *setup)


def _tables(seconds: float, seed: int, quick: bool, traces: list[Path], trace_scale: float) -> list[Measured]:
    from gotl_models.lab.links.simulated_tables import TABLES, Setup

    return [table(Setup(seconds, seed, quick, traces, trace_scale)) for table in TABLES]
