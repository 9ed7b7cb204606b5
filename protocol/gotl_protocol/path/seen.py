"""The far end's side of a path: which frames have come, which of them it took, and the report that says so."""

from dataclasses import dataclass

from gotl_protocol.path.flight import BITMAP_BITS

_MASK = (1 << BITMAP_BITS) - 1


@dataclass(slots=True)
class Seen:
    """Bit i of a bitmap stands for frame newest_seq - i."""

    newest_seq: int = -1
    newest_ms: float = 0.0  # when it came
    heard: int = 0  # the replay filter
    taken: int = 0  # less the frames that came too late to be of use
    owes_report: bool = False


def is_new(seen: Seen, seq: int) -> bool:
    """Whether frame `seq` is neither a repeat nor too old to tell."""
    behind = seen.newest_seq - seq
    return behind < 0 or (behind < BITMAP_BITS and (seen.heard >> behind) & 1 == 0)


def mark_seen(seen: Seen, seq: int, taken: bool, asks: bool, now_ms: float) -> None:
    """Record a frame for which `is_new` holds."""
    ahead = min(seq - seen.newest_seq, BITMAP_BITS)
    if ahead > 0:
        seen.heard = (seen.heard & (_MASK >> ahead)) << ahead
        seen.taken = (seen.taken & (_MASK >> ahead)) << ahead
        seen.newest_seq, seen.newest_ms = seq, now_ms
    seen.heard |= 1 << (seen.newest_seq - seq)
    seen.taken |= int(taken) << (seen.newest_seq - seq)
    seen.owes_report = seen.owes_report or asks
