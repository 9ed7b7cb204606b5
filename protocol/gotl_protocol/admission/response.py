"""What the far end does with a sample, as the sender sees it in the signal. No model of the plant is needed.

Some steps after a sample was sent, a share of its deviation is still there: all of it while the sample is under
way, and then less as the controller acts. What is beyond that share is news to the controller. One that acts on
its last sample, and not on a prediction, keeps pulling long after.
"""

from dataclasses import dataclass

from gotl_protocol.admission.signal import Component
from gotl_protocol.flat import floats

AGES = 16

# For each age its slot: one each for the first ages, and then one for two.
_OLDEST = 2 * AGES - 9
_SLOTS = tuple(max(age - 1, 0) if age <= 8 else (age + 7) // 2 for age in range(_OLDEST + 1))
_MEMORY = 1 - 1 / 64
_PRIOR_WEIGHT = 0.5  # as of one sample of the usual size
_SETTLING_STEPS = 2.5  # after these, a controller that predicts has done most of its correcting


@dataclass(slots=True)
class Response:
    part: int = 0  # the component that is most in need of a sample
    delay_steps: float = 1.0  # about how many pass before a sample shows in the signal
    pull: float = 0.0  # the late move in a step, as a share of the deviation last sent
    # Sums for a regression of the deviation on the one last sent, by the steps since.
    cross: list[float] = floats(AGES)
    square: list[float] = floats(AGES)


def learn(response: Response, part: Component, age: int) -> None:
    """`age` steps have passed since `part.sent` was taken, and it is thought to have arrived."""
    sent = part.sent - part.x + part.level
    size = sent * sent + part.spread * part.spread + part.level * part.level / 16.0
    if size <= 0.0:
        return
    slot, weight = _SLOTS[age if age < _OLDEST else _OLDEST], sent / size
    response.cross[slot] = _MEMORY * response.cross[slot] + weight * part.level
    response.square[slot] = _MEMORY * response.square[slot] + weight * sent
    if age > response.delay_steps + _SETTLING_STEPS:
        surprise = weight * (part.x - part.previous - response.pull * sent)
        response.pull += (1.0 - _MEMORY) * (1.0 if surprise > 1.0 else -1.0 if surprise < -1.0 else surprise)


def kept(response: Response, age: int) -> float:
    """The share of a sent deviation that is usually left after `age` steps."""
    slot = _SLOTS[age if age < _OLDEST else _OLDEST]
    prior = _PRIOR_WEIGHT if age <= response.delay_steps else 0.0
    return (response.cross[slot] + prior) / (response.square[slot] + _PRIOR_WEIGHT)
