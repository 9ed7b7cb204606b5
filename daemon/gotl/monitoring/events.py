"""Every log event, with its level. Operators rely on these names: see docs/reference/monitoring.md."""

from collections.abc import Iterable
from typing import Protocol, TypeVar

from gotl_protocol.wire.values import LoopId

T = TypeVar("T")

EVENTS = {
    "started": "info",
    "stopped": "info",
    "reloaded": "info",
    "reload_failed": "error",
    "stalled": "warning",
    "link_up": "info",
    "link_down": "warning",
    "summary": "info",
    "totals": "info",
    "more_loops": "info",
    "refused": "error",
    "incident_saved": "info",
    "incident_failed": "warning",
    "internal_error": "error",
    # The sensor's.
    "peer_up": "info",
    "peer_silent": "warning",
    "peer_missing": "warning",
    "session_renewed": "info",
    "run_started": "info",
    "guard_tripped": "warning",
    "policy_changed": "info",
    "app_gone": "info",
    "app_silent": "warning",
    # The receiver's.
    "session_started": "info",
    "loop_live": "info",
    "loop_stale": "warning",
    "loop_stopped": "info",
    "unknown_key": "warning",
    "old_peer": "warning",
    "no_way_back": "warning",
    # With a broker or a recording.
    "broker_up": "info",
    "broker_down": "warning",
    "traces_dropped": "warning",
    "message_refused": "warning",
    "model_on_probation": "info",
    "model_kept": "info",
    "model_rolled_back": "warning",
    "model_store_failed": "error",
}

INCIDENTS = frozenset(("peer_silent", "guard_tripped", "loop_stale"))


class Report(Protocol):
    def __call__(self, event: str, **fields: object) -> None: ...


def detailed(loops: Iterable[tuple[LoopId, T]], most_named: int) -> list[T]:
    """Those that get summaries and series of their own: every numbered loop, and the first few named ones."""
    chosen = []
    for loop, each in loops:
        most_named -= isinstance(loop, str)
        if most_named >= 0 or isinstance(loop, int):
            chosen.append(each)
    return chosen
