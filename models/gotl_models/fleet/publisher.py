"""Keeps each site's order, and the models that it names, retained at the broker."""

import asyncio
import time
from collections import Counter

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from gotl.fleet.bus import BrokerSession, Bus
from gotl.monitoring.events import Report
from gotl_models.fleet.registry import Registry
from gotl_models.fleet.site import Site
from gotl_protocol.errors import GotlError
from gotl_protocol.fleet.messages import Release, sign
from gotl_protocol.fleet.topics import model_topic, order_topic

_TRIES = 2
_GIVE_UP_S = 600.0  # a connection after that tries again, since the broker may have been put right


class Publisher:
    def __init__(self, registry: Registry, bus: Bus, key: Ed25519PrivateKey, report: Report) -> None:
        self._registry, self._bus, self._key, self._report = registry, bus, key, report
        self._tries: Counter[Release] = Counter()
        self._given_up: dict[Release, str] = {}
        self._given_up_s: dict[Release, float] = {}
        self._retained: dict[str, set[str]] = {}

    def problems(self, site: Site) -> list[str]:
        fleet = site.record.order.fleet
        return (
            [f"version {fleet.version}: {self._given_up[fleet]}"] if fleet and fleet in self._given_up else []
        )

    async def serve(self, session: BrokerSession) -> None:
        """Each connection starts from nothing, since a broker may have forgotten everything."""
        told: dict[str, int] = {}
        sent: set[str] = set()
        while True:
            for site in list(self._registry.sites.values()):
                order = site.record.order
                if told.get(site.name) == order.serial:
                    continue
                topics = {
                    model_topic(site.name, each.sha256): each for each in (order.fleet, order.canary) if each
                }
                for topic, release in topics.items():
                    if topic not in sent and await self._send_model(site, topic, release):
                        sent.add(topic)
                if order is not site.record.order:
                    continue
                await session.retain(order_topic(site.name), sign(self._key, order_topic(site.name), order))
                for topic in self._retained.get(site.name, set()) - topics.keys():
                    await session.retain(topic, b"")
                    sent.discard(topic)
                told[site.name], self._retained[site.name] = order.serial, set(topics)
            await asyncio.sleep(0.1)

    async def _send_model(self, site: Site, topic: str, release: Release) -> bool:
        if release in self._given_up and time.monotonic() < self._given_up_s[release] + _GIVE_UP_S:
            return False
        try:
            model = self._registry.read_model(release.sha256)
        except GotlError as error:
            self._give_up(site, release, str(error))
            return False
        while self._tries[release] < _TRIES:
            if await self._bus.retain_large(topic, model):
                del self._tries[release]
                self._given_up.pop(release, None)
                return True
            self._tries[release] += 1
        remedy = "raise its max_packet_size, check the trainer's ACL and link speed, or compress the model"
        self._give_up(site, release, f"the broker does not take this model of {len(model):,} bytes; {remedy}")
        return False

    def _give_up(self, site: Site, release: Release, reason: str) -> None:
        self._given_up[release], self._given_up_s[release] = reason, time.monotonic()
        del self._tries[release]
        self._report("model_not_sent", site=site.name, version=release.version, reason=reason)
        # Sensors that already run the fleet's model keep it.
        if release == site.record.order.canary:
            site.roll_back(reason, time.time())
            self._registry.save(site)
