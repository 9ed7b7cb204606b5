"""The results as Markdown."""

import statistics
from collections.abc import Iterator, Sequence

from gotl_models.lab.latency.compare import Comparison
from gotl_models.lab.latency.load import RATE_HZ, ReceiverLoad
from gotl_models.lab.latency.paths import DECISION, DELIVERY
from gotl_models.lab.latency.soak import Soak
from gotl_models.markdown import table

Figure = tuple[str, str]  # the measure and its result

_MEASURES = {DECISION: "Sample to decision", DELIVERY: "App to controller"}


def figure_table(figures: Sequence[Figure]) -> str:
    return table(("Measure", "Result"), figures)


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


def of_latency(found: Comparison) -> Iterator[Figure]:
    median_us = {(row.measure, row.path): row.paced_median_us for row in found.rows}
    for measure, path in median_us:
        if not path.startswith("gotl"):
            ratio = median_us[measure, found.subject] / median_us[measure, path]
            yield f"{_MEASURES[measure]} at 100 Hz, against {path}", f"{ratio:.2f} times as long"
    yield "Sensor at 100 Hz: CPU", f"{found.core_share:.1%} of a core"
    yield "Sensor at 100 Hz: resident memory", f"{found.resident_mb:.1f} MB"
    yield "Sensor: start to ready", f"{found.ready_s:.2f} s"


def of_load(load: ReceiverLoad) -> Iterator[Figure]:
    yield (
        f"One receiver, {load.loops:,} loops at {RATE_HZ} frames/s",
        f"{load.sent - load.received:,} of {load.sent:,} lost at {load.frames_per_s:,.0f} frames/s; "
        f"{load.core_share:.0%} of a core, {load.resident_mb:.0f} MB",
    )


def of_recovery(times_s: dict[str, list[float]]) -> Iterator[Figure]:
    for fault, taken_s in times_s.items():
        result = f"median {statistics.median(taken_s):.2f} s, worst of {len(taken_s)} {max(taken_s):.2f} s"
        yield f"Samples flow after {fault}", result


def of_soak(soak: Soak) -> Iterator[Figure]:
    count = {name: f"{number:,}" for name, number in soak.counts.items()}.get
    yield "Length", f"{soak.minutes:.1f} minutes, with {soak.faults} faults"
    yield "Numbered loops", f"{count('sent', 0)} samples, of which {count('delivered', 0)} were delivered"
    yield (
        "Named loops",
        f"{count('named_loops', 0)} came and went, with {count('values', 0)} values delivered",
    )
    yield "Events", f"{count('events', 0)} delivered"
    yield "Commands", f"{count('commands', 0)} delivered"
    yield "Wrong", ", ".join(f"{number:,} {name}" for name, number in soak.wrong.items()) or "nothing"
    if soak.first_wrong:
        yield "First wrong", soak.first_wrong
    for name, size in soak.footprints.items():
        yield (
            f"The {name}, from the second quarter to the last",
            f"{size.early_mb:.1f} to {size.late_mb:.1f} MB, "
            f"{size.early_descriptors:g} to {size.late_descriptors:g} descriptors",
        )
