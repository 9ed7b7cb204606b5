"""Simulated probations: a loop's past under one policy, then its samples under another.

Run as a program, it prints the false alarms and the time to roll back that docs/fleet.md quotes.
"""

import numpy as np

from gotl.plants.spec import load_plant
from gotl.policies import load_policy
from gotl_models.network.spec import load_network
from gotl_models.sim.scenario import LoopSpec, Scenario, Sender
from gotl_protocol.fleet.probation import BLOCK_SAMPLES, Watch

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
    watch = Watch()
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


def main(policies=("default", "paper-lqg", "threshold,level=3"), seeds=range(1000, 1020)):
    for loops, loss in ((3, 0.0), (5, 0.0), (8, 0.0), (4, 0.2)):
        network = load_network("testbed").changed(loss=loss)
        for plant in ("lqg", "pid"):
            silent = list(blocks(SILENT, plant, loops, network, seeds))
            for policy in policies:
                runs = list(blocks(policy, plant, loops, network, seeds))
                alarms = [sum(probation(run, run, past) is not None for run in runs) for past in (120, 32)]
                took = [probation(*pair) or np.inf for pair in zip(runs, silent, strict=True)]
                print(
                    f"{loops} {plant} loops, {loss:.0%} loss, {policy}: {alarms[0]} false alarms in {len(runs)} "
                    f"({alarms[1]} on the shortest baseline); a silent model lasts {np.median(took):.0f} samples, "
                    f"and passes {np.isinf(took).sum()} times"
                )


if __name__ == "__main__":
    main()
