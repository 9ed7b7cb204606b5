"""One loop at the sending end: the shape of its samples, the flat loop that judges them, and its messages."""

import itertools
import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import orjson

from gotl_protocol.admission.guard import DEFAULT_MAX_SILENCE, NEVER, Guard
from gotl_protocol.admission.loop import Loop, forget_far_end
from gotl_protocol.admission.signal import Component, Signal
from gotl_protocol.policies.base import NamedPolicy, Policy, ranks
from gotl_protocol.policies.shadow import Shadow
from gotl_protocol.records.tally import Tally
from gotl_protocol.session.life import GAPS_TO_KNOW, Life
from gotl_protocol.session.outbox import Stream
from gotl_protocol.session.samples import (
    CONTROL,
    EVENT,
    MONITOR,
    NUMBER,
    Settings,
    States,
    states_of,
    tolerance_by_path,
)
from gotl_protocol.window import RING, UNKNOWN, Window
from gotl_protocol.wire.messages import deflated
from gotl_protocol.wire.reader import to_bytes
from gotl_protocol.wire.records import Writer, grid, put_exact
from gotl_protocol.wire.values import NUMBER_TYPES, LoopId, Skeleton, build, fields, matcher

NOBODY = object()

_LEAST_GAP_MS = 600.0
_LONG_AGO = -(2**40)


@dataclass(slots=True)
class Told:
    """What the messages begun in this session add up to at the far end."""

    definition: dict[str, Any] | None = None
    states: States = None
    gap_ms: float = 0.0
    cause: str | None = None
    doubted: bool = True  # it may take the loop for stale, since no message has vouched for it
    owes_word: bool = False  # it was in doubt while a message was under way, which may have come too late
    overdue_ms: float = -math.inf  # when it was last told that the loop's news is held up


@dataclass(slots=True, eq=False, repr=False)
class Source:
    id: LoopId
    stream: Stream
    run: int
    settings: Settings
    index: int = field(init=False)
    policy: Policy = field(init=False)
    policy_name: str = field(init=False)
    policy_error: str = ""
    shadow: Shadow | None = None
    loop: Loop = field(default_factory=lambda: _new_loop(0))
    tally: Tally = field(default_factory=Tally)
    tripped_ms: dict[str, float] = field(default_factory=dict)
    life: Life = field(default_factory=Life)
    regular: Hashable = NOBODY
    """The app whose next sample needs no checks and no message, if only its numbers are new."""
    told: Told = field(default_factory=Told)
    granted: bool = False
    watch_ms: float = math.inf
    behind_ms: float = -math.inf
    """When a sample outside the tolerance last gave way unsent."""
    reply: dict[str, Any] | None = None
    """The answer to a sample that is not yet judged."""
    round: int = -1
    """Counts the calls of `judge` before its newest sample."""
    unsettled_step: int = -1
    """Of a command of which its app has heard nothing bad."""
    # The newest sample.
    step: int = -1
    withdrawn: bool = False
    is_x: bool = False
    skeleton: Skeleton = field(default_factory=list)
    leaves: list[Any] = field(default_factory=list)
    states: States = None
    size_bytes: int = 0
    """Of the longest line since anything but numbers changed."""
    reference: list[float] | None = None
    # What the app has asked for, and what follows from that and the settings.
    asked: dict[str, Any] = field(default_factory=dict)
    goal: str = CONTROL
    periodic: bool = True
    gap_ms: float = 0.0
    """The longest that the far end should have to wait for a sample; zero if there is no such promise."""
    gap_periods_ms: tuple[float, float] = (0.0, 0.0)
    """The periods for which that promise stands."""
    unbound: bool = False
    """Whether only the price can hold its samples back: its policy ranks, and it has no limit, cap or shadow."""
    has_tolerance: bool = False
    integers: list[int] = field(default_factory=list)  # rounded leaves that have only ever been integers
    definition: dict[str, Any] = field(default_factory=dict)
    _fractional: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.index = self.stream.id - 1
        self.policy, self.policy_name = self.settings.policy.make(), self.settings.policy.name
        self.shadow = self.settings.shadow and Shadow(self.settings.shadow)

    def review_gap(self) -> bool:
        """Whether `gap_ms` has changed. It moves in large steps, since each costs a message."""
        guard, before_ms = self.loop.guard, self.gap_ms
        if guard.max_silence == NEVER or self.goal == EVENT or not (guard.enabled and self.periodic):
            self.gap_ms = 0.0
            return before_ms != 0.0
        needed_ms = max(guard.max_silence * self.loop.signal.period_ms, 3000 / guard.max_rate_hz)
        if needed_ms >= before_ms or _LEAST_GAP_MS < before_ms > 4.0 * needed_ms:
            self.gap_ms = float(round(max(1.5 * needed_ms, _LEAST_GAP_MS)))
        most_ms = self.gap_ms / guard.max_silence
        self.gap_periods_ms = (most_ms / 4.0 if self.gap_ms > _LEAST_GAP_MS else -math.inf), most_ms
        return self.gap_ms != before_ms

    def changes_state(self, states: States) -> bool:
        """Whether a sample of the same shape differs in a state that is not ignored."""
        if states == self.states:
            return False
        parts, all_numbers = self.loop.signal.components, itertools.repeat(NUMBER)
        pairs = zip(parts, states or all_numbers, self.states or all_numbers, strict=False)
        return any(new != old and not part.ignored for part, new, old in pairs)

    def has_turned(self, leaves: list[Any]) -> bool:
        """Whether a leaf that was rounded as an integer has a fraction now."""
        return float in map(type, map(leaves.__getitem__, self.integers))

    def set_states(self, states: States) -> None:
        self.states = states
        for i, part in enumerate(self.loop.signal.components):
            part.absent = states is not None and states[i] is not NUMBER

    def set_policy(self, policy: NamedPolicy) -> None:
        self.policy, self.policy_name, self.policy_error = policy.make(), policy.name, ""
        self._fit_window()

    def succeed(self, gone: "Source") -> None:
        """Take the place of a loop whose stream this one has."""
        self.loop, self.told.gap_ms = gone.loop, gone.told.gap_ms
        self.begin_run(self.run)
        loop = self.loop
        loop.replaced = loop.repeats = loop.window.delivered = loop.window.lost = 0

    def begin_run(self, run: int) -> None:
        """As if the loop were new, but for its count of frames: the fates of the old run's are still to come."""
        old = self.loop
        self.run, self.reference, self.skeleton = run, None, []
        self.loop = loop = _new_loop(old.window.next_seq + RING)
        loop.listed, loop.parked, loop.guard = old.listed, old.parked, old.guard
        loop.replaced, loop.repeats = old.replaced, old.repeats
        loop.window.delivered, loop.window.lost = old.window.delivered, old.window.lost

    def reshape(self, is_x: bool, skeleton: Skeleton, leaves: list[Any], commands: bool) -> None:
        """Fit the loop to a sample, to the settings and to what the app has asked for."""
        loop, settings = self.loop, self.settings
        if skeleton != self.skeleton or is_x != self.is_x:
            loop.signal.components, loop.signal.count = [Component() for _ in leaves], len(leaves)
            loop.signal.has_reference, self.reference, self._fractional = False, None, set()
        self.is_x, self.skeleton = is_x, skeleton
        aims = settings.aims._replace(**self.asked)
        self.goal, self.periodic = aims.goal or (CONTROL if is_x else MONITOR), aims.periodic
        loop.monitor, loop.log_priority = self.goal != CONTROL, math.log(aims.priority)
        self.life.gaps_to_watch = (
            math.inf if self.goal == EVENT or not self.periodic else GAPS_TO_KNOW * loop.monitor
        )
        loop.restates = commands or not loop.monitor
        loop.log_bits = settings.codec.log_bits if is_x else 0
        self._fit_guard()
        self._fit_window()
        self._fit_components(
            leaves, 0.0 if self.goal == EVENT or loop.log_bits else aims.tolerance, aims.ignore
        )
        self.set_states(states_of(leaves))
        self.gap_periods_ms = (0.0, 0.0)
        self.unbound = (
            loop.ranked and settings.max_rate_hz == math.inf and not (settings.limits or settings.shadow)
        )
        if self.shadow is not None:
            self.shadow.forget()
        definition = self._define()
        if definition != self.definition:
            self.definition = definition
            forget_far_end(loop)

    def value(self) -> Any:
        return build(self.skeleton, self.leaves)

    def _fit_guard(self) -> None:
        guard, settings = self.loop.guard, self.settings
        guard.enabled, guard.max_rate_hz = settings.guard, settings.max_rate_hz
        guard.max_silence = settings.max_silence or (DEFAULT_MAX_SILENCE if self.loop.restates else NEVER)
        guard.limit_count = len(settings.limits)
        guard.low, guard.high = [low for low, _ in settings.limits], [high for _, high in settings.limits]

    def _fit_window(self) -> None:
        """Only a policy that says yes or no looks back on the loop's frames."""
        window, self.loop.ranked = self.loop.window, ranks(self.policy)
        window.remembers, length = not self.loop.ranked, 0 if self.loop.ranked else RING
        if len(window.fate) != length:
            window.tick, window.fate, window.asked = [_LONG_AGO] * length, [UNKNOWN] * length, [0] * length
            window.sent_ms, window.rtt_ms = [0.0] * length, [0.0] * length

    def _fit_components(self, leaves: list[Any], tolerance: Any, ignore: Any) -> None:
        by_field = bool(ignore) or type(tolerance) not in NUMBER_TYPES
        names = [ignore] if type(ignore) is str else ignore
        is_ignored, tolerance_of = matcher(f"{name}.*" for name in names), tolerance_by_path(tolerance)
        sizes, ignored = [], []
        # One path at a time, since a long key is in each of them.
        for path, _ in fields(build(self.skeleton, leaves)) if by_field else [("", None)] * len(leaves):
            ignored.append(bool(names and is_ignored(path)))
            # A tolerance is in the signal's units, which are not those of a stamp that rides along.
            sizes.append(0.0 if ignored[-1] else tolerance_of(path))
        self.has_tolerance, self.integers = any(sizes), []
        for i, (part, leaf) in enumerate(zip(self.loop.signal.components, leaves, strict=True)):
            part.tolerance, part.ignored = sizes[i], ignored[i]
            part.grain, part.per = grid(sizes[i])
            if type(leaf) is float:
                self._fractional.add(i)
            elif type(leaf) is int and part.grain and not self.is_x and i not in self._fractional:
                part.grain, part.per = max(1.0, part.grain // part.per), 1.0
                self.integers.append(i)

    def _define(self) -> dict[str, Any]:
        """The fields of a `Definition`, less those that have their default."""
        integers = set(self.integers)
        grids = ((part.grain, part.per, i in integers) for i, part in enumerate(self.loop.signal.components))
        runs = (
            [(len(list(run)), *each) for each, run in itertools.groupby(grids)] if self.has_tolerance else []
        )
        optional = {"x": self.is_x, "event": self.goal == EVENT, "grids": runs, "log": self.loop.log_bits}
        optional["form"] = self.skeleton if self.skeleton != [""] else False
        return {"loop": self.id, "run": self.run} | {key: given for key, given in optional.items() if given}


def encode_message(
    told: Told,
    definition: dict[str, Any],
    step: int | None,
    states: States,
    numbers: list[float],
    cause: str | None,
    gap_ms: float = 0.0,
) -> bytes:
    """A message as it differs from what has been `told`, which it brings up to date. Without a step, no sample."""
    head: dict[str, Any] = {}
    if definition is not told.definition:
        head["d"], told.definition, told.states = definition, definition, None
    if step is not None:
        head["s"] = step
    if step is not None and states != told.states:
        all_numbers = itertools.repeat(NUMBER)
        pairs = enumerate(zip(states or all_numbers, told.states or all_numbers, strict=False))
        changes = [(i, new) for i, (new, old) in pairs if new != old]
        head["p"] = [(i, new) for i, new in changes if new is not NUMBER]
        head["n"] = [i for i, new in changes if new is NUMBER]
        told.states = states
    if gap_ms != told.gap_ms:
        head["g"] = told.gap_ms = gap_ms
    head["c"], told.cause, told.doubted = cause, cause, True
    writer = Writer(doubles=[0.0] * len(numbers))
    for number in numbers:
        put_exact(writer, number)
    given = {key: each for key, each in head.items() if each is not None and each != []}
    message = orjson.dumps(given) + b"\n" + to_bytes(writer)
    return deflated(message) if "d" in head else message


def _new_loop(first_seq: int) -> Loop:
    window = Window(remembers=False, tick=[], fate=[], asked=[], sent_ms=[], rtt_ms=[])
    window.next_seq, window.confirmed_seq = first_seq, first_seq - 1
    return Loop(
        guard=Guard(low=[], high=[]), signal=Signal(components=[]), window=window, newer_seq=first_seq
    )
