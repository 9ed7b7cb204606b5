"""Traffic through two daemons for the length of a fault, with every reply and delivery checked."""

import time
from contextlib import contextmanager

from gotl_models.lab.latency.witness import Witness
from gotl_models.lab.process import cpu_s
from support.daemons import PATIENCE_S, wait_for


def flows(witness):
    assert witness.time_to_flow_s(PATIENCE_S) < PATIENCE_S, "no fresh sample reached the controller"


def is_answered(witness, more=20):
    before = witness.counts["answered"]
    wait_for(lambda: witness.counts["answered"] >= before + more)


@contextmanager
def watched(sensor, receiver, **options):
    """Samples must flow at the end of the block, and nothing wrong may have been delivered."""
    with Witness(sensor.socket, receiver.socket, **options) as witness:
        yield witness
        flows(witness)
    assert not witness.wrong, witness.wrong


def core_share(daemon, seconds):
    """CPU time, which a loaded machine does not inflate. A daemon that spins takes all that it is given."""
    before_s = cpu_s(daemon.process.pid)
    time.sleep(seconds)
    return (cpu_s(daemon.process.pid) - before_s) / seconds
