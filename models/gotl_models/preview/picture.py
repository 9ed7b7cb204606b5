"""The picture of a preview: signals with their far copies, and error against bytes."""

import warnings
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from gotl.cli.layout import clipped, printable
from gotl_models.preview.player import Copy
from gotl_models.preview.recording import Floats, RecordedSignal, Series
from gotl_models.preview.report import LABELS, excerpt_words
from gotl_models.preview.study import EVERYTHING, GOTL, ON_CHANGE, THROTTLE, Study

_COLOURS = {GOTL: "C0", ON_CHANGE: "C1", THROTTLE: "C2", EVERYTHING: "C3"}
_MOST_SIGNALS, _MOST_BINS, _CLOSE_SAMPLES = 4, 1000, 120
_TIME_UNITS = (("days", 86_400_000.0), ("h", 3_600_000.0), ("min", 60_000.0), ("s", 1000.0))


def draw(study: Study, title: str, path: Path) -> None:
    errors = study.scores[GOTL].errors
    shown = [
        (signal, series, copy)
        for series, copy in zip(study.played.series, study.copies, strict=True)
        for signal in series.signals
    ]
    shown.sort(key=lambda each: -errors[each[0].name].rms / each[0].span if each[0].span else 1)
    shown = [each for i, each in enumerate(shown[:_MOST_SIGNALS]) if each[0].span or not i]
    figure = Figure(figsize=(12, 4.6 + 1.9 * len(shown)), layout="constrained")
    figure.suptitle(printable(title), parse_math=False)
    grid = figure.add_gridspec(len(shown) + 1, 3, height_ratios=[1] * len(shown) + [2.4])
    for row, (signal, series, copy) in enumerate(shown):
        whole, close = figure.add_subplot(grid[row, :2]), figure.add_subplot(grid[row, 2])
        _draw_signal(whole, close, signal, series, copy, study.tolerances[signal.name])
        if row == 0:
            close.legend(frameon=False, ncols=2, loc="lower right", bbox_to_anchor=(1, 1), borderpad=0)
        if row == len(shown) - 1 and study.played.share < 1:
            whole.set_xlabel(f"{excerpt_words(study.played)}, joined at the dotted lines")
    _draw_curves(figure.add_subplot(grid[-1, :]), study)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in another script is drawn as boxes
        figure.savefig(path, dpi=110)


def _draw_signal(
    whole: Axes, close: Axes, signal: RecordedSignal, series: Series, copy: Copy, tolerance: float
) -> None:
    column = signal.columns[len(signal.columns) // 2]
    unit, unit_ms = next((each for each in _TIME_UNITS if series.time_ms[-1] > 3 * each[1]), _TIME_UNITS[-1])
    time, numbers = series.time_ms / unit_ms, series.numbers[:, column]
    copy_time = np.append(
        np.maximum(copy.time_ms / unit_ms, time[0]), max(time[-1], copy.time_ms[-1] / unit_ms)
    )
    copied = np.append(copy.numbers[:, column], copy.numbers[-1, column])
    whole.plot(*_thinned(time, numbers), color="0.6", linewidth=1.8)
    whole.plot(*_thinned(copy_time, copied), color=_COLOURS[GOTL], linewidth=0.7, drawstyle="steps-post")
    name = signal.name if len(signal.columns) == 1 else f"{series.name}.{series.paths[column][:-1]}"
    whole.set_title(f"{clipped(printable(name), 70)}, tolerance {tolerance:g}", loc="left", parse_math=False)
    # Close up, around the middle one of the samples that were sent.
    middle = int(np.searchsorted(time, copy_time[len(copy_time) // 2]))
    rows = slice(max(middle - _CLOSE_SAMPLES // 2, 0), middle + _CLOSE_SAMPLES // 2)
    near = time[rows]
    held = slice(max(np.searchsorted(copy_time, near[0]) - 1, 0), np.searchsorted(copy_time, near[-1]) + 1)
    close.fill_between(near, numbers[rows] - tolerance, numbers[rows] + tolerance, step="post", color="0.9")
    close.step(near, numbers[rows], where="post", color="0.45", linewidth=1, label="signal")
    close.step(copy_time[held], copied[held], where="post", color=_COLOURS[GOTL], label="gotl's copy")
    if near[-1] > near[0]:
        close.set_xlim(near[0], near[-1])
    whole.axvspan(near[0], near[-1], color="gold", alpha=0.4)
    close.locator_params("x", nbins=4)
    joints = time[:0] if series.scored is None else time[1:][series.scored[:-1] & ~series.scored[1:]]
    for axes in (whole, close):
        for joint in joints:
            axes.axvline(joint, color="0.5", linewidth=0.6, linestyle=":")
        axes.xaxis.set_major_formatter(f"{{x:g}} {unit}")


def _thinned(time: Floats, numbers: Floats) -> tuple[Floats, Floats]:
    """The least and the greatest of each bin, so that no spike is lost."""
    if len(time) <= 4 * _MOST_BINS:
        return time, numbers
    firsts = np.linspace(0, len(time) - 1, _MOST_BINS).astype(int)
    ends = np.column_stack([np.fmin.reduceat(numbers, firsts), np.fmax.reduceat(numbers, firsts)])
    return np.repeat(time[firsts], 2), ends.ravel()


def _draw_curves(axes: Axes, study: Study) -> None:
    drawn = False
    for method, colour in _COLOURS.items():
        points = [(each.bytes_per_month, 100 * each.overall.rms) for each in study.curves[method]]
        if method == EVERYTHING:
            axes.axvline(points[0][0], color=colour, linestyle="--", label=LABELS[method])
        elif points := [point for point in points if min(point) > 0]:
            axes.plot(*zip(*points, strict=True), "o-", color=colour, markersize=4, label=LABELS[method])
            drawn = True
    if (ours := study.scores[GOTL]).overall.rms and ours.bytes_per_month:
        point = ours.bytes_per_month, 100 * ours.overall.rms
        axes.plot(*point, "*", color=_COLOURS[GOTL], markersize=16, label="gotl with these settings")
    if drawn:
        axes.set(xscale="log", yscale="log")
        low, high = axes.get_xlim()
        wider = max(10 * low / high, 1) ** 0.5
        axes.set_xlim(low / wider, high * wider)
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
        axes.xaxis.set_minor_formatter(NullFormatter())
        low, high = axes.get_ylim()
        subs = range(1, 10) if high < 4 * low else (1, 2, 5) if high < 1000 * low else (1,)
        axes.yaxis.set_major_locator(LogLocator(subs=subs))
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.yaxis.set_major_formatter("{x:g}%")
    axes.set(xlabel="Bytes a month, both ways", ylabel="RMS error, of each signal's range")
    source = f" (curves from {excerpt_words(study.curve_excerpt)})" if study.curve_excerpt.share < 1 else ""
    axes.set_title(f"Error against bytes{source}", loc="left")
    axes.grid(alpha=0.3, which="both")
    axes.legend(frameon=False)
