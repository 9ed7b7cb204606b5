import json
import shlex

import pytest

from support.daemons import Rig, run_gotl
from support.manual import code_blocks


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "trend.py").write_text(code_blocks("reference/configuration.md#policies", "python")[0])
    return tmp_path


def test_the_manuals_policy_runs_in_the_simulator(folder):
    (command,) = (
        block for block in code_blocks("reference/configuration.md#policies") if "trend:Trend" in block
    )
    # It may be the first to compile the simulator.
    done = run_gotl(*shlex.split(command)[1:], "--json", cwd=folder, timeout=240)
    assert done.returncode == 0, done.stderr
    trend, everything = json.loads(done.stdout)["policies"]
    assert trend["median_mse"] < 10
    assert 0.05 < trend["admitted_share"] < everything["admitted_share"] / 2


@pytest.mark.parametrize("policy", ["trend:Trend,level=2.5", "zero-wait,plant=lqg,level=3"])
def test_a_policy_runs_live(folder, policy):
    with Rig() as rig:
        receiver = rig.receiver(wait=False)
        sensor = rig.sensor(
            "--policy", policy, "--no-guard", "--heartbeat-ms", 10_000, cwd=folder
        ).wait_state("up")
        controller, app = receiver.ready().app(), sensor.app()
        replies = [app.ask({"x": x}) for x in (0.1, 0.2, 0.1, 9.0)]
        assert [(reply["admitted"], reply["reason"]) for reply in replies] == [
            *[(False, "policy")] * 3,
            (True, "policy"),
        ]
        assert controller.until(x=[9.0])[-1]["step"] == 3
