"""The step as a Trainer's."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial

import numpy as np

import oarlock as ol
from benchmarks import actors
from benchmarks.race import Run
from benchmarks.train import LAYERS, LEARNING_RATE, MICROBATCHES, STAGES, Array, measure, problem


def loss(weights: list[Array], x: Array, y: Array) -> np.float32:
    for layer, w in enumerate(weights):
        with ol.stage(layer * STAGES // LAYERS):
            x = np.tanh(x @ w)
    return np.mean((x - y) ** 2)


@contextmanager
def start() -> Iterator[Run]:
    with actors.cluster(STAGES) as (cluster, finish):

        @cache
        def stepper(size: int) -> partial[float]:
            weights, x, y = problem(size)
            sgd = ol.optim.SGD(LEARNING_RATE)
            trainer = ol.Trainer(
                cluster, loss, weights, sgd, microbatches=MICROBATCHES, schedule="1f1b"
            )
            return partial(trainer.step, x, y)

        yield lambda size: measure(stepper(size), size, finish)
