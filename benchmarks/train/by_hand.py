"""The step in one process, with gradients written by hand, on the same micro-batches."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.race import Lap, Run
from benchmarks.train import LAYERS, LEARNING_RATE, MICROBATCHES, Array, measure, problem


class Model:
    def __init__(self, size: int) -> None:
        self.weights, x, y = problem(size)
        self.pieces = list(zip(np.split(x, MICROBATCHES), np.split(y, MICROBATCHES), strict=True))
        # Kept between steps, since fresh pages would raise the floor.
        self.grads = [np.empty_like(w) for w in self.weights]
        self.scratch = np.empty_like(self.weights[0])

    def step(self) -> float:
        loss = sum(self._accumulate(x, y, first=m == 0) for m, (x, y) in enumerate(self.pieces))
        for w, grad in zip(self.weights, self.grads, strict=True):
            grad *= LEARNING_RATE
            w -= grad
        return loss

    def _accumulate(self, x: Array, y: Array, first: bool) -> float:
        """Add one micro-batch's gradients to the sums, and give its share of the loss."""
        h = [x]
        for w in self.weights:
            h.append(np.tanh(h[-1] @ w))
        error, count = h[-1] - y, y.size * MICROBATCHES
        g = error * (2 / count)
        for layer in reversed(range(LAYERS)):
            g *= 1 - h[layer + 1] ** 2
            if first:
                np.matmul(h[layer].T, g, out=self.grads[layer])
            else:
                self.grads[layer] += np.matmul(h[layer].T, g, out=self.scratch)
            if layer > 0:
                g = g @ self.weights[layer].T
        return float(np.sum(error**2)) / count


@contextmanager
def start() -> Iterator[Run]:
    model = cache(Model)

    def run(size: int) -> Lap:
        with threadpool_limits(1):
            return measure(model(size).step, size, finish=lambda: None)

    yield run
