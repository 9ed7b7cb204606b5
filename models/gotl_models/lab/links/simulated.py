"""The simulated part of `gotl bench links`. The simulator is imported only in the process that runs it."""

from typing import Any

from gotl_models.lab.links.sections import BenchSetup, Measured


async def run(bench: BenchSetup) -> list[Measured]:
    options = {name: value for name, value in vars(bench).items() if name != "trials"}
    return await bench.trials.run(2.0, _tables, options)


def _tables(options: dict[str, Any]) -> list[Measured]:
    from gotl_models.lab.links.simulated_tables import TABLES, Setup

    return [table(Setup(**options)) for table in TABLES]
