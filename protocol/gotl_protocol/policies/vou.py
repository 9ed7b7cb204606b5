"""Value of updates (VoU), and zero-wait event triggering, which is VoU with room for one frame in flight.

A sample's value is how far it lies from what the controller will believe without it, averaged over the
fates of the frames in flight. It is sent when that exceeds `level` times the delay that it can expect,
relative to the shortest. Zero-wait leaves the delay out.
"""

from dataclasses import dataclass, field

from gotl_protocol.admission.loop import Loop
from gotl_protocol.admission.signal import MAX_COMPONENTS
from gotl_protocol.control import Controller
from gotl_protocol.decision import Decision
from gotl_protocol.flat import floats, ints
from gotl_protocol.policies.rules import answer
from gotl_protocol.policies.twin import KEPT_FRAMES, Twin, follow, rewind, suppose
from gotl_protocol.window import IN_FLIGHT, RING

_WEIGHED_FRAMES = 3
_RECENT_FRAMES = 100
_LEAST_CHANCE = 0.01
_LONG_GAP_STEPS = 6
_WILL_ARRIVE, _HAS_ARRIVED, _WILL_BE_LOST, _WAS_LOST = range(4)
_FATES = 4


@dataclass(slots=True)
class Outlook:
    """For each of the newest frames in flight, newest first: the chance of each fate, and the value after it."""

    seq: list[int] = ints(_WEIGHED_FRAMES)
    chance: list[float] = floats(_WEIGHED_FRAMES * _FATES)
    value: list[float] = floats(_WEIGHED_FRAMES * _FATES)


@dataclass(slots=True)
class Vou:
    level: list[float] = floats(MAX_COMPONENTS, 1.0)
    in_flight: int = 5
    ack_every_ms: float = 0.0
    counts_delay: bool = field(default=True, init=False)
    twin: Twin = field(default_factory=Twin, init=False)
    outlook: Outlook = field(default_factory=Outlook, init=False)

    def decide(self, loop: Loop, now_ms: float) -> Decision:
        follow(self.twin, loop)
        flying = _find_flying(self, loop)
        admit = False
        if flying < self.in_flight:
            value = _distance(self, loop, self.twin.controller.estimate)
            if self.counts_delay and flying > 0 and self.twin.controller.sample_step >= 0:
                value = _expected_value(self, loop, now_ms, min(flying, _WEIGHED_FRAMES))
            admit = value > 1.0 and (not self.counts_delay or value > _relative_delay(loop))
        return answer(admit, self.ack_every_ms, loop, now_ms)


def vou(controller: Controller) -> Vou:
    rule = Vou()
    rule.twin.controller = controller
    return rule


def zero_wait(controller: Controller) -> Vou:
    rule = vou(controller)
    rule.in_flight, rule.counts_delay = 1, False
    return rule


def _find_flying(rule: Vou, loop: Loop) -> int:
    window, count = loop.window, 0
    oldest = max(rule.twin.fed_seq + 1, window.next_seq - KEPT_FRAMES)
    for seq in range(window.next_seq - 1, oldest - 1, -1):
        if window.fate[seq % RING] == IN_FLIGHT:
            if count < _WEIGHED_FRAMES:
                rule.outlook.seq[count] = seq
            count += 1
    return count


def _distance(rule: Vou, loop: Loop, point: list[float]) -> float:
    """From the sample to `point`, in levels."""
    most = 0.0
    for i in range(loop.signal.count):
        most = max(most, abs(loop.signal.components[i].x - point[i]) / max(rule.level[i], 1e-100))
    return most


def _value(rule: Vou, loop: Loop) -> float:
    """A controller that overrates the deviation makes the sample worth the whole deviation."""
    controller = rule.twin.controller
    believed = 0.0
    for i in range(loop.signal.count):
        believed = max(
            believed, abs(controller.estimate[i] - controller.reference[i]) / max(rule.level[i], 1e-100)
        )
    deviation = _distance(rule, loop, controller.reference)
    return deviation if believed > deviation else _distance(rule, loop, controller.estimate)


def _expected_value(rule: Vou, loop: Loop, now_ms: float, frames: int) -> float:
    outlook = rule.outlook
    without = _value(rule, loop)
    for frame in range(frames):
        _weigh(rule, loop, frame, now_ms - loop.window.sent_ms[outlook.seq[frame] % RING])
    rewind(rule.twin, loop.signal.tick)
    total = 0.0
    for fates in range(1 << 2 * frames):
        chance, value, deciding = 1.0, without, _WILL_BE_LOST
        for frame in range(frames):
            fate = fates >> 2 * frame & 3
            chance *= outlook.chance[frame * _FATES + fate]
            if fate < deciding:  # the newest frame that will arrive, or else the newest that has
                value, deciding = outlook.value[frame * _FATES + fate], fate
        if chance >= _LEAST_CHANCE:
            total += chance * value
    return total


def _weigh(rule: Vou, loop: Loop, frame: int, age_ms: float) -> None:
    window, outlook, at = loop.window, rule.outlook, frame * _FATES
    timed, sooner, sooner_ms = 0, 0, 0.0
    for seq in range(max(0, window.next_seq - _RECENT_FRAMES), window.next_seq):
        delay_ms = window.rtt_ms[seq % RING] / 2
        timed += delay_ms > 0.0
        if 0.0 < delay_ms <= age_ms:
            sooner += 1
            sooner_ms += delay_ms
    in_transit = 1 - sooner / max(timed, 1)
    outlook.chance[at + _WILL_ARRIVE] = in_transit * (1 - window.loss)
    outlook.chance[at + _HAS_ARRIVED] = (1 - in_transit) * (1 - window.loss)
    outlook.chance[at + _WILL_BE_LOST] = in_transit * window.loss
    outlook.chance[at + _WAS_LOST] = (1 - in_transit) * window.loss
    for fate in range(_WILL_BE_LOST):
        if outlook.chance[at + fate] >= _LEAST_CHANCE:
            suppose(
                rule.twin, loop, outlook.seq[frame], age_ms if fate == _WILL_ARRIVE else sooner_ms / sooner
            )
            outlook.value[at + fate] = _value(rule, loop)


def _relative_delay(loop: Loop) -> float:
    """The mean round trip of recent frames that followed a gap like the present one, over the shortest."""
    window = loop.window
    gap = min(loop.signal.tick - loop.sent_tick, _LONG_GAP_STEPS)
    alike, total_ms = 0, 0.0
    for seq in range(max(1, window.next_seq - _RECENT_FRAMES), window.next_seq):
        slot = seq % RING
        if (
            window.rtt_ms[slot] > 0.0
            and min(window.tick[slot] - window.tick[(seq - 1) % RING], _LONG_GAP_STEPS) == gap
        ):
            alike += 1
            total_ms += window.rtt_ms[slot]
    return (total_ms / alike if alike else window.srtt_ms) / max(window.least_rtt_ms, 1e-3)
