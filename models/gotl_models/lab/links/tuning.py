"""Tunes a peer's threshold with hindsight: live, on the very line and noise on which it is then scored."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from gotl_models.lab.links.control import ControlScore, ThresholdPeer
from gotl_models.lab.links.peers import Peer

_LEVEL_FACTOR = 1.05
_WORTH_ANOTHER_ROUND = 0.98


class TunedPeer(NamedTuple):
    best: ThresholdPeer
    tried: dict[ThresholdPeer, ControlScore]
    settled: bool
    """False if the last round still gained more than 2%, or the best still loses loops."""


async def tune(
    score: Callable[[ThresholdPeer], Awaitable[ControlScore]],
    start: ThresholdPeer,
    peers: Sequence[Peer],
    rounds: int,
) -> TunedPeer:
    """Each round tries the neighbours of the best so far in level and gap, and with each of `peers`."""
    if not rounds:
        return TunedPeer(start, {start: await score(start)}, True)
    best = start
    tried: dict[ThresholdPeer, ControlScore] = {}
    for _ in range(rounds):
        new = [
            each
            for each in dict.fromkeys(_around(best, peers, best in tried and tried[best].lost > 0))
            if each not in tried
        ]
        tried |= dict(zip(new, await asyncio.gather(*map(score, new)), strict=True))
        before, best = best, min(tried, key=lambda each: tried[each].mse)
        if not tried[best].lost and tried[best].mse > _WORTH_ANOTHER_ROUND * tried[before].mse:
            return TunedPeer(best, tried, True)
    return TunedPeer(best, tried, False)


def _around(centre: ThresholdPeer, peers: Sequence[Peer], collapsed: bool) -> Iterator[ThresholdPeer]:
    yield centre
    if collapsed:  # no small step shows the way out
        yield from (replace(centre, level=round(centre.level * factor, 2)) for factor in (1.15, 1.3, 1.6))
        return
    for factor in (1 / _LEVEL_FACTOR, _LEVEL_FACTOR):
        yield replace(centre, level=round(centre.level * factor, 2))
    # A longer gap leaves room for a lower level.
    yield replace(centre, gap=centre.gap + 1, level=round(centre.level / _LEVEL_FACTOR, 2))
    if centre.gap > 1:
        yield replace(centre, gap=centre.gap - 1, level=round(centre.level * _LEVEL_FACTOR, 2))
    for peer in peers:
        yield replace(centre, peer=peer)
