"""What status and summaries say of a path, of a loop that is sent, and of one that is received."""

import math
import sys
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from gotl_protocol.path.path import FREE
from gotl_protocol.records.tally import by_reason
from gotl_protocol.records.trace import Arrival
from gotl_protocol.session import life, slots
from gotl_protocol.session.events import named
from gotl_protocol.session.session import Session
from gotl_protocol.session.slots import Slot
from gotl_protocol.session.source import Source
from gotl_protocol.session.watch import RECENT_MS
from gotl_protocol.wire.values import fields as fields_of

REFUSALS = {
    "loop_in_use": "two sensors use this loop id, and the later one is refused; give each its own --loop",
    "name_in_use": "two sensors have this name, and the later one is refused; give each its own --name",
    "key_not_allowed": "the sensor's key is not one for this loop or name; see [[keys]] at the receiver",
    "codec_mismatch": "sensor and receiver have different codebooks; give both the same --codec",
}
_APP_FINDINGS = {
    life.APP_GONE: "the app that wrote it has gone",
    life.APP_SILENT: "the app that writes it has fallen silent",
}
_CAUSES = _APP_FINDINGS | {
    life.APP_GONE: "the app that wrote it has gone; start it, or reload this daemon to forget the loop",
    slots.LINK: "its sender is not heard; check that daemon and the link",
    slots.DELAYED: "its frames come too late; the link has a long queue, or this daemon is overloaded",
    slots.STOPPED: "its sender was stopped; start it, or reload this daemon to forget the loop",
    slots.NEVER_HEARD: "no app has written a sample yet",
}
_GLIMPSED_LEAVES, _GLIMPSED_CHARACTERS = 4, 40


class Reception(NamedTuple):
    """What has come in the sessions that carried a loop, and the last of them."""

    session: Session | None = None
    frames: int = 0
    lost: int = 0
    too_old: int = 0
    key: str | None = None

    def after(self, session: Session | None) -> "Reception":
        if session is None:
            return self
        counts = self.frames + session.frames, self.lost + session.lost, self.too_old + session.too_old
        # One that has ended has no keys.
        return Reception(session, *counts, session.channels[0].key_id.hex() if session.channels else None)


def describe_path(session: Session | None) -> dict[str, Any] | None:
    if session is None:
        return None
    path = session.path
    return {
        "rate_bit_s": None if path.contended else finite(8000 * path.pace.bytes_per_ms),
        "queue_ms": finite(path.pace.queue_ms),
        "price": 0.0 if path.price == FREE else float(f"{math.exp(min(path.price, 700)):.3g}"),
        "loss": round(path.flight.loss, 4),
        "rtt_ms": finite(path.flight.srtt_ms),
        "heartbeat_ms": finite(path.heartbeat_ms),
        "max_frame_bytes": path.max_frame_bytes,
        "sent_bytes": session.sent_bytes,
        "received_bytes": session.received_bytes,
    }


def describe_source(source: Source, started_ms: float, now_ms: float) -> dict[str, Any]:
    """A sensor adds what it knows of the path."""
    tally, shadow = source.tally, source.shadow
    recent = {reason for reason, time_ms in source.tripped_ms.items() if now_ms - time_ms < RECENT_MS}
    problems, notes = [], []
    if "fallback" in recent:
        problems.append(f"the policy fails, so a plain rule decides ({source.policy_error})")
    if "limits" in recent:
        problems.append("the signal is outside its limits")
    if "out_of_range" in recent:
        notes.append("the signal is far outside the model's training range, so the guard admits it")
    if "max_rate" in recent:
        notes.append(f"the cap of {source.settings.max_rate_hz:.4g} Hz dropped samples")
    if beyond := now_ms - source.behind_ms < RECENT_MS:
        notes.append("the link cannot hold the far copy within the tolerance")
    if source.life.cause is not None:
        notes.append(_APP_FINDINGS[source.life.cause])
    elif not tally.samples:
        notes.append("no app has sent a sample yet")
    return {
        "loop": source.id,
        "problems": problems,
        "notes": notes,
        "model": source.policy_name,
        "codec": source.settings.codec.name,
        "goal": source.goal if tally.samples else None,
        "run": source.run,
        "step": source.step if tally.samples else None,
        "last_sample_ms": finite(now_ms - (source.life.heard_ms if tally.samples else started_ms)),
        "admitted_share": round(sum(tally.admitted) / tally.samples, 4) if tally.samples else None,
        "within_tolerance": not beyond if source.has_tolerance else None,
        "cause": source.life.cause,
        "newest": _glimpse(source.leaves),
        "error": _error(source),
        "queued": len(source.stream),
        **source_counts(source),
        "shadow": shadow and {"model": shadow.name, **{n: getattr(shadow, n) for n in _SHADOW_COUNTS}},
    }


def _glimpse(leaves: Sequence[Any]) -> list[Any]:
    return [leaf[:_GLIMPSED_CHARACTERS] if type(leaf) is str else leaf for leaf in leaves[:_GLIMPSED_LEAVES]]


def _error(source: Source) -> float | None:
    """The largest difference between the newest sample and what the last one sent arrives as."""
    if source.loop.sent_tick < 0:
        return None
    parts = source.loop.signal.components
    errors = (abs(part.number - part.mirror) for part in parts if not (part.absent or part.ignored))
    return min(max(errors, default=0.0), sys.float_info.max)


_SHADOW_COUNTS = ("samples", "admitted", "disagreed", "failed")


def source_counts(source: Source) -> dict[str, Any]:
    tally, loop = source.tally, source.loop
    return {
        "samples": tally.samples,
        "admitted": by_reason(tally.admitted),
        "dropped": by_reason(tally.dropped) | ({"replaced": loop.replaced} if loop.replaced else {}),
        "guard_trips": tally.guard_trips,
        "frames": tally.frames,
        "bytes": tally.bits // 8,
        "delivered": loop.window.delivered,
        "lost": loop.window.lost,
        "repeats": loop.repeats,
    }


def describe_slot(slot: Slot, heard: Reception, now_ms: float) -> dict[str, Any]:
    last, cause, session = slot.last, slot.cause, heard.session
    problems = [_CAUSES[cause]] if cause and slot.known else []
    return {
        **named(slot.key),
        "state": _state_of(slot),
        "cause": cause,
        "healthy": not problems,
        "problems": problems,
        "notes": [],
        "codec": session and session.theirs.codec,
        "key": heard.key,
        "run": last and last.run,
        "step": last and last.step,
        "last_heard_ms": session and finite(now_ms - session.heard_ms),
        "age_ms": last and finite(last.age_ms + now_ms - last.time_ms),
        "newest": _glimpse(_first_leaves(last)) if last else [],
        "rtt_ms": session and finite(session.path.flight.least_rtt_ms),
        "loss": round(heard.lost / max(1, heard.lost + heard.frames), 4) if session else None,
        **slot_counts(slot, heard),
    }


def _state_of(slot: Slot) -> str:
    if slot.cause is None:
        return "live"
    return "stopped" if slot.cause == slots.STOPPED else "stale" if slot.known else "connecting"


def _first_leaves(arrival: Arrival) -> Sequence[Any]:
    return arrival.x or [leaf for _, leaf in islice(fields_of(arrival.value), _GLIMPSED_LEAVES)]


def slot_counts(slot: Slot, heard: Reception) -> dict[str, Any]:
    dropped = dict(slot.dropped)
    if heard.too_old:
        dropped["too_old"] = dropped.get("too_old", 0) + heard.too_old
    return {
        "frames": heard.frames,
        "delivered": slot.delivered,
        "lost": heard.lost,
        "dropped": dropped,
        "outages": slot.outages,
    }


class Summaries:
    """The figures of the period since each loop's last summary."""

    def __init__(self) -> None:
        self._before: dict[Hashable, dict[str, Any]] = {}

    def keep(self, keys: set[Hashable]) -> None:
        self._before = {key: totals for key, totals in self._before.items() if key in keys}

    def of_source(self, source: Source, described: dict[str, Any]) -> dict[str, Any]:
        tally = source.tally
        shared = {name: described[name] for name in ("ack_timeouts", "handshakes")}
        counts = self._since_last(source.id, source_counts(source) | shared)
        fields = {name: described[name] for name in ("loop", "state", "model", "rtt_ms", "loss", "shadow")}
        fields |= {
            "longest_gap_ms": finite(tally.longest_gap_ms),
            "peak_deviation": float(f"{tally.peak_squared_deviation**0.5:.6g}"),
            "mean_squared_deviation": float(f"{tally.squared_deviation / max(1, counts['samples']):.6g}"),
        }
        tally.longest_gap_ms = tally.peak_squared_deviation = tally.squared_deviation = 0.0
        return {name: each for name, each in fields.items() if name != "shadow" or each} | counts

    def of_slot(self, slot: Slot, heard: Reception, now_ms: float) -> dict[str, Any]:
        # A gap that is still open counts, or a dead loop's summary would show none.
        gap_ms = max(slot.longest_gap_ms, now_ms - slot.last.time_ms if slot.last else 0.0)
        fields = {
            **named(slot.key),
            "state": _state_of(slot),
            "longest_gap_ms": finite(gap_ms),
            "peak_age_ms": finite(slot.peak_age_ms),
            **self._since_last(slot.key, slot_counts(slot, heard)),
        }
        slot.longest_gap_ms = slot.peak_age_ms = 0.0
        return fields

    def _since_last(self, key: Hashable, totals: dict[str, Any]) -> dict[str, Any]:
        before, self._before[key] = self._before.get(key, {}), totals
        return {
            name: dict(Counter(total) - Counter(before.get(name)))
            if isinstance(total, dict)
            else max(0, total - before.get(name, 0))
            for name, total in totals.items()
        }


def finite(value: float) -> float | None:
    return round(value, 2) if math.isfinite(value) else None
