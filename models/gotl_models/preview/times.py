"""Which column of a log is its time, and that column in milliseconds. What is ambiguous is refused."""

import re
from pathlib import Path
from typing import NamedTuple

import polars as pl

from gotl_models.traces.csv_cells import UNIT_MS, refuse
from gotl_models.traces.csv_values import DATE, dates_ms, time_units
from gotl_models.traces.table import say
from gotl_protocol.errors import GotlError, UsageError

DAY_MS = 86_400_000.0
UNITS_MS = UNIT_MS | {"h": DAY_MS / 24, "hours": DAY_MS / 24, "d": DAY_MS, "days": DAY_MS}
CLOCK = r"^\d{1,2}:\d\d(:\d\d([.,]\d+)?)?( ?[AaPp][Mm])?$"
DAY = r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](\d\d?|[A-Za-z]{3})[-/. ]\d\d(\d\d)?)([ T,]|$)"

_UNIT = f"({'|'.join(sorted(UNITS_MS, key=len, reverse=True))})"
_KIND = (
    "(?:date|elapsed|unix|epoch|utc|local|log|sample|source|system|ros|sim|gps|relative|rel|boot|wall|event)"
)
# The likeliest first. A lone "t" may be a temperature, and a date may have its time of day beside it.
_TITLES = [
    re.compile(pattern + f"(?:utc|local|iso)?(?:in)?{_UNIT}?(?:utc)?")
    for pattern in (
        f"{_KIND}?(?:timestamp|time|zeitstempel|uhrzeit|zeit)",
        "(?:ts|stamp|epoch|elapsed|createdat|recordedat|lastchanged)",
        "(?:date|datum)",
        "t",
    )
] + [re.compile("(seconds|secs?|millis|milliseconds|ms)")]
_YEAR_FIRST = ("%Y-%m-%d", "%d-%b-%y", "%d-%b-%Y")
_EITHER_FIRST = ("%d-%m-%y", "%d-%m-%Y", "%m-%d-%y", "%m-%d-%Y")


class Timing(NamedTuple):
    """What the user has said of a log's time."""

    title: str | None = None
    unit: str | None = None
    rate_hz: float | None = None

    def check(self) -> None:
        if self.unit is not None and self.unit not in UNITS_MS:
            raise UsageError("--time-unit must be ns, us, ms, s, min, h or days")
        if self.rate_hz is not None and not 1e-6 <= self.rate_hz <= 1e6:
            raise UsageError("--rate-hz must be from 0.000001 to 1000000")


def folded(title: str) -> str:
    return re.sub(r"[\W_]", "", title.lower())


def time_titles(titles: list[str], timing: Timing) -> list[int]:
    """The columns whose titles name a time, the likeliest first."""
    if timing.title is not None:
        return [index for index, title in enumerate(titles) if folded(title) == folded(timing.title)]
    found = (i for pattern in _TITLES for i, title in enumerate(titles) if pattern.fullmatch(folded(title)))
    return list(dict.fromkeys(found))


def unit_in(title: str) -> float | None:
    words = re.findall(r"[^\W_]+", title.lower())
    matches = [match[1] for pattern in _TITLES if (match := pattern.fullmatch(folded(title)))]
    return UNITS_MS.get(matches[0] if matches else "".join(words[1:][-1:]))


def no_time(path: Path, timing: Timing) -> GotlError:
    if timing.title is not None:
        return GotlError(f"{path} has no column {timing.title!r} beside its signals")
    return GotlError(
        f"{path} has no header with a time and signals; "
        "name the time's column with --time, or give the rows a second with --rate-hz"
    )


def numbers_ms(times: pl.Series, title: str, unit_ms: float | None, timing: Timing, path: Path) -> pl.Series:
    """Since the earliest."""
    unit_ms = UNITS_MS[timing.unit] if timing.unit else unit_ms
    if unit_ms is None:
        words = time_units(times)
        if not words:
            raise GotlError(
                f"{path}: the column {title!r} may be in any unit; say which, as in --time-unit s"
            )
        say(path, f"the column {title!r} is read as {words[0]}; give --time-unit if that is wrong")
        unit_ms = UNIT_MS[words[0]]
    return (times - times.min()).cast(pl.Float64) * unit_ms


def texts_ms(cells: pl.DataFrame, path: Path) -> pl.Series:
    """`cells` has `line`, and in `time_ms` dates, times of day, or both."""
    text = cells["time_ms"]
    first = text.drop_nulls().head(1)
    if first.str.contains(DATE).any():
        return dates_ms(cells, path)
    fault = "is not a time such as 2026-03-01 12:00:00.250"
    parts = text.str.extract_groups(r"^(?<day>.*?)[ T,]*(?<clock>\d{1,2}:\d\d.*)?$").struct.unnest()
    clock_ms = _clock_ms(parts["clock"].fill_null("0:00"))
    refuse(cells, text.is_not_null() & clock_ms.is_null(), "time_ms", fault, path)
    if first.str.contains(CLOCK).any():
        if not text.str.contains(r":.*:|[Mm]$").any():
            refuse(
                cells, text.is_not_null(), "time_ms", "may be in hours or minutes; write it as 12:00:00", path
            )
        midnights = (clock_ms.diff() < -DAY_MS / 2).fill_null(False).cum_sum()
        return pl.select(pl.when(text.is_not_null()).then(clock_ms + DAY_MS * midnights)).to_series()
    days = parts["day"].str.replace_all("[/. ]", "-")
    forms = _EITHER_FIRST[:2] if first.str.contains(r"^\d\d?\.\d\d?\.").any() else _EITHER_FIRST
    # A year of two digits fits a form for four, and would be the year 26.
    read = [
        pl.select(pl.when(dates.dt.year() > 1900).then(dates.cast(pl.Int64) * DAY_MS + clock_ms)).to_series()
        for dates in (days.str.to_date(form, strict=False) for form in (*_YEAR_FIRST, *forms))
    ]
    best = min(read, key=pl.Series.null_count)
    refuse(cells, text.is_not_null() & best.is_null(), "time_ms", fault, path)
    for other in read:
        # Only the times between rows matter, so a log of one day reads the same either way.
        if other.null_count() == best.null_count() and (other - best).drop_nulls().n_unique() > 1:
            fault = "may have the day or the month first; write dates as 2026-03-01"
            refuse(cells, other != best, "time_ms", fault, path)
    return best


def _clock_ms(text: pl.Series) -> pl.Series:
    pattern = r"^(?<h>\d+):(?<m>[0-5]\d)(?::(?<s>[0-5]\d(?:[.,]\d+)?))?\s?(?<half>[AP]M)?$"
    hours, half = pl.col("h").cast(pl.Float64), pl.col("half")
    hours = pl.when(half.is_null()).then(hours).otherwise(hours % 12 + 12 * (half == "PM"))
    seconds = pl.col("s").str.replace(",", ".").cast(pl.Float64).fill_null(0)
    parts = text.str.to_uppercase().str.extract_groups(pattern).struct.unnest()
    return parts.select(1000 * (3600 * hours + 60 * pl.col("m").cast(pl.Float64) + seconds)).to_series()
