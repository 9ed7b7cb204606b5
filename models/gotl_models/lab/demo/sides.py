"""Two emulated IP links that are alike and run at the same time: gotl on one, a plain relay on the other."""

import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from gotl.runtime.files import write_atomic
from gotl_models.lab.apps import App, wait_until_up
from gotl_models.lab.demo.plain import PlainEnd
from gotl_models.lab.process import LabDaemon
from gotl_models.lab.rig import LabRig
from gotl_models.network.capacity import capacity_of
from gotl_models.network.ip_spec import IpNetwork
from gotl_protocol.errors import GotlError

GATEWAY = "robot"


class Sides(NamedTuple):
    sensor: App
    receiver: App
    plain_sensor: PlainEnd
    plain_receiver: PlainEnd


@contextmanager
def both_sides(network: IpNetwork, seed: int, *words: object) -> Iterator[Sides]:
    """The network's schedule begins as the block does. `words` are for the sensor."""
    with ExitStack() as stack:
        ours, theirs = stack.enter_context(LabRig()), stack.enter_context(LabRig())
        began_s = {}
        for rig in (ours, theirs):
            rig.radio(_write(rig, network), 1, "--seed", seed)
            began_s[rig] = time.monotonic()
        receiver = LabDaemon(ours, "receiver", "receiver", ours.receiver_url())
        sensor = LabDaemon(ours, "sensor", "sensor", ours.sensor_url(1), "--name", GATEWAY, *words)
        wait_until_up(ours, sensor.socket)
        period_s = capacity_of(network).times_ms[-1] / 1000
        for rig, zero_s in began_s.items():
            _write(rig, network.changed(start_s=(zero_s - time.monotonic()) % period_s))
            rig.processes["radio"].send_signal(signal.SIGHUP)
        try:
            yield Sides(
                stack.enter_context(App(sensor.socket)),
                stack.enter_context(App(receiver.socket)),
                stack.enter_context(PlainEnd(theirs.sensor_url(1))),
                stack.enter_context(PlainEnd(theirs.receiver_url(), listens=True)),
            )
        except (GotlError, OSError):
            ours.check()  # the daemon's own last words say more
            raise
        ours.check()
        theirs.check()


def _write(rig: LabRig, network: IpNetwork) -> str:
    write_atomic(rig.folder / "link.toml", network.to_toml().encode(), 0o600)
    return str(rig.folder / "link.toml")
