"""What a sample and a frame are worth under a budget, where bytes that are not spent now can be spent later."""

import math

from gotl_protocol.admission.loop import ADMITTED, TOLERANCE_WORTH, Loop, has_come_to_rest
from gotl_protocol.admission.signal import Signal
from gotl_protocol.path.path import Path
from gotl_protocol.wire.sizes import FRAME_BYTES

_USUAL_SAMPLES = 2048  # enough to take in calm times and bursts alike
_WILDEST_MOVES = 200.0  # so that one wild reading does not make every later error look small
_RECORD_BITS = 40  # of a usual one, which the price is for
_HEADER_SHARE = 0.75  # under one, since what waits loses only part of its worth
_FAR_ABOVE = 6.0  # from here on a worth pays for a frame and its report many times over


def counts_moves(path: Path, loop: Loop) -> bool:
    """Whether `monitor_worth` takes the model's place."""
    return path.budget.bytes_per_ms < math.inf and loop.ranked and not (loop.restates or path.contended)


def monitor_worth(signal: Signal) -> float:
    """The worth of the newest sample, if each exact component had its usual move as a tolerance.

    Call it for every sample. The model's unit follows the signal within seconds, which makes an error look
    smallest in a burst, where it is largest. This unit hardly moves.
    """
    total, count = 0.0, 0
    for i in range(signal.count):
        part = signal.components[i]
        if part.absent or part.ignored or signal.tick == 0:
            continue
        move = min(abs(part.x - part.previous), _WILDEST_MOVES * (part.scale + part.usual_move))
        part.usual_samples += part.usual_samples < _USUAL_SAMPLES
        part.usual_move += (move - part.usual_move) / part.usual_samples
        error = abs(part.x - part.sent)
        if error > part.tolerance:
            unit = part.tolerance if part.tolerance > 0.0 else part.usual_move
            total += (error / unit) ** 2 if unit > 1e-9 * error else 1e18
            count += 1
    return TOLERANCE_WORTH + math.log(total / count) if total > 1e-18 else 0.0


def pays_for_frame(path: Path, loops: list[Loop], ready: list[int], count: int, now_ms: float) -> bool:
    """Whether the first `count` of `ready` are together so far above the price that they are worth a header.

    The price is that of a record alone, so the frame that one loop pays for takes the others' small news along.
    """
    # The header counts in by degrees, since the lowest price refuses nothing.
    lacking = _HEADER_SHARE * 8 * (FRAME_BYTES + path.overhead_bytes) * (1.0 - math.exp(-path.price))
    waiting = False
    for at in range(count):
        loop = loops[ready[at]]
        if loop.waiting:
            waiting = True
            if loop.worth >= ADMITTED or has_come_to_rest(loop, now_ms):
                return True
            lacking -= _RECORD_BITS * (math.exp(max(0.0, min(loop.worth - path.price, _FAR_ABOVE))) - 1)
            if lacking <= 0.0:
                return True
    return not waiting


def is_worth_a_report(path: Path, loop: Loop) -> bool:
    """Reports are rare under a budget, but the loss of a jump must not wait for one."""
    return loop.monitor and _FAR_ABOVE < path.price + _FAR_ABOVE < loop.worth < ADMITTED
