"""How soon fresh samples reach the controller once a broken path is whole again."""

import json
import random
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from urllib.parse import urlsplit

from gotl_models.lab.latency.relay import BLACKOUT, CLEAN, FaultyRelay
from gotl_models.lab.latency.witness import Witness
from gotl_models.lab.process import LabDaemon, free_port, udp_url
from gotl_models.lab.rig import LabRig
from gotl_models.progress import Advance
from gotl_protocol.errors import GotlError

BLACKOUT_ENDS, RECEIVER_RESTARTS, SENSOR_RESTARTS, REPLUG = FAULTS = (
    "a blackout",
    "a killed receiver is ready again",
    "a killed sensor is ready again",
    "a replug",
)
# Some outages end before the ends give each other up, and some after.
_OUTAGE_S = (0.3, 4.0)
_CALM_S = 0.5

Step = Callable[[], object]


def recovery_times_s(trials: int, policy: str, advance: Advance) -> dict[str, list[float]]:
    times_s: dict[str, list[float]] = {}
    draw, own = random.Random(0), ("--loop", 1, "--policy", policy)

    def measure(name: str, witness: Witness, cut: Step, mend: Step) -> None:
        for _ in range(trials):
            witness.time_to_flow_s()
            time.sleep(_CALM_S)
            cut()
            time.sleep(draw.uniform(*_OUTAGE_S))
            mend()
            times_s.setdefault(name, []).append(witness.time_to_flow_s())
            advance(1)
        if witness.wrong:
            raise GotlError(f"after {name}, the controller got wrong lines: {dict(witness.wrong)}")

    with ExitStack() as stack:
        rig, port = stack.enter_context(LabRig()), free_port()
        relay = stack.enter_context(FaultyRelay(port))
        receiver = LabDaemon(rig, "receiver", "receiver", udp_url(port))
        sensor = LabDaemon(rig, "sensor", "sensor", relay.url, *own)
        witness = stack.enter_context(Witness(sensor.socket, receiver.socket))
        measure(BLACKOUT_ENDS, witness, *(partial(setattr, relay, "faults", f) for f in (BLACKOUT, CLEAN)))
        measure(RECEIVER_RESTARTS, witness, receiver.kill, receiver.start)
        measure(SENSOR_RESTARTS, witness, sensor.kill, sensor.start)
    with LabRig() as rig:
        links = _plug(rig)
        receiver = LabDaemon(rig, "receiver", "receiver", links[0])
        sensor = LabDaemon(rig, "sensor", "sensor", links[1], *own)
        with Witness(sensor.socket, receiver.socket) as witness:
            measure(REPLUG, witness, partial(_unplug, rig), partial(_plug, rig))
    return times_s


def _plug(rig: LabRig) -> list[str]:
    """Start a radio, and give the receiver's and the sensor's port names that stay the same, as udev would."""
    rig.radio("ieee802154", 1)
    offered = json.loads((rig.folder / "radio.out").read_bytes())
    links = []
    for number, url in enumerate(map(urlsplit, (offered["receiver"], offered["sensors"]["1"]))):
        name = rig.folder / f"port{number}"
        name.symlink_to(url.path)
        links.append(f"serial://{name}?{url.query}")
    return links


def _unplug(rig: LabRig) -> None:
    for name in rig.folder.glob("port*"):
        name.unlink()
    rig.stop("radio")
