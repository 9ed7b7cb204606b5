"""MQTT topics. A gateway writes only under its own name, so that a broker's ACL can keep gateways apart.

gotl/SITE/up/GATEWAY/DAEMON/traces      batches
gotl/SITE/up/GATEWAY/DAEMON/presence    retained
gotl/SITE/down/GATEWAY/DAEMON/receipt   signed
gotl/SITE/all/order                     signed, retained
gotl/SITE/all/models/SHA256             retained; vouched for by its hash in the order
"""

import re
from typing import NamedTuple

NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"
TRACES, PRESENCE = "traces", "presence"
EVERYTHING_UP = "gotl/+/up/#"

_UP = re.compile(f"gotl/({NAME})/up/({NAME})/({NAME})/({TRACES}|{PRESENCE})")


class Address(NamedTuple):
    site: str
    gateway: str
    daemon: str

    @property
    def name(self) -> str:
        """Unique within the site."""
        return f"{self.gateway}/{self.daemon}"

    def up(self, kind: str) -> str:
        return f"gotl/{self.site}/up/{self.name}/{kind}"

    @property
    def receipts(self) -> str:
        return f"gotl/{self.site}/down/{self.name}/receipt"


def parse_up(topic: str) -> tuple[Address, str] | None:
    match = _UP.fullmatch(topic)
    return (Address(match[1], match[2], match[3]), match[4]) if match else None


def order_topic(site: str) -> str:
    return f"gotl/{site}/all/order"


def model_topic(site: str, sha256: str) -> str:
    return f"gotl/{site}/all/models/{sha256}"
