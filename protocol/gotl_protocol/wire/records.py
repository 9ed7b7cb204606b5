"""A sample as a record of bits in a frame: which loop, its step and age, and its numbers.

Writing is flat state, so that the simulator's frames have the daemon's sizes. Compiled, `Writer.word`
overflows and only the count of bits is of use. `gotl_protocol.wire.reader` reads what this writes.
"""

import math
from dataclasses import dataclass

from gotl_protocol.admission.loop import Loop
from gotl_protocol.admission.signal import Component
from gotl_protocol.codecs.log import level_of, value_of
from gotl_protocol.flat import bit_length, floats

QUARTERS_PER_MS = 4
STEP_BITS = (4, 8, 16, 48)
MAX_DOUBLES = 160
MAX_LEVEL = 2.0**44  # of a rounded number; a larger one goes exactly
WHOLE, DECIMAL, SINGLE = range(3)
DECIMAL_PLACES = 22  # ten to a higher power is not an exact float

_SPLITTER = 2.0**29 + 1  # Veltkamp's, which rounds a float to the 24 bits of a float32
_POWERS = tuple(10.0**places for places in range(DECIMAL_PLACES + 1))
_WHOLE_POWERS = tuple(10**places for places in range(9))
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
    age_quarters: int = -1
    # What those came from. Samples that were written together have the same.
    sample_ms: float = math.inf
    step: int = 0
    least_step: int = 0


def clear(writer: Writer) -> None:
    writer.word = writer.bits = writer.double_count = writer.step_bits = 0
    writer.index = writer.age_quarters = -1
    writer.sample_ms = math.inf


def size_bits(writer: Writer) -> int:
    return writer.bits + 64 * writer.double_count


def cut_back(writer: Writer, bits: int, to_size_bits: int) -> None:
    """Undo what was written since `writer.bits` and `size_bits` were these."""
    writer.word >>= writer.bits - bits
    writer.bits, writer.double_count = bits, (to_size_bits - bits) // 64


def write_record(writer: Writer, loop: Loop, index: int, now_ms: float) -> None:
    """Records go in rising order of `index`. Each component's `pending` becomes what it will arrive as."""
    signal = loop.signal
    if (
        index == writer.index + 1
        and signal.sample_ms == writer.sample_ms
        and signal.step == writer.step
        and loop.least_step == writer.least_step
    ):
        writer.word = writer.word << 2 | 3  # the next loop, and "as before"
        writer.bits += 2
    else:
        _put_head(writer, loop, index - writer.index, now_ms)
    writer.index = index
    if signal.count == 1 and loop.log_bits == 0:
        part = signal.components[0]
        if part.absent:
            return
        if part.grain == 0.0:
            part.pending = part.number
            put_exact(writer, part.number)
        else:
            _put_rounded(writer, part)
    else:
        _put_components(writer, loop)


def _put_head(writer: Writer, loop: Loop, rise: int, now_ms: float) -> None:
    step, sample_ms = loop.signal.step, loop.signal.sample_ms
    writer.sample_ms, writer.step, writer.least_step = sample_ms, step, loop.least_step
    age_quarters = int((now_ms - sample_ms) * QUARTERS_PER_MS + 0.5) if now_ms > sample_ms else 0
    ahead = step - loop.least_step if loop.least_step >= 0 else 1 << 47
    span = 1 << writer.step_bits
    if age_quarters == writer.age_quarters and ahead < span and step % span == writer.low_step:
        _put(writer, 2 * rise + 1, 2 * bit_length(rise))  # its gamma code, and "as before"
        return
    kind = 0 if ahead < 1 << 4 else 1 if ahead < 1 << 8 else 2 if ahead < 1 << 16 else 3
    writer.step_bits, writer.age_quarters = STEP_BITS[kind], age_quarters
    writer.low_step = step % (1 << writer.step_bits)
    _put_gamma(writer, rise)
    _put(writer, kind << writer.step_bits | writer.low_step, 3 + writer.step_bits)
    _put_gamma(writer, age_quarters + 1)


def _put_components(writer: Writer, loop: Loop) -> None:
    components, log_bits = loop.signal.components, loop.log_bits
    for i in range(loop.signal.count):
        part = components[i]
        if part.absent:
            continue
        number, least = part.number, part.least
        if log_bits > 0:
            level = level_of(number, log_bits)
            part.pending = value_of(level, log_bits)
            _put(writer, level % (1 << log_bits), log_bits)
            continue
        near = abs(number - least) <= part.tolerance if part.tolerance > 0.0 else number == least
        writer.bits += 1
        if near and least == part.most and (number != 0.0 or not _is_minus_zero(number)):
            # A component that is within its tolerance stays as it is, and costs one bit.
            part.pending = least
            writer.word <<= 1
            continue
        writer.word = writer.word << 1 | 1
        if part.grain == 0.0:
            part.pending = number
            put_exact(writer, number)
        else:
            _put_rounded(writer, part)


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
    fraction, exponent = math.frexp(number)
    # Enough for nine digits or ten: 1233 / 4096 is the logarithm of two.
    places = 8 - ((exponent - 1) * 1233 >> 12)
    if places >= 0 and places <= DECIMAL_PLACES:
        power = _POWERS[places]
        digits = math.floor(number * power + 0.5)
        if digits / power == number and not _is_minus_zero(number):
            _put_decimal(writer, digits, places)
            return
    split = fraction * _SPLITTER
    if split - (split - fraction) == fraction and number != 0.0 and -128 <= exponent < 128:
        head = (4 | SINGLE) << 9 | int(number < 0.0) << 8 | exponent + 128
        _put(writer, head << 23 | int(abs(fraction) * 2.0**24) - (1 << 23), 35)
        return
    writer.word <<= 1
    writer.bits += 1
    count = writer.double_count
    if count < len(writer.doubles):
        writer.doubles[count] = number
    writer.double_count = count + 1


def _put_decimal(writer: Writer, digits: int, places: int) -> None:
    for zeros in (8, 4, 2, 1):
        if places >= zeros and digits % _WHOLE_POWERS[zeros] == 0:
            digits, places = digits // _WHOLE_POWERS[zeros], places - zeros
    # The form, and the places in Rice's code.
    _put(writer, (4 | DECIMAL) << 3 + (places >> 2) | 4 | places & 3, 6 + (places >> 2))
    _put_signed(writer, digits)


def _put_rounded(writer: Writer, part: Component) -> None:
    """Just enough low bits of the level to tell it from any other that is as near what the far end holds."""
    grain, per = part.grain, part.per
    reach = MAX_LEVEL * grain / per
    if not (-reach < part.least and part.most < reach and -reach < part.number < reach):
        part.pending = rounded(part, part.number)
        _put_sized(writer, 0, 0)
        put_exact(writer, part.pending)
        return
    level, least = level_on(part.number, grain, per), level_on(part.least, grain, per)
    most = least if part.most == part.least else level_on(part.most, grain, per)
    part.pending = level * grain / per
    width = 1 + bit_length(level - least if level - least >= most - level else most - level - 1)
    _put_sized(writer, level % (1 << width), width)


def _put(writer: Writer, value: int, bits: int) -> None:
    writer.word = writer.word << bits | value
    writer.bits += bits


def _put_gamma(writer: Writer, value: int) -> None:
    """Elias's code of a positive number: its bits, after one zero fewer than there are of them."""
    _put(writer, value, 2 * bit_length(value) - 1)


def _put_sized(writer: Writer, value: int, width: int) -> None:
    """The width in Rice's code, which is a quarter of it in zeros, a one and its two low bits; then the value."""
    bits = 3 + (width >> 2) + width
    writer.word = writer.word << bits | (4 | width & 3) << width | value
    writer.bits += bits


def _put_signed(writer: Writer, value: int) -> None:
    width = bit_length(abs(value))
    # The top bit is always set, so the sign takes its place.
    _put_sized(writer, value - (1 << width - 1) if value > 0 else -value, width)


def _is_minus_zero(number: float) -> bool:
    return number == 0.0 and math.copysign(1.0, number) < 0.0
