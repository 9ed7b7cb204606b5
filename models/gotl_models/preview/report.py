"""A preview's findings as JSON and as text."""

import math
from collections.abc import Iterator
from typing import Any

from gotl.cli.layout import aligned, clipped, duration, printable, scaled
from gotl.service.config import ByteLimit
from gotl_models.preview.player import MONTH_S
from gotl_models.preview.recording import Recording
from gotl_models.preview.study import EVERYTHING, GOTL, ON_CHANGE, THROTTLE, PreviewScore, Study
from gotl_protocol.path.path import DEFAULT_HEARTBEAT_MS

FORMAT = 1
LABELS = {GOTL: "gotl", EVERYTHING: "everything", THROTTLE: "throttle", ON_CHANGE: "MQTT on change"}

_MOST_ROWS, _NAME_WIDTH = 30, 40
_ROUNDING, _SAME_BYTES = 1 + 1e-9, 1.1
_SHORT_MS, _SHORT_TICKS = 300_000.0, 300


def to_json(study: Study, limit: ByteLimit | None) -> dict[str, Any]:
    recording = study.recording
    methods = {
        method: {
            "bytes": round(score.size_bytes),
            "bytes_per_s": score.bytes_per_month / MONTH_S,
            "samples_sent": round(score.samples_sent),
            "exceeds": _exceeds(study, method, limit),
        }
        | _point(score)
        for method, score in study.scores.items()
    }
    methods[GOTL] |= {"setup_bytes": round(study.setup_bytes), "refused": study.refused}
    per_month = _per_month(study, GOTL, limit)
    methods[GOTL] |= {"bytes_per_month": round(per_month), "bytes_per_s": per_month / MONTH_S}
    methods[THROTTLE]["period_s"] = study.throttle_ms / 1000
    signals = [
        {"name": signal.name, "loop": series.name, "samples": len(series.time_ms), "range": signal.span}
        | {"tolerance": study.tolerances[signal.name]}
        | {
            method: {
                "rms_error": score.errors[signal.name].rms,
                "worst_error": score.errors[signal.name].worst,
            }
            for method, score in study.scores.items()
        }
        for series in recording.series
        for signal in series.signals
    ]
    return {
        "duration_s": recording.duration_ms / 1000,
        "loops": len(recording.series),
        "values": recording.value_count,
        "played_share": study.played.share,
        "methods": methods,
        "signals": signals,
        "states": [series.name for series in recording.series if not series.signals],
        "curve": {"played_share": study.curve_excerpt.share}
        | {method: list(map(_point, scores)) for method, scores in study.curves.items()},
        "notes": list(_notes(study, limit)),
    }


def to_lines(study: Study, limit: ByteLimit | None) -> Iterator[str]:
    recording = study.recording
    yield f"{len(recording.series):,} loop(s), {recording.value_count:,} values, {span(recording.duration_ms)}."
    rows = [["", "A month", "Rate", "Samples sent", "RMS error", "Worst error", ""]]
    samples = len(recording.time_ms) - len(recording.series)
    for method, score in study.scores.items():
        per_month, exceeds = _per_month(study, method, limit), _exceeds(study, method, limit)
        is_timed = method == THROTTLE and study.throttle_ms > recording.usual_gap_ms
        label = LABELS[method] + (f", every {span(study.throttle_ms)}" if is_timed else "")
        sizes = [scaled(per_month, "B"), scaled(8 * per_month / MONTH_S, "bit/s")]
        shares = map(_percent, (min(score.samples_sent / max(samples, 1), 1), *score.overall))
        rows.append([label, *sizes, *shares, f"over the {' and the '.join(exceeds)}" if exceeds else ""])
    yield from ("", *aligned(rows), "Errors are shares of each signal's range.")
    moving = [signal for signal in recording.signals if signal.span]
    worst = sorted(moving, key=lambda signal: -study.scores[GOTL].errors[signal.name].rms / signal.span)
    rows = [["RMS / worst error", "Range", "Tolerance", *LABELS.values()]]
    for signal in moving if len(moving) <= _MOST_ROWS else worst[:_MOST_ROWS]:
        name = clipped(printable(signal.name), _NAME_WIDTH, keep_end=True)
        errors = (score.errors[signal.name] for score in study.scores.values())
        sizes = [f"{signal.span:.4g}", f"{study.tolerances[signal.name]:g}"]
        rows.append([name, *sizes, *(f"{rms:.3g} / {most:.3g}" for rms, most in errors)])
    if moving:
        yield from ("", *aligned(rows))
    if len(moving) > _MOST_ROWS:
        yield f"These are the worst {_MOST_ROWS} of {len(moving):,} signals; --json has all."
    yield ""
    yield from map(printable, _notes(study, limit))


def span(ms: float) -> str:
    return f"{ms / 86_400_000:.1f} days" if ms >= 2 * 86_400_000 else duration(ms)


def excerpt_words(excerpt: Recording) -> str:
    where = f"in {excerpt.stretches} evenly spread stretches" if excerpt.stretches > 1 else "from its middle"
    return f"{_percent(excerpt.share)} of the recording, {where}"


def _notes(study: Study, limit: ByteLimit | None) -> Iterator[str]:
    recording, ours = study.recording, study.scores[GOTL]
    if study.played.share < 1:
        yield f"The figures are from {excerpt_words(study.played)}; --whole plays it all."
    if recording.usual_gap_ms > DEFAULT_HEARTBEAT_MS and (
        recording.duration_ms < _SHORT_MS or len(recording.ticks_ms) < _SHORT_TICKS
    ):
        yield "The recording is short, so the quick heartbeats of a daemon's start make gotl's month look dearer."
    if still := [signal.name for signal in recording.signals if not signal.span]:
        yield f"These never change: {_some(still)}."
    if states := [series.name for series in recording.series if not series.signals]:
        yield f"These are states, so gotl sends each change: {_some(states)}."
    if beyond := [
        name for name, size in study.tolerances.items() if ours.errors[name].worst > size * _ROUNDING
    ]:
        cause = "the link's delay and capacity" + (", or the budget" if limit else "")
        yield f"For {cause}, gotl's copy is at times beyond the tolerance: {_some(beyond)}."
    if ours.size_bytes > study.scores[ON_CHANGE].size_bytes:
        yield (
            "gotl takes more than MQTT on change here. Its heartbeats, which vouch for a resting signal, "
            "count in that; a --budget slows them."
        )
    for why, count in study.refused.items():
        yield f"gotl would refuse {count:,} sample(s): {why}."
    if _per_month(study, GOTL, limit) < ours.bytes_per_month:
        yield "This recording ran ahead of the budget's pace. Over a month the daemon holds to it, with more error."


def _per_month(study: Study, method: str, limit: ByteLimit | None) -> float:
    """A short recording can live on a budget's credit, which a month cannot."""
    return min(study.scores[method].bytes_per_month, _allowed(limit) if method == GOTL else math.inf)


def _allowed(limit: ByteLimit | None) -> float:
    return math.inf if limit is None else limit.size_bytes * (1 if limit.monthly else MONTH_S)


def _exceeds(study: Study, method: str, limit: ByteLimit | None) -> list[str]:
    score = study.scores[method]
    most = {"link": 125 * study.link_kbit_s * MONTH_S / max(score.up_share, 1e-9), "budget": _allowed(limit)}
    # gotl fits itself to both, and so does a throttle that has its bytes.
    per_month = score.bytes_per_month
    if method in (GOTL, THROTTLE) and per_month < _SAME_BYTES * study.scores[GOTL].bytes_per_month:
        return []
    return [name for name, size_bytes in most.items() if per_month > size_bytes]


def _point(score: PreviewScore) -> dict[str, Any]:
    rms, worst = score.overall
    return {"bytes_per_month": round(score.bytes_per_month), "rms_of_range": rms, "worst_of_range": worst}


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
