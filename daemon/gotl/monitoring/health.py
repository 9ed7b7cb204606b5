"""A loop's figures and what is wrong with it, for status; and the figures of a period, for the log."""

import math
from collections import Counter
from typing import Any

from gotl_protocol.admission.guard import rate_cap_hz
from gotl_protocol.records.tally import by_reason
from gotl_protocol.wire import receiver, sender
from gotl_protocol.wire.receiver import Slot
from gotl_protocol.wire.sender import SenderEndpoint

HIGH_LOSS = 0.5
_RECENT_MS = 5000.0
_REFUSALS = {
    sender.LOOP_IN_USE: "two sensors use this loop id, and the later one is refused; give each its own --loop",
    sender.CODEC_MISMATCH: "sensor and receiver have different codecs or codebooks; give both the same --codec",
}


def describe_sender(endpoint: SenderEndpoint, now_ms: float) -> dict[str, Any]:
    loop, window, tally, shadow = endpoint.loop, endpoint.loop.window, endpoint.tally, endpoint.shadow
    cap_hz = rate_cap_hz(loop.guard, window.loss) if loop.guard.enabled else math.inf
    problems, notes = _sender_findings(endpoint, cap_hz, now_ms)
    return {
        "loop": endpoint.id,
        "state": endpoint.state,
        "healthy": not problems,
        "problems": problems,
        "notes": notes,
        "model": endpoint.policy_name,
        "codec": endpoint.codec.name,
        "key": (endpoint.channel or endpoint.dialer).key.id.hex(),
        "run": endpoint.run,
        "step": endpoint.step if tally.samples else None,
        "last_sample_ms": _ms(now_ms - loop.signal.sample_ms) if tally.samples else None,
        "last_ack_ms": _ms(now_ms - window.last_ack_ms),
        "rtt_ms": _ms(window.srtt_ms) if window.srtt_ms else None,
        "loss": round(window.loss, 4),
        "admitted_share": round(sum(tally.admitted) / tally.samples, 4) if tally.samples else None,
        "rate_cap_hz": _ms(cap_hz),
        **_sender_counts(endpoint),
        "shadow": shadow and {"model": shadow.name, **_shadow_counts(endpoint)},
    }


def _sender_findings(endpoint: SenderEndpoint, cap_hz: float, now_ms: float) -> tuple[list[str], list[str]]:
    loop, key = endpoint.loop, endpoint.dialer.key.id.hex()
    recent = {reason for reason, time_ms in endpoint.tripped_ms.items() if now_ms - time_ms < _RECENT_MS}
    problems, notes = [], []
    if endpoint.state == sender.CONNECTING:
        problems.append(
            f"no answer from a receiver; check that one runs on this link and accepts the key {key}"
        )
    elif endpoint.state == sender.SILENT:
        problems.append(
            f"the receiver has stopped answering; check the link, and that it still accepts the key {key}"
        )
    elif endpoint.state in _REFUSALS:
        problems.append(_REFUSALS[endpoint.state])
    elif min(loop.window.loss, loop.window.recent_loss) > HIGH_LOSS:  # the long average outlasts an outage
        problems.append(
            f"{loop.window.loss:.0%} of frames are lost; the channel is crowded or the signal is weak"
        )
    if "fallback" in recent:
        problems.append(
            f"the policy fails, so a plain rule decides ({endpoint.policy_error or 'no finite answer'})"
        )
    if "limits" in recent:
        problems.append("the signal is outside its limits")
    if "out_of_range" in recent:
        notes.append("the signal is far outside the model's training range, so the guard admits it")
    if "max_rate" in recent:
        notes.append(f"the guard's cap on the rate dropped samples; it is now {cap_hz:.4g} Hz")
    if endpoint.channel is not None and endpoint.channel.key.id != endpoint.dialer.key.id:
        notes.append(f"the receiver has not accepted the new key {key}, so the old one is still in use")
    if not endpoint.tally.samples:
        notes.append("no app has sent a sample yet")
    elif (quiet_ms := now_ms - loop.signal.sample_ms) > _RECENT_MS + 10 * loop.signal.period_ms:
        notes.append(f"no sample from the app for {quiet_ms / 1000:.0f} s")
    return problems, notes


def _sender_counts(endpoint: SenderEndpoint) -> dict[str, Any]:
    tally, loop = endpoint.tally, endpoint.loop
    return {
        "samples": tally.samples,
        "admitted": by_reason(tally.admitted),
        "dropped": by_reason(tally.dropped) | ({"replaced": loop.replaced} if loop.replaced else {}),
        "guard_trips": tally.guard_trips,
        "frames": tally.frames,
        "delivered": loop.window.delivered,
        "lost": loop.window.lost,
        "ack_timeouts": loop.window.timeouts,
        "repeats": tally.repeats,
        "handshakes": tally.handshakes,
    }


def _shadow_counts(endpoint: SenderEndpoint) -> dict[str, int]:
    return {name: getattr(endpoint.shadow, name) for name in ("samples", "admitted", "disagreed", "failed")}


def describe_slot(slot: Slot, now_ms: float) -> dict[str, Any]:
    problems = []
    if slot.state == receiver.STALE:
        problems.append(
            f"nothing heard for {(now_ms - slot.heard_ms) / 1000:.1f} s; check the sensor and the link"
        )
    elif slot.state == receiver.STOPPED:
        problems.append("the sensor was stopped; start it, or reload this daemon to forget the loop")
    if now_ms - slot.refused_ms < _RECENT_MS:
        problems.append(_REFUSALS[slot.refusal])
    session, last = slot.current, slot.last
    return {
        "loop": slot.id,
        "state": slot.state,
        "healthy": not problems,
        "problems": problems,
        "notes": [],
        "codec": session.codec.name if session and session.codec else None,
        "key": session and session.channel.key.id.hex(),
        "run": last and last.run,
        "step": last and last.step,
        "last_heard_ms": _ms(now_ms - slot.heard_ms),
        "age_ms": last and _ms(last.age_ms + now_ms - last.time_ms),
        "rtt_ms": session and _ms(session.least_rtt_ms),
        "loss": round(slot.lost / max(1, slot.lost + slot.frames), 4),
        **_slot_counts(slot),
    }


def _slot_counts(slot: Slot) -> dict[str, Any]:
    return {
        "frames": slot.frames,
        "delivered": slot.delivered,
        "lost": slot.lost,
        "dropped": dict(slot.dropped),
        "outages": slot.outages,
    }


class _Summaries:
    def __init__(self) -> None:
        self._before: dict[int, dict[str, Any]] = {}

    def _since_last(self, loop: int, totals: dict[str, Any]) -> dict[str, Any]:
        before, self._before[loop] = self._before.get(loop, {}), totals
        return {
            name: dict(Counter(total) - Counter(before.get(name)))
            if isinstance(total, dict)
            else max(0, total - before.get(name, 0))
            for name, total in totals.items()
        }


class SensorSummaries(_Summaries):
    def next(self, endpoint: SenderEndpoint) -> dict[str, Any]:
        tally, window, shadow = endpoint.tally, endpoint.loop.window, endpoint.shadow
        counts = self._since_last(
            endpoint.id, _sender_counts(endpoint) | {"squares": tally.squared_deviation}
        )
        fields = {
            "loop": endpoint.id,
            "state": endpoint.state,
            "model": endpoint.policy_name,
            "longest_gap_ms": _ms(tally.longest_gap_ms),
            "peak_deviation": float(f"{tally.peak_deviation:.6g}"),
            "mean_squared_deviation": float(f"{counts.pop('squares') / max(1, counts['samples']):.6g}"),
            "rtt_ms": _ms(window.srtt_ms),
            "loss": round(window.loss, 4),
            **counts,
        }
        if shadow is not None:
            fields["shadow"] = {"model": shadow.name, **_shadow_counts(endpoint)}
        tally.longest_gap_ms = tally.peak_deviation = 0.0
        return fields


class ReceiverSummaries(_Summaries):
    def next(self, slot: Slot, now_ms: float) -> dict[str, Any]:
        # A gap that is still open counts, or a dead loop's summary would show none.
        gap_ms = max(slot.longest_gap_ms, now_ms - slot.last.time_ms if slot.last else 0.0)
        fields = {
            "loop": slot.id,
            "state": slot.state,
            "longest_gap_ms": _ms(gap_ms),
            "peak_age_ms": _ms(slot.peak_age_ms),
            **self._since_last(slot.id, _slot_counts(slot)),
        }
        slot.longest_gap_ms = slot.peak_age_ms = 0.0
        return fields


def _ms(value: float) -> float | None:
    return round(value, 2) if math.isfinite(value) else None
