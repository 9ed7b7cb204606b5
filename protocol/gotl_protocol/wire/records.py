"""A sample as a record of bits in a frame: which loop, its step and age, and its numbers.

Writing is flat state, so that the simulator's frames have the daemon's sizes. Compiled, `Writer.word`
overflows and only the count of bits is of use. `gotl_protocol.wire.reader` reads what this writes.
"""

import math
from dataclasses import dataclass

from gotl_protocol.admission.loop import Loop
from gotl_protocol.admission.signal import Component
from gotl_protocol.codecs.log import level_of, value_of
from gotl_protocol.flat import floats

TICKS_PER_MS = 4
STEP_BITS = (4, 8, 16, 48)
MAX_DOUBLES = 160
MAX_LEVEL = 2.0**44  # of a rounded number; a larger one goes exactly
WHOLE, DECIMAL, SINGLE = range(3)
DECIMAL_PLACES = 22  # ten to a higher power is not an exact float

_DECIMAL_DIGITS = 9
_GRAIN_TOLERANCES = 1.8


@dataclass(slots=True)
class Writer:
    word: int = 0
    bits: int = 0
    # Full floats go after the bits, where one call packs them all.
    double_count: int = 0
    doubles: list[float] = floats(MAX_DOUBLES)
    # Of the previous record, which the next one may share.
    index: int = -1
    step_bits: int = 0
    low_step: int = 0
    age_ticks: int = -1


def clear(writer: Writer) -> None:
    writer.word = writer.bits = writer.double_count = writer.step_bits = 0
    writer.index = writer.age_ticks = -1


def size_bits(writer: Writer) -> int:
    return writer.bits + 64 * writer.double_count


def write_record(writer: Writer, loop: Loop, index: int, now_ms: float) -> None:
    """Records go in rising order of `index`. Each component's `pending` becomes what it will arrive as."""
    signal = loop.signal
    _put_gamma(writer, index - writer.index)
    writer.index = index
    age_ticks = int(max(now_ms - signal.sample_ms, 0.0) * TICKS_PER_MS + 0.5)
    ahead = signal.step - loop.least_step if loop.least_step >= 0 else 1 << 47
    span = 1 << writer.step_bits
    if age_ticks == writer.age_ticks and ahead < span and signal.step % span == writer.low_step:
        _put(writer, 1, 1)
    else:
        kind = 0 if ahead < 1 << 4 else 1 if ahead < 1 << 8 else 2 if ahead < 1 << 16 else 3
        writer.step_bits, writer.age_ticks = STEP_BITS[kind], age_ticks
        writer.low_step = signal.step % (1 << writer.step_bits)
        _put(writer, kind << writer.step_bits | writer.low_step, 3 + writer.step_bits)
        _put_gamma(writer, age_ticks + 1)
    for i in range(signal.count):
        part = signal.components[i]
        if part.absent:
            continue
        if loop.log_bits > 0:
            level = level_of(part.number, loop.log_bits)
            part.pending = value_of(level, loop.log_bits)
            _put(writer, level % (1 << loop.log_bits), loop.log_bits)
            continue
        # A component that is within its tolerance stays as it is, and costs one bit.
        settled = signal.count > 1 and part.least == part.most
        if settled and abs(part.number - part.least) <= part.tolerance and not _is_minus_zero(part.number):
            part.pending = part.least
            _put(writer, 0, 1)
            continue
        if signal.count > 1:
            _put(writer, 1, 1)
        part.pending = rounded(part, part.number)
        if part.grain == 0.0 or not _put_level(writer, part):
            put_exact(writer, part.pending)


def grid(tolerance: float) -> tuple[float, float]:
    """A component's `grain` and `per`: two digits, and a little under twice the tolerance against flapping."""
    if not 1e-18 < tolerance < 1e18:
        return 0.0, 1.0
    per = 10.0 ** max(0, 1 - math.floor(math.log10(_GRAIN_TOLERANCES * tolerance)))
    return float(math.floor(_GRAIN_TOLERANCES * tolerance * per)), per


def rounded(part: Component, number: float) -> float:
    """The nearest number on the component's grid, if it has one."""
    if part.grain == 0.0 or abs(number) * part.per >= MAX_LEVEL * part.grain:
        return number
    return level_on(number, part.grain, part.per) * part.grain / part.per


def level_on(number: float, grain: float, per: float) -> int:
    return math.floor(number * per / grain + 0.5)


def put_exact(writer: Writer, number: float) -> None:
    """An integer, a short decimal and a float32 are spared the eight bytes."""
    if isinstance(number, int):
        _put(writer, 4 | WHOLE, 3)
        _put_signed(writer, int(number))
        return
    size = abs(number)
    places = _DECIMAL_DIGITS - 1 - math.floor(math.log10(size)) if size > 0.0 else 0
    if 0 <= places <= DECIMAL_PLACES and not _is_minus_zero(number):
        digits = math.floor(number * 10.0**places + 0.5)
        if digits / 10.0**places == number:
            while places > 0 and digits % 10 == 0:
                digits, places = digits // 10, places - 1
            _put(writer, 4 | DECIMAL, 3)
            _put_rice(writer, places)
            _put_signed(writer, digits)
            return
    fraction, exponent = math.frexp(size)
    if size > 0.0 and -128 <= exponent < 128 and (fraction * 2.0**24) % 1.0 == 0.0:
        head = (4 | SINGLE) << 9 | int(number < 0.0) << 8 | exponent + 128
        _put(writer, head << 23 | int(fraction * 2.0**24) - (1 << 23), 35)
        return
    _put(writer, 0, 1)
    if writer.double_count < len(writer.doubles):
        writer.doubles[writer.double_count] = number
    writer.double_count += 1


def _put_level(writer: Writer, part: Component) -> bool:
    """Just enough low bits of the level to tell it from any other that is as near what the far end holds."""
    reach = MAX_LEVEL * part.grain / part.per
    if max(abs(part.least), abs(part.most), abs(part.number)) >= reach:
        _put_rice(writer, 0)
        return False
    level = level_on(part.number, part.grain, part.per)
    above = level - level_on(part.least, part.grain, part.per)
    below = level_on(part.most, part.grain, part.per) - level
    width = 1 + _bit_length(max(above, below - 1, 0))
    _put_rice(writer, width)
    _put(writer, level % (1 << width), width)
    return True


def _put(writer: Writer, value: int, bits: int) -> None:
    writer.word = writer.word << bits | value
    writer.bits += bits


def _put_gamma(writer: Writer, value: int) -> None:
    """Elias's code of a positive number: its bits, after one zero fewer than there are of them."""
    _put(writer, value, 2 * _bit_length(value) - 1)


def _put_rice(writer: Writer, value: int) -> None:
    """A quarter of the number in zeros, a one, and its two low bits."""
    _put(writer, 4 | value & 3, 3 + (value >> 2))


def _put_signed(writer: Writer, value: int) -> None:
    width = _bit_length(abs(value))
    _put_rice(writer, width)
    if width > 0:
        # The top bit is always set, so the sign takes its place.
        _put(writer, abs(value) - (1 << width - 1) * int(value > 0), width)


def _bit_length(value: int) -> int:
    bits = 0
    while value >> bits > 255:
        bits += 8
    while value >> bits:
        bits += 1
    return bits


def _is_minus_zero(number: float) -> bool:
    return number == 0.0 and math.copysign(1.0, number) < 0.0
