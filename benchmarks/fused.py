"""Fused: 500 small parameters reduced over two replicas and updated, in buckets or one by one.

A whole step is timed. So that it is mostly the reduction and the update, the model does little
else: it stacks the parameters into one matrix, and multiplies a small batch by it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial

import numpy as np

import oarlock as ol
from benchmarks import actors
from benchmarks.race import Contender, Run, check_losses, in_blocks, milliseconds, race
from benchmarks.report import Ratio, ratio_table

REPLICAS, PARAMETERS, WIDTH, ROWS = 2, 500, 256, 16
BLOCK_STEPS = 10
OPTIMIZERS = {"SGD": ol.optim.SGD(0.1), "Adam": ol.optim.Adam(1e-4)}
CONTENDERS = {
    "fused": Contender("Fused", "benchmarks.fused:start", args=({},)),
    "apart": Contender("One by one", "benchmarks.fused:start", args=({"bucket_bytes": 0},)),
}
TARGET = Ratio(CONTENDERS["apart"].label, CONTENDERS["fused"].label, at_least=5)


def report(rounds: int) -> str:
    laps = race(CONTENDERS, list(OPTIMIZERS), rounds)
    check_losses(laps)
    times = milliseconds(CONTENDERS, laps)
    return f"## Fused\n\n{ratio_table('ms a step', list(OPTIMIZERS), times, [TARGET])}"


def loss(params: list[np.ndarray], x: np.ndarray, y: np.ndarray) -> np.floating:
    return np.mean((x @ np.concatenate(params).reshape(PARAMETERS, WIDTH).T - y) ** 2)


@contextmanager
def start(options: dict[str, int]) -> Iterator[Run]:
    rng = np.random.default_rng(0)
    params = [rng.standard_normal(WIDTH, np.float32) / WIDTH**0.5 for _ in range(PARAMETERS)]
    x, y = (rng.standard_normal((ROWS, columns), np.float32) for columns in (WIDTH, PARAMETERS))
    with actors.cluster(REPLICAS) as (cluster, finish):

        @cache
        def stepper(name: str) -> partial[float]:
            optimizer = OPTIMIZERS[name]
            trainer = ol.Trainer(cluster, loss, params, optimizer, replicas=REPLICAS, **options)
            np.testing.assert_allclose(trainer.step(x, y), loss(params, x, y), rtol=1e-5)
            return partial(trainer.step, x, y)

        yield lambda name: in_blocks(stepper(name), BLOCK_STEPS, finish)
