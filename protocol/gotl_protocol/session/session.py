"""A session: all that two daemons share, in both directions. It outlives a change of keys or of address."""

import math
from collections.abc import Hashable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import orjson

from gotl_protocol.path import budget as budgets
from gotl_protocol.path import packer as packing
from gotl_protocol.path import path as paths
from gotl_protocol.path import pricing, turns
from gotl_protocol.path.budget import Budget
from gotl_protocol.path.flight import FRAMES, next_timeout_ms
from gotl_protocol.path.path import Path
from gotl_protocol.path.seen import Seen, is_new, mark_seen
from gotl_protocol.session.clock import MOST_CREDIT_MS, FarClock
from gotl_protocol.session.dispatch import Dispatch
from gotl_protocol.session.events import Frame, Output
from gotl_protocol.session.inbox import Inbox, Passage
from gotl_protocol.session.outbox import Outbox, Stream
from gotl_protocol.session.slots import DELAYED, LINK, Slots
from gotl_protocol.window import CONFIRMED, TIMED_OUT
from gotl_protocol.wire import frames
from gotl_protocol.wire.frames import BadFrame, Channel, Opened
from gotl_protocol.wire.messages import FRESH_MS, Terms, deflated, inflated, parse
from gotl_protocol.wire.sizes import FRAME_BYTES, REPORT_BYTES

DEFAULT_STALE_AFTER = 5.0
DEFAULT_MAX_DELAY_MS = 1000.0
HEARTBEATS_PER_REPORT = 3
"""A report more than doubles the cost of a heartbeat."""
SEQ_BITS = 48
"""A frame's token is its number, below the number of its session."""

_CHANNELS = 3  # frames under the last keys may still be on their way
_HEARTBEAT_CHANGE = 1.5  # a smaller rise is not worth a message
_FRAMES_PER_POLL = 256
_FIRST_HEARTBEAT_MS: float = Terms.model_fields["heartbeat_ms"].default
# On a slow modem a command waits for its turn, and its name for a second one. No stop is to expire by that.
_MODEM_DELAY_HEARTBEATS, _MOST_MODEM_DELAY_MS = 4, 3200.0
_STUCK_MS = 500.0
_OVERDUE_CHECK_MS = 250.0
_STUCK = frames.section(frames.STUCK, b"")
# Without a round trip the far clock grows uncertain by half a millisecond a second, which adds to every age.
_CLOCK_CHECK_MS, _IDLE_CLOCK_CHECK_MS = 2000.0, 200_000.0


class LinkTraits(NamedTuple):
    max_frame_bytes: int = 1200
    overhead_bytes: int = 28
    contended: bool = False
    half_duplex: bool = False
    reports_done: bool = False


def new_path(link: LinkTraits, max_frame_bytes: int, budget: Budget | None = None) -> Path:
    path = Path(
        link.contended, link.half_duplex, min(link.max_frame_bytes, max_frame_bytes), link.overhead_bytes
    )
    path.radio.hold = link.reports_done
    path.budget = budget or path.budget
    return path


class _Telling:
    """A message with new terms."""

    urgent = True

    def __init__(self, session: "Session", changes: dict[str, Any], now_ms: float) -> None:
        self.taken_ms, self.changes, self._session = now_ms, changes, session

    def encode(self) -> bytes:
        return deflated(orjson.dumps(self.changes))

    def may_go(self, now_ms: float) -> bool:
        return True

    def vouches(self, now_ms: float) -> bool:
        return False

    def on_sent(self) -> None:
        return

    def on_confirmed(self, age_ms: float, now_ms: float) -> None:
        self._session.on_told(self.changes)


class Session:
    def __init__(
        self,
        out: Output,
        number: int,
        lineage: bytes,
        path: Path,
        clock: FarClock,
        inbox: Inbox,
        slots: Slots,
    ) -> None:
        self.number = number
        self.lineage = lineage
        self.path = path
        self.clock = clock
        self.inbox = inbox
        self.outbox = Outbox(path, clock)
        self.dispatch = Dispatch(out, path, None, None)
        self.dispatch.attach(path, self.outbox)
        self.channels: list[Channel] = []  # the newest first
        self.peer: Hashable = None
        self.theirs = Terms()
        self.max_delay_ms = DEFAULT_MAX_DELAY_MS
        self.heard_ms = -math.inf
        """When a frame last came that vouched for the far end's loops."""
        self.late_ms = -math.inf
        self.sent_ms = -math.inf
        """When the newest frame that came was sent."""
        self.stale = self.ended = self.must_ask = False
        self.frames = self.lost = self.too_old = self.sent_bytes = self.received_bytes = 0
        self._out = out
        self._slots = slots
        self._seen = Seen()
        self._least_transit_ms = MOST_CREDIT_MS
        self._heartbeat_ms = math.inf
        self._terms = Stream(0)
        self._wanted: dict[str, Any] = {}
        self._told: dict[str, Any] = {}
        self._telling: dict[str, Any] | None = None
        self._untold = self._was_unheard = False
        self._patience_ms = math.inf
        self._overdue_check_ms = -math.inf

    def rekey(self, channel: Channel) -> None:
        self.channels = [channel, *self.channels[: _CHANNELS - 1]]

    def adopt(self, dispatch: Dispatch) -> None:
        self.dispatch = dispatch
        dispatch.attach(self.path, self.outbox)

    def tell(self, **terms: Any) -> None:
        if not terms.items() <= self._wanted.items():
            self._wanted |= terms
            self._untold = True

    def on_told(self, changes: dict[str, Any]) -> None:
        self._told |= changes
        self._telling = None
        self._fit_heartbeat()

    def set_heartbeat(self, heartbeat_ms: float, exactly: bool) -> None:
        """A longer one is kept to only once the far end knows of it."""
        heartbeat_ms = max(heartbeat_ms, paths.least_heartbeat_ms(self.path))
        if heartbeat_ms != self._heartbeat_ms:
            self._heartbeat_ms, told_ms = heartbeat_ms, self._wanted.get("heartbeat_ms", _FIRST_HEARTBEAT_MS)
            differs = not 1 / _HEARTBEAT_CHANGE < heartbeat_ms / told_ms < _HEARTBEAT_CHANGE
            if heartbeat_ms < math.inf and (differs or exactly or heartbeat_ms == paths.LONGEST_HEARTBEAT_MS):
                self.tell(heartbeat_ms=float(min(math.ceil(heartbeat_ms), 3.6e6)))
            self._fit_heartbeat()

    def set_max_delay(self, max_delay_ms: float | None) -> None:
        """None for the default, which follows the link, so call it again now and then."""
        turns_ms = _MODEM_DELAY_HEARTBEATS * turns.heartbeat_ms(self.path.flight) * self.path.half_duplex
        self.max_delay_ms = max_delay_ms or max(DEFAULT_MAX_DELAY_MS, min(turns_ms, _MOST_MODEM_DELAY_MS))

    def open(self, frame: bytes, channel: Channel, now_ms: float) -> Opened:
        return channel.open(frame, self._seen.newest_seq, now_ms)

    def take(self, opened: Opened, peer: Hashable, now_ms: float, waited_ms: float) -> bool:
        """Take an authentic frame, and return whether the far end's terms have changed.

        It has lain `waited_ms` in this host. That adds to its age, but is no queue on the link.
        After `BadFrame("payload")` the two ends no longer agree on what was said, and the session must end.
        """
        seen, path, seq = self._seen, self.path, opened.seq
        if not is_new(seen, seq):
            raise BadFrame("duplicate")
        paths.on_received(path, opened.size_bytes)
        self.received_bytes += opened.size_bytes + path.overhead_bytes
        self.frames += 1
        self.lost += seq - seen.newest_seq - 1 if seq > seen.newest_seq else -1
        if seq > seen.newest_seq:
            self.peer, self.sent_ms = peer, opened.sent_ms
        transit_ms = now_ms - opened.sent_ms
        # A stamp from the future shows that the far end has lost track of our clock.
        timely = -MOST_CREDIT_MS - 50 < transit_ms <= self.max_delay_ms + self._least_transit_ms
        transit_ms = max(transit_ms, 0.0) if transit_ms > 0 or timely else math.inf
        self.too_old += not timely
        vouches = timely and not any(kind == frames.STUCK for kind, _ in opened.sections)
        self._note_timing(vouches, transit_ms, now_ms)
        passage = Passage(seq, now_ms, transit_ms, timely and not self.stale, opened.size_bytes)
        taken = transit_ms < math.inf
        for kind, body in opened.sections:
            if kind == frames.REPORT:
                self._take_report(body, now_ms)
            elif kind == frames.PIECE and taken:
                self.inbox.take_piece(body, passage)
            elif kind == frames.EARLY and timely:
                self.inbox.take_early(body, passage)
            elif kind == frames.BYE:
                self.ended = True
        if opened.records:
            taken = timely and self.inbox.take_records(opened.records, passage)
        mark_seen(seen, seq, taken, opened.asks, now_ms - waited_ms)
        return bool(self.inbox.terms) and self._take_terms(now_ms)

    def on_leaving(self, seq: int, now_ms: float) -> None:
        """The time that this host took over the frame is no queue on the link either."""
        self.path.flight.sent_ms[seq % FRAMES] = now_ms

    def on_done(self, seq: int, on_air: bool, now_ms: float) -> None:
        if seq > self.path.flight.next_seq - FRAMES:
            paths.on_done(self.path, seq, on_air, now_ms)

    def review(self, stale_after: float, read_ms: float) -> None:
        """Every frame that came before `read_ms` has been taken."""
        self._patience_ms = stale_after * self.theirs.heartbeat_ms
        self.inbox.review(read_ms - self._patience_ms)
        if (
            self.dispatch.sources
            and read_ms >= self._overdue_check_ms
            and not (self._telling or self._untold)
        ):
            self._tell_overdue(read_ms)
        if self.is_unheard(read_ms) != self._was_unheard:
            self._was_unheard = not self._was_unheard
            if self._was_unheard:
                self.dispatch.withdraw_commands()
        if not self.stale and read_ms - self.heard_ms > self._patience_ms:
            self.stale = True
            cause = DELAYED if self.late_ms > self.heard_ms else LINK
            for slot in self.inbox.slots():
                if slot.cause is None:
                    self._slots.mark(slot, cause, silent_ms=round(read_ms - self.heard_ms))

    def is_unheard(self, now_ms: float) -> bool:
        """Whether not even a late frame has come. A far end that is only stuck still takes commands."""
        return self.stale and now_ms - self.late_ms > self._patience_ms

    def poll(self, now_ms: float, mute: bool = False) -> float:
        """Send what is due, and return when to call again. If `mute`, only answer."""
        path, dispatch = self.path, self.dispatch
        self._take_fates(now_ms)
        if self._untold and self._telling is None:
            self._begin_telling(now_ms)
        if dispatch.loops or path.price > paths.FREE:
            pricing.review(path, dispatch.packer, dispatch.loops, now_ms)
        for _ in range(_FRAMES_PER_POLL):
            if not self._send_one(now_ms, mute):
                break
        if mute:
            return math.inf
        due_ms = packing.next_due_ms(path, dispatch.packer, now_ms)
        if self.outbox.is_idle:
            return due_ms
        return min(due_ms, self.outbox.due_ms(dispatch.ordinary_from_ms(), now_ms))

    def say_goodbye(self, now_ms: float) -> None:
        if self.path.budget.left_bytes > self.path.max_frame_bytes:
            self._send([frames.section(frames.BYE, b"")], b"", False, False, now_ms)

    def _send_one(self, now_ms: float, mute: bool) -> bool:
        """Return whether another frame may be due."""
        path, seen, dispatch = self.path, self._seen, self.dispatch
        sections, size_bytes = [], FRAME_BYTES
        if seen.owes_report and path.budget.left_bytes > path.max_frame_bytes:
            sections.append(
                frames.report(seen.newest_seq, seen.taken, seen.newest_ms, now_ms - seen.newest_ms)
            )
            size_bytes += REPORT_BYTES
        seen.owes_report, reports = False, len(sections)
        records = b"" if mute else dispatch.fill(sections, size_bytes, now_ms)
        has_messages = len(sections) > reports
        has_news = has_messages or bool(records)
        is_stuck = (self._is_stuck(now_ms) and not records) or mute
        bare = not (has_news or mute) and now_ms >= paths.bare_at_ms(path, now_ms)
        if not (has_news or sections or bare or self.must_ask):
            return False
        size_bytes = FRAME_BYTES + len(records) + sum(map(len, sections))
        if is_stuck and size_bytes + len(_STUCK) <= path.max_frame_bytes:
            sections.append(_STUCK)
        if has_news:
            # On a radio, samples that only follow a message are not worth a report each.
            ask = self.outbox.has_filled if path.contended or path.half_duplex else has_messages
            # On a modem each request ends the turn, so only the last of a run of messages makes one.
            ask = ask and (self.outbox.is_idle or not path.half_duplex)
            ask = ask or packing.wants_ack(path, dispatch.packer, dispatch.loops, size_bytes, now_ms)
        elif reports:
            ask = now_ms - path.flight.last_ask_ms >= self._least_ask_gap_ms()
        else:
            ask = paths.needs_probe(path) or self._heartbeat_asks(size_bytes, now_ms)
        ask, self.must_ask = ask or self.must_ask, False
        self._send(sections, records, has_news, ask, now_ms)
        return has_messages or (has_news and (dispatch.packer.ready_count > 0 or not self.outbox.is_idle))

    def _tell_overdue(self, now_ms: float) -> None:
        patience_ms = FRESH_MS + DEFAULT_STALE_AFTER * self.path.heartbeat_ms
        self._overdue_check_ms = now_ms + _OVERDUE_CHECK_MS
        if ids := self.dispatch.overdue(now_ms - patience_ms, now_ms):
            rises = [later - earlier for earlier, later in pairwise([0, *ids])]
            self.tell(overdue_seq=self.path.flight.next_seq, overdue=rises)

    def _is_stuck(self, now_ms: float) -> bool:
        """Whether news has not got through for a while, as when no report comes to open the window."""
        since_ms = min(self.outbox.owed_since_ms(now_ms), self.dispatch.owed_since_ms(now_ms))
        return now_ms - since_ms > _STUCK_MS + self.path.flight.least_rtt_ms and self.path.guarded

    def _heartbeat_asks(self, size_bytes: int, now_ms: float) -> bool:
        path = self.path
        is_answered = now_ms - path.flight.last_ack_ms < (HEARTBEATS_PER_REPORT - 0.5) * path.heartbeat_ms
        # Commands need both ends' clocks and addresses fresh, and on a modem a request hands over the turn.
        if is_answered and not (path.half_duplex or self.theirs.accept or self._wanted.get("accept")):
            return False
        return paths.wants_report(path, size_bytes, now_ms)

    def _least_ask_gap_ms(self) -> float:
        """Reports take the place of probes and heartbeats, so now and then one must ask for a report itself."""
        if paths.needs_probe(self.path):
            # The timeout may date from a queue that has long gone.
            return min(2 * self.path.flight.timeout_ms, _CLOCK_CHECK_MS)
        return (
            _CLOCK_CHECK_MS
            if self.theirs.accept or self.path.heartbeat_ms < math.inf
            else _IDLE_CLOCK_CHECK_MS
        )

    def _send(self, sections: list[bytes], records: bytes, has_news: bool, ask: bool, now_ms: float) -> None:
        path = self.path
        frame = self.channels[0].seal(path.flight.next_seq, ask, self.clock.read(now_ms), sections, records)
        seq = paths.on_sent(path, len(frame), has_news, ask, now_ms)
        self.sent_bytes += len(frame) + path.overhead_bytes
        self._out.frames.append(Frame(frame, self.number << SEQ_BITS | seq, self.peer))
        self.outbox.commit(seq)
        self.dispatch.packer.chosen *= bool(records)
        self.dispatch.commit(seq, ask, len(frame), now_ms)
        self._take_fates(now_ms)

    def _take_fates(self, now_ms: float) -> None:
        path = self.path
        if not path.flight.news_count and now_ms < next_timeout_ms(path.flight):
            return
        while (seq := self.dispatch.next_fate(now_ms)) >= 0:
            fate = path.flight.fate[seq % FRAMES]
            self.outbox.on_fate(seq, fate <= CONFIRMED, now_ms)
            if fate == TIMED_OUT:
                # A report that was lost on its way here is paid for all the same.
                budgets.spend(path.budget, FRAME_BYTES + REPORT_BYTES + path.overhead_bytes, 0)

    def _note_timing(self, vouches: bool, transit_ms: float, now_ms: float) -> None:
        if not vouches:
            self.late_ms = now_ms
            return
        self.heard_ms, self._least_transit_ms = now_ms, min(self._least_transit_ms, transit_ms)
        if self.stale or self.inbox.doubts:
            self.stale = self.inbox.doubts = False
            if self.inbox.slots():
                self.tell(refreshes=self._wanted.get("refreshes", 0) + 1)

    def _take_report(self, body: bytes, now_ms: float) -> None:
        flight = self.path.flight
        seq, bitmap, low_arrival, held_ms = frames.read_report(body, flight.next_seq - 1)
        if seq < max(0, flight.next_seq - FRAMES + 1):
            return
        sent_ms = flight.sent_ms[seq % FRAMES]
        arrival_ms = frames.arrival_of(low_arrival, self.clock.read(sent_ms))
        self._take_fates(now_ms)
        most_held_ms = held_ms if held_ms < frames.LONGEST_HELD_MS else now_ms - sent_ms
        self.outbox.reported_ms = max(self.outbox.reported_ms, arrival_ms + most_held_ms)
        if paths.on_report(self.path, seq, bitmap, arrival_ms, held_ms, now_ms):
            self.clock.measure(sent_ms, arrival_ms, held_ms, now_ms)
        self._take_fates(now_ms)

    def _take_terms(self, now_ms: float) -> bool:
        refreshes = self.theirs.refreshes
        while self.inbox.terms:
            changes = parse(Terms, inflated(self.inbox.terms.pop(0)))
            self.theirs = self.theirs.model_copy(
                update={n: getattr(changes, n) for n in changes.model_fields_set}
            )
            if "overdue_seq" in changes.model_fields_set:
                self.inbox.doubt(accumulate(self.theirs.overdue), self.theirs.overdue_seq)
        if self.theirs.refreshes != refreshes:
            self.dispatch.reassure(now_ms)
        return True

    def _begin_telling(self, now_ms: float) -> None:
        self._untold = False
        changes = {
            n: each
            for n, each in self._wanted.items()
            if each != self._told.get(n, Terms.model_fields[n].default)
        }
        if changes:
            self._telling = changes
            self._terms.queued.append(_Telling(self, changes, now_ms))
            self.outbox.wake(self._terms)
            self._fit_heartbeat()

    def _fit_heartbeat(self) -> None:
        told_ms = self._told.get("heartbeat_ms", _FIRST_HEARTBEAT_MS)
        announced_ms = min(told_ms, (self._telling or {}).get("heartbeat_ms", math.inf))
        self.path.heartbeat_ms = announced_ms if self._heartbeat_ms < math.inf else math.inf
