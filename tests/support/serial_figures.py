"""Prints the figures of docs/research/simulated.md: real endpoints, emulated links, virtual time."""

import random
import statistics
import sys
import time
from contextlib import ExitStack

from gotl_models.lab.apps import App
from gotl_models.lab.process import LabDaemon
from gotl_models.lab.rig import LabRig
from gotl_models.network.modem import Modem
from support.radio_worlds import crowd_before_receiver, overload_modem

SEEDS = range(100, 103)


def modems():
    print("air, bit/s | loops | max_frame | overflowed | median age | three frames and a turnaround", end="")
    print(" | air used by values | stops | slowest stop")
    for air_bps in (2400, 9600, 19200, 64000):
        for loops, max_frame in ((1, 116), (10, 116), (10, 50)):
            runs = [overload_modem(air_bps, loops, max_frame, 30, seed, byte_errors=1e-4) for seed in SEEDS]
            delays_ms = [delay_ms for run in runs for delay_ms in run.stop_delays_ms]
            cells = (
                sum(run.overflowed_bytes for run in runs),
                f"{statistics.fmean(run.age_ms for run in runs):.0f} ms",
                f"{3 * statistics.fmean(run.frame_ms for run in runs) + Modem.turnaround_ms:.0f} ms",
                f"{statistics.fmean(run.used for run in runs):.0%}",
                f"{len(delays_ms)} of {sum(run.stops for run in runs)}",
                f"{max(delays_ms):.0f} ms",
            )
            print(air_bps, loops, max_frame, *cells, sep=" | ", flush=True)


def crowd():
    took_ms = [crowd_before_receiver(20, seed) for seed in range(100, 112)]
    for name, times_ms in zip(("start", "restart"), zip(*took_ms, strict=True), strict=True):
        print(f"Twenty gateways live after their receiver's {name}, ms:", *sorted(map(round, times_ms)))


def daemons(gateways=20):
    """As `crowd`, with a process for each gateway on `gotl radio`, in real time. It needs an idle machine."""
    with LabRig() as rig, ExitStack() as stack:
        rig.radio("re-mote", gateways)
        loops = range(1, gateways + 1)
        sensors = [LabDaemon(rig, f"sensor{n}", "sensor", rig.sensor_url(n), "--loop", n) for n in loops]
        apps = [stack.enter_context(App(sensor.socket)) for sensor in sensors]

        def tick():
            for app in apps:
                app.write([{"x": [random.gauss()], "reply": False}])
            time.sleep(0.05)

        took_ms = []
        for _ in range(6):
            for _ in range(50):
                tick()
            receiver = LabDaemon(rig, "receiver", "receiver", rig.receiver_url())
            began_s, live = time.monotonic(), set()
            with App(receiver.socket) as controller:
                while len(live) < gateways:
                    tick()
                    live |= {line["loop"] for line in controller.read() if "x" in line}
            took_ms.append(round(1000 * (time.monotonic() - began_s)))
            receiver.kill()
    print("Twenty daemons live after their receiver's start, and after five restarts, ms:", *took_ms)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("modems", "crowd"):
        {"modems": modems, "crowd": crowd, "daemons": daemons}[name]()
