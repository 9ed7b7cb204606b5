"""Sending the frames of a trace table through a network."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from gotl_models.compiled import lean_kernel, pack
from gotl_models.network import ip
from gotl_models.network.capacity import Capacity, capacity_of
from gotl_models.network.channel import (
    ARRIVED,
    MAX_LOOPS,
    RadioChannel,
    advance,
    new_channel,
    next_event_ms,
    parameters_of,
    seed_channel,
    submit,
)
from gotl_models.network.ip_spec import IpNetwork
from gotl_models.network.sends import Floats, Ints, Sends, sends_of
from gotl_models.network.spec import AnyNetwork, Network, load_radio
from gotl_protocol.errors import GotlError

OUTCOME = ("delivered", "delay_steps", "rtt_ms")


class Inputs(NamedTuple):
    """These columns of `Sends`."""

    at_ms: Floats
    step_ms: Floats
    loop: Ints
    size_bytes: Ints
    ack_bytes: Ints


def inputs_of(sends: Sends) -> Inputs:
    return Inputs(*(sends[name] for name in Inputs._fields))


def play(network: Network, inputs: tuple[Any, ...], seed: int) -> Floats:
    """The `OUTCOME` of each frame, a row for each of the three, with NaN for what never came."""
    channel = _blank_channel().copy()
    channel["parameters"][0] = dataclasses.astuple(parameters_of(network))
    outcome = _no_outcome(len(inputs[0]))
    _play(channel[0], seed, outcome, Inputs(*inputs))
    return outcome


def outcome_of(network: AnyNetwork, sends: Sends, seed: int, anywhere: bool = False) -> Floats:
    """As `play`, on a network of either kind. `anywhere` lets the seed choose where a schedule begins."""
    if isinstance(network, Network):
        check_radios(sends)
        outcome = play(network, inputs_of(sends), seed)
    else:
        times_ms, totals = map(np.array, capacity_of(network))
        link = _blank_link().copy()
        parameters = ip.parameters_of(network)
        if anywhere:
            parameters.start_s += np.random.default_rng(seed).random() * times_ms[-1] / 1000
        link["parameters"][0] = dataclasses.astuple(parameters)
        outcome = _no_outcome(len(sends))
        _play_ip(link[0], Capacity(times_ms, totals), seed, outcome, inputs_of(sends))  # type: ignore[arg-type]
    if sends.round_trips:
        outcome[0] = np.isfinite(outcome[2])
    return outcome


def check_radios(sends: Sends) -> None:
    if sends.crowded_run is not None:
        raise GotlError(
            f"run {sends.crowded_run!r} has more than {MAX_LOOPS} loops, the limit of the radio model"
        )


def _no_outcome(count: int) -> Floats:
    outcome = np.full((len(OUTCOME), count), np.nan)
    outcome[0] = 0.0
    return outcome


def replay(table: pl.DataFrame, network: AnyNetwork, seed: int = 0) -> pl.DataFrame:
    """`table` with the delivery, delay and round trip that its frames would have had on `network`."""
    sends = sends_of(table, network.tick_jitter_ms, seed)
    outcome = _no_outcome(len(table))
    outcome[:, sends.frames["row"].to_numpy()] = outcome_of(network, sends, seed)
    return table.with_columns(
        pl.Series(name, values, nan_to_null=True).cast(table.schema[name])
        for name, values in zip(OUTCOME, outcome, strict=True)
    )


@functools.cache
def _blank_channel() -> Any:
    return pack([new_channel(load_radio("ieee802154"), 0)])


@functools.cache
def _blank_link() -> Any:
    return pack([ip.new_link(IpNetwork(rate_kbit_s=1), 0)])


def _note_arrival(outcome: Floats, inputs: Inputs, sent: int, uplink: bool, now_ms: float) -> bool:
    """Of frame `sent`, or else of its ACK. Returns whether an ACK is to go back."""
    took_ms = now_ms - inputs.at_ms[sent]
    if not uplink:
        outcome[2, sent] = took_ms
        return False
    outcome[0, sent] = 1.0
    outcome[1, sent] = math.floor(took_ms / inputs.step_ms[sent]) + 1.0
    return bool(inputs.ack_bytes[sent] > 0)


@lean_kernel
def _play_ip(link: ip.IpLink, capacity: Capacity, seed: int, outcome: Floats, inputs: Inputs) -> None:
    ip.seed_link(link, seed)
    ip.start_traffic(link, 0.0)
    at_ms, _, loop, size_bytes, ack_bytes = inputs
    out, under_way = link.out, 0
    for index in range(len(at_ms) + 1):
        until_ms = at_ms[index] if index < len(at_ms) else math.inf
        # Other traffic never ends, so the end is when the last of ours has come.
        while ip.next_event_ms(link) < until_ms and (under_way > 0 or index < len(at_ms)):
            if not ip.advance(link, capacity):
                continue
            under_way -= 1
            sent = out.token
            if _note_arrival(outcome, inputs, sent, out.uplink, out.time_ms):
                under_way += ip.submit(link, capacity, out.time_ms, out.gateway, False, ack_bytes[sent], sent)
        if index < len(at_ms):
            under_way += ip.submit(link, capacity, until_ms, loop[index], True, size_bytes[index], index)


@lean_kernel
def _play(channel: RadioChannel, seed: int, outcome: Floats, inputs: Inputs) -> None:
    seed_channel(channel, seed)
    at_ms, _, loop, size_bytes, ack_bytes = inputs
    out = channel.out
    for index in range(len(at_ms) + 1):
        until_ms = at_ms[index] if index < len(at_ms) else math.inf
        while next_event_ms(channel) < until_ms:
            if advance(channel) == ARRIVED and _note_arrival(
                outcome, inputs, out.token, out.uplink, out.time_ms
            ):
                submit(channel, out.time_ms, out.loop, False, ack_bytes[out.token], out.token)
        if index < len(at_ms):
            submit(channel, until_ms, loop[index], True, size_bytes[index], index)
