"""A link's figures across sessions, since the counts in the status run from the daemon's start."""

from dataclasses import dataclass, field

from gotl.monitoring.health import Reception
from gotl_protocol.session.hub import Claim, Hub
from gotl_protocol.session.session import Session


@dataclass(slots=True)
class _Line:
    session: Session
    earlier: Reception = field(default_factory=Reception)


class History:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._lines: dict[Claim, _Line] = {}

    def follow(self, claim: Claim) -> None:
        """Call it when a loop comes alive, so that no session that delivered anything is missed."""
        holder, line = self._hub.holders.get(claim), self._lines.get(claim)
        if holder is not None and line is None:
            self._lines[claim] = _Line(holder.session)
        elif holder is not None and line is not None and line.session is not holder.session:
            self._lines[claim] = _Line(holder.session, line.earlier.after(line.session))

    def of(self, claim: Claim) -> Reception:
        self.follow(claim)
        line = self._lines.get(claim)
        return line.earlier.after(line.session) if line else Reception()

    def keep(self, claims: set[Claim]) -> None:
        self._lines = {claim: line for claim, line in self._lines.items() if claim in claims}
