"""Sending the frames of a trace table through a network."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
import polars as pl

from gotl_models.compiled import kernel, pack
from gotl_models.network.channel import (
    ARRIVED,
    Channel,
    advance,
    new_channel,
    next_event_ms,
    parameters_of,
    seed_channel,
    submit,
)
from gotl_models.network.sends import Floats, Ints, Sends, sends_of
from gotl_models.network.spec import Network, load_radio

OUTCOME = ("delivered", "delay_steps", "rtt_ms")
_INPUTS = ("at_ms", "step_ms", "loop", "size_bytes", "ack_bytes")


def inputs_of(sends: Sends) -> tuple[Any, ...]:
    return tuple(sends[name] for name in _INPUTS)


def play(network: Network, inputs: tuple[Any, ...], seed: int) -> Floats:
    """The `OUTCOME` of each frame, a row for each of the three, with NaN for what never came."""
    channel = _blank_channel().copy()
    channel["parameters"][0] = dataclasses.astuple(parameters_of(network))
    outcome = np.full((len(OUTCOME), len(inputs[0])), np.nan)
    outcome[0] = 0.0
    _play(channel[0], seed, outcome, *inputs)
    return outcome


def replay(table: pl.DataFrame, network: Network, seed: int = 0) -> pl.DataFrame:
    """`table` with the delivery, delay and round trip that its frames would have had on `network`."""
    sends = sends_of(table, network.tick_jitter_ms, seed)
    outcome = np.full((len(OUTCOME), len(table)), np.nan)
    outcome[0] = 0.0
    outcome[:, sends.frames["row"].to_numpy()] = play(network, inputs_of(sends), seed)
    return table.with_columns(
        pl.Series(name, values, nan_to_null=True).cast(table.schema[name])
        for name, values in zip(OUTCOME, outcome, strict=True)
    )


@functools.cache
def _blank_channel() -> Any:
    return pack([new_channel(load_radio("ieee802154"), 0)])


@kernel
def _play(
    channel: Channel,
    seed: int,
    outcome: Floats,
    at_ms: Floats,
    step_ms: Floats,
    loop: Ints,
    size_bytes: Ints,
    ack_bytes: Ints,
) -> None:
    seed_channel(channel, seed)
    out = channel.out
    for index in range(len(at_ms) + 1):
        until_ms = at_ms[index] if index < len(at_ms) else math.inf
        while next_event_ms(channel) < until_ms:
            if advance(channel) != ARRIVED:
                continue
            sent = out.token
            took_ms = out.time_ms - at_ms[sent]
            if not out.uplink:
                outcome[2, sent] = took_ms
                continue
            outcome[0, sent] = 1.0
            outcome[1, sent] = math.floor(took_ms / step_ms[sent]) + 1.0
            if ack_bytes[sent] > 0:
                submit(channel, out.time_ms, out.loop, False, ack_bytes[sent], sent)
        if index < len(at_ms):
            submit(channel, until_ms, loop[index], True, size_bytes[index], index)
