"""Numbers and users' text, as cells of a table on a terminal."""

from collections.abc import Iterator, Mapping, Sequence
from unicodedata import combining, east_asian_width


def printable(text: str) -> str:
    """With escapes for whatever a terminal would obey or hide."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if combining(each) else 2 if east_asian_width(each) in "WF" else 1 for each in text)


def clipped(text: str, most: int, keep_end: bool = False) -> str:
    if width(text) <= most:
        return text
    text = text[-most:] if keep_end else text[:most]
    while text and width(text) >= most:
        text = text[1:] if keep_end else text[:-1]
    return "~" + text if keep_end else text + "~"


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    # Padded by hand: rich takes a second over a thousand rows, and cuts cells to the terminal's width.
    widths = [max(map(width, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(
            cell + " " * (most - width(cell)) for cell, most in zip(row, widths, strict=True)
        ).rstrip()


def duration(ms: float) -> str:
    for limit_ms, unit_ms, unit in ((1000, 1, "ms"), (120e3, 1000, "s"), (7200e3, 60e3, "min")):
        if ms < limit_ms:
            return f"{ms / unit_ms:.1f} {unit}"
    return f"{ms / 3600e3:.1f} h"


def scaled(amount: float, unit: str) -> str:
    prefix = sum(amount >= 999.5 * 1000**power for power in range(4))
    return f"{amount / 1000**prefix:.3g} {' kMGT'[prefix].strip()}{unit}"


def counts(table: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in table.items() if count) or "none"
