"""What the sender knows of its signal: recent values, and running statistics that make units irrelevant."""

import math
from dataclasses import dataclass

from gotl_protocol.flat import records

MAX_COMPONENTS = 24
"""Of a simulated signal, and of the settings that are given for each component. A daemon sizes each loop."""

_SEEDING_MOVES = 8
# The scale settles on the 0.3 quantile of the moves. A low quantile follows the noise and not the excursions.
_SCALE_UP = 1.006
_SCALE_DOWN = 0.986
# This many values in a row on one side of a statistic mean that the signal has changed its ways.
_SHIFT_STEPS = 32
_AT_REST = 0.003  # share of the mean move; the tail of a transient is below it
_GLITCH_MOVES = 200.0  # a value this many usual moves away counts only if the next one bears it out
_FALSE_RESTS = (
    4  # a tail does not keep turning round; noise does, under statistics that a wild value has spoilt
)
_HUGE = 1e150  # statistics see values cut to this, so that no sum or ratio overflows


@dataclass(slots=True)
class Component:
    number: float = 0.0  # as the app gave it: in a daemon it may be an integer of 64 bits
    absent: bool = False  # the newest sample has a state or nothing here
    ignored: bool = False  # it rides along, and is never the reason for a send
    tolerance: float = 0.0
    # With a tolerance it is rounded to a multiple of grain / per, which keeps decimals short.
    grain: float = 0.0
    per: float = 1.0
    pending: float = 0.0  # what the far end would make of the record just written
    mirror: float = 0.0  # and what it makes of the last one sent
    # Whatever was lost, the far end holds a number between `least` and `most`. The second pair covers
    # only the newer sends, and takes the place of the first when one of those is confirmed.
    least: float = -math.inf
    most: float = math.inf
    newer_least: float = -math.inf
    newer_most: float = math.inf
    last_least: float = -math.inf  # and this pair covers the last send alone
    last_most: float = math.inf

    age: int = 0  # samples in its statistics
    x: float = 0.0
    previous: float = 0.0
    before_previous: float = 0.0
    sent: float = 0.0
    earlier_sent: float = 0.0
    reference: float = 0.0
    level: float = 0.0  # x less the set point: the reference if the app gives one, else an estimate
    centre: float = 0.0  # running mean
    spread: float = 0.0  # mean size of `level`
    scale: float = 0.0  # size of a small move between samples; zero until the signal first moves
    mean_move: float = 0.0  # over a long time, with rests and jumps
    moves: int = 0
    trusted: float = 0.0  # the last value that the statistics took
    false_rests: int = 0
    scale_run: int = 0  # moves in a row above (+) or below (-) the scale
    side_run: int = 0  # values in a row above (+) or below (-) the centre


@dataclass(slots=True)
class Signal:
    count: int = 0  # components in use
    step: int = -1  # the app's
    tick: int = -1  # index of the newest sample; unlike the app's step, it never skips
    sample_ms: float = 0.0
    period_ms: float = 0.0
    has_reference: bool = False
    components: list[Component] = records(MAX_COMPONENTS, Component)


def take(signal: Signal, x: list[float], count: int, now_ms: float) -> None:
    """Take a sample: the first `count` items of `x`, less those of absent components."""
    signal.tick += 1
    if signal.tick > 0:
        gap_ms = now_ms - signal.sample_ms
        if signal.tick > _SEEDING_MOVES:
            gap_ms = min(gap_ms, 4 * signal.period_ms + 1.0)  # a pause is not a new period
        signal.period_ms += (gap_ms - signal.period_ms) / min(signal.tick, 16)
    signal.sample_ms = now_ms
    for i in range(count):
        part = signal.components[i]
        if part.absent:
            continue
        part.number = x[i]
        value = max(-_HUGE, min(float(x[i]), _HUGE))
        if part.age == 0:
            part.x = part.previous = part.sent = part.earlier_sent = value
        part.before_previous = part.previous
        part.previous = part.x
        part.x = value
        if part.age == 0 or part.false_rests >= _FALSE_RESTS:
            _begin(part)
        move = abs(value - part.trusted)
        wild = part.moves > _SEEDING_MOVES and move > _GLITCH_MOVES * (part.scale + part.mean_move)
        if not wild or part.trusted != part.previous:
            part.trusted = value
            part.age += 1
            _track_scale(part, move)
        _track_level(part, signal.has_reference)
    signal.count = count


def set_reference(signal: Signal, reference: list[float], count: int) -> None:
    """Give the set point, before the sample that it applies to. It holds until the next call."""
    signal.has_reference = True
    for i in range(count):
        signal.components[i].reference = max(-_HUGE, min(reference[i], _HUGE))


def most_urgent(signal: Signal, monitor: bool) -> int:
    """The component that is most in need of a sample."""
    chosen, most = 0, 0.0
    for i in range(signal.count):
        part = signal.components[i]
        if part.scale > 0.0 and not (part.absent or part.ignored):
            need = abs(part.x - part.sent) + (0.0 if monitor else abs(part.level))
            urgency = need / (part.spread + part.scale)
            if urgency > most:
                chosen, most = i, urgency
    return chosen


def squared_deviation(signal: Signal) -> float:
    """Squared distance from the reference, which is zero unless the app gave one."""
    total = 0.0
    for i in range(signal.count):
        total += (signal.components[i].x - signal.components[i].reference) ** 2
    return total


def _begin(part: Component) -> None:
    part.centre = part.trusted = part.x
    part.scale = part.spread = part.mean_move = 0.0
    part.age = part.moves = part.scale_run = part.side_run = part.false_rests = 0


def _track_scale(part: Component, move: float) -> None:
    part.mean_move += (move - part.mean_move) / min(part.age, 256)
    # Early on, one wild reading is most of the mean.
    if move < 1 / _HUGE + (_AT_REST if part.age > _SHIFT_STEPS else 10 * _AT_REST) * part.mean_move:
        part.false_rests += (part.x - part.previous) * (part.previous - part.before_previous) < 0.0
        return  # a resting or quantised signal says nothing about its noise
    part.false_rests = 0
    part.moves += 1
    if part.moves == 1:
        part.scale = 0.5 * move
    elif part.moves <= _SEEDING_MOVES:
        part.scale *= math.exp(math.log(0.7 * move / part.scale) / part.moves)
    else:
        part.scale_run = _extend(part.scale_run, move > part.scale)
        factor = _SCALE_UP if part.scale_run > 0 else _SCALE_DOWN
        if part.scale_run > _SHIFT_STEPS or part.scale_run < -_SHIFT_STEPS // 4:
            factor = 1.15 if part.scale_run > 0 else 0.85
        elif part.moves < 8 * _SEEDING_MOVES:
            factor = factor**4
        part.scale *= factor


def _track_level(part: Component, has_reference: bool) -> None:
    # Excursions are cut short, so that one of them does not drag the statistics along.
    reach = 3 * part.spread + 3 * part.scale
    offset = part.x - part.centre
    part.side_run = _extend(part.side_run, offset > 0)
    if abs(part.side_run) > _SHIFT_STEPS:
        part.centre += offset / 16
    else:
        part.centre += max(-reach, min(offset, reach)) / min(part.age, 256)
    if has_reference:
        part.level = part.x - part.reference
    elif abs(part.centre) < part.spread + part.scale:
        part.level = part.x  # most set points are zero, and the mean of a noisy signal only wanders about it
    else:
        part.level = part.x - part.centre
    part.spread += (min(abs(part.level), reach) - part.spread) / min(part.age, 128)


def _extend(run: int, above: bool) -> int:
    return max(run, 0) + 1 if above else min(run, 0) - 1
