"""What a client has heard and not yet handed over, and which loops it can trust. It has no I/O and no clock."""

import math
from collections import deque

from gotl.client.messages import (
    Event,
    Line,
    Loop,
    Receipt,
    Refused,
    Sample,
    age_of,
    event_of,
    receipt_of,
    refusal_of,
    sample_of,
)

FROZEN_MS = 1000.0
"""Five of the daemon's pulses."""
MAX_UNREAD = 2**16
MAX_UNREAD_BYTES = 2**25

_REFILL_MS = 200.0  # a daemon's time to go on writing to a socket that was full
_SAME_PERIOD_MS = 100.0

Key = tuple[Loop, str | None]  # a loop and its gateway


class _Queue:
    """Its bytes are counted for each read, and not for each line. Anyone may take lines from the left."""

    def __init__(self) -> None:
        self.lines: deque[Line] = deque()
        self._reads: deque[tuple[int, float]] = deque()  # how many lines each brought, and their mean size
        self._count, self._bytes = 0, 0.0

    def add(self, lines: list[Line], line_bytes: float) -> None:
        self.lines += lines
        self._reads.append((len(lines), line_bytes))
        self._count += len(lines)
        self._bytes += len(lines) * line_bytes

    def pop_excess(self) -> tuple[Line, float] | None:
        """The oldest line and its size, if there are too many."""
        while self._reads and self._count - self._reads[0][0] >= len(self.lines):
            count, line_bytes = self._reads.popleft()
            self._count -= count
            self._bytes -= count * line_bytes
        if len(self.lines) > MAX_UNREAD or self._bytes > MAX_UNREAD_BYTES:
            return self.lines.popleft(), self._reads[0][1]
        return None


class Mailbox:
    def __init__(self) -> None:
        self.skipped = 0
        """Samples that were never handed over: pushed out by newer ones, or commands that grew too old."""
        self._unread = _Queue()
        self._kept = _Queue()  # what was pushed out of the unread, and is no mere sample
        self._dropped = 0
        self._errors: deque[Line] = deque(maxlen=MAX_UNREAD)
        self._latest: dict[Loop, dict[str | None, Line]] = {}
        self._heard: dict[Key, dict[str | None, Line]] = {}  # on this connection, with its part of `_latest`
        self._stale: set[Key] = set()
        self._gave_stale_ms: dict[Key, float] = {}
        self._frozen = self._greeted = False
        self._written_ms = self._read_ms = math.inf

    def begin(self, now_ms: float) -> None:
        """Pulses have been asked for."""
        self._written_ms = self._read_ms = now_ms

    def end(self) -> None:
        """The connection is gone."""
        for key in self._heard:
            self._forget_command(key)
        self._heard.clear()
        self._stale.clear()
        self._frozen = self._greeted = False
        self._written_ms = self._read_ms = math.inf

    def take(self, lines: list[Line], line_bytes: float, now_ms: float) -> None:
        """`line_bytes` is their mean size."""
        self._read_ms, heard, written_ms = now_ms, self._heard, -math.inf
        unread: list[Line] = []
        for line in lines:
            if "age_ms" in line:
                # After a gap, the news of other loops may still be to come. A pulse marks its end.
                if line["time_ms"] != written_ms and not self.is_outdated(written_ms := line["time_ms"]):
                    self._written_at(written_ms, now_ms, unread)
                key = line["loop"], line.get("from")
                if (known := heard.get(key)) is None:
                    known = heard[key] = self._latest.setdefault(key[0], {})
                known[key[1]] = line
            elif "pulse" in line:
                self._greeted = True
                self._written_at(line["pulse"], now_ms, unread)
                continue
            elif line.get("event") == "stale":
                self._stale.add(key := (line["loop"], line.get("from")))
                self._forget_command(key)
            elif line.get("event") == "live":
                self._stale.discard((line["loop"], line.get("from")))
            elif "error" in line:
                self._errors.append(line)
            unread.append(line)
        self._queue(unread, line_bytes)

    def is_outdated(self, now_ms: float) -> bool:
        """Whether the newest line was written long ago: the daemon is frozen, or the socket was full."""
        return now_ms - self._written_ms > FROZEN_MS

    def is_being_greeted(self, now_ms: float) -> bool:
        """A greeting has a loop's last sample before its `stale`, so none counts until the pulse at the end."""
        return bool(self._heard) and not self._greeted and not self.is_outdated(now_ms)

    def frozen_at_ms(self) -> float:
        """When `on_silence` is due, unless a line comes."""
        return math.inf if self._frozen else max(self._written_ms + FROZEN_MS, self._read_ms + _REFILL_MS)

    def on_silence(self, now_ms: float) -> None:
        """The socket has been found empty."""
        if now_ms >= self.frozen_at_ms():
            self._frozen = True
            self._queue(self._for_all(event="stale", cause="daemon"), 0)
            for key in self._heard:
                self._forget_command(key)

    def has_unread(self) -> bool:
        return bool(self._kept.lines or self._unread.lines)

    def next(self, now_ms: float) -> Sample | Event | Receipt | None:
        if self._dropped:
            dropped, self._dropped = self._dropped, 0
            raise Refused(f"{dropped} events were dropped, since this app left too many unread")
        while lines := self._kept.lines or self._unread.lines:
            line = lines.popleft()
            if "age_ms" in line:
                if "max_age_ms" not in line or _may_give(line, now_ms):
                    return sample_of(line, now_ms)
                self.skipped += 1
                if line.get("goal") == "event":
                    return event_of(line | {"event": "expired"})
            elif "event" in line:
                return event_of(line)
            elif "confirmed" in line:
                return receipt_of(line)
            elif "error" in line and not line.get("raised"):
                line["raised"] = True
                raise refusal_of(line)
        return None

    def take_refusal(self) -> Refused | None:
        """The errors that came out of turn, as one, for an app that sends and does not call `next`."""
        if not self._errors:
            return None
        lines = [line for line in self._errors if "raised" not in line]
        self._errors.clear()
        for line in lines:
            line["raised"] = True
        if not lines:
            return None
        return refusal_of(
            lines[0] | {"error": f"{lines[0]['error']} ({len(lines)} refused before this call)"}
        )

    def latest(self, loop: Loop, gateway: str | None, now_ms: float) -> Sample | None:
        key, line = self._find(loop, gateway)
        if self._is_live(key, now_ms):
            self._gave_stale_ms.pop(key, None)
        elif line is not None:
            self._gave_stale_ms[key] = now_ms
            if _lapses(line):
                return None
        if line is None or not _may_keep_giving(line, now_ms):
            return None
        return sample_of(line, now_ms)

    def is_stale(self, loop: Loop, gateway: str | None, now_ms: float) -> bool:
        key, line = self._find(loop, gateway)
        # A controller asks for the sample, and then whether to trust it. If the loop came back between
        # the two, the answer must still be about the old sample.
        if now_ms - self._gave_stale_ms.pop(key, -math.inf) < _SAME_PERIOD_MS:
            return True
        if line is None or not self._is_live(key, now_ms):
            return True
        return not line.get("given") and age_of(line, now_ms) > line.get("max_age_ms", math.inf)

    def current(
        self, loop: Loop, gateway: str | None, now_ms: float, max_age_ms: float | None = None
    ) -> Sample | None:
        key, line = self._find(loop, gateway)
        if line is None or not self._is_live(key, now_ms):
            return None
        if max_age_ms is None:
            # A commanding app may hang before the daemon has learnt its period, and then stays live.
            max_age_ms = line["max_age_ms"] if _lapses(line) else math.inf
        return self.latest(loop, gateway, now_ms) if age_of(line, now_ms) <= max_age_ms else None

    def _find(self, loop: Loop, gateway: str | None) -> tuple[Key, Line | None]:
        known = self._latest.get(loop, {})
        if gateway is None and known:
            if len(known) > 1:
                raise Refused(f"{len(known)} gateways have a loop {loop!r}; say which, with gateway=")
            [gateway] = known
        return (loop, gateway), known.get(gateway)

    def _is_live(self, key: Key, now_ms: float) -> bool:
        is_known = self._greeted and not self.is_outdated(now_ms)
        return is_known and key in self._heard and key not in self._stale

    def _forget_command(self, key: Key) -> None:
        """A command from before an outage must not come back with `live`."""
        known = self._latest.get(key[0], {})
        if _lapses(known.get(key[1], {})):
            del known[key[1]]

    def _written_at(self, time_ms: float, now_ms: float, unread: list[Line]) -> None:
        self._written_ms = max(self._written_ms, time_ms)
        if self._frozen and not self.is_outdated(now_ms):
            self._frozen = False
            unread += self._for_all(event="live")

    def _for_all(self, **fields: str) -> list[Line]:
        return [
            {"loop": loop, "from": gateway, **fields} for loop, gateway in self._heard.keys() - self._stale
        ]

    def _queue(self, lines: list[Line], line_bytes: float) -> None:
        if lines:
            self._unread.add(lines, line_bytes)
        while excess := self._unread.pop_excess():
            line, line_bytes = excess
            if "age_ms" in line and line.get("goal") != "event":
                self.skipped += 1
                continue
            self._kept.add([line], line_bytes)
            while self._kept.pop_excess():
                self._dropped += 1


def _lapses(line: Line) -> bool:
    """A command does, unless it is an event: a stop that has been handed over stands."""
    return "max_age_ms" in line and line.get("goal") != "event"


def _may_give(line: Line, now_ms: float) -> bool:
    fresh: bool = age_of(line, now_ms) <= line.get("max_age_ms", math.inf)
    if fresh:
        line["given"] = True
    return fresh


def _may_keep_giving(line: Line, now_ms: float) -> bool:
    """A command that the app got in time, such as a set point, is still the latest when it has grown old."""
    return "given" in line or _may_give(line, now_ms)
