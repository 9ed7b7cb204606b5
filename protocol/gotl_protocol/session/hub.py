"""The receiver's endpoint, for all gateways: handshakes, who may speak for which loop, and commands.

A HELLO can be a replay, so it only ever adds a pending handshake. Nothing else changes until a frame sealed
under its keys proves that the gateway is there. Call `poll` after anything else, and at the time that it
returns; and `review` many times a second.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from gotl_protocol.path.flight import measure_rtt
from gotl_protocol.path.path import DEFAULT_HEARTBEAT_MS
from gotl_protocol.policies.base import NamedPolicy
from gotl_protocol.policies.rules import SendAll
from gotl_protocol.session.clock import FarClock
from gotl_protocol.session.dispatch import Dispatch
from gotl_protocol.session.events import LoopKey, Output
from gotl_protocol.session.greeter import Greeter, Pending
from gotl_protocol.session.inbox import Inbox
from gotl_protocol.session.intake import Intake
from gotl_protocol.session.samples import SampleError, Settings
from gotl_protocol.session.session import (
    DEFAULT_STALE_AFTER,
    SEQ_BITS,
    LinkTraits,
    Session,
    new_path,
)
from gotl_protocol.session.slots import LINK, STOPPED, Slots
from gotl_protocol.wire import frames
from gotl_protocol.wire.frames import BadFrame, Channel
from gotl_protocol.wire.handshake import RandomBytes
from gotl_protocol.wire.keys import Keyring
from gotl_protocol.wire.messages import THE_NAME
from gotl_protocol.wire.values import LoopId, matcher

MAX_GATEWAYS = 4096

# The holder of a contested loop is asked this often, and has this long to answer, or three round trips.
_CHALLENGE_EVERY_MS, _CHALLENGE_MS, _LONGEST_CHALLENGE_MS = 40.0, 250.0, 2500.0
_FORGET_MS = 600_000.0  # of a session that is silent and holds nothing
# A command is never judged: the newest of each loop goes, and the path decides when to ask for a report.
_COMMAND_SETTINGS = Settings(NamedPolicy("all", lambda: SendAll(ack_every_ms=math.inf)))

Claim = int | str
"""A loop's number, or a gateway's name."""


@dataclass(slots=True, eq=False)
class Peer:
    """One gateway process."""

    boot_id: bytes
    session: Session = field(init=False)
    name: str = ""
    held: set[Claim] = field(default_factory=set)
    refused: dict[Claim, str] = field(default_factory=dict)
    contests: dict["Peer", float] = field(default_factory=dict)  # since when it has waited for each holder
    challenged_ms: float = -math.inf
    accepts: Callable[[str], object] = field(default_factory=lambda: matcher(()))
    due_ms: float = math.inf

    def key_of(self, loop: LoopId) -> LoopKey | None:
        if isinstance(loop, int):
            return (None, loop) if loop in self.held else None
        return (self.name, loop) if self.name in self.held else None


class Hub:
    def __init__(
        self, keys: Keyring, link: LinkTraits, random_bytes: RandomBytes, codec: str = "float64"
    ) -> None:
        self.out = Output()
        self.link = link
        self.stale_after = DEFAULT_STALE_AFTER
        self.max_delay_ms: float | None = None
        self.slots = Slots(self.out)
        self.peers: dict[int, Peer] = {}  # by the number of the session
        self.holders: dict[Claim, Peer] = {}
        self.commands: dict[str, Intake] = {}
        self.has_left: Callable[[Hashable], bool] = lambda app: False
        self.greeter = Greeter(self.out, keys, random_bytes, self._is_free, self._lineage_of)
        self._codec = codec
        self._random_bytes = random_bytes
        self._numbers = itertools.count(1)
        self._by_channel: dict[int, tuple[Peer, Channel]] = {}
        self._by_boot: dict[bytes, Peer] = {}
        self._offered: set[Intake] = set()
        self._due: list[tuple[float, int]] = []

    def on_frame(self, frame: bytes, address: Hashable, now_ms: float, waited_ms: float = 0.0) -> None:
        """Raises `BadFrame`."""
        if frames.is_version_1(frame):
            self.out.notice("old_peer", peer=str(address))
        kind = frames.kind_of(frame)
        if kind == frames.HELLO:
            self.greeter.on_hello(frame, address, self.link.max_frame_bytes, now_ms)
            return
        if kind != frames.DATA:
            raise BadFrame("unexpected")
        channel_id = frames.session_of(frame)
        if channel_id in self._by_channel:
            peer, channel = self._by_channel[channel_id]
            opened = peer.session.open(frame, channel, now_ms)
        elif pending := self.greeter.pending.get(channel_id):
            peer = self._resumed(pending) or self._new_peer(pending)
            opened = peer.session.open(frame, pending.channel, now_ms)
            self._confirm(peer, pending, now_ms)
        else:
            self.greeter.nudge(frame, address, now_ms)
            raise BadFrame("unauthentic")
        self._wake(peer, now_ms)
        try:
            if peer.session.take(opened, address, now_ms, waited_ms):
                self._on_terms(peer, now_ms)
        except BadFrame as error:
            if str(error) == "payload":
                self._remove(peer, LINK, now_ms)
            raise
        if peer.session.ended:
            self._remove(peer, STOPPED, now_ms)

    def on_leaving(self, token: int, now_ms: float) -> None:
        if peer := self.peers.get(token >> SEQ_BITS):
            peer.session.on_leaving(token % (1 << SEQ_BITS), now_ms)

    def on_done(self, token: int, on_air: bool, now_ms: float) -> None:
        if peer := self.peers.get(token >> SEQ_BITS):
            peer.session.on_done(token % (1 << SEQ_BITS), on_air, now_ms)
            self._wake(peer, now_ms)

    def intake_for(self, name: Any, loop: LoopId, now_ms: float) -> Intake:
        """Where to offer a command. Raises `SampleError` if it could not arrive."""
        peer = self.holders.get(name) if type(name) is str else None
        if peer is None or peer.session.is_unheard(now_ms):
            raise SampleError(f"the gateway {name!r:.220} is not connected, so the command was not sent")
        if not peer.accepts(str(loop)):
            raise SampleError(f"the gateway {name!r} does not take the loop {loop!r}; start it with --accept")
        if name not in self.commands:
            intake = Intake(
                self.out, peer.session.path, lambda _: _COMMAND_SETTINGS, self._random_bytes, None, name
            )
            intake.on_new = intake.dispatch.grant
            intake.watch.has_left = self.has_left
            self.commands[name] = intake
            self._join_commands(peer, now_ms)
        self._wake(peer, now_ms)
        self._offered.add(self.commands[name])
        return self.commands[name]

    def on_app_gone(self, app: Hashable, now_ms: float) -> None:
        for intake in self.commands.values():
            intake.watch.on_app_gone(app, now_ms)

    def judge(self, now_ms: float) -> None:
        while self._offered:
            self._offered.pop().judge(now_ms)

    def poll(self, now_ms: float) -> float:
        self.judge(now_ms)
        due, polled = self._due, []
        while due and due[0][0] <= now_ms:
            due_ms, number = heapq.heappop(due)
            peer = self.peers.get(number)
            if peer is not None and peer.due_ms == due_ms:
                peer.due_ms = math.inf
                # A gateway that is not heard may be behind a closed NAT or out of budget. It will call again.
                polled.append((peer, peer.session.poll(now_ms, mute=peer.session.is_unheard(now_ms))))
        for peer, due_ms in polled:
            self._wake(peer, due_ms)
        return due[0][0] if due else math.inf

    def review(self, read_ms: float, now_ms: float) -> None:
        """All that came before `read_ms`, from the link or from an app, has been handed over."""
        self.slots.review(read_ms)
        for name, intake in self.commands.items():
            intake.review(read_ms, now_ms)
            if peer := self.holders.get(name):
                needed = any(source.life.cause is None for source in intake.sources.values())
                peer.session.set_heartbeat(DEFAULT_HEARTBEAT_MS if needed else math.inf, False)
                self._wake(peer, now_ms)
        for peer in list(self.peers.values()):
            session = peer.session
            session.review(self.stale_after, read_ms)
            if self.link.half_duplex:
                session.set_max_delay(self.max_delay_ms)
            if peer.contests or peer.refused:
                self._judge(peer, read_ms, now_ms)
            if (
                read_ms - max(session.heard_ms, session.late_ms) > _FORGET_MS
                and session.stale
                and not peer.held
            ):
                self._remove(peer, LINK, now_ms)

    def configure(self, keys: Keyring, stale_after: float, max_delay_ms: float | None, now_ms: float) -> None:
        """Sessions under a key that is gone end at once. Loops that were stopped are forgotten."""
        self.stale_after, self.max_delay_ms = stale_after, max_delay_ms
        self.greeter.set_keys(keys)
        self.slots.forget_ended()
        for peer in list(self.peers.values()):
            session = peer.session
            session.set_max_delay(max_delay_ms)
            if keys.find(session.channels[0].key_id) is None:
                self._remove(peer, LINK, now_ms)
            else:
                self._set_channels(peer, [each for each in session.channels if keys.find(each.key_id)])
                self._judge(peer, now_ms, now_ms)

    def close(self, now_ms: float) -> None:
        for peer in list(self.peers.values()):
            if not peer.session.stale:
                peer.session.say_goodbye(now_ms)
            if peer.name in peer.held and peer.name in self.commands:
                self.commands[peer.name].dispatch.attach(peer.session.path, None)
        self._due.clear()
        self.peers.clear()
        self._by_channel.clear()

    def _wake(self, peer: Peer, due_ms: float) -> None:
        if due_ms < peer.due_ms:
            peer.due_ms = due_ms
            heapq.heappush(self._due, (due_ms, peer.session.number))

    def _is_free(self, channel_id: int) -> bool:
        return channel_id not in self._by_channel

    def _lineage_of(self, boot_id: bytes) -> bytes | None:
        return self._by_boot[boot_id].session.lineage if boot_id in self._by_boot else None

    def _resumed(self, pending: Pending) -> Peer | None:
        return (
            self._by_boot[pending.hello.boot_id]
            if self._lineage_of(pending.hello.boot_id) == pending.lineage
            else None
        )

    def _new_peer(self, pending: Pending) -> Peer:
        if pending.lineage == pending.hello.lineage:
            # The session that it was told would go on has ended since.
            self.greeter.forget(pending.hello.boot_id)
            raise BadFrame("unauthentic")
        peer, hello = Peer(pending.hello.boot_id), pending.hello
        path, clock = new_path(self.link, hello.max_frame_bytes), FarClock(hello.clock_ms, pending.heard_ms)
        path.heartbeat_ms = math.inf
        inbox = Inbox(self.slots, peer.key_of)
        peer.session = Session(self.out, next(self._numbers), pending.lineage, path, clock, inbox, self.slots)
        peer.session.heard_ms = pending.heard_ms
        peer.session.set_max_delay(self.max_delay_ms)
        return peer

    def _confirm(self, peer: Peer, pending: Pending, now_ms: float) -> None:
        session = peer.session
        if session.number not in self.peers:
            if earlier := self._by_boot.get(peer.boot_id):
                self._remove(earlier, LINK, now_ms)
            if len(self.peers) >= MAX_GATEWAYS:
                self._make_room(now_ms)
            self.peers[session.number] = self._by_boot[peer.boot_id] = peer
            measure_rtt(session.path.flight, max(now_ms - pending.heard_ms, 1e-3))
        # A frame whose stamp is far off cannot be opened, so no report would ever mend such a clock.
        session.clock.restart(pending.hello.clock_ms, pending.heard_ms)
        self.greeter.forget(peer.boot_id)
        channels = session.channels
        session.rekey(pending.channel)
        session.channels, channels = channels, session.channels
        self._set_channels(peer, channels)
        if peer.name:
            self._announce(peer)
            self._judge(peer, now_ms, now_ms)

    def _announce(self, peer: Peer) -> None:
        loops = [claim for claim in peer.session.theirs.claims if claim != THE_NAME]
        self.out.notice(
            "session_started", name=peer.name, key=peer.session.channels[0].key_id.hex(), loops=loops
        )

    def _make_room(self, now_ms: float) -> None:
        longest_silent = min(self.peers.values(), key=lambda each: each.session.heard_ms)
        if not longest_silent.session.stale:
            raise BadFrame("too_many_gateways")
        self._remove(longest_silent, LINK, now_ms)

    def _set_channels(self, peer: Peer, channels: list[Channel]) -> None:
        for channel in peer.session.channels:
            del self._by_channel[channel.id]
        peer.session.channels = channels
        self._by_channel |= {channel.id: (peer, channel) for channel in channels}

    def _on_terms(self, peer: Peer, now_ms: float) -> None:
        session, terms = peer.session, peer.session.theirs
        if terms.name and not peer.name:
            peer.name = terms.name
            if not terms.trial:
                self._announce(peer)
        peer.accepts = matcher(terms.accept)
        session.path.budget.bytes_per_ms = terms.bytes_per_ms or math.inf
        session.dispatch.lifetime_ms = terms.max_delay_ms
        self._judge(peer, now_ms, now_ms)

    def _judge(self, peer: Peer, read_ms: float, now_ms: float) -> None:
        """Grant or refuse the gateway's claims. One that another holds waits until that one has answered."""
        session, terms, keys = peer.session, peer.session.theirs, self.greeter.keys
        wanted = [peer.name if claim == THE_NAME else claim for claim in terms.claims]
        granted, refused = set(), {}
        for claim in wanted:
            holder = self.holders.get(claim, peer)
            if terms.codec.startswith("codebook") and terms.codec != self._codec:
                refused[claim] = "codec_mismatch"
            elif not keys.allows(session.channels[0].key_id, claim):
                refused[claim] = "key_not_allowed"
            elif holder is peer or (verdict := self._contest(peer, holder, read_ms, now_ms)):
                granted.add(claim)
            elif verdict is False:
                refused[claim] = "loop_in_use" if isinstance(claim, int) else "name_in_use"
        peer.contests = {holder: since for holder, since in peer.contests.items() if holder.held}
        for claim, reason in refused.items() - peer.refused.items():
            if not terms.trial:
                loop = {"loop": claim} if isinstance(claim, int) else {}
                self.out.notice("refused", reason=reason, name=peer.name, **loop)
        if not terms.trial and granted != peer.held:
            self._hold(peer, granted, now_ms)
        peer.refused = refused
        number = {peer.name: THE_NAME}
        session.tell(granted=sorted(number.get(claim, claim) for claim in granted))  # type: ignore[arg-type]
        session.tell(refused=[(number.get(claim, claim), why) for claim, why in refused.items()])  # type: ignore[arg-type]
        self._wake(peer, now_ms)

    def _contest(self, peer: Peer, holder: Peer, read_ms: float, now_ms: float) -> bool | None:
        """Whether the holder is gone, as after a crash; None while it is too early to tell."""
        held, since_ms = holder.session, peer.contests.setdefault(holder, now_ms)
        if peer.session.is_unheard(now_ms) or (held.sent_ms > since_ms and not held.is_unheard(now_ms)):
            return False
        patience_ms = max(_CHALLENGE_MS, min(3 * held.path.flight.srtt_ms, _LONGEST_CHALLENGE_MS))
        if read_ms - since_ms > patience_ms:
            if not peer.session.theirs.trial:
                self._remove(holder, LINK, now_ms)
            return True
        if now_ms - holder.challenged_ms >= _CHALLENGE_EVERY_MS:
            holder.challenged_ms, held.must_ask = now_ms, True
            self._wake(holder, now_ms)
        return None

    def _hold(self, peer: Peer, claims: set[Claim], now_ms: float) -> None:
        for claim in peer.held - claims:
            del self.holders[claim]
        if peer.name in peer.held - claims and peer.name in self.commands:
            dispatch = self.commands[peer.name].dispatch
            dispatch.attach(new_path(self.link, self.link.max_frame_bytes), None)
            peer.session.adopt(Dispatch(self.out, peer.session.path, None, None))
        new, peer.held = claims - peer.held, claims
        self.holders |= dict.fromkeys(new, peer)
        for claim in new:
            if isinstance(claim, int):
                self.slots.expect((None, claim), now_ms)
        peer.session.inbox.recheck(LINK)
        if peer.name in new and peer.name in self.commands:
            self._join_commands(peer, now_ms)

    def _join_commands(self, peer: Peer, now_ms: float) -> None:
        dispatch = self.commands[peer.name].dispatch
        dispatch.lifetime_ms = peer.session.theirs.max_delay_ms
        peer.session.adopt(dispatch)
        for source in dispatch.sources:
            dispatch.grant(source, now_ms)

    def _remove(self, peer: Peer, cause: str, now_ms: float) -> None:
        peer.session.inbox.close(cause)
        for claim in peer.held:
            if cause == STOPPED and (slot := self.slots.get((None, claim))) is not None:
                self.slots.mark(slot, cause)
        self._hold(peer, set(), now_ms)
        self._set_channels(peer, [])
        del self.peers[peer.session.number], self._by_boot[peer.boot_id]
