"""Plays a recording through the daemons' own endpoints, on virtual time."""

import math
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gotl.sensor.budget import Month, month_of
from gotl.sensor.settings import SensorFiles
from gotl_models.preview.media import IdealLink
from gotl_models.preview.recording import Floats, Recording, numbers_of
from gotl_protocol.errors import GotlError
from gotl_protocol.path import budget as budgets
from gotl_protocol.path.path import FREE, LONGEST_HEARTBEAT_MS, needs_probe
from gotl_protocol.records.trace import Arrival
from gotl_protocol.session.gateway import UP, Gateway
from gotl_protocol.session.hub import Hub
from gotl_protocol.session.samples import SampleError
from gotl_protocol.session.session import HEARTBEATS_PER_REPORT
from gotl_protocol.wire.frames import BadFrame
from gotl_protocol.wire.keys import Keyring

MONTH_S = 30 * 86_400
BEATS_TO_KNOW = 7

_APRIL_S = 1_775_001_600  # the start of a month of 30 days
_APP = "recording"
_LINE_BYTES = 24  # besides the value
_REVIEW_MS, _MONTH_REVIEW_MS = 100.0, 250.0
_LEAST_STEP_MS = 0.05
# A daemon's timer is about a millisecond late, so a sample that falls due with a heartbeat goes in its place.
_TIMER_LATE_MS, _FAR_TIMER_MS = 1.0, 20.0
_QUIET_MS, _QUIET_LATENESS = 1000.0, 0.1
_MOST_SETUP_US = 8e6
_TICKS_PER_ADVANCE = 64
# What each step takes on one core of a small server. Counted and not timed, so that a preview repeats exactly.
_SAMPLE_US, _RANKING_US, _NUMBER_US, _ARRIVAL_US = 5.5, 7.0, 1.5, 4.0
_POLL_US, _PRICED_POLL_US, _FRAME_US, _MODELLED_FRAME_US, _MEDIUM_US = 15.0, 25.0, 40.0, 30.0, 3.0


@dataclass(frozen=True)
class Copy:
    """What the far end got of one loop."""

    time_ms: Floats
    numbers: Floats


@dataclass(frozen=True)
class Playback:
    copies: list[Copy]
    """The first row of each is what the far end held at the start."""
    size_bytes: float
    """Both ways, with the link's headers, from the first tick to the last."""
    sent: list[int]
    """How many more of each loop's samples arrived."""
    up_share: float = 1.0
    """Of the bytes, as far as it is known."""


class Player:
    def __init__(self, files: SensorFiles, medium: IdealLink) -> None:
        random_bytes = random.Random(0).randbytes
        self.gateway = Gateway(files.profile, files.key, medium.traits, files.settings_for, random_bytes)
        self.hub = Hub(Keyring([files.key]), medium.traits, random_bytes)
        self.refused: Counter[str] = Counter()
        self.work_us = 0.0
        self.setup_bytes = 0.0
        self._medium = medium
        self._bytes = 0.0
        self._now_ms = self._gateway_ms = self._review_ms = self._month_ms = 0.0
        self._hub_ms = math.inf
        self._offered_ms = self._sent_ms = 0.0
        self._ahead_ms = 0.0  # of the endpoints' clock, the recording's is
        self._arrivals: dict[Any, tuple[list[float], list[Any]]] = {}
        self._beat: tuple[float, float] | None = None  # the last idle heartbeat's time, and the bytes by then
        self._beats, self._beats_ms, self._beats_bytes = 0, 0.0, 0.0
        self._month: Month | None = None
        self._skipped_ms = 0.0
        if (limit := files.config.budget) and limit.monthly:
            self._month = Month(self.gateway.budget, limit.size_bytes, month_of(_APRIL_S)[0], 0)
        elif limit:
            self.gateway.budget.bytes_per_ms = limit.size_bytes / 1000

    def play(self, recording: Recording, advance: Callable[[float], None] = lambda ticks: None) -> Playback:
        self._set_up(recording)
        series, order = recording.series, np.argsort(recording.tick, kind="stable")
        owners = np.repeat(np.arange(len(series)), np.diff(recording.starts))[order].tolist()
        ends = np.cumsum(np.bincount(recording.tick)).tolist()
        feeds = [
            (each.name, iter(each.values), int(each.payload_bytes.max()) + _LINE_BYTES) for each in series
        ]
        for owner in owners[: ends[0]]:
            next(feeds[owner][1])
        intake = self.gateway.intake
        for tick, time_ms in enumerate(recording.ticks_ms[1:].tolist()):
            review_ms, has_news = self._review_ms, False
            self._run_until(time_ms)
            now_ms = self._offered_ms = self._now_ms
            for owner in owners[ends[tick] : ends[tick + 1]]:
                name, values, size_bytes = feeds[owner]
                try:
                    reply = intake.offer(
                        intake.source_for(name), {"value": next(values)}, _APP, size_bytes, now_ms, now_ms
                    )
                    has_news |= reply["admitted"]
                except SampleError as error:
                    self.refused[str(error)] += 1
            self._beat = None
            if (path := intake.dispatch.path).price > FREE or path.contended:
                self.work_us += _PRICED_POLL_US + _RANKING_US * (ends[tick + 1] - ends[tick])
                has_news = True
            if has_news or self._review_ms != review_ms:
                self._poll_gateway()
            else:
                intake.judge(now_ms)  # nothing has become due, and a poll costs as much as a sample
            if tick % _TICKS_PER_ADVANCE == _TICKS_PER_ADVANCE - 1:
                advance(_TICKS_PER_ADVANCE)
        self._run_until(recording.duration_ms + min(recording.usual_gap_ms, 100.0) / 2)
        size_bytes = self._bytes - self.setup_bytes
        self._run_until(recording.duration_ms + recording.usual_gap_ms)
        copies = []
        for each in series:
            times_ms, values = self._arrivals[each.name]
            copies.append(Copy(np.array(times_ms), numbers_of(values, each.paths)))
            self.work_us += len(each.values) * (_SAMPLE_US + _NUMBER_US * len(each.paths))
            self.work_us += len(values) * (_ARRIVAL_US + _NUMBER_US * len(each.paths))
        return Playback(copies, size_bytes, [len(copy.time_ms) - 1 for copy in copies])

    def _set_up(self, recording: Recording) -> None:
        """Shake hands and send each loop's name and first sample. That is paid once, and not every month."""
        gateway = self.gateway
        self._step_until(lambda: gateway.state == UP)
        for series in recording.series:
            now_ms = self._offered_ms = self._now_ms
            try:
                gateway.intake.offer(
                    gateway.intake.source_for(series.name),
                    {"value": series.values[0]},
                    _APP,
                    _LINE_BYTES,
                    now_ms,
                    now_ms,
                )
            except SampleError as error:
                raise GotlError(f"gotl would refuse {series.name}: {error}") from error
        self._poll_gateway()
        self._step_until(lambda: len(self._arrivals) == len(recording.series) and self._is_at_rest())
        self._arrivals = {name: ([-math.inf], values[-1:]) for name, (_, values) in self._arrivals.items()}
        for source in gateway.intake.sources.values():
            # However long all that took, it is no gap between two samples.
            source.loop.signal.sample_ms = source.life.heard_ms = self._now_ms
        if self._month is not None:
            # What a new daemon has saved up would pay for much of a short recording, but not of a month.
            budgets.refill(gateway.budget, self._now_ms)
            gateway.budget.tokens = min(gateway.budget.tokens, 0.0)
        self._ahead_ms, self.setup_bytes, self.work_us = -self._now_ms, self._bytes, 0.0

    def _step_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            next_ms = min(self._gateway_ms, self._hub_ms, self._medium.next_ms)
            if next_ms == math.inf or self.work_us > _MOST_SETUP_US:
                raise GotlError("not even each signal's first sample gets through this network and budget")
            self._step(next_ms)

    def _is_at_rest(self) -> bool:
        dispatch = self.gateway.intake.dispatch
        waiting = dispatch.packer.ready_count + dispatch.packer.parked_count
        return not (waiting or needs_probe(dispatch.path))

    def _run_until(self, time_ms: float) -> None:
        """`time_ms` is the recording's."""
        medium = self._medium
        while (next_ms := min(self._gateway_ms, self._hub_ms, medium.next_ms)) <= time_ms - self._ahead_ms:
            self._step(next_ms)
            if self._sent_ms == next_ms and next_ms - self._offered_ms > _QUIET_MS:
                self._skip_beats(time_ms - self._ahead_ms - next_ms)
        self._now_ms = max(self._now_ms, time_ms - self._ahead_ms)
        if self._now_ms >= self._review_ms:
            self._review()

    def _skip_beats(self, left_ms: float) -> None:
        """The slowest heartbeats are all alike. Once some are measured, they are paid for and not played."""
        now_ms, path = self._now_ms, self.gateway.intake.dispatch.path
        if self.gateway.intake.watch.heartbeat_ms < LONGEST_HEARTBEAT_MS or not self._is_at_rest():
            self._beat = None
            return
        # Only one of so many draws a report, so together they count as a beat.
        cycle_ms = HEARTBEATS_PER_REPORT * path.heartbeat_ms
        if self._beat is not None:
            beat_ms, size_bytes = now_ms - self._beat[0], self._bytes - self._beat[1]
            if beat_ms < cycle_ms - _LEAST_STEP_MS:
                return
            self._beats += 1
            self._beats_ms += beat_ms
            self._beats_bytes += size_bytes
        # Whole ones only, so that the last falls where it would.
        if self._beats >= BEATS_TO_KNOW and (skipped_ms := left_ms - left_ms % cycle_ms):
            size_bytes = round(skipped_ms * self._beats_bytes / self._beats_ms)
            self._ahead_ms += skipped_ms
            self._skipped_ms += skipped_ms
            self._bytes += size_bytes
            budgets.spend(path.budget, size_bytes, 0)
            path.budget.filled_ms -= skipped_ms
        self._beat = (now_ms, self._bytes)

    def _step(self, now_ms: float) -> None:
        self._now_ms, medium = max(now_ms, self._now_ms), self._medium
        if medium.next_ms <= now_ms:
            self.work_us += _MEDIUM_US
            medium.advance()
            self._take_from_medium()
            return
        if self._now_ms >= self._review_ms:
            self._review()
        if self._gateway_ms <= now_ms:
            self._poll_gateway()
        elif self._hub_ms <= now_ms:
            self._poll_hub()

    def _review(self) -> None:
        """A daemon does this on a timer. Here it waits for the next event, since nothing happens without one."""
        now_ms = self._now_ms
        self._review_ms = now_ms + _REVIEW_MS
        self.work_us += _POLL_US
        if self._month is not None and now_ms >= self._month_ms:
            self._month_ms = now_ms + _MONTH_REVIEW_MS
            # No advance for the loops' names, since what is left of it would pay for samples.
            wall_s = _APRIL_S + (now_ms + self._skipped_ms) / 1000
            if (claim_bytes := self._month.review(wall_s, introductions=0)) is not None:
                self._month.on_saved(claim_bytes)
        self.gateway.review(now_ms, now_ms)
        self.hub.review(now_ms, now_ms)
        self._poll_hub()

    def _poll_gateway(self) -> None:
        now_ms, out = self._now_ms, self.gateway.out
        due_ms = self.gateway.poll(now_ms)
        self.work_us += _POLL_US
        out.events.clear()
        if out.frames:
            self._sent_ms = now_ms
            self._launch(self.gateway, True)
        elif self.gateway.intake.dispatch.packer.parked_count:
            # A slow loop that waits for the budget is looked at 20 times a second, for minutes on end.
            quiet_ms = now_ms - max(self._sent_ms, self._offered_ms)
            due_ms = max(due_ms, now_ms + _QUIET_LATENESS * quiet_ms * (quiet_ms > _QUIET_MS))
        if due_ms == math.inf:  # the month's budget is spent, and a review will find the next month
            due_ms = now_ms + LONGEST_HEARTBEAT_MS
        is_far = due_ms - now_ms > _FAR_TIMER_MS
        self._gateway_ms = max(due_ms + _TIMER_LATE_MS * is_far, now_ms + _LEAST_STEP_MS)
        if self._medium.done:
            self._take_from_medium()

    def _poll_hub(self) -> None:
        now_ms, out = self._now_ms, self.hub.out
        self._hub_ms = max(self.hub.poll(now_ms), now_ms + _LEAST_STEP_MS)
        for event in out.events:
            if type(event) is Arrival:
                times_ms, values = self._arrivals.get(event.loop) or self._arrivals.setdefault(
                    event.loop, ([], [])
                )
                times_ms.append(now_ms + self._ahead_ms)
                values.append(event.value)
        out.events.clear()
        if out.frames:
            self._launch(self.hub, False)

    def _launch(self, sender: Gateway | Hub, up: bool) -> None:
        for frame in sender.out.frames:
            self._bytes += len(frame.data) + sender.link.overhead_bytes
            self.work_us += _FRAME_US + _MODELLED_FRAME_US * (self._medium.kbit_s < math.inf)
            self._medium.send(frame, up, self._now_ms)
        sender.out.frames.clear()

    def _take_from_medium(self) -> None:
        medium, now_ms = self._medium, self._now_ms
        while medium.done or medium.arrived:
            if medium.done:
                up, token, on_air = medium.done.popleft()
                (self.gateway if up else self.hub).on_done(token, on_air, now_ms)
                to_hub = not up
            else:
                to_hub, data = medium.arrived.popleft()
                try:
                    if to_hub:
                        self.hub.on_frame(data, _APP, now_ms)
                    else:
                        self.gateway.on_frame(data, now_ms)
                except BadFrame:
                    continue  # as a late copy of a handshake is; a daemon only counts it
            if to_hub:
                self._poll_hub()
            else:
                self._poll_gateway()
