"""System programs that some tests need."""

import os
import shutil

import pytest


def need(name, hint):
    """Return the program's path. Without it the test is skipped, or fails where skips are not allowed."""
    path = shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin")
    if path is None:
        give_up = pytest.fail if os.environ.get("GOTL_NO_SKIPS") else pytest.skip
        give_up(f"{name} is not installed: {hint}")
    return path
