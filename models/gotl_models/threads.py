"""Threads for compiled code, which releases the GIL."""

import os
import signal
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def worker_threads() -> Iterator[Executor]:
    """A pool of one thread for each core, that Ctrl-C and SIGTERM do not wait for.

    A thread cannot be stopped, and may be half a minute from the end of a compilation or a long run.
    """
    # Importing polars makes a wait for a lock go on after Ctrl-C, unnoticed until the wait ends.
    signal.siginterrupt(signal.SIGINT, True)
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    interrupted = False
    try:
        yield pool
    except (KeyboardInterrupt, SystemExit):
        interrupted = True
        raise
    finally:
        pool.shutdown(wait=not interrupted, cancel_futures=True)
