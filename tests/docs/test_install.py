"""The wheel, installed as a user would: outside the checkout, without the lock file or any extra."""

import subprocess
import sys
from pathlib import Path

import pytest

from support import daemons
from support.broker import Fleet
from support.daemons import run_gotl, wait_for
from support.manual import DOCS

UV = Path(sys.executable).with_name("uv")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")

    def uv(*words):
        subprocess.run([UV, "--quiet", *words], cwd=folder, check=True)

    # Without --wheel it builds an sdist, and the wheel from that.
    uv("build", "--python", sys.executable, "--out-dir", folder, DOCS.parent)
    uv("venv", "--python", sys.executable, "venv")
    uv("pip", "install", "--python", "venv", *folder.glob("*.whl"))
    return folder / "venv"


def test_every_file_of_the_packages_is_in_the_wheel(installed):
    [site] = installed.glob("lib/*/site-packages")
    shipped = [
        file.relative_to(DOCS.parent / root)
        for root in ("protocol", "daemon", "models", "firmware/model")
        for file in (DOCS.parent / root).glob("gotl*/**/*.*")
        if file.suffix not in (".pyc", ".nbi", ".nbc")
    ]
    assert {Path("gotl/shipped/default.onnx"), Path("gotl_c/gotl.c")} <= set(shipped)
    assert [file for file in shipped if not (site / file).exists()] == []


def test_a_gateway_install_carries_a_sample_and_its_trace_through_a_broker(installed, monkeypatch):
    with Fleet() as fleet:
        fleet.trainer()
        monkeypatch.setattr(daemons, "GOTL", [installed / "bin/gotl"])
        receiver, sensor = fleet.pair(*fleet.config())
        sensor.app().ask({"x": 1.5})
        assert receiver.app().sample()["x"] == [1.5]
        wait_for(lambda: sensor.status()["fleet"]["counters"].get("batches_stored"))


def test_a_command_that_needs_the_extra_says_how_to_get_it(installed, monkeypatch):
    monkeypatch.setattr(daemons, "GOTL", [installed / "bin/gotl"])
    result = run_gotl("simulate", "lqg")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "pip install '.[train]'" in result.stderr
