"""The all-reduce of a Pipeline's parameters. Each call is also a round trip from the driver."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np

import oarlock as ol
from benchmarks import actors
from benchmarks.all_reduce import BLOCK_CALLS, RANKS, parts
from benchmarks.race import Lap, Run, in_blocks


def ends_of_sums(params: list[np.ndarray], count: int) -> list[np.ndarray]:
    """Every device computes the whole sum, and returns its last `count` elements."""
    held = []
    for stage, part in enumerate(params):
        with ol.stage(stage):
            held.append(part[:])  # a parameter lives on the stage that reads it first
    return [total[-count:] for total in ol.all_reduce(held)]


@contextmanager
def start() -> Iterator[Run]:
    with actors.cluster(RANKS) as (cluster, _):

        @cache
        def checked_pipeline(nbytes: int) -> tuple[ol.Pipeline, float]:
            pipe, total = ol.Pipeline(cluster, ends_of_sums, parts(nbytes)), sum(parts(nbytes))
            for result in pipe(ol.static(len(total))):
                np.testing.assert_array_equal(result, total, strict=True)
            return pipe, total[-1]

        def run(nbytes: int) -> Lap:
            pipe, last = checked_pipeline(nbytes)
            lap = in_blocks(lambda: pipe(ol.static(1)), BLOCK_CALLS[nbytes])
            np.testing.assert_array_equal(lap.results, last)
            return lap

        yield run
