"""Plain admission rules.

They are flat state, so the simulator compiles them. `ack_every_ms` is the least time between requests for
an ACK; zero asks on every frame. A `level` is in the signal's units, one for each component.
"""

from dataclasses import dataclass, field

from gotl_protocol.admission.loop import Loop
from gotl_protocol.admission.signal import MAX_COMPONENTS, Component
from gotl_protocol.decision import POLICY, Decision
from gotl_protocol.flat import floats
from gotl_protocol.path.path import ASK_EVERY_MS
from gotl_protocol.rng import Rng, uniform

_REDRAW_STEPS = 100


@dataclass(slots=True)
class SendAll:
    ack_every_ms: float = 0.0

    def decide(self, loop: Loop, now_ms: float) -> Decision:
        return answer(True, self.ack_every_ms, loop, now_ms)


@dataclass(slots=True)
class Random:
    """Admits with probability `share`; if that is zero, with one redrawn every 100 steps, as the paper does."""

    share: float = 0.0
    ack_every_ms: float = 0.0
    drawn: float = field(default=0.0, init=False)
    rng: Rng = field(default_factory=Rng, init=False)

    def decide(self, loop: Loop, now_ms: float) -> Decision:
        if loop.signal.tick % _REDRAW_STEPS == 0 or self.drawn == 0.0:
            self.drawn = self.share if self.share > 0.0 else 0.01 + 0.98 * uniform(self.rng)
        return answer(uniform(self.rng) < self.drawn, self.ack_every_ms, loop, now_ms)


@dataclass(slots=True)
class FixedRate:
    """Admits one sample in `every`, which need not be a whole number."""

    every: float = 4.0
    ack_every_ms: float = ASK_EVERY_MS
    owed: float = field(default=0.0, init=False)

    def decide(self, loop: Loop, now_ms: float) -> Decision:
        self.owed += 1.0
        due = self.owed >= self.every
        if due:
            self.owed -= max(self.every, 1.0)
        return answer(due, self.ack_every_ms, loop, now_ms)


@dataclass(slots=True)
class Deadband:
    """Admits a value over `level` from the last one sent, `gap` steps apart or more, and one each `heartbeat`."""

    level: list[float] = floats(MAX_COMPONENTS, 1.0)
    gap: int = 1
    heartbeat: int = 20
    ack_every_ms: float = ASK_EVERY_MS

    def decide(self, loop: Loop, now_ms: float) -> Decision:
        silence = loop.signal.tick - loop.admitted_tick
        moved = False
        for i in range(loop.signal.count):
            part = loop.signal.components[i]
            moved = moved or _is_beyond(part, part.sent, self.level, i)
        admit = (moved and silence >= self.gap) or silence >= self.heartbeat
        return answer(admit, self.ack_every_ms, loop, now_ms)


@dataclass(slots=True)
class Threshold:
    """Admits a value over `level` from the reference, `gap` steps apart or more."""

    level: list[float] = floats(MAX_COMPONENTS, 1.0)
    gap: int = 2
    ack_every_ms: float = ASK_EVERY_MS

    def decide(self, loop: Loop, now_ms: float) -> Decision:
        far = False
        for i in range(loop.signal.count):
            part = loop.signal.components[i]
            far = far or _is_beyond(part, part.reference, self.level, i)
        admit = far and loop.signal.tick - loop.admitted_tick >= self.gap
        return answer(admit, self.ack_every_ms, loop, now_ms)


def _is_beyond(part: Component, origin: float, levels: list[float], i: int) -> bool:
    """The last level stands for any further components."""
    return not (part.absent or part.ignored) and abs(part.x - origin) > levels[min(i, MAX_COMPONENTS - 1)]


def answer(admit: bool, ack_every_ms: float, loop: Loop, now_ms: float) -> Decision:
    return Decision(admit, now_ms - loop.window.last_ask_ms >= ack_every_ms, 0.0, POLICY, 0.0)
