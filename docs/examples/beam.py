"""Plays a plant and its controller, one pair for each loop. Usage: python beam.py PLANT.toml LOOPS SECONDS

The plant speaks to sensorLOOP.sock and the controller to receiver.sock. Only u passes between them directly.
"""

import sys
import time
import tomllib
from pathlib import Path

import numpy as np

import gotl

plant = tomllib.loads(Path(sys.argv[1]).read_text())
a, b, gain = (np.array(matrix) for matrix in (plant["A"], plant["B"], plant["controller"]["Kp"]))
period_s = plant["period_ms"] / 1000
loops, steps = range(1, int(sys.argv[2]) + 1), round(float(sys.argv[3]) / period_s)

rng = np.random.default_rng()
sensors = {loop: gotl.Sensor(f"sensor{loop}.sock") for loop in loops}
predictors = {loop: gotl.Predictor(a, b) for loop in loops}
states = {loop: [np.zeros(len(a))] for loop in loops}

with gotl.Receiver("receiver.sock") as receiver:
    began_s = time.monotonic()
    for step in range(steps):
        for loop in loops:
            sensors[loop].send(states[loop][-1], step)
        time.sleep(max(0.0, began_s + (step + 1) * period_s - time.monotonic()))
        for loop, predictor in predictors.items():
            sample = receiver.latest(loop)
            # The receiver starts with the last sample that it has, which may be from an earlier run.
            if sample and sample.step <= step:
                predictor.update(sample)
            u = np.zeros(len(gain)) if receiver.is_stale(loop) else -gain @ predictor.x
            predictor.advance(u)
            receiver.report(loop, predictor.step, u)
            states[loop].append(a @ states[loop][-1] + b @ u + rng.normal(0, plant["noise"]))

for loop in loops:
    print(f"loop {loop}: RMS of each state", np.sqrt(np.square(states[loop]).mean(axis=0)).round(4))
