import os

import distributed
import pytest

from gotl_models.network.spec import load_network
from gotl_models.sim.jobs import jobs
from gotl_protocol.errors import GotlError

NAMES = ["testbed", "ieee802154", "testbed"]


def test_a_cluster_gives_what_the_local_cores_give():
    with jobs() as mapper:
        local = mapper(load_network, NAMES)
    options = {"host": "127.0.0.1", "dashboard_address": None, "n_workers": 1, "threads_per_worker": 1}
    with distributed.LocalCluster(**options) as cluster, jobs(cluster.scheduler_address) as mapper:
        assert mapper(load_network, iter(NAMES)) == local
        assert mapper(os.readlink, ["/proc/self"]) != [str(os.getpid())]
        with pytest.raises(GotlError, match="no network 'missing'"):
            mapper(load_network, ["missing"])


def test_an_address_that_makes_no_sense_is_named():
    with pytest.raises(GotlError, match="cannot reach a Dask scheduler at nonsense://"), jobs("nonsense://"):
        pass
