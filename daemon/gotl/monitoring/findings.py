"""The problems and notes of many loops or gateways, with one line for all that have the same."""

from collections import Counter
from typing import Any

_NAMED = 3


class Findings:
    def __init__(self, noun: str) -> None:
        self._noun = noun
        self._counts: Counter[str] = Counter()
        self._names: dict[str, list[str]] = {}

    def add(self, text: str, name: str) -> None:
        self._counts[text] += 1
        if self._counts[text] <= _NAMED:
            self._names.setdefault(text, []).append(name)

    def lines(self) -> list[str]:
        """The most widespread first."""
        return [
            f"{self._listed(self._names[text], count)}: {text}" for text, count in self._counts.most_common()
        ]

    def _listed(self, names: list[str], count: int) -> str:
        more = f" and {count - _NAMED:,} more" if count > _NAMED else ""
        return f"{self._noun}{'s' * (count > 1)} {', '.join(names)}{more}"


class Census:
    """What the status says of all loops together. It sees each once, so that none need be kept."""

    def __init__(self) -> None:
        self.findings = {"problems": Findings("loop"), "notes": Findings("loop")}
        self.states: Counter[str] = Counter()
        self.beyond_tolerance = 0

    def add(self, loop: dict[str, Any]) -> None:
        self.states[loop.get("cause") or loop["state"]] += 1
        self.beyond_tolerance += loop.get("within_tolerance") is False
        for kind, findings in self.findings.items():
            for text in loop[kind]:
                findings.add(
                    text, f"{loop['loop']} of {loop['from']}" if "from" in loop else str(loop["loop"])
                )
