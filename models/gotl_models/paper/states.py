"""The paper's state at every row of a trace table, found by replaying the rows through the daemon's own code."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gotl_models.compiled import kernel, pack
from gotl_protocol.admission.loop import Loop, take_sample
from gotl_protocol.admission.signal import MAX_COMPONENTS, set_reference
from gotl_protocol.policies.observation.paper import paper_state
from gotl_protocol.window import ACKED, note_fate, note_frame

Numbers = NDArray[np.float64]


@dataclass(frozen=True)
class States:
    """One item for each row of the table: what the sensor knew when it decided, and what it decided."""

    tags: NDArray[np.int64]
    throughput: NDArray[np.int64]
    x: Numbers
    admitted: NDArray[np.bool_]
    continues: NDArray[np.bool_]  # the next row is the next step of the same loop


def replay_states(table: pl.DataFrame, unit: float = 1.0) -> States:
    tags, throughput, x = np.zeros(len(table), np.int64), np.zeros(len(table), np.int64), np.zeros(len(table))
    continues = np.ones(len(table), np.bool_)
    fresh = pack([Loop()])
    start = 0
    for rows in stretches(table):
        end = start + len(rows)
        time_ms = np.array(rows["time_ms"])
        ack_ms = time_ms + rows["rtt_ms"].fill_null(np.inf).to_numpy()
        # A held sample that gave way to a newer one is admitted but never sent, and a repeat is the reverse.
        sent = rows["frame_bytes"].is_not_null() if rows["frame_bytes"].count() else rows["admitted"]
        sent = sent | rows["rtt_ms"].is_not_null()
        _replay(
            fresh.copy(),
            (*values_and_references(rows), time_ms),
            tuple(map(np.array, (rows["admitted"], sent, rows["ack_requested"].fill_null(True)))),
            (ack_ms, np.argsort(ack_ms, kind="stable")),
            unit,
            (tags[start:end], throughput[start:end], x[start:end]),
        )
        continues[end - 1] = False
        start = end
    return States(tags, throughput, x, table["admitted"].to_numpy(), continues)


def stretches(table: pl.DataFrame) -> list[pl.DataFrame]:
    """Cut the table where the loop changes or rows are missing.

    An app may count its steps in tens, so the usual stride of each loop is not a gap.
    """
    stride = pl.col("step").diff()
    starts = table.select((stride != stride.min()).fill_null(True).over("run", "loop")).to_series().arg_true()
    ends = [*starts[1:], len(table)]
    return [table[start:end] for start, end in zip(starts, ends, strict=True)]


def values_and_references(rows: pl.DataFrame) -> tuple[Numbers, Numbers]:
    """Both as a matrix with a row for each sample. A reference holds until the next, and starts at zero."""
    width = min(len(rows["x"][0]), MAX_COMPONENTS)
    return matrix(rows["x"], width), matrix(rows["reference"].forward_fill(), width)


def matrix(column: pl.Series, width: int) -> Numbers:
    """The first `width` items of each list, with zero for what is missing."""
    parts = [column.list.get(i, null_on_oob=True).fill_nan(None).fill_null(0.0) for i in range(width)]
    return np.stack([part.to_numpy() for part in parts], axis=1)


@kernel
def _replay(loops: Any, samples: Any, decisions: Any, acks: Any, unit: float, states: Any) -> None:
    loop = loops[0]
    x, reference, time_ms = samples
    admitted, sent, asked = decisions
    ack_ms, ack_order = acks
    seq = np.full(len(x), -1)
    acked = 0
    for k in range(len(x)):
        while acked < len(x) and ack_order[acked] < k and ack_ms[ack_order[acked]] <= time_ms[k]:
            # The paper's state counts a frame's own ACK only, so the bitmap makes no difference.
            row = ack_order[acked]
            note_fate(loop.window, seq[row], row, ACKED, ack_ms[row] - time_ms[row])
            acked += 1
        set_reference(loop.signal, reference[k], x.shape[1])
        take_sample(loop, x[k], x.shape[1], k, time_ms[k])
        states[0][k], states[1][k], states[2][k] = paper_state(loop, unit, True)
        loop.waiting = admitted[k] and not sent[k]
        if sent[k]:
            seq[k] = loop.window.next_seq
            note_frame(loop.window, loop.signal.tick, asked[k], time_ms[k])
