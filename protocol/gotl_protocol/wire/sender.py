"""One loop's endpoint at the sensor: samples in, sealed frames out.

The loop decides what to send and when. This adds the session, the run and step, and the bytes.
Call `poll` after anything else, and at the time that it returns.
"""

import hmac
import math
from collections.abc import Callable
from typing import NamedTuple

from gotl_protocol.admission import loop as core
from gotl_protocol.admission.signal import set_reference
from gotl_protocol.codecs.floats import Codec
from gotl_protocol.decision import REASONS
from gotl_protocol.policies.base import Policy, decide_safely
from gotl_protocol.policies.shadow import Shadow
from gotl_protocol.records.tally import TRIPS, Tally, count_sample
from gotl_protocol.records.trace import OpenRows, SensorRow, Tap
from gotl_protocol.window import RING, measure_rtt, on_ack
from gotl_protocol.wire import frames
from gotl_protocol.wire.dialer import Dialer
from gotl_protocol.wire.frames import HALF_RANGE, MAX_RUN, MAX_STEP, BadFrame, Channel, ticks, widen
from gotl_protocol.wire.handshake import BOOT_ID_BYTES, Hello, Verdict
from gotl_protocol.wire.host import RandomBytes, Report
from gotl_protocol.wire.keys import Key
from gotl_protocol.wire.minimum import RecentMinimum

CONNECTING, UP, SILENT = "connecting", "up", "silent"
LOOP_IN_USE, CODEC_MISMATCH = "loop_in_use", "codec_mismatch"
_REFUSALS = {Verdict.LOOP_IN_USE: LOOP_IN_USE, Verdict.CODEC_MISMATCH: CODEC_MISMATCH}

_LATE_MS = 100.0
_SILENT_MS = 1500.0  # of asking without an answer: about six requests
_SILENT_HEARTBEATS = 3
_RTT_NEWS_MS, _RTT_RISE_NEWS_MS = 1000.0, 5000.0
_DONE_LOST_MS = 150.0
# No radio answers this fast. On such a link a late ACK means that a host paused, and not congestion.
_WIRED_RTT_MS = 1.5
_HOST_PAUSE_MS = 200.0
_TRIP_QUIET_MS = 10_000.0


class SampleError(ValueError):
    """A sample that does not fit its loop. Nothing has changed."""


class _Sent(NamedTuple):
    frame: bytes
    channel: Channel
    run: int
    step: int


class SenderEndpoint:
    def __init__(
        self,
        loop_id: int,
        loop: core.Loop,
        *,
        key: Key,
        codec: Codec,
        policy: Policy,
        policy_name: str,
        send: Callable[[bytes, bool], bool],
        report: Report,
        tap: Tap[SensorRow],
        random_bytes: RandomBytes,
    ) -> None:
        """`send(frame, replaceable)` returns whether the link took the frame."""
        self.id = loop_id
        self.loop = loop
        self.codec = codec
        self.policy = policy
        self.policy_name = policy_name
        self.policy_error = ""
        self.shadow: Shadow | None = None
        self.tally = Tally()
        self.state = CONNECTING
        self.channel: Channel | None = None
        self.dialer = Dialer(loop_id, key, random_bytes)
        self.run = int.from_bytes(random_bytes(4)) & MAX_RUN
        self.step = -1
        self.tripped_ms: dict[str, float] = {}
        self._boot_id = random_bytes(BOOT_ID_BYTES)
        self._send = send
        self._report = report
        self._tap = tap
        self._rows = OpenRows(loop.window, tap)
        self._link_up = True
        self._payload = b""
        self._sampled_ms = 0.0
        self._reference: list[float] | None = None
        self._uncounted: tuple[list[float], bool, int] | None = None
        self._sent: list[_Sent | None] = [None] * RING
        self._held: _Sent | None = None  # the receiver is known to hold its run and step
        self._synced: _Sent | None = None
        self._synced_ms = self._handed_ms = -math.inf
        self._sample_sent_ms = self._unanswered_ms = math.inf
        self._least_rtt = RecentMinimum(0.0, 0.0)
        self._told_rtt_ms = 0.0
        self._rtt_unheard = False  # news of it went out, and no ACK has come
        self._in_radio = 0

    def offer(
        self,
        x: list[float],
        step: int | None,
        reference: list[float] | None,
        now_ms: float,
        *,
        new_app: bool = False,
        waited_ms: float = 0.0,
    ) -> tuple[bool, int]:
        """Take a sample. Return whether it is admitted, and why; its step is then `self.step`.

        This does only what the reply needs. Raises `SampleError` or `CodecError`.
        """
        loop, count = self.loop, len(x)
        payload = self.codec.encode(x)
        if step is None:
            step = self.step + 1
        if not 0 <= step <= MAX_STEP:
            raise SampleError(f"step must be from 0 to {MAX_STEP}")
        if reference is not None and len(reference) != count:
            raise SampleError(f"reference has {len(reference)} components, but x has {count}")
        if count != loop.signal.count:
            self._change_length(count, new_app and step <= self.step)
        if step <= self.step:
            self.run = (self.run + 1) & MAX_RUN
            self._report("run_started", loop=self.id, run=self.run, step=step)
        if reference is not None:
            set_reference(loop.signal, reference, count)
            self._reference = reference
        self.step, self._payload, self._sampled_ms = step, payload, now_ms - waited_ms
        core.take_sample(loop, x, count, now_ms)
        decision, error = decide_safely(self.policy, loop, now_ms)
        if error is not None:
            self.policy_error = f"{type(error).__name__}: {error}"[:200]
        admitted, reason = core.settle(loop, decision, now_ms)
        self._uncounted = x, admitted, reason
        if self._tap:
            why, model = REASONS[reason], self.policy_name
            self._rows.add(
                SensorRow(self.id, self.run, step, now_ms, x, self._reference, admitted, why, model)
            )
        return admitted, reason

    def account(self, now_ms: float) -> None:
        """The bookkeeping for the sample just offered, which can wait until its frame is out."""
        if self._uncounted is None:
            return
        (x, admitted, reason), self._uncounted = self._uncounted, None
        count_sample(self.tally, self.loop.signal, admitted, reason)
        if reason in TRIPS:
            name = REASONS[reason]
            if now_ms - self.tripped_ms.get(name, -math.inf) > _TRIP_QUIET_MS:
                detail = {"error": self.policy_error} if name == "fallback" else {}
                self._report("guard_tripped", loop=self.id, reason=name, step=self.step, x=x, **detail)
            self.tripped_ms[name] = now_ms
        if self.shadow is not None:
            self._rows.note_shadow(self.shadow.decide(x, self._reference, admitted, now_ms))
        self._rows.release(now_ms)

    def poll(self, now_ms: float) -> float:
        """Send what is due, and return when to call again."""
        if not self._link_up:
            return math.inf
        loop, dialer, channel = self.loop, self.dialer, self.channel
        if now_ms >= dialer.due_ms:
            step, counter, heartbeat_ms = max(self.step, 0), loop.window.next_seq, round(loop.heartbeat_ms)
            hello = Hello(self._boot_id, self.run, step, counter, ticks(now_ms), heartbeat_ms, self.codec.id)
            self._hand_over(dialer.hello(hello, channel is not None, now_ms), False, now_ms)
        if channel is None:
            return dialer.due_ms
        if now_ms >= core.next_deadline_ms(loop):
            self._send_next(channel, now_ms)
        return min(core.next_deadline_ms(loop), dialer.due_ms)

    def review(self, now_ms: float) -> None:
        """Call a few times a second: notices silence, and lets go of old trace rows."""
        self._rows.release(now_ms)
        silent_ms = now_ms - self._unanswered_ms - self.loop.window.timeout_ms
        patience_ms = max(_SILENT_MS, _SILENT_HEARTBEATS * self.loop.heartbeat_ms)
        if silent_ms > patience_ms and self.state == UP:
            self._enter(SILENT, "peer_silent")
        if silent_ms > 2 * patience_ms:
            self.dialer.dial_patiently(now_ms)

    def is_outrunning(self, now_ms: float) -> bool:
        """Whether frames go out so fast that the window would forget them before their ACKs come."""
        window = self.loop.window
        back = window.next_seq - RING // 2
        return back > window.settled_seq and now_ms - window.sent_ms[back % RING] < _HOST_PAUSE_MS / 2

    def on_frame(self, frame: bytes, kind: int, counter: int, now_ms: float) -> None:
        """Take a frame whose header names this loop. Raises `BadFrame`."""
        if kind == frames.WELCOME:
            self._on_welcome(frame, counter, now_ms)
            return
        next_seq = self.loop.window.next_seq
        seq = widen(counter, next_seq - 1, 0)
        sent = self._sent[seq % RING]
        if sent is None or seq < max(0, next_seq - RING):
            raise BadFrame("unexpected")
        if kind == frames.ACK:
            self._on_ack(frame, seq, sent, now_ms)
        elif kind != frames.NUDGE:
            raise BadFrame("unexpected")
        elif not hmac.compare_digest(frame, frames.nudge(sent.channel.key, sent.frame)):
            raise BadFrame("unauthentic")
        elif sent.channel is self.channel:
            self.dialer.dial()

    def on_done(self, on_air: bool, now_ms: float) -> None:
        self._in_radio = max(0, self._in_radio - 1)
        if self._in_radio == 0:
            core.on_done(self.loop, on_air, now_ms)

    def on_link(self, up: bool) -> None:
        if up and not self._link_up:
            self._in_radio = 0
            self._unanswered_ms = math.inf
            self.loop.radio_busy = False
        self._link_up = up

    def close(self, now_ms: float) -> None:
        """Send the resting value once more if it is unconfirmed, say goodbye, and offer the last rows."""
        loop = self.loop
        if self.channel is not None and self._link_up:
            if loop.signal.tick > loop.sent_tick:
                loop.radio_busy, loop.send_at_ms, loop.last_frame_ms = False, now_ms, -math.inf
                self._send_next(self.channel, now_ms)
            self._send(self.channel.seal_bye(loop.window.next_seq), False)
        self.channel, self._link_up = None, False
        self._rows.release(math.inf)

    def _change_length(self, count: int, may_change: bool) -> None:
        signal, limit_count = self.loop.signal, self.loop.guard.limit_count
        if limit_count and count != limit_count:
            raise SampleError(f"x has {count} components, but the loop's limits are for {limit_count}")
        if signal.count and not may_change:
            raise SampleError(
                f"x has {count} components, but this run has {signal.count}; "
                "to change that, reconnect and start again at step 0"
            )
        signal.has_reference, self._reference = False, None
        for part in signal.components:
            part.reference = 0.0

    def _send_next(self, channel: Channel, now_ms: float) -> None:
        loop = self.loop
        if loop.signal.tick > loop.window.confirmed_tick and self._needs_sync(now_ms):
            # The sample stays due: a SYNC must not pass for this heartbeat's frame.
            last_frame_ms = loop.last_frame_ms
            self._sync(channel, core.open_keepalive(loop, True, now_ms), True, now_ms)
            loop.last_frame_ms = last_frame_ms
        kind, seq, ask = core.next_frame(loop, now_ms)
        channel.stretched = loop.stretch_seq >= 0
        if kind == core.KEEPALIVE:
            self._sync(channel, seq, ask, now_ms)
        elif kind != core.NO_FRAME:
            age_ms = now_ms - self._sampled_ms
            if kind == core.REPEAT or age_ms > _LATE_MS:
                frame = channel.seal_sample(
                    seq, ask, self.run, self.step, ticks(now_ms), self._payload, age_ms
                )
            else:
                stamp = ticks(self._sampled_ms)
                frame = channel.seal_sample(seq, ask, self.run, self.step, stamp, self._payload, None)
            self._transmit(frame, channel, seq, ask, loop.hold, now_ms)
            self._rows.note_frame(self.step, seq, len(frame), ask)
            self.tally.repeats += kind == core.REPEAT
            self.tally.longest_gap_ms = max(self.tally.longest_gap_ms, now_ms - self._sample_sent_ms)
            self._sample_sent_ms = now_ms

    def _needs_sync(self, now_ms: float) -> bool:
        since_ms = now_ms - self._synced_ms
        if self._is_near(self._held):
            return since_ms >= _RTT_NEWS_MS and (self._rtt_unheard or self._has_rtt_news(since_ms))
        return not self._is_near(self._synced) or since_ms > self.loop.window.timeout_ms

    def _has_rtt_news(self, since_ms: float) -> bool:
        """A fall is news, since the handshake may have met a crowded channel. A rise may be only queueing."""
        fell_ms = self._told_rtt_ms - self._least_rtt.value
        if fell_ms > 0:
            return fell_ms > max(1.0, self._told_rtt_ms / 16)
        return since_ms >= _RTT_RISE_NEWS_MS and -fell_ms > 1.0 + self._told_rtt_ms / 4

    def _is_near(self, sent: _Sent | None) -> bool:
        return sent is not None and sent.run == self.run and self.step - sent.step < HALF_RANGE

    def _sync(self, channel: Channel, seq: int, ask: bool, now_ms: float) -> None:
        self._rtt_unheard |= self._has_rtt_news(math.inf)
        self._told_rtt_ms = self._least_rtt.value
        frame = channel.seal_sync(seq, ask, self.run, max(self.step, 0), ticks(now_ms), self._told_rtt_ms)
        self._transmit(frame, channel, seq, ask, False, now_ms)
        self._synced, self._synced_ms = self._sent[seq % RING], now_ms

    def _transmit(
        self, frame: bytes, channel: Channel, seq: int, ask: bool, replaceable: bool, now_ms: float
    ) -> None:
        self._hand_over(frame, replaceable, now_ms)
        self._sent[seq % RING] = _Sent(frame, channel, self.run, self.step)
        self.tally.frames += 1
        if ask and now_ms < self._unanswered_ms:
            self._unanswered_ms = now_ms

    def _hand_over(self, frame: bytes, replaceable: bool, now_ms: float) -> None:
        taken = self._send(frame, replaceable)
        if now_ms - self._handed_ms >= _DONE_LOST_MS:
            self._in_radio = 0
        self._handed_ms = now_ms
        self._in_radio += taken
        if not self._in_radio:
            core.on_done(self.loop, False, now_ms)

    def _on_ack(self, frame: bytes, seq: int, sent: _Sent, now_ms: float) -> None:
        window = self.loop.window
        bitmap = sent.channel.open_ack(frame, seq)
        if bitmap is None:
            raise BadFrame("unauthentic")
        confirmed_tick = window.confirmed_tick
        if not on_ack(window, seq, bitmap, now_ms):
            raise BadFrame("duplicate")
        self._measured(window.rtt_ms[seq % RING], now_ms)
        if sent.channel is not self.channel:
            # It may come from a receiver that has since restarted, and no longer holds the value.
            window.confirmed_tick = confirmed_tick
            return
        self._unanswered_ms = math.inf
        if sent is self._synced:
            self._rtt_unheard = False
        if self._held is not None or sent.frame[0] & frames.KIND == frames.SYNC:
            self._held = sent
        if self.state != UP:
            self._enter(UP, "peer_up", key=sent.channel.key.id.hex(), rtt_ms=round(window.srtt_ms, 2))

    def _on_welcome(self, frame: bytes, attempt: int, now_ms: float) -> None:
        answer = self.dialer.on_welcome(frame, attempt, now_ms)
        if answer is None:
            raise BadFrame("unexpected")
        channel, verdict, rtt_ms = answer
        self._unanswered_ms = math.inf
        loop = self.loop
        if verdict in _REFUSALS:
            # A HELLO could be a replay. This answer proves to the receiver that the refused sensor is real.
            self._hand_over(channel.seal_bye(loop.window.next_seq), False, now_ms)
            self.channel = None
            self.dialer.dial_patiently(now_ms)
            if self.state != _REFUSALS[verdict]:
                self._enter(_REFUSALS[verdict], "refused", reason=_REFUSALS[verdict])
            return
        if self.channel is None:
            self._least_rtt = RecentMinimum(rtt_ms, now_ms)
        else:
            self._report("session_renewed", loop=self.id, key=channel.key.id.hex())
        self.channel, self._held = channel, None
        self.tally.handshakes += 1
        measure_rtt(loop.window, rtt_ms)
        self._measured(rtt_ms, now_ms)
        self._sync(channel, core.open_keepalive(loop, True, now_ms), True, now_ms)
        if verdict == Verdict.ACCEPTED and self.step >= 0:
            core.on_new_peer(loop)

    def _measured(self, rtt_ms: float, now_ms: float) -> None:
        self._least_rtt.add(rtt_ms, now_ms)
        if self._least_rtt.value < _WIRED_RTT_MS:
            self.loop.window.timeout_ms = max(self.loop.window.timeout_ms, _HOST_PAUSE_MS)

    def _enter(self, state: str, event: str, **fields: object) -> None:
        self.state = state
        self._report(event, loop=self.id, **fields)
