"""The apps of a busy site, in one thread: named loops that come and go, events up, and commands down."""

import threading
import time
from collections import deque
from pathlib import Path

from gotl.runtime.clock import clock_ms
from gotl_models.lab.background import Background
from gotl_models.lab.latency.ledger import ALARM, SPEED, STOP, Json, Ledger, value_of
from gotl_models.lab.latency.witness import PatientSocket, readable

GATEWAY, MAX_DELAY_MS = "site", 1000
SENSOR_WORDS = ("--name", GATEWAY, "--accept", "cmd/*", "--max-delay-ms", MAX_DELAY_MS)

_TICK_MS = 50.0
_TICKS_IN_A_STEP = 4  # of the visiting loops, and of the stops
_VISIT_STEPS = 5
# Each visit takes a second, so a gateway's 16,384 loops are used up within the first quarter of half an hour.
_VISIT_LOOPS = 50
_EVENT = {"goal": "event", "confirm": True}


class _Writer(PatientSocket):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.unanswered: deque[tuple[str, int]] = deque()


class Bustle(Background):
    def __init__(self, sensor: Path, receiver: Path) -> None:
        self.ledger = Ledger(MAX_DELAY_MS)
        self._lock = threading.Lock()
        self._alarms, self._visitor, self._desk = _Writer(sensor), _Writer(sensor), _Writer(receiver)
        self._machine, self._monitor = PatientSocket(sensor), PatientSocket(receiver)
        self._ends = (self._alarms, self._visitor, self._desk, self._machine, self._monitor)
        for end, loops in ((self._machine, ["cmd/*"]), (self._monitor, [ALARM, "visit/*"]), (self._desk, [])):
            end.connect()
            end.write({"subscribe": loops})
        self._alarms.connect()
        self._tick = self._visit = self._visit_step = 0
        self._last_taken: dict[str, int] = {}
        self._due_ms = clock_ms()

    def settle(self, patience_s: float = 30.0) -> None:
        """Wait for all that is owed by now. What does not come is counted as wrong."""
        now_ms = clock_ms()
        while True:
            with self._lock:
                if not self.ledger.unpaid(now_ms) or clock_ms() > now_ms + 1000 * patience_s:
                    return self.ledger.close_books(now_ms)
            time.sleep(0.05)

    def _turn(self) -> None:
        ready = readable(self._ends, max(0.0, self._due_ms - clock_ms()))
        with self._lock:
            for end in ready:
                for line in end.read():
                    self._take(end, line)
                if end.socket is None and end is not self._visitor:
                    self.ledger.wrong["hung_up"] += 1
            if clock_ms() >= self._due_ms:
                self._due_ms = max(self._due_ms + _TICK_MS, clock_ms())
                self._write_tick()

    def _close(self) -> None:
        for end in self._ends:
            end.close()

    def _take(self, end: PatientSocket, line: Json) -> None:
        if "error" in line and "loop" in line:
            # A visitor may be turned away in a crowd before it has written.
            self.ledger.wrong["error"] += end is not self._visitor
        elif "confirmed" in line:
            self.ledger.on_receipt(line, clock_ms())
        elif not isinstance(end, _Writer):
            if isinstance(line["loop"], str):  # the others come only before the subscription holds
                self.ledger.on_delivery(line)
        elif "error" in line:
            self.ledger.on_refusal(*end.unanswered.popleft(), line["error"])
        elif "admitted" in line:
            loop, step = end.unanswered.popleft()
            self.ledger.wrong["reply"] += line["step"] != step
            if end is self._visitor:
                self._last_taken[loop] = step

    def _write_tick(self) -> None:
        self._tick += 1
        self._write(self._alarms, [ALARM], self._tick, _EVENT)
        self._write(self._desk, [SPEED], self._tick, {"to": GATEWAY})
        if self._tick % _TICKS_IN_A_STEP == 0:
            self._write(self._desk, [STOP], self._tick, {"to": GATEWAY, **_EVENT})
            self._go_on_visiting()

    def _go_on_visiting(self) -> None:
        visitor = self._visitor
        if visitor.socket is None or (self._visit_step == _VISIT_STEPS and not visitor.unanswered):
            visitor.close()
            while visitor.unanswered:
                self.ledger.forgive(*visitor.unanswered.pop())
            while self._last_taken:
                self.ledger.on_leave(*self._last_taken.popitem(), clock_ms())
            visitor.connect()
            self._visit, self._visit_step = self._visit + 1, 0
        if self._visit_step < _VISIT_STEPS:
            loops = [f"visit/{self._visit}/{number}" for number in range(_VISIT_LOOPS)]
            self._visit_step += self._write(visitor, loops, self._visit_step, {})

    def _write(self, end: _Writer, loops: list[str], step: int, fields: Json) -> bool:
        now_ms = clock_ms()
        sample = {"step": step, "value": value_of(step, now_ms), "time_ms": now_ms, **fields}
        if not end.write(*({"loop": loop, **sample} for loop in loops)):
            return False
        for loop in loops:
            end.unanswered.append((loop, step))
            self.ledger.on_write(loop, step, now_ms)
        return True
