"""The inputs of a network that ranks: those of `extended`, and what the controller cannot know yet.

On a contention radio the network sees the load, and all inputs are filled. On any other link the path's price
stands for the load, so most inputs stay zero and the network gives only a worth.
"""

import math

from gotl_protocol.admission.loop import Loop, delay_steps
from gotl_protocol.admission.response import kept
from gotl_protocol.policies.observation import extended
from gotl_protocol.policies.observation.extended import observe_link, observe_signal, squash, unit_of

INPUT_NAMES = (
    *extended.INPUT_NAMES,
    *("surprise", "surprise_if_lost", "kept", "pull", "age", "delay", "at_risk"),
)
RANKED_INPUTS = len(INPUT_NAMES)
PACED_INPUTS = (*range(extended.SIGNAL_INPUTS), *range(extended.EXTENDED_INPUTS, RANKED_INPUTS))
"""Those that are filled on every link."""


def observe_ranked(loop: Loop, now_ms: float, inputs: list[float]) -> float:
    """Fill `inputs`, which start as zeros. Return the move since the last sample sent, in scales."""
    signal, window, response = loop.signal, loop.window, loop.response
    part = signal.components[response.part]
    per_scale = unit_of(part)
    change = observe_signal(loop, part, per_scale, inputs)
    if window.contended:
        observe_link(loop, part, per_scale, now_ms, inputs)
    delay, age = delay_steps(loop), signal.tick - loop.sent_tick
    share, earlier_share, origin = 1.0, 1.0, part.x - part.level
    if not loop.monitor:
        share = kept(response, age, delay)
        earlier_share = kept(response, signal.tick - loop.earlier_sent_tick, delay)
    if_lost = squash(abs(part.level - earlier_share * (part.earlier_sent - origin)) * per_scale) - 1.5
    surprise = squash(abs(part.level - share * (part.sent - origin)) * per_scale) - 1.5
    inputs[32] = if_lost if window.last_lost else surprise
    # How much more news there would be if the last send failed, by the chance of that.
    risk = 0.0 if window.confirmed_tick >= loop.sent_tick else math.sqrt(window.loss) * 2
    inputs[33] = risk * (if_lost - inputs[32])
    inputs[34] = max(-2.0, min(share, 2.0))
    inputs[35] = max(-2.0, min(response.pull * 6, 2.0))
    inputs[36] = math.log(max(1, min(age, 40))) - 1.0
    inputs[37] = math.log(min(delay, 40.0)) - 0.7
    inputs[38] = risk
    return change
