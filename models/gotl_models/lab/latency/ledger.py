"""What the daemons promise of named loops, events and commands, held against the lines that they write.

There is no I/O here, and time is an argument. A value tells by itself whether it is whole, and when it was taken.
"""

from collections import Counter, OrderedDict
from typing import Any, NamedTuple

from gotl_models.lab.latency.witness import AGE_MARGIN_MS, value_at

Json = dict[str, Any]

ALARM, SPEED, STOP = "alarm", "cmd/speed", "cmd/stop"
_STEPS_IN_A_STATE = 2
_REMEMBERED_LOOPS = 2**16  # four times what a gateway holds


class Debt(NamedTuple):
    """Something that must come. `kind` is also the name under which it is counted if it never does."""

    kind: str
    loop: str
    number: int = 0


def value_of(step: int, taken_ms: float) -> Json:
    return {"taken_ms": taken_ms, "level": value_at(step + taken_ms), "mode": f"m{step // _STEPS_IN_A_STATE}"}


def _debts(loop: str, step: int) -> list[Debt]:
    if loop == ALARM:
        return [Debt("lost_event", loop, step), Debt("no_receipt", loop, step)]
    if loop == STOP:
        return [Debt("no_receipt", loop, step)]
    if loop == SPEED or step % _STEPS_IN_A_STATE:
        return []
    return [Debt("lost_state", loop, step // _STEPS_IN_A_STATE)]


class Ledger:
    def __init__(self, max_delay_ms: float) -> None:
        self.counts: Counter[str] = Counter()
        self.wrong: Counter[str] = Counter()
        self._max_delay_ms = max_delay_ms
        self._owed: dict[Debt, float] = {}
        """With the time since when."""
        self._last_step: OrderedDict[str, int] = OrderedDict()
        self._stale: set[str] = set()
        self._left_ms: dict[str, float] = {}
        # A stop and its receipt take different ways, so either may be seen first.
        self._stops_heard: set[int] = set()
        self._stops_expired: set[int] = set()
        self._newest_command_ms = -1.0

    def on_write(self, loop: str, step: int, now_ms: float) -> None:
        self._owed.update(dict.fromkeys(_debts(loop, step), now_ms))

    def on_refusal(self, loop: str, step: int, error: str) -> None:
        """A command is rightly refused while its gateway is away. Nothing else here comes near a limit."""
        if loop not in (SPEED, STOP):
            self.wrong[f"refused ({error.replace(loop, 'LOOP')})"] += 1
        self.forgive(loop, step)

    def forgive(self, loop: str, step: int) -> None:
        for debt in _debts(loop, step):
            self._owed.pop(debt, None)

    def on_leave(self, loop: str, last_step: int, now_ms: float) -> None:
        """The loop's app has hung up."""
        self.counts["named_loops"] += 1
        self._left_ms[loop] = now_ms
        if self._last_step.get(loop) != last_step:
            self._owed[Debt("lost_newest", loop, last_step)] = now_ms

    def on_receipt(self, line: Json, now_ms: float) -> None:
        loop, step = line["loop"], line["step"]
        if loop == SPEED:
            return
        if self._owed.pop(Debt("no_receipt", loop, step), None) is None:
            self.wrong["repeated_receipt"] += 1
        elif loop == ALARM:
            self._note(unconfirmed_event=not line["confirmed"])  # neither daemon is restarted
        elif step in self._stops_heard:
            self._stops_heard.remove(step)
            self._note(expired_but_delivered=line.get("reason") == "expired")
        elif line["confirmed"]:
            self._owed[Debt("lost_command", loop, step)] = now_ms
        elif line["reason"] == "expired":
            self._stops_expired.add(step)

    def on_delivery(self, line: Json) -> None:
        loop = line["loop"]
        if "event" in line:
            (self._stale.add if line["event"] == "stale" else self._stale.discard)(loop)
            return
        step, taken_ms, last_step = line["step"], line["value"]["taken_ms"], self._last_step.get(loop, -1)
        age_ms, is_command = line["time_ms"] - taken_ms, loop in (SPEED, STOP)
        self._note(
            corrupt=line["value"] != value_of(step, taken_ms),
            repeated=step == last_step,
            reordered=step < last_step,
            old=age_ms > line["age_ms"] + AGE_MARGIN_MS,
            late_command=is_command and age_ms > self._max_delay_ms + AGE_MARGIN_MS,
            expired_but_delivered=loop == STOP and step in self._stops_expired,
        )
        self._remember(loop, step)
        self.counts["commands" if is_command else "events" if loop == ALARM else "values"] += 1
        if is_command:
            self._newest_command_ms = max(self._newest_command_ms, taken_ms)
        if Debt("no_receipt", loop, step) in self._owed and loop == STOP:
            self._stops_heard.add(step)
        for kind in ("lost_event", "lost_newest", "lost_command"):
            self._owed.pop(Debt(kind, loop, step), None)
        self._owed.pop(Debt("lost_state", loop, step // _STEPS_IN_A_STATE), None)

    def unpaid(self, before_ms: float) -> list[Debt]:
        """What was owed at that time and has not come. A command from after that time is owed too."""
        debts = [debt for debt, since_ms in self._owed.items() if since_ms <= before_ms]
        left = (loop for loop, at_ms in self._left_ms.items() if at_ms <= before_ms)
        debts += [Debt("never_stale", loop) for loop in left if loop not in self._stale]
        return debts + [Debt("no_commands", SPEED)] * (self._newest_command_ms < before_ms)

    def close_books(self, before_ms: float) -> None:
        """Count what is unpaid as wrong, and forget it."""
        self.wrong.update(debt.kind for debt in self.unpaid(before_ms))
        self._owed = {debt: since_ms for debt, since_ms in self._owed.items() if since_ms > before_ms}
        self._left_ms = {loop: at_ms for loop, at_ms in self._left_ms.items() if at_ms > before_ms}

    def _note(self, **checks: bool) -> None:
        self.wrong.update(name for name, failed in checks.items() if failed)

    def _remember(self, loop: str, step: int) -> None:
        self._last_step[loop] = step
        self._last_step.move_to_end(loop)
        if len(self._last_step) > _REMEMBERED_LOOPS:
            self._stale.discard(self._last_step.popitem(last=False)[0])
