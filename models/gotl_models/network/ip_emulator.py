"""The modelled IP link with a callback for each datagram. Time is an argument; `ports` supplies it."""

import itertools
from collections import Counter
from collections.abc import Callable

from gotl_models.network import ip
from gotl_models.network.capacity import capacity_of
from gotl_models.network.ip_spec import IpNetwork

MAX_PAYLOAD_BYTES = ip.MTU_BYTES - ip.HEADER_BYTES


class Route:
    def __init__(self, network: IpNetwork, seed: int) -> None:
        self.link = ip.new_link(network, seed)
        self.counts: Counter[str] = Counter()
        self._capacity = capacity_of(network)
        self._flights: dict[int, Callable[[], None]] = {}
        self._tokens = itertools.count()

    def change(self, network: IpNetwork, now_ms: float) -> None:
        """Datagrams under way keep the times that they were given."""
        self.run_until(now_ms)
        self._capacity = capacity_of(network)
        self.link.parameters = ip.parameters_of(network)
        ip.start_traffic(self.link, now_ms)

    @property
    def next_event_ms(self) -> float:
        return ip.next_event_ms(self.link)

    def send(
        self, now_ms: float, gateway: int, uplink: bool, size_bytes: int, on_arrival: Callable[[], None]
    ) -> None:
        self.run_until(now_ms)
        self.counts["offered"] += 1
        token = next(self._tokens)
        if ip.submit(self.link, self._capacity, now_ms, gateway, uplink, size_bytes, token):
            self._flights[token] = on_arrival

    def run_until(self, now_ms: float) -> None:
        while self.next_event_ms <= now_ms:
            if ip.advance(self.link, self._capacity):
                self.counts["arrived"] += 1
                self._flights.pop(self.link.out.token)()
