import pytest

from support.daemons import Rig


@pytest.fixture
def rig():
    with Rig() as rig:
        yield rig


@pytest.fixture(scope="module")
def pair():
    """A receiver and a sensor of loops 1 to 20 that sends everything. Each test takes a loop of its own."""
    with Rig() as rig:
        loops = ",".join(map(str, range(2, 21)))
        receiver, sensor = rig.pair("--policy", "all", "--loop", loops, "--name", "fuzzed", "--accept", "*")
        yield receiver, sensor.wait_state("up", 20)
