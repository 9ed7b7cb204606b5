import os

import pytest

from support.programs import need


@pytest.fixture
def namespaces():
    need("tc", "apt install iproute2")
    need("nft", "apt install nftables")
    if os.geteuid():
        (pytest.fail if os.environ.get("GOTL_NO_SKIPS") else pytest.skip)("network namespaces need root")
