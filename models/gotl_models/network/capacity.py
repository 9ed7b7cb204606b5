"""What a line can carry over time: a constant rate, a schedule or a trace, as one repeating curve."""

import math
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from gotl_models.network.ip_spec import IpNetwork
from gotl_protocol.errors import GotlError

STALL_MS = 100.0
MAX_TRACE_MIB = 16

_OPPORTUNITY_BYTES = 1500
_MAX_TRACE_DIGITS = 9


class Capacity(NamedTuple):
    """The corners of one period: by `times_ms[i]` the line could have carried `totals[i]` bytes."""

    times_ms: list[float]
    totals: list[float]


def capacity_of(network: IpNetwork) -> Capacity:
    if network.trace is not None:
        stages = _trace_stages(Path(network.trace))
    else:
        rates = network.schedule or ((1.0, network.rate_kbit_s or 0.0),)
        stages = [(1000 * seconds, 125 * kbit_s * seconds) for seconds, kbit_s in rates]
    capacity = Capacity([0.0], [0.0])
    for length_ms, size_bytes in stages:
        capacity.times_ms.append(capacity.times_ms[-1] + length_ms)
        capacity.totals.append(capacity.totals[-1] + network.scale * size_bytes)
    return capacity


def mean_kbit_s(capacity: Capacity) -> float:
    return 8 * capacity.totals[-1] / capacity.times_ms[-1]


def bytes_by(capacity: Capacity, at_ms: float) -> float:
    return _follow(capacity.times_ms, capacity.totals, at_ms)


def time_of(capacity: Capacity, total_bytes: float) -> float:
    """The earliest time by which the line could have carried so much."""
    return _follow(capacity.totals, capacity.times_ms, total_bytes)


def stalls(capacity: Capacity, from_ms: float, until_ms: float) -> bool:
    """Whether part of this time falls in a stretch of `STALL_MS` or more in which the line carries nothing."""
    times_ms, totals = capacity.times_ms, capacity.totals
    corners = len(times_ms) - 1
    offset_ms = times_ms[corners] * math.floor(from_ms / times_ms[corners])
    end = _corner(times_ms, from_ms - offset_ms)
    for _ in range(corners):
        if offset_ms + times_ms[end - 1] >= until_ms:
            break
        if totals[end] == totals[end - 1] and times_ms[end] - times_ms[end - 1] >= STALL_MS:
            return True
        if end == corners:
            end, offset_ms = 0, offset_ms + times_ms[corners]
        end += 1
    return False


def _follow(known: list[float], wanted: list[float], value: float) -> float:
    last = len(known) - 1
    periods = math.ceil(value / known[last]) - 1
    rest = value - periods * known[last]
    end = _corner(known, rest)
    width = known[end] - known[end - 1]
    share = (rest - known[end - 1]) / width if width > 0.0 else 0.0
    return periods * wanted[last] + wanted[end - 1] + share * (wanted[end] - wanted[end - 1])


def _corner(values: list[float], value: float) -> int:
    """The first index from 1 whose item is at least `value`, or the last."""
    low, high = 1, len(values) - 1
    while low < high:
        middle = (low + high) >> 1
        if values[middle] < value:
            low = middle + 1
        else:
            high = middle
    return low


def _trace_stages(path: Path) -> list[tuple[float, float]]:
    """Each line of a mahimahi trace is a time at which 1,500 bytes may pass: here, in the millisecond before."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TRACE_MIB * 2**20 + 1)
    except OSError as error:
        raise GotlError(f"cannot read the trace {path}: {error.strerror}") from error
    if len(data) > MAX_TRACE_MIB * 2**20:
        raise GotlError(f"{path} is over the limit of {MAX_TRACE_MIB} MiB for a trace")
    counts: Counter[int] = Counter()
    last_ms = 0
    for number, line in enumerate(data.removeprefix(b"\xef\xbb\xbf").splitlines(), 1):
        if not (word := line.strip()):
            continue
        if not word.isdigit() or len(word) > _MAX_TRACE_DIGITS or int(word) < last_ms:
            raise GotlError(
                f"{path}, line {number}: a trace has a whole number of milliseconds on each line,"
                " in rising order, as plain text"
            )
        last_ms = int(word)
        counts[max(last_ms, 1)] += 1
    if not counts:
        raise GotlError(f"the trace {path} is empty")
    stages, before_ms = [], 0
    for at_ms, count in counts.items():
        if at_ms - before_ms > 1:
            stages.append((at_ms - before_ms - 1.0, 0.0))
        stages.append((1.0, float(count * _OPPORTUNITY_BYTES)))
        before_ms = at_ms
    return stages
