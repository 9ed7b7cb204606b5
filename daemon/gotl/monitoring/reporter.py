"""Turns what happens in a daemon into log lines, incident captures, and the findings of its status."""

import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from gotl.client.status import STATUS_VERSION
from gotl.monitoring.events import EVENTS, INCIDENTS
from gotl.monitoring.findings import Census
from gotl.monitoring.incidents import Incidents
from gotl.monitoring.logs import log
from gotl.runtime.clock import clock_ms

_SUMMARIES_PER_REVIEW = 40  # a thousand at once would hold up the link
_NAMED_LINES = 10  # of each event, in a window of _RECENT_MS
_RECENT_MS = 10_000.0
# Anyone in range can cause these, so each is logged seldom, and is a problem only where there is nothing else.
_STRANGERS = {
    "unknown_key": "a sensor at {peer} uses the key {key}, which is not accepted; copy the right key file",
    "old_peer": "a sensor at {peer} speaks wire version 1; upgrade its gotl, as both ends need the same version",
}
_NO_WAY_BACK = "a sensor at {peer} is heard, but does not hear the answers; check the way back to it"
_SHED = "the daemon fell behind its apps and shed old lines; it was paused, or they write too many"


class Reporter:
    def __init__(self, role: str, incident_dir: Path | None) -> None:
        self.stalls = 0
        self.incidents = Incidents(incident_dir, role, self.report) if incident_dir else None
        self.started_ms = self.summarised_ms = clock_ms()
        self._role = role
        self._unlogged: deque[Callable[[], dict[str, Any]]] = deque()
        self._period_s = 0.0
        # For each of those events: when it was last heard, when last logged, and its fields.
        self._callers: dict[str, tuple[float, float, dict[str, object]]] = {}
        self._of_named: Counter[str] = Counter()
        self._window_ms = self.started_ms

    def report(self, event: str, **fields: object) -> None:
        if event in _STRANGERS or event == "no_way_back":
            now_ms = clock_ms()
            quiet = event in self._callers and now_ms - self._callers[event][1] < _RECENT_MS
            self._callers[event] = now_ms, self._callers[event][1] if quiet else now_ms, fields
            if quiet:
                return
        elif event == "session_started":
            self._callers.pop("no_way_back", None)  # if it was another sensor's, it is back within a second
        is_named = event != "summary" and isinstance(fields.get("loop"), str)
        if is_named:
            self._of_named[event] += 1
        if not is_named or self._of_named[event] <= _NAMED_LINES:
            getattr(log, EVENTS[event])(event, **fields)
        if self.incidents is not None and event in INCIDENTS:
            self.incidents.begin(event, fields, clock_ms())

    def review(self, now_ms: float) -> None:
        self.log_summaries(_SUMMARIES_PER_REVIEW)
        if now_ms - self._window_ms >= _RECENT_MS:
            self.log_more_loops(now_ms)
        if self.incidents is not None:
            self.incidents.review(now_ms)

    def log_more_loops(self, now_ms: float) -> None:
        """One line for each event that more named loops had than got a line of their own."""
        counts, self._of_named, self._window_ms = self._of_named, Counter(), now_ms
        for event, count in counts.items():
            if count > _NAMED_LINES:
                getattr(log, EVENTS[event])("more_loops", of=event, count=count - _NAMED_LINES)

    def begin_summary(self, summaries: Iterable[Callable[[], dict[str, Any]]], now_ms: float) -> None:
        self.log_summaries(None)
        self._period_s, self.summarised_ms = round((now_ms - self.summarised_ms) / 1000, 1), now_ms
        self._unlogged += summaries

    def log_summaries(self, most: int | None) -> None:
        for _ in range(min(len(self._unlogged), most or len(self._unlogged))):
            self.report("summary", **self._unlogged.popleft()(), period_s=self._period_s)

    def status(
        self,
        link: Mapping[str, object],
        own: dict[str, Any],
        census: Census,
        totals: dict[str, Any],
        extra: dict[str, dict[str, Any]],
        shed_ms: float,
        now_ms: float,
    ) -> dict[str, Any]:
        problems, notes = (
            [
                *own.pop(kind),
                *census.findings[kind].lines(),
                *(text for each in extra.values() for text in each.get(kind, ())),
            ]
            for kind in ("problems", "notes")
        )
        if not link["up"]:
            problems.insert(0, f"the link is down: {link['detail']}")
        if now_ms - shed_ms < _RECENT_MS / 2:
            problems.append(_SHED)
        for event, (heard_ms, _, fields) in self._callers.items():
            if now_ms - heard_ms < _RECENT_MS:
                kept = notes if census.states and event in _STRANGERS else problems
                kept.append(_STRANGERS.get(event, _NO_WAY_BACK).format_map(fields))
        return {
            "version": STATUS_VERSION,
            "role": self._role,
            "healthy": not problems,
            "problems": problems,
            "notes": notes,
            "pid": os.getpid(),
            "uptime_s": round((now_ms - self.started_ms) / 1000, 3),
            "link": link,
            **totals,
            "loop_states": census.states,
            "beyond_tolerance": census.beyond_tolerance
            + sum(gateway["beyond_tolerance"] for gateway in own.get("gateways", ())),
            **own,
            **extra,
        }
