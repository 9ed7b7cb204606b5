"""Builds a model's export and replays recorded runs through it, on the host and on an emulated Cortex-M3.

As a program it prints the figures of docs/research/simulated.md: python -m support.c_export [MODEL [STEPS]]
"""

import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

from gotl.plants.spec import PlantSpec, load_plant
from gotl.policies import load_policy
from gotl_models.export.source import c_files
from gotl_models.network.spec import load_network
from support.recording import record

FIRMWARE = Path(__file__).parents[2] / "firmware" / "model"
QEMU = "qemu-system-arm -M mps2-an385 -display none -serial none -monitor none -semihosting -icount shift=6"


class Replay(NamedTuple):
    steps: int
    different: int
    mean_instructions: int
    most_instructions: int
    state_bytes: int
    stack_bytes: int


def plant(base=None, **changes):
    return PlantSpec.model_validate(
        (load_plant(base).model_dump(exclude_unset=True) if base else {}) | changes
    )


def runs():
    """Plant, network, loops, share of the steps, and the sensors' settings."""
    testbed, standard = load_network("testbed"), load_network("ieee802154")
    bursty, lossy = standard.changed(burst_share=0.2, burst_ms=80.0), standard.changed(loss=0.3)
    far = standard.changed(delay_ms=40.0, jitter_ms=20.0, loss=0.05)
    outages = standard.changed(burst_share=0.2, burst_ms=1000.0)
    jumps = {"size": 10.0, "every_s": 1.5}
    return [
        (plant("lqg"), testbed, 5, 0.08, {}),
        (plant("lqg", A=0.9), standard.changed(loss=0.45), 2, 0.04, {"limits": [(-0.5, 0.5)]}),
        (plant("lqg", period_ms=2, A=1.03, B=0.2), standard, 3, 0.05, {}),
        (plant("lqg", A=1.05), far, 1, 0.05, {"hold": False}),
        (plant("lqg"), standard.changed(loss=0.1), 1, 0.05, {"hold": False}),
        (plant("lqg", A=0.9), outages, 2, 0.03, {"mishaps": 0.01, "heartbeat_ms": 1000.0}),
        (plant(A=1.0, noise=1.0), outages, 2, 0.02, {"mishaps": 0.01, "max_rate_hz": 8.0}),
        (plant("pid"), bursty, 3, 0.1, {"limits": [(-6.0, 9.0)]}),
        (plant("lqg", A=1.05, noise=1e-3), far, 2, 0.06, {"max_rate_hz": 15.0}),
        (plant("lqg", set_point={"values": [0.0, 20.0], "every_s": 2.0}), lossy, 2, 0.07, {}),
        (plant("lqg", period_ms=500, sensor={"quantum": 3.0}), standard.changed(loss=0.15), 2, 0.05, {}),
        (plant("lqg", period_ms=1000), standard.changed(loss=0.05), 2, 0.02, {"may_stretch": False}),
        (plant(A=1.0, noise=1000.0), testbed, 8, 0.1, {}),
        (plant(A=1.0, noise=0.0, disturbance=jumps), lossy, 2, 0.05, {}),
        (plant(A=0.9, noise=0.01, disturbance=jumps), testbed, 3, 0.03, {}),
        (plant("cart-pole"), testbed, 4, 0.15, {}),
        (plant(A=[[0.99 * (i == j) for j in range(4)] for i in range(4)], noise=1.0), bursty, 2, 0.05, {}),
    ]


def record_runs(policy, steps):
    """The events for each length of sample, and a count of the reasons and kinds of frame in them."""
    events, kinds = defaultdict(bytes), Counter()
    for seed, (spec, network, loops, share, settings) in enumerate(runs()):
        events[spec.states] += record(
            spec, network, policy, loops, round(share * steps), seed, kinds, **settings
        )
    return events, kinds


def export(policy, components, folder, events=b""):
    folder.mkdir(exist_ok=True)
    for name, text in c_files(policy.model, policy.card, components).items():
        (folder / name).write_text(text)
    (folder / "events.bin").write_bytes(events)
    return folder


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def make(folder, target):
    return run("make", "-s", "-C", FIRMWARE, f"EXPORT={folder}", target)


def on_host(folder):
    make(folder, folder / "replay")
    return Replay(*map(int, run(folder / "replay", cwd=folder).split()))


def on_cortex_m3(folder):
    make(folder, folder / "replay.elf")
    return Replay(*map(int, run(*QEMU.split(), "-kernel", "replay.elf", cwd=folder).split()))


def flash_bytes(folder):
    text, data, bss = map(int, make(folder, "size").splitlines()[1].split()[:3])
    assert data == bss == 0
    return text


def main(model="default", steps="100000"):
    policy = load_policy(model)
    print(f"{policy.name}\n")
    print(
        "| Components | Steps | Differ, host | Differ, M3 | Flash | State + stack | Instructions, mean / most |"
    )
    print("|---|---|---|---|---|---|---|")
    for components, events in record_runs(policy, int(steps))[0].items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = export(policy, components, Path(scratch), events)
            host, m3 = on_host(folder), on_cortex_m3(folder)
            print(
                f"| {components} | {m3.steps:,} | {host.different} | {m3.different} | {flash_bytes(folder):,} "
                f"| {m3.state_bytes:,} + {m3.stack_bytes:,} | {m3.mean_instructions:,} / {m3.most_instructions:,} |"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
