"""The results as Markdown, each beside its target."""

import statistics
from collections.abc import Iterator, Sequence

from gotl_models.lab.latency import compare, recovery
from gotl_models.lab.latency.compare import Comparison
from gotl_models.lab.latency.load import RATE_HZ, Load
from gotl_models.lab.latency.paths import DECISION, DELIVERY
from gotl_models.lab.latency.soak import Soak

Verdict = tuple[str, str, str, bool]  # measure, result, target, and whether it is met

_MEASURES = {DECISION: "Sample to decision", DELIVERY: "App to controller"}
_RATIOS = ((DECISION, compare.ECHO, 2.5), (DELIVERY, compare.MQTT, 0.5), (DELIVERY, compare.PAIR, 3.0))
_NOISE_MB = 1.0


def table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (heads, ["---"] * len(heads), *rows))


def verdict_table(verdicts: Sequence[Verdict]) -> str:
    rows = [(*cells, "yes" if met else "**no**") for *cells, met in verdicts]
    return table(("Measure", "Result", "Target", "Met"), rows)


def latency_table(found: Comparison) -> str:
    rows = [
        (
            _MEASURES[row.measure],
            row.path,
            f"{row.paced_median_us:.0f} / {row.paced_p99_us:.0f}",
            f"{row.hot_median_us:.0f} / {row.hot_p99_us:.0f}",
        )
        for row in found.rows
    ]
    return table(("Measure", "Path", "At 100 Hz, median / p99 µs", "Back to back, median / p99 µs"), rows)


def of_latency(found: Comparison) -> Iterator[Verdict]:
    median_us = {(row.measure, row.path): row.paced_median_us for row in found.rows}
    decision_us = median_us[DECISION, found.subject]
    yield f"{_MEASURES[DECISION]} at 100 Hz", f"{decision_us:.0f} µs", "under 1,000 µs", decision_us < 1000
    for measure, peer, most in _RATIOS:
        if peer not in found.missing:
            ratio = median_us[measure, found.subject] / median_us[measure, peer]
            yield (
                f"{_MEASURES[measure]}, against {peer}",
                f"{ratio:.2f}x",
                f"at most {most:g}x",
                ratio <= most,
            )
    yield "Sensor at 100 Hz: CPU", f"{found.core_share:.1%} of a core", "under 3%", found.core_share < 0.03
    yield (
        "Sensor at 100 Hz: resident memory",
        f"{found.resident_mb:.1f} MB",
        "under 110 MB",
        found.resident_mb < 110,
    )
    yield "Sensor: start to ready", f"{found.ready_s:.2f} s", "within 0.5 s", found.ready_s <= 0.5


def of_load(load: Load) -> Iterator[Verdict]:
    yield (
        f"One receiver, {load.loops:,} loops at {RATE_HZ} frames/s",
        f"{load.sent - load.received:,} of {load.sent:,} lost at {load.frames_per_s:,.0f} frames/s; "
        f"{load.core_share:.0%} of a core, {load.resident_mb:.0f} MB",
        "none lost",
        load.received == load.sent and load.frames_per_s > 0.98 * load.loops * RATE_HZ,
    )


def of_recovery(times_s: dict[str, list[float]]) -> Iterator[Verdict]:
    for fault, taken_s in times_s.items():
        most_s = 1.0 if fault == recovery.REPLUG else 0.3
        result = f"median {statistics.median(taken_s):.2f} s, worst of {len(taken_s)} {max(taken_s):.2f} s"
        yield f"Samples flow after {fault}", result, f"within {most_s:g} s", max(taken_s) <= most_s


def of_soak(soak: Soak) -> Iterator[Verdict]:
    sent, answered, delivered = (soak.counts.get(name, 0) for name in ("sent", "answered", "delivered"))
    wrong = ", ".join(f"{count:,} {name}" for name, count in soak.wrong.items())
    yield (
        f"Soak: {soak.minutes:.1f} minutes, {soak.faults} faults",
        f"{sent:,} samples, {answered:,} answered, {delivered:,} delivered; wrong: {wrong or 'none'}",
        "nothing wrong",
        delivered > 0 and not wrong,
    )
    for name, size in soak.footprints.items():
        yield (
            f"Soak: the {name}, second quarter to last",
            f"{size.early_mb:.1f} to {size.late_mb:.1f} MB, "
            f"{size.early_descriptors:g} to {size.late_descriptors:g} descriptors",
            f"no growth, to {_NOISE_MB:g} MB",
            size.late_mb - size.early_mb < _NOISE_MB and size.late_descriptors <= size.early_descriptors,
        )
