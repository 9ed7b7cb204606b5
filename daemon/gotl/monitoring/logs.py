"""structlog, set up so that a reader that stalls, or a full disk, never holds up a sample."""

import os
import queue
import sys
import threading
import time
from collections import Counter
from typing import Any

import orjson
import structlog
from structlog.typing import EventDict, WrappedLogger

log = structlog.get_logger()

MAX_QUEUED = 4096
_LEVELS = ("debug", "info", "warning", "error", "critical")
_WINDOW_S = 10.0
_LINES_PER_WINDOW = 10  # for each event and numbered loop; the reporter limits those of named loops
_FLUSH_S = 0.5


class LogWriter:
    """Lines go to standard error from a thread: JSON, or readable text on a terminal."""

    def __init__(self, level: str = "info") -> None:
        self.level = level
        self.dropped = 0
        """Lines that found the queue full or could not be written."""
        self.suppressed = 0
        self._queue: queue.Queue[EventDict | None] = queue.Queue(MAX_QUEUED)
        self._recent: Counter[tuple[object, object]] = Counter()
        self._window_end_s = 0.0
        self._console = structlog.dev.ConsoleRenderer(sort_keys=False) if os.isatty(2) else None
        structlog.configure(
            processors=[
                structlog.processors.add_log_level,
                self._limit,
                structlog.processors.TimeStamper("iso"),
                structlog.processors.format_exc_info,
                self._enqueue,
            ]
        )
        self._thread = threading.Thread(target=self._write, name="log", daemon=True)
        self._thread.start()

    def close(self) -> None:
        if not self._queue.full():
            self._queue.put_nowait(None)
        self._thread.join(_FLUSH_S)

    def _limit(self, _: WrappedLogger, __: str, event: EventDict) -> EventDict:
        if _LEVELS.index(event["level"]) < _LEVELS.index(self.level):
            raise structlog.DropEvent
        if event["event"] in ("summary", "more_loops") or isinstance(event.get("loop"), str):
            return event
        if (now_s := time.monotonic()) > self._window_end_s:
            self._window_end_s = now_s + _WINDOW_S
            self._recent.clear()
        subject = event["event"], event.get("loop")
        self._recent[subject] += 1
        if self._recent[subject] > _LINES_PER_WINDOW:
            self.suppressed += 1
            raise structlog.DropEvent
        return event

    def _enqueue(self, _: WrappedLogger, __: str, event: EventDict) -> Any:
        try:
            self._queue.put_nowait(event)
        except queue.Full:
            self.dropped += 1
        raise structlog.DropEvent

    def _write(self) -> None:
        while (event := self._queue.get()) is not None:
            try:
                line = self._render(event)
                # Not sys.stderr, whose lock this thread would still hold at exit if nobody reads.
                while line:
                    line = line[os.write(sys.stderr.fileno(), line) :]
            except (OSError, TypeError):
                self.dropped += 1

    def _render(self, event: EventDict) -> bytes:
        if self._console is None:
            return orjson.dumps(
                {"event": None, **event}, str, orjson.OPT_APPEND_NEWLINE | orjson.OPT_NON_STR_KEYS
            )
        safe = {k: repr(v) if isinstance(v, str) and not v.isprintable() else v for k, v in event.items()}
        return self._console(None, "", safe).encode(errors="replace") + b"\n"
