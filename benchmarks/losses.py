"""Losses: what a join of the micro-batches costs, on the network of the Train benchmark.

A masked mean and an RMSE should cost what a plain mean does. A contrastive loss with `recompute`
should hold no more activations for more micro-batches, apart from what it joins.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial

import numpy as np

import oarlock as ol
from benchmarks import actors, memory, train
from benchmarks.race import Contender, Run, in_blocks, milliseconds, race
from benchmarks.report import Ratio, ratio_table, table, verdict
from benchmarks.train import LAYERS, LEARNING_RATE, MICROBATCHES, STAGES, Array

BLOCK_STEPS = {64: 40, 256: 10, 1024: 2}
MOST = 1.05  # times the plain mean's time and memory
COUNTS = [2, 4, 8, 16]
# The contrastive model is wide, and has few rows, so that its activations outweigh its scores.
ROWS, WIDTH, EMBEDDING = 32, 2048, 8


def network(weights: list[Array], x: Array) -> Array:
    for layer, w in enumerate(weights):
        with ol.stage(layer * STAGES // LAYERS):
            x = np.tanh(x @ w)
    return x


def mean(weights: list[Array], x: Array, y: Array, _mask: Array) -> np.float32:
    return np.mean((network(weights, x) - y) ** 2)


def masked_mean(weights: list[Array], x: Array, y: Array, mask: Array) -> np.float32:
    return np.sum(np.mean((network(weights, x) - y) ** 2, 1) * mask) / np.sum(mask)


def rmse(weights: list[Array], x: Array, y: Array, mask: Array) -> np.float32:
    return np.sqrt(mean(weights, x, y, mask))


def contrastive(weights: list[Array], a: Array, b: Array) -> np.float32:
    scores = network(weights, a) @ network(weights, b).T
    return np.mean(np.log(np.exp(scores).sum(1)) - np.diag(scores))


LOSSES = {"Mean": mean, "Masked mean": masked_mean, "RMSE": rmse}
CONTENDERS = {name: Contender(name, "benchmarks.losses:start", args=(name,)) for name in LOSSES}
TARGETS = [Ratio(name, "Mean", at_most=MOST) for name in list(LOSSES)[1:]]


def report(rounds: int) -> str:
    times = milliseconds(CONTENDERS, race(CONTENDERS, list(BLOCK_STEPS), rounds))
    sizes = [f"{size} \N{MULTIPLICATION SIGN} {size}" for size in BLOCK_STEPS]
    peaks = {name: memory.peaks(_masked(loss), "1f1b", 16) for name, loss in LOSSES.items()}
    parts = [
        ratio_table("ms a step", sizes, times, TARGETS),
        ratio_table("peak MiB", ["First device", "Second"], peaks, TARGETS),
        _contrastive(),
    ]
    return "\n\n".join(["## Losses", *parts])


def _mask(rows: int) -> Array:
    return (np.arange(rows) % 4 > 0).astype(np.float32)


def _masked(loss: Callable[..., np.float32]) -> Callable[..., np.float32]:
    return lambda weights, x, y: loss(weights, x, y, (x[:, 0] > -1).astype(np.float32))


@contextmanager
def start(name: str) -> Iterator[Run]:
    with actors.cluster(STAGES) as (cluster, finish):

        @cache
        def stepper(size: int) -> partial[float]:
            (weights, x, y), sgd = train.problem(size), ol.optim.SGD(LEARNING_RATE)
            trainer = ol.Trainer(cluster, LOSSES[name], weights, sgd, microbatches=MICROBATCHES)
            batch = x, y, _mask(size)
            np.testing.assert_allclose(trainer.step(*batch), LOSSES[name](weights, *batch), 1e-4)
            return partial(trainer.step, *batch)

        yield lambda size: in_blocks(stepper(size), BLOCK_STEPS[size], finish)


def _contrastive() -> str:
    rng = np.random.default_rng(0)
    sizes = [EMBEDDING, *[WIDTH] * (LAYERS - 1), EMBEDDING]
    shapes = itertools.pairwise(sizes)
    weights = [rng.standard_normal(shape, np.float32) / shape[0] ** 0.5 for shape in shapes]
    rows, growth = [], {}
    for label, recompute in {"With `recompute`": True, "Without": False}.items():
        batches = (rng.standard_normal((2, n * ROWS, EMBEDDING), np.float32) for n in COUNTS)
        peaks = np.array(
            [
                memory.rise(contrastive, weights, batch, microbatches=count, recompute=recompute)
                for count, batch in zip(COUNTS, batches, strict=True)
            ]
        )
        growth[recompute] = (peaks - peaks[1]).max(0)
        rows += [
            [f"{label}, device {device}", *(f"{mib:.1f}" for mib in column)]
            for device, column in enumerate(peaks.T)
        ]
    # The last device holds the scores, their exponentials, and a gradient of each.
    allowed = 2 * LAYERS // STAGES * ROWS * WIDTH * 4 / 2**20
    joined = 4 * (COUNTS[-1] * ROWS) ** 2 * 4 / 2**20
    is_met = bool((growth[True] < [allowed, allowed + joined]).all())
    return (
        f"{table(['Contrastive, peak MiB by micro-batches', *map(str, COUNTS)], rows)}\n\n"
        f"Target with `recompute`, from {COUNTS[1]} micro-batches on: less growth than one "
        f"micro-batch's {allowed:g} MiB, beside {joined:g} MiB for the scores: {verdict(is_met)}."
    )
