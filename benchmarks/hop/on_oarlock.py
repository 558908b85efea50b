"""The hop as a Pipeline of two stages."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import oarlock as ol
from benchmarks.hop import Array, measure
from benchmarks.race import Run


def add_twice(x: Array) -> Array:
    with ol.stage(0):
        x = x + 1
    with ol.stage(1):
        return x + 1


@contextmanager
def start() -> Iterator[Run]:
    with ol.Cluster(cpu=2) as cluster:
        yield partial(measure, ol.Pipeline(cluster, add_twice))
