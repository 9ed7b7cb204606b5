import json
import subprocess
import sys
from pathlib import Path

import pytest

from gotl_models.lab.demo.rendezvous import CODEBOOK
from support.daemons import Rig, run_gotl, wait_for

OTHER = Path(__file__).parents[2] / "formats" / "codebook-1.json"


def test_symbols_reach_the_controller_and_another_codebook_is_refused():
    table = json.loads(CODEBOOK.read_text())["encoders"][0]
    with Rig() as rig:
        receiver, sensor = rig.receiver("--codec", CODEBOOK, wait=False), rig.sensor("--codec", CODEBOOK)
        stranger = rig.sensor("--codec", OTHER, loop=2)
        controller, agent = receiver.ready().app(), sensor.wait_state("up").app()
        for cell in (1, 1, 2, 9, 30, 64):
            assert agent.ask({"x": cell})["admitted"]
            assert controller.sample()["x"] == [table[cell]]
        assert "no observation 65" in agent.ask({"x": 65})["error"]
        for end in (stranger, receiver):
            wait_for(lambda end=end: "codec" in json.dumps([e for e in end.events() if e["level"] != "info"]))
        assert "same --codec" in json.dumps(stranger.loop(2))


def test_twelve_states_cross_in_the_few_bit_code():
    state = [(-10.0) ** power for power in range(-3, 9)]
    with Rig() as rig:
        receiver = rig.receiver("--codec", "log12", wait=False)
        sensor = rig.sensor("--codec", "log12", "--policy", "all")
        controller = receiver.ready().app()
        sensor.wait_state("up").app().ask({"x": state})
        assert controller.sample()["x"] == pytest.approx(state, rel=0.03)


def test_the_demo_steers_the_agents_to_the_goal():
    done = run_gotl("demo", "rendezvous", "--seconds", 1, "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["score"] > 0 and result["lost_messages"] < result["messages"]


def test_the_demo_needs_no_training_library():
    extras = "{'numba', 'scipy', 'jax', 'onnx', 'polars', 'matplotlib', 'gymnasium'}"
    code = f"import sys, gotl_models.lab.demo.rendezvous; print({extras} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
