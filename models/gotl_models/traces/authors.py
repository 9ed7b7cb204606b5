"""Reads the text files that the GO RL TL authors published: one for each loop, run and kind of value."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gotl_protocol.errors import GotlError

FILE_NAME = re.compile(r"(?P<series>\d*)(?:states|controls|rtts|delays)(?P<loop>\d{1,9})_(?P<run>\d+)\.txt")

_STEP_MS = 10.0
_FRAME_BYTES = 21


def read_loop(file: Path, folder_names: Mapping[Path, str]) -> pl.DataFrame:
    """Read the loop whose `states` file this is, from that file and the three beside it."""
    name = FILE_NAME.fullmatch(file.name)
    assert name
    x = _numbers(file)
    u, rtt_ms, delay = (_beside(file, kind, len(x)) for kind in ("controls", "rtts", "delays"))
    # A round trip of -1 is a packet with no ACK in time, which may well have arrived. A negative delay is
    # a packet left over from the run before.
    admitted = rtt_ms != 0
    delivered = admitted & (delay > 0)
    run = "-".join(filter(None, (name["series"], name["run"])))
    return pl.DataFrame(
        {
            "step": np.arange(len(x)),
            "time_ms": np.arange(len(x)) * _STEP_MS,
            "x": x,
            "admitted": admitted,
            "u": u,
            "frame_bytes": np.where(admitted, _FRAME_BYTES, np.nan),
            "ack_requested": admitted,
            "delivered": delivered,
            "delay_steps": np.where(delivered, delay, np.nan),
            "rtt_ms": np.where(rtt_ms > 0, rtt_ms, np.nan),
        }
    ).with_columns(run=pl.lit(f"{folder_names[file.parent]}/{run}"), loop=int(name["loop"]))


def states_file(file: Path) -> Path:
    """The `states` file of the loop that any of the four files belongs to."""
    return file.with_name(re.sub("controls|rtts|delays", "states", file.name))


def _beside(states: Path, kind: str, steps: int) -> NDArray[np.float64]:
    file = states.with_name(states.name.replace("states", kind))
    values = _numbers(file)
    if len(values) != steps:
        raise GotlError(
            f"{file} has {len(values)} values and {states.name} has {steps}; "
            "restore the shorter file or remove that loop's files"
        )
    return values


def _numbers(file: Path) -> NDArray[np.float64]:
    if not file.is_file():
        raise GotlError(f"{file} is missing; each loop needs its states, controls, rtts and delays files")
    words = file.read_text("utf-8-sig", errors="replace").replace(",", " ").split()
    try:
        values = np.array(words, np.float64)
    except ValueError as error:
        raise GotlError(f"{file} should be a list of numbers: {str(error)[:80]}") from error
    if not len(values) or not np.isfinite(values).all():
        raise GotlError(f"{file} is empty or holds a number that is not finite; restore it")
    return values
