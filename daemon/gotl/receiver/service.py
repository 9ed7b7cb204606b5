"""The receiver daemon: frames from the link, through the endpoint, to the controllers."""

import os
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from gotl.apps.connection import Connection
from gotl.apps.requests import BadLine, loop_ids, numbers, parse_object, whole
from gotl.apps.subscribers import Subscribers
from gotl.monitoring import health
from gotl.runtime.codecs import load_codec
from gotl.runtime.config import ReceiverConfig
from gotl.runtime.keyfile import load_keyring
from gotl.runtime.service import Service, clock_ms
from gotl_protocol.admission.signal import MAX_COMPONENTS
from gotl_protocol.codecs.floats import FLOAT32, FLOAT64
from gotl_protocol.records.trace import Arrival, Control, Tap
from gotl_protocol.wire.frames import MAX_LOOP, MAX_STEP, BadFrame
from gotl_protocol.wire.keys import Keyring
from gotl_protocol.wire.receiver import CONNECTING, ReceiverEndpoint, Slot


class ReceiverService(Service[ReceiverConfig, tuple[ReceiverConfig, Keyring]]):
    role = "receiver"
    streams = True
    reloadable = Service.reloadable | {"keys", "stale_after", "max_delay_ms"}

    def __init__(self, read_config: Callable[[], ReceiverConfig]) -> None:
        super().__init__(read_config, lambda _: None)
        self.rows: Tap[Arrival | Control] = Tap()
        if self.incidents is not None:
            self.rows.append(self.incidents.take)
        self._subscribers = Subscribers(self.apps.counts, clock_ms)
        self._summaries = health.ReceiverSummaries()
        self.endpoint = ReceiverEndpoint(
            Keyring([]),
            (FLOAT64, FLOAT32, load_codec(self.config.codec)),
            send=self.link.send,
            deliver=self._deliver,
            announce=self._subscribers.announce,
            report=self.report,
            random_bytes=os.urandom,
        )
        self.apply(self.load(self.config))

    @staticmethod
    def load(config: ReceiverConfig) -> tuple[ReceiverConfig, Keyring]:
        return config, load_keyring(config)

    def apply(self, loaded: tuple[ReceiverConfig, Keyring]) -> None:
        config, keys = loaded
        self.endpoint.set_keys(keys)
        self.endpoint.stale_after, self.endpoint.max_delay_ms = config.stale_after, config.max_delay_ms

    def on_frame(self, frame: bytes, peer: Hashable) -> None:
        try:
            self.endpoint.on_frame(frame, peer, self.now())
        except BadFrame as error:
            self.bad_frames[str(error)] += 1

    def on_line(self, connection: Connection, line: bytes) -> bool:
        try:
            request = parse_object(line)
            if "subscribe" in request:
                self._subscribers.subscribe(connection, loop_ids(request["subscribe"]))
            if "u" in request:
                self._on_control(request)
            elif request.get("status"):
                self.write_status(connection)
            elif request.get("reload"):
                self.ask_reload(connection)
            elif "subscribe" not in request:
                raise BadLine('a receiver takes {"subscribe": [1]} and {"loop": 1, "step": 13, "u": [0.3]}')
        except BadLine as error:
            connection.refuse(str(error))
        return True

    def on_open(self, connection: Connection) -> None:
        self._subscribers.add(connection)

    def on_drained(self, connection: Connection) -> None:
        self._subscribers.flush(connection)

    def on_close(self, connection: Connection) -> None:
        super().on_close(connection)
        self._subscribers.remove(connection)

    def on_stall(self, since_ms: float, now_ms: float) -> None:
        self.endpoint.on_stall(now_ms)

    def review(self, now_ms: float) -> None:
        self.endpoint.review(now_ms)

    def describe_loops(self, now_ms: float) -> list[dict[str, Any]]:
        return [health.describe_slot(slot, now_ms) for slot in self._known_loops()]

    def summarise(self) -> Iterator[dict[str, Any]]:
        return (self._summaries.next(slot, clock_ms()) for slot in self._known_loops())

    def finish(self, now_ms: float) -> None:
        for loop in self.endpoint.loops:
            self._subscribers.announce(loop, False)

    def _known_loops(self) -> list[Slot]:
        # A HELLO alone may be a replay, so it does not make a loop known.
        slots = (slot for slot in self.endpoint.loops.values() if slot.state != CONNECTING or slot.refusal)
        return sorted(slots, key=lambda slot: slot.id)

    def _deliver(self, arrival: Arrival) -> None:
        self._subscribers.deliver(arrival)
        for listener in self.rows:
            listener(arrival)

    def _on_control(self, request: dict[str, Any]) -> None:
        loop, step = (
            whole(request.get("loop"), "loop", MAX_LOOP),
            whole(request.get("step"), "step", MAX_STEP),
        )
        u = numbers(request["u"], "u")
        if len(u) > MAX_COMPONENTS:
            raise BadLine(f"u has {len(u)} components, over the limit of {MAX_COMPONENTS}")
        if self.rows:
            slot = self.endpoint.loops.get(loop)
            self.rows.offer(Control(loop, slot.last.run if slot and slot.last else None, step, clock_ms(), u))
