"""The outcome of one check."""

from typing import NamedTuple

OK, WARNING, FAIL = "ok", "warning", "FAIL"


class Finding(NamedTuple):
    level: str
    subject: str
    text: str
    """Unless all is well, the cause and then the remedy."""
