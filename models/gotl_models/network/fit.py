"""Fitting a network to traces, and choosing whether they show a contention radio or an IP link."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from gotl_models.network.capacity import capacity_of, mean_kbit_s
from gotl_models.network.figures import Judge, Match, recorded
from gotl_models.network.ip_fit import MIN_ROUND_TRIPS, fit_ip
from gotl_models.network.ip_spec import IpNetwork
from gotl_models.network.radio_fit import MIN_FRAMES, check_for_radio, fit_radio, usual_starts
from gotl_models.network.replay import outcome_of
from gotl_models.network.score import FitScore, compare
from gotl_models.network.sends import Sends, sends_of
from gotl_models.network.spec import AnyNetwork, Network
from gotl_protocol.errors import GotlError, UsageError
from gotl_protocol.records.trace import CAPACITY_PROBE

__all__ = ["MIN_FRAMES", "Fit", "fit_network"]

Kind = Literal["radio", "ip"]

_RADIO_FRAME_BYTES = 127
_RADIO_LEAST_RTT_MS = 1.0
_CONTENDED_LOSS = 0.01
_HELD_BACK = 0.03
_MARGIN, _SAME = 0.05, 0.1  # in the error of a match


@dataclass(frozen=True)
class Fit:
    network: AnyNetwork
    held_out: FitScore
    held_out_part: str  # in words
    match: Match
    why: str
    """Why it is of its kind."""

    @property
    def close(self) -> bool:
        """Whether the network can stand in for the one that made the traces."""
        return not self.match.misfits and (isinstance(self.network, IpNetwork) or self.held_out.close)


def fit_network(
    table: pl.DataFrame,
    *,
    kind: Kind | None = None,
    start: AnyNetwork | None = None,
    effort: float = 1.0,
    seed: int = 0,
    any_load: bool = False,
    assumed_kbit_s: float | None = None,
    advance: Callable[[float], None] = lambda share: None,
) -> Fit:
    """The result depends only on the arguments. Raises GotlError if the traces cannot support a fit.

    `kind`, or that of `start`, settles the kind; else the traces do. `any_load` accepts a radio's traces of a
    single load, for a model that is to be used near that load only. An IP link that the traces never filled gets
    `assumed_kbit_s`, or the rate of `start`, or else the least rate that matches, so that nothing that is tuned
    on it counts on more. `advance` is called with shares of the work that add up to 1.
    """
    own: Kind | None = None if start is None else "ip" if isinstance(start, IpNetwork) else "radio"
    if kind and own and kind != own:
        raise UsageError(f"--kind is {kind}, but --start is of the kind {own}; give one of them")
    sends = sends_of(table, (start or usual_starts()[0]).tick_jitter_ms, seed)
    kind, why = kind or own, "as asked"
    probed = bool(table["model"].eq_missing(CAPACITY_PROBE).all())
    links = set(table["link"].drop_nulls().unique())
    if kind is None and links == {"radio"}:
        kind, why = "radio", "the daemons ran on one"
    elif kind is None and links == {"modem"}:
        kind, why = "ip", "a modem is a line without contention"
    elif kind is None and links == {"ip"} and len(sends) < MIN_FRAMES:
        kind, why = "ip", "the daemons ran on one"
    elif kind is None and probed:
        kind, why = "ip", "the probe measured a line"
    elif kind is None and (sign := _sign_of_ip(sends)):
        kind, why = "ip", sign
    _check_support(sends, MIN_ROUND_TRIPS if kind == "ip" else MIN_FRAMES)
    judge = Judge(sends, seed)

    def as_radio(why: str) -> Fit:
        first = start if isinstance(start, Network) else None
        network, score, part = fit_radio(sends, first, effort, seed, advance)
        return Fit(network, score, part, judge.match(network), why)

    if kind is None and any(
        not each.misfits and each.error < _SAME for each in map(judge.match, usual_starts())
    ):
        kind, why = "radio", "a shipped one would give such traces"
    if kind == "radio":
        check_for_radio(sends, any_load)
        return as_radio(why)
    if isinstance(start, IpNetwork):
        assumed_kbit_s = assumed_kbit_s or mean_kbit_s(capacity_of(start))
    ip = fit_ip(sends, judge, seed, assumed_kbit_s, probed, _held_back(table))
    if kind is None:
        # Loops that lose frames may have collided, so then an IP link has to match clearly better.
        radio_like = sends["loop"].max() > 0 and np.nanmean(sends["delivered"]) < 1 - _CONTENDED_LOSS
        why = "the traces show no contention"
        if radio_like or ip.match.misfits:
            try:
                check_for_radio(sends, any_load)
            except GotlError:
                if radio_like:
                    raise
            else:
                radio, advance = as_radio("it matches at least as well as an IP link"), lambda share: None
                if radio.match.error < ip.match.error + (_MARGIN if radio_like else -_MARGIN):
                    return radio
                why = "it matches at least as well as a radio"
    advance(1.0)
    return Fit(ip.network, _score(ip.network, sends, ip.match, seed), "all the frames", ip.match, why)


def _held_back(table: pl.DataFrame) -> bool:
    """Whether daemons often could not send a sample that they had admitted, and no budget was the reason."""
    free = pl.col("link").is_not_null() & ~pl.col("settings").fill_null("").str.contains("budget_kbit_s")
    share = table.select(pl.col("frame_bytes").filter("admitted", free).is_null().mean()).item()
    return bool(share and share > _HELD_BACK)


def _sign_of_ip(sends: Sends) -> str:
    if sends.round_trips:
        return "this is a log of round trips"
    if sends.crowded_run is not None:
        return "there are more loops than a radio's model takes"
    if sends["size_bytes"].max(initial=0) > _RADIO_FRAME_BYTES:
        return "the frames are too large for a radio"
    if (sends["rtt_ms"].astype(float) < _RADIO_LEAST_RTT_MS).sum() >= MIN_ROUND_TRIPS:
        return "the round trips are too short for a radio"
    return ""


def _score(network: IpNetwork, sends: Sends, match: Match, seed: int) -> FitScore:
    try:
        return compare(sends, outcome_of(network, sends, seed))
    except GotlError:  # too few frames to sort by load
        lost, rtt = next(each for each in match.figures if each.name == "Lost"), match.figures[0]
        return FitScore([], abs(lost.model - lost.traces), None, (rtt.traces, rtt.model), None)


def _check_support(sends: Sends, least: int) -> None:
    known, delays, rtts = np.isfinite(recorded(sends)).sum(axis=1)
    if known < len(sends) / 2:
        raise GotlError(
            f"the traces say of only {known:,} of {len(sends):,} frames whether they arrived; "
            "a fit needs the delivered column for most"
        )
    if known < least:
        other = (
            ", or use a shipped network; an IP link needs fewer (--kind ip)" if least == MIN_FRAMES else ""
        )
        raise GotlError(
            f"the traces are too short for a fit: {known:,} frames of known delivery, "
            f"and it needs {least:,}; record for longer{other}"
        )
    if max(delays, rtts) < min(least, 100):
        raise GotlError(
            "the traces hold too few delays or round trips for a fit; record with ACKs for longer"
        )
