"""The trainer's heavy work. It runs in a child process, the only one that loads the training libraries."""

from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from gotl.plants.spec import load_plant
from gotl.policies import LoadedPolicy, load_policy
from gotl_models.fleet.site import Errors, Retrained
from gotl_models.mlp import from_onnx
from gotl_models.network.fit import MIN_FRAMES, fit_network
from gotl_models.network.ip_spec import IpNetwork
from gotl_models.network.score import FitScore, score_network
from gotl_models.network.sends import sends_of
from gotl_models.network.spec import AnyNetwork, Network
from gotl_models.sim.jobs import jobs
from gotl_models.traces.archive import read_archive
from gotl_models.traces.recordings import join_batches
from gotl_models.training.custom import train_custom
from gotl_models.training.deployment import policy_named
from gotl_models.training.genes import from_mlp
from gotl_models.training.identify import with_true_delays
from gotl_protocol.errors import GotlError

_MAX_WINDOW_BYTES = 16 * 2**20
_RAGGED_MS = 8000.0
_LEAST_FRAMES = 800


def check(
    archive: Path, site: str, after_id: int, network: dict[str, Any], for_fit: bool
) -> tuple[int, Errors] | None:
    """Return the newest batch used and the network's errors; None if too little has come since `after_id`."""
    newest_id, table = _window(archive, site, after_id)
    least = MIN_FRAMES if for_fit else _LEAST_FRAMES
    if table is None or np.isfinite(sends_of(table, 0.0, 0)["delivered"]).sum() < least:
        return None
    return newest_id, _errors(score_network(_network(network), table))


def refit(
    archive: Path, site: str, after_id: int, start: dict[str, Any] | None, effort: float
) -> tuple[dict[str, Any], Errors]:
    first = _network(start) if start else None
    table = _table(archive, site, after_id)
    network = fit_network(with_true_delays(table), start=first, effort=effort, any_load=True).network
    # On the whole window as recorded, as later checks are: the held-out part can be too short to show every error.
    return network.model_dump(mode="json"), _errors(score_network(network, table))


def train(
    archive: Path,
    site: str,
    after_id: int,
    network: dict[str, Any],
    running: str,
    known: list[str],
    plants: list[str],
    effort: float,
    cluster: str | None,
) -> Retrained:
    rival = find_policy(running, known)
    start = rival if rival.model and from_mlp(from_onnx(rival.model)) is not None else None
    with jobs(cluster) as mapper:
        trained = train_custom(
            _table(archive, site, after_id),
            network=_network(network),
            plants=list(map(load_plant, plants)),
            start=start,
            rival=rival,
            effort=effort,
            seed=after_id,
            name=f"{site}-retrained",
            mapper=mapper,
        )
    verdict = trained.verdict
    return Retrained(trained.model, verdict.gain, verdict.better, verdict.undecided, verdict.text(running))


def find_policy(name: str, known: list[str]) -> LoadedPolicy:
    if policy := policy_named(name, map(load_policy, known)):
        return policy
    raise GotlError(f"the sensors run {name}, which cannot be simulated; add its file or class to `policy`")


def _network(values: dict[str, Any]) -> AnyNetwork:
    return IpNetwork(**values) if values.get("kind") == "ip" else Network(**values)


def _table(archive: Path, site: str, after_id: int) -> pl.DataFrame:
    _, table = _window(archive, site, after_id)
    if table is None:
        raise GotlError("the site's traces were dropped before they could be used; raise storage_mb")
    return table


def _window(archive: Path, site: str, after_id: int) -> tuple[int, pl.DataFrame | None]:
    newest_id, size, batches = after_id, 0, []
    for number, _, batch in read_archive(archive, site, after_id):
        newest_id, size = max(newest_id, number), size + len(batch)
        if size > _MAX_WINDOW_BYTES:
            break
        batches.append((site, batch))
    table = join_batches(batches, f"the traces of {site}")
    if table is None:
        return newest_id, None
    # Daemons cut their batches at different times. Where a loop's share is missing, the channel would look
    # emptier than it was.
    time_ms = pl.col("time_ms")
    daemon = "run", pl.coalesce(-1 - pl.col("sender"), "loop")
    first, last = time_ms.min().over(daemon), time_ms.max().over(daemon)
    table = table.with_columns(first=first, last=last)
    begin = pl.col("first").filter(pl.col("first") < time_ms.min() + _RAGGED_MS).max().over("run")
    end = pl.col("last").filter(pl.col("last") > time_ms.max() - _RAGGED_MS).min().over("run")
    table = table.filter(time_ms.is_between(begin, end)).drop("first", "last")
    return newest_id, None if table.is_empty() else table


def _errors(score: FitScore) -> Errors:
    """Weighted by frames: a deployment fills a few cells, and the noise of the others is no news."""
    frames = np.array([cell.frames for cell in score.cells])
    delivery = np.array([cell.delivery for cell in score.cells])
    delay = np.array([cell.delay_steps for cell in score.cells])
    return Errors(
        delivery=np.average(abs(delivery[:, 1] - delivery[:, 0]), weights=frames),
        delay=np.average(np.nan_to_num(abs(delay[:, 1] / delay[:, 0] - 1)), weights=frames),
        round_trip=score.rtt_error or 0.0,
    )
