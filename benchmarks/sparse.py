"""Sparse: a step of two replicas on an embedding table, which should not mind the table's height.

An example has 8 ids, whose vectors are averaged and go through a small dense head. Every step has
fresh ids, drawn uniformly: in a tall table they rarely repeat, and are rarely in a cache.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np

import oarlock as ol
from benchmarks import actors
from benchmarks.race import Contender, Lap, Run, in_blocks, milliseconds, race
from benchmarks.report import Ratio, ratio_table

Params = dict[str, np.ndarray]

REPLICAS, EXAMPLES, IDS, WIDTH = 2, 512, 8, 64
BLOCK_STEPS = 50
OPTIMIZERS = {"SGD": ol.optim.SGD(0.1), "Lazy Adam": ol.optim.Adam(1e-3, lazy=True)}
CONTENDERS = {
    name: Contender(f"{height:,} rows", "benchmarks.sparse:start", args=(height,))
    for name, height in [("short", 10_000), ("tall", 1_000_000)]
}
TARGET = Ratio(CONTENDERS["tall"].label, CONTENDERS["short"].label, at_most=1.2)


def report(rounds: int) -> str:
    times = milliseconds(CONTENDERS, race(CONTENDERS, list(OPTIMIZERS), rounds))
    return f"## Sparse\n\n{ratio_table('ms a step', list(OPTIMIZERS), times, [TARGET])}"


def loss(params: Params, ids: np.ndarray, y: np.ndarray) -> np.floating:
    pooled = ol.embedding(params["table"], ids).mean(axis=1)
    return np.mean((np.tanh(pooled @ params["hidden"]) @ params["readout"] - y) ** 2)


@contextmanager
def start(height: int) -> Iterator[Run]:
    rng = np.random.default_rng(0)
    params = {
        "hidden": rng.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5,
        "readout": rng.standard_normal(WIDTH, np.float32) / WIDTH**0.5,
        "table": rng.random((height, WIDTH), np.float32) - 0.5,
    }
    y = rng.standard_normal(EXAMPLES, np.float32)

    def fresh_ids() -> np.ndarray:
        return rng.integers(height, size=(EXAMPLES, IDS))

    with actors.cluster(REPLICAS) as (cluster, finish):

        @cache
        def checked_trainer(optimizer: str) -> ol.Trainer:
            trainer = ol.Trainer(cluster, loss, params, OPTIMIZERS[optimizer], replicas=REPLICAS)
            _check_a_step(trainer, params, fresh_ids(), y)
            return trainer

        def run(optimizer: str) -> Lap:
            trainer = checked_trainer(optimizer)
            lap = in_blocks(lambda: trainer.step(fresh_ids(), y), BLOCK_STEPS, finish)
            assert np.isfinite(lap.results).all(), "the training has diverged"
            return lap

        yield run


def _check_a_step(trainer: ol.Trainer, before: Params, ids: np.ndarray, y: np.ndarray) -> None:
    """It moves exactly the rows looked up, downhill, and both replicas then have the plain loss."""
    first = trainer.step(ids, y)
    after = trainer.params()
    moved = np.flatnonzero((after["table"] != before["table"]).any(axis=1))
    np.testing.assert_array_equal(moved, np.unique(ids))
    plain = [loss(before, ids, y), loss(after, ids, y)]
    np.testing.assert_allclose([first, trainer.step(ids, y)], plain, rtol=1e-5)
    assert loss(before | {"table": after["table"]}, ids, y) < first, "the rows moved uphill"
