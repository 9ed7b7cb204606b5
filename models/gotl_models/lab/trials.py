"""Runs trials side by side, each in a process of its own, as far as the machine has cores to spare."""

import asyncio
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import ParamSpec, TypeVar

from gotl_models.lab.rig import when_orphaned
from gotl_protocol.errors import GotlError

_USABLE_SHARE = 0.6  # beyond this, trials wait for a core often enough to change their results
_PRECEDENCE = 15

P = ParamSpec("P")
T = TypeVar("T")


class Trials:
    def __init__(self, on_done: Callable[[], object] = lambda: None) -> None:
        self._all_cores = _USABLE_SHARE * len(os.sched_getaffinity(0))
        self._taken: list[float] = []
        self._turn = asyncio.Lock()
        self._freed = asyncio.Event()
        self._on_done = on_done

    async def run(self, cores: float, trial: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """`cores` is what the trial and its children are expected to use. Trials start in order.

        One that mostly sleeps, and so gives 0, starts at once.
        """
        async with self._turn if cores else nullcontext():
            while cores and any(self._taken) and sum(self._taken) + cores > self._all_cores:
                self._freed.clear()
                await self._freed.wait()
            self._taken.append(cores)
        try:
            result = await _in_process(partial(trial, *args, **kwargs))
        finally:
            self._taken.remove(cores)
            self._freed.set()
        self._on_done()
        return result


def take_precedence() -> None:
    """For a trial that is set up: put it and its children ahead of the trials that are still starting."""
    nice = os.getpriority(os.PRIO_PROCESS, 0) - _PRECEDENCE
    with suppress(PermissionError):
        for thread in _threads(os.getpid()):
            with suppress(ProcessLookupError):
                os.setpriority(os.PRIO_PROCESS, thread, nice)


def _threads(pid: int) -> Iterator[int]:
    """Those of the process and of its children."""
    for task in Path(f"/proc/{pid}/task").iterdir():
        yield int(task.name)
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        yield from _threads(int(child))


async def _in_process(trial: Callable[[], T]) -> T:
    process = await asyncio.create_subprocess_exec(
        *(*when_orphaned(signal.SIGTERM), sys.executable, "-P", "-m", __name__),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        process_group=0,
    )
    try:
        output, _ = await process.communicate(pickle.dumps(trial))
    finally:
        if process.returncode is None:
            process.terminate()
            await process.wait()
    if process.returncode:
        raise GotlError(f"a trial ended with code {process.returncode}")
    result: T | GotlError = pickle.loads(output)
    if isinstance(result, GotlError):
        raise result
    return result


def _work() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        result = pickle.load(sys.stdin.buffer)()
    except (GotlError, OSError) as error:
        result = GotlError(str(error))
    pickle.dump(result, sys.stdout.buffer)
    sys.stdout.flush()
    os._exit(0)  # a peer's library may have threads that are still waiting for the line


if __name__ == "__main__":
    _work()
