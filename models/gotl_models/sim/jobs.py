"""Where batches of simulation run: on this machine's cores, or on a Dask cluster."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

from gotl_models.sim.scenario import in_parallel
from gotl_protocol.errors import GotlError

T = TypeVar("T")
R = TypeVar("R")

_WAIT_S = 10


class Mapper(Protocol):
    def __call__(self, function: Callable[[T], R], items: Iterable[T], /) -> list[R]:
        """The results, in order. For a cluster, the function and the items must pickle."""


@contextmanager
def jobs(cluster: str | None = None) -> Iterator[Mapper]:
    """Yield a mapper for the Dask scheduler at `cluster`, or for the local cores without one."""
    if cluster is None:
        yield in_parallel
        return
    from distributed import Client

    try:
        client = Client(cluster, timeout=_WAIT_S, set_as_default=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise GotlError(f"cannot reach a Dask scheduler at {cluster} ({error}); check the address") from error

    def on_cluster(function: Callable[[T], R], items: Iterable[T], /) -> list[R]:
        futures: Any = client.map(function, list(items), pure=False)
        try:
            return list(client.gather(futures))
        finally:
            client.cancel(futures)

    with client:
        try:
            client.wait_for_workers(1, timeout=_WAIT_S)
        except TimeoutError as error:
            raise GotlError(f"{cluster} has no workers; start one with: dask worker {cluster}") from error
        yield on_cluster
