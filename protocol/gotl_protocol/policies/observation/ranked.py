"""The inputs of a network that ranks: those of `extended`, and what the controller cannot know yet.

On a contention radio the network sees the load, and all inputs are filled. On any other link the path's price
stands for the load, so most inputs stay zero and the network gives only a worth.
"""

import math

from gotl_protocol.admission.loop import Loop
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
    delay, age, origin = response.delay_steps, signal.tick - loop.sent_tick, part.x - part.level
    if loop.monitor:
        inputs[32], inputs[34] = inputs[4], 1.0
    else:
        share = kept(response, age)
        inputs[32] = squash(abs(part.level - share * (part.sent - origin)) * per_scale) - 1.5
        inputs[34] = share if abs(share) < 2.0 else math.copysign(2.0, share)
    risk = 0.0 if window.confirmed_tick >= loop.sent_tick else math.sqrt(window.loss) * 2.0
    if risk > 0.0 or window.last_lost:
        earlier_share = 1.0 if loop.monitor else kept(response, signal.tick - loop.earlier_sent_tick)
        if_lost = squash(abs(part.level - earlier_share * (part.earlier_sent - origin)) * per_scale) - 1.5
        if window.last_lost:
            inputs[32] = if_lost
        # How much more news there would be if the last send failed, by the chance of that.
        inputs[33] = risk * (if_lost - inputs[32])
    pull = response.pull * 6.0
    inputs[35] = pull if abs(pull) < 2.0 else math.copysign(2.0, pull)
    inputs[36] = math.log1p(39.0 if age > 40 else age - 1.0) - 1.0 if age > 1 else -1.0
    inputs[37] = math.log1p(delay - 1.0 if delay < 40.0 else 39.0) - 0.7
    inputs[38] = risk
    return change
