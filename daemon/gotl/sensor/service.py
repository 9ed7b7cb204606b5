"""The sensor daemon: samples from apps, through each loop's endpoint, to the link."""

import asyncio
import math
import os
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from gotl.apps.connection import Connection
from gotl.apps.requests import BadLine, numbers, parse_object, whole
from gotl.monitoring import health
from gotl.policies import LoadedPolicy, load_policy
from gotl.runtime.codecs import load_codec
from gotl.runtime.config import LoopConfig, SensorConfig
from gotl.runtime.keyfile import load_key
from gotl.runtime.service import Service
from gotl_protocol.admission.loop import DEFAULT_HEARTBEAT_MS, Loop
from gotl_protocol.codecs.floats import Codec, CodecError
from gotl_protocol.codecs.symbols import SymbolCodec
from gotl_protocol.decision import REASONS
from gotl_protocol.errors import GotlError
from gotl_protocol.policies.base import Policy
from gotl_protocol.policies.shadow import Shadow
from gotl_protocol.records.trace import SensorRow, Tap
from gotl_protocol.wire.frames import MAX_LOOP, MAX_STEP, BadFrame, parse_header
from gotl_protocol.wire.keys import Key
from gotl_protocol.wire.sender import CONNECTING, SampleError, SenderEndpoint

_REPLIES = [
    [b'{"step":%%d,"admitted":%b,"reason":"%b"}\n' % (admitted, reason.encode()) for reason in REASONS]
    for admitted in (b"false", b"true")
]
_FIRST_HANDSHAKE_MS = 100.0
_MISSING_MS = 3000.0
_CATCH_UP_MS = 250.0  # at most, since a flooding app is never caught up with


@dataclass(frozen=True)
class LoopFiles:
    settings: LoopConfig
    name: str
    policy: Policy
    shadow: tuple[str, Policy] | None


@dataclass(frozen=True)
class SensorFiles:
    key: Key
    codec: Codec
    loops: dict[int, LoopFiles]


class SensorService(Service[SensorConfig, SensorFiles]):
    role = "sensor"
    streams = False
    reloadable = Service.reloadable | {"loops", *LoopConfig.model_fields}

    def __init__(self, read_config: Callable[[], SensorConfig]) -> None:
        super().__init__(read_config, lambda config: config.loop_ids[0])
        self.rows: Tap[SensorRow] = Tap()
        if self.incidents is not None:
            self.rows.append(self.incidents.take)
        files = self.load(self.config)
        self.loops = {
            loop: SenderEndpoint(
                loop,
                Loop(),
                key=files.key,
                codec=files.codec,
                policy=own.policy,
                policy_name=own.name,
                send=self._sender(loop),
                report=self.report,
                tap=self.rows,
                random_bytes=os.urandom,
            )
            for loop, own in files.loops.items()
        }
        self.configured = {loop: own.name for loop, own in files.loops.items()}
        """The name of the policy that the settings give each loop, whatever has been swapped in since."""
        for loop, own in files.loops.items():
            self._configure(self.loops[loop], own)
            self.loops[loop].on_link(False)
        self._only = next(iter(self.loops.values())) if len(self.loops) == 1 else None
        self._summaries = health.SensorSummaries()
        self._wake_ms: dict[SenderEndpoint, float] = dict.fromkeys(self.loops.values(), math.inf)
        self._wakers: dict[SenderEndpoint, asyncio.TimerHandle] = {}
        self._link_up_ms = self._stalled_ms = self._catch_up_until_ms = -math.inf
        self._behind: set[Connection] = set()
        self._missing: set[int] = set()

    @staticmethod
    def load(config: SensorConfig) -> SensorFiles:
        key, codec, policy_of = load_key(config.key_file), load_codec(config.codec), cache(load_policy)
        loops = {}
        for loop in config.loop_ids:
            settings = config.for_loop(loop)
            # A codebook's x is a label and not a size, so the shipped network cannot judge it.
            labels = isinstance(codec, SymbolCodec) and settings.policy.lower() == "default"
            policy = policy_of("all" if labels else settings.policy)
            shadow = policy_of(settings.shadow) if settings.shadow else None
            trial = (shadow.name, shadow.make()) if shadow else None
            loops[loop] = LoopFiles(settings, policy.name, policy.make(), trial)
        return SensorFiles(key, codec, loops)

    def apply(self, loaded: SensorFiles) -> None:
        if loaded.loops.keys() != self.loops.keys():
            raise GotlError("the set of loops has changed, which takes a restart")
        for loop, own in loaded.loops.items():
            if loaded.codec.id != self.loops[loop].codec.id:
                raise GotlError("the codebook file has changed, which takes a restart of both ends")
            count = self.loops[loop].loop.signal.count
            if count and len(own.settings.limits) not in (0, count):
                raise GotlError(f"loop {loop} has {count} components, so it needs as many pairs of limits")
        for loop, own in loaded.loops.items():
            endpoint = self.loops[loop]
            if own.name != self.configured[loop]:
                self.configured[loop] = own.name
                self._swap(endpoint, own.name, own.policy)
            heartbeat_ms = endpoint.loop.heartbeat_ms
            self._configure(endpoint, own)
            # The receiver learns both from the handshake.
            if loaded.key.id != endpoint.dialer.key.id or endpoint.loop.heartbeat_ms != heartbeat_ms:
                endpoint.dialer.redial(loaded.key)
            self._poll(endpoint, self.now())

    def set_policy(self, loop: int, policy: LoadedPolicy) -> None:
        """The next sample is the new policy's. Call it on the event loop, and load the policy off it."""
        self._swap(self.loops[loop], policy.name, policy.make())

    def on_line(self, connection: Connection, line: bytes) -> bool:
        stalls, now_ms = self.stalls, self.now()
        if self.stalls != stalls:
            self._behind.add(connection)  # this very line has lain unread
        try:
            request = parse_object(line)
            if "x" not in request:
                if request.get("reload"):
                    self.ask_reload(connection)
                    return True
                if not request.get("status"):
                    raise BadLine('x is missing; a sample is {"x": [1.5]}, with an optional "step"')
                self.write_status(connection)
                return True
            endpoint = self._only
            if endpoint is None or "loop" in request:
                endpoint = self._endpoint_of(request.get("loop"))
            if endpoint.is_outrunning(now_ms) or (
                endpoint.channel is None and self._is_starting(endpoint, now_ms)
            ):
                return False
            step, reference = request.get("step"), request.get("reference")
            behind = connection in self._behind
            admitted, reason = endpoint.offer(
                numbers(request["x"], "x"),
                step if step is None or type(step) is int else whole(step, "step", MAX_STEP),
                None if reference is None else numbers(reference, "reference"),
                now_ms,
                new_app=not connection.has_sampled,
                waited_ms=now_ms - self._stalled_ms if behind else 0.0,
            )
        except (BadLine, SampleError, CodecError) as error:
            connection.refuse(str(error))
            return True
        connection.write(_REPLIES[admitted][reason] % endpoint.step)
        connection.has_sampled = True
        if behind and not connection.has_unread():
            self._behind.remove(connection)
            self._catch_up(now_ms)
        self._poll(endpoint, now_ms)
        endpoint.account(now_ms)
        return True

    def on_frame(self, frame: bytes, peer: Hashable) -> None:
        now_ms = self.now()
        try:
            kind, loop, counter = parse_header(frame)
            if loop not in self.loops:
                raise BadFrame("unexpected")
            self.loops[loop].on_frame(frame, kind, counter, now_ms)
        except BadFrame as error:
            self.bad_frames[str(error)] += 1
        else:
            self._poll(self.loops[loop], now_ms)

    def on_done(self, loop: int, on_air: bool) -> None:
        if loop in self.loops:
            now_ms = self.now()
            self.loops[loop].on_done(on_air, now_ms)
            self._poll(self.loops[loop], now_ms)

    def on_link(self, up: bool, detail: str) -> None:
        super().on_link(up, detail)
        now_ms = self.now()
        self._link_up_ms = now_ms if up else -math.inf
        for endpoint in self.loops.values():
            endpoint.on_link(up)
            self._poll(endpoint, now_ms)

    def on_stall(self, since_ms: float, now_ms: float) -> None:
        # Samples that piled up in the sockets replace one another in the waiting slot, and the one that
        # is left may be as old as the stall.
        self._stalled_ms, self._catch_up_until_ms = since_ms, now_ms + _CATCH_UP_MS
        self._behind = set(filter(Connection.has_unread, self.apps.connections))

    def review(self, now_ms: float) -> None:
        if self._behind and now_ms > self._catch_up_until_ms:
            self._behind.clear()
            self._catch_up(now_ms)
        for loop, endpoint in self.loops.items():
            endpoint.review(now_ms)
            if endpoint.dialer.due_ms < self._wake_ms[endpoint]:
                self._poll(endpoint, now_ms)
            unanswered = endpoint.state == CONNECTING and _MISSING_MS < now_ms - self._link_up_ms < math.inf
            if unanswered and loop not in self._missing:
                self._missing.add(loop)
                self.report("peer_missing", loop=loop, key=endpoint.dialer.key.id.hex())

    def describe_loops(self, now_ms: float) -> list[dict[str, Any]]:
        return [health.describe_sender(endpoint, now_ms) for endpoint in self.loops.values()]

    def summarise(self) -> Iterator[dict[str, Any]]:
        return map(self._summaries.next, self.loops.values())

    def finish(self, now_ms: float) -> None:
        for connection in list(self.apps.connections):
            connection.close()
        for endpoint in self.loops.values():
            endpoint.close(now_ms)

    def _sender(self, loop: int) -> Callable[[bytes, bool], bool]:
        send = self.link.send
        return lambda frame, _: send(frame, loop)

    def _endpoint_of(self, named: object) -> SenderEndpoint:
        endpoint = self._only if named is None else self.loops.get(whole(named, "loop", MAX_LOOP))
        if endpoint is None:
            raise BadLine(f"loop must be one that this sensor serves: {', '.join(map(str, self.loops)):.200}")
        return endpoint

    def _is_starting(self, endpoint: SenderEndpoint, now_ms: float) -> bool:
        """An app that starts with the daemon would overwrite its first samples before they can be sent."""
        starting = endpoint.state == CONNECTING and now_ms - self._link_up_ms < _FIRST_HANDSHAKE_MS
        return starting and endpoint.loop.waiting

    def _catch_up(self, now_ms: float) -> None:
        for endpoint in self.loops.values():
            self._poll(endpoint, now_ms)

    def _poll(self, endpoint: SenderEndpoint, now_ms: float) -> None:
        if self._behind:
            return
        due_ms = endpoint.poll(now_ms)
        # Each frame moves the deadline later. The timer is left alone then, and looks again when it fires.
        if due_ms < self._wake_ms[endpoint]:
            if waker := self._wakers.get(endpoint):
                waker.cancel()
            self._wake_ms[endpoint] = due_ms
            # uvloop's timers count whole milliseconds, and one of zero would spin until the deadline.
            delay_s = math.ceil(max(due_ms - now_ms, 1.0)) / 1000
            self._wakers[endpoint] = asyncio.get_running_loop().call_later(delay_s, self._wake, endpoint)

    def _wake(self, endpoint: SenderEndpoint) -> None:
        self._wake_ms[endpoint] = math.inf
        self._poll(endpoint, self.now())

    def _swap(self, endpoint: SenderEndpoint, name: str, policy: Policy) -> None:
        self.report("policy_changed", loop=endpoint.id, model=name, previous=endpoint.policy_name)
        endpoint.policy, endpoint.policy_name, endpoint.policy_error = policy, name, ""

    def _configure(self, endpoint: SenderEndpoint, own: LoopFiles) -> None:
        loop, guard, settings = endpoint.loop, endpoint.loop.guard, own.settings
        guard.enabled, guard.max_silence = settings.guard, settings.max_silence
        guard.max_rate_hz = settings.max_rate_hz or math.inf
        guard.limit_count = len(settings.limits)
        for i, (low, high) in enumerate(settings.limits):
            guard.low[i], guard.high[i] = low, high
        loop.monitor = settings.goal == "monitor"
        loop.hold = settings.hold and self.link.reports_done
        loop.heartbeat_ms = max(settings.heartbeat_ms or DEFAULT_HEARTBEAT_MS, 1000 / guard.max_rate_hz)
        loop.may_stretch = settings.heartbeat_ms is None
        endpoint.shadow = Shadow(*own.shadow, loop) if own.shadow else None
