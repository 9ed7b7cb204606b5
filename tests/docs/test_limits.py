"""Input just past a limit that the manual states is refused, in a line that names the limit."""

from pathlib import Path

import pytest

from gotl.plants.spec import load_plant
from gotl.runtime.codecs import load_codec
from gotl.service.config import SensorConfig, load_config
from gotl_models.codebook.tasks import load_task
from gotl_models.network.spec import load_network
from gotl_protocol.errors import GotlError
from support.daemons import run_gotl


def load_sensor(path):
    return load_config(SensorConfig, Path(path), {"link": "udp://127.0.0.1:7600", "key_file": "key"})


FILES = {
    "inputs": (load_plant, f"A = 1\nB = {[[1] * 13]}", "1 to 12 inputs"),
    "set points": (load_plant, f"A = 1\n[set_point]\nvalues = {[1] * 9}", "at most 8"),
    "queue": (load_network, "base = 'testbed'\nqueue_frames = 17", "16"),
    "attempts": (load_network, "base = 'testbed'\nattempts = 33", "32"),
    "time": (load_network, "base = 'testbed'\ndelay_ms = 501", "500"),
    "cells": (load_task, "width = 41\nheight = 25\ngoal = 1", "1,?024"),
    "agents": (load_task, "size = 8\ngoal = 1\nagents = 33", "32"),
    "socket path": (load_sensor, f"loop = 1\nsocket = '/{'s' * 107}'", "107"),
    "loops": (load_sensor, f"loop = {list(range(1025))}\nsocket = '/s'", "1,?024"),
    "loop id": (load_sensor, "loop = 65536\nsocket = '/s'", "65,?535"),
}


@pytest.mark.parametrize(("load", "text", "limit"), FILES.values(), ids=FILES)
def test_a_file_past_a_limit_is_refused(load, text, limit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("given.toml").write_text(text)
    with pytest.raises(GotlError, match=limit):
        load("given.toml")


@pytest.mark.parametrize(("load", "name", "mib"), [(load_plant, "a.toml", 16), (load_codec, "a.json", 64)])
def test_a_file_that_is_too_large_is_refused(load, name, mib, tmp_path):
    with (tmp_path / name).open("wb") as file:
        file.truncate(mib * 2**20 + 1)
    with pytest.raises(GotlError, match=f"{mib} MiB"):
        load(str(tmp_path / name))


@pytest.mark.parametrize(
    ("words", "limit"),
    [("demo --loops 21", "20"), ("demo --seconds 3601", "3600"), ("radio --loops 65", "64")],
)
def test_an_option_past_a_limit_is_refused(words, limit):
    result = run_gotl(*words.split())
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert limit in result.stderr
