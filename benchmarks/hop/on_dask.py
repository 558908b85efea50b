"""The hop as two tasks, each pinned to a Dask worker."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from distributed import Client, LocalCluster

from benchmarks.hop import Array, measure, owned
from benchmarks.race import Run

_SCATTER_BYTES = 1 << 20  # Dask's advice: large data goes to a worker, not into the task graph
_ANY_LOOPBACK_PORT = "127.0.0.1:0"


def add(x: Array) -> Array:
    return x + 1


def _hop(client: Client, a: str, b: str, x: Array) -> Array:
    source = client.scatter(x, workers=[a], hash=False) if x.nbytes >= _SCATTER_BYTES else x
    middle = client.submit(add, source, workers=[a], pure=False)
    return owned(client.submit(add, middle, workers=[b], pure=False).result())


@contextmanager
def start() -> Iterator[Run]:
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        # Even with no dashboard, the scheduler serves a few HTTP routes.
        scheduler_kwargs={"dashboard": False, "dashboard_address": _ANY_LOOPBACK_PORT},
        silence_logs=logging.ERROR,
    )
    with cluster, Client(cluster, direct_to_workers=True) as client:
        a, b = client.nthreads()
        yield partial(measure, partial(_hop, client, a, b))
