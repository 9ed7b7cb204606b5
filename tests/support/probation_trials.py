"""Simulated probations: a loop's past under one policy, then its samples under another.

Run as a program, it prints the false alarms and the time to roll back.
"""

import numpy as np

from gotl.plants.spec import load_plant
from gotl.policies import load_policy
from gotl_models.network.spec import load_network
from gotl_models.sim.scenario import LoopSpec, Scenario, Sender
from gotl_protocol.fleet.probation import BLOCK_SAMPLES, LEAST_BASELINE_BLOCKS, ErrorWatch

BASELINE_BLOCKS = 120
PROBATION_SAMPLES = 3000
SILENT = "rate,every=1000000"


def blocks(policy, plant, loops, network, seeds):
    """For each loop of each run, the sum of squares and the sender's estimate of loss in each block."""
    spec = LoopSpec(load_plant(plant), Sender(load_policy(policy)))
    scenario = Scenario(network, [spec] * loops, seconds=102)
    for seed in seeds:
        for rows in scenario.log(seed):
            rows = rows[500:9500]
            lost = rows["delay_steps"][rows["sent"]] == 0
            weights = (1 - 1 / 64) ** np.arange(len(lost))
            loss = np.convolve(lost, weights)[: len(lost)] / weights.cumsum()
            loss = loss[np.maximum(rows["sent"].cumsum() - 1, 0)][BLOCK_SAMPLES - 1 :: BLOCK_SAMPLES]
            squares = np.minimum(abs(rows["x"][:, 0]), 1e100) ** 2
            yield list(zip(squares.reshape(-1, BLOCK_SAMPLES).sum(1), loss, strict=True))


def probation(before, after, baseline_blocks=BASELINE_BLOCKS):
    """The samples until the rollback; None if the model passes."""
    watch = ErrorWatch()
    for squares, loss in before[BASELINE_BLOCKS - baseline_blocks : BASELINE_BLOCKS]:
        watch.observe(BLOCK_SAMPLES, squares, loss)
    watch.begin_trial(judge_error=True)
    for count, (squares, loss) in enumerate(after[BASELINE_BLOCKS:], 1):
        watch.observe(BLOCK_SAMPLES, squares, loss)
        if watch.fault:
            return count * BLOCK_SAMPLES
        if watch.has_passed(PROBATION_SAMPLES):
            break
    return None


def scaled(run, factor):
    return [(factor * squares, loss) for squares, loss in run]


def main():
    seeds = range(2000, 2020)
    for policy in ("default", "paper-lqg"):
        for loops, loss in ((3, 0.0), (5, 0.0), (8, 0.0), (4, 0.2)):
            network = load_network("testbed").changed(loss=loss)
            runs, silent = (
                [run for plant in ("lqg", "pid") for run in blocks(each, plant, loops, network, seeds)]
                for each in (policy, SILENT)
            )
            cases = {
                "unchanged": [probation(run, run) for run in runs],
                "unchanged, shortest baseline": [probation(run, run, LEAST_BASELINE_BLOCKS) for run in runs],
                "error doubled": [probation(run, scaled(run, 2)) for run in runs],
                "error tripled": [probation(run, scaled(run, 3)) for run in runs],
                "never sends": [probation(*pair) for pair in zip(runs, silent, strict=True)],
            }
            if policy != "default":
                better = (
                    run for plant in ("lqg", "pid") for run in blocks("default", plant, loops, network, seeds)
                )
                cases["replaced by default"] = [probation(*pair) for pair in zip(runs, better, strict=True)]
            print(f"{policy}, {loops} loops, {loss:.0%} loss, {len(runs)} probations")
            for name, results in cases.items():
                took = list(filter(None, results))
                after = f", after {np.median(took):.0f} samples" if took else ""
                print(f"  {name}: {len(took) / len(runs):.1%} go back{after}")


if __name__ == "__main__":
    main()
