"""The receiver daemon: frames from the link, through the hub, to the controllers; and their commands back."""

import os
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

from gotl.apps.connection import Connection
from gotl.links.dispatch import open_link
from gotl.monitoring import health
from gotl.monitoring.events import detailed
from gotl.monitoring.findings import Findings
from gotl.receiver.history import History
from gotl.runtime.clock import clock_ms
from gotl.runtime.codecs import load_codec
from gotl.service.base import Service
from gotl.service.config import ReceiverConfig
from gotl.service.exchange import has_left, traits_of
from gotl.service.keyfile import load_keyring
from gotl_protocol.admission.signal import MAX_COMPONENTS
from gotl_protocol.records.trace import Control, Tap
from gotl_protocol.session.events import LoopKey
from gotl_protocol.session.hub import Claim, Hub, Peer
from gotl_protocol.session.intake import Intake
from gotl_protocol.session.samples import SampleError, loop_id, numbers, read_step
from gotl_protocol.session.slots import Slot
from gotl_protocol.session.source import Source
from gotl_protocol.wire.keys import Keyring
from gotl_protocol.wire.values import is_name


class ReceiverService(Service[ReceiverConfig, tuple[ReceiverConfig, Keyring]]):
    role = "receiver"
    streams = True
    usage = (
        'a receiver takes {"subscribe": [1]}, {"loop": 1, "step": 13, "u": [0.3]} '
        'and commands such as {"to": "robot", "loop": "speed", "value": 0.5}'
    )
    reloadable = Service.reloadable | {"keys"}

    def __init__(self, read_config: Callable[[], ReceiverConfig]) -> None:
        config = read_config()
        link = open_link(config.link, None)
        self.hub = Hub(Keyring([]), traits_of(link), os.urandom, load_codec(config.codec).name)
        self.hub.has_left = has_left
        super().__init__(read_config, config, link, self.hub, Tap())
        self._summaries = health.Summaries()
        self._history = History(self.hub)
        self._silent_since_ms: dict[LoopKey, float] = {}
        self.apply(self.load(config))

    @staticmethod
    def load(config: ReceiverConfig) -> tuple[ReceiverConfig, Keyring]:
        return config, load_keyring(config)

    def apply(self, loaded: tuple[ReceiverConfig, Keyring]) -> None:
        config, keys = loaded
        self.hub.configure(keys, config.stale_after, config.max_delay_ms, clock_ms())

    def route(self, request: dict[str, Any], now_ms: float) -> tuple[Intake, Source]:
        if "to" not in request:
            raise SampleError(f"a sample at the receiver needs the gateway that it is for: {self.usage}")
        loop = loop_id(request.get("loop"))
        intake = self.hub.intake_for(request["to"], loop, now_ms)
        return intake, intake.source_for(loop)

    def take_frame(self, frame: bytes, peer: Hashable, now_ms: float, waited_ms: float) -> None:
        self.hub.on_frame(frame, peer, now_ms, waited_ms)

    def on_notice(self, event: str, fields: dict[str, Any]) -> None:
        """Adds the fields that the log has and the hub does not give."""
        if event == "session_started":
            for loop in fields.pop("loops") or [None]:
                last = slot.last if (slot := self.hub.slots.get((None, loop))) else None
                self.report(event, loop=loop, run=last and last.run, **fields)
            return
        if event in ("loop_live", "loop_stale"):
            key, now_ms = (fields.get("from"), fields["loop"]), clock_ms()
            if event == "loop_live":
                self._history.follow(_claim_of(key))
                since_ms = self._silent_since_ms.pop(key, now_ms)
            else:
                last = slot.last if (slot := self.hub.slots.get(key)) else None
                since_ms = now_ms - fields.get("silent_ms", now_ms - last.time_ms if last else 0.0)
                self._silent_since_ms.setdefault(key, since_ms)
            fields["silent_ms"] = round(now_ms - since_ms)
        elif event in ("unknown_key", "refused"):
            fields.setdefault("loop", None)
        self.report(event, **fields)

    def on_request(self, connection: Connection, request: dict[str, Any]) -> None:
        if "u" not in request:
            super().on_request(connection, request)
            return
        loop, step, u = (
            loop_id(request.get("loop")),
            read_step(request.get("step")),
            numbers(request["u"], "u"),
        )
        if len(u) > MAX_COMPONENTS:
            raise SampleError(f"u has {len(u)} components, over the limit of {MAX_COMPONENTS}")
        gateway = request.get("from") if isinstance(loop, str) else None
        if isinstance(loop, str) and not is_name(gateway):
            raise SampleError('the input of a named loop needs its gateway, as in "from": "robot"')
        if self.rows:
            slot = self.hub.slots.get((gateway, loop))
            self.rows.offer(
                Control(loop, slot.last.run if slot and slot.last else None, step, clock_ms(), u, gateway)
            )

    def describe(self, now_ms: float) -> dict[str, Any]:
        peers = [peer for peer in self.hub.peers.values() if peer.name and not peer.session.theirs.trial]
        problems, notes, refusals = Findings("gateway"), Findings("gateway"), dict[LoopKey, str]()
        for peer in peers:
            if peer.session.stale:
                # One that has loops is named with them.
                if peer.name in peer.held and not peer.session.inbox.slots():
                    problems.add("it is not heard; check it and the link", peer.name)
                continue
            for claim, reason in peer.refused.items():
                if isinstance(claim, int):
                    refusals[None, claim] = reason
                else:
                    problems.add(health.REFUSALS[reason], claim)
            if peer.session.theirs.beyond_tolerance:
                notes.add("the link cannot hold all of its loops within their tolerance", peer.name)
        slots = self._slots(*(Slot(key) for key in refusals if key not in self.hub.slots))
        return {
            "problems": problems.lines(),
            "notes": notes.lines() if peers or slots else ["no sensor has connected yet"],
            "gateways": [self._describe_gateway(peer, now_ms) for peer in peers],
            "loops": self._describe_all(slots, refusals),
        }

    def summaries(self, now_ms: float) -> list[Callable[[], dict[str, Any]]]:
        known = self.hub.slots
        self._history.keep(set(map(_claim_of, known)))
        self._silent_since_ms = {key: since for key, since in self._silent_since_ms.items() if key in known}
        slots = detailed(((slot.key[1], slot) for slot in self._slots()), self.config.detailed_loops)
        self._summaries.keep({slot.key for slot in slots})
        return [partial(self._summary, slot) for slot in slots]

    def _summary(self, slot: Slot) -> dict[str, Any]:
        return self._summaries.of_slot(slot, self._history.of(_claim_of(slot.key)), clock_ms())

    def _slots(self, *more: Slot) -> list[Slot]:
        """The numbered loops in their order, and then the named ones as they came."""
        slots = [*self.hub.slots.values(), *more]
        numbered = sorted((slot for slot in slots if slot.key[0] is None), key=lambda slot: slot.key[1])
        return numbered + [slot for slot in slots if slot.key[0] is not None]

    def _describe_all(self, slots: list[Slot], refusals: dict[LoopKey, str]) -> Iterator[dict[str, Any]]:
        for slot in slots:
            loop = health.describe_slot(slot, self._history.of(_claim_of(slot.key)), clock_ms())
            if slot.key in refusals:
                loop["problems"].append(health.REFUSALS[refusals[slot.key]])
                loop["healthy"] = False
            yield loop

    def _describe_gateway(self, peer: Peer, now_ms: float) -> dict[str, Any]:
        session, intake = peer.session, self.hub.commands.get(peer.name) if peer.name in peer.held else None
        started_ms, sources = self.reporter.started_ms, intake.sources.values() if intake else ()
        return {
            "name": peer.name,
            "state": "stale" if session.stale else "refused" if peer.refused and not peer.held else "live",
            "address": str(session.peer),
            "key": session.channels[0].key_id.hex(),
            "last_heard_ms": health.finite(now_ms - session.heard_ms),
            "loss": round(session.lost / max(1, session.lost + session.frames), 4),
            "accepts": session.theirs.accept,
            "beyond_tolerance": session.theirs.beyond_tolerance,
            "path": health.describe_path(session),
            "commands": [health.describe_source(source, started_ms, now_ms) for source in sources],
        }


def _claim_of(key: LoopKey) -> Claim:
    return key[0] or key[1]
