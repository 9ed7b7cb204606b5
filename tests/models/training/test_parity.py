"""The same events must give the same state in the live daemon, the simulator and the trainer."""

import json
import random
import time

import numpy as np
import pytest

from gotl.client import Sensor
from gotl.plants.spec import load_plant
from gotl.policies import load_policy
from gotl_models.lab.rig import LabRig
from gotl_models.network.spec import load_network
from gotl_models.paper.states import replay_states
from gotl_models.sim.scenario import LoopSpec, Scenario, Sender
from gotl_models.sim.traces import simulated_traces
from gotl_models.traces.sources import read_sources
from gotl_protocol.policies.observation.paper import PAPER_INPUTS, encode_paper

SPY = """
import json, random
from gotl_protocol.decision import Decision
from gotl_protocol.policies.observation.paper import PAPER_INPUTS
from gotl_protocol.policies.qnetwork import PAPER, observe

class Spy:
    '''Notes what the shipped network is shown, and admits in bursts so that the radio is overloaded at times.'''

    def __init__(self):
        self.random = random.Random(1)

    def decide(self, loop, now_ms):
        inputs = [0.0] * PAPER_INPUTS
        observe(PAPER, 1.0, loop, now_ms, inputs)
        with open("inputs.jsonl", "a") as file:
            print(json.dumps(inputs), file=file)
        return Decision(self.random.random() < (0.7 if loop.signal.tick % 200 > 150 else 0.2), True)
"""


@pytest.fixture(autouse=True)
def spy(tmp_path, monkeypatch):
    (tmp_path / "parity_spy.py").write_text(SPY)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def trainers_inputs(table):
    states = replay_states(table)
    rows = [[0.0] * PAPER_INPUTS for _ in range(len(table))]
    for row, *state in zip(
        rows, states.tags.tolist(), states.throughput.tolist(), states.x.tolist(), strict=True
    ):
        encode_paper(*state, row)
    return rows


def spied_inputs(tmp_path):
    rows = [json.loads(line) for line in (tmp_path / "inputs.jsonl").read_text().splitlines()]
    assert np.ptp(rows, axis=0)[-4:].all(), "tags, throughput and x must vary, or agreement proves little"
    return rows


def test_the_live_daemon_and_the_trainers_compiled_core_agree(tmp_path):
    noise = random.Random(0)
    with LabRig() as rig:
        rig.radio("testbed", 1)
        rig.receiver()
        # A trace does not say when a repeat went out, so none may.
        options = "--record-dir", tmp_path / "traces", "--heartbeat-ms", 60000, "--no-guard", "--no-hold"
        rig.sensor(1, "--policy", "parity_spy:Spy", *options)
        rig.wait_until_up()
        with Sensor(rig.sensor_sockets[1], timeout_s=30) as sensor:
            for step in range(400):
                sensor.send(noise.gauss(3, 20), step, reference=3 if step == 100 else None)
                time.sleep(0.01)
    table = read_sources([tmp_path / "traces"])
    # A trace has each round trip, but not when the daemon got to read the report, which may be a sample later.
    same = [a == b for a, b in zip(trainers_inputs(table), spied_inputs(tmp_path), strict=True)]
    assert np.mean(same) > 0.95


def test_the_compiled_simulator_and_the_trainer_agree(tmp_path):
    def loop(policy):
        return LoopSpec(
            load_plant("lqg"), Sender(load_policy(policy), guard=False, hold=False, heartbeat_ms=np.inf)
        )

    scenario = Scenario(load_network("testbed"), [loop("parity_spy:Spy"), loop("random")], seconds=20)
    table = simulated_traces(scenario, [0]).filter(loop=1)
    assert trainers_inputs(table) == spied_inputs(tmp_path)
