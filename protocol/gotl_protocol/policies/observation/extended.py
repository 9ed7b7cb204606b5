"""The paper's state, extended so that one network serves any plant, in any units, on any link.

Values are divided by the signal's own scale and mirrored so that the level is positive. Times are counted
in periods or round trips. Of a vector, the network sees the component that is most in need of a sample.
"""

import math

from gotl_protocol.admission.loop import Loop
from gotl_protocol.admission.signal import Component, Signal, most_urgent
from gotl_protocol.path.path import ASK_EVERY_MS

INPUT_NAMES = (
    # x
    *("level", "previous_level", "level_before_previous", "sent_level", "change_since_sent", "move"),
    # the kind of signal
    *("steps_on_this_side", "spread", "jumpiness", "monitor", "vector"),
    # tags
    *(
        "sent_1_step_ago",
        "sent_2_steps_ago",
        "sent_3_steps_ago",
        "steps_since_sent",
        "steps_since_earlier_sent",
    ),
    *("recent_share", "admitted_share", "round_trips_since_sent", "time_since_asked"),
    # T
    *("periods_per_round_trip", "queueing", "loss", "recent_loss"),
    # the radio's reports
    *("holding", "radio_busy", "contention", "lag", "last_lag", "periods_per_frame"),
    # the fate of the last frame
    *("change_if_lost", "last_lost"),
)
EXTENDED_INPUTS = len(INPUT_NAMES)
SIGNAL_INPUTS = 11

_UNKNOWN_RTT_MS = 15.0
_LARGEST_RATIO = 1e4
_RESTING_SCALE = 0.04
_SQUASHED_TO_4 = math.expm1(4.0)


def observe_extended(loop: Loop, now_ms: float, inputs: list[float]) -> float:
    """Fill `inputs`, and return how many scales the signal has moved since the last sample sent."""
    part = loop.signal.components[most_urgent(loop.signal, loop.monitor) if loop.signal.count > 1 else 0]
    per_scale = unit_of(part)
    change = observe_signal(loop, part, per_scale, inputs)
    observe_link(loop, part, per_scale, now_ms, inputs)
    return change


def unit_of(part: Component) -> float:
    """What a value is multiplied by to count it in scales."""
    # For a signal that mostly rests, a usual move is news, so the scale is cut towards the mean over all steps.
    scale = part.scale
    if part.mean_move < scale:
        scale = max(part.mean_move, scale * _RESTING_SCALE)
    return 1.0 / scale if scale > 0.0 else 0.0


def observe_signal(loop: Loop, part: Component, per_scale: float, inputs: list[float]) -> float:
    x, sent, previous, monitor = part.x, part.sent, part.previous, loop.monitor
    change = abs(x - sent) * per_scale
    # A monitor has no set point: what counts is the distance from the receiver's last value.
    origin = sent if monitor else x - part.level
    mirror = per_scale if x >= origin else -per_scale
    inputs[4] = math.log1p(change if change < _LARGEST_RATIO else _LARGEST_RATIO) - 1.5
    inputs[0] = inputs[4] if monitor else squash((x - origin) * mirror) - 1.5
    inputs[1] = squash((previous - origin) * mirror) * 0.5
    inputs[2] = squash((part.before_previous - origin) * mirror) * 0.5
    inputs[3] = 0.0 if monitor else squash((sent - origin) * mirror) * 0.5
    inputs[5] = squash((x - previous) * mirror) * 0.5

    # The constants only bring each input near the range -1 to 1.
    run, spread, jumpiness = abs(part.side_run), part.spread * per_scale, part.mean_move * per_scale
    inputs[6] = (run if run < 32 else 32) / 12 - 0.5
    inputs[7] = (math.log1p(spread) if spread < _SQUASHED_TO_4 else 4.0) - 1.5
    inputs[8] = (math.log1p(jumpiness) if jumpiness < _SQUASHED_TO_4 else 4.0) - 1.2
    inputs[9] = 1.0 if monitor else 0.0
    inputs[10] = 1.0 if loop.signal.count > 1 else 0.0
    return change


def observe_link(loop: Loop, part: Component, per_scale: float, now_ms: float, inputs: list[float]) -> None:
    """Call `observe_signal` first."""
    signal, window = loop.signal, loop.window
    rtt_ms = window.least_rtt_ms if window.least_rtt_ms > 0.0 else _UNKNOWN_RTT_MS
    inputs[11] = float(loop.sent_history >> 1 & 1)
    inputs[12] = float(loop.sent_history >> 2 & 1)
    inputs[13] = float(loop.sent_history >> 3 & 1)
    inputs[14] = min(signal.tick - loop.sent_tick, 20) * 0.15 - 0.75
    inputs[15] = min(signal.tick - loop.earlier_sent_tick, 20) * 0.15 - 1.5
    inputs[16] = loop.recent_share * 4 - 1
    inputs[17] = math.sqrt(loop.admitted_share) * 4 - 2
    inputs[18] = min((now_ms - loop.sent_ms) / rtt_ms, 3.0) - 2.0
    inputs[19] = min((now_ms - window.last_ask_ms) / ASK_EVERY_MS, 1.0) * 2 - 1

    inputs[20] = _in_periods(rtt_ms, signal)
    inputs[21] = min(max(window.srtt_ms / rtt_ms - 1, 0.0), 3.0) - 0.5
    inputs[22] = math.sqrt(window.loss) * 5 - 1.5
    inputs[23] = (window.recent_loss - window.loss) * 5

    # A link that makes no reports leaves these at zero.
    inputs[24] = window.hold - 1.0
    inputs[25] = 1.0 * loop.radio_busy
    inputs[26] = (math.sqrt(window.contention) * 3 - 1.5) * window.hold
    inputs[27] = (window.lag * 2 - 1.5) * window.hold
    inputs[28] = window.excess
    timed = window.least_service_ms < math.inf
    inputs[29] = _in_periods(window.least_service_ms, signal) if timed else 0.0

    confirmed = window.confirmed_tick >= loop.sent_tick
    inputs[30] = inputs[4] if confirmed else squash(abs(part.x - part.earlier_sent) * per_scale) - 1.5
    inputs[31] = 1.0 * window.last_lost


def _in_periods(time_ms: float, signal: Signal) -> float:
    return math.log(0.2 + min(time_ms / max(signal.period_ms, 1e-3), 20.0))


def squash(ratio: float) -> float:
    if ratio >= 0.0:
        return math.log1p(ratio if ratio < _LARGEST_RATIO else _LARGEST_RATIO)
    return -math.log1p(_LARGEST_RATIO if ratio < -_LARGEST_RATIO else -ratio)
