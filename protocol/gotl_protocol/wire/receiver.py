"""The receiver's endpoint, for all loops: sealed frames in, fresh samples and ACKs out.

A HELLO can be a replay, so it only ever adds a pending session. Nothing else changes until a frame
sealed under that session proves that the sensor is there.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

from gotl_protocol.admission.loop import HEARTBEAT_STRETCH
from gotl_protocol.codecs.floats import Codec, CodecError
from gotl_protocol.records.trace import Arrival
from gotl_protocol.window import Seen, bitmap_before, is_new, mark_seen
from gotl_protocol.wire import frames
from gotl_protocol.wire.frames import ASK, TICKS_PER_MS, BadFrame, Channel, parse_header, ticks, widen
from gotl_protocol.wire.handshake import RANDOM_BYTES, Hello, Verdict, open_hello, peek_hello, seal_welcome
from gotl_protocol.wire.host import RandomBytes, Report
from gotl_protocol.wire.keys import Keyring
from gotl_protocol.wire.minimum import RecentMinimum

CONNECTING, LIVE, STALE, STOPPED = "connecting", "live", "stale", "stopped"
DEFAULT_STALE_AFTER = 5
DEFAULT_MAX_DELAY_MS = 1000.0
MAX_PENDING = 8

_MAX_SESSIONS = 3
_REMEMBERED = 8  # runs, and rivals, of one loop
_PENDING_MS = 15_000.0
_TAKEOVER_HEARTBEATS = 1.5
_RECLAIM_MS = 10_000.0
_NUDGE_EVERY_MS = 40.0
_NUDGE_SLOTS = 4096
_REFUSAL_QUIET_MS = 10_000.0
_CATCH_UP_MS = 250.0
_CATCH_UP_DELAY_MS = 100.0
_SESSION_KINDS = (frames.SAMPLE, frames.LATE, frames.SYNC, frames.BYE)


@dataclass(slots=True)
class Sender:
    """One sensor process. Its frame counter runs on through its sessions."""

    boot_id: bytes
    seen: Seen = field(default_factory=Seen)
    newest_sample: int = -1


@dataclass(slots=True, eq=False)
class Session:
    channel: Channel
    sensor_random: bytes
    receiver_random: bytes
    verdict: Verdict
    sender: Sender
    codec: Codec | None
    heartbeat_ms: float
    opened_ms: float
    offset: RecentMinimum  # our clock less the sensor's, plus the least delay
    run: int
    step: int
    counter: int
    least_rtt_ms: float = 0.0
    stretch: int = 1  # of the heartbeat


@dataclass(slots=True)
class Slot:
    """All that is known of one loop."""

    id: int
    state: str = CONNECTING
    current: Session | None = None
    sessions: list[Session] = field(default_factory=list)  # newest first
    pending: list[Session] = field(default_factory=list)
    heard_ms: float = -math.inf
    displaced: Sender | None = None
    taken_ms: float = -math.inf
    first_hello_ms: dict[bytes, float] = field(default_factory=dict)  # by boot id, while the loop is held
    rival: bytes = b""
    refusal: str = ""
    refused_ms: float = -math.inf
    steps: dict[int, int] = field(default_factory=dict)  # the last delivered, by run
    last: Arrival | None = None
    frames: int = 0
    lost: int = 0
    too_old_since_last: int = 0  # they leave gaps in the counter, but the link did not lose them
    delivered: int = 0
    outages: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    # These two are reset by each summary.
    longest_gap_ms: float = 0.0
    peak_age_ms: float = 0.0


class ReceiverEndpoint:
    def __init__(
        self,
        keys: Keyring,
        codecs: Iterable[Codec],
        *,
        send: Callable[[bytes, int, Hashable], object],
        deliver: Callable[[Arrival], None],
        announce: Callable[[int, bool], None],
        report: Report,
        random_bytes: RandomBytes,
    ) -> None:
        """`send(frame, loop, peer)` answers a sensor; `announce(loop, live)` tells the controllers."""
        self.loops: dict[int, Slot] = {}
        self.stale_after: float = DEFAULT_STALE_AFTER
        self.max_delay_ms = DEFAULT_MAX_DELAY_MS
        self._keys = keys
        self._codecs = {codec.id: codec for codec in codecs}
        self._send = send
        self._deliver = deliver
        self._announce = announce
        self._report = report
        self._random_bytes = random_bytes
        self._nudged_ms = [-math.inf] * _NUDGE_SLOTS
        self._catch_up_until_ms = -math.inf

    def on_frame(self, frame: bytes, peer: Hashable, now_ms: float) -> None:
        """Raises `BadFrame`."""
        kind, loop, low = parse_header(frame)
        if kind == frames.HELLO:
            self._on_hello(frame, loop, low, peer, now_ms)
            return
        if kind not in _SESSION_KINDS:
            raise BadFrame("unexpected")
        slot = self.loops.get(loop)
        if slot is not None:
            for sessions in (slot.sessions, slot.pending):
                for session in sessions:
                    if self._try(slot, session, frame, kind, low, peer, now_ms):
                        return
        self._nudge(frame, loop, peer, now_ms)
        raise BadFrame("unauthentic")

    def review(self, now_ms: float) -> None:
        """Call many times a second: notices loops that have fallen silent."""
        for slot in self.loops.values():
            if slot.state == LIVE and self._is_silent(slot, self.stale_after, now_ms):
                self._go_quiet(slot, STALE, silent_ms=round(now_ms - slot.heard_ms))
            if slot.pending and now_ms - slot.pending[-1].opened_ms > _PENDING_MS:
                slot.pending.pop()

    def on_stall(self, now_ms: float) -> None:
        """This process stood still: what piled up meanwhile must not reach a controller in a burst."""
        self._catch_up_until_ms = now_ms + _CATCH_UP_MS

    def set_keys(self, keys: Keyring) -> None:
        """Sessions under a key that is gone end at once. Loops whose sensor said goodbye are forgotten."""
        self._keys = keys
        self.loops = {loop: slot for loop, slot in self.loops.items() if slot.state != STOPPED}
        for slot in self.loops.values():
            for sessions in (slot.sessions, slot.pending):
                sessions[:] = [each for each in sessions if keys.find(slot.id, each.channel.key.id)]

    def _try(
        self, slot: Slot, session: Session, frame: bytes, kind: int, low: int, peer: Hashable, now_ms: float
    ) -> bool:
        """Whether the frame is this session's; if so, it has been dealt with."""
        counter = widen(low, session.counter)
        if counter < 0:
            return False
        channel, near_stamp = session.channel, ticks(now_ms - session.offset.value)
        if kind == frames.BYE:
            if not channel.is_bye(frame, counter):
                return False
            self._on_bye(slot, session, now_ms)
            return True
        if session.codec is None:
            return False
        if kind == frames.SYNC:
            sync = channel.open_sync(frame, counter, near_stamp)
            if sync is None:
                return False
            run, step, stamp, least_rtt_ms = sync
            age_ms, payload = 0.0, None
        else:
            run, least_rtt_ms = session.run, session.least_rtt_ms
            sample = channel.open_sample(frame, counter, run, session.step, near_stamp)
            if sample is None:
                return False
            step, stamp, age_ms, payload = sample
        if not is_new(session.sender.seen, counter):
            raise BadFrame("duplicate")
        offset_ms = now_ms - stamp / TICKS_PER_MS
        session.offset.add(offset_ms, now_ms)
        delay_ms = offset_ms - session.offset.value
        if counter >= session.counter:
            session.counter, session.run, session.step = counter, run, step
            session.least_rtt_ms = least_rtt_ms
            session.stretch = HEARTBEAT_STRETCH if frame[0] & frames.STRETCHED else 1
        if delay_ms > (_CATCH_UP_DELAY_MS if now_ms < self._catch_up_until_ms else self.max_delay_ms):
            slot.dropped["too_old"] += 1
            slot.too_old_since_last += 1
            return True
        if session is not slot.current and not self._switch(slot, session, now_ms - delay_ms, now_ms):
            self._nudge(frame, slot.id, peer, now_ms)
            raise BadFrame("loop_in_use")
        arrival = None
        if payload is not None:
            age_ms += delay_ms + least_rtt_ms / 2
            try:
                arrival = Arrival(
                    slot.id, run, step, now_ms, session.codec.decode(payload), age_ms, len(frame)
                )
            except CodecError:
                raise BadFrame("payload") from None
        self._accept(slot, session.sender, counter, arrival, now_ms)
        if frame[0] & ASK:
            self._send(channel.seal_ack(counter, bitmap_before(session.sender.seen, counter)), slot.id, peer)
        return True

    def _accept(
        self, slot: Slot, sender: Sender, counter: int, arrival: Arrival | None, now_ms: float
    ) -> None:
        seen = sender.seen
        # Checked again because `_switch` may have joined the session to its sender's earlier ones.
        if not is_new(seen, counter):
            raise BadFrame("duplicate")
        if seen.newest_seq >= 0:
            missing = counter - seen.newest_seq - 1
            slot.lost += max(0, missing - slot.too_old_since_last) if missing >= 0 else -(slot.lost > 0)
        slot.too_old_since_last = 0
        mark_seen(seen, counter)
        slot.frames += 1
        if slot.state != LIVE:
            slot.state = LIVE
            self._announce(slot.id, True)
            silent_ms = round(now_ms - slot.heard_ms) if slot.frames > 1 else None
            self._report("loop_live", loop=slot.id, silent_ms=silent_ms)
        slot.heard_ms = now_ms
        if arrival is None:
            return
        last_step = slot.steps.get(arrival.run, -1)
        if counter < sender.newest_sample or arrival.step <= last_step:
            slot.dropped["repeat" if arrival.step == last_step else "overtaken"] += 1
            return
        self._deliver(arrival)
        sender.newest_sample = counter
        if last_step < 0:
            _make_room(slot.steps)
        slot.steps[arrival.run] = arrival.step
        if slot.last is not None and now_ms - slot.last.time_ms > slot.longest_gap_ms:
            slot.longest_gap_ms = now_ms - slot.last.time_ms
        if arrival.age_ms > slot.peak_age_ms:
            slot.peak_age_ms = arrival.age_ms
        slot.last = arrival
        slot.delivered += 1

    def _switch(self, slot: Slot, session: Session, sent_ms: float, now_ms: float) -> bool:
        """Whether a frame of a session other than the current one may count."""
        holder = slot.current.sender if slot.current else None
        if session.sender is holder and session in slot.sessions:
            return True  # it was under way when the session was renewed
        if session.sender is slot.displaced and holder is not None:
            if sent_ms <= slot.taken_ms or now_ms - slot.taken_ms > _RECLAIM_MS:
                return False
            # The holder was only unheard, not gone.
            slot.sessions = [each for each in slot.sessions if each.sender is session.sender]
            slot.current, slot.displaced = session, None
            self._refuse(slot, holder, Verdict.LOOP_IN_USE, now_ms)
            return True
        if session not in slot.pending:
            return False
        slot.pending.remove(session)
        if holder is not None and holder.boot_id == session.sender.boot_id:
            session.sender = holder
        elif self._is_held(slot, session.sender.boot_id, now_ms):
            return False
        else:
            slot.displaced, slot.taken_ms = holder, now_ms
            slot.first_hello_ms.clear()
        slot.sessions = [session, *slot.sessions[: _MAX_SESSIONS - 1]]
        slot.current = session
        self._report("session_started", loop=slot.id, key=session.channel.key.id.hex(), run=session.run)
        return True

    def _on_hello(self, frame: bytes, loop: int, attempt: int, peer: Hashable, now_ms: float) -> None:
        key_id, random = peek_hello(frame)
        key = self._keys.find(loop, key_id)
        if key is None:
            self._report("unknown_key", loop=loop, key=key_id.hex())
            raise BadFrame("unknown_key")
        hello = open_hello(key, frame, random, attempt)
        slot = self.loops.setdefault(loop, Slot(loop))
        if any(session.sensor_random == random for session in slot.sessions):
            raise BadFrame("duplicate")
        verdict = self._judge(slot, hello, now_ms)
        if verdict is None:
            return
        offset_ms = now_ms - hello.stamp / TICKS_PER_MS
        same = (each for each in slot.pending if each.sensor_random == random and each.verdict == verdict)
        session = next(same, None)
        if session is None:
            ours = self._random_bytes(RANDOM_BYTES)
            session = Session(
                Channel(key, loop, random, ours),
                random,
                ours,
                verdict,
                Sender(hello.boot_id),
                self._codecs[hello.codec_id] if verdict in (Verdict.ACCEPTED, Verdict.RESUMED) else None,
                hello.heartbeat_ms,
                now_ms,
                RecentMinimum(offset_ms, now_ms),
                hello.run,
                hello.step,
                hello.counter,
            )
            slot.pending = [session, *slot.pending[: MAX_PENDING - 1]]
        elif hello.counter >= session.counter and hello.stamp >= ticks(
            session.opened_ms - session.offset.value
        ):
            session.run, session.step, session.counter = hello.run, hello.step, hello.counter
            session.offset.add(offset_ms, now_ms)
        self._send(seal_welcome(key, loop, random, session.receiver_random, attempt, verdict), loop, peer)

    def _judge(self, slot: Slot, hello: Hello, now_ms: float) -> Verdict | None:
        """None while it is too early to tell a restarted sensor from a second one."""
        if hello.codec_id not in self._codecs:
            return Verdict.CODEC_MISMATCH
        if slot.current is not None and slot.current.sender.boot_id == hello.boot_id:
            return Verdict.RESUMED
        if not self._is_held(slot, hello.boot_id, now_ms):
            return Verdict.ACCEPTED
        if hello.boot_id not in slot.first_hello_ms:
            _make_room(slot.first_hello_ms)
        since_ms = slot.first_hello_ms.setdefault(hello.boot_id, now_ms)
        return Verdict.LOOP_IN_USE if slot.heard_ms > since_ms else None

    def _is_held(self, slot: Slot, boot_id: bytes, now_ms: float) -> bool:
        # A known rival waits for the loop to go stale, or a lossy link would hand it to and fro.
        heartbeats = self.stale_after if boot_id == slot.rival else _TAKEOVER_HEARTBEATS
        return not self._is_silent(slot, heartbeats, now_ms)

    def _is_silent(self, slot: Slot, heartbeats: float, now_ms: float) -> bool:
        session = slot.current
        return session is None or now_ms - slot.heard_ms > heartbeats * session.heartbeat_ms * session.stretch

    def _on_bye(self, slot: Slot, session: Session, now_ms: float) -> None:
        if session in slot.pending:
            slot.pending.remove(session)
            if session.codec is None:
                self._refuse(slot, session.sender, session.verdict, now_ms)
            return
        slot.sessions = [each for each in slot.sessions if each.sender is not session.sender]
        if slot.current is not None and slot.current.sender is session.sender:
            slot.current = slot.displaced = None
            slot.sessions = []
            self._go_quiet(slot, STOPPED)

    def _refuse(self, slot: Slot, sender: Sender, verdict: Verdict, now_ms: float) -> None:
        reason = verdict.name.lower()
        if reason != slot.refusal or now_ms - slot.refused_ms > _REFUSAL_QUIET_MS:
            self._report("refused", loop=slot.id, reason=reason)
        slot.rival, slot.refusal, slot.refused_ms = sender.boot_id, reason, now_ms

    def _go_quiet(self, slot: Slot, state: str, **fields: object) -> None:
        if slot.state == LIVE:
            self._announce(slot.id, False)
        slot.state = state
        slot.outages += state == STALE
        self._report(f"loop_{state}", loop=slot.id, **fields)

    def _nudge(self, frame: bytes, loop: int, peer: Hashable, now_ms: float) -> None:
        if now_ms - self._nudged_ms[loop % _NUDGE_SLOTS] >= _NUDGE_EVERY_MS:
            self._nudged_ms[loop % _NUDGE_SLOTS] = now_ms
            for key in self._keys.for_loop(loop):
                self._send(frames.nudge(key, frame), loop, peer)


def _make_room(remembered: dict[int, int] | dict[bytes, float]) -> None:
    if len(remembered) >= _REMEMBERED:
        del remembered[next(iter(remembered))]  # type: ignore[arg-type]
