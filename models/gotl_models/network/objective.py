"""What the fit minimises: the distance between recorded and modelled outcomes, in like situations.

Frames are sorted into situations by what came before them only. The cells of `score`, which go by the load
around a frame, count too where admission was blind. A policy sends more after a loss, so there they would
blame losses on the traffic that the losses caused.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from gotl_models.compiled import kernel
from gotl_models.network.channel import MAX_LOOPS
from gotl_models.network.replay import OUTCOME, inputs_of, play
from gotl_models.network.score import (
    BLOCK_STEPS,
    GAP_EDGES,
    OTHERS_EDGES,
    OWN_EDGES,
    SCORED,
    classes,
    idle,
    with_loads,
)
from gotl_models.network.sends import Floats, Ints, Sends
from gotl_models.network.spec import Network

_RECENT_STEPS = 25
_OTHERS_EDGES = (*OTHERS_EDGES, 2.0, 4.0)
_SHAPE = (len(OWN_EDGES) + 1, len(_OTHERS_EDGES) + 1, len(GAP_EDGES) + 1)

# Batches are drawn in pieces of time, each with the traffic around it so that queues are as they were.
_PIECE_STEPS = 500
_LEAD_STEPS = 40
_TAIL_STEPS = 20

_DELAY_EDGES = np.array([1, 2, 3, 5, 8, 11, 14, 18, 30], float)
_RTT_EDGES = np.array([0.9, 1.1, 1.3, 1.6, 2.0, 3.0, 5.0, 8.0, 12.0])  # in idle round trips
_EARLY_RTT_EDGES = 5
# Columns of a tally: counts and sums; two each for frames after an arrival and after a loss; and counts at
# or below each edge.
_KNOWN, _DELIVERED, _DELAYS, _DELAY_SUM, _ASKED = range(5)
_AFTER, _DELIVERED_AFTER, _DELAY_BELOW = 5, 7, 9
_RTT_BELOW = _DELAY_BELOW + len(_DELAY_EDGES)
_COLUMNS = _RTT_BELOW + len(_RTT_EDGES)
# A situation's weight stops growing at about this many frames, so that rare loads count too.
_ENOUGH_FRAMES = 100
_DELIVERY_WEIGHT = 4.0
_CELL_WEIGHT = 4.0
_MAX_REPLAYS = 6


@dataclass(frozen=True)
class Batch:
    inputs: tuple[Any, ...]
    situation: Ints  # -1 for a frame that is only traffic
    cell: Ints
    known: Floats
    idle: Ints
    seeds: list[int]  # a small table is replayed several times, to steady the model's side

    @property
    def frames(self) -> int:
        return len(self.situation) * len(self.seeds)


class Objective:
    def __init__(self, sends: Sends, chosen: pl.Series) -> None:
        """Only the outcomes of the `chosen` frames are looked at."""
        self._open_loop = sends.open_loop
        self._situation = np.where(chosen, _situations(sends), -1)
        blocks = with_loads(sends, BLOCK_STEPS)
        cell = classes("own", OWN_EDGES) * _SHAPE[1] + classes("others", _OTHERS_EDGES)
        counted = SCORED & chosen
        self._cell = (
            blocks.select(pl.when(counted).then(cell).otherwise(-1)).to_series().to_numpy(writable=True)
        )
        self._inputs = inputs_of(sends)
        recorded = np.array([sends[name] for name in OUTCOME], float)
        self._known = np.where(chosen, recorded[0], np.nan)
        self._idle = (idle(blocks) & chosen).to_numpy()
        self._idle_rtt_ms = _median(recorded[2, self._idle])
        everything = Batch(
            self._inputs, self._situation, self._cell, self._known, np.flatnonzero(self._idle), []
        )
        self._recorded = self._tally(self._situation, everything, [recorded])
        self._recorded_cells = self._tally(self._cell, everything, [recorded])

        # A sender's timeout hides late ACKs. Where delays tell the same story, only prompt ones are used.
        rtt_weight = np.ones((*_SHAPE, len(_RTT_EDGES))) * (self._idle_rtt_ms > 0)
        if self._recorded[:, _DELAYS].sum() > 0.5 * self._recorded[:, _DELIVERED].sum():
            rtt_weight[2:] = 0.0
            rtt_weight[..., _EARLY_RTT_EDGES:] = 0.0
        self._rtt_weight = rtt_weight.reshape(-1, len(_RTT_EDGES))

        # Under heavy blind load, runs of losses show only which radios are ill placed, which the model omits.
        _, others, _ = np.indices(_SHAPE).reshape(3, -1)
        seen = self._recorded[:, _KNOWN] >= _ENOUGH_FRAMES
        self._telling = (others <= others[seen].min(initial=_SHAPE[1]) + 1) | (not sends.open_loop)

        at_ms = self._inputs[0]
        self._piece = (at_ms // (_PIECE_STEPS * sends.step_ms)).astype(np.int64)
        self._pieces = np.unique(self._piece[chosen.to_numpy()])
        bounds = np.array([-_LEAD_STEPS, _PIECE_STEPS + _TAIL_STEPS]) + _PIECE_STEPS * self._pieces[:, None]
        self._spans = np.searchsorted(at_ms, bounds * sends.step_ms)

    def batch(self, frames: int, rng: np.random.Generator) -> Batch:
        """About this many frames, in pieces drawn at random."""
        order = rng.permutation(len(self._pieces))
        count = np.searchsorted(np.diff(self._spans[order]).cumsum(), frames) + 1
        rows = np.unique(np.concatenate([np.arange(*span) for span in self._spans[order[:count]]]))
        counted = np.isin(self._piece[rows], self._pieces[order[:count]])
        return Batch(
            tuple(column[rows] for column in self._inputs),
            np.where(counted, self._situation[rows], -1),
            np.where(counted, self._cell[rows], -1),
            self._known[rows],
            np.flatnonzero(self._idle[rows] & counted),
            rng.integers(2**31, size=np.clip(frames // len(rows), 1, _MAX_REPLAYS)).tolist(),
        )

    def distance(self, network: Network, batch: Batch) -> float:
        outcomes = [play(network, batch.inputs, seed) for seed in batch.seeds]
        real, model = self._recorded, self._tally(batch.situation, batch, outcomes)
        total = _delay_distance(real, model) + self._delivery_distance(model)
        a, b, weight = _means(real, model, _DELAYS, slice(_DELAY_BELOW, _RTT_BELOW))
        total += _mean_square(a - b, weight) + 0.5 * _mean_square((a - b)[:, :1], weight)
        a, b, weight = _means(real, model, _ASKED, slice(_RTT_BELOW, _COLUMNS))
        total += 0.5 * _mean_square(a - b, weight * self._rtt_weight)
        if self._open_loop:
            real, model = self._recorded_cells, self._tally(batch.cell, batch, outcomes)
            a, b, weight = _means(real, model, _KNOWN, slice(_DELIVERED, _DELIVERED + 1))
            total += _CELL_WEIGHT * (
                _DELIVERY_WEIGHT * _mean_square(a - b, weight) + _delay_distance(real, model)
            )
        if self._idle_rtt_ms > 0 and len(batch.idle):
            rtt_ms = _median(np.concatenate([outcome[2, batch.idle] for outcome in outcomes]))
            total += 3.0 * math.log(max(rtt_ms, 0.01) / self._idle_rtt_ms) ** 2
        return total

    def _delivery_distance(self, model: Floats) -> float:
        """Delivery after a frame that arrived and after one that did not, which tells bursts from load."""
        real = self._recorded
        usual = model[:, _DELIVERED, None] / np.maximum(model[:, _KNOWN, None], 1)
        counts, sums = slice(_AFTER, _AFTER + 2), slice(_DELIVERED_AFTER, _DELIVERED_AFTER + 2)
        # Where the model has few such frames, its usual delivery stands in.
        modelled = (model[:, sums] + 3 * usual) / (model[:, counts] + 3)
        frames = np.minimum(real[:, counts], model[:, _KNOWN, None])
        gap = modelled - real[:, sums] / np.maximum(real[:, counts], 1)
        weight = frames / (frames + _ENOUGH_FRAMES)
        after_loss = _mean_square(gap[:, 1], weight[:, 1] * self._telling)
        return _DELIVERY_WEIGHT * _mean_square(gap[:, 0], weight[:, 0]) + 0.5 * after_loss

    def rtt_ms(self, network: Network, batch: Batch) -> tuple[float, float]:
        """The idle round trip in the traces and on `network`; zero where there is none."""
        return self._idle_rtt_ms, _median(play(network, batch.inputs, batch.seeds[0])[2, batch.idle])

    def _tally(self, groups: Ints, batch: Batch, outcomes: list[Floats]) -> Floats:
        tally = np.zeros((math.prod(_SHAPE), _COLUMNS))
        _, _, loop, _, ack_bytes = batch.inputs
        rtt_edges = _RTT_EDGES * self._idle_rtt_ms
        for outcome in outcomes:
            _add_up(tally, groups, batch.known, loop, ack_bytes, outcome, _DELAY_EDGES, rtt_edges)
        for first, last in ((_DELAY_BELOW, _RTT_BELOW), (_RTT_BELOW, _COLUMNS)):
            tally[:, first:last] = tally[:, first:last].cumsum(axis=1)
        return tally


def _situations(sends: Sends) -> Ints:
    """Number each frame's situation: its loop's recent rate and last gap, and the others' recent load."""
    recent = pl.col("gap").is_not_null().cast(pl.Int64).rolling_sum_by("step", f"{_RECENT_STEPS}i")
    frames = with_loads(sends, _RECENT_STEPS, blocks_ago=1)
    frames = frames.with_columns(own=(recent.over("series") - 1) / (_RECENT_STEPS - 1))
    parts = frames.select(
        own=classes("own", OWN_EDGES), others=classes("others", _OTHERS_EDGES), gap=classes("gap", GAP_EDGES)
    )
    return np.asarray(np.ravel_multi_index(tuple(parts.to_numpy().T), _SHAPE))


def _means(real: Floats, model: Floats, count: int, columns: slice) -> tuple[Floats, Floats, Floats]:
    """Two tallies' means by situation, and the weight that their difference deserves."""
    # Not the model's count of delays, or it could escape a comparison by delivering nothing.
    frames = np.minimum(real[:, count], model[:, _ASKED if count == _ASKED else _KNOWN])[:, None]
    a, b = (tally[:, columns] / np.maximum(tally[:, count, None], 1) for tally in (real, model))
    return a, b, frames / (frames + _ENOUGH_FRAMES)


def _delay_distance(real: Floats, model: Floats) -> float:
    a, b, weight = _means(real, model, _DELAYS, slice(_DELAY_SUM, _DELAY_SUM + 1))
    return 0.4 * _mean_square(np.log(np.maximum(a, 1) / np.maximum(b, 1)), weight)


def _median(values: Floats) -> float:
    known = values[~np.isnan(values)]
    return float(np.median(known)) if len(known) else 0.0


def _mean_square(gap: Floats, weight: Floats) -> float:
    weight = np.broadcast_to(weight, gap.shape)
    return float((weight * gap**2).sum() / max(weight.sum(), 1e-9))


@kernel
def _add_up(
    tally: Floats,
    situation: Ints,
    known: Floats,
    loop: Ints,
    ack_bytes: Ints,
    outcome: Floats,
    delay_edges: Floats,
    rtt_edges: Floats,
) -> None:
    lost_last = np.zeros(MAX_LOOPS, np.int64)
    for index in range(len(situation)):
        if math.isnan(known[index]):
            continue
        row, after = situation[index], lost_last[loop[index]]
        lost_last[loop[index]] = outcome[0, index] == 0.0
        if row < 0:
            continue
        tally[row, _AFTER + after] += 1
        tally[row, _DELIVERED_AFTER + after] += outcome[0, index]
        tally[row, _KNOWN] += 1
        tally[row, _DELIVERED] += outcome[0, index]
        if not math.isnan(outcome[1, index]):
            tally[row, _DELAYS] += 1
            tally[row, _DELAY_SUM] += outcome[1, index]
            for edge in range(len(delay_edges)):
                if outcome[1, index] <= delay_edges[edge]:
                    tally[row, _DELAY_BELOW + edge] += 1
                    break
        if ack_bytes[index] > 0:
            tally[row, _ASKED] += 1
            for edge in range(len(rtt_edges)):
                if outcome[2, index] <= rtt_edges[edge]:
                    tally[row, _RTT_BELOW + edge] += 1
                    break
