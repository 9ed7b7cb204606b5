"""The sensor's endpoint: it dials the receiver, claims its loops, sends their samples, and takes commands.

Call `poll` after anything else, and at the time that it returns; and `review` many times a second.
"""

import math
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from gotl_protocol.path import budget as budgets
from gotl_protocol.path.budget import Budget
from gotl_protocol.path.flight import measure_rtt
from gotl_protocol.path.path import DEFAULT_HEARTBEAT_MS
from gotl_protocol.records.trace import Tap
from gotl_protocol.session import dialer as dialing
from gotl_protocol.session.clock import FarClock
from gotl_protocol.session.dialer import Answer, Dialer
from gotl_protocol.session.events import NO_FRAME_TOKEN, Frame, LoopKey, Output
from gotl_protocol.session.inbox import Inbox
from gotl_protocol.session.intake import Intake
from gotl_protocol.session.samples import Settings
from gotl_protocol.session.session import (
    DEFAULT_MAX_DELAY_MS,
    DEFAULT_STALE_AFTER,
    SEQ_BITS,
    LinkTraits,
    Session,
    new_path,
)
from gotl_protocol.session.slots import LINK, STOPPED, Slots
from gotl_protocol.session.source import Source
from gotl_protocol.wire import frames
from gotl_protocol.wire.frames import BadFrame
from gotl_protocol.wire.handshake import BOOT_ID_BYTES, NO_SESSION, Hello, RandomBytes
from gotl_protocol.wire.keys import Key
from gotl_protocol.wire.messages import THE_NAME
from gotl_protocol.wire.sizes import TAG_BYTES
from gotl_protocol.wire.values import LoopId, matcher

CONNECTING, UP, SILENT = "connecting", "up", "silent"

_SILENT_MS = 1500.0  # of asking without an answer: about six requests
_SILENT_HEARTBEATS = 3
_SLOW_HANDSHAKE_MS = 1500.0  # on a modem of 2.4 kbit/s
_NUDGEABLE_FRAMES = 64
# A nudged radio that gets no report leaves the air to the handshakes. Not for longer: the nudge may be false.
_HUSH_MS = 1500.0
_FIRST_DISTRUST_MS, _LONGEST_DISTRUST_MS = 1000.0, 600_000.0
_HANDSHAKE_BYTES = 300  # both ways, in small frames
_COMMANDS_SHARE = 0.5  # of a budget, at most


@dataclass(frozen=True)
class Profile:
    """The gateway's settings, as against those of its loops."""

    name: str
    claims_name: bool = True
    """If false, the name is claimed with the first named loop, so that one host may run several such sensors."""
    accept: Sequence[str] = ()
    codec: str = "float64"
    heartbeat_ms: float | None = None
    max_delay_ms: float | None = None
    stale_after: float = DEFAULT_STALE_AFTER
    hold: bool = True
    guard: bool = True
    trial: bool = False


class Gateway:
    def __init__(
        self,
        profile: Profile,
        key: Key,
        link: LinkTraits,
        settings_for: Callable[[LoopId], Settings],
        random_bytes: RandomBytes,
        tap: Tap[Any] | None = None,
    ) -> None:
        self.out = Output()
        self.profile = profile
        self.link = link
        self.link_up = True
        self.state = CONNECTING
        self.refusals: dict[int, str] = {}
        """By claim: a loop's number, or `THE_NAME`."""
        self.handshakes = 0
        self.max_delay_ms = profile.max_delay_ms or DEFAULT_MAX_DELAY_MS
        """No older command is delivered."""
        self.budget = Budget()
        self.dialer = Dialer(key, random_bytes)
        self.session: Session | None = None
        self.slots = Slots(self.out)
        self.intake = Intake(
            self.out, new_path(link, link.max_frame_bytes, self.budget), settings_for, random_bytes, tap
        )
        self.intake.on_new = self._on_new_loop
        self._boot_id = random_bytes(BOOT_ID_BYTES)
        self._accepts = matcher(profile.accept)
        self._claims: dict[int, None] = dict.fromkeys([THE_NAME] if profile.claims_name else [])
        self._granted: set[int] = set()
        self._claims_changed = self._nudged = False
        self._hushed_until_ms = -math.inf
        self._tags: deque[bytes] = deque(maxlen=_NUDGEABLE_FRAMES)
        self._trust_nudges_ms, self._distrust_ms = -math.inf, _FIRST_DISTRUST_MS

    def reconfigure(self, profile: Profile, key: Key, now_ms: float) -> None:
        self.profile, self._accepts = profile, matcher(profile.accept)
        self.max_delay_ms = profile.max_delay_ms or DEFAULT_MAX_DELAY_MS
        if profile.claims_name:
            self._claims[THE_NAME] = None
        if key.id != self.dialer.key.id:
            self.dialer.redial(key)
        self.intake.reconfigure()
        if self.session is not None:
            self._apply_profile(self.session)
            self.session.inbox.recheck(STOPPED)

    def on_frame(self, frame: bytes, now_ms: float, waited_ms: float = 0.0) -> None:
        """Raises `BadFrame`."""
        kind, session = frames.kind_of(frame), self.session
        if kind == frames.WELCOME:
            if answer := self.dialer.on_welcome(frame, now_ms):
                self._on_welcome(answer, now_ms)
            return
        if session is None or kind not in (frames.DATA, frames.NUDGE):
            raise BadFrame("unexpected")
        if kind == frames.NUDGE:
            self._on_nudge(frame, now_ms)
            return
        channel = next((each for each in session.channels if each.id == frames.session_of(frame)), None)
        if channel is None:
            raise BadFrame("unauthentic")
        opened = session.open(frame, channel, now_ms)
        try:
            if session.take(opened, None, now_ms, waited_ms):
                self._on_terms(session, now_ms)
        except BadFrame as error:
            if str(error) == "payload":
                self._end(session, LINK, now_ms)
            raise
        if session.ended:
            self._end(session, STOPPED, now_ms)
        elif (
            self.state != UP and session.path.flight.unanswered_ms == math.inf and not self._awaits_verdict()
        ):
            self.state = UP
            self.out.notice("peer_up", key=channel.key_id.hex(), rtt_ms=round(session.path.flight.srtt_ms, 2))

    def on_leaving(self, token: int, now_ms: float) -> None:
        if self.session is not None and token >> SEQ_BITS == self.session.number:
            self.session.on_leaving(token % (1 << SEQ_BITS), now_ms)

    def on_done(self, token: int, on_air: bool, now_ms: float) -> None:
        if self.session is not None and token >> SEQ_BITS == self.session.number:
            self.session.on_done(token % (1 << SEQ_BITS), on_air, now_ms)

    def on_app_gone(self, app: Hashable, now_ms: float) -> None:
        self.intake.watch.on_app_gone(app, now_ms)

    def judge(self, now_ms: float) -> None:
        self.intake.judge(now_ms)

    def poll(self, now_ms: float) -> float:
        self.intake.judge(now_ms)
        if not self.link_up:
            return math.inf
        session, dialer = self.session, self.dialer
        if now_ms >= dialer.due_ms:
            self._say_hello(now_ms)
        if session is None:
            return dialer.due_ms
        flight = session.path.flight
        if self._nudged and flight.unanswered_ms + flight.timeout_ms < now_ms < self._hushed_until_ms:
            return min(dialer.due_ms, self._hushed_until_ms)
        if self._claims_changed:
            self._claims_changed = False
            session.tell(claims=list(self._claims))
        if self.intake.watch.heartbeat_ms < session.path.heartbeat_ms:
            self._set_heartbeat(session)
        before = len(self.out.frames)
        due_ms = session.poll(now_ms)
        self._tags.extend(frame.data[-TAG_BYTES:] for frame in self.out.frames[before:])
        return min(due_ms, dialer.due_ms)

    def review(self, read_ms: float, now_ms: float) -> None:
        """All that came before `read_ms`, from the link or from an app, has been handed over."""
        self.intake.review(read_ms, now_ms)
        session = self.session
        if session is None:
            return
        session.review(self.profile.stale_after, read_ms)
        self._set_heartbeat(session)
        self._set_max_delay(session)
        flight, rate = session.path.flight, self.budget.bytes_per_ms
        allowance = (
            float(f"{_COMMANDS_SHARE * rate:.2g}") if rate < math.inf and self.profile.accept else None
        )
        session.tell(beyond_tolerance=_roughly(self.intake.watch.beyond_tolerance), bytes_per_ms=allowance)
        patience_ms = flight.timeout_ms + max(_SILENT_MS, _SILENT_HEARTBEATS * session.path.heartbeat_ms)
        if read_ms - flight.unanswered_ms > patience_ms and self.link_up:
            if self.state == UP:
                self.state = SILENT
                self.out.notice("peer_silent")
            self.dialer.dial(now_ms, dialing.LONGEST_WAIT_MS)

    def close(self, now_ms: float) -> None:
        """Send each loop's last sample unless it is known to have arrived, and say goodbye."""
        self.intake.judge(now_ms)
        session, dispatch = self.session, self.intake.dispatch
        if session is not None and self.link_up:
            session.path.radio.hold, session.path.radio.busy_seq = False, -1
            for source in dispatch.sources:
                if source.loop.window.confirmed_tick < source.loop.signal.tick and not len(source.stream):
                    dispatch.refresh(source, now_ms)
            session.poll(now_ms)
            session.say_goodbye(now_ms)
        if session is not None:
            self._end(session, STOPPED, now_ms)
        self.link_up = False
        self.intake.close()

    def refusal_of(self, loop: LoopId) -> str | None:
        return self.refusals.get(_claim_of(loop))

    def _awaits_verdict(self) -> bool:
        return not (self._granted or self.refusals)

    def _say_hello(self, now_ms: float) -> None:
        budgets.refill(self.budget, now_ms)
        if (at_ms := budgets.bare_frame_at_ms(self.budget, _HANDSHAKE_BYTES, now_ms)) > now_ms:
            self.dialer.due_ms = min(at_ms, now_ms + dialing.LONGEST_WAIT_MS)
            return
        lineage = NO_SESSION if self.session is None else self.session.lineage
        first_ms = _SLOW_HANDSHAKE_MS if self.link.half_duplex else dialing.FIRST_WAIT_MS
        usual_ms = dialing.LONGEST_RADIO_WAIT_MS if self.link.contended else dialing.LONGEST_WAIT_MS
        longest_ms = max(usual_ms, (self.profile.heartbeat_ms or self.intake.watch.heartbeat_ms) / 2)
        hello = Hello(self._boot_id, lineage, now_ms, self.link.max_frame_bytes)
        for frame in self.dialer.hello(hello, (first_ms, longest_ms), now_ms):
            # Twice, for the WELCOME, which is paid for even if it is lost.
            budgets.spend(self.budget, 2 * (len(frame) + self.link.overhead_bytes), 1)
            self.out.frames.append(Frame(frame, NO_FRAME_TOKEN, None))

    def _on_nudge(self, frame: bytes, now_ms: float) -> None:
        budgets.spend(self.budget, len(frame) + self.link.overhead_bytes, 0)
        if frame[1 : 1 + TAG_BYTES] not in self._tags:
            raise BadFrame("unauthentic")
        if now_ms >= self._trust_nudges_ms:
            if self.link.contended and not self._nudged and self.session is not None:
                self._hushed_until_ms, self.session.must_ask = now_ms + _HUSH_MS, True
            elif not self._nudged:
                self.dialer.due_ms = math.inf  # the receiver is back, so the waits of the outage are over
            self._nudged = True
            # After a restart every radio is nudged at once, and they must not all answer at once.
            self.dialer.dial(now_ms, 2 * dialing.FIRST_WAIT_MS if self.link.contended else 0.0)

    def _on_welcome(self, answer: Answer, now_ms: float) -> None:
        welcome, old = answer.welcome, self.session
        self.handshakes += 1
        self._tags.clear()
        if old is not None:
            self.out.notice("session_renewed", key=answer.channel.key_id.hex())
        if old is not None and welcome.lineage == old.lineage:
            session = old
            if self._nudged:
                # Our receiver had the session all along, so the nudge was another site's.
                self._trust_nudges_ms = now_ms + self._distrust_ms
                self._distrust_ms = min(4 * self._distrust_ms, _LONGEST_DISTRUST_MS)
        else:
            if old is not None:
                old.inbox.close(LINK)
            clock = FarClock(welcome.clock_ms, now_ms, old.clock.least_rtt_ms if old else math.inf)
            path, inbox = (
                new_path(self.link, welcome.max_frame_bytes, self.budget),
                Inbox(self.slots, self._key_of),
            )
            session = self.session = Session(
                self.out, self.handshakes, welcome.lineage, path, clock, inbox, self.slots
            )
            session.heard_ms = now_ms
            session.adopt(self.intake.dispatch)
            self._granted, self.refusals = set(), {}
            measure_rtt(path.flight, max(now_ms - answer.sent_ms, 1e-3))
            self._apply_profile(session)
        session.clock.measure(answer.sent_ms, welcome.clock_ms, 0.0, now_ms)
        session.rekey(answer.channel)
        session.must_ask, self._nudged = True, False

    def _apply_profile(self, session: Session) -> None:
        profile = self.profile
        session.path.guarded = profile.guard
        session.path.radio.hold = profile.hold and self.link.reports_done
        session.tell(name=profile.name, claims=list(self._claims), codec=profile.codec, trial=profile.trial)
        session.tell(accept=list(profile.accept))
        self._set_heartbeat(session)
        self._set_max_delay(session)

    def _set_max_delay(self, session: Session) -> None:
        session.set_max_delay(self.profile.max_delay_ms)
        self.max_delay_ms = session.inbox.lifetime_ms = session.max_delay_ms
        session.tell(max_delay_ms=self.max_delay_ms if self.profile.accept else 0.0)

    def _set_heartbeat(self, session: Session) -> None:
        # Commands may come at any time, and their sender must know whether the gateway is there.
        usual_ms = DEFAULT_HEARTBEAT_MS if self.profile.accept else self.intake.watch.heartbeat_ms
        session.set_heartbeat(self.profile.heartbeat_ms or usual_ms, self.profile.heartbeat_ms is not None)

    def _on_terms(self, session: Session, now_ms: float) -> None:
        refusals = dict(session.theirs.refused)
        for claim, reason in refusals.items() - self.refusals.items():
            self.out.notice("refused", reason=reason, **({} if claim == THE_NAME else {"loop": claim}))
        self.refusals, self._granted = dict(refusals), set(session.theirs.granted)
        for source in self.intake.dispatch.sources:
            self._follow_verdict(source, now_ms)

    def _on_new_loop(self, source: Source, now_ms: float) -> None:
        if (claim := _claim_of(source.id)) not in self._claims:
            self._claims[claim], self._claims_changed = None, True
        self._follow_verdict(source, now_ms)

    def _follow_verdict(self, source: Source, now_ms: float) -> None:
        granted = _claim_of(source.id) in self._granted
        if granted and not source.granted:
            self.intake.dispatch.grant(source, now_ms)
        else:
            source.granted = granted
            self.intake.dispatch.route(source)

    def _key_of(self, loop: LoopId) -> LoopKey | None:
        return (None, loop) if self._accepts(str(loop)) else None

    def _end(self, session: Session, cause: str, now_ms: float) -> None:
        session.inbox.close(cause)
        self.session, self._granted, self.refusals = None, set(), {}
        self.intake.dispatch.attach(new_path(self.link, self.link.max_frame_bytes, self.budget), None)
        if self.state == UP:
            self.state = SILENT
        self.dialer.dial(now_ms, dialing.FIRST_WAIT_MS)


def _claim_of(loop: LoopId) -> int:
    return loop if isinstance(loop, int) else THE_NAME


def _roughly(count: int) -> int:
    """To one digit, so that it seldom costs a message."""
    return int(float(f"{count:.1g}"))
