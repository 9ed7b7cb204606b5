"""What the endpoints need from the program that runs them."""

from collections.abc import Callable
from typing import Protocol

RandomBytes = Callable[[int], bytes]
"""Must be fit for keys."""


class Report(Protocol):
    """Told of each change of state. The events are those of docs/monitoring.md."""

    def __call__(self, event: str, **fields: object) -> None: ...
