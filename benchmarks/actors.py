"""Oarlock's devices, by default with one thread each."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

import oarlock as ol


@contextmanager
def cluster(
    devices: int, threads: int | None = 1
) -> Iterator[tuple[ol.Cluster, Callable[[], object]]]:
    """A cluster, and a function that waits until its devices have finished all earlier calls."""

    def visit_every_device(x: np.ndarray) -> np.ndarray:
        for stage in range(devices):
            with ol.stage(stage):
                x = x + 1
        return x

    with ol.Cluster(cpu=devices, threads=threads) as started:
        visit = ol.Pipeline(started, visit_every_device)

        def finish() -> None:
            started._shell.attendant.drain(None)  # the rest of a step with sharded state
            visit(np.zeros(1, np.float32))  # which a device takes only after the last update

        yield started, finish


def load_the_compiler(cluster: ol.Cluster) -> None:
    """A device's first kernel brings in 50 MiB of LLVM, which is no part of a model's memory."""
    for device in range(len(cluster.devices)):
        with ol.Pipeline(cluster, lambda x: np.tanh(x * 2).sum(), placement=[device]) as pipe:
            pipe(np.ones(1 << 17, np.float32))
