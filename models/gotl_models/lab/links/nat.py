"""Whether commands reach a gateway behind NAT: at first, after a long silence, and at a new address."""

import asyncio
import math
import time
from itertools import count

from gotl_models.lab.apps import App
from gotl_models.lab.links import daemons
from gotl_models.lab.links.sections import BenchSetup, Measured, Row
from gotl_models.lab.namespaces import Bottleneck, LabNetwork
from gotl_models.lab.rig import LabRig

_DELAY_MS = 20
_RETRY_S = 0.2
_GIVE_UP_S = 40.0


async def run(bench: BenchSetup) -> list[Measured]:
    silence_s = 2 if bench.quick else 300
    rows = await asyncio.gather(
        bench.trials.run(0.0, first_commands, silence_s),
        bench.trials.run(0.0, first_commands, silence_s, "--heartbeat-ms", "25000"),
    )
    columns = {
        "settings": "Settings",
        "at_first_ms": "At first (ms)",
        "after_silence_ms": f"After {silence_s} s with no sample (ms)",
        "after_new_address_ms": "After a change of address (ms)",
    }
    title = f"Time until a command arrives through NAT, with {_DELAY_MS} ms each way"
    return [Measured("nat", "live", title, columns, list(rows))]


def first_commands(silence_s: float, *words: str) -> Row:
    numbers = count()

    def first_command_ms(moving: bool) -> float:
        """Command five times a second until one arrives. A robot that is moving reports as often."""
        began_s, first = time.monotonic(), next(numbers)
        while (now_s := time.monotonic()) < began_s + _GIVE_UP_S:
            number = next(numbers)
            console.write([{"loop": "speed", "to": daemons.GATEWAY, "value": number}])
            robot.write([{"loop": "odometry", "value": number}] if moving else [])
            while (left_s := now_s + _RETRY_S - time.monotonic()) > 0:
                if any(line.get("value", first) > first for line in robot.read(left_s)):
                    return 1000 * (time.monotonic() - began_s)
        return math.inf

    with LabNetwork(Bottleneck(delay_ms=_DELAY_MS, nat=True)) as network, LabRig() as rig:
        receiver, (sensor,) = daemons.start(rig, network, network.gateways, "--accept", "speed", *words)
        with App(sensor.socket) as robot, App(receiver.socket) as console:
            robot.write([{"subscribe": ["speed"]}])
            row: Row = {"settings": f"`{' '.join(words)}`" if words else "defaults"}
            row["at_first_ms"] = first_command_ms(moving=False)
            time.sleep(silence_s)
            row["after_silence_ms"] = first_command_ms(moving=False)
            network.renumber(network.gateway)
            row["after_new_address_ms"] = first_command_ms(moving=True)
            return row
