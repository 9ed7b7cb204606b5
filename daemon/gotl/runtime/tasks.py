"""Running coroutines side by side, making sure that they end, and waiting for a limited time."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine
from typing import Any


async def first_of(*coroutines: Coroutine[Any, Any, object]) -> None:
    """Run them until one ends, stop the others, and raise what the first raised."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await stop(*tasks)
    for task in done:
        task.result()


async def stop(*tasks: asyncio.Task[Any]) -> None:
    # Python 3.11's wait_for, which the MQTT library uses, can swallow a cancellation; so it is repeated.
    while running := [task for task in tasks if not task.done()]:
        for task in running:
            task.cancel()
        await asyncio.wait(running, timeout=0.5)
    for task in tasks:
        if not task.cancelled():
            task.exception()


async def is_set_within(event: asyncio.Event, longest_s: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(longest_s):
            await event.wait()
    return event.is_set()


async def nap(event: asyncio.Event, longest_s: float) -> None:
    """Wait until `event` is set or the time is up, and clear it."""
    await is_set_within(event, longest_s)
    event.clear()


async def until(condition: Callable[[], object], longest_s: float, every_s: float = 0.01) -> bool:
    deadline_s = time.monotonic() + longest_s
    while not (met := condition()) and time.monotonic() < deadline_s:
        await asyncio.sleep(every_s)
    return bool(met)
