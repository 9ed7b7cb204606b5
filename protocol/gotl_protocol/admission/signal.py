"""What the sender knows of its signal: recent values, and running statistics that make units irrelevant."""

import math
from dataclasses import dataclass

from gotl_protocol.flat import records

MAX_COMPONENTS = 24
"""Of a simulated signal, and of the settings that are given for each component. A daemon sizes each loop."""

_SEEDING_MOVES = 8
_SETTLED_MOVES = 64  # until then the scale takes larger steps
_LONG_STEPS = 256  # the means forget what is older
# The scale settles on the 0.3 quantile of the moves. A low quantile follows the noise and not the excursions.
_SCALE_UP = 1.006
_SCALE_DOWN = 0.986
# This many values in a row on one side of a statistic mean that the signal has changed its ways.
_SHIFT_STEPS = 32
_FALL_STEPS = 8  # the same for moves below the scale, which are the rarer
_AT_REST = 0.003  # share of the mean move; the tail of a transient is below it
_GLITCH_MOVES = 200.0  # a value this many usual moves away counts only if the next one bears it out
# A tail does not keep turning round; noise does, under statistics that a wild value has spoilt.
_FALSE_RESTS = 4
_HUGE = 1e150  # statistics see values cut to this, so that no sum or ratio overflows
_TINY = 1 / _HUGE
_STUDIED_AT_EASE = 7  # a prime, so as not to keep step with a signal that changes every 2, 5 or 10 samples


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

    age: int = 0  # samples in its statistics, up to `_LONG_STEPS`
    x: float = 0.0
    previous: float = 0.0
    before_previous: float = 0.0
    sent: float = 0.0
    earlier_sent: float = 0.0
    reference: float = 0.0
    set_point: float = 0.0  # an estimate, for when the app gives no reference
    level: float = 0.0  # x less the one or the other
    centre: float = 0.0  # running mean
    spread: float = 0.0  # mean size of `level`
    scale: float = 0.0  # size of a small move between samples; zero until the signal first moves
    mean_move: float = 0.0  # over a long time, with rests and jumps
    usual_move: float = 0.0  # the same over a far longer time; kept only under a budget
    usual_samples: int = 0
    moves: int = 0  # up to `_SETTLED_MOVES`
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


def take(signal: Signal, x: list[float], count: int, now_ms: float, at_ease: bool) -> float:
    """Take the first `count` items of `x`, less those of absent components.

    Return the largest error that the last sample sent leaves in the far copy, in tolerances, if it is over one.
    While `at_ease` no decision rests on the statistics, so a share of the samples keeps them up to date.
    """
    tick = signal.tick = signal.tick + 1
    gap_ms, period_ms = now_ms - signal.sample_ms, signal.period_ms
    if gap_ms > 4.0 * period_ms + 1.0 and tick > _SEEDING_MOVES:
        gap_ms = 4.0 * period_ms + 1.0  # a pause is not a new period
    if tick > 0:
        signal.period_ms = period_ms + (gap_ms - period_ms) * (0.0625 if tick > 15 else 1.0 / tick)
    signal.sample_ms, signal.count = now_ms, count
    most, skims = 0.0, at_ease and tick % _STUDIED_AT_EASE > 0
    for i in range(count):
        part = signal.components[i]
        if part.absent:
            continue
        number = part.number = x[i]
        if number != part.mirror and not part.ignored:
            if part.tolerance == 0.0:
                most = math.inf
            elif abs(number - part.mirror) > part.tolerance:
                off = abs(number - part.mirror) / part.tolerance + 1e-9  # over one, however it is rounded
                most = off if off > most else most
        value = number + 0.0 if abs(number) <= _HUGE else math.copysign(_HUGE, number)
        part.before_previous, part.previous, part.x = part.previous, part.x, value
        if skims and part.age > _SHIFT_STEPS:
            part.trusted = value
            part.level = value - (part.reference if signal.has_reference else part.set_point)
        else:
            _study(part, signal.has_reference)
    return most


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


def _study(part: Component, has_reference: bool) -> None:
    x, age = part.x, part.age
    if age == 0:
        part.before_previous = part.previous = part.sent = part.earlier_sent = x
    if age == 0 or part.false_rests >= _FALSE_RESTS:
        _begin(part)
        age = 0
    move = abs(x - part.trusted)
    wild = move > _GLITCH_MOVES * (part.scale + part.mean_move) and part.moves > _SEEDING_MOVES
    if not wild or part.trusted != part.previous:
        part.trusted = x
        if age < _LONG_STEPS:
            age = part.age = age + 1
        _track_scale(part, move, age)

    # Excursions are cut short, so that one of them does not drag the statistics along.
    centre, spread, run = part.centre, part.spread, part.side_run
    usual, offset = spread + part.scale, x - centre
    reach = 3.0 * usual
    if offset > 0.0:
        part.side_run = run + 1 if run > 0 else 1
        centre += (reach if offset > reach else offset) / age if run < _SHIFT_STEPS else offset / 16.0
    else:
        part.side_run = run - 1 if run < 0 else -1
        centre += (-reach if offset < -reach else offset) / age if run > -_SHIFT_STEPS else offset / 16.0
    # Most set points are zero, and the mean of a noisy signal only wanders about it.
    part.centre, part.set_point = centre, 0.0 if abs(centre) < usual else centre
    part.level = x - (part.reference if has_reference else part.set_point)
    size = abs(part.level)
    part.spread = spread + ((size if size < reach else reach) - spread) / (age if age < 128 else 128)


def _track_scale(part: Component, move: float, age: int) -> None:
    part.mean_move += (move - part.mean_move) / age
    # Early on, one wild reading is most of the mean.
    if move < _TINY + (_AT_REST if age > _SHIFT_STEPS else 10 * _AT_REST) * part.mean_move:
        part.false_rests += (part.x - part.previous) * (part.previous - part.before_previous) < 0.0
        return  # a resting or quantised signal says nothing about its noise
    part.false_rests, moves, run = 0, part.moves, part.scale_run
    if moves < _SETTLED_MOVES:
        moves = part.moves = moves + 1
        if moves <= _SEEDING_MOVES:
            towards = math.exp(math.log(0.7 * move / part.scale) / moves) if moves > 1 else 0.0
            part.scale = part.scale * towards if moves > 1 else 0.5 * move
            return
    if move > part.scale:
        part.scale_run = run + 1 if run > 0 else 1
        part.scale *= 1.15 if run >= _SHIFT_STEPS else _SCALE_UP if moves == _SETTLED_MOVES else _SCALE_UP**4
    else:
        part.scale_run = run - 1 if run < 0 else -1
        part.scale *= (
            0.85 if run <= -_FALL_STEPS else _SCALE_DOWN if moves == _SETTLED_MOVES else _SCALE_DOWN**4
        )
