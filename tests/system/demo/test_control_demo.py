import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

from gotl_models.lab.demo import picture
from gotl_models.lab.demo.control import DemoRun, LoopResult
from support.daemons import run_gotl, wait_for

# The command as on a gateway, where no training library can be imported.
GATEWAY = """
import sys
sys.modules.update(dict.fromkeys("numba scipy polars onnx jax optax matplotlib gymnasium cma".split()))
from gotl.cli.main import main
main()
"""


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


def start(folder, *words):
    command = [sys.executable, "-c", GATEWAY, "demo", *map(str, words)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | {"TMPDIR": str(folder)}, **pipes)


def children(process):
    return list(map(int, Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()))


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_the_papers_policy_beats_a_relay_through_real_daemons(folder, tmp_path):
    demo = start(
        folder, "--policy", "paper", "--loops", 3, "--seconds", 4, "--json", "--svg", tmp_path / "a.svg"
    )
    out, errors = demo.communicate()
    assert demo.returncode == 0, errors
    ours, relay = map(json.loads(out).get, ("gotl", "relay"))
    assert [loop["model"].split("@")[0] for loop in ours["loops"]] == ["paper-lqg", "paper-pid", "paper-lqg"]
    assert all(0 < loop["admitted_share"] < 0.6 and loop["rtt_ms"] > 10 for loop in ours["loops"])
    assert all(loop["admitted_share"] == 1 for loop in relay["loops"])
    assert 1 < ours["median_mse"] < relay["median_mse"]
    assert "relay" in "".join(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    assert not list(folder.iterdir())


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_no_process_outlives_it(folder, ending):
    with start(folder, "--policy", "all", "--loops", 1, "--seconds", 600) as demo:
        try:
            wait_for(lambda: len(list(folder.glob("*/*.sock"))) == 2)
            started = children(demo)
        finally:
            demo.send_signal(ending)
        assert "Traceback" not in demo.communicate()[1]
    assert len(started) == 3
    wait_for(lambda: not any(map(is_running, started)))
    assert ending == signal.SIGKILL or (demo.returncode, list(folder.iterdir())) == (128 + ending, [])


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["--policy", "nonesuch"], 2, "unknown policy"),
        (["--network", "nonesuch"], 1, "no network"),
        (["--seconds", "nan"], 2, "--seconds"),
        (["--loops", "21"], 2, "--loops"),
        (["fleet", "--policy", "all"], 2, "does not take --policy"),
    ],
)
def test_a_mistake_gets_one_line(words, code, message):
    result = run_gotl("demo", *words)
    assert (result.returncode, result.stderr.count("\n")) == (code, 1)
    assert message in result.stderr


def test_the_plot_puts_each_error_at_its_place_on_the_axis():
    def steady(title, rms):
        return DemoRun(title, [LoopResult(1, "lqg", "[bold]", [rms**2] * 100, [True] * 100)], seconds=1)

    report = picture.report([steady("gotl", 1.5), steady("relay", 150.0)], "testbed", ascii_only=True)
    text = "\n".join(getattr(part, "plain", "") for part in report.renderables)
    rows = {line[:8].strip(): (line[8], line[50]) for line in text.splitlines() if len(line) == picture.WIDTH}
    assert [rows[label] for label in ("1", "10", "100")] == [(":", "#"), (" ", "#"), (" ", ":")]
    assert "10,000 times" in text
    assert "Policy: [bold]" in text
