import pytest

from support.daemons import Rig


@pytest.fixture
def rig():
    with Rig() as rig:
        yield rig
