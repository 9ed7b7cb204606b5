"""gotl's daemons on a test network: a receiver at the centre, and a sensor on each gateway."""

from collections.abc import Sequence
from typing import NamedTuple

from gotl_models.lab.apps import wait_until_up
from gotl_models.lab.namespaces import LabNetwork, Namespace
from gotl_models.lab.process import LabDaemon
from gotl_models.lab.rig import LabRig

GATEWAY = "gateway0"

_PORT = 4750


class Daemons(NamedTuple):
    receiver: LabDaemon
    sensors: list[LabDaemon]


def start(rig: LabRig, network: LabNetwork, gateways: Sequence[Namespace], *words: object) -> Daemons:
    """Return once every session is up. `words` are for the sensors, of which the first is named GATEWAY."""
    link = f"udp://{network.centre.address}:{_PORT}"
    receiver, sensors = LabDaemon(rig, "receiver", "receiver", link), []
    for number, host in enumerate(gateways):
        with host.entered():
            name = f"gateway{number}"
            sensors.append(LabDaemon(rig, name, "sensor", link, "--name", name, *words))
    for sensor in sensors:
        wait_until_up(rig, sensor.socket)
    return Daemons(receiver, sensors)
