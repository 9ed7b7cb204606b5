"""The sensor daemon: samples from apps, through the gateway's endpoint, to the link; and commands the other way."""

import asyncio
import heapq
import math
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

from gotl.links.dispatch import open_link
from gotl.monitoring import health
from gotl.monitoring.events import detailed
from gotl.runtime.clock import clock_ms
from gotl.sensor.budget import Allowance
from gotl.sensor.settings import SensorFiles, load_files, radio_address
from gotl.service.base import REVIEW_MS, Service
from gotl.service.config import LoopConfig, SensorConfig
from gotl.service.exchange import has_left, traits_of
from gotl_protocol.errors import GotlError
from gotl_protocol.path.path import DEFAULT_HEARTBEAT_MS
from gotl_protocol.path.radio import crowd_cap_hz
from gotl_protocol.policies.base import NamedPolicy
from gotl_protocol.records.trace import Arrival, Control, SensorRow, Tap
from gotl_protocol.session import gateway
from gotl_protocol.session.gateway import Gateway
from gotl_protocol.session.intake import Intake
from gotl_protocol.session.samples import SampleError, Settings, loop_id
from gotl_protocol.session.source import Source
from gotl_protocol.wire.messages import THE_NAME
from gotl_protocol.wire.values import LoopId

HIGH_LOSS = 0.5

_MISSING_MS = 3000.0
_ELSEWHERE_MS = 1000.0
_DEAREST = 5
_SLOWEST_REVIEW_MS = 160.0
_FIRST_HANDSHAKE_MS = 100.0
_OF_THE_SESSION = frozenset(("peer_up", "peer_silent", "peer_missing", "session_renewed"))


class SensorService(Service[SensorConfig, SensorFiles]):
    role = "sensor"
    streams = False
    usage = 'x is missing; a sample is {"x": [1.5]} or {"loop": "a/name", "value": ...}'
    reloadable = Service.reloadable | {"loop", "loops", "accept", *LoopConfig.model_fields}
    load = staticmethod(load_files)

    def __init__(self, read_config: Callable[[], SensorConfig]) -> None:
        config = read_config()
        self.files = load_files(config)
        self.model: NamedPolicy | None = None
        """From the trainer, in the place of every loop's own policy."""
        link = open_link(config.link, radio_address(config))
        rows: Tap[SensorRow | Arrival | Control] = Tap()
        self.gateway = Gateway(
            self.files.profile, self.files.key, traits_of(link), self._settings_for, os.urandom, rows
        )
        self.gateway.link_up, self.gateway.intake.watch.has_left = False, has_left
        super().__init__(read_config, config, link, self.gateway, rows)
        self.loops = self.gateway.intake.sources
        if config.budget is not None:
            self.extensions.append(
                Allowance(config, self.gateway.budget, self._dearest, self._count_introductions)
            )
        self._summaries = health.Summaries()
        self._unanswered_ms = self._tried_elsewhere_ms = math.inf
        self._is_missing = False
        self._introduced = (0, 0, 0)  # in earlier sessions; the number of the last session, and in that one
        self._flight, self._earlier_timeouts = self.gateway.intake.dispatch.path.flight, 0
        self._take_up(self.files)

    def apply(self, loaded: SensorFiles) -> None:
        if removed := sorted(set(self.files.numbers) - set(loaded.numbers)):
            raise GotlError(
                f"loop {removed[0]} is no longer in the settings, and to remove one takes a restart"
            )
        if loaded.codec.name != self.files.codec.name:
            raise GotlError("the codebook file has changed, which takes a restart of both ends")
        for source in self.loops.values():
            count, limits = len(source.leaves), loaded.settings_for(source.id).limits
            if source.is_x and len(limits) not in (0, count):
                raise GotlError(
                    f"loop {source.id} has {count} components, so it needs as many pairs of limits"
                )
        self.files = loaded
        self.gateway.reconfigure(loaded.profile, loaded.key, clock_ms())
        self._take_up(loaded)

    def use_model(self, model: NamedPolicy | None) -> None:
        """From the next sample on. None returns to the policies of the settings. Load it off the event loop."""
        self.model = model
        for source in self.loops.values():
            self.gateway.intake.set_settings(source, self._settings_for(source.id))

    def route(self, request: dict[str, Any], now_ms: float) -> tuple[Intake, Source]:
        loop, intake = request.get("loop"), self.gateway.intake
        if "to" in request:
            raise SampleError('"to" is for a command at the receiver; leave it out at a sensor')
        if (type(loop) is str or type(loop) is int) and (source := self.loops.get(loop)):
            return intake, source
        return intake, intake.source_for(self._loop_id(loop))

    def take_frame(self, frame: bytes, peer: Hashable, now_ms: float, waited_ms: float) -> None:
        self.gateway.on_frame(frame, now_ms, waited_ms)

    def on_link(self, up: bool, detail: str) -> None:
        super().on_link(up, detail)
        self.gateway.link_up = up
        self._unanswered_ms = self._tried_elsewhere_ms = clock_ms() if up else math.inf
        self.pump()

    def review_every_ms(self) -> float:
        """Slow loops can wait, and each look costs a sleeping processor far more than its work."""
        if self.gateway.state != gateway.UP or self.gateway.profile.accept:
            return REVIEW_MS
        return min(
            REVIEW_MS * self.gateway.intake.watch.heartbeat_ms / DEFAULT_HEARTBEAT_MS, _SLOWEST_REVIEW_MS
        )

    def count_loops(self) -> int:
        return len(self.loops) + super().count_loops()

    async def await_peer(self) -> None:
        """A moment only. Until the session is up, an app's samples would take each other's place."""
        began_ms = clock_ms()
        while self.gateway.state != gateway.UP and clock_ms() - began_ms < _FIRST_HANDSHAKE_MS:
            await asyncio.sleep(0.002)

    def on_notice(self, event: str, fields: dict[str, Any]) -> None:
        if event in _OF_THE_SESSION:
            loops: Sequence[int | None] = self.files.numbers or [None]
            for loop in loops:
                self.report(event, loop=loop, **fields)
        else:
            self.report(event, **({"loop": None} if event == "refused" else {}) | fields)

    def review(self, now_ms: float) -> None:
        self._follow_flight()
        self.desk.subscribers.max_age_ms = self.gateway.max_delay_ms
        if self.gateway.state == gateway.UP:
            self._tried_elsewhere_ms = now_ms
        elif now_ms - self._tried_elsewhere_ms > _ELSEWHERE_MS:
            self._tried_elsewhere_ms = now_ms
            self.link.try_elsewhere()
        if (
            self.gateway.state == gateway.CONNECTING
            and now_ms - self._unanswered_ms > _MISSING_MS
            and not self._is_missing
        ):
            self._is_missing = True
            self.on_notice("peer_missing", {"key": self.gateway.dialer.key.id.hex()})

    def describe(self, now_ms: float) -> dict[str, Any]:
        endpoint, session = self.gateway, self.gateway.session
        heard = health.Reception().after(session)
        shared, problems, notes = self._shared(now_ms), self._path_problems(), []
        if session is not None and session.channels[0].key_id != endpoint.dialer.key.id:
            key = endpoint.dialer.key.id.hex()
            notes.append(f"the receiver has not accepted the new key {key}, so the old one is still in use")
        if not self.loops:
            notes.append("no app has sent a sample yet")
        if THE_NAME in endpoint.refusals and not any(isinstance(loop, str) for loop in self.loops):
            own = [health.REFUSALS[endpoint.refusals[THE_NAME]]]
        else:
            own = []
        return {
            "problems": own + ([] if self.loops else problems),
            "notes": notes,
            "name": endpoint.profile.name,
            "state": endpoint.state,
            "path": health.describe_path(session),
            "loops": self._describe_all(list(self.loops.values()), shared, problems),
            "commands": [health.describe_slot(slot, heard, now_ms) for slot in endpoint.slots.values()],
        }

    def summaries(self, now_ms: float) -> list[Callable[[], dict[str, Any]]]:
        shared, sources = self._shared(now_ms), detailed(self.loops.items(), self.config.detailed_loops)
        self._summaries.keep({source.id for source in sources})
        return [partial(self._summary, source, shared) for source in sources]

    def _loop_id(self, given: Any) -> LoopId:
        numbers = self.files.numbers
        if given is None and len(numbers) == 1:
            return numbers[0]
        if given is None and not numbers:
            raise SampleError(
                'loop is missing; give the sample a name, as in {"loop": "tank/level", "value": 2.4}'
            )
        if given is None or (type(loop := loop_id(given)) is int and numbers and loop not in numbers):
            raise SampleError(
                f"loop must be a name, or one that this sensor serves: {', '.join(map(str, numbers)):.200}"
            )
        return loop

    def _describe_all(
        self, sources: list[Source], shared: dict[str, Any], problems: list[str]
    ) -> Iterator[dict[str, Any]]:
        return (self._describe(source, shared, problems, clock_ms()) for source in sources)

    def _follow_flight(self) -> None:
        """Each session has its own, but the status counts from the daemon's start."""
        if (flight := self.gateway.intake.dispatch.path.flight) is not self._flight:
            self._flight, self._earlier_timeouts = flight, self._earlier_timeouts + self._flight.timeouts

    def _summary(self, source: Source, shared: dict[str, Any]) -> dict[str, Any]:
        return self._summaries.of_source(source, self._describe(source, shared, [], clock_ms()))

    def _take_up(self, files: SensorFiles) -> None:
        self.desk.subscribers.max_age_ms = self.gateway.max_delay_ms
        self.gateway.budget.frames_per_ms = files.max_frame_hz / 1000
        for number in files.numbers:
            self.gateway.intake.declare(number, clock_ms())

    def _settings_for(self, loop: LoopId) -> Settings:
        return self.files.settings_for(loop, self.model)

    def _dearest(self) -> list[dict[str, Any]]:
        sources = heapq.nlargest(_DEAREST, self.loops.values(), key=lambda source: source.tally.bits)
        return [{"loop": source.id, "bytes": source.tally.bits // 8} for source in sources]

    def _count_introductions(self) -> int:
        earlier, number, count = self._introduced
        if (session := self.gateway.session) is not None:
            earlier, count = earlier + count * (session.number != number), len(self.loops)
            self._introduced = earlier, session.number, count
        return earlier + count

    def _shared(self, now_ms: float) -> dict[str, Any]:
        """The figures of the path, which each loop repeats."""
        endpoint, session = self.gateway, self.gateway.session
        self._follow_flight()
        flight = self._flight
        return {
            "key": (session.channels[0].key_id if session else endpoint.dialer.key.id).hex(),
            "last_ack_ms": health.finite(now_ms - flight.last_ack_ms),
            "rtt_ms": health.finite(flight.srtt_ms) if flight.srtt_ms else None,
            "loss": round(flight.loss, 4),
            "ack_timeouts": self._earlier_timeouts + flight.timeouts,
            "handshakes": endpoint.handshakes,
        }

    def _path_problems(self) -> list[str]:
        key, flight = self.gateway.dialer.key.id.hex(), self.gateway.intake.dispatch.path.flight
        if self.gateway.state == gateway.CONNECTING:
            return [
                f"no answer from a receiver; check that one runs on this link and accepts the key {key}. "
                "One of gotl 0.1 (wire version 1) never answers, and must be upgraded"
            ]
        if self.gateway.state == gateway.SILENT:
            return [
                f"the receiver has stopped answering; check the link, and that it still accepts the key {key}"
            ]
        if min(flight.loss, flight.recent_loss) > HIGH_LOSS:
            return [f"{flight.loss:.0%} of frames are lost; the channel is crowded or the signal is weak"]
        return []

    def _describe(
        self, source: Source, shared: dict[str, Any], problems: list[str], now_ms: float
    ) -> dict[str, Any]:
        described = health.describe_source(source, self.reporter.started_ms, now_ms) | shared
        refusal, path = self.gateway.refusal_of(source.id), self.gateway.intake.dispatch.path
        described["problems"] += [health.REFUSALS[refusal]] if refusal else problems
        crowd_hz = crowd_cap_hz(path.flight.loss) if path.contended and path.guarded else math.inf
        awaits_verdict = self.gateway.state == gateway.UP and not source.granted
        described["state"] = refusal or (gateway.CONNECTING if awaits_verdict else self.gateway.state)
        described["healthy"] = not described["problems"]
        described["rate_cap_hz"] = health.finite(min(source.settings.max_rate_hz, crowd_hz))
        return described
