"""The stream as `Pipeline.map`, with its default settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import oarlock as ol
from benchmarks.hop import Array
from benchmarks.race import Run
from benchmarks.stream import STAGES, measure


def add_at_each_stage(x: Array) -> Array:
    for stage in range(STAGES):
        with ol.stage(stage):
            x = x + 1
    return x


@contextmanager
def start() -> Iterator[Run]:
    with ol.Cluster(cpu=STAGES) as cluster:
        yield partial(measure, ol.Pipeline(cluster, add_at_each_stage).map)
