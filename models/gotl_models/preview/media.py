"""The link of a preview, as gotl's frames cross it and as a rival's stream does."""

import math
from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np

from gotl_models.network.capacity import Capacity, bytes_by, capacity_of, mean_kbit_s, time_of
from gotl_models.network.emulator import Air
from gotl_models.network.ip_emulator import Route
from gotl_models.network.ip_spec import IpNetwork
from gotl_models.network.spec import AnyNetwork, Network
from gotl_models.preview.recording import Floats
from gotl_protocol.radio.bridge import MAX_FRAME_BYTES, FrameEnd
from gotl_protocol.session.events import Frame
from gotl_protocol.session.session import LinkTraits

_FREE_DELAY_MS = 0.02
_SEED = 0


class IdealLink:
    """A link that is never full and loses nothing. What it has carried waits in `arrived` and `done`."""

    traits = LinkTraits()
    kbit_s = math.inf

    def __init__(self) -> None:
        self.arrived: deque[tuple[bool, bytes]] = deque()
        """Whether each went up, to the hub."""
        self.done: deque[tuple[bool, int, bool]] = deque()
        """A radio's reports: the direction, the frame's token, and whether it went on the air."""
        self.next_ms = math.inf
        self._flying: deque[tuple[float, bool, bytes]] = deque()

    def send(self, frame: Frame, up: bool, now_ms: float) -> None:
        self._flying.append((now_ms + _FREE_DELAY_MS, up, frame.data))
        self.next_ms = self._flying[0][0]

    def advance(self) -> None:
        """To `next_ms`."""
        self.arrived.append(self._flying.popleft()[1:])
        self.next_ms = self._flying[0][0] if self._flying else math.inf

    def stream_ms(self, sent_ms: Floats, sizes: Floats) -> Floats:
        """When each write to a stream arrives, if nothing is lost and nobody else uses the link."""
        return sent_ms + _FREE_DELAY_MS


class _Ip(IdealLink):
    def __init__(self, network: IpNetwork) -> None:
        super().__init__()
        self._network, self._route, self._capacity = network, Route(network, _SEED), capacity_of(network)
        self.kbit_s, self.next_ms = mean_kbit_s(self._capacity), self._route.next_event_ms

    def send(self, frame: Frame, up: bool, now_ms: float) -> None:
        self._route.send(now_ms, 0, up, len(frame.data), partial(self.arrived.append, (up, frame.data)))
        self.next_ms = self._route.next_event_ms

    def advance(self) -> None:
        self._route.run_until(self.next_ms)
        self.next_ms = self._route.next_event_ms

    def stream_ms(self, sent_ms: Floats, sizes: Floats) -> Floats:
        network = self._network
        start_ms = 1000 * network.start_s
        left_ms = _queued_ms(self._capacity, sent_ms + start_ms, sizes) - start_ms
        return left_ms + network.delay_ms + network.jitter_ms / 2


class _Radio(IdealLink):
    traits = LinkTraits(MAX_FRAME_BYTES, 0, contended=True, reports_done=True)

    def __init__(self, network: Network) -> None:
        super().__init__()
        self._network, self._air = network, Air(network, _SEED)
        self.kbit_s = 8 / max(network.byte_ms, 1e-6)

    def send(self, frame: Frame, up: bool, now_ms: float) -> None:
        def on_done(outcome: FrameEnd, _: int) -> None:
            self.done.append((up, frame.token, outcome == FrameEnd.SENT))

        self._air.send(
            now_ms, 0, up, len(frame.data), partial(self.arrived.append, (up, frame.data)), on_done
        )
        self.next_ms = self._air.next_event_ms

    def advance(self) -> None:
        self._air.run_until(self.next_ms)
        self.next_ms = self._air.next_event_ms

    def stream_ms(self, sent_ms: Floats, sizes: Floats) -> Floats:
        network = self._network
        left_ms = _queued_ms(Capacity([0.0, 8.0], [0.0, self.kbit_s]), sent_ms, sizes)
        return left_ms + network.data_in_ms + network.data_air_ms + network.data_out_ms + network.delay_ms


def medium_of(network: AnyNetwork | None) -> IdealLink:
    if network is None:
        return IdealLink()
    return _Ip(network) if isinstance(network, IpNetwork) else _Radio(network)


def _queued_ms(capacity: Capacity, sent_ms: Floats, sizes: Floats) -> Floats:
    """First in, first out, counted in the bytes that the line could have carried."""

    def each(function: Callable[[Capacity, float], float], values: Floats) -> Floats:
        return np.array([function(capacity, value) for value in values.tolist()])

    totals = np.cumsum(sizes)
    return each(time_of, totals + np.maximum.accumulate(each(bytes_by, sent_ms) - (totals - sizes)))
