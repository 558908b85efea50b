"""The example's pipeline over two devices, with all requests in flight."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import oarlock as ol
from benchmarks.gpt2 import CORES, measure
from benchmarks.race import Run
from examples.gpt2_generate import download, generate, load


@contextmanager
def start() -> Iterator[Run]:
    folder = download()
    with ol.Cluster(cpu=CORES, threads=1) as cluster:
        yield partial(measure, partial(generate, load(cluster, folder, stages=CORES)), folder)
