"""Daemons with named loops, and clients that read them."""

import signal
import time
from contextlib import contextmanager

import gotl
from support.daemons import PATIENCE_S, wait_for


def hub_and_robots(rig, *names):
    receiver = rig.receiver(wait=False)
    sensors = [rig.gateway(name, "--accept", "cmd/*", wait=False) for name in names or ["robot7"]]
    for sensor in sensors:
        sensor.ready().wait_up()
    wait_for(lambda: len(receiver.status()["gateways"]) == len(sensors))
    return receiver, *sensors


def take(client, kind=gotl.Sample, **fields):
    """The client's next item of this kind that has these attributes."""
    deadline_s = time.monotonic() + PATIENCE_S
    while (item := client.receive(deadline_s - time.monotonic())) is not None:
        if isinstance(item, kind) and all(getattr(item, name) == value for name, value in fields.items()):
            return item
    raise AssertionError(f"no {kind.__name__} with {fields}")


@contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)
