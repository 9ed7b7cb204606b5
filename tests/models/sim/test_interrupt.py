"""Ctrl-C and SIGTERM end a command whose threads are busy in code that cannot be stopped."""

import os
import signal
import subprocess

import pytest

from support.daemons import GOTL, PATIENCE_S, wait_for

STUCK = """
import pathlib, threading
import polars  # as training does; it changes how SIGINT is taken

class Stuck:
    def decide(self, loop, now_ms):
        pathlib.Path("busy").touch()
        threading.Event().wait()
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_does_not_wait_for_worker_threads(ending, tmp_path):
    (tmp_path / "stuck.py").write_text(STUCK)
    # A background job ignores SIGINT.
    process = subprocess.Popen(
        ["env", "--default-signal=INT", *GOTL, "simulate", "lqg", "--policy", "stuck:Stuck"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        stderr=subprocess.PIPE,
    )
    try:
        wait_for(lambda: (tmp_path / "busy").exists() or process.poll() is not None, 240)
        process.send_signal(ending)
        assert process.communicate(timeout=PATIENCE_S)[1] == b""
        assert process.returncode == 128 + ending
    finally:
        process.kill()
